"""A signature is twelve bytes which say that a key held a value, or that a run had a branch.

Its first eight bytes are the subject, a hash of the key or run, and the rest are a checksum of the
value. A segment's summary has signatures as its index. Those that outlive a segment are tombstones.
"""

from collections.abc import Mapping
from hashlib import blake2b
from math import ceil, inf
from struct import Struct as Layout
from typing import Final
from zlib import crc32

from monitor.engine.store.tables import Store

SIGNATURE_BYTES: Final = 12
_SUBJECT_BYTES: Final = 8
_HASH: Final = blake2b(digest_size=_SUBJECT_BYTES)
_NUMBER: Final = Layout("<I")
_ROW_NAME: Final = Layout(">dQ")
_ROW_BYTES: Final = 5000 * SIGNATURE_BYTES
_BUCKET_BYTES: Final = 4096  # a lookup reads a whole bucket, so larger ones are split
_MOST_BUCKETS: Final = 4096
_BUCKET_OVERHEAD: Final = 70
_SETS_IN_A_LIFETIME: Final = 8


def subject(namespace: str, kind: str, name: str | None = None) -> bytes:
    hashing = _HASH.copy()  # which takes half the time of making one
    hashing.update(f"{namespace}\0{kind}\0{name}".encode())
    return hashing.digest()


def checksum(text: str | None) -> bytes:
    return b"None" if text is None else _NUMBER.pack(crc32(text.encode()))


class SignatureSet:
    """They are kept in buckets of plain bytes, since a `set` would take seven times the memory."""

    def __init__(self) -> None:
        self._buckets = [bytearray()]
        self.size = 0

    def add(self, signatures: bytes) -> None:
        self.size += len(signatures)
        while (count := len(self._buckets)) < min(self.size / _BUCKET_BYTES, _MOST_BUCKETS):
            signatures = b"".join(self._buckets) + signatures
            self._buckets = [bytearray() for _ in range(count * 8)]
        buckets, mask = self._buckets, len(self._buckets) - 1
        for at in range(0, len(signatures), SIGNATURE_BYTES):
            bucket = buckets[(signatures[at] << 8 | signatures[at + 1]) & mask]
            bucket += signatures[at : at + SIGNATURE_BYTES]

    @property
    def weight(self) -> int:
        return self.size + _BUCKET_OVERHEAD * len(self._buckets)

    def bucket(self, about: bytes) -> bytearray:
        return self._buckets[(about[0] << 8 | about[1]) & (len(self._buckets) - 1)]


class Tombstones:
    """The signatures of all that a partition evicted, until it would have expired anyway."""

    def __init__(self, rows: Mapping[bytes, bytes], store: Store) -> None:
        self.size = 0
        self.room = inf
        self._store = store
        self._sets: dict[float, SignatureSet] = {}  # by expiry, soonest first
        self._rows: dict[float, tuple[int, bytes]] = {}  # the last of each set, with its number
        self._unsaved: dict[float, bytearray] = {}
        for name, row in sorted(rows.items()):
            expiry, number = _ROW_NAME.unpack(name)
            self._set(expiry).add(row)
            self._rows[expiry] = (number, row)
            self.size += len(row)

    def _set(self, expiry: float) -> SignatureSet:
        if expiry not in self._sets:
            self._sets = dict(sorted({**self._sets, expiry: SignatureSet()}.items()))
        return self._sets[expiry]

    @property
    def weight(self) -> int:
        return sum([each.weight for each in self._sets.values()])

    def has_room(self, size: int, share: float) -> bool:
        """Whether that many more bytes would leave them within this share of their room."""
        return self.size + size <= self.room * share

    def add(self, signatures: bytes, until: float, lifetime: float) -> float:
        """Returns when they expire. That is a little after `until`, so that many go together."""
        span = max(lifetime / _SETS_IN_A_LIFETIME, 0.1)
        expiry = ceil(until / span) * span
        self._set(expiry).add(signatures)
        self.size += len(signatures)
        if signatures and not self._store.is_local:
            self._unsaved.setdefault(expiry, bytearray()).extend(signatures)
        return expiry

    def values(self, about: bytes) -> list[bytes]:
        """The last four bytes of each of the subject's signatures, oldest first."""
        found = []
        for each in self._sets.values():
            bucket = each.bucket(about)
            at = bucket.find(about)
            while at >= 0:
                found.append(bytes(bucket[at + _SUBJECT_BYTES : at + SIGNATURE_BYTES]))
                at = bucket.find(about, at + SIGNATURE_BYTES)
        return found

    def expire(self, now: float) -> None:
        for expiry in [each for each in self._sets if each <= now]:
            self.size -= self._sets.pop(expiry).size
            self._unsaved.pop(expiry, None)
            for number in range(self._rows.pop(expiry, (-1, b""))[0] + 1):
                self._store.put("traces", _ROW_NAME.pack(expiry, number), None)

    def save(self) -> None:
        for expiry, signatures in self._unsaved.items():
            number, row = self._rows.get(expiry, (0, b""))
            if len(row) >= _ROW_BYTES:
                number, row = number + 1, b""
            self._rows[expiry] = (number, row := row + signatures)
            self._store.put("traces", _ROW_NAME.pack(expiry, number), row)
        self._unsaved.clear()
