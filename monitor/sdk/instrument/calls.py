"""A call that leaves the process: an effect if it is declared, and else a line of the summary."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Self

from monitor.sdk.instrument import process
from monitor.sdk.instrument.seen import UndeclaredCall, seen
from monitor.sdk.instrument.shield import note_fault, shielded

UNREADABLE = object()
"""Arguments that cannot be looked at without using them up, such as a stream."""


class Call:
    """No method raises, and only the first outcome counts.

    As a context manager, it is done at the end of the block, and unanswered after an exception.
    """

    def done(self) -> None:
        """It took place."""

    def failed(self) -> None:
        """It certainly did not take place."""

    def unanswered(self) -> None:
        """It is over, and nobody knows whether it took place."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.done()
        else:
            self.unanswered()


UNREPORTED = Call()


class _Undeclared(Call):
    """The summary lists it if its branch loses, or if it gets no answer and so may be resent."""

    def __init__(self, what: UndeclaredCall) -> None:
        self._what, self._branch = what, process.current_branch()
        if self._branch is not None:
            seen.touch(self._branch, what)

    @shielded
    def unanswered(self) -> None:
        seen.list_now(self._branch, self._what)


def start_call(
    call: str,
    arguments: Callable[[], object],
    *,
    idempotency_key: Callable[[], object] = lambda: None,
    is_declared: bool = False,
    is_harmless: bool = False,
) -> Call:
    """`call` is what `[[effect]]` matches. The two functions are asked only about an effect.

    The summary leaves out a call that `is_harmless`, as a GET is, but the policy can declare it.
    """
    try:
        if process.watch is None:
            process.show_on_the_sources_page()
        declaration = _import_late("declared").declaration_of(call)
        if declaration is None and not is_declared:
            return UNREPORTED if is_harmless else _Undeclared(UndeclaredCall(call))
        process.the_watch()  # first, since it imports the SDK under a lock
        effect = _import_late("deeds").begin_effect(
            call, declaration, arguments(), idempotency_key()
        )
        return effect or UNREPORTED
    except Exception as error:
        note_fault(start_call, error)
        return UNREPORTED


@cache
def _import_late(name: str) -> ModuleType:
    """Imports a module at first need, since it loads the SDK and would slow the start."""
    return import_module(f"{__package__}.{name}")
