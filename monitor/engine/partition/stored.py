"""The rows that a partition stores. They are arrays, so fields are only ever appended.

This module is not compiled, since mypyc would drop the options and the types of a `Struct`.
"""

from math import inf
from typing import Final, Literal, NamedTuple

from msgspec import Raw, Struct
from msgspec.structs import force_setattr

from monitor.engine.state.rows import often_changed
from monitor.engine.state.stamps import MICROS
from monitor.model.event import Event

Stamp = int | float


class Loss(Struct, array_like=True):
    """A record that could not be read, or a source that vanished. It keeps its place."""

    reason: str
    source: str | None = None


class Arrival(Struct, array_like=True, gc=False):
    """Events that came together, encoded and ready to be saved."""

    time: float
    due: float
    events: Raw
    top: Stamp  # their highest stamp
    base: Stamp = -inf  # an event with no `seq` goes after this one
    loss: Loss | None = None


@often_changed
class Cursor(Struct, array_like=True, gc=False):
    """All that changes of a buffer, besides its arrivals."""

    first: int = 0  # the number of its first arrival
    ripe: int = 0  # how many arrivals have had their turn, and wait for a round
    cut: float = -inf  # arrivals that were due by this time have had their turn
    calm_at: float = -inf  # the order is suspect until the cut is here
    is_unvouched: bool = False  # some events came from a producer that reports no progress
    # Of the arrivals below each number, the events up to that stamp have gone.
    gone: list[tuple[int, Stamp]] = []
    early: set[bytes] = set()  # events that a round took ahead of their turn


class Row(Struct, array_like=True):
    first: int  # the number of its first arrival
    arrivals: list[Arrival]
    cursor: Cursor  # only that of the last row counts


_TRUSTED_WITHIN: Final = 25_000  # microseconds by which a clock may miss a bound, uncorrected

_CORRECTED_WITHIN: Final = 2000  # append times are whole milliseconds

LEAST_GUESS: Final = 250_000  # a smaller steady delay is taken for transit

LOWEST, HIGHEST = -(2**63), 2**63 - 1


class Epoch(NamedTuple):
    """An offset holds for the stamps from `first` on, so an event sent twice is corrected alike."""

    since: float  # and for no event that arrived earlier
    first: int
    offset: int
    floor: int  # a correction never puts an event before an earlier one of its source


@often_changed
class Clock(Struct, array_like=True, gc=False):
    """A stored row. Floats are log time, and integers are microseconds."""

    source: str
    known_since: float
    heard: float = 0.0
    offset: int = 0  # what to add to a stamp
    epochs: tuple[Epoch, ...] = ()
    highest: int = LOWEST
    agreed: tuple[float, int] | None = None  # the last arrival that bore the offset out
    steady: tuple[int, float, int] | None = None  # a delay, since when, and how often it was seen
    watermark: float | None = None  # all that the source did before this time has arrived
    beat: tuple[int, int] | None = None  # its last progress: the `seq`, and the append time
    beat_at: float = 0.0
    resumed_at: float | None = None  # when its progress came again after a break
    stepped: int = 0  # how far its time of day is ahead of its stamps

    @property
    def tolerance(self) -> int:
        return _CORRECTED_WITHIN if self.epochs else _TRUSTED_WITHIN

    @property
    def is_measured(self) -> bool:
        return self.agreed is not None or bool(self.epochs)

    @property
    def ahead(self) -> float:
        """Seconds by which its time of day is ahead of the broker's."""
        return (self.stepped - self.offset) / MICROS

    def has_gone_back(self, seq: int) -> bool:
        """If so, the event is a repeat, or the clock has been set back."""
        return self.beat is not None and seq < self.highest - LEAST_GUESS

    def corrected(self, seq: int, arrived: float) -> int:
        for since, first, offset, floor in reversed(self.epochs):
            if seq >= first and arrived >= since:
                return min(max(seq + offset, floor), HIGHEST)
        return seq

    def correct(self, event: Event, arrived: float) -> None:
        if event.seq is not None and not event.exact:
            own = event.seq - event.shift
            seq = self.corrected(own, arrived)
            force_setattr(event, "seq", seq)
            force_setattr(event, "shift", seq - own)


class Chunk(Struct, array_like=True, gc=False):
    """A stored row: the fingerprints of consecutive events."""

    number: int
    closed: float
    lowest: int  # the namespace's first `seq`: nothing below it can be a repeat
    highest: int
    in_order: bytes = b""
    late: bytes = b""
    floor: int | None = None  # up to here, events went with earlier chunks
    refusing: tuple[int, int] | None = None  # the spans in which events came below the floor


class Progress(Struct, array_like=True):
    now: float = 0.0
    released: int = 0  # up to format 2
    missed_until: float = 0.0
    rest_due: float = 0.0


LATELY: Final = 900.0  # how long an event stands for a producer that sends no heartbeats

Status = Literal["alive", "unannounced", "ended", "vanished"]


@often_changed
class Source(Struct, array_like=True, gc=False):
    """A stored row: one process, in one namespace. Times are log time."""

    namespace: str
    name: str | None  # None stands for all the producers that give no name
    status: Status = "unannounced"
    heard: float = 0.0
    last_event: float | None = None
    has_read: bool = False
    has_written: bool = False
    digest_key: str | None = None  # a fingerprint of it
    labels: dict[str, str] | None = None
    due: float | None = None  # when a suspect is given up
    heard_at: float | None = None  # the broker's time, which goes on through outages
    last_event_at: float | None = None

    def is_reporting(self, now: float) -> bool:
        return self.status == "alive" or (
            self.status == "unannounced" and now - self.heard < LATELY
        )
