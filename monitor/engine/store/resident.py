"""A namespace while it is in memory, and its rows in the store.

The rows that are not archived are kept as a changelog: all of them at first, and then what each
save changed. A namespace's record in the directory says what there is to load, and when.
"""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from types import GenericAlias
from typing import Any, Final

from msgspec import Raw, msgpack

from monitor.engine.partition.dedup import Ledger
from monitor.engine.partition.stored import Chunk
from monitor.engine.state.deeds import index_deeds
from monitor.engine.state.indexes import reindex
from monitor.engine.state.lineage import own_length
from monitor.engine.state.namespace import Space, Stats, Timer
from monitor.engine.state.rows import (
    LOST,
    NO_EVENT,
    OPEN,
    ORIGINAL,
    ROW_TYPES,
    WRITE,
    Branch,
    Head,
    Step,
)
from monitor.engine.state.tuning import Tuning
from monitor.engine.store.archive import Archive
from monitor.engine.store.encoding import encode_rows
from monitor.engine.store.signatures import Tombstones
from monitor.engine.store.stored import ChangelogRow, Fields, Notes, Record, Summary
from monitor.engine.store.tables import ROW_OVERHEAD, Store, encode, row_name
from monitor.model.event import share_names
from monitor.model.policy import Policy
from monitor.model.timing import Timing

SWEEP: Final = 0  # in a timer, in place of a row's id

# Bytes of one row with its share of the indexes, as measured with tracemalloc.
_SPACE_BYTES: Final = 5000
_RUN_BYTES: Final = 450
_BRANCH_BYTES: Final = 900
STEP_BYTES: Final = 500
_KEY_BYTES: Final = 60
_FINDING_BYTES: Final = 1200
_SENT_BYTES: Final = 900
_DEED_BYTES: Final = 1000
_ID_BYTES: Final = 9
_WAIT_BYTES: Final = 60

_CHANGELOG_SLACK: Final = 8000
_ROWS_IN_AN_ENTRY: Final = 2000
_MOST_ROWS_TO_SURVEY: Final = 200


_read_changelog = msgpack.Decoder(ChangelogRow).decode
_read_summary = msgpack.Decoder(Summary).decode
_read_chunk = msgpack.Decoder(Chunk).decode
_read_fields = msgpack.Decoder(list[Fields]).decode


def _read_rows(table: str, rows: Raw) -> list[Any]:
    if table == "steps":
        return [Step.from_fields(each) for each in _read_fields(rows)]
    if table == "branches":
        return [Branch.from_fields(each) for each in _read_fields(rows)]
    return list(msgpack.decode(rows, type=GenericAlias(list, ROW_TYPES[table])))


