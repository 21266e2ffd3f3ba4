"""As `around`, for methods that are generators.

A generator runs in its reader's context, so its branch is the caller only while it makes an item.
Each wrapper is a real generator, since web frameworks ask what kind a result is.
"""

import sys
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import partial, wraps
from inspect import isasyncgenfunction, iscoroutinefunction
from typing import Any, TypeVar

from monitor.sdk.instrument.shield import hide_frame, note_fault
from monitor.sdk.integrations.base import shielded
from monitor.sdk.integrations.frameworks.scopes import Scope

_Begin = TypeVar("_Begin", bound=Callable[..., Scope | Awaitable[Scope | None] | None])


def around_stream(owner: Any, name: str) -> Callable[[_Begin], _Begin]:
    """The function gets the call's arguments when the first item is asked for."""

    def install(begin: _Begin) -> _Begin:
        original = getattr(owner, name)
        wrap = _async_stream if isasyncgenfunction(original) else _stream
        setattr(owner, name, wraps(original)(wrap(original, begin)))
        return begin

    return install


async def shielded_await(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return await function(*args, **kwargs)
    except Exception as error:
        note_fault(function, error)


@shielded
def _end(scope: Scope, error: BaseException | None) -> None:
    scope.end(error)


@shielded
def _saw(scope: Scope, item: object) -> None:
    scope.saw(item)


def _stream(original: Callable[..., Any], begin: Callable[..., Any]) -> Callable[..., Any]:
    begin = shielded(begin)

    def stream(*args: Any, **kwargs: Any) -> Generator[Any, None, Any]:
        items = original(*args, **kwargs)
        scope, step = begin(*args, **kwargs) or Scope(), items.__next__
        while True:
            scope.enter()
            try:
                item = step()
            except StopIteration as stop:
                _end(scope, None)
                return stop.value
            except BaseException as error:
                _end(scope, error)
                hide_frame(error)
                raise
            finally:
                scope.leave()
            _saw(scope, item)
            try:
                yield item
                step = items.__next__
            except BaseException as thrown:
                hide_frame(thrown)
                step = partial(items.throw, thrown)

    return stream


def _async_stream(original: Callable[..., Any], begin: Callable[..., Any]) -> Callable[..., Any]:
    is_awaited = iscoroutinefunction(begin)
    begin = partial(shielded_await, begin) if is_awaited else shielded(begin)

    async def stream(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, None]:
        items = original(*args, **kwargs)
        begun: Any = begin(*args, **kwargs)
        scope, step = (await begun if is_awaited else begun) or Scope(), _first_step(items)
        while True:
            scope.enter()
            try:
                item = await step
            except StopAsyncIteration:
                _end(scope, None)
                return
            except BaseException as error:
                _end(scope, error)
                hide_frame(error)
                raise
            finally:
                scope.leave()
            _saw(scope, item)
            try:
                yield item
                step = anext(items)
            except BaseException as thrown:
                hide_frame(thrown)
                step = items.athrow(thrown)

    return stream


def _first_step(items: AsyncGenerator[Any, None]) -> Awaitable[Any]:
    """Hide `items` from the event loop, whose shutdown would close it and ours at once."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return anext(items)
    finally:
        sys.set_asyncgen_hooks(*hooks)
