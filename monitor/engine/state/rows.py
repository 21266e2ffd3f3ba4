"""Everything that the engine remembers of a namespace, as rows that can be stored one by one.

A row's `id` is the moment at which it was made: a counter of the namespace, so ids also give
order. Rows name each other by id. They are stored as arrays, so fields are only ever appended.

This module is not compiled, since mypyc would drop the options and the types of a `Struct`.
"""

from typing import Final, NamedTuple, TypeVar

from msgspec import Struct

from monitor.engine.state.native_rows import NO_EVENT as NO_EVENT
from monitor.engine.state.native_rows import Branch as Branch
from monitor.engine.state.native_rows import Step as Step
from monitor.model.event import Event

# A branch is COMMITTED from its own commit until all its ancestors have committed too.
OPEN: Final = 0
COMMITTED: Final = 1
SURVIVED: Final = 2
LOST: Final = 3

# Kinds of step. All but ROLLBACK are values that a key can hold.
WRITE: Final = 0
ORIGINAL: Final = 1  # what the key held before the first write that is remembered
ADOPTED: Final = 2  # an unreported write, shown by a `before`
SEEN: Final = 3  # an unreported write, shown only by a read
WRONG: Final = 4  # left by an undo, though the key never held it
ROLLBACK: Final = 5

ORIGINAL_AGE: Final = 0
WRONG_AGE: Final = 1
UNPLACED: Final = -1
UNTIL_FURTHER_NOTICE: Final = 2**62  # in place of a moment
OUTSIDER: Final = Branch(0, NO_EVENT, 0, 0.0, 0, state=SURVIVED)

Exhibit = tuple[int, Event]
"""An event and the moment at which it was judged."""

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


class Hole(NamedTuple):
    """A part of a namespace's history that the engine lacks. `holes.py` has the causes."""

    moment: int = 0  # it lies before this moment
    until: float = 0.0  # it matters until this time
    seq: int | None = None  # the highest in it, where that is known
    generation: int | None = None  # the same


NO_HOLE: Final = Hole()


@often_changed
class Head(Struct, array_like=True, gc=False):
    """What belongs to the namespace as a whole."""

    heard: float
    moment: int = WRONG_AGE
    events: int = 0
    sweep_due: float = 0.0
    text_size: int = 0  # a running estimate for one event, for the memory budget
    blind_seq: int | None = None  # the latest event whose effect a late write could have changed
    dropped: Hole = NO_HOLE
    missed: Hole = NO_HOLE
    evicted: tuple[Hole, ...] = ()  # one for each time at which tombstones expire
    high_water: int | None = None  # the generation high-water mark
    high_water_proof: tuple[Exhibit, ...] = ()  # outlives the rows that it was cut from
    high_water_branch: int = 0
    regressed: bool = False
    miscounted_at: int = 0  # when a branch last turned out to have lost events
    restores: tuple[Exhibit, ...] = ()  # the latest of each scope, oldest first
    unheard: int = 0  # up to this moment, events were judged without those of a live source
    unheard_source: str | None = None  # that source, if it has vanished
    unvouched_until: float = 0.0  # till then, a producer that reports no progress may be behind
    foretold: tuple[str, ...] = ()  # the ids of alerts that went out ahead of their events' turn
    unwritten: tuple[Exhibit, ...] = ()  # the latest reads of values that nobody had written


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
