"""Links to the application's own OpenTelemetry traces, if it has any."""

import sys


def trace_labels() -> dict[str, str]:
    """The label `trace_id`, or nothing outside a trace."""
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    trace_id = current_span().get_span_context().trace_id if current_span else 0
    return {"trace_id": f"{trace_id:032x}"} if trace_id else {}
