"""`watch.effect`: a call that cannot be undone, such as a payment or an email."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import ContextVar
from functools import wraps
from typing import Any, Literal, Self, TypeVar, cast

from monitor.engine.rules.deeds import REPEATED_EFFECT
from monitor.model.event import EffectStatus
from monitor.sdk.core import EFFECTS, Core
from monitor.sdk.errors import grounds, refusal
from monitor.sdk.guard.checks import Draft
from monitor.sdk.report.digests import UNKNOWN
from monitor.sdk.tree import BranchState, Channel

log = logging.getLogger("rollwatch")

NAMESPACE = EFFECTS

State = Literal["new", "sent", "done", "failed", "kept", "compensated"]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# The `with` block that the caller is in. Integrations leave the calls inside it to that block.
enclosing: ContextVar["Effect | None"] = ContextVar("rollwatch effect", default=None)


class Effect:
    """One call. Made by `Watch.effect`, and described in docs/sdk.md.

    Without a `with` block, call `begin()`, and then `done()`, `failed()` or, if the outcome is
    unknown, nothing. Any thread or task may end it.
    """

    def __init__(
        self,
        core: Core,
        channel: Channel,
        key: object,
        arguments: object = UNKNOWN,
        idempotency_key: object = None,
        discovered: bool = False,
    ) -> None:
        self.state: State = "new"
        self._core, self._channel, self._discovered = core, channel, discovered
        self._key, self._arguments, self._idempotency_key = key, arguments, idempotency_key
        self._branch: BranchState | None = None
        self._fields: dict[str, Any] = {}
        self._outer: Effect | None = None
        self._is_in_block = False

    def begin(self, *, guard: bool = True, wait: bool = True) -> Self:
        """Report `sent`, as the current caller. Make the call after this returns.

        With `guard`, it raises RepeatedEffectError if an earlier attempt may have done the deed.
        With `wait`, it returns once Kafka has the event, or after `Waits.effect` seconds.
        """
        core, fields = self._core, self._describe()
        with core.lock:  # so that of two hedges, only one passes the guard
            if self.state != "new":
                raise RuntimeError("an effect is one call: use watch.effect again for the next")
            self._branch, self._fields = core.caller(), fields
            if self._branch is not None:
                self._name_the_work(self._branch)
                if guard and core.guarded:
                    self._ask_guard(self._branch)
            self._report("sent")
        if wait:
            try:
                self._hurry()
            except BaseException:  # it was interrupted, so the call will not be made
                self.failed()
                raise
        return self

    async def abegin(self, *, guard: bool = True, wait: bool = True) -> Self:
        """As `begin`, but the event loop goes on while it waits."""
        self.begin(guard=guard, wait=False)
        if wait and (stream := self._core.reporter.stream) is not None:
            try:
                await stream.ahurry(stream.waits.effect)
            except BaseException:
                self.failed()
                raise
        return self

    def done(self) -> None:
        """It took place. Only the first outcome of a call counts."""
        with self._core.lock:
            if self.state == "sent":
                self._report("done")

    def failed(self) -> None:
        """It certainly did not take place: the receiver declined, or no connection was made."""
        with self._core.lock:
            if self.state == "sent":
                self._report("failed")
        if self.state == "done":  # the block had ended before the code read the reply
            self.compensated()

    def kept(self) -> None:
        """The caller skips the call, and takes an earlier attempt's effect for its own."""
        fields = self._describe()
        with self._core.lock:
            if self.state != "new":
                raise RuntimeError("only an effect that has not begun can keep an earlier one")
            self._branch, self._fields = self._core.caller(), fields
            if self._branch is not None:
                self._name_the_work(self._branch)
                self._report("kept")

    def compensated(self) -> None:
        """It was taken back, as by a refund. If it never began, an earlier attempt's was."""
        key = self._core.digests.key(self._key)
        with self._core.lock:
            if self.state in ("failed", "compensated"):
                return
            branch = self._core.caller() if self.state == "new" else self._branch
            if branch is not None:
                self._core.emit(self._channel, branch, "undo", key=key, partial=True)
                if self.state in ("sent", "done"):
                    branch.count_effect(-1)
            elif self.state == "new" and not self._discovered:
                log.warning("the compensation of %r is outside any branch, and is not counted", key)
            if self.state != "new":
                self.state = "compensated"
        # If it died with the process, on-call would be told to refund a second time.
        self._hurry(wait=not is_on_a_loop())

    def _hurry(self, wait: bool = True) -> None:
        if (stream := self._core.reporter.stream) is not None:
            stream.hurry(stream.waits.effect if wait else 0)

    def __enter__(self) -> Self:
        return self._afresh().begin()._enclose()

    def _afresh(self) -> Self:
        """A retry loop may enter the same effect again, which is another call."""
        if not self._is_in_block:
            self.state = "new"
        return self

    def _enclose(self) -> Self:
        self._outer, self._is_in_block = enclosing.get(), True
        enclosing.set(self)
        return self

    def _leave(self) -> None:
        self._is_in_block = False
        enclosing.set(self._outer)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._leave()
        if kind is None:
            self.done()

    async def __aenter__(self) -> Self:
        return (await self._afresh().abegin())._enclose()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.__exit__(kind)

    def __call__(self, function: _Function) -> _Function:
        """Each call of `function` is an effect. A key that is callable gets its arguments."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a generator runs after its call: use `with watch.effect` inside it")
        signature = inspect.signature(function)

        def effect_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Effect:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = (self._key, self._arguments, self._idempotency_key)
            key, arguments, once = (_value_of(each, args, kwargs, bound) for each in given)
            if arguments is UNKNOWN:
                arguments = {n: v for n, v in bound.arguments.items() if n not in ("self", "cls")}
            return Effect(self._core, self._channel, key, arguments, once, self._discovered)

        @wraps(function)
        def plain(*args: Any, **kwargs: Any) -> Any:
            effect = effect_of(args, kwargs).begin()._enclose()
            try:
                result = function(*args, **kwargs)
            finally:
                effect._leave()
            return effect._end_with(result)

        @wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            async with effect_of(args, kwargs):
                return await function(*args, **kwargs)

        return cast(_Function, awaited if inspect.iscoroutinefunction(function) else plain)

    def _end_with(self, result: object) -> object:
        """A plain function may only start the call, as a wrapper of an `async` one does."""
        if inspect.iscoroutine(result):
            return self._awaiting(result)
        if isinstance(result, Future | asyncio.Future):
            result.add_done_callback(self._end_if_it_succeeded)
        else:
            self.done()
        return result

    def _end_if_it_succeeded(self, call: Future[Any] | asyncio.Future[Any]) -> None:
        if not call.cancelled() and call.exception() is None:
            self.done()

    async def _awaiting(self, call: Coroutine[Any, Any, object]) -> object:
        self._enclose()
        try:
            result = await call
        finally:
            self._leave()
        self.done()
        return result

    def _describe(self) -> dict[str, Any]:
        digests, once = self._core.digests, self._idempotency_key
        if callable(self._key):
            raise TypeError("a key that is a function is for the decorator")
        # The receiver sees text, whether one attempt holds it as a UUID and the next as bytes.
        text = once.decode("latin-1") if isinstance(once, bytes) else str(once)
        return {
            "key": digests.key(self._key),
            "digest": digests.of(self._arguments),
            "idempotency_key": digests.of(text) if once is not None and text else None,
            "irreversible": True,
            "discovered": self._discovered,
        }

    def _name_the_work(self, caller: BranchState) -> None:
        """An attempt that resumes a task may not know who ran it before, but both know the task."""
        for branch in caller.lineage():
            if (work := branch.work()) is None:
                continue
            if branch.is_open and self._channel not in branch.named_work_in:
                branch.named_work_in += (self._channel,)
                if branch.retry_of is None and self._channel not in branch.counts:
                    self._core.join(self._channel, branch, retry_of=work)
                else:
                    self._core.emit(self._channel, branch, "fork", retry_of=work)
            return  # the steps of a task that resumes are not its own work

    def _ask_guard(self, branch: BranchState) -> None:
        draft = Draft(self._core)
        draft.add(self._channel, branch, "write", status="done", **self._fields)
        if alerts := grounds(draft.alerts()):
            if any(alert.rule == REPEATED_EFFECT.name for alert in alerts):
                # If the branch goes on and commits, the effect that it asked for is wanted.
                self._core.emit(self._channel, branch, "write", status="kept", **self._fields)
            raise refusal(f"Refused a call by {branch.name!r}. If it went ahead:", alerts)

    def _report(self, status: EffectStatus) -> None:
        self.state = status
        self._core.emit(self._channel, self._branch, "write", status=status, **self._fields)
        if status != "sent" and not self._discovered:
            # A wait would widen the gap in which a crash leads to a second payment.
            self._hurry(wait=False)


def _value_of(
    given: object, args: tuple[Any, ...], kwargs: dict[str, Any], bound: inspect.BoundArguments
) -> object:
    """A function may name the parameters otherwise, and need not repeat their defaults."""
    if not callable(given):
        return given
    try:
        inspect.signature(given).bind(*args, **kwargs)
    except (TypeError, ValueError):  # the second is for a builtin with no signature
        return given(*bound.args, **bound.kwargs)
    return given(*args, **kwargs)


def is_on_a_loop() -> bool:
    return asyncio._get_running_loop() is not None
