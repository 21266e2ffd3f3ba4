"""Reports a declared call as an effect, and names its deed from its target and its arguments."""

import os
import time
from collections import OrderedDict, deque
from collections.abc import Mapping
from secrets import token_hex
from typing import TYPE_CHECKING, Any, NamedTuple

from monitor.model.policy import DeclaredCall
from monitor.sdk.attempts.inner import ToolCall
from monitor.sdk.branches import Branch, Run
from monitor.sdk.core import Core
from monitor.sdk.effects import Effect, is_on_a_loop
from monitor.sdk.guard import outcomes
from monitor.sdk.guard.commit import commit
from monitor.sdk.instrument import baggage
from monitor.sdk.instrument.calls import UNREADABLE, Call
from monitor.sdk.instrument.declared import NEEDS_TRUE, can_be_taken_back, takes_back
from monitor.sdk.instrument.patterns import call_pattern
from monitor.sdk.instrument.process import the_watch
from monitor.sdk.instrument.seen import LONE_CALLS, MAX_UNDECLARED, UndeclaredCall, seen
from monitor.sdk.instrument.shield import delay_the_call, shielded
from monitor.sdk.instrument.threads import enclosing_effect
from monitor.sdk.report.digests import UNKNOWN

if TYPE_CHECKING:
    from monitor.sdk.report.streaming import Stream

RETRY_WINDOW = 300.0  # seconds in which a call outside any run retries an unanswered one
_MOST_REMEMBERED = 1000
_MOST_OF_A_RUN = 32


class _Unanswered(NamedTuple):
    run: Run
    branch: str
    time: float


