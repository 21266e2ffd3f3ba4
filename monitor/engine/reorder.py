"""Holds each event for the reorder wait, then releases it with the lower ones of its namespace."""

from collections import deque
from collections.abc import Container, Mapping
from heapq import heappop, heappush
from itertools import islice
from typing import Final

from msgspec import Struct, msgpack

from monitor.engine.event import Event
from monitor.engine.storage import encode


class Loss(Struct):
    """A record that could not be read. It keeps its place among those that could."""

    namespace: str
    reason: str


Arrival = tuple[float, list[Event], set[int] | Loss | None]
"""Events that came together: when they are due, and the places of the stragglers among them."""

_ROW_EVENTS: Final = 256
_EARLY_ROW: Final = b"early"
_PLACES: Final = 1 << 24  # more events than can come together
_decode_row = msgpack.Decoder(list[Arrival]).decode


class Reorderer:
    """Only a straggler, which arrives after a higher `seq`, can have to go before it is due.

    So only stragglers are sorted, and while there are none, `queue` can be popped directly.
    Arrivals are numbered, and a stored row is named by the number of its first.
    A straggler's ticket is its arrival's number and its place there.
    """

    def __init__(self, rows: Mapping[bytes, bytes], released: int) -> None:
        self.queue: deque[Arrival] = deque()
        self.count = 0
        self.stragglers: dict[str, list[tuple[int, int, Event]]] = {}
        self._arrived = self._saved = released
        self._tops: dict[str, int] = {}
        self._rows: deque[tuple[bytes, int]] = deque()  # with the number after its last arrival
        self._saved_early = _EARLY_ROW in rows
        self._early = msgpack.decode(rows[_EARLY_ROW], type=list[int]) if self._saved_early else []
        gone = set(self._early)
        for name in sorted(rows.keys() - {_EARLY_ROW}):
            first, arrivals = int.from_bytes(name), _decode_row(rows[name])
            self._saved = first + len(arrivals)
            self._rows.append((name, self._saved))
            for due, events, note in arrivals[max(released - first, 0) :]:
                if isinstance(note, set):
                    self._note_stragglers(events, note, gone)
                self._restore((due, events, note))

    @property
    def released(self) -> int:
        return self._arrived - len(self.queue)

    def hold(self, events: list[Event], due: float) -> None:
        tops, places = self._tops, set()
        for place, event in enumerate(events):
            seq = event.seq
            if seq is not None:
                if seq < tops.get(event.namespace, seq):
                    places.add(place)
                else:
                    tops[event.namespace] = seq
        if places:
            self._note_stragglers(events, places, ())
        self.queue.append((due, events, places or None))
        self._arrived += 1
        self.count += len(events)

    def hold_loss(self, loss: Loss, due: float) -> None:
        self._restore((due, [], loss))

    def with_stragglers(self, events: list[Event], places: set[int] | None) -> list[Event]:
        """The events just popped, each after the held ones of its namespace with a lower `seq`."""
        stragglers, not_due = self.stragglers, self.released * _PLACES
        ready = []
        for place, event in enumerate(events):
            if event.seq is not None and (heap := stragglers.get(event.namespace)):
                turn = (event.seq, not_due - _PLACES + place)
                while heap and heap[0][:2] <= turn:
                    _, ticket, straggler = heappop(heap)
                    ready.append(straggler)
                    if ticket >= not_due:
                        self._early.append(ticket)
                if not heap:
                    del stragglers[event.namespace]
            if not places or place not in places:
                ready.append(event)
        return ready

    def save(self, changes: dict[bytes, bytes | None]) -> None:
        released = self.released
        self._early = [ticket for ticket in self._early if ticket >= released * _PLACES]
        if self._early or self._saved_early:
            changes[_EARLY_ROW] = encode(self._early) if self._early else None
            self._saved_early = bool(self._early)
        while self._rows and self._rows[0][1] <= released:
            changes[self._rows.popleft()[0]] = None
        first = max(self._saved, released)
        unsaved = list(islice(reversed(self.queue), self._arrived - first))[::-1]
        per_row = max(_ROW_EVENTS * len(self.queue) // (self.count or 1), 1)
        for start in range(0, len(unsaved), per_row):
            arrivals, name = unsaved[start : start + per_row], (first + start).to_bytes(8)
            changes[name] = encode(arrivals)
            self._rows.append((name, first + start + len(arrivals)))
        self._saved = self._arrived
        if len(self._tops) > 2 * self.count:
            held = {event.namespace for _, events, _ in self.queue for event in events}
            self._tops = {name: top for name, top in self._tops.items() if name in held}

    def _restore(self, arrival: Arrival) -> None:
        self.queue.append(arrival)
        self._arrived += 1
        self.count += len(arrival[1])
        for event in arrival[1]:
            if event.seq is not None:
                top = self._tops.get(event.namespace, event.seq)
                self._tops[event.namespace] = max(top, event.seq)

    def _note_stragglers(self, events: list[Event], places: set[int], gone: Container[int]) -> None:
        for place in places:
            event, ticket = events[place], self._arrived * _PLACES + place
            if ticket not in gone:
                heap = self.stragglers.setdefault(event.namespace, [])
                heappush(heap, (event.seq or 0, ticket, event))
