"""An alert, or a change of state, as an OCSF 1.8 Detection Finding."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from monitor.codec.jsonl import alert_to_dict
from monitor.incidents.state import Change
from monitor.model.alert import Alert, Severity
from monitor.present.formats.common import (
    PRODUCT,
    STATE_CHANGE,
    VERSION,
    FindingChange,
    Report,
    change_fields,
    change_summary,
    fit,
    json_line,
    rule_title,
)

OCSF_VERSION = "1.8.0"

_SEVERITIES = {
    "critical": (5, "Critical"),
    "error": (4, "High"),
    "warning": (3, "Medium"),
    "info": (1, "Informational"),
}
_ACTIVITIES = {"Create": 1, "Update": 2, "Close": 3}
_STATUSES = {"New": 1, "In Progress": 2, "Resolved": 4}
_CHANGES = {
    "open": ("Update", "New"),
    "acknowledged": ("Update", "In Progress"),
    "resolved": ("Close", "Resolved"),
}
_NAMES = ("namespace", "culprit", "culprit_run", "victim", "victim_run")


def ocsf_line(report: Report) -> str:
    return json_line(finding(report))


def finding(report: Report) -> dict[str, Any]:
    """A change must have been split into one for each finding."""
    if isinstance(report, Alert):
        return _of_alert(report)
    assert isinstance(report, FindingChange)
    return _of_change(report)


def _frame(activity: str, status: str, severity: Severity, milliseconds: int) -> dict[str, Any]:
    severity_id, severity_name = _SEVERITIES[severity]
    return {
        "class_uid": 2004,
        "class_name": "Detection Finding",
        "category_uid": 2,
        "category_name": "Findings",
        "activity_id": _ACTIVITIES[activity],
        "activity_name": activity,
        "type_uid": 200400 + _ACTIVITIES[activity],
        "type_name": f"Detection Finding: {activity}",
        "time": milliseconds,
        "severity_id": severity_id,
        "severity": severity_name,
        "status_id": _STATUSES[status],
        "status": status,
    }


def _metadata(report: Report, code: str) -> dict[str, Any]:
    return {
        "version": OCSF_VERSION,
        "product": {"name": PRODUCT, "vendor_name": PRODUCT, "version": VERSION},
        "uid": report.id,
        "correlation_uid": report.incident,
        "event_code": code,
    }


def _finding_info(alert_id: str, event_class: str, rule: str) -> dict[str, Any]:
    return {
        "uid": alert_id,
        "title": rule_title(rule),
        "types": [event_class],
        "analytic": {"type_id": 1, "type": "Rule", "uid": rule, "name": rule},
    }


def _of_change(change: FindingChange) -> dict[str, Any]:
    """It repeats what names the finding, since some SIEMs replace a finding with its update."""
    milliseconds = round(change.at * 1000)
    info = _finding_info(change.alert_id, change.event_class, change.rule)
    return {
        **_frame(*_CHANGES[change.state], change.severity, milliseconds),
        "is_alert": False,
        "message": change_summary(change),
        "metadata": _metadata(change, STATE_CHANGE),
        "finding_info": info | {"modified_time": milliseconds},
        "unmapped": change_fields(change),
    }


def _of_alert(alert: Alert) -> dict[str, Any]:
    fields = alert_to_dict(alert)
    evidence = fields.pop("evidence")
    del fields["summary"], fields["detected_at"]
    milliseconds = round(alert.detected_at * 1000)
    return {
        **_frame("Create", "New", alert.severity, milliseconds),
        "is_alert": alert.event_class != "hazard",
        "message": alert.summary,
        "metadata": _metadata(alert, alert.rule),
        "finding_info": _finding_info(alert.id, alert.event_class, alert.rule)
        | {"created_time": milliseconds},
        "remediation": {"desc": alert.action},
        "resources": [{"type": "namespace", "name": alert.namespace}],
        "evidences": [{"data": event} for event in evidence],
        "unmapped": fields,
    }


def finding_within(report: Report, max_bytes: int) -> dict[str, Any]:
    """The finding, cut until its JSON fits. The limit must be at least 8,000 bytes."""
    result = finding(report)
    whole_size = len(json_line(result))
    if whole_size > max_bytes:
        for smaller in _ever_smaller(report):
            result = finding(smaller)
            result["metadata"] |= {"is_truncated": True, "untruncated_size": whole_size}
            if len(json_line(result)) <= max_bytes:
                break
    return result


def _ever_smaller(report: Report) -> Iterator[Report]:
    """An alert's counts stay, so a reader can tell how much of a list is missing."""
    if isinstance(report, Change):
        yield replace(report, accepted=[])
        yield replace(report, accepted=[], by=fit(report.by, 100), note=fit(report.note, 400))
        return
    yield (alert := replace(report, invalidate=report.invalidate[:20]))
    # The evidence is dropped whole, since a part of it would prove nothing.
    yield (alert := replace(alert, evidence=[]))
    yield (alert := replace(alert, keys=alert.keys[:1], invalidate=alert.invalidate[:1]))
    yield (alert := replace(alert, labels={}))
    names: dict[str, Any] = {
        field: fit(name, 100) for field in _NAMES if (name := getattr(alert, field))
    }
    yield replace(alert, keys=[], invalidate=[], summary=fit(alert.summary, 400), **names)
