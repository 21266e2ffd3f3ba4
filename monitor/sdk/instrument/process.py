"""The one `Watch` of a watched process, from its start to its exit."""

import atexit
import os
import threading
from typing import TYPE_CHECKING, Any, NoReturn

from monitor.errors import UserError
from monitor.sdk.instrument import family
from monitor.sdk.instrument.imports import attach_on_import
from monitor.sdk.instrument.seen import seen
from monitor.sdk.instrument.shield import shielded

if TYPE_CHECKING:
    from monitor.model.alert import Alert
    from monitor.sdk.branches import Branch
    from monitor.sdk.watch import Watch
    from monitor.settings import Settings

watch: "Watch | None" = None  # made at first need, since the engine is slow to import
_settings: "Settings | None" = None
_failure: Exception | None = None
_making = threading.RLock()
_is_started = False
_has_ended = False
_exit_at_once = os._exit


def instrument(**options: Any) -> "Watch":
    """Watch this process and its children as `rollwatch run` does, and return its `Watch`.

    The options are those of `Watch`, but `observe` is on. Raises UserError for bad settings.
    """
    with _making:
        start()
        if watch is None:
            _make(options)
        elif options:
            _add_outlets(watch, **options)
        if options.get("record") is not None:
            os.environ.setdefault(family.RECORD, os.path.abspath(options["record"]))
    return the_watch()


def start() -> None:
    global _is_started
    if _is_started:
        return
    _is_started = True
    family.found_or_join()
    family.watch_children(os.environ)
    atexit.register(_end)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_in_child)
    attach_on_import()


def settings() -> "Settings":
    global _settings
    if _settings is None:
        from monitor.settings import load_settings

        try:
            _settings = load_settings()
        except UserError as error:
            family.say_once(f"this process is not watched: {error}")
            raise
    return _settings


def current_branch() -> "Branch | None":
    """Does not make the `Watch`, so a process that has no runs never pays for one."""
    return None if watch is None else watch.current


def the_watch() -> "Watch":
    global _failure
    if watch is not None:
        return watch
    with _making:
        if _failure is not None:
            raise _failure.with_traceback(None)
        try:
            return watch or _make({})
        except Exception as error:
            _failure = error
            family.say_once(f"this process is not watched: {error}")
            raise


def _make(options: dict[str, Any]) -> "Watch":
    global watch, _settings
    from monitor.sdk.instrument.logs import keep_logs_apart
    from monitor.sdk.watch import Watch

    keep_logs_apart()
    _settings = options.get("settings") or settings()
    outlets = {name: options.get(name) for name in ("record", "on_event", "on_alert")}
    chosen: dict[str, Any] = {"observe": True} | options
    chosen |= {"settings": _settings, "on_event": seen.count_event}
    chosen |= {"record": os.environ.get(family.RECORD), "on_alert": _announce}
    made = Watch(**chosen)
    _add_outlets(made, **outlets)
    watch = made
    return made


def _add_outlets(
    to: "Watch", record: Any = None, on_event: Any = None, on_alert: Any = None, **others: Any
) -> None:
    from monitor.sdk.report.reporter import Recording

    core, shared = to._core, os.environ.get(family.RECORD)
    if record is not None and os.path.abspath(record) != shared:
        core.reporter.outlets.append(Recording(record))
    if on_event is not None:
        core.reporter.outlets.append(on_event)
    if on_alert is not None:
        earlier = core.on_alert
        core.on_alert = lambda alert: (earlier(alert), on_alert(alert))
    if others:
        family.say_once(
            f"this process has its Watch already, so {', '.join(others)} came too late."
        )


def _announce(alert: "Alert") -> None:
    from monitor.present.terminal import format_alert

    seen.alerts[alert.event_class] += 1
    family.say(format_alert(alert))


def _in_child() -> None:
    """Forked workers leave through `os._exit`, which skips `atexit`."""
    global _making, _has_ended
    _making, _has_ended = threading.RLock(), False
    seen.start_afresh()
    os._exit = _end_and_exit


def _end_and_exit(status: int) -> NoReturn:
    try:
        _end()
    finally:
        _exit_at_once(status)


@shielded
def _end() -> None:
    global _has_ended
    if _has_ended:
        return
    _has_ended = True
    ours = family.found_or_join()
    if watch is not None and (seen.events or ours.is_first):
        shielded(watch.close)()
    if not ours.is_first:
        has_news = seen.runs or seen.events or seen.faults or seen.undeclared
        if not has_news or ours.leave_note(seen.as_note()):
            return
    from monitor.sdk.instrument.summary import summary

    for note in ours.take_notes() if ours.is_first else ():
        if "say" in note:
            ours.say(note["say"])
        else:
            seen.add_note(note)
    family.say(summary(seen))
