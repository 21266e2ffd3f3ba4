"""The engine's state as rows of bytes, and back.

A row's name is its namespace, a NUL and its id in eight bytes. Its value is MessagePack.
"""

from collections.abc import Iterator, Mapping
from heapq import heapify
from itertools import takewhile
from operator import attrgetter
from typing import Any, Final, TypeVar

from msgspec import msgpack

from monitor.engine.engine import Engine
from monitor.engine.indexes import reindex
from monitor.engine.rows import OPEN, ROW_TYPES, Head
from monitor.engine.space import Space

Rows = Mapping[str, Mapping[bytes, bytes]]
Changes = dict[str, dict[bytes, bytes | None]]

ENGINE_TABLES: Final = ("namespaces", *ROW_TYPES)

encode = msgpack.Encoder().encode
_ID = attrgetter("id")
T = TypeVar("T")


def name_prefix(namespace: str) -> bytes:
    return namespace.encode() + b"\0"


def by_namespace(table: Mapping[bytes, bytes], row_type: type[T]) -> Iterator[tuple[str, list[T]]]:
    decode = msgpack.Decoder(row_type).decode
    groups: dict[bytes, list[bytes]] = {}
    for name, value in table.items():
        group = groups.get(name[:-9])
        if group is None:
            group = groups[name[:-9]] = []
        group.append(value)
    for namespace, values in groups.items():
        yield namespace.decode(), list(map(decode, values))


def save(space: Space, changes: Changes) -> None:
    """Add the rows that are new or have changed since the last save."""
    prefix, saved, dirty = name_prefix(space.name), space.saved, space.dirty
    changes["namespaces"][prefix + bytes(8)] = encode(space.head)
    for table, row_id in space.gone:
        changes[table][prefix + row_id.to_bytes(8)] = None
    old = [row_id for row_id in dirty if row_id <= saved]
    for table in ROW_TYPES:
        rows: dict[int, Any] = getattr(space, table)
        if rows:
            out = changes[table]
            for row_id in (*takewhile(saved.__lt__, reversed(rows)), *(rows.keys() & old)):
                out[prefix + row_id.to_bytes(8)] = encode(rows[row_id])
    space.saved = space.head.moment
    dirty.clear()
    space.gone.clear()


def erase(space: Space, changes: Changes) -> None:
    """Delete whatever was saved of a namespace that the engine has closed."""
    if not space.saved:
        return
    prefix = name_prefix(space.name)
    changes["namespaces"][prefix + bytes(8)] = None
    kept = [(table, row_id) for table in ROW_TYPES for row_id in getattr(space, table)]
    for table, row_id in (*space.gone, *kept):
        if row_id <= space.saved:
            changes[table][prefix + row_id.to_bytes(8)] = None


def load(engine: Engine, rows: Rows) -> None:
    for name, (head,) in by_namespace(rows.get("namespaces", {}), Head):
        engine.spaces[name] = engine.new_space(name, head)
    for table, row_type in ROW_TYPES.items():
        for name, found in by_namespace(rows.get(table, {}), row_type):
            found.sort(key=_ID)
            setattr(engine.spaces[name], table, dict(zip(map(_ID, found), found, strict=True)))
    timers, timeout = engine.timers, engine.timing.branch_timeout
    for name, space in engine.spaces.items():
        reindex(space)
        space.saved = space.head.moment
        engine.touch(space, space.head.heard)
        opened = [branch for branch in space.branches.values() if branch.state == OPEN]
        engine.stats.open_branches += len(opened)
        timers.append((space.head.sweep_due, name, 0))
        timers += [(b.heard + timeout, name, b.id) for b in opened if not b.silent]
        timers += [(f.due, name, f.id) for f in space.findings.values() if f.due]
    heapify(timers)
    engine.settle_accounts()
