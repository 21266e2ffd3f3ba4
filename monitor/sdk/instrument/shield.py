"""Observes a library's calls without changing them, and keeps our errors from the caller."""

import threading
from collections.abc import Callable, Generator
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeVar

from monitor.sdk.instrument.family import say
from monitor.sdk.instrument.seen import seen

_P = ParamSpec("_P")
_T = TypeVar("_T")
Observation = Generator[None, Any, None]
Observer = Callable[..., Observation]


class Delay(Protocol):
    """What an observed call waits for before it is made."""

    def wait(self) -> None: ...

    async def await_(self) -> None: ...


class _Next(threading.local):
    delay: Delay | None = None


_next = _Next()


def delay_the_call(delay: Delay) -> None:
    """For an observer, just before its `yield`.

    The wait is not shielded, since an error in it is the application's own: a cancellation, or
    what a signal's handler raises, such as Celery's soft time limit.
    """
    _next.delay = delay


def note_fault(where: Callable[..., object], error: BaseException) -> None:
    """The error's own text is left out, since it may quote the application's data."""
    place = f"{where.__module__.rpartition('.')[2]}.{where.__name__}"
    seen.faults[place] += 1
    if seen.faults[place] == 1:
        last = error.__traceback__
        while last is not None and last.tb_next is not None:
            last = last.tb_next
        at = f" at {last.tb_frame.f_code.co_filename}:{last.tb_lineno}" if last else ""
        say(f"{place} failed ({type(error).__name__}{at}), so some events are missing.")


def shielded(function: Callable[_P, _T]) -> Callable[_P, _T | None]:
    """For a plain function that a library calls. After an error it returns None."""

    @wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            note_fault(function, error)
            return None

    return call


def hide_frame(error: BaseException) -> None:
    """Call it where the error is caught, before a bare `raise`."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def around(owner: Any, name: str, *, awaited: bool | None = None) -> Callable[[Observer], Observer]:
    """Has a generator observe each call of a method, plain or async, which it cannot change.

    It gets the call's arguments. Its one `yield` gives the result, or raises what the call raised.
    It may return before that, to ignore the call. `awaited` is for what returns a coroutine
    without being an `async def`.
    """
    original = getattr(owner, name)
    if (is_awaited := awaited) is None:
        from inspect import iscoroutinefunction

        is_awaited = iscoroutinefunction(original)

    def install(observer: Observer) -> Observer:
        wrapper = (_awaiting if is_awaited else _calling)(original, observer)
        setattr(owner, name, wraps(original)(wrapper))
        return observer

    return install


def _calling(original: Callable[..., Any], observer: Observer) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        _next.delay = None
        observation = _begin(observer, args, kwargs)
        try:
            if (delay := _next.delay) is not None:
                delay.wait()
            result = original(*args, **kwargs)
        except BaseException as error:
            _raised(observer, observation, error)
            raise
        if observation is not None:
            _returned(observer, observation, result)
        return result

    return call


def _awaiting(original: Callable[..., Any], observer: Observer) -> Callable[..., Any]:
    async def call(*args: Any, **kwargs: Any) -> Any:
        _next.delay = None
        observation = _begin(observer, args, kwargs)
        try:
            if (delay := _next.delay) is not None:
                await delay.await_()
            result = await original(*args, **kwargs)
        except BaseException as error:
            _raised(observer, observation, error)
            raise
        if observation is not None:
            _returned(observer, observation, result)
        return result

    return call


def _begin(observer: Observer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Observation | None:
    try:
        observation = observer(*args, **kwargs)
        for _ in observation:
            return observation
    except Exception as error:
        note_fault(observer, error)
    return None


def _returned(observer: Observer, observation: Observation, result: object) -> None:
    try:
        observation.send(result)
    except StopIteration:
        pass
    except Exception as error:
        note_fault(observer, error)


def _raised(observer: Observer, observation: Observation | None, error: BaseException) -> None:
    """The traceback is left as it would be unwatched, with no frame of ours."""
    traceback = error.__traceback__
    try:
        if observation is not None:
            observation.throw(error)
    except StopIteration:
        pass
    except BaseException as raised:
        is_the_calls = raised is error or raised.__cause__ is error
        if not is_the_calls and not isinstance(raised, Exception):
            raise
        if not is_the_calls:
            note_fault(observer, raised)
    error.__traceback__ = traceback and traceback.tb_next
