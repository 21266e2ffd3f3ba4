"""A fleet that sends 20,000 events a second for two `retention`s, on simulated time.

Real partitions judge it under the worker's own `Budgets`, with a dict in place of Redis. A scale
multiplies the events a second, both budgets, the namespaces and the partitions. It leaves alone
every wait, the length of each branch, the share of each kind of run and the engine's thresholds.
"""

import random
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple
from zlib import crc32

from monitor.engine.partition.reorder import by_namespace
from monitor.model.event import ABSENT, Event
from monitor.settings import Settings
from monitor.worker.memory import Budgets
from tests.engine.driving import Driver
from tests.engine.histories import NOW

EVENTS_A_SECOND = 20_000
LONG = 600  # the seconds for which a long branch stays open
MUCH_LATER = 1200  # when a leftover is read or a deed is done again, which is past `retention`
_EVENTS_IN_A_RUN = 32
_BATCHES_A_SECOND = 2
_SOURCES = 8


class Run:
    """Makes the events of one run. A script yields the seconds for which it pauses."""

    def __init__(self, fleet, namespace, name):
        self.fleet, self.namespace, self.name = fleet, namespace, name
        self.source = f"agents-{fleet.random.randrange(_SOURCES)}.example:4021:9f2c41aa"
        self.store = fleet.stores[namespace]
        self.written, self.sent = defaultdict(list), Counter()

    def other(self):
        run = Run(self.fleet, self.namespace, f"{self.name}-other")
        run.store = self.store
        return run

    def with_its_own_keys(self):
        self.store = {}  # which lets go of them when it ends
        return self

    def add(self, op, branch, **fields):
        if op in ("commit", "abort"):
            fields["count"] = self.sent[branch]
        self.sent[branch] += 1
        seq = self.fleet.seq = self.fleet.seq + 1
        fields.update(ts=seq / 1e6, source=self.source)
        self.fleet.events.append(Event(self.namespace, op, self.name, branch, seq, **fields))

    def fork(self, branch, **fields):
        self.add("fork", branch, run_id=f"{crc32(self.name.encode()):012x}", **fields)

    def read(self, branch, key):
        self.add("read", branch, key=key, digest=self.store.get(key, ABSENT))

    def write(self, branch, key):
        before, self.store[key] = self.store.get(key, ABSENT), self.fleet.digest()
        self.written[branch].append((key, before))
        self.add("write", branch, key=key, digest=self.store[key], before=before)

    def roll_back(self, branch):
        for key, before in reversed(self.written[branch]):
            held, self.store[key] = self.store[key], before
            self.add("undo", branch, key=key, digest=before, before=held)
        self.add("abort", branch)

    def commit_a_write(self, key):
        self.fork("a")
        self.write("a", key)
        self.add("commit", "a")

    def pay(self, branch, **fields):
        key = f"payment/{self.name}"
        for status in ("sent", "done"):
            self.add(
                "write",
                branch,
                key=key,
                digest="9f2c" * 8,
                irreversible=True,
                status=status,
                **fields,
            )

    def expect(self, rule, culprit, run=None):
        self.fleet.expected[self.namespace, rule, (run or self).name, culprit] += 1


def fan_out(run):
    """Three branches each write three files, and one wins. Half the runs reuse an agent's files."""
    fleet, idle = run.fleet, run.fleet.idle[run.namespace]
    agent = None
    if fleet.random.random() < 0.5:
        agent = idle.pop() if idle else f"agent-{run.name}"
    else:
        run.with_its_own_keys()
    files = [f"{agent or run.name}/file-{n}" for n in fleet.random.sample(range(64), 9)]
    for branch in "abc":
        run.fork(branch)
    for _ in range(3):
        for branch in "abc":
            setting = fleet.random.randrange(16)
            run.add("read", branch, key=f"config/{setting}", digest=f"{setting:032x}")
            run.write(branch, files.pop())
        yield 0.5
    for key, _ in run.written["a"][:2]:
        run.read("a", key)
    run.roll_back("b")
    run.roll_back("c")
    run.add("commit", "a")
    if agent:
        yield 0.5
        idle.append(agent)


def _work_for_long(run):
    run.with_its_own_keys().fork("long")
    for number in range(4):
        run.write("long", f"{run.name}/file-{number}")
        yield LONG / 4


