"""One key's events as operations on a register: each finds a value, and may leave another."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from math import isinf
from typing import Final, NamedTuple

from monitor.engine.order.precedence import Edge
from monitor.engine.order.stretch import Name, Stretch, found_by, is_change
from monitor.engine.state.stamps import covers
from monitor.model.event import Event

MOST_CHOICES: Final = 16
FURTHEST: Final = 2048  # how many events one may be pulled past
_MOST_SWEEPS: Final = 64


class State(NamedTuple):
    """Some of a register's events have been placed, in some order."""

    first: int  # all before this one have been
    placed: int  # as bits, which of the others, counted from `first`
    held: str | None  # None is a value that nobody has told

    def has(self, event: int) -> bool:
        return event < self.first or bool(self.placed >> (event - self.first) & 1)


def events_by_key(events: list[Event], order: Iterable[int]) -> dict[str, list[int]]:
    on_key: dict[str, list[int]] = {}
    for index in order:
        event = events[index]
        if event.key is not None and event.op != "advance":
            on_key.setdefault(event.key, []).append(index)
    return on_key


def with_sweeps(stretch: Stretch, key: str, indexes: list[int], sweeps: list[int]) -> list[int]:
    """Adds the rollbacks of whole prefixes that cover the key and come near its events."""
    stamp = stretch.stamps.__getitem__
    start = bisect_left(sweeps, stamp(indexes[0]) - stretch.skew, key=stamp)
    end = bisect_right(sweeps, stamp(indexes[-1]) + stretch.skew, key=stamp)
    near = sweeps[start : min(end, start + _MOST_SWEEPS * len(indexes))]
    return sorted(indexes + [each for each in near if covers(stretch.events[each], key)], key=stamp)


class Register:
    """Events are numbered by their place in `indexes`, which keeps to all of `precedence`."""

    def __init__(
        self, stretch: Stretch, key: str, indexes: list[int], family: dict[Name, list[Edge]]
    ) -> None:
        """`family` has the edges between relatives, by the branch that they start from."""
        self.stretch, self.indexes = stretch, indexes
        self.events = [stretch.events[each] for each in indexes]
        self.stamps = [stretch.stamps[each] for each in indexes]
        self.names = [stretch.names[each] for each in indexes]
        self.found = [found_by(event) for event in self.events]
        self.is_change = [is_change(event) for event in self.events]
        self.start = State(0, 0, stretch.past.digest(key))
        # By digest, the events that find it, those that leave it, and the writes among those.
        self.finders: dict[str | None, list[int]] = {}
        self.givers: dict[str | None, list[int]] = {}
        self.writers: dict[str | None, list[int]] = {}
        # What each rollback should leave: the value that its branch found with its first write.
        self.expected: dict[int, str] = {}
        covered: dict[Name, str | None] = {}
        for at, event in enumerate(self.events):
            self.finders.setdefault(self.found[at], []).append(at)
            if self.is_change[at]:
                self.givers.setdefault(event.digest, []).append(at)
            if event.op == "write":
                self.writers.setdefault(event.digest, []).append(at)
                covered.setdefault(self.names[at], event.before)
            elif self.is_change[at] and (digest := covered.pop(self.names[at], None)) is not None:
                self.expected[at] = digest
        self.original = self._original()
        self.next_of_branch: dict[int, int] = {}
        self.follows = self._predecessors(family)

    def choices(self, state: State, slack: float) -> list[int]:
        """The earliest events that are not placed, and find what the register holds."""
        if state.held is None:
            return self.unplaced(range(len(self.events)), state, slack)
        telling = self.unplaced(self.finders.get(state.held), state, slack)
        return sorted(telling + self.unplaced(self.finders.get(None), state, slack))

    def unplaced(self, events: Sequence[int] | None, state: State, slack: float) -> list[int]:
        """The first few of these that are less than `slack` after the oldest that is not placed."""
        first, placed, _ = state
        if not events or events[-1] < first:
            return []
        found, stamps = [], self.stamps
        limit = stamps[first] + slack
        for place in range(bisect_left(events, first), len(events)):
            at = events[place]
            if (stamps[at] >= limit and at > first) or at - first >= FURTHEST:
                break
            if not placed >> (at - first) & 1:
                found.append(at)
                if len(found) == MOST_CHOICES:
                    break
        return found

    def is_free(self, state: State, at: int) -> bool:
        """Whether all that must come before the event has been placed."""
        first, placed, _ = state
        for each in self.follows[at]:
            if each >= first and not placed >> (each - first) & 1:
                return False
        return True

    def after(self, state: State, at: int) -> State:
        placed, held = state.placed | 1 << (at - state.first), state.held
        if self.is_change[at]:
            held = self.events[at].digest
        elif held is None or (self.found[at] is not None and self.found[at] not in self.givers):
            held = self.found[at]  # otherwise a read of another value is stale, and changes nothing
        done = (~placed & placed + 1).bit_length() - 1
        return State(state.first + done, placed >> done, held)

    def fits(self) -> bool:
        """Whether each change says what it found and left, and all fit in their present order."""
        held = self.original
        for event, found, changes in zip(self.events, self.found, self.is_change, strict=True):
            if found != held and (changes or found is not None):
                return False
            held = event.digest if changes else held
        return None not in self.givers

    def repeats(self) -> set[str | None]:
        """The digests with more than one origin. With no clocks, an untold value may be any."""
        is_untold = isinf(self.stretch.skew) and None in self.givers
        return {
            digest
            for digest, writes in self.writers.items()
            if digest is not None and len(writes) + (is_untold or digest == self.original) > 1
        }

    def _original(self) -> str | None:
        """If the past does not tell, it is the first that shows and that no write here explains."""
        if self.start.held is not None:
            return self.start.held
        end = self.stamps[0] + self.stretch.reach
        early = self.events[: max(bisect_left(self.stamps, end), 1)]
        written = {e.digest for e in early if e.op == "write" or (e.key is None and e.digest == "")}
        shown = (digest for event in early for digest in (found_by(event), event.digest))
        unwritten = (each for each in shown if each is not None and each not in written)
        return self.found[0] if None in written else next(unwritten, self.found[0])

    def _predecessors(self, family: dict[Name, list[Edge]]) -> list[list[int]]:
        follows: list[list[int]] = [[] for _ in self.events]
        of_branch: dict[Name, list[int]] = {}
        of_clock: dict[str | None, list[int]] = {}
        for at, event in enumerate(self.events):
            if event.branch is not None:
                own = of_branch.setdefault(self.names[at], [])
                if own:
                    follows[at].append(own[-1])
                    self.next_of_branch[own[-1]] = at
                own.append(at)
            own = of_clock.setdefault(event.clock, [])
            sure = self.stamps[at] - (0 if event.clock is None else self.stretch.lateness)
            if place := bisect_right(own, sure, key=self.stamps.__getitem__):
                follows[at].append(own[place - 1])
            own.append(at)
        index_of = self.indexes.__getitem__
        for name, own in of_branch.items():
            for first, second in family.get(name, ()):
                other = of_branch.get(self.stretch.names[second], [])
                last = bisect_right(own, first, key=index_of)
                following = bisect_left(other, second, key=index_of)
                if last and following < len(other):
                    follows[other[following]].append(own[last - 1])
        return follows
