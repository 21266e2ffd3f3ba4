"""The SDK's log lines go to stderr, and not through the application's handlers."""

import logging

from monitor.sdk.instrument.family import say


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


def keep_logs_apart() -> None:
    log = logging.getLogger("rollwatch")
    if not log.handlers:
        log.addHandler(_Stderr(logging.WARNING))
        log.propagate = False
