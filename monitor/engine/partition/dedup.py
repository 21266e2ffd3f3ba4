"""Remembers a namespace's events just well enough to know one that comes again, or late."""

from bisect import bisect_left
from itertools import accumulate
from typing import Final

from monitor.engine.partition.stored import Chunk
from monitor.engine.store.encoding import FINGERPRINT
from monitor.model.event import Event

IN_ORDER: Final = 0
LATE: Final = 1
REPEAT: Final = 2
FORGOTTEN: Final = 3  # from a stretch in which repeats can no longer be told

CHUNK_EVENTS: Final = 128
NO_SEQ: Final = -(2**63) - 1
_SIZE: Final = FINGERPRINT.size


class Ledger:
    __slots__ = ("_late", "_now", "_recent", "_span", "_tops", "chunks", "dirty", "high", "size")

    def __init__(self, chunks: list[Chunk], retention: float) -> None:
        """A chunk covers at most half a `retention`, so that a quiet namespace forgets too."""
        self.chunks = chunks
        self._span = max(retention / 2, 0.1)
        self._now = 0.0  # when the latest event was released
        self._recent = bytearray()  # fingerprints that are in no chunk yet
        self.dirty: dict[int, Chunk | None] = {}
        self._index()

    def _index(self) -> None:
        self._tops = list(accumulate((chunk.highest for chunk in self.chunks), max))
        self.high = self._tops[-1] if self._tops else NO_SEQ
        self._late = {
            chunk.late[at : at + _SIZE]
            for chunk in self.chunks
            for at in range(0, len(chunk.late), _SIZE)
        }
        self.size = sum(200 + len(chunk.in_order) + 9 * len(chunk.late) for chunk in self.chunks)

    def note_newest(self, events: list[Event], fingerprints: bytes, start: int, now: float) -> int:
        """Notes those from `start` on, while each is the newest. Returns the place of the first
        that is not, which goes to `classify`."""
        if now // self._span != self._now // self._span:
            self.flush()
        high, recent, end = self.high, self._recent, len(events)
        for place in range(start, end):
            if (seq := events[place].seq) is None:
                recent += fingerprints[start * _SIZE : place * _SIZE]
                start = place + 1
            elif seq > high:
                high = seq
            else:
                end = place
                break
        recent += fingerprints[start * _SIZE : end * _SIZE]
        if high > self.high:
            self.high, self._now = high, now
        if len(recent) >= CHUNK_EVENTS * _SIZE:
            self.flush()
        return end

    def classify(self, seq: int, fingerprint: bytes, now: float) -> int:
        self.flush()
        self._now = now
        if fingerprint in self._late:
            return REPEAT
        for index in range(bisect_left(self._tops, seq), len(self.chunks)):
            if fingerprint in self.chunks[index].in_order:
                return REPEAT
            if self._tops[index] > seq:
                break
        oldest = self.chunks[0]
        if oldest.floor is not None and oldest.lowest <= seq <= oldest.floor:
            return self._below_floor(seq, fingerprint)
        chunk = self._open_chunk(seq)
        chunk.late += fingerprint
        self._late.add(fingerprint)
        self.size += 9 * _SIZE
        return LATE if seq < self.high else IN_ORDER

    def _below_floor(self, seq: int, fingerprint: bytes) -> int:
        """When nothing else comes for a whole retention, the `seq` has really been set back."""
        last, span = self.chunks[-1], int(self._now // self._span)
        first, latest = last.refusing or (span, span)
        if span > latest + 1 or last.closed // self._span >= first:
            first = span
        if span - first <= 2:
            last.refusing, self.dirty[last.number] = (first, span), last
            return FORGOTTEN
        self.forget_oldest(len(self.chunks))
        self.high, self._recent = seq, bytearray(fingerprint)
        return IN_ORDER

    def flush(self) -> None:
        """Chunks end at the same events however often this is called."""
        recent = self._recent
        while recent:
            chunk = self._open_chunk(FINGERPRINT.unpack_from(recent)[0])
            fingerprints = recent[: _room(chunk) * _SIZE]
            del recent[: len(fingerprints)]
            chunk.in_order += fingerprints
            chunk.highest = self._tops[-1] = FINGERPRINT.unpack_from(fingerprints, -_SIZE)[0]
            self.size += len(fingerprints)

    def _open_chunk(self, seq: int) -> Chunk:
        """The chunk that takes this `seq` next."""
        now, span = self._now, self._span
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

    def take_changes(self) -> dict[int, Chunk | None]:
        self.flush()
        changes, self.dirty = self.dirty, {}
        return changes

    def start_above(self, seq: int, now: float) -> None:
        """The events up to this one were seen, and are forgotten."""
        self.chunks.append(Chunk(0, now, NO_SEQ + 1, seq, floor=seq))
        self.dirty[0] = self.chunks[0]
        self._index()

    def expire(self, cutoff: float) -> None:
        """The last chunk stays, to tell a much later repeat."""
        self.flush()
        self.forget_oldest(sum(chunk.closed < cutoff for chunk in self.chunks[:-1]))

    def forget_oldest(self, count: int) -> None:
        chunks = self.chunks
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
    return CHUNK_EVENTS - (len(chunk.in_order) + len(chunk.late)) // _SIZE
