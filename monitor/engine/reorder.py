"""Holds each event for the reorder wait, then releases it with the lower ones of its namespace."""

from collections import deque
from collections.abc import Mapping
from heapq import heapify, heappop, heappush
from itertools import islice
from typing import Final

from msgspec import msgpack

from monitor.engine.event import Event
from monitor.engine.storage import encode

Record = tuple[float, list[Event]]
"""The events of one Kafka record, and when they are due."""

_ROW_EVENTS: Final = 256
_EARLY_ROW: Final = b"early"
_PLACES: Final = 1 << 24  # more events than one record can carry
_decode_row = msgpack.Decoder(list[Record]).decode


class Reorderer:
    """Records are numbered as they arrive. A stored row is named by the number of its first.

    An event's ticket is its record's number and its place there, and breaks ties in `seq`.
    """

    __slots__ = (
        "_early",
        "_heaps",
        "_rows",
        "_saved",
        "_saved_early",
        "count",
        "queue",
        "released",
    )

    def __init__(self, rows: Mapping[bytes, bytes], released: int) -> None:
        self.queue: deque[Record] = deque()
        self.count = 0
        self.released = self._saved = released
        self._heaps: dict[str, list[tuple[int, int, Event]]] = {}
        self._rows: deque[tuple[bytes, int]] = deque()  # with the number after its last record
        for name in sorted(rows.keys() - {_EARLY_ROW}):
            first, records = int.from_bytes(name), _decode_row(rows[name])
            self._saved = first + len(records)
            self._rows.append((name, self._saved))
            for due, events in records[max(released - first, 0) :]:
                self.hold(events, due)
        # The tickets of events that went out before their own record was due.
        self._saved_early = _EARLY_ROW in rows
        self._early = msgpack.decode(rows[_EARLY_ROW], type=list[int]) if self._saved_early else []
        if gone := set(self._early):
            for heap in self._heaps.values():
                heap[:] = [entry for entry in heap if entry[1] not in gone]
                heapify(heap)

    def hold(self, events: list[Event], due: float) -> None:
        ticket = (self.released + len(self.queue)) * _PLACES
        self.queue.append((due, events))
        self.count += len(events)
        heap = self._heaps.get(events[0].namespace)
        if heap is None:
            heap = self._heaps[events[0].namespace] = []
        for event in events:
            if event.seq is not None:
                heappush(heap, (event.seq, ticket, event))
                ticket += 1

    def release(self) -> list[Event]:
        """The oldest record's events, after those held of its namespace with a lower `seq`."""
        _, events = self.queue.popleft()
        self.released += 1
        self.count -= len(events)
        namespace, not_due = events[0].namespace, self.released * _PLACES
        heap = self._heaps.get(namespace)
        ready = []
        for event in events:
            seq = event.seq
            if seq is None:
                ready.append(event)
                continue
            while heap and heap[0][0] <= seq:
                _, ticket, lower = heappop(heap)
                ready.append(lower)
                if ticket >= not_due:
                    self._early.append(ticket)
        if not heap and heap is not None:
            del self._heaps[namespace]
        return ready

    def release_early(self, namespace: str) -> list[Event]:
        entries = sorted(self._heaps.pop(namespace, ()))
        self._early += (ticket for _, ticket, _ in entries)
        return [event for _, _, event in entries]

    def save(self, changes: dict[bytes, bytes | None]) -> None:
        self._early = [ticket for ticket in self._early if ticket >= self.released * _PLACES]
        if self._early or self._saved_early:
            changes[_EARLY_ROW] = encode(self._early) if self._early else None
            self._saved_early = bool(self._early)
        while self._rows and self._rows[0][1] <= self.released:
            changes[self._rows.popleft()[0]] = None
        end = self.released + len(self.queue)
        first = max(self._saved, self.released)
        unsaved = list(islice(reversed(self.queue), end - first))
        while unsaved:
            records, size = [], 0
            while unsaved and size < _ROW_EVENTS:
                records.append(unsaved.pop())
                size += len(records[-1][1])
            name = first.to_bytes(8)
            changes[name] = encode(records)
            first += len(records)
            self._rows.append((name, first))
        self._saved = end
