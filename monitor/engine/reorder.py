"""Holds each event for the reorder wait, then releases it with the lower ones of its namespace."""

from collections import deque
from collections.abc import Mapping
from heapq import heappop, heappush
from itertools import islice
from typing import Final

from msgspec import msgpack

from monitor.engine.event import Event
from monitor.engine.storage import encode

Record = tuple[float, list[Event]]
"""The events of one Kafka record, and when they are due."""

_ROW_EVENTS: Final = 256
_decode_row = msgpack.Decoder(list[Record]).decode


class Reorderer:
    """Records are numbered as they arrive. A stored row is named by the number of its first."""

    __slots__ = ("_heaps", "_rows", "_saved", "_ties", "count", "queue", "released")

    def __init__(self, rows: Mapping[bytes, bytes], released: int) -> None:
        self.queue: deque[Record] = deque()
        self.count = 0
        self.released = self._saved = released
        self._ties = 0  # keeps arrival order among equal `seq`
        self._heaps: dict[str, list[tuple[int, int, Event]]] = {}
        self._rows: deque[tuple[bytes, int]] = deque()  # with the number after its last record
        for name in sorted(rows):
            first, records = int.from_bytes(name), _decode_row(rows[name])
            self._saved = first + len(records)
            self._rows.append((name, self._saved))
            # Events that went out early are released again, and dropped as repeats.
            for due, events in records[max(released - first, 0) :]:
                self.hold(events, due)

    def hold(self, events: list[Event], due: float) -> None:
        self.queue.append((due, events))
        self.count += len(events)
        heap = self._heaps.get(events[0].namespace)
        if heap is None:
            heap = self._heaps[events[0].namespace] = []
        for event in events:
            if event.seq is not None:
                self._ties += 1
                heappush(heap, (event.seq, self._ties, event))

    def release(self) -> list[Event]:
        """The oldest record's events, after those held of its namespace with a lower `seq`."""
        _, events = self.queue.popleft()
        self.released += 1
        self.count -= len(events)
        namespace = events[0].namespace
        heap = self._heaps.get(namespace)
        ready = []
        for event in events:
            seq = event.seq
            if seq is None:
                ready.append(event)
            else:
                while heap and heap[0][0] <= seq:
                    ready.append(heappop(heap)[2])
        if not heap and heap is not None:
            del self._heaps[namespace]
        return ready

    def release_early(self, namespace: str) -> list[Event]:
        return [event for _, _, event in sorted(self._heaps.pop(namespace, ()))]

    def save(self, changes: dict[bytes, bytes | None]) -> None:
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
