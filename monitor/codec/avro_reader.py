"""A reader of events records, unrolled at import from each version of the schema.

A general Avro reader walks the schema for each record, which would be a third of a worker's
time. This one has straight-line code for each op. The tests hold it to fastavro's results.
Where the build found a compiler, `_native.c` reads the usual records first, from the same schema.
"""

import sys
from array import array
from collections.abc import Callable, Mapping
from functools import partial
from struct import Struct
from textwrap import indent
from typing import Any

from msgspec.structs import astuple

from monitor.codec.validate import MAX_RECORD_BYTES, TEXT_LIMITS, check_shape, too_long
from monitor.model.event import Event

# Each snippet reads one value from `data` at `at` into `{name}`, and moves `at` past it. Lengths
# and numbers that fit in one byte are done in line.
_SNIPPETS = {
    "string": """\
size = data[at]
if size & 0x81:
    {name}, at = read_string(data, at, "{name}")
else:
    start = at + 1
    at = start + (size >> 1)
    {name} = data[start:at].decode()
""",
    "long": """\
{name} = data[at]
if {name} & 0x81:
    {name}, at = read_long(data, at)
else:
    {name} >>= 1
    at += 1
""",
    "boolean": "{name} = BOOLEANS[data[at]]\nat += 1\n",
    "double": "{name} = unpack_double(data, at)[0]\nat += 8\n",
    "map": "{name}, at = read_map(data, at)\n",
}
# A microsecond clock takes 8 bytes, whose 7-bit groups are joined in three steps and not eight.
_SEQ = """\
word = unpack_word(data, at)[0] if len(data) - at > 7 else 0
if word & 0x8080808080808081 == 0x80808080808080:
    word = word & 0x7F007F007F007F | word >> 1 & 0x3F803F803F803F80
    word = word & 0x3FFF00003FFF | word >> 2 & 0xFFFC0000FFFC000
    seq = word >> 32 << 27 | word >> 1 & 0x7FFFFFF
    at += 8
else:
    seq, at = read_long(data, at)
"""
_NULLABLE = """\
present = data[at]
at += 1
if not present:
    {name} = None
elif present == 2:
{read}else:
    raise ValueError
"""
_RECORD = """\
def read_record(data, at):
{read_namespace}
    events = []
    while True:
        remaining = data[at]
        if remaining & 0x81:
            remaining, at = read_block_count(data, at)
        else:
            remaining >>= 1
            at += 1
        if not remaining:
            return events, at
        while remaining:
            remaining -= 1
            branch_of_union = data[at]
            at += 1
{read_ops}
            else:
                raise ValueError
            check_shape(event)
            events.append(event)
"""
_BY_FREQUENCY = ("Read", "Write", "Undo", "Fork", "Abort", "Commit")
_KINDS = ("string", "name", "digest", "long", "boolean", "double", "map")
_SHAPES_BYTES = 8 * 61
_NAMES = dict.fromkeys(("run", "branch", "parent", "source", "key", "prefix", "run_id"), "name")
_SHARED = _NAMES | dict.fromkeys(("digest", "before", "idempotency_key"), "digest")


def build_reader(schema: dict[str, Any]) -> Callable[[bytes, int], tuple[list[Event], int]]:
    """The reader returns valid events and where they end, which may be past a cut record's end.

    It raises InvalidEvent, or on corrupt bytes ValueError, IndexError or struct.error. Every item
    takes at least a byte, so a count that lies runs off the end, and nothing is set aside for it.
    """
    namespace, events = schema["fields"]
    ops = dict(enumerate(events["type"]["items"]))
    rank = {name: place for place, name in enumerate(_BY_FREQUENCY)}
    order = sorted(ops, key=lambda index: rank.get(ops[index]["name"], len(rank)))
    read_ops = "el".join(
        f"if branch_of_union == {2 * index}:\n" + indent(_read_op(ops[index]), " " * 4)
        for index in order
    )
    source = _RECORD.format(
        read_namespace=indent(_read_field(namespace), " " * 4), read_ops=indent(read_ops, " " * 12)
    )
    scope: dict[str, Any] = {
        "BOOLEANS": (False, True),
        "Event": Event,
        "check_shape": check_shape,
        "read_block_count": _read_block_count,
        "read_long": _read_long,
        "read_map": _read_map,
        "read_string": _read_string,
        "unpack_word": Struct("<Q").unpack_from,
        "unpack_double": Struct("<d").unpack_from,
    }
    exec(compile(source, "<events.avsc>", "exec"), scope)
    return scope["read_record"]  # type: ignore[no-any-return]


def build_native_reader(
    schemas: Mapping[bytes, dict[str, Any]],
) -> Callable[[list[bytes | None]], list[Event] | None]:
    """`schemas` are by header. The reader returns the events of all the records that it is given,
    or None if `build_reader`'s has to look at any."""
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


def _read_op(record: dict[str, Any]) -> str:
    blank = Event("", record["name"].lower())
    names = {"namespace", *(field["name"] for field in record["fields"])}
    arguments = (n if n in names else repr(getattr(blank, n)) for n in Event.__struct_fields__)
    return "".join(map(_read_field, record["fields"])) + f"event = Event({', '.join(arguments)})\n"


def _read_field(field: dict[str, Any]) -> str:
    name, kind = field["name"], field["type"]
    if isinstance(kind, list):
        read = _read_field({"name": name, "type": kind[1]})
        return _NULLABLE.format(name=name, read=indent(read, " " * 4))
    if name == "seq":
        return _SEQ
    return _SNIPPETS[kind["type"] if isinstance(kind, dict) else kind].format(name=name)


def _read_long(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    for byte in data[at : at + 10]:
        if byte < 0x80:
            number |= byte << shift
            if number >> 64:
                break
            return (number >> 1) ^ -(number & 1), at + shift // 7 + 1
        number |= (byte - 0x80) << shift
        shift += 7
    raise ValueError


def _read_string(data: bytes, at: int, name: str) -> tuple[str, int]:
    size, at = _read_long(data, at)
    if not 0 <= size <= len(data) - at:
        raise ValueError
    if size > TEXT_LIMITS.get(name, size):
        raise too_long(name, size)
    return data[at : at + size].decode(), at + size


def _read_block_count(data: bytes, at: int) -> tuple[int, int]:
    count, at = _read_long(data, at)
    if count < 0:  # the block's size in bytes follows, for readers that skip
        return -count, _read_long(data, at)[1]
    return count, at


def _read_map(data: bytes, at: int) -> tuple[dict[str, str] | None, int]:
    entries: dict[str, str] = {}
    while True:
        count, at = _read_block_count(data, at)
        if not count:
            return entries or None, at
        for _ in range(count):
            name, at = _read_string(data, at, "labels")
            entries[name], at = _read_string(data, at, "labels")
