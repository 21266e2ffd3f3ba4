"""Rows and events in bulk, as MessagePack."""

from struct import Struct as Layout
from typing import Final
from zlib import crc32

from msgspec import Raw, msgpack

from monitor.engine.state.lineage import Ancestors
from monitor.engine.state.rows import Branch, Head, Step
from monitor.model.event import Event

FINGERPRINT: Final = Layout("<qI")
"""An event's `seq`, or 0, and a checksum of all of it."""

# msgspec starts with 32 bytes and grows them by half, unless it is given a buffer with room.
_EVENT_ROOM: Final = 256
_SEGMENT_ROOM: Final = 8192
_IN_ORDER: Final = msgpack.Encoder(order="deterministic")
_split: Final = msgpack.Decoder(list[Raw]).decode


def fingerprint(event: Event) -> bytes:
    return FINGERPRINT.pack(event.seq or 0, crc32(_IN_ORDER.encode(event)))


def encode_with_fingerprints(events: list[Event], seqs: list[int]) -> tuple[bytes, list[bytes]]:
    """`seqs` has each event's `seq`, or 0."""
    _IN_ORDER.encode_into(events, encoded := bytearray(_EVENT_ROOM * len(events)))
    checksums = map(crc32, _split(whole := bytes(encoded)))
    return whole, list(map(FINGERPRINT.pack, seqs, checksums))


def _as_array(value: Step | Branch | Head | Ancestors) -> tuple[object, ...]:
    return value.fields() if isinstance(value, (Step, Branch, Head)) else tuple(value)


_ROWS: Final = msgpack.Encoder(enc_hook=_as_array)
encode_rows: Final = _ROWS.encode


def encode_segment(segment: object) -> bytearray:
    _ROWS.encode_into(segment, encoded := bytearray(_SEGMENT_ROOM))
    return encoded
