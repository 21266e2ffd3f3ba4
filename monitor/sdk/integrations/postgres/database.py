"""Reports one database's rows, with every event stamped on the database's own clock."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from monitor.model.event import Op
from monitor.sdk.adapters.base import Adapter
from monitor.sdk.integrations.postgres.clock import ServerClock, now
from monitor.sdk.integrations.postgres.footprints import Footprint
from monitor.sdk.integrations.postgres.values import Row
from monitor.sdk.tree import BranchState

MOST_ROWS_OF_A_BRANCH = 100_000


class Database(Adapter):
    """It never undoes anything: a rollback is the application's own compensation."""

    def __init__(self, name: str, clock: ServerClock) -> None:
        super().__init__(name)
        self.clock = clock  # of the server that was used last
        self._latest = 0
        self._beginning: int | None = None  # of the act that is being reported
        self._gaps: WeakKeyDictionary[BranchState, str] = WeakKeyDictionary()

    @property
    def identity(self) -> Hashable:
        return self.name

    def open(self) -> None:
        self.channel.stamp = self._stamp

    def _stamp(self, branch: BranchState | None, op: Op, fields: dict[str, Any]) -> None:
        """Forks go just before the act that brings them, and outcomes after all that was sent."""
        if "seq" not in fields:
            fields["seq"] = self._beginning or max(self.clock.earliest(now()), self._latest + 1)
        self._latest = max(self._latest, fields["seq"])
        if branch is not None and self._gaps and op in ("commit", "abort"):
            for doubted in [each for each in self._gaps if branch in each.lineage()]:
                fields["gap"] = self._gaps.pop(doubted)

    def _act(self, branch: BranchState | None, op: Op, began: int, fields: dict[str, Any]) -> None:
        self._beginning = began
        try:
            self.core.emit(self.channel, branch, op, **fields)
        finally:
            self._beginning = None

    def read(self, branch: BranchState | None, since: int, seq: int, **fields: Any) -> None:
        """It saw the rows as they were at some time from `since` to `seq`."""
        with self.lock:
            # Two reads that are alike in all else would be taken for a repeat.
            seq = max(seq, self._latest + 1)
            self._act(branch, "read", since, {"seq": seq, "since": since, **fields})

    def change(self, branch: BranchState | None, key: str, old: Row, new: Row, seq: int) -> None:
        fields = {"seq": seq, "key": self.digests.key(key), "before": old.digest}
        fields |= {"digest": new.digest, "partial": bool(old.digest)}
        op: Op = "write"
        with self.lock:
            for member in branch.lineage() if branch else ():
                if member.decided:
                    break
                footprints = self.enlist(member)
                if (footprint := footprints.get(key)) is None:
                    if len(footprints) >= MOST_ROWS_OF_A_BRANCH:
                        self.doubt(member, f"it changed over {MOST_ROWS_OF_A_BRANCH:,} rows")
                        continue
                    footprint = footprints[key] = Footprint(old.digest, seq)
                kind = footprint.add(old, new)
                if kind == "write":
                    continue
                if kind != "maybe taken out":
                    del footprints[key]
                    if member is branch:
                        op, fields["partial"] = "undo", kind == "taken out"
                # For an ancestor, one child has compensated another, in a write of its own.
                if member is branch or kind != "put back":
                    fields.setdefault("since", footprint.since)
            self._act(branch, op, seq, fields)

    def doubt(self, branch: BranchState | None, reason: str) -> None:
        """Something that the branch did cannot be reported, so its outcome will be unverified."""
        if branch is None:
            return
        with self.lock:
            self.core.join(self.channel, branch)
            self._gaps.setdefault(branch, reason)
            if branch.decided:
                self.report(branch, "abort" if branch.lost else "commit")

    def doubt_all(self, reason: str) -> None:
        with self.lock:
            for branch in list(self.channel.open):
                self.doubt(branch, reason)