def long_commit(run):
    yield from _work_for_long(run)
    run.add("commit", "long")


def long_undo(run):
    yield from _work_for_long(run)
    run.roll_back("long")


def long_restore(run):
    yield from _work_for_long(run)
    run.add("restore", "long", prefix=f"{run.name}/")
    run.add("abort", "long")


def long_snapshot(run):
    """It reads a key as it was at its fork, though a survivor has changed it since."""
    key = f"reports/{run.name}"
    run.with_its_own_keys().fork("long")
    yield 1
    run.other().commit_a_write(key)
    yield LONG
    run.add("read", "long", key=key, digest=ABSENT, snapshot=True)
    run.add("read", "long", prefix="config/", snapshot=True)
    run.add("commit", "long")


def deed(run):
    run.fork("a")
    run.pay("a")
    run.add("commit", "a")
    yield 0


def resent(run):
    """Its producer missed the acknowledgement, and sends the events again."""
    start = len(run.fleet.events)
    run.with_its_own_keys().commit_a_write(f"{run.name}/file")
    events = run.fleet.events[start:]
    yield 10
    run.fleet.events += events


def idempotent_retry(run, key="once"):
    run.fork("first")
    run.pay("first", idempotency_key=key)
    run.add("commit", "first")
    yield MUCH_LATER
    run.fork("second", retry_of="first")
    run.pay("second", idempotency_key=key)
    run.add("commit", "second")


def repeated_deed(run):
    yield from idempotent_retry(run, None)
    run.expect("repeated_effect", "second")


def long_leftover(run):
    yield from _work_for_long(run)
    del run.written["long"][0]
    run.roll_back("long")
    run.expect("incomplete_undo", "long")


def long_dirty_write(run):
    """Another run reads what it wrote, and commits ten minutes before it loses."""
    work = _work_for_long(run)
    yield next(work)
    (reader := run.other()).fork("a")
    reader.read("a", f"{run.name}/file-0")
    reader.add("commit", "a")
    yield from work
    run.roll_back("long")
    run.expect("contaminated_read", "long")


def long_dirty_read(run):
    key = f"{run.name}/file"
    run.with_its_own_keys().fork("long")
    (loser := run.other()).fork("a")
    loser.write("a", key)
    run.read("long", key)
    loser.roll_back("a")
    yield LONG
    run.add("commit", "long")
    run.expect("contaminated_read", "a", loser)


def long_restore_over_a_survivor(run):
    """The survivor's write is in the branch's directory, but on a key that it never touched."""
    work = _work_for_long(run)
    yield next(work) / 10
    run.other().commit_a_write(f"{run.name}/notes")
    yield from work
    run.add("restore", "long", prefix=f"{run.name}/")
    run.add("abort", "long")
    run.expect("orphaned_effect", "long")


def long_victim(run):
    """Another run's restore erases its write, ten minutes before it commits."""
    (eraser := run.with_its_own_keys().other()).fork("a")
    yield 1
    run.fork("long")
    run.write("long", f"{run.name}/file")
    yield 1
    eraser.add("restore", "a", prefix=f"{run.name}/")
    eraser.add("abort", "a")
    yield LONG
    run.add("commit", "long")
    run.expect("orphaned_effect", "a", eraser)


def leftover(run):
    key = f"{run.name}/file"
    run.with_its_own_keys().fork("a")
    run.write("a", key)
    run.add("abort", "a")
    run.expect("incomplete_undo", "a")
    yield MUCH_LATER
    (reader := run.other()).fork("a")
    reader.read("a", key)
    reader.add("commit", "a")
    run.expect("residue_read", "a")


HEALTHY = (long_commit, long_undo, long_restore, long_snapshot, idempotent_retry, resent)
FAULTY = (
    *(long_leftover, long_dirty_write, long_dirty_read, long_restore_over_a_survivor),
    *(long_victim, leftover, repeated_deed),
)
SHAPES = {
    "1,000 namespaces": lambda rng, scale, _: int(rng.random() * 1000 * scale),
    "1,000 uneven namespaces": lambda rng, scale, _: int((1000 * scale + 1) ** rng.random()),
    "one namespace": lambda *_: 0,
    "a namespace for each run": lambda rng, scale, number: number,
}
"""How a run picks its namespace. The uneven ones are as busy as 1, 1/2, 1/3 and so on."""


