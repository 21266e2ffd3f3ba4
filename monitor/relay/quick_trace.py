"""The trace behind a page, for which the page waits only a few seconds."""

import logging
import time
from collections.abc import Sequence
from threading import Thread

from monitor.errors import UserError
from monitor.model.alert import Alert
from monitor.settings import Settings
from monitor.trace.kafka import Tracer
from monitor.trace.result import Trace

log = logging.getLogger(__name__)

PATIENCE = 3.0
MAX_EVENTS = 50_000


def quick_trace(settings: Settings, alerts: Sequence[Alert]) -> Trace | None:
    """Returns None if the trace fails or takes too long, since nothing may hold up the page."""
    deadline, found = time.monotonic() + PATIENCE, list[Trace]()

    def check_time(read: int, total: int) -> None:
        if time.monotonic() > deadline:
            raise TimeoutError

    def trace() -> None:
        try:
            found.append(Tracer(settings, MAX_EVENTS).trace(alerts, check_time))
        except TimeoutError:
            pass
        except Exception as error:
            is_a_fault = not isinstance(error, UserError)
            log.warning("a page has no plan: %s", settings.redact(error), exc_info=is_a_fault)

    thread = Thread(target=trace, name="quick-trace", daemon=True)
    thread.start()
    thread.join(PATIENCE)
    if not found and time.monotonic() > deadline:
        log.warning("a page has no plan: its trace takes more than %.0f s", PATIENCE)
    return found[0] if found else None
