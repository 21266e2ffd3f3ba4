"""The changes that a connection has made and not yet committed."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

from msgspec import Struct
from msgspec.structs import replace

from monitor.sdk.integrations.postgres.values import Changes, Row

if TYPE_CHECKING:
    from monitor.sdk.tree import BranchState

MOST_ROWS = 100_000


class Destination(Protocol):
    """Where a transaction's rows are reported."""

    def change(self, branch: "BranchState | None", changes: Changes, seq: int) -> None: ...
    def doubt(self, branch: "BranchState | None", reason: str) -> None: ...


class Change(NamedTuple):
    branch: "BranchState | None"
    old: Row
    new: Row
    time: int


class Entry(Struct):
    """One notice: the rows that a statement changed, or why they are not known."""

    branch: "BranchState | None"
    changes: Changes
    doubt: str = ""
    number: int = 0  # of one from inside a function, until the server says that it was kept
    time: int = 0


class Transaction:
    __slots__ = (
        "_last_number",
        "_rows",
        "_savepoints",
        "entries",
        "has_failed",
        "has_kept",
        "keys",
    )

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.keys: set[str] = set()
        self.has_failed = False
        self.has_kept = False  # the server has begun to commit, at least once
        self._savepoints: list[tuple[str, int]] = []
        self._rows = 0
        self._last_number = 0

    def add(self, entry: Entry) -> None:
        if entry.number:
            self._drop_numbered_above(entry.number - 1)
            self._last_number = entry.number
        if entry.changes and self._rows + len(entry.changes) > MOST_ROWS:
            entry = Entry(entry.branch, {}, f"a transaction changed over {MOST_ROWS:,} rows")
        is_said = entry.doubt and self.entries[-1:] == [entry]
        if not is_said:
            self.entries.append(entry)
            self.keys.update(entry.changes)
            self._rows += len(entry.changes)

    def keep(self, number: int) -> None:
        """The numbered notices up to this one were not rolled back."""
        self._drop_numbered_above(number)
        self.entries = [replace(entry, number=0) for entry in self.entries]
        self.has_kept, self._last_number = True, 0

    def _drop_numbered_above(self, number: int) -> None:
        if self._last_number > number:
            # Emptied and not removed, since savepoints know entries by their places.
            empty = Entry(None, {})
            self._replace([empty if each.number > number else each for each in self.entries])

    def savepoint(self, name: str) -> None:
        self._savepoints.append((name, len(self.entries)))

    def release(self, name: str) -> None:
        while self._savepoints and self._savepoints.pop()[0] != name:
            pass

    def roll_back_to(self, name: str) -> None:
        """A savepoint that is not known was made before watching began."""
        while self._savepoints and self._savepoints[-1][0] != name:
            self._savepoints.pop()
        kept = self._savepoints[-1][1] if self._savepoints else 0
        if kept < len(self.entries):
            self._replace(self.entries[:kept])
        self.has_failed = False

    def _replace(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.keys = {key for entry in entries for key in entry.changes}
        self._rows = sum(len(entry.changes) for entry in entries)

    def report(self, database: Destination, not_before: int) -> None:
        """It has committed. Its rows were still locked at `not_before`, on the server's clock."""
        by_key: dict[str, list[Change]] = {}
        has_repeats = self._rows > len(self.keys)
        for entry in self.entries:
            if entry.doubt:
                database.doubt(entry.branch, entry.doubt)
            if entry.number or not entry.changes:
                continue
            if not has_repeats:
                database.change(entry.branch, entry.changes, max(entry.time, not_before))
                continue
            for key, (old, new) in entry.changes.items():
                by_key.setdefault(key, []).append(Change(entry.branch, old, new, entry.time))
        for key, changes in by_key.items():
            for each in changes if len(changes) == 1 else _net(database, changes):
                database.change(
                    each.branch, {key: (each.old, each.new)}, max(each.time, not_before)
                )

    def writers(self) -> "set[BranchState]":
        return {each.branch for each in self.entries if each.branch is not None}

    def give_up(self, database: Destination, reason: str) -> None:
        for entry in self.entries:
            database.doubt(entry.branch, reason)


def _net(database: Destination, changes: list[Change]) -> Iterator[Change]:
    """One change for each branch in turn, since nobody else saw the row in between."""
    time, turn = changes[-1].time, []
    for change, following in zip(changes, [*changes[1:], None], strict=True):
        turn.append(change)
        if following is not None and following.branch is change.branch:
            continue
        # A trigger's own change is told before that of the statement which fired it.
        balance = Counter(each.new.digest for each in turn)
        balance.subtract(each.old.digest for each in turn)
        old = next((each.old for each in turn if balance[each.old.digest] < 0), None)
        new = next((each.new for each in turn if balance[each.new.digest] > 0), None)
        if old is not None and new is not None:
            if following is not None and change.branch is not None and change.branch.lost:
                database.doubt(following.branch, "it changed a loser's row in one transaction")
                continue
            yield Change(change.branch, old, new, time)
        elif all(each.old.digest == each.new.digest for each in turn):
            yield change._replace(time=time)
        turn = []