class Fleet:
    """Beside every 100 fan-outs, one run does a deed. Beside every 200, one is slow but sound.

    Beside every 500, one has a fault, and takes ten or twenty minutes to show it.
    """

    def __init__(self, shape, scale):
        self.random, self.shape, self.scale = random.Random(30), SHAPES[shape], scale
        self.events, self.expected, self.seq = [], Counter(), 0
        self.stores, self.idle = defaultdict(dict), defaultdict(list)
        self._due, self._numbers, self._started = [], count(), 0

    def digest(self):
        return self.random.randbytes(16).hex()

    def _start(self, script, now):
        number = next(self._numbers)
        namespace = f"workspace-{self.shape(self.random, self.scale, number):04}"
        heappush(self._due, (now, number, script(Run(self, namespace, f"task-{number:07}"))))

    def until(self, now):
        """The events since the last call. The time is in seconds from the start."""
        while self._started < now * EVENTS_A_SECOND * self.scale / _EVENTS_IN_A_RUN:
            self._start(fan_out, now)
            for every, scripts in ((100, (deed,)), (200, HEALTHY), (500, FAULTY)):
                if not self._started % every:
                    self._start(scripts[self._started // every % len(scripts)], now)
            self._started += 1
        if len(self.stores) > 2000:  # each run has a namespace of its own
            self.stores, self.idle = defaultdict(dict), defaultdict(list)
        self.events, self.seq = [], int((NOW + now) * 1e6)
        while self._due and self._due[0][0] <= now:
            _, number, script = heappop(self._due)
            if (pause := next(script, None)) is not None:
                heappush(self._due, (now + pause, number, script))
        return self.events


class _Shard(Driver):
    def make_room(self, memory, store):
        return self.partition.make_room(memory, store)


class Outcome(NamedTuple):
    events: int
    planted: int
    unproven: Counter  # by rule
    unexpected: list  # alerts
    memory: float  # the peak of each estimate, as a share of its budget
    stored: float
    tombstones: float  # their peak, as a share of `redis_budget`
    evictions: int
    forced_evictions: int
    loads: int  # of namespaces that had left memory


def run_fleet(shape, scale):
    defaults, fleet = Settings(), Fleet(shape, scale)
    memory, redis = int(defaults.memory_budget * scale), int(defaults.redis_budget * scale)
    settings = replace(defaults, memory_budget=memory, redis_budget=redis)
    shards = [_Shard(memory=memory) for _ in range(max(round(defaults.partitions * scale), 1))]
    for number, shard in enumerate(shards):
        shard.number = number
    budgets, peaks = Budgets(settings, len(shards), lambda _: nullcontext()), (0, 0, 0)
    for batch in range(1, int(2 * defaults.timing.retention * _BATCHES_A_SECOND) + 1):
        now, arrivals = batch / _BATCHES_A_SECOND, defaultdict(list)
        for group in by_namespace(fleet.until(now)):
            arrivals[crc32(group[0].namespace.encode()) % len(shards)].append(group)
        for shard in shards:
            shard.now = NOW + now
            shard.partition.arrive(arrivals[shard.number], shard.now)
        for _ in range(50):  # a worker does this between its batches, which are much smaller
            budgets.tend(shards)
        if now.is_integer():
            for shard in shards:
                shard.save(check=False)
            sizes = [
                (each.weight, each.stored, each._engine.tombstones.size)
                for each in (shard.partition for shard in shards)
            ]
            peaks = tuple(map(max, peaks, map(sum, zip(*sizes, strict=True))))
    found, unexpected = Counter(), []
    for shard in shards:
        shard.wait(2 * defaults.timing.effect_wait)
        for alert in (each for each in shard.alerts if each.event_class != "hazard"):
            found[verdict := (alert.namespace, alert.rule, alert.culprit_run, alert.culprit)] += 1
            if found[verdict] > fleet.expected[verdict]:
                unexpected.append(alert)
    return Outcome(
        sum(shard.partition.stats.events for shard in shards),
        fleet.expected.total(),
        Counter(rule for _, rule, *_ in (fleet.expected - found).elements()),
        unexpected,
        peaks[0] / memory,
        peaks[1] / redis,
        peaks[2] / redis,
        sum(shard.partition.stats.evictions for shard in shards),
        sum(shard.partition.stats.forced_evictions for shard in shards),
        sum(shard.readings.count("journal") for shard in shards),
    )
