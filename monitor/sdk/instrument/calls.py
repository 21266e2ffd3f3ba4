"""A call that leaves the process: an effect if it is declared, and else a line of the summary."""

from collections.abc import Callable, Mapping
from typing import Any, Self

from monitor.sdk.instrument import process
from monitor.sdk.instrument.patterns import literal
from monitor.sdk.instrument.seen import seen
from monitor.sdk.instrument.shield import shielded


class Call:
    """No method raises. Unless `done` or `failed` is called, nobody knows whether it took place.

    As a context manager, it is done at the end of the block, and unknown after an exception.
    """

    def done(self) -> None:
        """It took place."""

    def failed(self) -> None:
        """It certainly did not take place."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.done()


UNREPORTED = Call()


class _Effect(Call):
    def __init__(self, deed: str, arguments: object, idempotency_key: object) -> None:
        self._core = core = process.the_watch()._core
        self._channel, self._branch = core.channel("effects"), core.caller()
        self._fields = {
            "key": core.digests.key(deed),
            "digest": core.digests.of(arguments),
            "irreversible": True,
            "idempotency_key": idempotency_key and core.digests.of(idempotency_key),
        }
        self._report("sent")

    @shielded
    def _report(self, status: str) -> None:
        self._core.emit(self._channel, self._branch, "write", status=status, **self._fields)

    def done(self) -> None:
        self._report("done")

    def failed(self) -> None:
        self._report("failed")


def tool_call(name: str, arguments: object) -> Call:
    """The tool is about to run. Leave out arguments that differ between attempts, like its id."""
    return start_call(f"tool {name}", lambda: arguments)


def start_call(
    call: str,
    arguments: Callable[[], object],
    *,
    idempotency_key: object = None,
    is_declared: bool = False,
) -> Call:
    """`call` is what `[[effect]]` matches. `arguments` is asked only if it is an effect."""
    return _start(call, arguments, idempotency_key, is_declared) or UNREPORTED


@shielded
def _start(
    call: str, arguments: Callable[[], object], idempotency_key: object, is_declared: bool
) -> Call | None:
    from monitor.sdk.instrument.declared import declaration_of

    declaration = declaration_of(call)
    if declaration is None and not is_declared:
        if process.watch is not None and (branch := process.watch._core.caller()) is not None:
            seen.touch(branch, ("effect", literal(call), ""))
        return None
    given = arguments()
    identity = _identity(given, declaration.fields if declaration else ())
    digest = process.the_watch().digest([call, identity])
    return _Effect(f"{call}#{digest}", given, idempotency_key)


def _identity(arguments: object, fields: tuple[str, ...]) -> object:
    """If a field is missing, the others could make two deeds look like one, so all count."""
    try:
        return [_field(arguments, name) for name in fields] if fields else arguments
    except LookupError:
        return arguments


def _field(arguments: Any, name: str) -> object:
    if not isinstance(arguments, Mapping):
        raise KeyError(name)
    if name in arguments:
        return arguments[name]
    outer, _, inner = name.partition(".")
    return _field(arguments[outer], inner)
