"""An alert as one line in a SIEM's own format."""

from collections.abc import Callable

from monitor.engine.alert import Alert
from monitor.outputs.formats.cef import cef_line
from monitor.outputs.formats.ecs import ecs_line
from monitor.outputs.formats.ocsf import ocsf_line

FORMATTERS: dict[str, Callable[[Alert], str]] = {
    "ocsf": ocsf_line,
    "ecs": ecs_line,
    "cef": cef_line,
}
