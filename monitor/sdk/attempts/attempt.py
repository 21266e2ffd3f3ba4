"""One execution of one task, as a branch, and what the guard holds against its result."""

import asyncio
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from monitor.model.alert import BranchName
from monitor.sdk.branches import Branch
from monitor.sdk.claims import UndoScope
from monitor.sdk.errors import Objection
from monitor.sdk.guard import checks, outcomes
from monitor.sdk.guard.questions import culprit_of
from monitor.sdk.guard.waiting import passes_together, pauses
from monitor.sdk.tree import BranchState, Standing, subtrees

# How long to wait for a store's op: a blocking call on an event loop may hold up that very op.
PATIENCE = 10.0


class Options(NamedTuple):
    """How a framework's turns are watched."""

    wait: float = 60.0  # seconds that a result waits for the running writers that it read from
    rewind_window: float = 900.0  # seconds for which a finished turn can still be rewound
    strict: bool = False  # whether the guard also acts on account of other calls
    undo: UndoScope | None = None
    discovered: bool = False  # an integration attached by itself


class Task(NamedTuple):
    """One piece of work, which may take several attempts."""

    id: Hashable  # the same for each retry and resumption, and for the error handler
    name: str
    checkpoint: str = ""  # where the thread stood; these must sort in the order of time
    handles_error: bool = False  # this execution is the error handler, and no retry
    shared_id: str = ""  # if every process can tell the task by it

    @property
    def first_attempt(self) -> str:
        """The name by which another process links to the task, or rewinds it."""
        return f"{self.name[:200]}-{self.shared_id}"


@dataclass
class Invocation:
    """One call of an agent, with the agents that it calls."""

    options: Options
    attempts: dict[BranchName, "Attempt"] = field(default_factory=dict)


class Attempt(Branch):
    """One execution of a task. A failed one is aborted when its turn ends, or it is undone."""

    def __init__(
        self,
        turn: Branch,
        name: str,
        task: Task,
        labels: dict[str, str] | None,
        invocation: Invocation,
    ) -> None:
        super().__init__(turn.run, name, turn, labels=labels)
        self.task = task
        self.invocation = invocation
        invocation.attempts[self.id] = self
        self.doomed = False  # it failed, or the thread was rewound past it
        self.enclosing: Attempt | None = None  # the attempt that this one is a step of
        self.inner: list[Attempt] = []
        self.earlier: list[Attempt] = []  # the doomed attempts at its task, oldest first
        self.superseded_at: int | None = None  # when a later attempt at its task succeeded
        self.writes_under_way: set[Future[None]] = set()  # they may land after a cancellation
        self._undoing = threading.Lock()

    def work(self) -> str | None:
        task = self.task
        if task.shared_id:
            return None if task.first_attempt in (self.name, self.retry_of) else task.first_attempt
        digest = task.checkpoint and self.run.core.digests.of((task.checkpoint, task.id))
        return f"task-{digest[:16]}" if digest else None

    def with_inner(self) -> list["Attempt"]:
        found = [self]
        for each in found:
            found.extend(each.inner)
        return found

    def check_result(self) -> None:
        """Call it before the result is used. It may wait, and may raise a RollbackError."""
        for pause in self._pauses():
            time.sleep(pause)

    async def acheck_result(self) -> None:
        for pause in self._pauses():
            await asyncio.sleep(pause)

    def _pauses(self) -> Iterator[float]:
        core = self.run.core
        if not core.guarded or self.is_discovered:
            return
        self.standing = self._standing
        # Past the deadline it passes: should the writer then fail, there will be an alert.
        for pause in chain(pauses(self.invocation.options.wait), [0.0]):
            with core.lock:
                objection, awaited = self._standing()
                if objection.is_final:
                    self.standing = None
                    objection.refuse(f"Refused the result of {self.name!r}")
                if not awaited or passes_together([self], awaited):
                    return
            yield pause

    def is_guarded_against(self, other: BranchName) -> bool:
        """Whether the guard waits or refuses on that one's account: only if a retry can mend it.

        A retry cannot mend what another call did, what the task's own attempts left, or what
        was left by a task that had finished before this attempt began.
        """
        if self.invocation.options.strict:
            return True
        attempt = self.invocation.attempts.get(other)
        if attempt is None or attempt in self.earlier:
            return False
        return attempt.superseded_at is None or attempt.superseded_at > self.number

    def _standing(self) -> Standing:
        core, doomed, running = self.run.core, [], {}
        for channel in self.counts:
            for name in core.engine.undecided_sources(channel.name, self.id):
                source = core.find(name) if self.is_guarded_against(name) else None
                if isinstance(source, Attempt) and source.doomed:
                    doomed.append((channel, name))
                elif source is not None and source.is_open and not self._runs_inside(source):
                    running[channel, name] = source
        draft = checks.Draft(core).losing(doomed)
        objection = checks.against_commit(
            draft, [self], list(running), minds=self.is_guarded_against
        )
        if objection.is_final:
            return Standing(objection, ())
        culprits = set(map(culprit_of, objection.alerts))
        awaited = [each for each in running.values() if each.id in culprits]
        return Standing(objection if awaited else Objection([]), awaited)

    def _runs_inside(self, other: BranchState) -> bool:
        outer = self.enclosing
        return other in self.lineage() or (outer is not None and outer._runs_inside(other))


def abort_attempts(
    losers: Sequence[Attempt], undo: UndoScope | None, may_retry: bool = False
) -> None:
    """Abort them, after taking out what `undo` covers. It may block.

    If a retry may follow, an attempt whose merge was kept stays open until its turn ends. The
    retry may well write the same value again, and then nothing is left over.
    """
    if not losers:
        return
    core = losers[0].run.core
    with core.lock:
        writes = [write for each in losers for write in each.writes_under_way]
    wait(writes, PATIENCE)
    with ExitStack() as stack:  # a cancelled attempt and the end of its turn may both come here
        for attempt in sorted(losers, key=lambda each: each.number):
            stack.enter_context(attempt._undoing)
        # What an attempt wrote beside an effect may be all that stops its retry from repeating it.
        undone = [each for each in losers if undo and not (each.decided or _made_effect(each))]
        undone = [each for each in undone if each.undo_scope is None]

        def abort() -> None:  # what was not taken back gets an alert
            with core.lock:
                due = [each for each in losers if not (may_retry and each.has_kept_a_merge())]
            outcomes.abort(core, due)

        if not undone:
            return abort()
        with core.lock:
            for branch in subtrees(undone):
                branch.undo_scope = undo
        outcomes.take_back(core, undone, then=abort)


def _made_effect(attempt: Attempt) -> bool:
    outer = attempt.enclosing
    return any(each.is_irreversible for each in attempt.with_inner()) or (
        outer is not None and outer.doomed and _made_effect(outer)
    )
