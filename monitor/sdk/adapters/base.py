"""What an adapter builds on, to report a store and take part in its branches' outcomes."""

import time
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from monitor.engine.engine import Engine
from monitor.engine.history import judge
from monitor.errors import UserError
from monitor.model.alert import Alert
from monitor.model.event import Event, Op
from monitor.model.text import printable
from monitor.sdk.core import Core
from monitor.sdk.errors import Objection, grounds, refusal
from monitor.sdk.tree import BranchState, Channel, Participant, named


class Adapter(Participant):
    """Reports one store to the namespace `name`, once `Watch.use` has attached it."""

    is_private = False  # whether every act on the store passes through this process, in order

    def __init__(self, name: str) -> None:
        self.name = (
            str.__str__(name) if isinstance(name, str) else name
        )  # msgspec takes no subclass

    @property
    def identity(self) -> Hashable:
        """Adapters of one class, name and identity are for one store: only the first is used."""
        return id(self)

    def attach(self, core: Core, channel: Channel) -> None:
        if channel.shared_store is not None or (self.is_shared and channel.last_seq):
            raise UserError(
                f"{printable(channel.name)!r} is already another store's name, and a shared store "
                "orders its namespace itself: give each a name of its own"
            )
        self.core, self.channel = core, channel
        self.digests, self.lock = core.digests, core.lock
        channel.sees_all |= self.is_private
        if self.is_shared:
            channel.shared_store = self
        try:
            self.open()
        except BaseException:
            channel.shared_store = None
            raise

    def open(self) -> None:
        """Called once, as soon as the adapter can report."""

    def caller(self) -> BranchState | None:
        """The branch of this thread or task. None is an outsider."""
        return self.core.caller()

    def report(self, branch: BranchState | None, op: Op, **fields: Any) -> int:
        """An act that has just happened. Returns its place in this process's order."""
        return self.core.emit(self.channel, branch, op, **fields)

    def enlist(self, branch: BranchState) -> dict[Any, Any]:
        """Have the hooks called for this branch. Returns this store's notes on it."""
        return branch.notes.setdefault(self, {})

    def refuse_zombie(self, branch: BranchState | None, key: str) -> None:
        """Call it before a write."""
        if branch is not None and branch.lost and self.core.guarded:
            run, name = branch.run.name, branch.name
            events = [Event(self.name, op, run, name) for op in ("fork", "abort")]
            write = Event(self.name, "write", run, name, key=key)
            if alerts := grounds(self.judge([*events, write])):
                raise refusal(f"Refused a write by {name!r}.", alerts)

    def may_undo(self, branch: BranchState, key: str, is_claim: bool) -> bool:
        """Whether the rollback under way may take this key out. The core asks it of each `Step`."""
        return branch.may_undo(self.name, key, is_claim)

    def judge(self, events: Iterable[Event]) -> list[Alert]:
        """What `rollwatch check` says of these events alone, under the user's policy."""
        settings = self.core.settings
        return list(judge(events, time.time(), Engine(settings.timing, settings.policy)))


class SharedAdapter(Adapter):
    """For a store that keeps the undecided writes and the outcomes of all processes.

    It makes every event of its namespace, forks and outcomes too, and guards it itself.
    """

    is_shared = True

    def enlist(self, branch: BranchState) -> dict[Any, Any]:
        """Enlists its ancestors too, since their outcomes decide its fate."""
        with self.lock:
            for each in branch.lineage():
                if not each.decided:
                    each.notes.setdefault(self, {})
            return branch.notes.get(self, {})

    def check_commit(self, branches: Sequence[BranchState], waiting: bool) -> None:
        """Raises the refusal of a commit in which other stores go first, as `conclude` would."""
        Objection(self.against_commit(branches, ())).refuse(f"Refused to commit {named(branches)}")

    def publish(self, event: Event) -> None:
        """Send an event that is complete as it is."""
        with self.lock:
            self.core.reporter.send(event)
