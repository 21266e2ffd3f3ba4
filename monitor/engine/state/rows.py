"""Everything that the engine remembers of a namespace, as rows that can be stored one by one.

A row's `id` is the moment at which it was made: a counter of the namespace, so ids also give
order. Rows name each other by id. They are stored as arrays, so fields are only ever appended.

This module is not compiled, since mypyc would drop the options and the types of a `Struct`.
"""

from typing import Final, TypeVar

from msgspec import Struct

# The rest of the engine takes all rows and their constants from here, native or not.
from monitor.engine.state.native_rows import *  # noqa: F403
from monitor.engine.state.native_rows import Branch, Exhibit, Step
from monitor.model.event import Event

_Kind = TypeVar("_Kind", bound=type[Struct])


def often_changed(kind: _Kind) -> _Kind:
    """For a struct with `gc=False`. msgspec's own setter only serves the garbage collector, and
    takes four times as long as Python's."""
    for name in ("__setattr__", "__delattr__"):
        setattr(kind, name, getattr(object, name))
    return kind


class Row(Struct, array_like=True, gc=False):
    id: int


class Finding(Row):
    """A suspicion that waits for fates. It sets only the fields that its kind needs."""

    kind: str  # which judge looks at it
    branch: int = 0  # the one that acted
    step: int = 0  # the value or the rollback that is in question
    moment: int = 0  # the point in that key's history at which it is in question
    at: int = 0  # when `event` was judged
    event: Event | None = None
    waits: tuple[int, ...] = ()
    due: float = 0.0  # from then on, committed branches count as survivors
    uncommitted: bool = False
    after_abort: bool = False
    stale: bool = False
    has_rivals: bool = False  # it waits for any open branch of its run that is not an ancestor
    paused: bool = False  # it is not judged until it is due, or resumed
    call: int = 0
    other: int = 0  # a second branch, whose fate the verdict rests on
    namesake: int = 0  # the ended branch whose name `branch` has taken


class LogPosition(Row):
    """The latest position taken in a shared log."""

    key: str
    branch: int
    event: Event
    time: float


class Call(Row):
    """One call for a deed, which took place or may have."""

    event: Event  # its `sent`, until it is answered
    at: int  # when that was judged
    time: float
    attempts: tuple[int, ...]  # the one that made it, and then its ancestors
    undo: Exhibit | None = None  # its compensation
    is_kept: bool = False  # an alert has said to compensate its twins instead
    shared: int = 0  # if a retry has kept an effect: its call, on that call and on the retry's


class Attempt(Row):
    """What calls need of a branch, for longer than the branch is remembered."""

    first: Event
    time: float  # when it last changed, or one of its retries did
    branch: int = 0  # 0 while it is known only by name
    retries: int = 0  # an earlier attempt at the same work
    end: Exhibit | None = None
    lost: bool = False
    gap: bool = False  # it ended with events missing
    is_retried: bool = False
    run_id: str | None = None  # on a first attempt: that of the incident which its retries share


class SentAlert(Row):
    """An alert that went out, or was muted."""

    rule: str
    culprit: int
    victim: int
    muted: bool
    time: float
    evidence: tuple[Exhibit, ...] = ()  # kept only where a retry would need it
    key: str | None = None  # for a rule that alerts once for each key; or a vanished source


ROW_TYPES: Final[dict[str, type[Row | Branch | Step]]] = {
    "branches": Branch,
    "steps": Step,
    "findings": Finding,
    "scans": Finding,
    "slots": LogPosition,
    "sent": SentAlert,
    "calls": Call,
    "attempts": Attempt,
}
"""By table, which is also the name of the dict in a `Space`."""
