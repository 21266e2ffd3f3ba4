"""Plain calls for every op, for a store that the SDK does not wrap."""

import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import index
from typing import Any, NamedTuple

from monitor.codec.validate import validate
from monitor.engine.verdicts.catalog import RULES
from monitor.model.event import Event, Op
from monitor.sdk.adapters.base import Adapter
from monitor.sdk.errors import refusal
from monitor.sdk.guard import checks
from monitor.sdk.report.digests import UNKNOWN
from monitor.sdk.tree import BranchState, Step

Fields = dict[str, Any]

log = logging.getLogger("rollwatch")


class _UndoRecord(NamedTuple):
    key: object
    before: str | None
    wrote: str | None  # what the key must still hold, or the undo would erase another's write
    undo: Callable[[], object]
    partial: bool


class Namespace(Adapter):
    """Each call reports what the current caller has just done. Values become digests.

    Pass `ABSENT` for a key that holds nothing, and leave out a value that you do not know.
    """

    def __init__(
        self, name: str, read_back: Callable[[Any], object] | None = None, private: bool = False
    ) -> None:
        super().__init__(name)
        self.is_private = private
        self._read_back = read_back

    def fork(self, *, generation: int | None = None) -> None:
        """The caller's checkpoint is taken now. Needed only for `restore` and snapshot reads."""
        branch = self._branch("fork")
        with self.core.lock:
            if branch.counts.get(self.channel, 0) > 1:
                raise ValueError("fork comes first: for a later checkpoint, make a child branch")
            self.core.join(self.channel, branch, **self._valid("fork", generation=generation))
            branch.checkpoints |= {self.channel}

    def read(
        self, key: object, value: object = UNKNOWN, *, snapshot: bool = False, inspect: bool = False
    ) -> None:
        name, digest = self.digests.key(key), self.digests.of(value)
        if snapshot or inspect:
            self._look(snapshot, inspect, key=name, digest=digest)
        else:
            self.core.emit(self.channel, self.core.caller(), "read", key=name, digest=digest)

    def scan(self, prefix: str = "", *, snapshot: bool = False, inspect: bool = False) -> None:
        self._look(snapshot, inspect, prefix=self.digests.prefix(prefix))

    def _look(self, snapshot: bool, inspect: bool, **fields: str | None) -> None:
        branch = self._checkpointed("a snapshot read") if snapshot else self.core.caller()
        self.report(branch, "read", snapshot=bool(snapshot), inspect=bool(inspect), **fields)

    def write(
        self,
        key: object,
        value: object = UNKNOWN,
        *,
        before: object = UNKNOWN,
        generation: int | None = None,
        journal_key: object = None,
        irreversible: bool = False,
        undo: Callable[[], object] | None = None,
        partial: bool = False,
    ) -> None:
        """A rollback calls `undo()`, which should put `before` back under the journal key.

        With `partial`, it takes out only this write's part of the value, as a decrement does.
        """
        branch, digests = self.core.caller(), self.digests
        fields = {} if generation is None else self._valid("write", key="", generation=generation)
        fields["before"] = digests.of(before)
        fields["key"], fields["digest"] = digests.key(key), digests.of(value)
        if irreversible:
            fields["irreversible"] = True
        if journal_key is not None:
            fields["journal_key"] = digests.key(journal_key)
        with self.core.lock:
            if branch is not None and branch.claims is not None:
                branch.claims.compare(self.name, fields["key"], before, value)
            place = self.core.emit(self.channel, branch, "write", **fields)
            if undo is not None and branch is not None and not branch.decided:
                if journal_key is None or journal_key == key:
                    old, new = (None, None) if partial else (fields["before"], fields["digest"])
                    record = _UndoRecord(key, old, new, undo, partial)
                else:
                    record = _UndoRecord(journal_key, None, None, undo, partial)
                self.enlist(branch)[place] = record

    def advance(self, key: object, position: int) -> None:
        fields = self._valid("advance", key=self.digests.key(key), position=index(position))
        self.report(self.core.caller(), "advance", **fields)

    def replay(self, expected: object, actual: object = UNKNOWN) -> None:
        """Leave `actual` out if the replay failed. If they differ, the run can no longer commit."""
        if (digest := self.digests.of(expected)) is None:
            raise ValueError("the expected state has no digest: pass plain data")
        self.report(
            self._branch("replay"), "replay", expected=digest, digest=self.digests.of(actual)
        )

    def undo(
        self,
        key: object = None,
        value: object = UNKNOWN,
        *,
        prefix: str | None = None,
        before: object = UNKNOWN,
        partial: bool = False,
    ) -> None:
        """The key went from `before` to `value`. Never refuses: `undoing` asks first."""
        self.report(self._branch("undo"), "undo", **self._undo(key, prefix, value, before, partial))

    def _undo(
        self, key: object, prefix: str | None, value: object, before: object, partial: bool
    ) -> Fields:
        digest, old = self.digests.of(value), self.digests.of(before)
        return self._scope("undo", key, prefix, digest=digest, before=old, partial=bool(partial))

    def restore(
        self, key: object = None, *, prefix: str | None = None, generation: int | None = None
    ) -> None:
        """The checkpoint of `fork` was put back. Never refuses: `restoring` asks first."""
        fields = self._scope("restore", key, prefix, generation=generation)
        self.report(self._checkpointed("restore"), "restore", **fields)

    def undoing(
        self,
        key: object = None,
        value: object = UNKNOWN,
        *,
        prefix: str | None = None,
        before: object = UNKNOWN,
        partial: bool = False,
        together_with: Iterable[BranchState] = (),
    ) -> AbstractContextManager[None]:
        """Asks the guard, runs the block that puts `value` back, and reports the undo."""
        fields = self._undo(key, prefix, value, before, partial)
        return self._guarded(self._branch("undo"), "undo", fields, together_with, key)

    def restoring(
        self,
        key: object = None,
        *,
        prefix: str | None = None,
        generation: int | None = None,
        together_with: Iterable[BranchState] = (),
    ) -> AbstractContextManager[None]:
        """As `undoing`. `together_with` will be rolled back too, so their writes may go."""
        fields = self._scope("restore", key, prefix, generation=generation)
        return self._guarded(self._checkpointed("restore"), "restore", fields, together_with)

    @contextmanager
    def _guarded(
        self,
        branch: BranchState,
        op: Op,
        fields: Fields,
        others: Iterable[BranchState],
        key: object = None,
    ) -> Iterator[None]:
        if self.core.guarded:
            with self.core.lock:
                alerts = checks.against_undo(self.core, self.channel, (branch, op, fields), others)
            # Later steps of the same rollback can still take a leftover out.
            if alerts := [alert for alert in alerts if RULES[alert.rule].topic != "leftover"]:
                raise refusal(f"Refused the {op} of {branch.name!r}.", alerts)
        with self._reporting(branch, op, key, fields):
            yield

    @contextmanager
    def _reporting(
        self, branch: BranchState, op: Op, key: object, fields: Fields
    ) -> Iterator[None]:
        """Reports the block's undo, with what the key really held before and after."""
        read_back = None if key is None else self._read_back
        if read_back is not None and fields.get("before") is None:
            fields = {**fields, "before": self.digests.of(read_back(key))}
        yield
        if read_back is not None:
            fields = {**fields, "digest": self.digests.of(read_back(key))}
        self.report(branch, op, **fields)

    def steps(self, losers: Collection[BranchState]) -> Iterator[Step]:
        for branch in losers:
            for place, record in branch.notes.get(self, {}).items():
                fields = {
                    "key": self.digests.key(record.key),
                    "digest": record.before,
                    "partial": record.partial,
                }
                apply = functools.partial(self._apply, branch, place, fields)
                yield Step(
                    place, self.channel, [(branch, "undo", fields)], apply, blunt=not record.partial
                )

    def _apply(self, branch: BranchState, place: int, fields: Fields) -> None:
        record = branch.notes[self][place]
        if self._read_back is not None and record.wrote is not None:
            held = self.digests.of(self._read_back(record.key))
            if held not in (record.wrote, None):
                del branch.notes[self][place]
                return self._leave_alone(branch, fields["key"], held, record)
            fields = {**fields, "before": held}
        with self._reporting(branch, "undo", record.key, fields):
            record.undo()
            del branch.notes[self][place]

    def _leave_alone(
        self, branch: BranchState, key: str, held: str | None, record: _UndoRecord
    ) -> None:
        """The write is gone already. An undo with no digest says that no other was touched."""
        if held == record.before:
            self.report(branch, "undo", key=key, digest=held)
            return
        what = "the rollback of %r left %r in %r alone, since it holds another's value"
        log.warning(what, branch.name, key, self.name)
        self.report(None, "read", key=key, digest=held, inspect=True)
        self.report(branch, "undo", key=key)

    def _scope(self, op: Op, key: object, prefix: str | None, **fields: Any) -> Fields:
        if key is not None:
            fields["key"] = self.digests.key(key)
        if prefix is not None:
            fields["prefix"] = self.digests.prefix(prefix)
        return self._valid(op, **fields)

    def _valid(self, op: Op, **fields: Any) -> Fields:
        validate(Event(self.name, op, "-", "-", **fields))
        return fields

    def _branch(self, what: str) -> BranchState:
        if (branch := self.core.caller()) is None:
            raise ValueError(f"{what} needs a branch: call it inside `with branch:`")
        return branch

    def _checkpointed(self, what: str) -> BranchState:
        branch = self._branch(what)
        if self.channel not in branch.checkpoints:
            # A fork that is only implied comes later than the real checkpoint, and hides damage.
            raise ValueError(f"{what} needs a checkpoint: call fork() where the branch takes it")
        return branch
