"""Drives a Partition as a worker would, with a dict in place of Redis."""

import random
from functools import partial
from math import inf

from monitor.engine.partition.formats import READ_ON_DEMAND
from monitor.engine.partition.partition import Partition
from monitor.engine.partition.work import Work
from monitor.engine.state.rows import ROW_TYPES
from monitor.engine.state.tuning import Tuning
from monitor.engine.store.encoding import encode_rows
from monitor.model.policy import Policy
from monitor.model.timing import Timing
from tests.engine.histories import NOW

EAGER = Tuning(
    segment_moments=1, moments_for_a_row=0, wait_for_a_run=0, least_memory=1, least_stored=1
)
"""Short histories get archived, and small namespaces are evicted from."""


class Driver:
    def __init__(self, policy=None, memory=2**30, clock=float, tuning=None, **timing):
        """`clock` is the processor's, and by default stands still."""
        self.timing, self.policy = Timing(**timing), policy or Policy()
        self.memory, self.clock, self.tuning = memory, clock, tuning
        self.now = NOW
        self.rows = {}
        self.readings = []  # the table of each row that was read on demand
        self.alerts = []
        self.partition = self.load()

    def load(self):
        rows = {table: rows for table, rows in self.rows.items() if table not in READ_ON_DEMAND}
        work = Work(self.clock, self.clock)
        return Partition(self.timing, self.policy, rows, self._read, self.memory, work, self.tuning)

    def _read(self, wanted):
        self.readings += [table for table, names in wanted for _ in names]
        return [[self.rows.get(table, {}).get(name) for name in names] for table, names in wanted]

    def squeeze(self, memory=inf, store=inf):
        for _ in self.partition.make_room(memory, store):
            pass
        return self.collect()

    def unload(self):
        engine = self.partition._engine
        for space in list(engine.spaces.values()):
            engine.unload(space)

    def send(self, events, gap=0.0):
        for event in events:
            self.now += gap
            self.partition.arrive([[event]], self.now)
        return self.collect()

    def wait(self, seconds):
        self.now += seconds
        self.partition.advance(self.now)
        return self.collect()

    def judge(self, events):
        """Send the events, and wait until they have been released."""
        return self.send(events) + self.wait(self.timing.reorder_wait)

    def collect(self):
        assert self.partition.take_faults() == []
        fresh = self.partition.take_alerts()
        self.alerts += fresh
        return fresh

    def save(self, check=True):
        changes = self.partition.take_changes()
        for table, rows in changes.items():
            stored = self.rows.setdefault(table, {})
            stored.update(rows)
            for name in [name for name, row in rows.items() if row is None]:
                del stored[name]
        if check:
            self._check_saved_rows()
        return changes

    def _check_saved_rows(self):
        """A row that was changed and not marked dirty would be stale after a takeover."""
        engine, readings = self.partition._engine, len(self.readings)
        for live in engine.spaces.values():
            saved = engine.new_space(live.name, live.record)
            saved.load(engine.store)
            assert saved.head.fields() == live.head.fields()
            assert saved.archive.last == live.archive.last
            for table in ROW_TYPES:
                ours, theirs = getattr(live, table), getattr(saved, table)
                assert ours.keys() == theirs.keys(), table
                for each in ours.keys() - live.dirty:
                    pair = ours[each], theirs[each]
                    assert encode_rows(pair[0]) == encode_rows(pair[1]), pair
        del self.readings[readings:]

    def reload(self):
        self.save()
        self.partition = self.load()


EagerDriver = partial(Driver, tuning=EAGER)


def crowd(tombstones):
    """Others' tombstones take half of the room."""
    tombstones.add(random.Random(0).randbytes(12_000), NOW + 10**6, 10**6)
    tombstones.room = 24_000
