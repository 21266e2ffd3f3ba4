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


class UndeclaredCall(NamedTuple):
    call: str

    def as_pattern(self) -> "UndeclaredCall":
        from monitor.sdk.instrument.patterns import call_pattern

        return UndeclaredCall(call_pattern(self.call))


class UndeclaredKey(NamedTuple):
    namespace: str  # always a pattern
    key: str

    def as_pattern(self) -> "UndeclaredKey":
        from monitor.sdk.instrument.patterns import key_pattern

        return UndeclaredKey(self.namespace, key_pattern(self.key))


Undeclared = UndeclaredCall | UndeclaredKey


class _Touches(NamedTuple):
    waiting: set[Undeclared]
    listed: set[Undeclared]  # as patterns


class Seen:
    def __init__(self) -> None:
        self.attached: dict[str, str] = {}  # each library's version
        self.start_afresh()

    def start_afresh(self) -> None:
        """Call it in the child of a fork. The parent reports what came before the fork."""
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
        self.covered: set[UndeclaredCall] = set()  # the tools that have made a declared call
        self._touches: dict[BranchState, _Touches] = {}
        self._sweep_at = _FIRST_SWEEP
        self._lock = threading.RLock()

    def await_attempt(self, run: str, number: int) -> None:
        with self._lock:
            self.awaited_attempts.setdefault(run, number)
            if len(self.awaited_attempts) > _MOST_AWAITED:
                del self.awaited_attempts[next(iter(self.awaited_attempts))]

    def touch(self, branch: "BranchState", what: Undeclared) -> None:
        """Note a call or a key. The summary lists it if the branch loses, or is a retry."""
        if (touches := self._touches.get(branch)) is None:
            with self._lock:
                if len(self._touches) >= self._sweep_at:
                    self.sweep()
                touches = self._touches.setdefault(branch, _Touches(set(), set()))
        if len(touches.waiting) < MAX_UNDECLARED:
            touches.waiting.add(what)

    def list_now(self, branch: "BranchState | None", what: Undeclared) -> None:
        """List it in the summary, whatever becomes of the branch. A branch counts only once."""
        what = what.as_pattern()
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
        """Leaves out a tool whose request is declared, since to declare both only adds warnings."""
        counts = self.undeclared.copy().most_common()
        return [(what, count) for what, count in counts if what not in self.covered]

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
            "covered": [each.call for each in list(self.covered)],
            "undeclared": [(what._asdict(), n) for what, n in list(self.undeclared.items())],
        }

    def add_note(self, note: dict[str, Any]) -> None:
        self.attached |= note["attached"]
        self.runs.update(note["runs"])
        self.faults.update(note["faults"])
        self.alerts.update(note["alerts"])
        self.covered.update(map(UndeclaredCall, note["covered"]))
        self.events += note["events"]
        self.writes_outside_runs += note["writes_outside_runs"]
        self.withheld_alerts += note["withheld_alerts"]
        self.reporting_children += note["events"] > 0
        for fields, count in note["undeclared"]:
            kind = UndeclaredCall if "call" in fields else UndeclaredKey
            self.undeclared[kind(**fields)] += count


seen = Seen()
