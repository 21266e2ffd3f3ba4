"""A partition's tables, and how the rows of each older format become those of the next."""

from collections.abc import Callable
from typing import Any, Final

from msgspec import Raw, msgpack

from monitor.engine.partition.reorder import Reorderer, by_namespace
from monitor.engine.partition.stored import Chunk, Loss
from monitor.engine.state.rows import Hole
from monitor.engine.store.encoding import FINGERPRINT, fingerprint
from monitor.engine.store.stored import Record
from monitor.engine.store.tables import Changes, Rows, encode, row_name
from monitor.model.event import Event
from monitor.model.timing import Timing

STATE_FORMAT: Final = 4

_FORMAT_1_ROWS: Final = ("branches", "steps", "findings", "scans", "slots", "sent")
TABLES: Final = (
    *("clock", "held", "seen", "namespaces", *_FORMAT_1_ROWS, "order", "sources"),
    *("directory", "journal", "summaries", "packs", "traces", "clocks"),
)
"""Only ever appended to, since their sizes are stored by place. Those out of use stay empty.

`journal` holds the changelogs, `packs` the segments, and `traces` the tombstones.
"""
READ_ON_DEMAND: Final = frozenset({"seen", "journal", "summaries", "packs"})


def _gather_namespaces(rows: Rows) -> Rows:
    """Format 1 had a row for each branch, step and so on. They start a changelog."""
    found: dict[str, dict[str, dict[int, bytes]]] = {}
    for table in ("namespaces", "seen", *_FORMAT_1_ROWS):
        for name, row in sorted(rows[table].items()):
            tables = found.setdefault(name[:-9].decode(), {})
            tables.setdefault(table, {})[int.from_bytes(name[-8:])] = row
    now = msgpack.decode(rows["clock"].get(b"clock", encode([0.0])), type=list[float])[0]
    directory, journal = {}, {}
    for namespace, tables in found.items():
        stored, seen = tables.pop("namespaces", None), tables.pop("seen", {})
        head = msgpack.decode(stored[0]) if stored else [now, 1, 0, now]
        own = {table: list(map(Raw, each.values())) for table, each in tables.items()}
        journal[row_name(namespace, 0)] = encode((head, [], own, {}))
        record = Record(head[0], changelog=1)
        record.seen_from, record.seen_to = min(seen, default=0), max(seen, default=-1) + 1
        directory[namespace.encode()] = encode(record)
    kept = {t: each for t, each in rows.items() if t not in ("namespaces", *_FORMAT_1_ROWS)}
    return {**kept, "directory": directory, "journal": journal}


def _gather_buffers(rows: Rows) -> Rows:
    """Format 2 had one queue of arrivals, and a window for each suspect namespace."""
    now, released, *_ = msgpack.decode(rows["clock"].get(b"clock", encode([0.0, 0])))
    reorderer, seen = Reorderer({}, Timing(reorder_wait=0), lambda _: None), dict(rows["seen"])
    calm, windows = dict[str, float](), dict[str, list[Event]]()
    for name, row in sorted(rows["order"].items()):
        namespace = name[:-9].decode()
        if int.from_bytes(name[-8:]):
            windows.setdefault(namespace, []).extend(msgpack.decode(row, type=list[Event]))
        else:
            calm[namespace] = msgpack.decode(row)[1]
    for namespace, events in windows.items():
        _strike_from_ledger(seen, namespace, events)
        reorderer.hold(namespace, events, now)
    held = dict(rows["held"])
    early = msgpack.decode(held.pop(b"early", encode([])), type=set[int])
    for name, row in sorted(held.items()):
        arrivals = msgpack.decode(row, type=list[tuple[float, list[Event], Any]])
        for number, (due, events, note) in enumerate(arrivals, int.from_bytes(name)):
            if number < released:
                continue
            if isinstance(note, dict):
                reorderer.hold(note["namespace"], [], due, Loss(note["reason"]))
            left = (event for at, event in enumerate(events) if (number << 24) + at not in early)
            for group in by_namespace(left):
                reorderer.hold(group[0].namespace, group, due)
    for namespace in calm.keys() & reorderer.buffers.keys():
        reorderer.buffers[namespace].cursor.calm_at = max(calm[namespace], now + 1)
    reorderer.save(buffers := dict[bytes, Any]())
    return {**rows, "held": buffers, "order": {}, "seen": seen}


def _strike_from_ledger(seen: dict[bytes, bytes], namespace: str, events: list[Event]) -> None:
    """A window's events had been entered before they were judged, and would pass for repeats."""
    struck = {fingerprint(event) for event in events}
    lowest = min((event.seq for event in events if event.seq is not None), default=2**63)

    def without_them(entries: bytes) -> bytes:
        each = (
            entries[at : at + FINGERPRINT.size] for at in range(0, len(entries), FINGERPRINT.size)
        )
        return b"".join(entry for entry in each if entry not in struck)

    prefix = namespace.encode()
    for name in [name for name in seen if name[:-9] == prefix]:
        chunk = msgpack.decode(seen[name], type=Chunk)
        chunk.in_order, chunk.late = without_them(chunk.in_order), without_them(chunk.late)
        chunk.highest = min(chunk.highest, max(lowest - 1, -(2**63)))
        seen[name] = encode(chunk)


def _gather_holes(rows: Rows) -> Rows:
    """Format 3 told of lost history in three fields of a head and five of its notes."""
    decode = msgpack.Decoder(tuple[list[Any], list[Any], Raw, Raw]).decode
    first_of_a_head, of_notes = (
        [0.0, 1, 0, 0.0, 0, None, 0, 0, 0.0],
        [0, 0, 0.0, 0, 0.0, None, None, 0.0],
    )
    journal = {}
    for name, row in rows["journal"].items():
        head, notes, *tables = decode(row)
        head += first_of_a_head[len(head) :]
        notes += of_notes[len(notes) :]
        dropped, missed, missed_until = head[6:9]
        evicted_until, seq, generation, dropped_until = notes[4:8]
        evicted = [Hole(0, evicted_until, seq, generation)] if evicted_until else []
        head[6:9] = Hole(dropped, dropped_until), Hole(missed, missed_until), evicted
        del notes[3:8]
        journal[name] = encode((head, notes, *tables))
    return {**rows, "journal": journal}


MIGRATIONS: dict[int, Callable[[Rows], Rows]] = {
    1: _gather_namespaces,
    2: _gather_buffers,
    3: _gather_holes,
}
"""By format: what turns its rows into those of the next."""


def tables_to_load(stored_format: int) -> list[str]:
    """At a takeover. Migrations need more than judging does, but not the segments."""
    if stored_format >= STATE_FORMAT:
        return [table for table in TABLES if table not in READ_ON_DEMAND]
    return [table for table in TABLES if table not in ("summaries", "packs")]


def migrate(rows: Rows, stored_format: int) -> Changes:
    """What brings the rows of an older format up to date. Raises ValueError if they are torn."""
    migrated = rows
    for number in range(stored_format, max(MIGRATIONS) + 1):
        migrated = MIGRATIONS[number](migrated)
    changes: Changes = {}
    for table in {*rows, *migrated}:
        old, new = rows.get(table, {}), migrated.get(table, {})
        changes[table] = {n: new.get(n) for n in {*old, *new} if old.get(n) != new.get(n)}
    return changes
