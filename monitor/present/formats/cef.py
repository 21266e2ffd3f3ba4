"""An alert as an ArcSight Common Event Format record."""

import json

from monitor.incidents.state import Change
from monitor.model.alert import Alert
from monitor.model.text import printable
from monitor.present.formats.common import (
    PRODUCT,
    STATE_CHANGE,
    VERSION,
    Report,
    change_summary,
    fit,
    rule_title,
)

# With a syslog header, this is within the 8,096 bytes after which rsyslog splits a record.
DEFAULT_MAX_BYTES = 7700

_SEVERITIES = {"critical": 10, "error": 7, "warning": 5, "info": 1}


def cef_line(report: Report, max_bytes: int = DEFAULT_MAX_BYTES) -> str:
    """Only users' text is ever cut to fit. The limit must be at least 1,500 bytes."""
    return _change(report, max_bytes) if isinstance(report, Change) else _alert(report, max_bytes)


def _change(change: Change, max_bytes: int) -> str:
    header = (STATE_CHANGE, f"Incident {change.state}", str(_SEVERITIES["info"]))
    ours = {
        "rt": str(round(change.at * 1000)),
        "externalId": change.id,
        "cat": STATE_CHANGE,
        "act": change.state,
        "cs1Label": "incident",
        "cs1": change.incident,
    }
    theirs = [(" suser=", change.by, 1023), (" msg=", change_summary(change), 1023)]
    return _record(header, ours, theirs, max_bytes)


def _alert(alert: Alert, max_bytes: int) -> str:
    header = (alert.rule, rule_title(alert.rule), str(_SEVERITIES[alert.severity]))
    ours = {
        "rt": str(round(alert.detected_at * 1000)),
        "externalId": alert.id,
        "cat": alert.event_class,
        "act": alert.action,
        "cs1Label": "incident",
        "cs1": alert.incident,
        "outcome": alert.retry,
        "cn1Label": "retry_safe",
        "cn1": str(int(alert.retry_safe)),
        "cn2Label": "key_count",
        "cn2": str(alert.key_count),
        "cn3Label": "invalidate_count",
        "cn3": str(alert.invalidate_count),
    }
    return _record(header, ours, _user_fields(alert), max_bytes)


def _record(
    header: tuple[str, ...],
    ours: dict[str, str],
    theirs: list[tuple[str, str, int]],
    max_bytes: int,
) -> str:
    header = ("CEF:0", PRODUCT, PRODUCT, fit(VERSION, 31), *header)
    line = "".join(_escape_header(field) + "|" for field in header)
    line += " ".join(f"{key}={_escape(value)}" for key, value in ours.items())
    room = max_bytes - len(line.encode()) - sum(len(lead) for lead, _, _ in theirs)
    # Short values are placed first, and what they leave is shared among the long ones.
    placed: dict[str, str] = {}
    for lead, value, limit in sorted(theirs, key=lambda field: len(field[1])):
        share = room // (len(theirs) - len(placed))
        placed[lead] = fit(value, min(limit, share), _escape)
        room -= len(placed[lead].encode())
    return line + "".join(lead + placed[lead] for lead, _, _ in theirs)


def _user_fields(alert: Alert) -> list[tuple[str, str, int]]:
    """What goes before each value, the value, and the longest that CEF allows it."""
    labelled = (
        ("cs2", "namespace", alert.namespace, 4000),
        ("cs3", "culprit", alert.culprit, 4000),
        ("cs4", "culprit_run", alert.culprit_run, 4000),
        ("cs5", "victim", alert.victim, 4000),
        ("cs6", "victim_run", alert.victim_run, 4000),
        ("flexString1", "keys", _json(alert.keys), 1023),
        ("flexString2", "labels", _json(alert.labels), 1023),
    )
    fields = [
        (f" {key}Label={label} {key}=", value, limit)
        for key, label, value, limit in labelled
        if value
    ]
    return [*fields, (" msg=", alert.summary, 1023)]


def _json(value: list[str] | dict[str, str]) -> str | None:
    return json.dumps(value, ensure_ascii=False) if value else None


def _escape_header(text: str) -> str:
    return printable(text).replace("\\", "\\\\").replace("|", "\\|")


def _escape(text: str) -> str:
    """CEF has escapes for line breaks only, so other control characters are spelled out."""
    if not text.isprintable():
        text = "".join(char if char in "\r\n" else printable(char) for char in text)
    return text.replace("\\", "\\\\").replace("=", "\\=").replace("\n", "\\n").replace("\r", "\\r")
