"""Turns a statement's result into the fields of read events."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from monitor.model.event import ABSENT
from monitor.model.parts import UNREAD, UNTOLD
from monitor.sdk.integrations.postgres.catalog import Table
from monitor.sdk.integrations.postgres.statements import Source, Statement
from monitor.sdk.integrations.postgres.values import (
    SPELLERS,
    blank_digest,
    counted_columns,
    digest_of,
    key_of,
    prefix_of,
    spell_parameter,
)
from monitor.sdk.report.digests import Digests

Rows = Sequence[Sequence[Any]]
Fields = dict[str, Any]


def reads_of(
    digests: Digests,
    statement: Statement,
    parameters: object,
    rows: Rows | None,
    own: Container[str],
) -> Iterator[Fields]:
    """`rows` is None if the driver cannot tell them. `own` are the transaction's changed rows."""
    if rows and len(rows[0]) != statement.width:  # a column was added since the catalog was read
        rows = None
    scanned = set(statement.scanned)
    for source in statement.sources:
        table = source.table
        columns = counted_columns(table.choice, tuple(table.columns))
        wanted = _wanted_key(source, parameters)
        seen: list[tuple[str, str | None]] | None
        if not statement.width:  # an UPDATE or a DELETE
            seen = None if wanted else []
        else:
            seen = None if rows is None else _seen(digests, source, columns, rows, wanted)
        if wanted is not None and not seen:
            seen = [(wanted, ABSENT if seen is not None and source.proves_absence else None)]
        if seen is None:
            scanned.add(table)
            continue
        for key, digest in seen:
            if key not in own:
                yield {"key": digests.key(key), "digest": digest}
        if wanted is None and table not in scanned:
            yield scan_of(digests, table) | {"digest": blank_digest(columns, source.filters)}
    for table in scanned:
        yield scan_of(digests, table)


def scan_of(digests: Digests, table: Table) -> Fields:
    return {"prefix": digests.prefix(prefix_of(table.choice))}


def _wanted_key(source: Source, parameters: Any) -> str | None:
    spelt = []
    for name, operand in zip(source.table.choice.key, source.lookup, strict=False):
        value: object
        if not operand.startswith("$"):
            value = operand[1:-1].replace("''", "'") if operand[0] == "'" else operand
        elif isinstance(parameters, Mapping):
            value = parameters.get(operand[2:])
        elif isinstance(parameters, Sequence) and operand[1:].isdigit():
            value = parameters[int(operand[1:]) - 1]
        else:
            return None
        if (text := spell_parameter(source.table.columns.get(name, ""), value)) is None:
            return None
        spelt.append(text)
    return key_of(source.table.choice, spelt) if spelt else None


def _seen(
    digests: Digests, source: Source, columns: list[str], rows: Rows, wanted: str | None
) -> list[tuple[str, str | None]] | None:
    """Each row's key and digest, or None if they cannot be told."""
    table, places = source.table, source.places
    has_key = all(name in places for name in table.choice.key)
    if not (has_key or (wanted and places)):  # the result may be an aggregate
        return None

    def spell(row: Sequence[Any], name: str) -> bytes | str:
        if name not in places:
            return UNTOLD if name in source.used else UNREAD
        if (value := row[places[name]]) is None:
            return b"null"
        speller = SPELLERS.get(table.columns[name])
        return (speller and speller(value)) or UNTOLD

    seen: dict[str, str | None] = {}
    for row in rows:
        key = wanted
        if key is None:
            spelt = [spell(row, name) for name in table.choice.key]
            if b"null" in spelt:  # an outer join found no row
                continue
            if UNTOLD in spelt:
                return None
            key = key_of(table.choice, spelt)  # type: ignore[arg-type]
        seen[key] = digest_of(digests, key, [spell(row, name) for name in columns])
    return list(seen.items())
