"""Plans the work of `_native.c`, which reads the usual events records where it was compiled.

fastavro walks the schema for each record, which takes longer than judging the record's events.
"""

import sys
from array import array
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from msgspec.structs import astuple

from monitor.codec.validate import MAX_RECORD_BYTES, TEXT_LIMITS, check_shape
from monitor.model.event import Event

_KINDS = ("string", "name", "digest", "long", "boolean", "double", "map")
_SHAPES_BYTES = 8 * 61
_NAMES = dict.fromkeys(("run", "branch", "parent", "source", "key", "prefix", "run_id"), "name")
_SHARED = _NAMES | dict.fromkeys(("digest", "before", "idempotency_key"), "digest")


def build_native_reader(
    schemas: Mapping[bytes, dict[str, Any]],
) -> Callable[[list[bytes | None]], list[Event] | None]:
    """`schemas` are by header. The reader returns the events of all the records that it is given,
    or None if fastavro has to look at any."""
    try:
        from monitor.codec._native import read_records
    except ImportError:
        return lambda records: None
    versions = tuple(
        (header, tuple(map(_native_op, schema["fields"][1]["type"]["items"])))
        for header, schema in schemas.items()
    )
    plan = (Event, check_shape, versions, TEXT_LIMITS["namespace"], MAX_RECORD_BYTES)
    return partial(read_records, plan)


def _native_op(record: dict[str, Any]) -> tuple[object, ...]:
    layout = b"".join(map(_native_field, record["fields"]))
    op: Any = sys.intern(record["name"].lower())  # so that comparing it is quick
    return astuple(Event("", op)), layout, bytearray(_SHAPES_BYTES)


def _native_field(field: dict[str, Any]) -> bytes:
    name, is_nullable = field["name"], isinstance(field["type"], list)
    kind = field["type"][1] if is_nullable else field["type"]
    kind = _SHARED.get(name) or (kind["type"] if isinstance(kind, dict) else kind)
    slot, limit = Event.__struct_fields__.index(name), TEXT_LIMITS.get(name, 0)
    return array("i", (slot, _KINDS.index(kind), is_nullable, limit)).tobytes()
