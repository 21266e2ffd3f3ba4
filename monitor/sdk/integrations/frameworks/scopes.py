"""Runs, attempts and tool calls, as blocks that every framework's hooks enter and leave."""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

from monitor.sdk.integrations.base import (
    current_branch,
    saw_run,
    shielded,
    start_call,
    the_watch,
    trace_labels,
)

if TYPE_CHECKING:
    from monitor.sdk.attempts import Ending, Options, Task, Turn, Turns
    from monitor.sdk.branches import Branch

Exceptions = tuple[type[BaseException], ...]

# Some providers number a reply's tool calls from zero, so a short id tells nothing apart.
_SHORTEST_UNIQUE_ID = 16

replay_checks: list[Callable[[], bool]] = []


def is_replayed() -> bool:
    """Whether this is a durable workflow's code, which is replayed and must start no run."""
    return bool(replay_checks) and any(check() for check in replay_checks)


@cache
def attempts() -> ModuleType:
    """The package `attempts`. It is slow to import, so that waits for the first run."""
    the_watch()
    from monitor.sdk import attempts

    return attempts


@cache
def turns() -> "Turns":
    return attempts().Turns.of(the_watch()._core)  # type: ignore[no-any-return]


@cache
def options(can_rewind: bool = False) -> "Options":
    given: Options = attempts().Options(discovered=True)
    return given if can_rewind else given._replace(rewind_window=0)


def unique(call_id: str | None) -> str:
    return call_id if call_id and len(call_id) >= _SHORTEST_UNIQUE_ID else ""


class Scope:
    """A branch that is the caller for a block, and ends with it."""

    branch: "Branch | None" = None

    def enter(self) -> None:
        if self.branch is not None:
            self.branch.run.core.enter(self.branch)

    def leave(self) -> None:
        if self.branch is not None:
            self.branch.run.core.leave(self.branch)

    def saw(self, item: Any) -> None:
        """The block is a stream, which has yielded this."""

    def end(self, error: BaseException | None) -> None:
        pass

    def __enter__(self) -> Self:
        self.enter()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.leave()
        self.end(error)


class TurnScope(Scope):
    """One call of an agent, or one attempt at a queue's task."""

    def __init__(
        self, framework: str, turn: "Turn", pauses: Exceptions = (), rejections: Exceptions = ()
    ) -> None:
        saw_run(framework)
        self.turn, self.branch = turn, turn.branch
        self._pauses, self._rejections = pauses, rejections

    def ending(self, error: BaseException | None) -> "Ending":
        if error is None or isinstance(error, self._pauses):
            return "finished"
        return "rejected" if isinstance(error, self._rejections) else "failed"

    def end(self, error: BaseException | None) -> None:
        turns().end(self.turn, self.ending(error))


def begin_turn(framework: str, conversation: str | None) -> "Turn":
    thread = attempts().Thread(framework, conversation) if conversation else None
    return turns().begin(options(), thread, framework, trace_labels())


def begin_attempt(
    work: str, number: int, is_redelivery: bool = False, labels: dict[str, str] | None = None
) -> "Turn":
    labels = trace_labels() | (labels or {})
    return turns().begin_attempt(options(), work, number, is_redelivery, labels)


class TaskScope(Scope):
    """One execution of a graph's node."""

    def __init__(self, turn: "Turn", task: "Task", pauses: Exceptions = ()) -> None:
        self._turn, self._pauses = turn, pauses
        self.branch = self._attempt = turn.start(task, {"node": task.name})

    def end(self, error: BaseException | None) -> None:
        if error is None or isinstance(error, self._pauses):
            self._turn.succeed(self._attempt)
        elif self._attempt.is_open:
            self._turn.fail(self._attempt)


class ToolScope(Scope):
    """One call of a tool. With one of `pauses`, it asks to be called again, as for an approval."""

    def __init__(
        self,
        name: str,
        arguments: Callable[[], object],
        call_id: str | None = None,
        pauses: Exceptions = (),
    ) -> None:
        self._name, self._arguments, self._pauses = name, arguments, pauses
        self._turn = turn = turns().around(current_branch())
        self._calls = turn.tools if turn else attempts().ToolCalls()
        self.branch = self._attempt = self._calls.start(
            turns().core, name, arguments, unique(call_id)
        )
        self.has_failed = False  # the framework may keep the error from us, and tell the model
        self.has_run = True

    def enter(self) -> None:
        super().enter()
        _tools[self._attempt] = self
        self._call = start_call(f"tool {self._name}", self._arguments)

    def end(self, error: BaseException | None) -> None:
        del _tools[self._attempt]
        is_paused = isinstance(error, self._pauses)
        has_failed = self.has_failed or (error is not None and not is_paused)
        if is_paused or not self.has_run:
            self._call.failed()
        elif has_failed:
            self._call.unanswered()
        else:
            self._call.done()
        (self._calls.fail if has_failed else self._calls.succeed)(self._attempt)
        if self._turn is None:
            self._calls.abort_failed()


_tools: "dict[Branch | None, ToolScope]" = {}


@shielded
def current_tool() -> ToolScope | None:
    return _tools.get(current_branch())
