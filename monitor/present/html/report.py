"""The self-contained report of `rollwatch check --html`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote

from monitor.engine.verdicts.catalog import RULES
from monitor.incidents.plan import Plan, make_plan
from monitor.model.alert import Alert
from monitor.present.formats.common import rule_title
from monitor.present.html.card import class_badge, render_card, subject
from monitor.present.html.markup import Content, Html, icon, name, tag
from monitor.present.html.page import REPORT_POLICY, Status, banner, brand, document
from monitor.present.html.plan import render_advice, render_plan
from monitor.present.plan import checklist
from monitor.present.ranking import in_reading_order, root_cause, urgency
from monitor.present.terminal import counted
from monitor.trace.result import Trace

MAX_TIMELINES = 500
"""Past this, a browser is slow to open the file. The totals still count every alert."""


def render_report(
    alerts: Iterable[Alert],
    *,
    source: str,
    events: int,
    branches: int,
    bad_lines: int = 0,
    muted: Mapping[str, int] | None = None,
    traces: Iterable[Trace] = (),
) -> str:
    """`muted` counts, for each rule, the alerts that the policy held back."""
    found, muted = sorted(alerts, key=urgency), muted or {}
    drawn = _choose(found)
    judged = f"Judged {counted(events, 'event')} of {counted(branches, 'branch', 'branches')}."
    if muted:
        judged += f" Muted {', '.join(f'{n:,} {rule}' for rule, n in sorted(muted.items()))}."
    if bad_lines:
        judged += f" Left out {counted(bad_lines, 'bad line')}, which could change the verdict."
    if len(drawn) < len(found):
        judged += (
            f" {len(drawn):,} of {len(found):,} alerts are drawn, from every rule that fired;"
            " --format json lists them all."
        )
    verdict = _verdict(found, muted, judged, complete=events > 0 and not bad_lines)
    whole, spreads = _by_incident(found), {trace.incident: trace for trace in traces}
    incidents = (
        _incident(whole[incident], shown, spreads.get(incident))
        for incident, shown in _by_incident(drawn).items()
    )
    return document(
        verdict.headline,
        tag("header.masthead", brand(), tag("span.muted", "Report on ", name(source, 120))),
        tag("main", banner(verdict), _contents(found, drawn), incidents),
        policy=REPORT_POLICY,
    )


def _choose(alerts: list[Alert]) -> list[Alert]:
    """Takes from each rule in turn, so that a flood of one hides no other."""
    seen: Counter[str] = Counter()
    turns = []
    for index, alert in enumerate(alerts):
        seen[alert.rule] += 1
        turns.append((seen[alert.rule], index))
    chosen = sorted(index for _, index in sorted(turns)[:MAX_TIMELINES])
    return [alerts[index] for index in chosen]


def _by_incident(alerts: list[Alert]) -> dict[str, list[Alert]]:
    incidents: dict[str, list[Alert]] = {}
    for alert in alerts:
        incidents.setdefault(alert.incident, []).append(alert)
    return incidents


def _verdict(alerts: list[Alert], muted: Mapping[str, int], judged: str, complete: bool) -> Status:
    classes = Counter(alert.event_class for alert in alerts)
    held_back: Counter[str] = Counter()
    for rule, count in muted.items():
        held_back[RULES[rule].event_class] += count
    if damage := classes["byzantine_rollback"]:
        return Status("bad", f"Damage found: {counted(damage, 'Byzantine rollback')}", judged)
    if damage := held_back["byzantine_rollback"]:
        return Status("warn", f"Damage muted: {counted(damage, 'Byzantine rollback')}", judged)
    if unverified := classes["unverified_rollback"] + held_back["unverified_rollback"]:
        return Status("warn", f"Not verified: {counted(unverified, 'warning')}", judged)
    if not complete:
        return Status("warn", "No verdict: the input is empty or has bad lines", judged)
    return Status("good", "Clean: no rollback did damage", judged)


def _incident(alerts: list[Alert], shown: list[Alert], trace: Trace | None) -> Content:
    def link(alert: Alert) -> str | None:
        return f"#alert-{alert.id}" if alert in shown else None

    root, plan = root_cause(alerts), make_plan(alerts, trace)
    advice = render_advice(plan, root if len(alerts) > 1 else None, link)
    first, *others = (render_card(alert, plan) for alert in in_reading_order(shown))
    return tag(
        "section.stack.chapter",
        tag("h1", subject(root)),
        None if root.event_class == "hazard" else advice,
        first,
        _plan(plan, trace) if trace and (trace.keys or trace.branches or trace.missing) else None,
        others,
    )


def _plan(plan: Plan, trace: Trace) -> Html:
    """A report has no script, so its list is selected with one click, and then copied."""
    text = checklist(plan)
    address = f"data:text/plain;charset=utf-8,{quote(text, errors='replace')}"
    filename = f"checklist-{trace.incident}.txt"
    download = tag("a.button", icon("download"), "List", href=address, download=filename)
    lines = ([line, Html("\n")] for line in text.splitlines())
    to_copy = tag("details", tag("summary", "As text, to copy"), tag("pre.long", lines))
    return tag("section.panel", render_plan(plan, download), to_copy)


def _contents(alerts: list[Alert], drawn: list[Alert]) -> Html | None:
    if len(alerts) < 2:
        return None
    totals = Counter(alert.rule for alert in alerts)
    firsts: dict[str, Alert] = {}
    for alert in drawn:
        firsts.setdefault(alert.rule, alert)

    def rows() -> Iterator[Html]:
        for rule, first in firsts.items():
            link = tag("a", rule_title(rule), href=f"#alert-{first.id}")
            total = tag("span.muted", counted(totals[rule], "alert"))
            yield tag("li", class_badge(first.event_class), link, total)

    return tag("nav", tag("ul.rows.contents", rows()), aria_label="Rules that fired")
