"""Rows and events in bulk, as MessagePack. `_encoder.c`, if it was built, writes the same bytes."""

from collections.abc import Callable
from functools import partial
from struct import Struct as Layout
from typing import Final
from zlib import crc32

from msgspec import Raw, msgpack
from msgspec.structs import fields

from monitor.engine.state.rows import Branch, Step
from monitor.model.event import Event

FINGERPRINT: Final = Layout("<qI")
"""An event's `seq`, or 0, and a checksum of all of it."""

_encode_in_order = msgpack.Encoder(order="deterministic").encode
_split = msgpack.Decoder(list[Raw]).decode


def fingerprint(event: Event) -> bytes:
    return FINGERPRINT.pack(event.seq or 0, crc32(_encode_in_order(event)))


def _with_fingerprints(events: list[Event]) -> tuple[bytes, bytes]:
    encoded = _encode_in_order(events)
    seqs, checksums = [event.seq or 0 for event in events], map(crc32, _split(encoded))
    return encoded, b"".join(map(FINGERPRINT.pack, seqs, checksums))


encode_rows: Callable[[object], bytes] = msgpack.Encoder(enc_hook=tuple).encode  # for ancestors
encode_with_fingerprints: Callable[[list[Event]], tuple[bytes, bytes]] = _with_fingerprints

try:
    from monitor.engine.store import _encoder
except ImportError:
    pass
else:
    for _kind in (Step, Event, Branch):
        _slots = tuple(getattr(_kind, name) for name in _kind.__struct_fields__)
        _defaults = tuple(field.default for field in fields(_kind)) if _kind is Event else ()
        _encoder.describe(_kind, _slots, _defaults)
    encode_rows = partial(_encoder.encode, encode_rows)
    encode_with_fingerprints = partial(_encoder.encode_events, _encode_in_order)
