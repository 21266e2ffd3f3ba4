"""The rows that hold a namespace in the store. They are arrays, so fields are only ever appended.

This module is not compiled, since mypyc would drop the options and the types of a `Struct`.
"""

from msgspec import Raw, Struct

from monitor.engine.state.rows import Branch, Head, SentAlert, Step, often_changed


@often_changed
class Summary(Struct, array_like=True, gc=False):
    """One segment. Segments are numbered from 1, never change, and are forgotten oldest first."""

    number: int
    time: float  # nothing in it is newer
    moment: int  # when it was made
    top: int = 0  # the id of its last step
    seq: int | None = None  # the highest among its steps
    generation: int | None = None  # the highest among its writes
    is_unchecked: bool = False  # it has a rollback that read nothing back, or a gap
    rows: int = 0
    size: int = 0  # bytes in the store
    signatures: bytes = b""  # of all its values, each key's last value last, and of its branches
    cited: tuple[int, ...] = ()  # branches that its steps need, and that it does not hold
    runs: tuple[str | None, ...] = ()
    keys: tuple[str, ...] = ()
    digests: tuple[str | None, ...] = ()  # the last value of each of `keys`


class SegmentRuns(Struct, array_like=True):
    branches: list[Branch]
    sent: list[SentAlert]


class Segment(SegmentRuns):
    steps: list[Step]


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


class Notes(Struct, array_like=True, gc=False):
    """What archiving and eviction remember of a namespace."""

    archive_at: int = 0  # the moment of the next archiving
    archived_at: int = 0
    rung: float = 0.0  # the time of its last timer
    dropped_said_at: float | None = None  # when an alert last told of its `dropped` hole
    whole_size: int = 0  # of the changelog, when it was last started again
    goes_back: bool = False  # a branch has gone back over an archiving, for many keys
    omits_before: bool = False  # since its first eviction, a write has come with no `before`


class ChangelogRow(Struct, array_like=True):
    head: Head
    notes: Notes
    rows: dict[str, Raw]  # by table
    gone: dict[str, list[int]]
