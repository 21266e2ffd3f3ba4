"""Turns a statement's result into the fields of read events."""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from monitor.model.event import ABSENT
from monitor.model.parts import UNTOLD, join_parts
from monitor.sdk.integrations.postgres.catalog import Table
from monitor.sdk.integrations.postgres.statements import Source, Statement
from monitor.sdk.integrations.postgres.values import key_of, part_maker, prefix_of, spell_parameter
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
    scanned = statement.scanned
    for source in statement.sources:
        wanted = _wanted_key(source, parameters)
        seen: dict[str, str | None] | None = None
        if rows is not None:
            seen = _seen(digests, source, rows, wanted)
        elif not statement.width and wanted is None:  # an UPDATE or a DELETE
            seen = {}
        if wanted is not None and source.wants_absence:
            if wanted not in own:  # it found none, and so adopts another's delete
                yield {"key": digests.key(wanted), "digest": ABSENT, "expected": ABSENT}
            continue
        if wanted is not None and not seen:
            seen = {wanted: ABSENT if rows == [] and source.proves_absence else None}
        if seen is None:
            scanned = scanned | {source.table}
            continue
        for key, digest in seen.items():
            if key not in own:
                yield {"key": digests.key(key), "digest": digest}
        if wanted is None and source.table not in scanned:
            yield scan_of(digests, source.table) | {"digest": source.filter_digest}
    for table in scanned:
        yield scan_of(digests, table)


def scan_of(digests: Digests, table: Table) -> Fields:
    return {"prefix": digests.prefix(prefix_of(table.choice))}


def _wanted_key(source: Source, parameters: Any) -> str | None:
    spelt = []
    for name, operand in zip(source.table.choice.key, source.lookup, strict=False):
        value: object
        if operand[0] != "$":
            value = operand[1:-1].replace("''", "'") if operand[0] == "'" else operand
        elif isinstance(parameters, (tuple, list)) and operand[1:].isdigit():
            value = parameters[int(operand[1:]) - 1]
        elif isinstance(parameters, Mapping):
            value = parameters.get(operand[2:])
        else:
            return None
        if (text := spell_parameter(source.table.columns.get(name, ""), value)) is None:
            return None
        spelt.append(text)
    return key_of(source.table.choice, spelt) if spelt else None


def _seen(
    digests: Digests, source: Source, rows: Rows, wanted: str | None
) -> dict[str, str | None] | None:
    """Each row's digest by its key, or None if they cannot be told."""
    if not (source.key_columns or (wanted and source.places)):  # it may be an aggregate
        return None
    seen: dict[str, str | None] = {}
    for row in rows:
        key = wanted
        if key is None and source.key_columns:
            if row[source.key_columns[0][0]] is None:  # an outer join found no row
                continue
            spelt = [spell(row[place]) for place, spell in source.key_columns]
            key = None if None in spelt else key_of(source.table.choice, filter(None, spelt))
        if key is None:
            return None
        part_of, parts = part_maker(digests, key), []
        for part in source.parts:
            if isinstance(part, str):
                parts.append(part)
            else:
                value = b"null" if row[part[0]] is None else part[1](row[part[0]])
                parts.append(UNTOLD if value is None else part_of(value))
        seen[key] = join_parts(parts)
    return seen
