"""The one `Watch` of a watched process, from its start to its exit."""

import atexit
import os
import signal
import threading
from typing import TYPE_CHECKING, Any, NoReturn

from monitor.errors import UserError
from monitor.sdk.instrument import family
from monitor.sdk.instrument.imports import attach_on_import
from monitor.sdk.instrument.seen import seen
from monitor.sdk.instrument.shield import Observation, around, shielded

if TYPE_CHECKING:
    from monitor.sdk.branches import Branch
    from monitor.sdk.watch import Watch
    from monitor.settings import Settings

_IMPORT_WAIT = 5.0

watch: "Watch | None" = None  # it is made at first need, since the engine is slow to import
_settings: "Settings | None" = None
_failure: Exception | None = None
_making = threading.RLock()  # threads that import the SDK at once may each get half of it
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
            from monitor.sdk.instrument.outlets import add_outlets

            add_outlets(watch, **options)
        if options.get("record") is not None:
            os.environ.setdefault(family.RECORD, os.path.abspath(options["record"]))
    return the_watch()


def start() -> None:
    global _is_started
    if _is_started:
        return
    _is_started = True
    family.this_family()
    family.watch_children(os.environ)
    atexit.register(_end)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_wait_for_imports, after_in_child=_in_child)
    around(signal, "raise_signal", awaited=False)(_before_a_signal)
    if os.environ.get("ROLLWATCH_KAFKA"):
        around(threading.Thread, "start", awaited=False)(_before_a_thread)
    attach_on_import()


def settings() -> "Settings":
    global _settings
    if _settings is not None:
        return _settings
    with _making:
        from monitor.settings import load_settings

        try:
            _settings = _settings or load_settings()
        except UserError as error:
            family.say_once(f"this process is not watched: {error}")
            raise
        return _settings


def current_branch() -> "Branch | None":
    """Does not make the `Watch`, so a process that has no runs never pays for one."""
    return None if watch is None else watch._core.caller()  # type: ignore[return-value]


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


def show_on_the_sources_page() -> None:
    """Make the `Watch` at the first call, so that a process with no events is listed too."""
    if watch is None and _failure is None and settings().kafka:
        the_watch()


def _make(options: dict[str, Any]) -> "Watch":
    global watch, _settings
    from monitor.sdk.instrument.outlets import make_watch

    _settings = options.get("settings") or settings()
    watch = make_watch(_settings, options)
    return watch


def _before_a_thread(*_: object) -> Observation:
    """Catch SIGTERM now: the first event may come from that thread, which cannot set handlers."""
    if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
        from monitor.sdk.report.presence.exits import catch_sigterm

        catch_sigterm()
    yield


def _before_a_signal(number: int) -> Observation:
    """uvicorn shuts down in good order, and then ends by the signal, which skips `atexit`."""
    handler = signal.getsignal(number)
    is_default = handler is signal.SIG_DFL or getattr(handler, "previous", handler) is None
    if is_default and number in (signal.SIGTERM, signal.SIGINT):
        _end()
    yield


def _wait_for_imports() -> None:
    """A child would wait for ever for an import that another thread had begun."""
    if _making.acquire(timeout=_IMPORT_WAIT):
        _making.release()


def _in_child() -> None:
    """Forked workers leave through `os._exit`, which skips `atexit`."""
    global _making, _has_ended
    _making, _has_ended = threading.RLock(), False
    seen.start_afresh()
    # A pool's worker serves many runs, and not only the one that happened to start it.
    while watch and (inherited := watch.current) and inherited.is_discovered:
        watch._core.leave(inherited)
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
    ours = family.this_family()
    if watch is not None and (seen.events or ours.is_first):
        shielded(watch.close)()
    if not ours.is_first:
        has_news = seen.runs or seen.events or seen.faults or seen.undeclared
        if not has_news or ours.leave_note(seen.as_note()):
            return
    from monitor.sdk.instrument.summary import policy_to_paste, summary

    reports_itself = seen.events > 0
    for note in ours.take_notes() if ours.is_first else ():
        if "say" in note:
            ours.say(note["say"])
        else:
            seen.add_note(note)
    apart = 0 if os.environ.get("ROLLWATCH_KAFKA") else seen.reporting_children + reports_itself
    family.say(summary(seen, apart), policy_to_paste(seen))
