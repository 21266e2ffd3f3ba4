"""Makes the `Watch` of a watched process, and sends its alerts and log lines to stderr."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from monitor.engine.rules.deeds import DUPLICATE_EFFECT, POSSIBLE_REPEAT, REPEATED_EFFECT
from monitor.model.alert import Alert, BranchName
from monitor.model.event import Event
from monitor.sdk.core import EFFECTS, Core
from monitor.sdk.instrument import family
from monitor.sdk.instrument.backlog import EffectsBacklog
from monitor.sdk.instrument.seen import seen
from monitor.sdk.instrument.shield import shielded
from monitor.sdk.instrument.summary import as_labels
from monitor.sdk.instrument.threads import follow_threads
from monitor.sdk.report.reporter import Recording, call_back
from monitor.sdk.watch import Watch
from monitor.settings import Settings

_GREETING_WAIT = 2.0
_REPEATS = (REPEATED_EFFECT.name, POSSIBLE_REPEAT.name, DUPLICATE_EFFECT.name)

_listeners: list[Callable[[Alert], object]] = []  # each `on_alert` of the application


def make_watch(settings: Settings, options: dict[str, Any]) -> Watch:
    _keep_logs_apart()
    outlets = {name: options.get(name) for name in ("record", "on_event", "on_alert")}
    chosen: dict[str, Any] = {"observe": True} | options | dict.fromkeys(outlets)
    chosen |= {"settings": settings, "record": os.environ.get(family.RECORD)}
    watch = Watch(**chosen)
    core = watch._core
    announcer = _Announcer(core)
    core.on_alert = announcer.announce
    core.reporter.outlets.append(announcer.note)
    add_outlets(watch, **outlets)
    if core.reporter.stream is not None:
        core.reporter.stream.describe_with(_describe)
        # With no events to send, a short process would end before Kafka had heard of it.
        atexit.register(lambda: seen.events or watch.flush(_GREETING_WAIT))
    EffectsBacklog(core, watch.namespace(EFFECTS).channel)
    shielded(follow_threads)(core)
    return watch


def add_outlets(
    watch: Watch, record: Any = None, on_event: Any = None, on_alert: Any = None, **others: Any
) -> None:
    core, shared = watch._core, os.environ.get(family.RECORD)
    if record is not None and os.path.abspath(record) != shared:
        core.reporter.outlets.append(Recording(record))
    if on_event is not None:
        core.reporter.outlets.append(on_event)
    if on_alert is not None:
        _listeners.append(on_alert)
    if others:
        family.say_once(f"this process has its Watch, so {', '.join(others)} came too late.")


@shielded
def _describe(namespace: str) -> dict[str, str] | None:
    return as_labels(seen) if namespace == EFFECTS else None


class _Announcer:
    """Prints the alerts of the engine in this process, and counts its events for the summary."""

    def __init__(self, core: Core) -> None:
        self._core, self._first_process = core, os.getpid()
        self._alarm: threading.Timer | None = None
        self._due = 0.0

    def announce(self, alert: Alert) -> None:
        from monitor.present.terminal import format_alert

        if self._is_the_parents(alert):
            return
        if _rests_on_an_unseen_retry(alert):
            seen.withheld_alerts += 1
            return
        seen.alerts[alert.event_class] += 1
        family.say(format_alert(alert))
        for listener in _listeners:
            call_back(listener, alert)

    def _is_the_parents(self, alert: Alert) -> bool:
        """A forked child has a copy of the engine, with the parent's branches and findings."""
        culprit = self._core.find(BranchName(alert.culprit_run or "", alert.culprit or ""))
        if culprit is not None and culprit.is_open and culprit.born < seen.since:
            return True
        if os.getpid() == self._first_process or not alert.evidence:
            return False
        return all(event.ts and event.ts < seen.since for event in alert.evidence)

    def note(self, event: Event) -> None:
        seen.events += 1
        if event.branch is None:
            seen.writes_outside_runs += event.op == "write" and event.status in (None, "sent")
        elif event.op == "abort" or (event.namespace == EFFECTS and event.retry_of):
            self._due = time.monotonic() + self._core.settings.timing.effect_wait
            if self._alarm is None or not self._alarm.is_alive():
                self._set_alarm()

    def _set_alarm(self) -> None:
        """Some verdicts wait for `effect_wait`. An idle process needs a timer to end that wait."""
        wait = min(max(self._due - time.monotonic(), 0) + 0.1, threading.TIMEOUT_MAX)
        self._alarm = threading.Timer(wait, self._wake)
        self._alarm.daemon = True
        self._alarm.start()

    @shielded
    def _wake(self) -> None:
        with self._core.lock:
            is_last, self._alarm = time.monotonic() >= self._due, None
            self._core.engine.upkeep()
            if not is_last:
                self._set_alarm()


def _rests_on_an_unseen_retry(alert: Alert) -> bool:
    """A retry in another process can keep what an attempt left, but cannot take back a repeat."""
    return alert.culprit_run in seen.awaited_attempts and alert.rule not in _REPEATS


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        family.say(self.format(record))


def _keep_logs_apart() -> None:
    """The SDK's log lines go to stderr, and not through the application's handlers."""
    log = logging.getLogger("rollwatch")
    if not log.handlers:
        log.addHandler(_Stderr(logging.WARNING))
        log.propagate = False
