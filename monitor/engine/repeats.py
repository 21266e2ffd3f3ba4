"""Remembers a namespace's events just well enough to know one that comes again, or late."""

from bisect import bisect_left
from itertools import accumulate
from math import inf
from operator import attrgetter
from struct import Struct as Layout
from typing import Final
from zlib import crc32

from msgspec import Struct, msgpack

from monitor.engine.event import Event

LATE: Final = 1
REPEAT: Final = 2
FORGOTTEN: Final = 3  # from a stretch in which repeats can no longer be told

CHUNK_EVENTS: Final = 128
_MARK = Layout("<qI")
_NO_SEQ: Final = -(2**63) - 1
_SEQ = attrgetter("seq")
_encode = msgpack.Encoder(order="deterministic").encode


def fingerprint(event: Event) -> int:
    return crc32(_encode(event))


class Chunk(Struct, array_like=True, gc=False):
    """A stored row: the `seq` and fingerprint of consecutive events."""

    number: int
    closed: float
    lowest: int  # the namespace's first `seq`: nothing below it can be a repeat
    highest: int
    in_order: bytes = b""
    late: bytes = b""
    floor: int | None = None  # up to here, events went with earlier chunks
    refusing: tuple[int, int] | None = None  # the spans in which events came below the floor


class Ledger:
    """Fingerprints are taken in bulk, so an event above `high` only waits in `recent`."""

    __slots__ = ("_late", "_span", "_tops", "chunks", "dirty", "high", "now", "recent", "size")

    def __init__(self, chunks: list[Chunk], span: float) -> None:
        """A chunk covers at most `span` seconds, so that a quiet namespace forgets too."""
        self.chunks = chunks
        self._span = span
        self.now = 0.0  # when the latest event was released
        self.recent: list[Event] = []
        self.dirty: dict[int, Chunk | None] = {}
        self._index()

    def _index(self) -> None:
        self._tops = list(accumulate((chunk.highest for chunk in self.chunks), max))
        self.high = self._tops[-1] if self._tops else _NO_SEQ
        self._late = {
            chunk.late[at : at + _MARK.size]
            for chunk in self.chunks
            for at in range(0, len(chunk.late), _MARK.size)
        }
        self.size = sum(200 + len(chunk.in_order) + 9 * len(chunk.late) for chunk in self.chunks)

    def classify(self, event: Event, seq: int) -> int:
        """0 for an event that only ties with the latest."""
        self.flush()
        mark = _MARK.pack(seq, fingerprint(event))
        if mark in self._late:
            return REPEAT
        for index in range(bisect_left(self._tops, seq), len(self.chunks)):
            if mark in self.chunks[index].in_order:
                return REPEAT
            if self._tops[index] > seq:
                break
        oldest = self.chunks[0]
        if oldest.floor is not None and oldest.lowest <= seq <= oldest.floor:
            return self._below_floor(event, seq)
        chunk = self._open_chunk(seq)
        chunk.late += mark
        self._late.add(mark)
        self.size += 9 * _MARK.size
        return LATE if seq < self.high else 0

    def _below_floor(self, event: Event, seq: int) -> int:
        """When nothing else comes for a whole retention, the `seq` has really been set back."""
        last, span = self.chunks[-1], int(self.now // self._span)
        first, latest = last.refusing or (span, span)
        if span > latest + 1 or last.closed // self._span >= first:
            first = span
        if span - first <= 2:
            last.refusing, self.dirty[last.number] = (first, span), last
            return FORGOTTEN
        self.expire(inf, keep_last=False)
        self.high, self.recent = seq, [event]
        return 0

    def flush(self) -> None:
        """Chunks end at the same events however often this is called."""
        recent, self.recent = self.recent, []
        start = 0
        while start < len(recent):
            chunk = self._open_chunk(recent[start].seq or 0)
            events = recent[start : start + _room(chunk)]
            start += len(events)
            prints = map(crc32, map(_encode, events))
            chunk.in_order += b"".join(map(_MARK.pack, map(_SEQ, events), prints))
            chunk.highest = self._tops[-1] = events[-1].seq or 0
            self.size += len(events) * _MARK.size

    def _open_chunk(self, seq: int) -> Chunk:
        """The chunk that takes this `seq` next."""
        now, span = self.now, self._span
        chunk = last = self.chunks[-1] if self.chunks else None
        if chunk is None or now // span != chunk.closed // span or not _room(chunk):
            number, lowest = (last.number + 1, last.lowest) if last else (0, seq)
            chunk = Chunk(number, now, lowest, seq)
            self.chunks.append(chunk)
            self._tops.append(self._tops[-1] if last else seq)
            self.size += 200
        chunk.closed, chunk.highest = now, max(chunk.highest, seq)
        self.dirty[chunk.number] = chunk
        return chunk

    def expire(self, cutoff: float, keep_last: bool) -> None:
        chunks = self.chunks
        count = sum(chunk.closed < cutoff for chunk in chunks)
        count -= keep_last and count == len(chunks)
        if count <= 0:
            return
        self.dirty.update(dict.fromkeys(chunk.number for chunk in chunks[:count]))
        if count < len(chunks):
            # The lower of the two, so that one `seq` from the far future blinds nothing for long.
            chunks[count].floor = min(chunks[count - 1].highest, chunks[count].highest)
            self.dirty[chunks[count].number] = chunks[count]
        del chunks[:count]
        self._index()


def _room(chunk: Chunk) -> int:
    return CHUNK_EVENTS - (len(chunk.in_order) + len(chunk.late)) // _MARK.size
