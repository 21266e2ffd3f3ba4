"""Runs and branches, as an application holds them."""

import asyncio
import os
from collections.abc import Callable, Mapping
from functools import partial, wraps
from inspect import iscoroutinefunction
from typing import Any, Self, TypeVar, cast

from monitor.codec.validate import validate
from monitor.model.event import Event
from monitor.sdk import handover
from monitor.sdk.adapters.base import Adapter
from monitor.sdk.core import Core, merge_labels
from monitor.sdk.errors import refusal
from monitor.sdk.guard import checks, outcomes
from monitor.sdk.guard.commit import WAIT, commit
from monitor.sdk.guard.hold import HOLD_TIMEOUT
from monitor.sdk.guard.reconcile import Reconciled, reconcile
from monitor.sdk.guard.waiting import aside
from monitor.sdk.instrument.tracing import trace_labels
from monitor.sdk.tree import BranchState, RunState, subtrees

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Branch(BranchState):
    """Made by `Run.branch`. Leaving `with branch:` does not end it: commit or roll it back."""

    run: "Run"
    parent: "Branch | None"

    def __repr__(self) -> str:
        return f"<Branch {self.name!r} of run {self.run.name!r}, {self.state}>"

    def __enter__(self) -> Self:
        self.run.core.enter(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.run.core.leave(self)

    def wrap(self, function: _Function) -> _Function:
        """`function`, run as this branch. For a thread or a pool, which inherit no caller."""

        @wraps(function)
        def plain(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        @wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        return cast(_Function, awaited if iscoroutinefunction(function) else plain)

    def branch(
        self,
        name: str | None = None,
        *,
        retry_of: "Branch | str | None" = None,
        labels: Mapping[str, object] | None = None,
    ) -> "Branch":
        """A child, such as a savepoint. It falls with this branch, even after its own commit."""
        return self.run.branch(name, parent=self, retry_of=retry_of, labels=labels)

    def commit(
        self, *, generation: int | None = None, force: bool = False, wait: float | None = None
    ) -> None:
        """Raises a RollbackError, and changes nothing, unless the commit is clean or forced.

        It waits `wait` seconds for undecided writers that it has read from. The default is 5, and
        none on an event loop or for a branch that this thread made.
        """
        commit(self.run.core, [self], generation, force, wait)

    async def acommit(
        self, *, generation: int | None = None, force: bool = False, wait: float = WAIT
    ) -> None:
        """As `commit`, but the event loop goes on while it waits."""
        await aside(partial(self.commit, generation=generation, force=force, wait=wait))

    def rollback(self, *, force: bool = False) -> None:
        """Take out the writes of this branch and its descendants, newest first, and abort."""
        outcomes.roll_back(self.run.core, _declared([self]), force)

    def abort(self) -> None:
        """Report that a rollback of your own is finished. Changes no data, and never refuses."""
        outcomes.abort(self.run.core, _declared([self]))

    def hand_over(self, *namespaces: str | Adapter) -> str:
        """A token for `Watch.adopt` in another process. Works on an ended branch too.

        For a child, name the namespaces that it will touch there, so that they hear of its parent.
        """
        names = [each if isinstance(each, str) else each.name for each in namespaces]
        return handover.pack(self.run.core, self, names)


class Run(RunState):
    """Made by `Watch.run`. Leaving the last `with run:` rolls back the branches still open."""

    def __init__(self, core: Core, name: str) -> None:
        if not (name.isascii() and 0 < len(name) < 256):
            validate(Event("-", "fork", name, "-"))
        super().__init__(name, core.labels)
        self.core = core
        self._entered: list[int] = []  # by which process

    @classmethod
    def named(cls, core: Core, name: str, labels: Mapping[str, object] | None = None) -> "Run":
        with core.lock:
            run = core.runs.get(name)
            if not (isinstance(run, Run) and (run.undecided or run._entered)):
                run = core.runs[name] = cls(core, name)
            if labels:
                run.labels = merge_labels(run.labels, labels)
            return run

    def __repr__(self) -> str:
        return f"<Run {self.name!r}>"

    def __enter__(self) -> Self:
        self._entered.append(os.getpid())
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self.core.lock:
            # A forked child that unwinds through here must leave its parent's branches alone.
            if self._entered.pop() != os.getpid() or self._entered:
                return
            left = self.open_branches() if self.undecided else ()
        if left and (error := outcomes.give_up(self.core, left)) and kind is None:
            raise error

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A rollback may have to wait for another task, which needs the loop.
        await asyncio.to_thread(self.__exit__, kind)

    def branch(
        self,
        name: str | None = None,
        *,
        parent: Branch | None = None,
        retry_of: Branch | str | None = None,
        labels: Mapping[str, object] | None = None,
    ) -> Branch:
        """Raises ByzantineRollbackViolation for a retry of what an alert ordered invalidated.

        `retry_of` can be the name of a branch that ran earlier, or in another process.
        """
        if parent is not None:
            self._own(parent)
        own = {**trace_labels(), **labels} if labels else trace_labels()
        core, merged = self.core, merge_labels(parent.labels if parent else self.labels, own)
        with core.lock:
            name = self.free_name("branch") if name is None else str(name)
            branch = Branch(self, name, parent, None, merged)
            if retry_of is None:
                core.add(branch)
            else:
                self._add_retry(branch, retry_of)
            return branch

    def _add_retry(self, branch: Branch, tried: Branch | str) -> None:
        """Each namespace that knows the earlier attempt hears of the link at once."""
        core, channels = self.core, []
        if isinstance(tried, Branch):
            self._own(tried)
            channels, tried = list(tried.counts), tried.name
        branch.retry_of = validate(Event("-", "fork", self.name, "-", retry_of=tried)).retry_of
        channels += core.effect_channels.values()  # it may link two attempts that have effects
        if core.guarded and (alerts := checks.against_fork(core, branch, channels)):
            raise refusal(f"Refused to retry {tried!r}.", alerts)
        core.add(branch)
        for channel in channels:
            core.join(channel, branch)

    def open_branches(self) -> list[Branch]:
        """Those that are this process's to end."""
        with self.core.lock:
            waiting = [cast(Branch, each) for each in self.undecided.values() if each.is_open]
            return [e for e in waiting if not (e.is_resting or self.core.travelled.get(e.id))]

    def commit(
        self,
        *branches: Branch,
        generation: int | None = None,
        force: bool = False,
        wait: float | None = None,
    ) -> None:
        """Commit them as one set, so that they may have read from each other."""
        commit(self.core, self._own(*branches), generation, force, wait)

    def rollback(self, *branches: Branch, force: bool = False) -> None:
        """Roll them back as one set, in the reverse order of all their writes."""
        outcomes.roll_back(self.core, _declared(self._own(*branches)), force)

    def reconcile(
        self,
        winner: Branch,
        *,
        reexecute: Callable[[Branch], Any] | None = None,
        replay: Callable[[Branch], tuple[object, object]] | None = None,
        hold_timeout: float = HOLD_TIMEOUT,
    ) -> Reconciled[Branch]:
        """Roll back the winner's open siblings, and commit it.

        If it read from them, it is rolled back too, and `reexecute(branch)` runs once, as a new
        branch. If a loser advanced a shared log, `replay(branch)` must return the expected state
        and the replayed one. Others wait at the run's mappings, for at most `hold_timeout` seconds.
        """
        if iscoroutinefunction(reexecute) or iscoroutinefunction(replay):
            raise TypeError("reexecute and replay must be plain functions: use asyncio.to_thread")
        if not self._own(winner)[0].is_open:
            raise RuntimeError(f"cannot reconcile on {winner.name!r}: it has already ended")

        def retry() -> Branch:
            name = self.free_name(f"{winner.name[:200]}-retry")
            return self.branch(name, parent=winner.parent, retry_of=winner, labels=winner.labels)

        rivals = [each for each in self.open_branches() if each.parent is winner.parent]
        again, check = _inside_branch(reexecute), _inside_branch(replay)
        return reconcile(self.core, winner, rivals, retry, again, check, hold_timeout)

    def _own(self, *branches: Branch) -> list[Branch]:
        for branch in branches:
            if branch.run is not self:
                raise ValueError(f"{branch.name!r} is not a branch of the same run, {self.name!r}")
        return list(dict.fromkeys(branches))


def _declared(losers: list[Branch]) -> list[Branch]:
    """The application itself says that they have lost, whoever discovered them."""
    for branch in losers:
        with branch.run.core.lock:
            for each in subtrees([branch]):
                each.is_discovered = False
    return losers


def _inside_branch(work: Callable[[Branch], Any] | None) -> Callable[[Branch], Any] | None:
    return None if work is None else lambda branch: branch.wrap(work)(branch)
