"""What this process has seen, for the summary."""

import threading
import time
from collections import Counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from monitor.sdk.tree import BranchState

MAX_UNDECLARED = 200
_FIRST_SWEEP = 64

Undeclared = tuple[str, str, str]  # patterns: ("effect", call, "") or ("atomic", namespace, key)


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
        self.undeclared: Counter[Undeclared] = Counter()  # by how many attempts
        self._touched: dict[BranchState, dict[Undeclared, bool]] = {}  # whether each is listed
        self._sweep_at = _FIRST_SWEEP
        self._lock = threading.RLock()

    def touch(self, branch: "BranchState", what: Undeclared) -> None:
        """It is listed only if the branch turns out to have lost, or to be a retry."""
        if (touched := self._touched.get(branch)) is None:
            with self._lock:
                if len(self._touched) >= self._sweep_at:
                    self.sweep()
                touched = self._touched.setdefault(branch, {})
        if len(touched) < MAX_UNDECLARED:
            touched.setdefault(what, False)

    def list_now(self, branch: "BranchState | None", what: Undeclared) -> None:
        """It is listed whatever becomes of the branch, which counts once."""
        touched = self._touched.get(branch, {}) if branch else {}
        if not touched.get(what):
            touched[what] = True
            if what in self.undeclared or len(self.undeclared) < MAX_UNDECLARED:
                self.undeclared[what] += 1

    def sweep(self) -> None:
        with self._lock:
            for branch, touched in list(self._touched.items()):
                if any(each.lost or each.retry_of for each in branch.lineage()):
                    for what in list(touched):
                        self.list_now(branch, what)
                if branch.decided:
                    del self._touched[branch]
            self._sweep_at = max(_FIRST_SWEEP, 2 * len(self._touched))

    def as_note(self) -> dict[str, Any]:
        self.sweep()
        return {
            "attached": self.attached,
            "runs": self.runs,
            "faults": self.faults,
            "alerts": self.alerts,
            "events": self.events,
            "undeclared": [[*what, count] for what, count in list(self.undeclared.items())],
        }

    def add_note(self, note: dict[str, Any]) -> None:
        self.attached |= note["attached"]
        self.runs.update(note["runs"])
        self.faults.update(note["faults"])
        self.alerts.update(note["alerts"])
        self.events += note["events"]
        for table, name, key, count in note["undeclared"]:
            self.undeclared[table, name, key] += count


seen = Seen()
