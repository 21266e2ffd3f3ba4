"""A stretch of one namespace's events in stamped order, and what each says about values."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from math import inf
from typing import Final, NamedTuple, Protocol

from monitor.engine.state.stamps import covers
from monitor.model.event import Event
from monitor.model.timing import Timing

MICROS: Final = 1_000_000
ROLLBACKS: Final = ("undo", "restore")
_MOST_ANCESTORS: Final = 16
_MOST_GUESSES: Final = 256  # own keys that one rollback of a prefix looks through

Name = tuple[str | None, str | None]
"""A run and a branch."""
Value = tuple[str, str]
"""A key and a digest."""


class Past(Protocol):
    """What the events that were judged before a stretch have left."""

    def digest(self, key: str) -> str | None: ...
    def parent(self, name: Name) -> str | None: ...
    def has_families(self) -> bool: ...


class Move(NamedTuple):
    """A change of one key. None is a digest that nobody reported."""

    key: str
    before: str | None
    after: str | None


def stamps_of(events: Sequence[Event], highest: float = -inf) -> list[float]:
    """An event with no `seq` counts as stamped with the highest that came before it."""
    stamps: list[float] = []
    for event in events:
        stamps.append(highest if event.seq is None else event.seq)
        highest = max(highest, stamps[-1])
    return stamps


def by_stamp(events: Sequence[Event], highest: float = -inf) -> list[Event]:
    stamps = stamps_of(events, highest)
    return [events[at] for at in sorted(range(len(events)), key=stamps.__getitem__)]


def ancestors(name: Name, parents: Mapping[Name, str | None], past: Past) -> Iterator[Name]:
    """The nearest few. `parents` has the forks that `past` may not know yet."""
    for _ in range(_MOST_ANCESTORS):
        parent = parents[name] if name in parents else past.parent(name)
        if parent is None or parent == name[1]:
            return
        name = (name[0], parent)
        yield name


def found_by(event: Event) -> str | None:
    """The digest that its key held when it came."""
    return event.digest if event.op == "read" else event.before


class Stretch:
    """Events are named by their index. Only keys that several branches touch are followed."""

    def __init__(
        self, events: Sequence[Event], stamps: list[float], past: Past, timing: Timing
    ) -> None:
        self.events = events
        self.past = past
        self.stamps = stamps
        self.reach = timing.reorder_wait * MICROS
        self.skew = timing.clock_skew * MICROS
        self.names: list[Name] = [(event.run, event.branch) for event in events]
        self.parents = {(e.run, e.branch): e.parent for e in events if e.op == "fork"}
        self.on_key = self._shared_keys()
        self.start = {key: self._first_value(key) for key in self.on_key}
        sweeps = [at for at, e in enumerate(events) if e.key is None and e.op in ROLLBACKS]
        settled = [key for key in self.on_key if self._fits_one_clock(key, sweeps)]
        self.chains = [self.on_key.pop(key) for key in settled]  # each keeps its stamped order
        self.needs: dict[int, Value] = {}  # what must be there for the event to fit
        self.moves: dict[int, list[Move]] = {}
        self.blind: dict[int, str | None] = {}  # changes with an untold result, and their one key
        self.forks: dict[int, int] = {}  # of the restores whose fork is here
        for key, indexes in self.on_key.items():
            for index in indexes:
                self._read_off(index, key)
        self._guess_rollbacks()

    def _shared_keys(self) -> dict[str, list[int]]:
        on_key: dict[str, list[int]] = {}
        changed = set()
        for index, event in enumerate(self.events):
            if event.key is None:
                continue
            if event.op in ("write", "undo", "restore"):
                changed.add(event.key)
            elif event.op != "read" or event.digest is None or event.snapshot:
                continue
            on_key.setdefault(event.key, []).append(index)
        names = self.names
        return {
            key: indexes
            for key, indexes in on_key.items()
            if key in changed
            and (names[indexes[0]][1] is None or len({names[each] for each in indexes}) > 1)
        }

    def _fits_one_clock(self, key: str, sweeps: list[int]) -> bool:
        """Whether one process stamped all of the key's events, in an order that fits."""
        indexes, events = self.on_key[key], self.events
        if len({events[each].clock for each in indexes}) > 1:
            return False
        held, last = self.start[key], -1
        for index in indexes:
            found = found_by(events[index])
            is_wrong = held != found and None not in (held, found)
            if is_wrong and bisect_left(sweeps, last) == bisect_left(sweeps, index):
                return False
            held, last = events[index].digest, index
        return True

    def _read_off(self, index: int, key: str) -> None:
        event = self.events[index]
        before, after = found_by(event), event.digest
        if before is not None:
            self.needs[index] = (key, before)
        if after is None:
            self.blind[index] = key
        if before is None or before != after:
            self.moves[index] = [Move(key, before, after)]

    def _guess_rollbacks(self) -> None:
        """A rollback that read nothing back should return to what its branch first found."""
        own: dict[Name, dict[str, Move]] = {}
        forks: dict[Name, int] = {}
        for index, (event, name) in enumerate(zip(self.events, self.names, strict=True)):
            key = event.key
            if event.op == "fork":
                forks[name] = index
            elif event.op == "write" and key is not None and key in self.on_key:
                written = own.setdefault(name, {})
                before = written[key].after if key in written else event.before
                written[key] = Move(key, event.digest, before)
            elif event.op in ROLLBACKS:
                written = own.get(name, {})
                if key is None:
                    self.blind[index] = None
                    keys = islice(written, _MOST_GUESSES if event.prefix else None)
                    self.moves[index] = [written.pop(k) for k in list(keys) if covers(event, k)]
                elif (guess := written.pop(key, None)) and event.digest is None:
                    self.moves[index] = [guess]
                if event.op == "restore" and name in forks:
                    self.forks[index] = forks[name]

    def _first_value(self, key: str) -> str | None:
        """If the past does not tell, it is the first that shows and that no write here explains."""
        if (known := self.past.digest(key)) is not None:
            return known
        indexes = self.on_key[key]
        end = self.stamps[indexes[0]] + self.reach
        early = [self.events[each] for each in indexes if self.stamps[each] < end]
        written = {event.digest for event in early if event.op == "write"}
        for event in early:
            for digest in (event.before, event.digest):
                if digest is not None and digest not in written and None not in written:
                    return digest
        return found_by(self.events[indexes[0]])
