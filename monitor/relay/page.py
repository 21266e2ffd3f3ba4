"""What a person is told: the same few facts, whichever pager carries them."""

from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from msgspec import Struct, to_builtins
from msgspec.structs import replace

from monitor.engine.verdicts.catalog import CLASS_TITLES
from monitor.incidents.plan import REPAIRED, Plan, make_plan
from monitor.incidents.state import ADVICE, RETRY_RANK, is_proven
from monitor.model.alert import Alert, BranchName, EventClass, Retry, Severity
from monitor.model.text import printable
from monitor.present.formats.common import fit, json_line, rule_title
from monitor.present.formats.ocsf import finding_within
from monitor.present.links import trace_link
from monitor.present.plan import doubts, task_name, title, under_plan

_T = TypeVar("_T")

LISTED_INCIDENTS = 10
_FINDING_BYTES = 8000
_KEYS_BYTES, _INVALIDATE_BYTES = 4500, 60_000


class Links(NamedTuple):
    console_url: str | None = None
    runbook_url: str | None = None
    trace_url: str | None = None

    def runbook(self, rule: str) -> str | None:
        if self.runbook_url:
            return f"{self.runbook_url.partition('#')[0]}#{rule}"
        return self.console(f"/rules/{rule}")

    def console(self, path: str) -> str | None:
        return self.console_url.rstrip("/") + quote(path) if self.console_url else None


class Page(Struct, frozen=True, kw_only=True):
    """A page is stored in the page log, so a new field needs a default.

    Users' text in it has been made printable and cut to length.
    """

    id: str  # the same on every attempt, for the pager's own deduplication
    created_at: float
    summary: str
    retry_safe: bool
    # The alert that the page is about; for a flood, the gravest one.
    alert_id: str
    incident: str
    event_class: EventClass
    rule: str
    severity: Severity
    action: str
    namespace: str
    detected_at: float
    particulars: dict[str, str]
    finding: dict[str, Any]
    runbook_url: str | None
    console_url: str | None
    incident_count: int = 1
    incidents: list[str] = []  # a flood's first few, a line each
    test: bool = False
    retry: Retry | None = None  # None in format 1; see `advice`
    # These hold whole names for programs, as many as fit. `finding` has their full counts.
    keys: list[str] = []
    invalidate: list[BranchName] = []
    plan: list[str] = []  # a line for each step
    repaired: bool = False
    trace_url: str | None = None

    def in_brief(self) -> "Page":
        """The page with only what is needed to renew or resolve it."""
        return replace(self, finding={}, keys=[], invalidate=[])

    @property
    def advice(self) -> Retry:
        return self.retry or ("safe" if self.retry_safe else "never")

    @property
    def title(self) -> str:
        if self.incident_count > 1:
            return f"A flood of {self.incident_count} incidents"
        title = f"{CLASS_TITLES[self.event_class]}: {rule_title(self.rule)}"
        return f"TEST: {title}" if self.test else title

    @property
    def retry_advice(self) -> str:
        if self.incident_count > 1 and self.advice in ("after_repair", "never"):
            return "A retry is NOT safe for some."
        return REPAIRED if self.repaired else ADVICE[self.advice]

    @property
    def runbook(self) -> str:
        return self.runbook_url or f"docs/rules.md#{self.rule}"

    @property
    def facts(self) -> dict[str, str]:
        return {
            "event_class": self.event_class,
            "rule": self.rule,
            "action": self.action,
            "namespace": self.namespace,
            **self.particulars,
            "incident": self.incident,
            "id": self.alert_id,
        }


def precedence(alert: Alert) -> tuple[bool, int, bool]:
    """Of an incident's alerts that wait together, a page describes the highest."""
    return is_proven(alert), RETRY_RANK[alert.retry], alert.severity == "critical"


def incident_page(alert: Alert, plan: Plan, links: Links, now: float) -> Page:
    alert = under_plan(plan, alert)
    return Page(
        id=alert.id,
        created_at=now,
        summary=_short(alert.summary, 900),
        retry_safe=alert.retry == "safe",
        retry=alert.retry,
        keys=leading(alert.keys, _KEYS_BYTES),
        invalidate=leading(alert.invalidate, _INVALIDATE_BYTES),
        alert_id=alert.id,
        incident=alert.incident,
        event_class=alert.event_class,
        rule=alert.rule,
        severity=alert.severity,
        action=alert.action,
        namespace=_short(alert.namespace),
        detected_at=alert.detected_at,
        particulars=_particulars(alert),
        finding=finding_within(alert, _FINDING_BYTES),
        runbook_url=links.runbook(alert.rule),
        console_url=links.console(f"/incidents/{alert.incident}"),
        trace_url=trace_link(links.trace_url, alert),
        plan=_plan_lines(plan, alert.incident),
        repaired=plan.repaired,
    )


def flood_page(alerts: Sequence[Alert], links: Links, now: float) -> Page:
    """One page for many incidents, given an alert of each."""
    ranked = sorted(
        alerts, key=lambda alert: (RETRY_RANK[alert.retry], precedence(alert)), reverse=True
    )
    rules = Counter(alert.rule for alert in alerts).most_common()
    namespaces = len({alert.namespace for alert in alerts})
    summary = (
        f"{len(alerts)} more incidents in {namespaces} namespace{'s' * (namespaces > 1)}, "
        f"too many to page one by one: {', '.join(f'{n} {rule}' for rule, n in rules)}."
    )
    ids = " ".join(sorted(alert.id for alert in alerts))
    return replace(
        incident_page(ranked[0], make_plan(alerts, None), links, now),
        plan=[],
        trace_url=None,
        id="flood-" + sha256(ids.encode()).hexdigest()[:32],
        summary=summary,
        console_url=links.console("/"),
        incident_count=len(alerts),
        incidents=[
            f"{alert.incident}: {alert.rule} in {_short(alert.namespace, 60)}"
            for alert in ranked[:LISTED_INCIDENTS]
        ],
    )


def leading(items: list[_T], max_bytes: int) -> list[_T]:
    """The longest start of the list that fits in the given length of JSON."""
    sizes = accumulate(len(json_line(item)) + 1 for item in to_builtins(items))
    return items[: sum(size <= max_bytes for size in sizes)]


def _plan_lines(plan: Plan, incident: str) -> list[str]:
    lines = [
        f"{title(plan, name)}: {_some(list(map(task_name, step.left[:5])), len(step.left))}"
        for name, step in plan.steps.items()
        if step.left
    ]
    if not plan.is_traced or doubts(plan):
        lines.append(f"There may be more: rollwatch trace --incident {_short(incident)}")
    return lines


def _particulars(alert: Alert) -> dict[str, str]:
    branches = [f"{name.run}/{name.branch}" for name in alert.invalidate[:5]]
    labels = [f"{name}={value}" for name, value in alert.labels.items()]
    found = {
        "culprit": _branch(alert.culprit_run, alert.culprit),
        "victim": _branch(alert.victim_run, alert.victim),
        "keys": _some(alert.keys, alert.key_count),
        "invalidate": _some(branches, alert.invalidate_count),
        "labels": _some(labels, len(labels)),
    }
    return {name: text for name, text in found.items() if text}


def _branch(run: str | None, branch: str | None) -> str:
    return f"{_short(run, 100)}/{_short(branch, 100)}" if run and branch else ""


def _some(names: list[str], count: int) -> str:
    shown = [_short(name, 80) for name in names[:5]]
    return ", ".join(shown) + (f" and {count - len(shown)} more" if count > len(shown) else "")


def _short(text: str, max_bytes: int = 200) -> str:
    return fit(text, max_bytes, printable)
