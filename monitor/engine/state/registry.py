"""The namespaces that an engine knows. Those in memory are a cache of those in the store."""

from heapq import heapify, heappush
from math import inf
from typing import Final

from msgspec import msgpack
from mypy_extensions import mypyc_attr

from monitor.engine.eviction.tombstones import inherit_holes
from monitor.engine.state.holes import note_missed_branches, note_missed_changes
from monitor.engine.state.namespace import Space, Stats, Timer
from monitor.engine.state.tuning import Tuning
from monitor.engine.store.resident import SWEEP, Resident
from monitor.engine.store.signatures import Tombstones
from monitor.engine.store.stored import Record
from monitor.engine.store.tables import Changes, Reader, Rows, Store, StoreFailed
from monitor.model.policy import Policy
from monitor.model.timing import Timing

EVERY_NAMESPACE: Final = "*"
LOAD: Final = -1  # in a timer, in place of a row's id
IDLE_AFTER: Final = 60.0
_FIRST_IDLE_AFTER: Final = 2.0  # many namespaces serve one task, and never come back
RECORD_BYTES: Final = 450  # in memory, with its name and its timer
_BYTES_A_SECOND: Final = 100_000  # the dearer a namespace is to load, the longer it is kept
_SHORTEST_SWEEP_INTERVAL: Final = 0.1


