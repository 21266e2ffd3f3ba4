"""A stretch of one namespace's events in stamped order, and what came before it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import inf, isinf
from typing import Final

from monitor.engine.partition.dedup import NO_SEQ
from monitor.engine.state.stamps import MICROS
from monitor.engine.store.resident import Resident
from monitor.model.event import Event
from monitor.model.timing import Timing

ROLLBACKS: Final = ("undo", "restore")
_MOST_ANCESTORS: Final = 16

Name = tuple[str | None, str | None]
"""A run and a branch."""
Find = Callable[[str], Resident | None]


class Past:
    """What the engine knows of one namespace at the moment of asking."""

    def __init__(self, find: Find, namespace: str) -> None:
        self._find, self.namespace = find, namespace

    def space(self) -> Resident | None:
        return self._find(self.namespace)

    def highest(self) -> int:
        """The highest stamp that has been judged."""
        space = self.space()
        return space.ledger.high if space else NO_SEQ

    def digest(self, key: str) -> str | None:
        space = self.space()
        return space.digest_of(key) if space else None

    def has_families(self) -> bool:
        space = self.space()
        return space is not None and bool(space.children)

    def ancestors(self, name: Name, parents: Mapping[Name, str | None]) -> Iterator[Name]:
        """The nearest few. `parents` has the forks that have not been judged yet."""
        for _ in range(_MOST_ANCESTORS):
            parent = parents[name] if name in parents else self._parent(name)
            if parent is None or parent == name[1]:
                return
            name = (name[0], parent)
            yield name

    def _parent(self, name: Name) -> str | None:
        space = self.space()
        branch = space.named(*name) if space else None
        if space is None or branch is None or not branch.ancestors:
            return None
        return space.branch(branch.ancestors[0]).first.branch


class Stretch:
    """Its events are named by their index, and its times are in microseconds."""

    def __init__(self, events: list[Event], past: Past, timing: Timing) -> None:
        self.events, self.past = events, past
        self.stamps = stamps_of(events)
        self.names: list[Name] = [(event.run, event.branch) for event in events]
        self.skew = timing.clock_skew * MICROS
        # Two events can change places if they are less than `lateness` apart on one clock, or
        # less than `reach` apart on two.
        self.lateness = timing.reorder_wait * MICROS
        self.reach = inf if isinf(self.skew) else self.lateness
        # From this stamp on, what an event needs may be yet to come, so a misfit means nothing.
        self.horizon = inf
        forks = [(at, self.names[at]) for at, event in enumerate(events) if event.op == "fork"]
        self._parents = {name: events[at].parent for at, name in forks}
        # By branch, its events.
        self.lives: dict[Name, list[int]] = {}
        for index, name in enumerate(self.names):
            if name[1] is not None:
                self.lives.setdefault(name, []).append(index)
        # Where several branches have had one name, only the stamps tell which is meant.
        self.reused = {name for at, name in forks if self.lives[name][0] != at}
        self.outcomes = {(e.run, e.branch): e.op for e in events if e.op in ("commit", "abort")}

    def ancestors(self, name: Name) -> Iterator[Name]:
        return self.past.ancestors(name, self._parents)

    def has_fork(self, name: Name) -> bool:
        return name in self._parents


def stamps_of(events: Sequence[Event], highest: int | float = -inf) -> list[int | float]:
    """An event with no `seq` counts as stamped with the highest that came before it."""
    stamps: list[int | float] = []
    for event in events:
        stamps.append(stamp := highest if event.seq is None else event.seq)
        if stamp > highest:
            highest = stamp
    return stamps


def by_stamp(events: Sequence[Event], highest: int | float = -inf) -> list[Event]:
    stamps = stamps_of(events, highest)
    return [events[at] for at in sorted(range(len(events)), key=stamps.__getitem__)]


def is_change(event: Event) -> bool:
    return event.op == "write" or event.op in ROLLBACKS


def found_by(event: Event) -> str | None:
    """The digest that its key held when it came, if it says."""
    if event.op == "read":
        return None if event.snapshot else event.digest
    return event.before
