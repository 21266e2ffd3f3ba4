"""What this process has seen, for the summary."""

import threading
import time
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from monitor.sdk.tree import BranchState

LONE_CALLS = "lone calls"  # counted as runs, since each declared call outside a run is one
MAX_UNDECLARED = 200
_FIRST_SWEEP = 64
_MOST_AWAITED = 10_000
_MOST_BRANCHES = 10_000  # some may never end

Undeclared = tuple[str, str, str]  # ("effect", call, "") or ("atomic", namespace's pattern, key)


class _Touches(NamedTuple):
    waiting: set[Undeclared]
    listed: set[Undeclared]  # as patterns


class Seen:
    def __init__(self) -> None:
        self.attached: dict[str, str] = {}  # each library's version
        self.start_afresh()

    def start_afresh(self) -> None:
        """In the child of a fork, whose parent tells of what came before."""
        self.since = time.time()
        self.runs: Counter[str] = Counter()
        self.faults: Counter[str] = Counter()
        self.alerts: Counter[str] = Counter()
        self.events = 0
        self.writes_outside_runs = 0
        self.withheld_alerts = 0  # about attempts whose retry may have run in another process
        # By run, the number of the first retry that was promised and has not started here.
        self.awaited_attempts: dict[str, int] = {}
        self.reporting_children = 0
        self.undeclared: Counter[Undeclared] = Counter()  # patterns, by how many attempts
        self.covered: set[str] = set()  # the tools that have made a declared call
        self._touches: dict[BranchState, _Touches] = {}
        self._sweep_at = _FIRST_SWEEP
        self._lock = threading.RLock()

    def await_attempt(self, run: str, number: int) -> None:
        with self._lock:
            self.awaited_attempts.setdefault(run, number)
            if len(self.awaited_attempts) > _MOST_AWAITED:
                del self.awaited_attempts[next(iter(self.awaited_attempts))]

    def touch(self, branch: "BranchState", what: Undeclared) -> None:
        """It is listed only if the branch turns out to have lost, or to be a retry."""
        if (touches := self._touches.get(branch)) is None:
            with self._lock:
                if len(self._touches) >= self._sweep_at:
                    self.sweep()
                touches = self._touches.setdefault(branch, _Touches(set(), set()))
        if len(touches.waiting) < MAX_UNDECLARED:
            touches.waiting.add(what)

    def list_now(self, branch: "BranchState | None", what: Undeclared) -> None:
        """It is listed whatever becomes of the branch, which counts once for each pattern."""
        from monitor.sdk.instrument.patterns import call_pattern, key_pattern

        table, name, key = what
        what = (
            (table, call_pattern(name), "")
            if table == "effect"
            else (table, name, key_pattern(key))
        )
        touches = self._touches.get(branch) if branch else None
        if touches is None or what not in touches.listed:
            if touches is not None:
                touches.listed.add(what)
            if what in self.undeclared or len(self.undeclared) < MAX_UNDECLARED:
                self.undeclared[what] += 1

    def sweep(self) -> None:
        with self._lock:
            for branch, touches in list(self._touches.items()):
                if any(each.lost or each.retry_of for each in branch.lineage()):
                    while touches.waiting:
                        self.list_now(branch, touches.waiting.pop())
                if branch.decided or len(self._touches) > _MOST_BRANCHES:
                    del self._touches[branch]
            self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._touches))

    def suggestions(self) -> list[tuple[Undeclared, int]]:
        """To declare a tool as well as its request would only add warnings to each retry."""
        counts = self.undeclared.copy().most_common()
        return [(what, count) for what, count in counts if what[1] not in self.covered]

    def as_note(self) -> dict[str, Any]:
        self.sweep()
        return {
            "attached": self.attached,
            "runs": self.runs,
            "faults": self.faults,
            "alerts": self.alerts,
            "events": self.events,
            "writes_outside_runs": self.writes_outside_runs,
            "withheld_alerts": self.withheld_alerts,
            "covered": list(self.covered),
            "undeclared": [[*what, count] for what, count in list(self.undeclared.items())],
        }

    def add_note(self, note: dict[str, Any]) -> None:
        self.attached |= note["attached"]
        self.runs.update(note["runs"])
        self.faults.update(note["faults"])
        self.alerts.update(note["alerts"])
        self.covered.update(note["covered"])
        self.events += note["events"]
        self.writes_outside_runs += note["writes_outside_runs"]
        self.withheld_alerts += note["withheld_alerts"]
        self.reporting_children += note["events"] > 0
        for table, name, key, count in note["undeclared"]:
            self.undeclared[table, name, key] += count


seen = Seen()
