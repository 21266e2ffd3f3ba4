"""The buffers of a partition's namespaces, and when each one's turn comes."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Final

from msgspec import msgpack

from monitor.engine.order.stretch import Find, Past
from monitor.engine.partition.buffer import Buffer, Totals
from monitor.engine.partition.stored import Clock, Loss, Row
from monitor.engine.store.tables import row_name
from monitor.model.event import Event
from monitor.model.timing import Timing

_TICKS: Final = 32
_BUFFER_BYTES: Final = 3000
_EVENT_BYTES: Final = 750  # unpacked
_NOTE_BYTES: Final = 150  # what the screen keeps of an event
_decode_row = msgpack.Decoder(Row).decode


class Reorderer:
    __slots__ = ("_changed", "_dead_rows", "_find", "_timing", "buffers", "queue", "tick", "totals")

    def __init__(self, rows: Mapping[bytes, bytes], timing: Timing, find: Find) -> None:
        self.buffers: dict[str, Buffer] = {}
        self.totals = Totals()
        # Waits end on a tick, a little early, since events cost less in longer runs.
        self.tick = timing.reorder_wait / _TICKS
        self._timing, self._find = timing, find
        self._changed: dict[str, Buffer] = {}
        self._dead_rows: list[bytes] = []
        stored: defaultdict[str, dict[int, Row]] = defaultdict(dict)
        for name, row in rows.items():
            stored[name[:-9].decode()][int.from_bytes(name[-8:])] = _decode_row(row)
        for namespace, own in stored.items():
            self._open(namespace).load(own)
        turns = ((a.due, name) for name, each in self.buffers.items() for a in each.arrivals)
        self.queue = deque(sorted(turns))  # when each arrival is due, and in which namespace

    def _open(self, name: str) -> Buffer:
        buffer = self.buffers[name] = Buffer(Past(self._find, name), self._timing, self.totals)
        return buffer

    def hold(self, name: str, events: list[Event], now: float, loss: Loss | None = None) -> Buffer:
        buffer = self._changed[name] = self.buffers.get(name) or self._open(name)
        due = now + self._timing.reorder_wait
        if self.tick:
            due -= due % self.tick
        if not buffer.arrivals or buffer.arrivals[-1].due != due or due <= now:
            self.queue.append((due, name))
        buffer.add(events, now, due, loss)
        return buffer

    def note_release(self, buffer: Buffer) -> None:
        name = buffer.name
        if buffer.arrivals:
            self._changed[name] = buffer
            return
        del self.buffers[name]
        self._changed.pop(name, None)
        self._dead_rows += [row_name(name, number) for number, _ in buffer.rows]

    def correct(self, clock: Clock) -> None:
        for name, buffer in self.buffers.items():
            if clock.source in buffer.sources:
                buffer.correct(clock)
                self._changed[name] = buffer

    @property
    def weight(self) -> int:
        """An estimate of the bytes in memory."""
        totals, fixed = self.totals, len(self.buffers) * _BUFFER_BYTES
        text = totals.packed * totals.unpacked // (totals.count or 1)
        notes = min(totals.count * _NOTE_BYTES, totals.packed)
        return fixed + totals.packed + notes + text + totals.unpacked * _EVENT_BYTES

    def save(self, changes: dict[bytes, bytes | None]) -> None:
        changes.update(dict.fromkeys(self._dead_rows))
        for buffer in self._changed.values():
            buffer.save(changes)
        self._changed, self._dead_rows = {}, []


def by_namespace(events: Iterable[Event]) -> list[list[Event]]:
    """Namespaces are judged apart, and a run of one's events costs less than the same singly."""
    groups: dict[str, list[Event]] = {}
    for event in events:
        groups.setdefault(event.namespace, []).append(event)
    return list(groups.values())
