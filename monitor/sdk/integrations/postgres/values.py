"""One spelling for each value, whether a trigger sent it as JSON or a driver decoded it.

A row's digest has a part for each column, so that a read of some columns can be compared with it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import UUID

from msgspec import DecodeError, Raw, json

from monitor.model.event import ABSENT
from monitor.model.parts import join_parts
from monitor.sdk.integrations.postgres.catalog import Choice
from monitor.sdk.report.digests import Digests

Speller = Callable[[Any], bytes | None]
Sent = dict[str, Raw]
"""A row in a notice."""

_encode = json.Encoder(order="sorted").encode
_QUOTE = ord('"')
_NUMBER_STARTS = frozenset(b"-0123456789")


class Row(NamedTuple):
    digest: str
    values: Sequence[bytes]  # as JSON, of the columns that count, in the order of their names


NO_ROW = Row(ABSENT, ())


def from_json(text: bytes) -> bytes:
    first = text[0]
    if first in _NUMBER_STARTS:
        return text if text.isdigit() else _number(Decimal(text.decode()))
    if first in b"{[":
        try:
            return _encode(json.decode(text))
        except (DecodeError, RecursionError):  # PostgreSQL's JSON has wider limits
            pass
    return text


def _number(value: Decimal) -> bytes:
    """Without the zeros that a column's scale adds."""
    text = f"{value:f}"
    return (text.rstrip("0").removesuffix(".") if "." in text else text).encode()


def _spell_number(value: Any) -> bytes | None:
    number = Decimal(repr(value)) if type(value) is float else value
    return _number(number) if type(number) is Decimal and number.is_finite() else None


def _spell_time(value: Any) -> bytes | None:
    if not isinstance(value, datetime) or not 1 < value.year < 9999:  # else it stands for infinity
        return None
    zone = "" if value.tzinfo is None else "+00:00"
    text = (value.astimezone(UTC).replace(tzinfo=None) if zone else value).isoformat()
    return f'"{text.rstrip("0") if value.microsecond else text}{zone}"'.encode()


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


def spell_parameter(kind: str, value: object) -> bytes | None:
    """What a key must be to equal this parameter or literal, if that is certain."""
    if type(value) is str and (kind == "uuid" or kind.startswith("int")):
        try:
            value = UUID(value) if kind == "uuid" else int(value)
        except ValueError:
            return None
    is_exact = kind in ("int2", "int4", "int8", "text", "varchar", "enum", "uuid", "date")
    return SPELLERS[kind](value) if is_exact else None


def key_of(table: Choice, values: Iterable[bytes]) -> str:
    key = _escape(table.name)
    for value in values:
        key += "/" + (_escape(json.decode(value)) if value[0] == _QUOTE else value.decode())
    return key


def prefix_of(table: Choice) -> str:
    return f"{_escape(table.name)}/"


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("/", "%2F")


@lru_cache(256)
def counted_columns(table: Choice, columns: tuple[str, ...]) -> list[str]:
    """By name, since partitions may order their columns differently."""
    return sorted(set(columns).difference(table.key, table.ignored))


def part_maker(digests: Digests, key: str) -> Callable[[bytes], str]:
    """With the key in each hash, equal values in two rows do not show as equal."""
    keyed = digests.hasher()
    keyed.update(key.encode() + b"\0")

    def part_of(value: bytes) -> str:
        part = keyed.copy()
        part.update(value)
        return part.hexdigest()[:8]

    return part_of


def changes_of(
    digests: Digests, table: Choice, olds: Sequence[Sent], news: Sequence[Sent]
) -> Iterator[tuple[str, Row, Row]]:
    """Each key, with its old and new row. Raises KeyError if a column of the key was renamed."""
    columns = counted_columns(table, tuple((olds or news)[0])) if olds or news else ()
    before, after = (
        {key_of(table, [from_json(bytes(row[name])) for name in table.key]): row for row in rows}
        for rows in (olds, news)
    )
    for key in before | after:
        part_of, rows = part_maker(digests, key), []
        known: dict[bytes, str] = {}  # an update leaves most columns as they were
        for row in (before.get(key), after.get(key)):
            if row is None:
                rows.append(NO_ROW)
                continue
            values = [bytes(row[name]) for name in columns]
            for value in values:
                if value not in known:
                    known[value] = part_of(from_json(value))
            rows.append(Row(join_parts([known[value] for value in values]), values))
        yield key, rows[0], rows[1]
