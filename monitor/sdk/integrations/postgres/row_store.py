"""Reports changes of rows, as writes or as the compensations that they turn out to be."""

from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

from monitor.model.event import Op
from monitor.sdk.adapters.base import Adapter
from monitor.sdk.integrations.postgres.footprints import Footprint
from monitor.sdk.integrations.postgres.values import Row
from monitor.sdk.tree import BranchState

MOST_ROWS_OF_A_BRANCH = 100_000


class RowStore(Adapter):
    """It never undoes anything: a rollback is the application's own compensation."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._gaps: WeakKeyDictionary[BranchState, str] = WeakKeyDictionary()

    @property
    def identity(self) -> Hashable:
        return self.name

    def open(self) -> None:
        self.channel.stamp = self.stamp

    def stamp(self, branch: BranchState | None, op: Op, fields: dict[str, Any]) -> None:
        if self._gaps and branch is not None and op in ("commit", "abort"):
            for doubted in [each for each in self._gaps if branch in each.lineage()]:
                fields["gap"] = self._gaps.pop(doubted)

    def recognise(
        self, branch: BranchState | None, key: str, old: Row, new: Row, seq: int
    ) -> tuple[Op, dict[str, Any]]:
        """The event for a change. Call it under the lock."""
        op: Op = "write"
        fields: dict[str, Any] = {
            "key": self.digests.key(key),
            "before": old.digest,
            "digest": new.digest,
            "partial": bool(old.digest),
        }
        member = branch
        while member is not None and not member.decided:
            footprints = self.enlist(member)
            if (footprint := footprints.get(key)) is not None:
                kind = footprint.add(old, new)
            elif len(footprints) < MOST_ROWS_OF_A_BRANCH:
                footprint = footprints[key] = Footprint(old, new, seq)
                # What a branch did before it came from another process is not known here.
                may_have_more = old.digest and member.id in self.core.travelled
                kind = "maybe taken out" if may_have_more or old.digest == new.digest else "write"
            else:
                self.doubt(member, f"it changed over {MOST_ROWS_OF_A_BRANCH:,} rows")
                kind = "write"
            if kind in ("put back", "taken out"):
                del footprints[key]
                if member is branch:
                    op, fields["partial"] = "undo", kind == "taken out"
            # For an ancestor, one child has compensated another, in a write of its own.
            if footprint and kind != "write" and (member is branch or kind != "put back"):
                fields.setdefault("since", footprint.since)
            member = member.parent
        return op, fields

    def doubt(self, branch: BranchState | None, reason: str) -> None:
        """Something that the branch did cannot be reported, so its outcome will be unverified."""
        if branch is None:
            return
        with self.lock:
            self.core.join(self.channel, branch)
            self._gaps.setdefault(branch, reason)
            if branch.decided:
                self.report(branch, "abort" if branch.lost else "commit")
