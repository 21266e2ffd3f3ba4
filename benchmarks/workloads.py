"""Seeded histories, each with the alerts that it was built to raise."""

import random
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from monitor.model.alert import Alert
from monitor.model.event import ABSENT, Event

AGENTS = 32  # runs in progress at any moment
SOURCES = 8  # the processes that they run in
FAULTY_SHARE = 0.01
LATE_SHARE = 0.4  # of a workload's events, which come between the halves of a late fault
EVENTS_A_SECOND = 50_000
_SKEW = 703  # microseconds from one source's clock to the next
_EPOCH = 1_800_000_000


class Verdict(NamedTuple):
    namespace: str
    rule: str
    run: str | None
    culprit: str | None


class WrongAlerts(Exception):
    """A run whose alerts are wrong has no speed."""


class Workload:
    """Events as the SDK reports them: microsecond `seq`, `ts`, 128-bit digests and counts."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.expected: dict[Verdict, int] = {}  # and the index of the event that decides it
        self.undated: list[Verdict] = []  # also expected, of any run
        self.is_complete = True  # no other alert may come
        self.random = random.Random(7)
        self._sent: dict[tuple[str, str], int] = {}

    def digest(self) -> str:
        return self.random.randbytes(16).hex()

    def add(
        self, namespace: str, op: Any, run: Any, branch: Any, ahead: int = 0, **fields: Any
    ) -> None:
        """Its clock is `ahead` by that many microseconds."""
        sent = self._sent[run, branch] = self._sent.get((run, branch), 0) + 1
        if op in ("commit", "abort"):
            fields["count"] = sent - 1
            del self._sent[run, branch]
        micros = _EPOCH * 10**6 + len(self.events) * 10**6 // EVENTS_A_SECOND + ahead
        self.events.append(Event(namespace, op, run, branch, micros, ts=micros / 1e6, **fields))

    def expect(self, *verdict: str) -> None:
        self.expected[Verdict(*verdict)] = len(self.events) - 1

    def without_cases(self) -> "Workload":
        some = Workload()
        some.expected = self.expected
        some.is_complete = False
        return some

    def lacks(self, alerts: Iterable[Alert]) -> Counter[Verdict]:
        return self._planted() - self._found(alerts)

    def verify(self, alerts: Iterable[Alert]) -> None:
        planted, found = self._planted(), self._found(alerts)
        missing, extra = planted - found, found - planted if self.is_complete else Counter()
        if missing or extra:
            totals = f"{found.total()} alerts, where {planted.total()} were planted"
            raise WrongAlerts(f"{totals}; missing {list(missing)[:3]}; extra {list(extra)[:3]}")

    def _planted(self) -> Counter[Verdict]:
        return Counter([*self.expected, *self.undated])

    def _found(self, alerts: Iterable[Alert]) -> Counter[Verdict]:
        of_any_run = {verdict.namespace for verdict in self.undated}
        verdicts = (verdict_of(alert) for alert in alerts if alert.event_class != "hazard")
        return Counter(v._replace(run=None) if v.namespace in of_any_run else v for v in verdicts)


def verdict_of(alert: Alert) -> Verdict:
    return Verdict(alert.namespace, alert.rule, alert.culprit_run, alert.culprit)


def fleet(size: int, namespaces: int, late_readers: bool = False) -> Workload:
    """About `size` events of three-way fan-outs, of which 1% have one of three rollback bugs."""
    workload = Workload()
    stores: list[dict[str, str]] = [{} for _ in range(namespaces)]
    numbers = count()
    leftovers: deque[tuple[float, str, str, str, str]] = deque()

    def agent(name: int) -> Iterator[None]:
        while len(workload.events) < size:
            number, place = next(numbers), workload.random.randrange(namespaces)
            bug = None if number % round(1 / FAULTY_SHARE) else number % 3
            namespace, run = f"workspace-{place:04}", f"task-{number:07}"
            key = yield from _fan_out(workload, namespace, stores[place], name, run, bug)
            if key is not None and late_readers:
                due = len(workload.events) + LATE_SHARE * size
                leftovers.append((due, namespace, run, key, stores[place][key]))
            while leftovers and leftovers[0][0] <= len(workload.events):
                _, namespace, run, key, digest = leftovers.popleft()
                workload.add(namespace, "read", None, None, key=key, digest=digest, **_clock(name))
                workload.expect(namespace, "residue_read", run, "c")

    agents = [agent(name) for name in range(AGENTS)]
    while agents:
        turn = workload.random.randrange(len(agents))
        if next(agents[turn], "finished"):
            del agents[turn]
    return workload


def _clock(agent: int) -> dict[str, Any]:
    number = agent % SOURCES
    return {"source": f"agents-{number}.example:4021:9f2c41aa", "ahead": number * _SKEW}


def _fan_out(
    workload: Workload, namespace: str, store: dict[str, str], agent: int, run: str, bug: int | None
) -> Generator[None, None, str | None]:
    """Branch a wins. Yields after each event, so that runs interleave. Returns a leftover's key."""
    clock, run_id = _clock(agent), workload.digest()[:12]

    def add(op: str, branch: str, **fields: Any) -> None:
        workload.add(namespace, op, run, branch, **clock, **fields)

    def write(branch: str, key: str) -> None:
        before, store[key] = store.get(key, ABSENT), workload.digest()
        journal[branch].append((key, before))
        add("write", branch, key=key, digest=store[key], before=before)

    def read(branch: str, key: str) -> None:
        add("read", branch, key=key, digest=store.setdefault(key, workload.digest()))

    journal: dict[str, list[tuple[str, str]]] = {branch: [] for branch in "abc"}
    files = [f"agent-{agent}/file-{n}" for n in workload.random.sample(range(64), 9)]
    if bug is not None:  # keys of its own, so that the damage spreads to no later run
        files = [f"{run}/file-{n}" for n in range(9)]
    for branch in "abc":
        yield add("fork", branch, run_id=run_id)
    for _ in range(3):
        for branch in "abc":
            yield read(branch, f"config/{workload.random.randrange(16)}")
            yield write(branch, files.pop())
    yield read("a", journal["a"][0][0])
    yield read("a", journal["b" if bug == 0 else "a"][1][0])
    leftover = journal["c"].pop()[0] if bug == 1 else None
    if bug == 2:
        yield add("restore", "b", key=journal["a"][2][0])
    for branch in "bc":
        for key, before in reversed(journal[branch]):
            held, store[key] = store[key], before
            yield add("undo", branch, key=key, digest=before, before=held)
        add("abort", branch)
        if bug == 1 and branch == "c":
            workload.expect(namespace, "incomplete_undo", run, "c")
        yield
    add("commit", "a")
    if bug in (0, 2):
        workload.expect(namespace, "orphaned_effect" if bug else "contaminated_read", run, "b")
    yield
    return leftover


NAMESPACES = {"1,000 namespaces": 1000, "one hot namespace": 1}
FLEETS: dict[str, Callable[[int], Workload]] = {
    name: partial(fleet, namespaces=number) for name, number in NAMESPACES.items()
}
