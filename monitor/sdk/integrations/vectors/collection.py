"""Reports the points of one collection. A store gives no order, so clocks and values do."""

import time
from collections.abc import Iterable
from functools import lru_cache

from monitor.model.event import SEARCHED_BY
from monitor.model.parts import join_parts
from monitor.sdk.integrations.base import saw_write, the_watch
from monitor.sdk.integrations.postgres.row_store import RowStore
from monitor.sdk.integrations.postgres.values import NO_ROW, Row
from monitor.sdk.integrations.vectors.points import Points, Write
from monitor.sdk.report.digests import ABSENT, UNKNOWN
from monitor.sdk.tree import BranchState

_UNKNOWN_ROW = Row(join_parts(["unknown"]), [b"null"])


@lru_cache(1024)
def collection_named(name: str) -> "Collection":
    return the_watch().use(Collection(name))


class Collection(RowStore):
    def read(self, hits: Points, search: str | None) -> None:
        """`search` names the call, if it chose the points by their similarity."""
        branch, labels = self.caller(), {SEARCHED_BY: search} if search else None
        for key, content in hits.items():
            digest = self._digest(content)
            self.report(branch, "read", key=self.digests.key(key), digest=digest, labels=labels)

    def write(
        self,
        branch: BranchState | None,
        keys: Iterable[str],
        write: Write,
        before: Points | None,
        after: Points | None,
        has_failed: bool,
    ) -> None:
        for key in keys:
            found = None if before is None else self._digest(before.get(key, ABSENT))
            unseen = ABSENT if write.deletes else UNKNOWN
            left = self._digest(unseen if after is None else after.get(key, ABSENT))
            if found == left and (found == "" or has_failed):
                continue
            # A point that was never fetched counts as new, so that deleting it is an undo.
            old = _row(found) if found is not None or write.deletes else NO_ROW
            with self.lock:
                op, fields = self.recognise(branch, key, old, _row(left), time.time_ns() // 1000)
                fields |= {"before": found, "digest": left}
                if op == "write":
                    fields |= {"partial": fields["partial"] and write.merges, "discovered": True}
                self.report(branch, op, **fields)
            saw_write(self.name, fields["key"])

    def _digest(self, content: object) -> str | None:
        digest = self.digests.of(content)
        return digest and join_parts([digest])


def _row(digest: str | None) -> Row:
    return _UNKNOWN_ROW if digest is None else Row(digest, [b"null"])