class Resident(Space):
    __slots__ = (
        *("record", "notes", "archive", "ledger", "has_past", "holes_until", "loaded"),
        *("too_far", "was_reloaded", "review_at", "stored", "_changelog_size", "_lists"),
        "tombstones",
    )

    def __init__(
        self,
        name: str,
        record: Record,
        timing: Timing,
        timers: list[Timer],
        stats: Stats,
        policy: Policy,
        tuning: Tuning,
        tombstones: Tombstones,
    ) -> None:
        super().__init__(name, Head(record.heard), timing, timers, stats, policy, tuning)
        self.record = record
        self.notes = Notes(tuning.segment_moments)
        self.tombstones = tombstones  # the partition's
        self.archive = Archive()
        self.ledger = Ledger([], timing.retention)
        self.has_past = False  # some of its history is archived, or was evicted
        self.holes_until = 0.0  # till then, an event may need what was evicted
        self.loaded: dict[str, int] = {}  # by prefix: all its keys are back, from this segment on
        self.too_far = 0  # from this segment on, that was more than could be loaded
        self.was_reloaded = False
        self.review_at = 0
        self.stored = record.size  # as last counted
        self._changelog_size = 0
        self._lists = (0, 0)  # its bytes, and the moment at which to count them again

    def note_past(self) -> None:
        self.holes_until = max([each.until for each in (self.head.dropped, *self.head.evicted)])
        self.has_past = bool(self.archive.segments) or self.holes_until > self.now

    def segment_below(self, name: str) -> int:
        """The segment that holds the key's steps before those in memory, or 0."""
        if key := self.keys.get(name):
            number = self.steps[key.steps[0]].segment
            return number if number >= self.record.segments_from else 0
        return self.archive.last.get(name, (None, 0))[1]

    def digest_of(self, name: str) -> str | None:
        if name in self.keys:
            return super().digest_of(name)
        return self.archive.last.get(name, (None, 0))[0]

    def has_archived(self, prefix: str) -> bool:
        return any(name not in self.keys for name in self.archive.keys_under(prefix))

    def archived_by(self, seq: int) -> int:
        earlier = (each for each in self.archive.segments if each.seq is None or each.seq <= seq)
        return max((each.top for each in earlier), default=0)

    def row_count(self) -> int:
        rare = len(self.findings) + len(self.scans) + len(self.slots) + len(self.sent)
        return len(self.branches) + len(self.steps) + rare + self.count_deeds()

    def count_deeds(self) -> int:
        return len(self.calls) + len(self.attempts)

    def is_empty(self) -> bool:
        return not (self.row_count() or self.archive.segments)

    def holds_residue(self) -> bool:
        """Or anything else that lasts for `residue_retention`, but the generation mark."""
        held = (self.steps[key.held] for key in self.keys.values())
        return bool(self.slots) or any(self.branch(each.branch).state == LOST for each in held)

    def pending_timers(self) -> Iterator[Timer]:
        name, timeout = self.name, self.timing.branch_timeout
        yield self.head.sweep_due, name, SWEEP
        for branch in self.branches.values():
            if branch.state == OPEN and not branch.silent:
                yield branch.heard + timeout, name, branch.id
        for finding in self.findings.values():
            if finding.due > self.notes.rung:
                yield finding.due, name, finding.id

    def weigh(self) -> int:
        """An estimate of its bytes in memory."""
        branches, steps = len(self.branches), len(self.steps) + len(self.slots)
        findings = len(self.findings) + len(self.scans)
        return (
            _SPACE_BYTES
            + len(self.runs) * _RUN_BYTES
            + branches * _BRANCH_BYTES
            + steps * STEP_BYTES
            + len(self.keys) * _KEY_BYTES
            + findings * _FINDING_BYTES
            + len(self.sent) * _SENT_BYTES
            + self.weigh_deeds()
            + (2 * branches + steps + findings + 3) * self.head.text_size
            + (self._weigh_lists() if self.children or self.waiters else 0)
            + self.archive.weight
            + self.ledger.size
        )

    def weigh_deeds(self) -> int:
        return self.count_deeds() * (_DEED_BYTES + self.head.text_size)

    def _weigh_lists(self) -> int:
        """A branch lists its ancestors, and a finding the branches that it waits for."""
        size, count_at = self._lists
        if self.head.moment >= count_at:
            size = _ID_BYTES * sum([own_length(each.ancestors) for each in self.branches.values()])
            size += _WAIT_BYTES * sum([len(each.waits) for each in self.findings.values()])
            self._lists = (size, self.head.moment + self.row_count() // 4)
        return size

    def rewrite(self) -> None:
        """After rows have come or gone in bulk: the next save starts a new changelog."""
        self.saved, self._lists = 0, (0, 0)
        self.dirty.clear()
        self.gone.clear()

    def stored_size(self) -> int:
        return 2 * ROW_OVERHEAD + self._changelog_size + self.archive.size + self.ledger.size

    def save(self, store: Store, is_unloading: bool = False) -> None:
        record, name, chunks = self.record, self.name, self.ledger.chunks
        self._save_changelog(store, 0 if is_unloading else _CHANGELOG_SLACK)
        for number, chunk in self.ledger.take_changes().items():
            store.put("seen", row_name(name, number), encode(chunk) if chunk else None)
        if chunks:
            record.seen_from, record.seen_to = chunks[0].number, chunks[-1].number + 1
        record.heard, record.due, record.open_branches = self.head.heard, 0.0, 0
        # A large namespace that is busy is simply loaded by whoever takes it over.
        if is_unloading or len(self.branches) + len(self.findings) <= _MOST_ROWS_TO_SURVEY:
            record.due = min(self.pending_timers())[0]
            record.open_branches = self.count_open()
        record.is_precious = not is_unloading or self.is_precious()
        record.size, record.holes_until = self.stored_size(), self.holes_until
        store.put("directory", name.encode(), encode(record))

    def count_open(self) -> int:
        return sum(len(run.open) for run in self.runs.values())

    def is_precious(self) -> bool:
        is_undecided = self.count_open() or self.committed
        has_lasting_state = self.head.high_water is not None or self.head.dropped.until > self.now
        return bool(
            is_undecided or has_lasting_state or self.sent or self.calls or self.holds_residue()
        )

    def _save_changelog(self, store: Store, slack: int) -> None:
        """It starts again once it has doubled, and grown by `slack` bytes more."""
        record, saved, dirty = self.record, self.saved, self.dirty
        is_new = not saved or self._changelog_size > 2 * self.notes.whole_size + slack
        entries: list[dict[str, Raw]] = [{}]
        for table in ROW_TYPES:
            if rows := getattr(self, table):
                if is_new:
                    changed = list(rows.values())
                else:
                    ids = rows.keys() & dirty
                    ids.update(takewhile(saved.__lt__, reversed(rows)))
                    changed = list(map(rows.__getitem__, ids))
                for start in range(0, len(changed), _ROWS_IN_AN_ENTRY):
                    if start:
                        entries.append({})
                    part = Raw(encode_rows(changed[start : start + _ROWS_IN_AN_ENTRY]))
                    entries[-1 if start else 0][table] = part
        gone = self.gone
        if is_new:
            store.delete("journal", self.name, range(1, record.changelog))
            record.changelog, self._changelog_size, gone = 0, 0, {}
        for entry in entries:
            row, gone = encode_rows((self.head, self.notes, entry, gone)), {}
            store.put("journal", row_name(self.name, record.changelog), row)
            record.changelog += 1
            self._changelog_size += ROW_OVERHEAD + len(row)
        if is_new:
            self.notes.whole_size = self._changelog_size
        self.saved = self.head.moment
        dirty.clear()
        self.gone.clear()

    def load(self, store: Store) -> None:
        record = self.record
        changelog, summaries, seen = store.get(
            self.name,
            journal=range(record.changelog),
            summaries=range(record.segments_from, record.segments_to),
            seen=range(record.seen_from, record.seen_to),
        )
        tables: dict[str, dict[int, Any]] = {table: {} for table in ROW_TYPES}
        for entry in map(_read_changelog, changelog):
            self.head, self.notes = Head.from_fields(entry.head), entry.notes
            for table, ids in entry.gone.items():
                for row_id in ids:
                    tables[table].pop(row_id, None)
            for table, rows in entry.rows.items():
                found = tables[table]
                for row in _read_rows(table, rows):
                    found[row.id] = row
        for table, found in tables.items():
            setattr(self, table, {each: found[each] for each in sorted(found)})
        self.share_text(self.steps.values())
        reindex(self)
        index_deeds(self)
        self.archive = Archive(map(_read_summary, summaries))
        self.ledger = Ledger(list(map(_read_chunk, seen)), self.timing.retention)
        self.saved = self.head.moment
        self._changelog_size = sum(ROW_OVERHEAD + len(row) for row in changelog)
        self.note_past()

    def share_text(self, steps: Iterable[Step]) -> None:
        """Decoding makes copies of what was shared."""
        branches, name = self.branches, self.name
        for step in steps:
            event = step.event
            if step.kind == ORIGINAL:
                step.event = NO_EVENT
            elif step.kind == WRITE:
                step.holds = step.age = step.id
                step.seq, step.key = event.seq, event.key or ""
                if event.digest == step.digest:
                    step.digest = event.digest
            if step.branch:
                share_names(event, name, branches[step.branch].first)

    def erase(self, store: Store) -> None:
        record, name = self.record, self.name
        store.put("directory", name.encode(), None)
        store.delete("journal", name, range(record.changelog))
        store.delete("seen", name, range(record.seen_from, record.seen_to))
        for table in ("summaries", "packs"):
            store.delete(table, name, range(record.segments_from, record.segments_to))