@mypyc_attr(allow_interpreted_subclasses=True)
class Registry:
    __slots__ = (
        *("timing", "policy", "stats", "spaces", "records", "timers", "store", "tombstones"),
        *("room", "busy", "_touched", "_unsaved", "_weight", "_stored", "_timer_limit", "tuning"),
        "missed_until",
    )

    def __init__(
        self,
        timing: Timing | None = None,
        policy: Policy | None = None,
        tuning: Tuning | None = None,
    ) -> None:
        self.timing = timing or Timing()
        self.policy = policy or Policy()
        self.tuning = tuning or Tuning()
        self.stats = Stats()
        self.spaces: dict[str, Resident] = {}
        self.records: dict[str, Record] = {}  # of those that are not in memory, too
        self.timers: list[Timer] = []
        self.store = Store()
        self.tombstones = Tombstones({}, self.store)
        self.missed_until = 0.0  # the time of a `missed` hole that every namespace has
        self.room = (
            inf  # the memory that one namespace may take; with no limit, nothing is archived
        )
        self.busy: str | None = None  # the namespace to blame if a timer or a sweep raises
        self._touched: set[Resident] = set()
        self._unsaved: dict[str, Resident] = {}
        self._weight = self._stored = 0
        self._timer_limit = 4096

    def before_giving_up(self, space: Resident) -> None:
        """For a subclass: some of the namespace's undecided branches are about to be forgotten."""

    def attach(self, rows: Rows, read: Reader) -> None:
        """Carry on from saved tables. `rows` need only hold the directory and the tombstones."""
        self.store = Store(read)
        self.tombstones = Tombstones(rows.get("traces", {}), self.store)
        decode = msgpack.Decoder(Record).decode
        for name, row in rows.get("directory", {}).items():
            namespace, record = name.decode(), decode(row)
            self.records[namespace] = record
            self.timers.append((record.due, namespace, LOAD))
            self.stats.open_branches += record.open_branches
            self._stored += record.size
        heapify(self.timers)

    def take_changes(self) -> Changes:
        self.settle_accounts()
        for space in self._unsaved.values():
            space.save(self.store)
            self._count_stored(space)
        self._unsaved.clear()
        self.tombstones.save()
        return self.store.take_changes()

    @property
    def cached(self) -> int:
        """An estimate of the bytes in memory, leaving out a local store."""
        self.settle_accounts()
        return self._weight + len(self.records) * RECORD_BYTES + self.tombstones.weight

    @property
    def stored(self) -> int:
        """An estimate of the bytes in the store."""
        self.settle_accounts()
        return self._stored + (0 if self.store.is_local else self.tombstones.size)

    @property
    def weight(self) -> int:
        """An estimate of the bytes in memory."""
        return self.cached + (self.stored if self.store.is_local else 0)

    def touch(self, space: Resident, now: float) -> None:
        space.now, space.late = now, False
        self._touched.add(space)

    def settle_accounts(self) -> None:
        for space in self._touched:
            weight = space.weigh()
            self._weight += weight - space.weight
            space.weight = weight
            self._count_stored(space)
            self._unsaved[space.name] = space
        self._touched.clear()

    def _count_stored(self, space: Resident) -> None:
        size = space.record.size = space.stored_size()
        self._stored += size - space.stored
        space.stored = size

    def new_space(self, name: str, record: Record) -> Resident:
        return Resident(
            name,
            record,
            self.timing,
            self.timers,
            self.stats,
            self.policy,
            self.tuning,
            self.tombstones,
        )

    def find(self, name: str) -> Resident | None:
        """Loads the namespace if it is only in the store."""
        space = self.spaces.get(name)
        if space is not None or name not in self.records:
            return space
        space = self.new_space(name, self.records[name])
        try:
            space.load(self.store)
        except (ValueError, LookupError, TypeError) as error:
            raise StoreFailed("a row is unreadable", is_torn=True) from error
        self.spaces[name], space.was_reloaded = space, True
        self.stats.open_branches += space.count_open() - space.record.open_branches
        for timer in space.pending_timers():
            heappush(self.timers, timer)
        if space.head.missed.until < self.missed_until:  # it was not in memory at the time
            note_missed_changes(space)
            note_missed_branches(space, self.missed_until)
        self._touched.add(space)
        return space

    def enter(self, name: str, now: float) -> Resident:
        """The namespace, in memory and about to change."""
        space = self.spaces.get(name) or self.find(name) or self.open_space(name, now)
        self.touch(space, now)
        return space

    def open_space(self, name: str, now: float) -> Resident:
        record = self.records[name] = Record(now)
        space = self.spaces[name] = self.new_space(name, record)
        self.inherit(space)
        plan_sweep(space, now + self.timing.retention)
        return space

    def renew(self, old: Resident) -> Resident:
        """In the place of one whose rows may be half changed: its head and its ledger alone."""
        self.stats.open_branches -= old.count_open()
        self._leave(old)
        space = self.spaces[old.name] = self.new_space(old.name, old.record)
        space.head, space.notes, space.ledger = old.head, old.notes, old.ledger
        space.archive, space.stored = old.archive, old.stored
        self.touch(space, old.now)
        return space

    def inherit(self, space: Resident) -> None:
        """A new namespace may be one that was lost or forgotten."""
        note_missed_branches(space, self.missed_until)
        if self.tombstones.size:
            inherit_holes(space)
        space.note_past()

    def unload(self, space: Resident) -> None:
        space.save(self.store, is_unloading=True)
        self._count_stored(space)
        self._leave(space)
        heappush(self.timers, (space.record.due, space.name, LOAD))

    def unload_if_idle(self, space: Resident, now: float) -> None:
        idle = now - space.head.heard - space.weight / _BYTES_A_SECOND
        patience = IDLE_AFTER if space.was_reloaded or space.archive.segments else _FIRST_IDLE_AFTER
        if idle > patience and self.room < inf and self.spaces.get(space.name) is space:
            self.unload(space)

    def rest(self, now: float) -> None:
        """Lets go of idle namespaces and expired tombstones. It changes no verdict."""
        self.tombstones.expire(now)
        for space in list(self.spaces.values()):
            self.unload_if_idle(space, now)

    def close_space(self, space: Resident) -> None:
        space.erase(self.store)
        del self.records[space.name]
        self._stored -= space.stored
        self.stats.open_branches -= space.count_open()
        self._leave(space)

    def _leave(self, space: Resident) -> None:
        del self.spaces[space.name]
        self._unsaved.pop(space.name, None)
        self._touched.discard(space)
        self._weight -= space.weight


def plan_sweep(space: Space, due: float) -> None:
    space.head.sweep_due = max(due, space.now + _SHORTEST_SWEEP_INTERVAL)
    space.remind(space.head.sweep_due, SWEEP)
