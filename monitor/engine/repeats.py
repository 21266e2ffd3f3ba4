"""Remembers a namespace's events just well enough to know one that comes again, or late."""

from bisect import bisect_left
from itertools import accumulate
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
    opened: float
    closed: float
    lowest: int  # the namespace's first `seq`: nothing below it can be a repeat
    highest: int
    in_order: bytes = b""
    late: bytes = b""
    floor: int | None = None  # up to here, events went with earlier chunks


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
        forgotten = oldest.floor is not None and oldest.lowest <= seq <= oldest.floor
        chunk = self._open_chunk(seq, seq)
        chunk.late += mark
        self._late.add(mark)
        self.size += 9 * _MARK.size
        return FORGOTTEN if forgotten else LATE if seq < self.high else 0

    def flush(self) -> None:
        recent = self.recent
        if recent:
            seqs = list(map(_SEQ, recent))
            marks = b"".join(map(_MARK.pack, seqs, map(crc32, map(_encode, recent))))
            self._open_chunk(seqs[0], seqs[-1]).in_order += marks
            self.size += len(marks)
            self.recent = []

    def _open_chunk(self, low: int, high: int) -> Chunk:
        now = self.now
        chunk = last = self.chunks[-1] if self.chunks else None
        if chunk is None or now - chunk.opened > self._span or _is_full(chunk):
            number, lowest = (last.number + 1, last.lowest) if last else (0, low)
            chunk = Chunk(number, now, now, lowest, high)
            self.chunks.append(chunk)
            self._tops.append(self._tops[-1] if last else high)
            self.size += 200
        chunk.closed, chunk.highest = now, max(chunk.highest, high)
        self._tops[-1] = max(self._tops[-1], high)
        self.dirty[chunk.number] = chunk
        return chunk

    def expire(self, cutoff: float, keep_last: bool) -> None:
        chunks = self.chunks
        count = sum(chunk.closed <= cutoff for chunk in chunks)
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


def _is_full(chunk: Chunk) -> bool:
    return len(chunk.in_order) + len(chunk.late) >= CHUNK_EVENTS * _MARK.size
