"""An alert as an Elastic Common Schema document."""

from typing import Any

from monitor.codec.jsonl import alert_to_dict
from monitor.incidents.state import Change
from monitor.model.alert import Alert
from monitor.present.formats.common import (
    PRODUCT,
    STATE_CHANGE,
    VERSION,
    Report,
    change_fields,
    change_summary,
    json_line,
    rfc3339,
    rule_title,
)

ECS_VERSION = "9.4.0"

_SEVERITIES = {"critical": 99, "error": 73, "warning": 47, "info": 21}


def ecs_line(report: Report) -> str:
    return json_line(_change_document(report) if isinstance(report, Change) else document(report))


def _change_document(change: Change) -> dict[str, Any]:
    return {
        "@timestamp": rfc3339(change.at),
        "ecs": {"version": ECS_VERSION},
        "message": change_summary(change),
        "event": {
            "kind": "event",
            "category": ["intrusion_detection"],
            "type": ["info"],
            "action": STATE_CHANGE,
            "id": change.id,
            "module": PRODUCT,
            "dataset": f"{PRODUCT}.alerts",
        },
        PRODUCT: change_fields(change),
    }


def document(alert: Alert) -> dict[str, Any]:
    """No user's text becomes a field's name, since it could bloat or break the index's mapping."""
    fields = alert_to_dict(alert)
    del fields["summary"], fields["detected_at"]
    fields["labels"] = [f"{name}={value}" for name, value in alert.labels.items()]
    fields["evidence"] = [json_line(event) for event in fields["evidence"]]
    return {
        "@timestamp": rfc3339(alert.detected_at),
        "ecs": {"version": ECS_VERSION},
        "message": alert.summary,
        "event": {
            "kind": "alert",
            "category": ["intrusion_detection"],
            "type": ["info"],
            "action": alert.event_class,
            "id": alert.id,
            "severity": _SEVERITIES[alert.severity],
            "module": PRODUCT,
            "dataset": f"{PRODUCT}.alerts",
        },
        "rule": {
            "id": alert.rule,
            "name": alert.rule,
            "description": rule_title(alert.rule),
            "ruleset": PRODUCT,
            "version": VERSION,
        },
        PRODUCT: fields,
    }