class _Memory:
    """What this process remembers of its calls. The core's lock covers it."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        self.has_called = False
        self.unanswered: OrderedDict[str, _Unanswered] = OrderedDict()  # by deed
        self.refundable: OrderedDict[str, deque[tuple[str, Effect]]] = OrderedDict()  # by run


_memory = _Memory()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_memory.start_afresh)


def begin_effect(
    call: str, declaration: DeclaredCall | None, arguments: Any, idempotency_key: object
) -> Call | None:
    if enclosing_effect() is not None or (call in NEEDS_TRUE and _only_prepares(call, arguments)):
        return None
    watch = the_watch()
    core, branch = watch._core, watch.current
    if branch is not None and branch.state == "survived":
        branch = None  # a task that a run started, and that has outlived it
    if branch is not None and not call.startswith("tool "):
        _cover_tool(branch)
    if declaration and declaration.compensates and branch is not None:
        with core.lock:
            made = _memory.refundable.get(branch.run.name, ())
            for paid, effect in reversed(made):
                if effect.state in ("sent", "done") and takes_back(declaration, paid):
                    return _Compensation(effect)
    arguments = UNKNOWN if arguments is UNREADABLE else arguments
    which = of_all = core.digests.of(arguments)
    if declaration and declaration.fields:
        which = core.digests.of(_identity(arguments, declaration.fields))
    # With no digest, nothing tells it from another deed, so it must not pass for a repeat.
    name = core.digests.of(f"{call} {which or idempotency_key or token_hex(16)}") or ""
    deed = f"{call_pattern(call)}#{name[:16]}"
    effect = watch.effect(deed, of_all or UNKNOWN, idempotency_key)
    return _Effect(core, call, deed, effect, branch)


def _cover_tool(branch: Branch | None) -> None:
    """The summary need not offer the tool that makes a declared request."""
    while branch is not None and not isinstance(branch, ToolCall):
        branch = branch.parent
    if branch is not None and len(seen.covered) < MAX_UNDECLARED:
        seen.covered.add(UndeclaredCall(call_pattern(f"tool {branch.tool}")))


def _only_prepares(call: str, arguments: Any) -> bool:
    return isinstance(arguments, Mapping) and str(arguments.get(NEEDS_TRUE[call])).lower() != "true"


def _identity(arguments: object, fields: tuple[str, ...]) -> object:
    """The values of the fields. If one is missing, all arguments count, to keep deeds apart."""
    try:
        return [_field(arguments, name) for name in fields]
    except LookupError:
        return arguments


def _field(arguments: Any, name: str) -> object:
    if not isinstance(arguments, Mapping):
        raise KeyError(name)
    if name in arguments:
        return arguments[name]
    outer, _, inner = name.partition(".")
    return _field(arguments[outer], inner)


class _Compensation(Call):
    def __init__(self, effect: Effect) -> None:
        self._effect: Effect | None = effect

    @shielded
    def done(self) -> None:
        if self._effect is not None:
            self._effect.compensated()

    def failed(self) -> None:
        self._effect = None

    unanswered = failed


class _UntilKafkaHasIt(NamedTuple):
    """A process that dies in the call must leave its `sent`. No event loop is ever blocked."""

    stream: "Stream"
    call: Call

    def wait(self) -> None:
        if is_on_a_loop():
            return
        waits = self.stream.waits
        try:
            # The first call also waits for the connection.
            self.stream.hurry(waits.observed_call if _memory.has_called else waits.effect)
        except BaseException:  # it was interrupted, so the call will not be made
            self.call.failed()
            raise
        _memory.has_called = True

    async def await_(self) -> None:
        try:
            if is_on_a_loop():  # and not under trio
                await self.stream.ahurry(self.stream.waits.observed_call)
        except BaseException:
            self.call.failed()
            raise


class _Effect(Call):
    """A declared call. Outside any branch it gets a branch, which loses if no answer comes."""

    def __init__(
        self, core: Core, call: str, deed: str, effect: Effect, branch: Branch | None
    ) -> None:
        self._core, self._deed, self._effect = core, deed, effect
        self._own: Branch | None = None
        if branch is None:
            with core.lock:
                self._own = baggage.child_of_caller(core) or self._fork()
            with self._own:
                effect.begin(guard=False, wait=False)
        else:
            if can_be_taken_back(call):
                with core.lock:
                    made = _memory.refundable.pop(branch.run.name, deque(maxlen=_MOST_OF_A_RUN))
                    made.append((call, effect))
                    _remember(_memory.refundable, branch.run.name, made)
            effect.begin(guard=False, wait=False)
        if core.reporter.stream is not None:
            core.reporter.stream.hurry(0)
            delay_the_call(_UntilKafkaHasIt(core.reporter.stream, self))

    def _fork(self) -> Branch:
        earlier = _memory.unanswered.pop(self._deed, None)
        if earlier is None or time.monotonic() - earlier.time > RETRY_WINDOW:
            seen.runs[LONE_CALLS] += 1
            branch = Run(self._core, f"call-{token_hex(6)}").branch("attempt-1")
        else:
            number = int(earlier.branch.rpartition("-")[2]) + 1
            branch = earlier.run.branch(f"attempt-{number}", retry_of=earlier.branch)
        branch.is_discovered = True
        return branch

    @shielded
    def done(self) -> None:
        self._effect.done()
        if self._own is not None and self._own.is_open:
            commit(self._core, [self._own], force=True)

    @shielded
    def failed(self) -> None:
        if self._effect.state == "sent":
            self._effect.failed()
        self.unanswered()

    @shielded
    def unanswered(self) -> None:
        if (own := self._own) is None or not own.is_open:
            return
        outcomes.abort(self._core, [own])
        if own.parent_name is None and (self._effect.state == "sent" or own.retry_of):
            with self._core.lock:
                earlier = _Unanswered(own.run, own.name, time.monotonic())
                _remember(_memory.unanswered, self._deed, earlier)


def _remember(latest: OrderedDict[str, Any], name: str, value: object) -> None:
    latest[name] = value
    if len(latest) > _MOST_REMEMBERED:
        latest.popitem(last=False)
