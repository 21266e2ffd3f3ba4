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
_ROW_NAME: Final = Layout(">dQ")
_ROW_BYTES: Final = 5000 * SIGNATURE_BYTES
_BUCKET_BYTES: Final = 2048  # a lookup reads a whole bucket, so larger ones are split
_MOST_BUCKETS: Final = 4**7
_BUCKET_OVERHEAD: Final = 70
_SETS_IN_A_LIFETIME: Final = 8


def subject(namespace: str, kind: str, name: str | None = None) -> bytes:
    hashing = _HASH.copy()  # which takes half the time of making one
    hashing.update(f"{namespace}\0{kind}\0{name}".encode())
    return hashing.digest()


def checksum(text: str | None) -> bytes:
    return b"None" if text is None else crc32(text.encode()).to_bytes(4, "little")


class SignatureSet:
    """They are kept in buckets of plain bytes, since a `set` would take seven times the memory."""

    def __init__(self) -> None:
        self.buckets = [bytearray()]
        self.size = self.mask = 0

    def add(self, signatures: bytes) -> None:
        self.size += len(signatures)
        while (count := len(self.buckets)) < min(self.size / _BUCKET_BYTES, _MOST_BUCKETS):
            signatures = b"".join(self.buckets) + signatures
            self.buckets = [bytearray() for _ in range(count * 4)]
            self.mask = count * 4 - 1
        buckets, mask = self.buckets, self.mask
        for at in range(0, len(signatures), SIGNATURE_BYTES):
            bucket = buckets[(signatures[at] << 8 | signatures[at + 1]) & mask]
            bucket += signatures[at : at + SIGNATURE_BYTES]

    @property
    def weight(self) -> int:
        return self.size + _BUCKET_OVERHEAD * len(self.buckets)

    def has(self, signature: bytes) -> bool:
        return signature in self.buckets[(signature[0] << 8 | signature[1]) & self.mask]


class Tombstones:
    """The signatures of all that a partition evicted, until it would have expired anyway."""

    def __init__(self, rows: Mapping[bytes, bytes], store: Store) -> None:
        self.size = self.weight = 0  # its bytes in the store, and in memory
        self.room = inf
        self._store = store
        self._sets: dict[float, SignatureSet] = {}  # by expiry, soonest first
        self._rows: dict[float, tuple[int, bytes]] = {}  # the last of each set, with its number
        self._unsaved: dict[float, bytearray] = {}
        for name, row in sorted(rows.items()):
            expiry, number = _ROW_NAME.unpack(name)
            self._add(expiry, row)
            self._rows[expiry] = (number, row)

    def _add(self, expiry: float, signatures: bytes) -> None:
        if expiry not in self._sets:
            self._sets = dict(sorted({**self._sets, expiry: SignatureSet()}.items()))
        self._sets[expiry].add(signatures)
        self._count()

    def _count(self) -> None:
        self.size = sum([each.size for each in self._sets.values()])
        self.weight = sum([each.weight for each in self._sets.values()])

    def has_room(self, size: int, share: float) -> bool:
        """Whether that many more bytes would leave them within this share of their room."""
        return self.size + size <= self.room * share

    def add(self, signatures: bytes, until: float, lifetime: float) -> float:
        """Returns when they expire. That is a little after `until`, so that many go together."""
        span = max(lifetime / _SETS_IN_A_LIFETIME, 0.1)
        expiry = ceil(until / span) * span
        self._add(expiry, signatures)
        if signatures and not self._store.is_local:
            self._unsaved.setdefault(expiry, bytearray()).extend(signatures)
        return expiry

    def values(self, about: bytes) -> list[bytes]:
        """The last four bytes of each of the subject's signatures, oldest first."""
        found: list[bytes] = []
        number = about[0] << 8 | about[1]
        for each in self._sets.values():
            if about in (bucket := each.buckets[number & each.mask]):
                parts = bytes(bucket).split(about)
                found += [part[: SIGNATURE_BYTES - _SUBJECT_BYTES] for part in parts[1:]]
        return found

    def expire(self, now: float) -> None:
        for expiry in [each for each in self._sets if each <= now]:
            del self._sets[expiry]
            self._count()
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
