"""A signature is twelve bytes which say that a key held a value, or that a run had a branch.

Its first eight are the subject, a hash of the key or run, and the rest a checksum of the value.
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
_HASH = blake2b(digest_size=_SUBJECT_BYTES)
_NUMBER = Layout("<I").pack
_ROW_NAME = Layout(">dQ")
_ROW_BYTES: Final = 5000 * SIGNATURE_BYTES
_ORDINARY_SHARE: Final = 0.8  # of the room; the rest is kept for tombstones


def subject(namespace: str, kind: str, name: str | None = None) -> bytes:
    hashing = _HASH.copy()  # in half the time of making one
    hashing.update(f"{namespace}\0{kind}\0{name}".encode())
    return hashing.digest()


def checksum(text: str | None) -> bytes:
    return b"None" if text is None else _NUMBER(crc32(text.encode()))


def signatures_of(about: bytes, data: bytes) -> bytes:
    """Carries data four bytes at a time, for `SignatureSet.latest` to give back."""
    return b"".join(about + data[at : at + 4] for at in range(0, len(data), 4))


class SignatureSet:
    """In buckets of plain bytes: a `set` would take seven times the memory."""

    def __init__(self) -> None:
        self._buckets: dict[int, bytearray] = {}
        self.size = 0

    def add(self, signatures: bytes) -> None:
        buckets = self._buckets
        for at in range(0, len(signatures), SIGNATURE_BYTES):
            number = signatures[at] << 3 | signatures[at + 1] >> 5
            if number in buckets:
                buckets[number] += signatures[at : at + SIGNATURE_BYTES]
            else:
                buckets[number] = bytearray(signatures[at : at + SIGNATURE_BYTES])
        self.size += len(signatures)

    def _bucket(self, signature: bytes) -> bytes | bytearray:
        return self._buckets.get(signature[0] << 3 | signature[1] >> 5, b"")

    def __contains__(self, signature: bytes) -> bool:
        return signature in self._bucket(signature)

    def latest(self, about: bytes, count: int) -> bytes:
        """The values of the subject's last signatures, which were added together."""
        bucket = self._bucket(about)
        if (last := bucket.rfind(about)) < 0:
            return b""
        starts = range(last - (count - 1) * SIGNATURE_BYTES, last + 1, SIGNATURE_BYTES)
        return b"".join(bucket[at + _SUBJECT_BYTES : at + SIGNATURE_BYTES] for at in starts)


class Traces:
    """The signatures of all that was forgotten early, until it would have been forgotten anyway."""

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

    def add(self, signatures: bytes, until: float, span: float, is_vital: bool = False) -> bool:
        """Keeps them up to `span` seconds longer than asked. False says that there is no room."""
        if self.size + len(signatures) > self.room * (1 if is_vital else _ORDINARY_SHARE):
            return False
        span = max(span, 0.1)
        expiry = ceil(until / span) * span
        self._set(expiry).add(signatures)
        self.size += len(signatures)
        if not self._store.is_local:
            self._unsaved.setdefault(expiry, bytearray()).extend(signatures)
        return True

    def __contains__(self, signature: bytes) -> bool:
        return any(signature in each for each in self._sets.values())

    def latest(self, about: bytes, count: int = 1) -> bytes:
        for each in reversed(self._sets.values()):
            if values := each.latest(about, count):
                return values
        return b""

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
