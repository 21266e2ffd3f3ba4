"""Links from an alert to the user's own tools."""

from urllib.parse import quote

from monitor.model.alert import Alert

_MAX_TRACE_ID = 128  # OpenTelemetry's have 32 characters


def trace_link(template: str | None, alert: Alert) -> str | None:
    """The label is a user's text, so it can fill the template's place and change nothing else."""
    trace_id = alert.labels.get("trace_id", "")
    if template is None or not trace_id.strip(".") or len(trace_id) > _MAX_TRACE_ID:
        return None
    return template.replace("{trace_id}", quote(trace_id, safe=""))
