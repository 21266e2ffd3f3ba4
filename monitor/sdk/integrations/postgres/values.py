"""One spelling for each value, whether a trigger sent it as JSON or a driver decoded it.

A row's digest has a part for each column, so that a read of some columns can be compared with it.
"""

from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache
from hashlib import blake2b
from typing import Any
from uuid import UUID

from msgspec import DecodeError, Raw, Struct, json

from monitor.model.event import ABSENT
from monitor.model.parts import join_parts
from monitor.sdk.integrations.postgres.catalog import Choice
from monitor.sdk.report.digests import Digests

Speller = Callable[[Any], bytes | None]
JsonRow = dict[str, Raw]
"""A row in a notice."""

_encode = json.Encoder(order="sorted").encode
_QUOTE, _POINT, _EXPONENT = b'".e'
_NUMBER_STARTS = frozenset(b"-0123456789")
_CONTAINER_STARTS = frozenset(b"{[")


class Row(Struct, gc=False):
    digest: str
    values: Sequence[bytes]  # as JSON, of the columns that count, in the order of their names


NO_ROW = Row(ABSENT, ())
Changes = dict[str, tuple[Row, Row]]
"""The old and the new row of each key."""


def from_json(text: bytes) -> bytes:
    first = text[0]
    if first in _NUMBER_STARTS:
        return text if text.isdigit() else _number(text)
    if first in _CONTAINER_STARTS:
        try:
            return _encode(json.decode(text))
        except (DecodeError, RecursionError):  # PostgreSQL's JSON has wider limits
            pass
    return text


def _number(text: bytes) -> bytes:
    """With no exponent, and without the zeros that a column's scale adds."""
    if _EXPONENT in text.lower():
        text = f"{Decimal(text.decode()):f}".encode()
    return text.rstrip(b"0").removesuffix(b".") if _POINT in text else text


def _spell_number(value: Any) -> bytes | None:
    if type(value) not in (Decimal, float):
        return None
    text = str(value).encode()
    return _number(text) if text[-1:].isdigit() else None  # else it is infinite, or not a number


def _spell_time(value: Any) -> bytes | None:
    if type(value) is not datetime or not 1 < value.year < 9999:  # else it stands for infinity
        return None
    if value.tzinfo is None:
        text, end = _encode(value).removesuffix(b'"'), b'"'
    else:
        text, end = _encode(value.astimezone(UTC)).removesuffix(b'Z"'), b'+00:00"'
    return (text.rstrip(b"0") if value.microsecond else text) + end


def _spell_json(value: Any) -> bytes | None:
    """asyncpg gives the text unless it was told to decode it, so a bare string could be either."""
    if type(value) is str:
        return from_json(value.encode()) if value.startswith(("{", "[")) else None
    try:
        return _encode(value) if type(value) in (dict, list) else None
    except TypeError:  # the application's own decoder made it
        return None


def _exactly(kind: type) -> Speller:
    return lambda value: _encode(value) if type(value) is kind else None


SPELLERS: dict[str, Speller] = {
    **dict.fromkeys(("int2", "int4", "int8"), _exactly(int)),
    **dict.fromkeys(("text", "varchar", "bpchar", "citext", "enum"), _exactly(str)),
    **dict.fromkeys(("numeric", "float8"), _spell_number),
    **dict.fromkeys(("timestamp", "timestamptz"), _spell_time),
    **dict.fromkeys(("json", "jsonb", "_int4", "_int8", "_text", "_varchar"), _spell_json),
    "bool": _exactly(bool),
    "date": _exactly(date),
    "uuid": lambda value: _encode(str(value)) if isinstance(value, UUID) else None,
}
"""By the name of a column's type. None says that a value cannot be spelt as the trigger would."""


_EXACT_KEYS = {"int2", "int4", "int8", "text", "varchar", "enum", "uuid", "date"}


def spell_parameter(kind: str, value: object) -> bytes | None:
    """What a key must be to equal this parameter or literal, if that is certain."""
    if type(value) is str and (kind == "uuid" or kind.startswith("int")):
        try:
            value = UUID(value) if kind == "uuid" else int(value)
        except ValueError:
            return None
    return SPELLERS[kind](value) if kind in _EXACT_KEYS else None


def key_part(value: bytes) -> str:
    """One column of a primary key, as it follows the table's name in a row's key."""
    return "/" + (_escape(json.decode(value)) if value[0] == _QUOTE else value.decode())


def key_stem(table: Choice) -> str:
    return _escape(table.name)


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("/", "%2F")


@lru_cache(256)
def counted_columns(table: Choice, columns: tuple[str, ...]) -> list[str]:
    """By name, since partitions may order their columns differently."""
    return sorted(set(columns).difference(table.key, table.ignored))


def row_hasher(digests: Digests, key: str) -> blake2b:
    """With the key in each hash, equal values in two rows do not show as equal."""
    hasher = digests.hasher()
    hasher.update(key.encode() + b"\0")
    return hasher


def part_of(row: blake2b, value: bytes) -> str:
    hasher = row.copy()
    hasher.update(value)
    return hasher.hexdigest()[:8]


def changes_of(
    digests: Digests, table: Choice, olds: Sequence[JsonRow], news: Sequence[JsonRow]
) -> Changes:
    """Raises KeyError if a column of the key was renamed."""
    if not (olds or news):
        return {}
    columns, stem = counted_columns(table, tuple((olds or news)[0])), key_stem(table)
    before = _values_by_key(stem, table.key, columns, olds) if olds else {}
    after = _values_by_key(stem, table.key, columns, news) if news else {}
    changes: Changes = {}
    for key, values in before.items():
        hasher = row_hasher(digests, key)
        parts = [part_of(hasher, from_json(value)) for value in values]
        old, new = Row(join_parts(parts), values), NO_ROW
        if (new_values := after.pop(key, None)) is not None:
            for place, value in enumerate(new_values):
                if value != values[place]:  # an update leaves most columns as they were
                    parts[place] = part_of(hasher, from_json(value))
            new = Row(join_parts(parts), new_values)
        changes[key] = old, new
    for key, values in after.items():
        hasher = row_hasher(digests, key)
        parts = [part_of(hasher, from_json(value)) for value in values]
        changes[key] = NO_ROW, Row(join_parts(parts), values)
    return changes


def _values_by_key(
    stem: str, key_columns: Iterable[str], columns: Iterable[str], rows: Iterable[JsonRow]
) -> dict[str, list[bytes]]:
    values = {}
    for row in rows:
        key = stem
        for name in key_columns:
            key += key_part(from_json(bytes(row[name])))
        values[key] = [bytes(row[name]) for name in columns]
    return values
