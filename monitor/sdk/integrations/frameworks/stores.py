"""Reports what is done to a framework's own store or session, which nobody has declared."""

from typing import Literal

from monitor.sdk.instrument import process
from monitor.sdk.integrations.base import current_branch, saw_write, the_watch

ABSENT = object()


def is_watching() -> bool:
    """Whether a run has started. Before that, no write can repair a loser's, so none matters."""
    return process.watch is not None


def report(
    namespace: str, op: Literal["read", "write", "undo"], key: str, value: object, stem: str = ""
) -> None:
    """`stem` is what the name of a store that is private to the process starts with."""
    core, branch = the_watch()._core, current_branch()
    if branch is not None and branch.state == "survived":
        branch = None  # a task that it left running
    key, digest = core.digests.key(key), "" if value is ABSENT else core.digests.of(value)
    if op == "write":
        core.emit(core.channel(namespace), branch, op, key=key, digest=digest, discovered=True)
        saw_write(namespace, key, f"{stem}*" if stem else None)
    elif branch is not None:
        core.emit(core.channel(namespace), branch, op, key=key, digest=digest)
