"""Turns a statement's result into the fields of read events."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from monitor.model.event import ABSENT
from monitor.model.parts import UNTOLD, join_parts
from monitor.sdk.integrations.postgres.catalog import Table
from monitor.sdk.integrations.postgres.statements import Source, Statement
from monitor.sdk.integrations.postgres.values import (
    key_part,
    key_stem,
    part_of,
    row_hasher,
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
) -> list[Fields]:
    """`rows` is None if the driver cannot tell them. `own` are the transaction's changed rows."""
    if rows and len(rows[0]) != statement.width:  # a column was added since the catalog was read
        rows = None
    reads: list[Fields] = []
    scanned = statement.scanned
    for source in statement.sources:
        wanted = _wanted_key(source, parameters) if source.lookup else None
        if wanted is not None and wanted in own:
            continue
        seen: dict[str, str | None] | None = None
        if rows is not None:
            seen = _seen(digests, source, rows, wanted)
        elif not statement.width and wanted is None:  # an UPDATE or a DELETE
            seen = {}
        if wanted is not None and source.wants_absence:
            # It found none, and so adopts another's delete.
            reads.append({"key": digests.key(wanted), "digest": ABSENT, "expected": ABSENT})
            continue
        if wanted is not None and not seen:
            seen = {wanted: ABSENT if rows == [] and source.proves_absence else None}
        if seen is None:
            scanned = scanned | {source.table}
            continue
        for key, digest in seen.items():
            if key not in own:
                reads.append({"key": digests.key(key), "digest": digest})
        if wanted is None and source.table not in scanned:
            reads.append(scan_of(digests, source.table) | {"digest": source.filter_digest})
    for table in scanned:
        reads.append(scan_of(digests, table))
    return reads


def scan_of(digests: Digests, table: Table) -> Fields:
    return {"prefix": digests.prefix(f"{key_stem(table.choice)}/")}


def _wanted_key(source: Source, parameters: Any) -> str | None:
    key = source.key_stem
    for kind, literal, parameter in source.lookup:
        value: object
        if literal is not None:
            value = literal
        elif type(parameter) is int and isinstance(parameters, (tuple, list)):
            value = parameters[parameter]
        elif isinstance(parameters, Mapping):
            value = parameters.get(parameter)
        else:
            return None
        if (text := spell_parameter(kind, value)) is None:
            return None
        key += key_part(text)
    return key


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
            key = source.key_stem
            for place, spell in source.key_columns:
                if (text := spell(row[place])) is None:
                    return None
                key += key_part(text)
        if key is None:
            return None
        hasher, parts = row_hasher(digests, key), []
        for part in source.parts:
            if isinstance(part, str):
                parts.append(part)
            else:
                value = row[part[0]]
                text = b"null" if value is None else part[1](value)
                parts.append(UNTOLD if text is None else part_of(hasher, text))
        seen[key] = join_parts(parts)
    return seen
