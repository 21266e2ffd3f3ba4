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

_encode_in_order = msgpack.Encoder(order="deterministic").encode
_split = msgpack.Decoder(list[Raw]).decode


def fingerprint(event: Event) -> bytes:
    return FINGERPRINT.pack(event.seq or 0, crc32(_encode_in_order(event)))


def encode_with_fingerprints(events: list[Event]) -> tuple[bytes, list[bytes]]:
    encoded = _encode_in_order(events)
    seqs, checksums = [event.seq or 0 for event in events], map(crc32, _split(encoded))
    return encoded, list(map(FINGERPRINT.pack, seqs, checksums))


def _as_array(value: Step | Branch | Head | Ancestors) -> tuple[object, ...]:
    return value.fields() if isinstance(value, (Step, Branch, Head)) else tuple(value)


encode_rows: Final = msgpack.Encoder(enc_hook=_as_array).encode
