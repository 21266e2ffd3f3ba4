"""What the formats share: the product's name, times, and cutting text to a receiver's limit."""

import json
from bisect import bisect_right
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from monitor.engine.verdicts.catalog import RULES
from monitor.incidents.state import Change
from monitor.model.alert import Alert, Severity
from monitor.version import VERSION as VERSION

PRODUCT = "rollwatch"
STATE_CHANGE = "incident_state"  # stands where an alert has its class


class FindingChange(Change, frozen=True, kw_only=True):
    """A change as it bears on one alert. To OCSF each alert is a finding, with a status."""

    alert_id: str
    event_class: str
    rule: str
    severity: Severity


Report = Alert | Change


def time_of(report: Report) -> float:
    return report.at if isinstance(report, Change) else report.detected_at


def change_summary(change: Change) -> str:
    verb = "reopened" if change.state == "open" else change.state
    note = f": {change.note}" if change.note else "."
    return f"{change.by} {verb} the incident {change.incident}{note}"


def change_fields(change: Change) -> dict[str, Any]:
    return {
        "id": change.id,
        "incident": change.incident,
        "state": change.state,
        "by": change.by,
        "note": change.note,
        "accepted": [{"namespace": namespace, "key": key} for namespace, key in change.accepted],
    }


def rule_title(rule: str) -> str:
    """A newer worker can raise a rule that this release has not heard of."""
    return RULES[rule].title if rule in RULES else rule


def json_line(value: object) -> str:
    """The line is ASCII, so its length is its size, and it holds no line break such as U+2028."""
    return json.dumps(value, separators=(",", ":"))


def rfc3339(seconds: float) -> str:
    moment = datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def fit(text: str, max_bytes: int, escape: Callable[[str], str] = str) -> str:
    """`text`, escaped, in at most `max_bytes` of UTF-8. The cut never splits an escape."""

    def cut(length: int) -> str:
        return escape(text[:length] + "…")

    if len(text) <= max_bytes and len((whole := escape(text)).encode()) <= max_bytes:
        return whole
    lengths = range(min(len(text), max_bytes))
    fitting = bisect_right(lengths, max_bytes, key=lambda length: len(cut(length).encode()))
    return cut(fitting - 1) if fitting else ""
