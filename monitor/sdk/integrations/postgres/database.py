"""Reports one database's rows, with every event stamped on the database's own clock."""

from typing import Any

from monitor.model.event import Op
from monitor.sdk.integrations.postgres.clock import ServerClock, now
from monitor.sdk.integrations.postgres.row_store import RowStore
from monitor.sdk.integrations.postgres.transaction import Transaction
from monitor.sdk.integrations.postgres.values import Changes
from monitor.sdk.tree import BranchState

_MOST_PREPARED = 1000
_LEFT_PREPARED = "this process did not see how its prepared transaction ended"


class Database(RowStore):
    def __init__(self, name: str, clock: ServerClock) -> None:
        super().__init__(name)
        self.clock = clock  # of the server that was used last
        self._latest = 0
        self._prepared: dict[str, Transaction] = {}  # by name, since any connection may end one

    def open(self) -> None:
        super().open()
        # After each round trip the CPU's caches are cold, so judging then costs twice as much.
        self.channel.defers_acts = True

    def stamp(self, branch: BranchState | None, op: Op, fields: dict[str, Any]) -> None:
        """An outcome goes after all that this process has reported."""
        if "seq" not in fields:
            super().stamp(branch, op, fields)
            if branch is not None and op in ("commit", "abort") and self._has_prepared(branch):
                fields["gap"] = _LEFT_PREPARED
            self._latest = fields["seq"] = max(self.clock.earliest(now()), self._latest + 1)

    def read(
        self, branch: BranchState | None, since: int, until: int, reads: list[dict[str, Any]]
    ) -> None:
        """It saw the rows as they were at some time from `since` to `until`."""
        with self.lock:
            if branch is not None and self.channel not in branch.counts:
                self._join(branch, min(self.clock.earliest(now()), until))
            for fields in reads:
                # Two reads that are alike in all else would be taken for a repeat.
                seq = self._latest = until if until > self._latest else self._latest + 1
                self.core.emit(self.channel, branch, "read", seq=seq, since=since, **fields)

    def change(self, branch: BranchState | None, changes: Changes, seq: int) -> None:
        for key, (old, new) in changes.items():
            with self.lock:  # for each row, so that other threads need not wait for thousands
                if branch is not None and self.channel not in branch.counts:
                    self._join(branch, seq)
                op, fields = self.recognise(branch, key, old, new, seq)
                if seq > self._latest:
                    self._latest = seq
                self.core.emit(self.channel, branch, op, seq=seq, **fields)

    def _join(self, branch: BranchState, seq: int) -> None:
        """Forks go before the act that brings them and any that can follow, the eldest first."""
        for member in reversed(list(branch.lineage())):
            self.core.join(self.channel, member, seq=seq)

    def hold_prepared(self, name: str, transaction: Transaction) -> None:
        """Its rows wait for the second phase. A branch that ends before that is unverified."""
        with self.lock:
            writers = transaction.writers()
            for branch in writers:
                self.core.join(self.channel, branch)
            if any(each.decided for each in writers):
                transaction.give_up(self, _LEFT_PREPARED)
                return
            if name in self._prepared or len(self._prepared) == _MOST_PREPARED:
                ended = name if name in self._prepared else next(iter(self._prepared))
                self._prepared.pop(ended).give_up(self, _LEFT_PREPARED)
            self._prepared[name] = transaction

    def take_prepared(self, name: str) -> Transaction | None:
        with self.lock:
            return self._prepared.pop(name, None)

    def _has_prepared(self, branch: BranchState) -> bool:
        writers = (writer for each in self._prepared.values() for writer in each.writers())
        return any(branch in writer.lineage() for writer in writers)

    def doubt_all(self, reason: str) -> None:
        with self.lock:
            for branch in list(self.channel.open):
                self.doubt(branch, reason)
