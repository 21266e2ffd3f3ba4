"""Rows and events in bulk, as MessagePack."""

from struct import Struct as Layout
from typing import Final
from zlib import crc32

from msgspec import Raw, msgpack

from monitor.model.event import Event

FINGERPRINT: Final = Layout("<qI")
"""An event's `seq`, or 0, and a checksum of all of it."""

_encode_in_order = msgpack.Encoder(order="deterministic").encode
_split = msgpack.Decoder(list[Raw]).decode


def fingerprint(event: Event) -> bytes:
    return FINGERPRINT.pack(event.seq or 0, crc32(_encode_in_order(event)))


def encode_with_fingerprints(events: list[Event]) -> tuple[bytes, bytes]:
    encoded = _encode_in_order(events)
    seqs, checksums = [event.seq or 0 for event in events], map(crc32, _split(encoded))
    return encoded, b"".join(map(FINGERPRINT.pack, seqs, checksums))


encode_rows: Final = msgpack.Encoder(enc_hook=tuple).encode  # the hook is for ancestors
