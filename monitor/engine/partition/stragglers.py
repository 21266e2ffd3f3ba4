"""A straggler arrives after a higher `seq`. Only stragglers can have to go before they are due."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import accumulate
from math import inf
from operator import attrgetter, itemgetter
from typing import Final

from monitor.engine.store.encoding import FINGERPRINT
from monitor.model.event import Event

Checked = tuple[list[Event], bytes]
"""Events of one namespace, and their fingerprints."""

_Streak = tuple[int, int, list[Event], bytes]
"""Stragglers with rising `seq` and consecutive tickets. It starts with the first one's of each."""

_LONGEST_STREAK: Final = 256  # what is left of one is copied each time that a part goes
_SIZE: Final = FINGERPRINT.size
_SEQ, _TICKET = attrgetter("seq"), itemgetter(1)
_split = re.compile(b".{%d}" % _SIZE, re.DOTALL).findall


class Stragglers:
    """Each event that is held has a ticket, and tickets rise in the order of arrival."""

    __slots__ = ("_early", "heaps", "prefetch")

    def __init__(self, early: Iterable[int]) -> None:
        self.heaps: dict[str, list[_Streak]] = {}  # by namespace
        self.prefetch: Callable[[list[Event]], None] = lambda events: None
        self._early = [range(ticket, ticket + 1) for ticket in early]

    def add(self, events: list[Event], fingerprints: bytes, places: range, first: int) -> None:
        """Those at these places of an arrival, whose tickets start at `first`, are a streak."""
        heap = self.heaps.setdefault(events[places.start].namespace, [])
        for start in places[::_LONGEST_STREAK]:
            end = min(start + _LONGEST_STREAK, places.stop)
            checked = events[start:end], fingerprints[start * _SIZE : end * _SIZE]
            heappush(heap, (_SEQ(events[start]), first + start, *checked))

    def early(self, first: int) -> list[int]:
        """The tickets from `first` on of those that have gone."""
        self._early = [tickets for tickets in self._early if tickets.start >= first]
        return [ticket for tickets in self._early for ticket in tickets]

    def merge(
        self, group: list[Event], fingerprints: bytes, first: int, places: set[int]
    ) -> Checked:
        """A group that is due, whose tickets start at `first`, and whose stragglers are at these
        places: without those that have gone already, and with those whose turn has come."""
        seqs = [event.seq for event in group]
        ranks: list[float] = seqs  # type: ignore[assignment]
        if None in seqs:  # such an event stays after all that came before it
            ranks = list(accumulate((-inf if seq is None else seq for seq in seqs), max))
            ranks = [rank if seq is None else seq for seq, rank in zip(seqs, ranks, strict=True)]
        later: list[Event] = []
        prints, end = [fingerprints], first + len(group)
        for _, ticket, events, own in self._take(group[0].namespace, max(ranks), end):
            if ticket < end:
                places.difference_update(range(ticket - first, ticket - first + len(events)))
            else:
                self._early.append(range(ticket, ticket + len(events)))
                later += events
                prints.append(own)
        self.prefetch(later)
        ranks += map(_SEQ, later)
        events = group + later
        order = [place for place in range(len(events)) if place not in places]
        order.sort(key=ranks.__getitem__)
        each = _split(b"".join(prints))
        return [events[place] for place in order], b"".join([each[place] for place in order])

    def _take(self, name: str, highest: float, end: int) -> list[_Streak]:
        """By ticket: all below `end`, and all with a `seq` below `highest`."""
        heap, taken = self.heaps.pop(name, []), []
        while heap and heap[0][:2] < (highest, end):
            seq, ticket, events, fingerprints = heappop(heap)
            count = len(events) if ticket < end else bisect_left(events, highest, key=_SEQ)
            if rest := events[count:]:
                heappush(heap, (_SEQ(rest[0]), ticket + count, rest, fingerprints[count * _SIZE :]))
            taken.append((seq, ticket, events[:count], fingerprints[: count * _SIZE]))
        if heap:
            self.heaps[name] = heap
        return sorted(taken, key=_TICKET)
