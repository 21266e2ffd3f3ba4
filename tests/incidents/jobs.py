"""Random jobs that really run on dicts and a bank, beside losers whose rollbacks are faulty.

Without the losers, the jobs end in the same state in any order in which each follows those whose
documents it reads. So there is one right state, which no event or trace has a say in.
"""

import random
from dataclasses import dataclass, field
from zlib import crc32

from monitor.model.event import Event

PRICES = [("prices", f"price-{n}") for n in range(3)]
COUNTERS = [("counters", f"counter-{n}") for n in range(4)]
NAMESPACES = ("prices", "counters", "documents", "payments")


def mixed(*parts):
    return crc32(repr(parts).encode()) + 1


@dataclass(eq=False)
class Job:
    run: str
    name: str
    steps: list = field(default_factory=list)
    parent: "Job | None" = None
    rollback: str | None = None  # only a loser has one
    given: int = 0  # what its parent knew when it first started

    def line(self):
        return [self, *(self.parent.line() if self.parent else [])]


class World:
    def __init__(self):
        self.store = dict.fromkeys(PRICES + COUNTERS, 100)
        self.bank = []  # each charge: run, branch, key and amount
        self.added = []  # who, to which counter, how much, and the sum
        self.events = []
        self.attempts = 0

    @property
    def state(self):
        return self.store, sorted(charge[2:] for charge in self.bank)

    def share(self, who, place, total):
        """How much a branch had added to a counter by the time that it held this total."""
        added = [each for each in self.added if each[1] == place]
        end = [each[3] for each in added].index(total)
        return sum(amount for by, _, amount, _ in added[:end] if by == who)

    def emit(self, who, namespace, op, **fields):
        stamp = {"seq": len(self.events), "ts": float(len(self.events))}
        self.events.append(Event(namespace, op, *who, **stamp, **fields))

    def digest(self, place):
        return str(self.store.get(place, ""))

    def read(self, who, place):
        self.emit(who, place[0], "read", key=place[1], digest=self.digest(place))
        return self.store.get(place)

    def put(self, place, value):
        self.store[place] = value
        if value is None:
            del self.store[place]

    def write(self, who, place, value):
        before = self.digest(place)
        self.put(place, value)
        self.emit(who, place[0], "write", key=place[1], digest=self.digest(place), before=before)

    def execute(self, job, who, parent=None, retry_of=None, mind=None):
        """Yields between steps, so that others can run. Returns what the job has learnt."""
        mind, checkpoint, undo_log = job.given if mind is None else mind, dict(self.store), []
        for namespace in NAMESPACES:
            self.emit(who, namespace, "fork", parent=parent, retry_of=retry_of)
        for op, what in job.steps:
            yield
            if op == "read":
                mind = mixed(mind, self.read(who, what))
            elif op == "charge":
                self.bank.append((*who, what, mind))
                self.emit(who, "payments", "write", key=what, digest=str(mind), irreversible=True)
            elif op == "child":
                what.given = what.given or mind
                name = what.name + who[1].removeprefix(job.name)
                mind = mixed(
                    mind, (yield from self.execute(what, (who[0], name), who[1], None, mind))
                )
            else:
                value = mixed(mind, job.name, what)
                undo_log.append((what, self.store.get(what)))
                if op == "add":
                    amount, value = value, value + self.read(who, what)
                    self.added.append((who, what, amount, value))
                self.write(who, what, value)
        yield
        self.end(job, who, checkpoint, undo_log)
        return mind

    def end(self, job, who, checkpoint, undo_log):
        for place, before in reversed(undo_log) if job.rollback == "undo" else ():
            self.put(place, before)
            self.emit(who, place[0], "undo", key=place[1], digest=self.digest(place))
        if job.rollback == "restore":
            for place in [each for each in self.store | checkpoint if each[0] == "documents"]:
                self.put(place, checkpoint.get(place))
            self.emit(who, "documents", "restore")
        for namespace in NAMESPACES:
            self.emit(who, namespace, "abort" if job.rollback else "commit")

    def run(self, job, retry=False, afresh=False):
        self.attempts += retry or afresh
        run = f"new-{self.attempts}" if afresh else job.run
        name = f"{job.name}.{self.attempts}" if retry or afresh else job.name
        for _ in self.execute(job, (run, name), retry_of=job.name if retry else None):
            pass


class Trial:
    """`world` has run with the losers, and `right` without them."""

    def __init__(self, seed, one_incident):
        self.random, self.jobs, self.world = random.Random(seed), {}, World()
        self.documents, running, tops = [], {}, []
        for number in range(self.random.randint(4, 14)):
            loses = self.random.random() < 0.25
            run = "bad" if loses and one_incident else f"run-{number}"
            tops.append(job := self.loser(run) if loses else self.job(run, None))
            running[job] = self.world.execute(job, (job.run, job.name))
            while len(running) > self.random.choice((0, 1, 2, 2)):
                self.advance(running)
        while running:
            self.advance(running)
        self.right = World()
        for job in tops:
            if not job.rollback:
                self.right.run(job)

    def advance(self, running):
        job = self.random.choice(list(running))
        if next(running[job], "ended") == "ended":
            del running[job]
            family = (each for each in self.jobs.values() if job in each.line())
            steps = (step for each in family for step in each.steps)
            self.documents += [what for op, what in steps if op == "write" and what not in PRICES]

    def new(self, run, **fields):
        job = Job(run, f"B{len(self.jobs)}", **fields)
        self.jobs[run, job.name] = job
        return job

    def loser(self, run):
        job = self.new(run, rollback=self.random.choice(["undo", "undo", "skip", "restore"]))
        choices = [
            *(("write", place) for place in PRICES),
            ("add", self.random.choice(COUNTERS)),
            ("write", ("documents", job.name)),
            ("charge", job.name),
        ]
        job.steps = self.random.sample(choices, 2)
        return job

    def job(self, run, parent):
        job = self.new(run, parent=parent)
        for number in range(self.random.randint(1, 5)):
            roll, own = self.random.random(), f"{job.name}-{number}"
            if roll < 0.4:
                job.steps.append(("read", self.random.choice(PRICES + self.documents[-4:])))
            elif roll < 0.55:
                job.steps.append(("add", self.random.choice(COUNTERS)))
            elif roll < 0.62:
                job.steps.append(("charge", own))
            elif roll < 0.75 and len(job.line()) < 3:
                job.steps.append(("child", self.job(run, job)))
            else:
                job.steps.append(("write", ("documents", own)))
        return job
