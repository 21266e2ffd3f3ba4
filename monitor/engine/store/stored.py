"""The rows that hold a namespace in the store. They are arrays, so fields are only ever appended.

This module is not compiled, since mypyc would drop the options and the types of a `Struct`.
"""

from msgspec import Raw, Struct

from monitor.engine.state.rows import SentAlert, often_changed
from monitor.model.event import Event

_Value = Event | str | int | float | bool | None
Fields = tuple[_Value | tuple[_Value | tuple[_Value, ...], ...], ...]
"""A step, a branch or a head, as its `from_fields` takes it."""


@often_changed
class Summary(Struct, array_like=True, gc=False):
    """One segment. Segments are numbered from 1, never change, and are deleted oldest first."""

    number: int
    time: float  # nothing in it is newer
    moment: int  # when it was made
    top: int = 0  # the id of its last step
    seq: int | None = None  # the highest among its steps
    generation: int | None = None  # the highest among its writes
    is_unchecked: bool = False  # it has a rollback that read nothing back, or a gap
    rows: int = 0
    size: int = 0  # bytes in the store
    signatures: bytes = b""  # of all the values that its keys held
    cited: tuple[int, ...] = ()  # branches that its steps need, and that it does not hold
    runs: tuple[str | None, ...] = ()
    keys: tuple[str, ...] = ()
    digests: tuple[str | None, ...] = ()  # the last value of each of `keys`
    losers: tuple[int, ...] = ()  # the branches of its steps that lost
    tombstones: bytes | None = None  # of its runs; up to format 3, they were among `signatures`


class SegmentRuns(Struct, array_like=True):
    branches: list[Fields]
    sent: list[SentAlert]


class Segment(SegmentRuns):
    steps: list[Fields]


class EventOutline(Struct, frozen=True, gc=False):
    digest: str | None = None
    source: str | None = None
    exact: bool = False


class StepOutline(Struct, array_like=True, gc=False):
    id: int
    key: str
    branch: int
    seq: int | None
    time: float
    kind: int
    holds: int
    age: int
    digest: str | None
    event: EventOutline = EventOutline()
    under: int = 0
    retracted_by: int = 0
    undone: bool = False
    erased: bool = False
    erasers: tuple[int, ...] = ()


class SegmentOutline(Struct, array_like=True):
    """The first fields of a segment's steps. Eviction needs no more, and they read much faster."""

    branches: Raw
    sent: Raw
    steps: list[StepOutline]


@often_changed
class Record(Struct, array_like=True, gc=False):
    """A namespace's row in the directory. It is in memory even while the namespace is not."""

    heard: float
    due: float = 0.0  # no timer comes sooner
    size: int = 0  # all its bytes in the store
    open_branches: int = 0
    is_precious: bool = True  # it holds more than settled history
    changelog: int = 0  # how many rows
    seen_from: int = 0
    seen_to: int = 0
    segments_from: int = 1
    segments_to: int = 1
    holes_until: float = 0.0  # until then, it counts as having outgrown its share


class Notes(Struct, array_like=True, gc=False):
    """What archiving and eviction remember of a namespace."""

    archive_at: int = 0  # the moment of the next archiving
    archived_at: int = 0
    rung: float = 0.0  # the time of its last timer
    dropped_said_at: float | None = None  # when an alert last told of its `dropped` hole
    whole_size: int = 0  # of the changelog, when it was last started again
    goes_back: bool = False  # a branch has gone back over an archiving, for many keys
    omits_before: bool = False  # it has archived a write with no `before`
    doubted: dict[str, float] = {}  # until when, by prefix; it is replaced, and never changed


class ChangelogRow(Struct, array_like=True):
    head: Fields
    notes: Notes
    rows: dict[str, Raw]  # by table
    gone: dict[str, list[int]]
