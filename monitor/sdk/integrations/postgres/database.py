"""Reports one database's rows, with every event stamped on the database's own clock."""

from typing import Any

from monitor.model.event import Op
from monitor.sdk.integrations.postgres.clock import ServerClock, now
from monitor.sdk.integrations.postgres.row_store import RowStore
from monitor.sdk.integrations.postgres.values import Row
from monitor.sdk.tree import BranchState


class Database(RowStore):
    def __init__(self, name: str, clock: ServerClock) -> None:
        super().__init__(name)
        self.clock = clock  # of the server that was used last
        self._latest = 0

    def stamp(self, branch: BranchState | None, op: Op, fields: dict[str, Any]) -> None:
        """An outcome goes after all that this process has reported."""
        if "seq" not in fields:
            super().stamp(branch, op, fields)
            self._latest = fields["seq"] = max(self.clock.earliest(now()), self._latest + 1)

    def read(
        self, branch: BranchState | None, since: int, until: int, fields: dict[str, Any]
    ) -> None:
        """It saw the rows as they were at some time from `since` to `until`."""
        with self.lock:
            if branch is not None and self.channel not in branch.counts:
                self._join(branch, min(self.clock.earliest(now()), until))
            # Two reads that are alike in all else would be taken for a repeat.
            seq = self._latest = max(until, self._latest + 1)
            self.core.emit(self.channel, branch, "read", seq=seq, since=since, **fields)

    def change(self, branch: BranchState | None, key: str, old: Row, new: Row, seq: int) -> None:
        with self.lock:
            if branch is not None and self.channel not in branch.counts:
                self._join(branch, seq)
            op, fields = self.recognise(branch, key, old, new, seq)
            self._latest = max(seq, self._latest)
            self.core.emit(self.channel, branch, op, seq=seq, **fields)

    def _join(self, branch: BranchState, seq: int) -> None:
        """Forks go before the act that brings them and any that can follow, the eldest first."""
        for member in reversed(list(branch.lineage())):
            self.core.join(self.channel, member, seq=seq)

    def doubt_all(self, reason: str) -> None:
        with self.lock:
            for branch in list(self.channel.open):
                self.doubt(branch, reason)
