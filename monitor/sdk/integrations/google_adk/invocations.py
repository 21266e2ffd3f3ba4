"""Google ADK's invocations, rewinds and state."""

import time
from contextvars import ContextVar
from secrets import token_hex
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary, WeakSet

from monitor.sdk.integrations.base import Observation, around, saw_run, the_watch, trace_labels
from monitor.sdk.integrations.frameworks.scopes import Scope, attempts, is_replayed, options, turns
from monitor.sdk.integrations.frameworks.stores import ABSENT, is_watching, report
from monitor.sdk.integrations.frameworks.streams import around_stream

if TYPE_CHECKING:
    from monitor.sdk.attempts import Thread, Turn

NAME, STATE = "google-adk", "adk-state"

_starting: "ContextVar[_InvocationScope | None]" = ContextVar("rollwatch_adk", default=None)
_namespaces: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
_behind_buffers: WeakSet[Any] = WeakSet()


def attach(module: ModuleType) -> None:
    @around_stream(module.Runner, "run_async")
    def run_async(runner: Any, **given: Any) -> Scope | None:
        return None if is_replayed() else _InvocationScope(given.get("abort_signal"))

    @around(module.Runner, "_new_invocation_context")
    def new_context(runner: Any, *_: Any, **__: Any) -> Observation:
        context = yield
        if (invocation := _starting.get()) is not None and invocation.branch is None:
            invocation.begin(runner, context)

    # Every session service ends `append_event` here, once the event is stored.
    @around(module.BaseSessionService, "_commit_event_to_session")
    def appended(service: Any, session: Any, event: Any) -> Observation:
        actions = event.actions
        if not (actions.state_delta or actions.rewind_before_invocation_id):
            return
        yield
        if service in _behind_buffers or is_replayed():
            return
        if hasattr(service, "_delegate"):  # a buffer, which appends the event there later
            _behind_buffers.add(service._delegate)
        if actions.rewind_before_invocation_id:
            _rewind(service, session, actions.rewind_before_invocation_id)
        elif is_watching():
            for key, value in actions.state_delta.items():
                name, value = _folder(session, key) + key, ABSENT if value is None else value
                report(_namespace(service), "write", name, value, STATE)


class _InvocationScope(Scope):
    """Its turn begins once the runner has given it an id."""

    def __init__(self, abort_signal: Any) -> None:
        self._abort_signal = abort_signal
        self._turn: Turn | None = None
        self._last: Any = None

    def begin(self, runner: Any, context: Any) -> None:
        saw_run(NAME)
        invocation_id, events = context.invocation_id, context.session.events
        resumes = any(each.invocation_id == invocation_id for each in reversed(events))
        rewound = events[-1].actions.rewind_before_invocation_id if events else None
        self._turn = turn = turns().begin(
            options(can_rewind=True),
            _thread(runner.session_service, context.session),
            labels=trace_labels(),
            name=None if resumes else _turn_name(invocation_id),
            retry_of=rewound and _turn_name(rewound),
        )
        turn.framework_id, turn.resumes, turn.can_resume = (
            invocation_id,
            resumes,
            context.is_resumable,
        )
        self.branch = turn.branch
        super().enter()

    def enter(self) -> None:
        super().enter()
        self._outer = _starting.get()
        _starting.set(self)

    def leave(self) -> None:
        _starting.set(self._outer)
        super().leave()

    def saw(self, item: Any) -> None:
        self._last = item

    def end(self, error: BaseException | None) -> None:
        if self._turn is None:
            return
        # Most callers stop reading at the answer.
        has_left = isinstance(error, GeneratorExit) and self._last is not None
        has_finished = error is None or (has_left and self._last.is_final_response())
        is_aborted = self._abort_signal is not None and self._abort_signal.is_set()
        turns().end(self._turn, "finished" if has_finished and not is_aborted else "failed")


def _rewind(service: Any, session: Any, first: str) -> None:
    """It puts the session's own keys back, and leaves the user's and the app's as they are."""
    core, thread, events = the_watch()._core, _thread(service, session), session.events[:-1]
    start = next(place for place, each in enumerate(events) if each.invocation_id == first)
    times = {each.invocation_id: each.timestamp for each in events[start:]}
    channel, prefix = core.channel(thread.namespace), core.digests.prefix(_folder(session, ""))
    losers = [each for each in turns().resting(thread) if each.framework_id in times]
    for turn in reversed(losers):
        if channel in turn.branch.counts and not turn.branch.decided:
            core.emit(channel, turn.branch, "undo", prefix=prefix)
        turns().reject(turn)
    if thread.namespace == STATE:  # other processes share the service
        for turn in losers:
            times.pop(turn.framework_id, None)
        elsewhere = [
            attempts().Abandoned("", _turn_name(invocation_id), time.time() - at, prefix)
            for invocation_id, at in times.items()
        ]
        turns().abort_abandoned(options(can_rewind=True), thread, elsewhere)


def _turn_name(invocation_id: str) -> str:
    return f"turn-{invocation_id}"[:200]


def _thread(service: Any, session: Any) -> "Thread":
    name = f"{session.app_name}/{session.user_id}/{session.id}"
    return attempts().Thread(_namespace(service), name)  # type: ignore[no-any-return]


def _namespace(service: Any) -> str:
    if hasattr(service, "_delegate"):
        return _namespace(service._delegate)
    if (name := _namespaces.get(service)) is None:
        is_private = any(e.__name__ == "InMemorySessionService" for e in type(service).__mro__)
        name = _namespaces.setdefault(service, f"{STATE}-{token_hex(6)}" if is_private else STATE)
    return name


def _folder(session: Any, key: str) -> str:
    if key.startswith("app:"):
        return f"{session.app_name}/"
    user = f"{session.app_name}/{session.user_id}/"
    return user if key.startswith("user:") else f"{user}{session.id}/"
