"""Turns what nodes do to a Store into events, and takes their writes back."""

from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

from langgraph.store.base import BaseStore, Item

from monitor.sdk.adapters.langgraph.retries import Retries
from monitor.sdk.adapters.loans import Kept, Loans
from monitor.sdk.adapters.versions import VersionedAdapter
from monitor.sdk.attempts import PATIENCE, Attempt
from monitor.sdk.errors import refusal
from monitor.sdk.guard import checks
from monitor.sdk.guard.questions import erasures, victim_of
from monitor.sdk.report.digests import ABSENT
from monitor.sdk.tree import BranchState


class Place(NamedTuple):
    store: BaseStore
    namespace: tuple[str, ...]
    key: str
    undoes: bool  # whether a write there is kept track of, to be taken back

    def peek(self) -> Item | None:
        return self.store.get(self.namespace, self.key, refresh_ttl=False)


class Reports(VersionedAdapter):
    """One for a namespace, though a server may reach it through several Store objects."""

    def __init__(self, name: str, private: bool) -> None:
        super().__init__(name)
        self.is_private = self.is_atomic = private
        self.loans = Loans(self.write)  # an InMemoryStore hands out the very dict that it holds
        self.last_op: dict[str, Future[None]] = {}  # the latest under way on each key
        self.stamps: dict[str, datetime] = {}  # the Store's time for our latest write to a key
        self.puts_begun = self.puts_ended = 0
        self._left: dict[str, str | None] = {}  # what an undo found, and left alone
        self._retries = Retries()

    @property
    def identity(self) -> str:
        return self.name

    def kept(self, place: Place, item: object) -> Kept:
        value = item.value if isinstance(item, Item) else ABSENT
        return Kept(place, value, self.digests.of(value))

    @contextmanager
    def queued(
        self, names: set[str], has_puts: bool, branch: BranchState | None
    ) -> Iterator[set[Future[None]]]:
        """Gives the ops to wait for, so that a key's events are in the Store's order."""
        mine: Future[None] = Future()
        mine.set_running_or_notify_cancel()  # so that no waiter can cancel it
        under_way = branch.writes_under_way if has_puts and isinstance(branch, Attempt) else set()
        with self.core.lock:
            ahead = {self.last_op[name] for name in names if name in self.last_op}
            self.last_op.update(dict.fromkeys(names, mine))
            self.puts_begun += has_puts
            under_way.add(mine)
        try:
            yield ahead
        finally:
            with self.core.lock:
                self.puts_ended += has_puts
                under_way.discard(mine)
                for name in names:
                    if self.last_op.get(name) is mine:
                        del self.last_op[name]
            mine.set_result(None)

    def read(self, branch: BranchState | None, name: str, found: Kept) -> None:
        with self.core.lock:
            found = self.loans.look(name, found)
            if not (isinstance(branch, Attempt) and branch.is_open):
                self.report(branch, "read", key=name, digest=found.digest)
                return
            self.enlist(branch)
            if found.value is ABSENT:
                self._retries.found_absent(branch, name)
            elif self.is_atomic and not branch.doomed:
                self.loans.lend(branch, name, found)
            inherited = self._retries.inherited(branch, name, found.digest)
            on_purpose = inherited is not None and branch.task.handles_error
            self.report(branch, "read", key=name, digest=found.digest, inspect=on_purpose)
            if inherited and inherited.if_absent and not on_purpose:
                self._adopt(branch, name, found)

    def _adopt(self, retry: Attempt, name: str, found: Kept) -> None:
        """Creating a key unless it exists makes a node safe to retry. The write is now its own."""
        self._retries.found_absent(retry, name)
        if retry.claims is not None:
            retry.claims.made.add((self.name, name))
        self.write(retry, name, found, found)

    def before_write(self, branch: BranchState | None, name: str, old: Kept, new: Kept) -> Kept:
        """Raises for a node that has lost, or a compensation that erases a write."""
        self.refuse_zombie(branch, name)
        with self.core.lock:
            old = self.loans.look(name, old, branch)
            if not self.is_atomic:  # another process may get in between, so this is no `before`
                self.report(branch, "read", key=name, digest=old.digest, inspect=True)
            if isinstance(branch, Attempt) and self.core.guarded:
                self._check_compensation(branch, name, new.digest)
        return old.frozen() if old.key.undoes and branch else old

    def _check_compensation(self, handler: Attempt, name: str, digest: str | None) -> None:
        if (failed := self._retries.compensated(handler, name, digest)) is None:
            return
        doomed = [each for each in self.channel.open if isinstance(each, Attempt) and each.doomed]
        fields = {"key": name, "digest": digest}
        alerts = checks.against_undo(self.core, self.channel, (failed, "undo", fields), doomed)
        if alerts := [
            each for each in erasures(alerts) if handler.is_guarded_against(victim_of(each))
        ]:
            raise refusal(f"Refused a put by {handler.name!r}.", alerts)

    def write(self, branch: BranchState | None, name: str, old: Kept, new: Kept) -> None:
        with self.core.lock:
            before = old.digest if self.is_atomic else None
            if isinstance(branch, Attempt):
                if failed := self._retries.compensated(branch, name, new.digest):
                    self.report(failed, "undo", key=name, digest=new.digest, before=before)
                    return
                self._retries.wrote(branch, name, old.digest, new.digest)
            if new.key.undoes:
                self.wrote(branch, name, old, new)
            else:
                self.versions.pop(name, None)
                self.report(branch, "write", key=name, digest=new.digest, before=before)

    def catch_up(self, branch: BranchState) -> None:
        with self.core.lock:
            for name, place in self.loans.lent(branch):
                self.loans.look(name, self.kept(place, place.peek()), branch)
            self.loans.release(branch)

    def _take_out(self, name: str, branches: list[BranchState]) -> None:
        super()._take_out(name, branches)
        with self.core.lock:
            for branch in branches:
                if isinstance(branch, Attempt):
                    self._retries.undone(branch, name)

    @contextmanager
    def key_lock(self, name: str) -> Iterator[None]:
        with self.queued({name}, True, None) as ahead:
            wait(ahead, PATIENCE)
            yield
            with self.core.lock:
                if name in self._left:  # after the undo, so that the monitor can check it
                    self.report(None, "read", key=name, digest=self._left.pop(name), inspect=True)
                if name not in self.versions:
                    self.stamps.pop(name, None)

    def put_back(self, name: str, old: Kept) -> str | None:
        """Leaves the key alone if it has been written since, here or in another process."""
        place: Place = old.key
        ours, item = self.versions[name][-1].kept.digest, place.peek()
        held = self.kept(place, item).digest
        if held != ours:
            self.report(None, "read", key=name, digest=held, inspect=True)
            return None
        if item and item.updated_at != self.stamps.get(name, item.updated_at):
            self._left[name] = held  # another's equal write, or else ours, put back by another
            return None
        if old.value is ABSENT:
            place.store.delete(place.namespace, place.key)
        else:
            place.store.put(place.namespace, place.key, old.original(self.digests))
        item = place.peek()
        with self.core.lock:
            self.loans.cancel(name)
            self.stamp(name, item)
        held = self.kept(place, item).digest
        return held if held == old.digest or self.is_atomic else None  # or overwritten already

    def stamp(self, name: str, item: object) -> None:
        """The Store's timestamp tells our write from an equal one by another process."""
        if isinstance(item, Item) and name in self.versions:
            self.stamps[name] = item.updated_at
        else:
            self.stamps.pop(name, None)

    def release(self, branch: BranchState) -> None:
        super().release(branch)
        for name in branch.notes[self]:
            if name not in self.versions:
                self.stamps.pop(name, None)
