"""Writes an events record, with fastavro encoding one value at a time.

Given a whole record, fastavro spends most of its time choosing a side of each field's union. But
an Avro record is only its fields end to end, and most of an event's fields have been seen before:
a null, a flag, the name of a run. So each field is encoded apart, and what recurs is remembered.
"""

from collections.abc import Callable, Sequence
from functools import cache
from io import BytesIO
from operator import attrgetter, call
from struct import Struct
from typing import Any, Final

from fastavro import schemaless_writer

from monitor.model.event import Event

_Encode = Callable[[Any], bytes]

_DOUBLE: Final = Struct("<d")
_NEVER_RECUR: Final = ("seq", "since", "acked", "position", "ts")
_MOST_REMEMBERED: Final = 8192  # values of each type
_LONGEST_REMEMBERED: Final = 160  # bytes


def _encoder(avro_type: Any) -> _Encode:
    """For a type, or for the union of null and a type, which is the only kind that a field has."""
    null: bytes | None = None
    tag = b""
    if isinstance(avro_type, list):
        null, tag, avro_type = _long(0), _long(1), avro_type[1]

    def encode(value: object) -> bytes:
        if value is None and null is not None:
            return null
        # Every event has a new time, and most have a new key and digest. Avro stores these as
        # they are, which takes a fifth of the time that a call of fastavro does.
        if type(value) is str and avro_type == "string":
            data = value.encode()
            return tag + _long(len(data)) + data
        if type(value) is float and avro_type == "double":
            return tag + _DOUBLE.pack(value)
        out = BytesIO()
        schemaless_writer(out, avro_type, value)
        return tag + out.getvalue()

    return encode


class _Memo(dict[object, bytes]):
    """Finds a known value in half the time that `lru_cache` takes. Threads may share one."""

    def __init__(self, encode: _Encode) -> None:
        self._encode = encode

    def __missing__(self, value: object) -> bytes:
        encoded = self._encode(value)
        if len(encoded) <= _LONGEST_REMEMBERED:
            if len(self) >= _MOST_REMEMBERED:
                self.clear()
            self[value] = encoded
        return encoded


@cache
def _remembering_encoder(*union: str) -> _Encode:
    return _Memo(_encoder(list(union) if len(union) > 1 else union[0])).__getitem__


_long = _remembering_encoder("long")
_string = _remembering_encoder("string")
_END_OF_ARRAY: Final = _long(0)


def _labels_encoder(encode: _Encode) -> _Encode:
    """A dict cannot be looked up, but its items can."""
    memo, nothing = _Memo(lambda items: encode(dict(items))), encode(None)
    return lambda labels: nothing if labels is None else memo[tuple(labels.items())]


def _field_encoder(field: dict[str, Any]) -> _Encode:
    avro_type = field["type"]
    if field["name"] == "labels":
        return _labels_encoder(_encoder(avro_type))
    if field["name"] in _NEVER_RECUR:
        return _encoder(avro_type)
    return _remembering_encoder(*avro_type if isinstance(avro_type, list) else [avro_type])


class EventsWriter:
    """For one version of events.avsc: a namespace, and an array of a union of the ops."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._ops = {
            op["name"].lower(): (
                _long(place),
                attrgetter(*(field["name"] for field in op["fields"])),
                [_field_encoder(field) for field in op["fields"]],
            )
            for place, op in enumerate(schema["fields"][1]["type"]["items"])
        }

    def write(self, header: bytes, events: Sequence[Event]) -> bytes:
        namespace, ops = events[0].namespace, self._ops
        pieces = [header, _string(namespace), _long(len(events))]
        for event in events:
            if event.namespace != namespace:
                raise ValueError("a record holds the events of one namespace")
            tag, values_of, encoders = ops[event.op]
            pieces.append(tag)
            pieces += map(call, encoders, values_of(event))
        pieces.append(_END_OF_ARRAY)
        return b"".join(pieces)
