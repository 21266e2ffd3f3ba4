"""One call of an agent is a branch, and each attempt at one of its tasks is a child of that."""

import os
from collections.abc import AsyncIterator, Hashable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import NamedTuple

from monitor.sdk.attempts.attempt import Attempt, Invocation, Options, Task, abort_attempts
from monitor.sdk.attempts.inner import ToolCalls, declared_caller
from monitor.sdk.attempts.lifecycle import Abandoned, commit_attempt, register
from monitor.sdk.branches import Branch
from monitor.sdk.claims import Claims
from monitor.sdk.core import merge_labels
from monitor.sdk.guard.outcomes import catch_up
from monitor.sdk.guard.waiting import aside
from monitor.sdk.tree import next_number

MAX_FAILED_TASKS = 2000

Exceptions = tuple[type[BaseException], ...]
Labels = Mapping[str, str] | None


@lru_cache(1024)
def _merged(
    inherited: tuple[tuple[str, str], ...], labels: tuple[tuple[str, str], ...]
) -> dict[str, str] | None:
    """Checking labels is slow, and a task has the same ones each time."""
    return merge_labels(dict(inherited) or None, dict(labels))


class Thread(NamedTuple):
    """A conversation whose turns can be resumed or rewound. Its `id` names the run."""

    namespace: str
    id: str
    home: Hashable = None  # tells apart the threads of one process that have the same id


@dataclass(eq=False)
class Turn:
    """Made by `Turns.begin`."""

    options: Options
    branch: Branch
    invocation: Invocation
    thread: Thread | None
    rewound: list[Attempt]  # what the thread went back past, with its writes still there
    failed: dict[Hashable, list[Attempt]]  # shared by all turns, since a later one may resume
    tasks: dict[Hashable, list[Attempt]] = field(default_factory=dict)
    process: int = field(default_factory=os.getpid)
    abandoned: list[Abandoned] = field(default_factory=list)  # as `rewound`, but in other processes
    tools: ToolCalls = field(default_factory=ToolCalls)
    open_parent: Branch | None = (
        None  # a parent that stays open, so that `branch` can commit and fall
    )
    framework_id: str = ""  # the framework's own id for it
    resumes: bool = False  # it goes on from where an earlier turn paused or failed
    may_resume: bool = False  # it may do so, for all that this process can tell
    can_resume: bool = False  # if it fails, a later turn can go on from there
    is_cut_short: bool = False  # it failed, and nothing has resumed it yet
    abort_labels: dict[str, str] | None = None  # for its abort, if it fails
    _first_checkpoint: str | None = None
    _shared_ids: set[str] = field(default_factory=set)
    _replaced: set[str] = field(default_factory=set)  # of the abandoned

    @property
    def outermost(self) -> Branch:
        return self.open_parent or self.branch

    @contextmanager
    def attempt(
        self, task: Task, labels: Labels = None, pauses: Exceptions = ()
    ) -> Iterator[Attempt]:
        """Runs the block as an attempt. An exception fails it, unless it is one of `pauses`."""
        attempt = self.start(task, labels)
        try:
            with self._running(attempt, pauses):
                abort_attempts(self._to_undo(attempt.earlier), self.options.undo, may_retry=True)
                yield attempt
        finally:
            abort_attempts(self._to_undo([attempt]), self.options.undo, may_retry=True)

    @asynccontextmanager
    async def aattempt(
        self, task: Task, labels: Labels = None, pauses: Exceptions = ()
    ) -> AsyncIterator[Attempt]:
        attempt = self.start(task, labels)
        try:
            with self._running(attempt, pauses):
                await self._undo_aside(attempt.earlier)
                yield attempt
        finally:
            await self._undo_aside([attempt])

    def start(self, task: Task, labels: Labels = None) -> Attempt:
        """For a framework with callbacks, which then calls `succeed` or `fail`."""
        core = self.branch.run.core
        above = declared_caller(core)
        outer = above if isinstance(above, Attempt) and above.parent is self.branch else None
        task = Task((outer and outer.task.id, task.id), *task[1:])
        merged = _merged(tuple((self.branch.labels or {}).items()), tuple((labels or {}).items()))
        with core.lock:
            is_first = self._is_first_attempt(task)
            name = task.first_attempt if is_first else f"{task.name[:200]}-{os.urandom(4).hex()}"
            attempt = Attempt(self.branch, name, task, merged, self.invocation)
            attempt.enclosing, attempt.is_discovered = outer, self.options.discovered
            if self.options.undo:
                attempt.claims = Claims()
            if outer is not None:
                outer.inner.append(attempt)
            tried = self._link_to_earlier(attempt) or self._replace_abandoned(task)
            if tried is None and task.shared_id and not is_first:
                tried = task.first_attempt
            register(attempt, tried)
            return attempt

    def succeed(self, attempt: Attempt) -> None:
        """Commit it. A pause counts too: its writes stay, and any process may resume it."""
        if not attempt.doomed:
            commit_attempt(attempt)
            for each in attempt.earlier:
                each.superseded_at = next_number()

    def fail(self, attempt: Attempt) -> None:
        core = attempt.run.core
        catch_up(core, [attempt])
        with core.lock:
            attempt.doomed, attempt.standing, attempt.is_cleared = True, None, False
            if self.thread:
                self.failed[attempt.task.id] = self.tasks.get(attempt.task.id, [])
                if len(self.failed) > MAX_FAILED_TASKS:
                    del self.failed[next(iter(self.failed))]

    def attempts(self) -> list[Attempt]:
        """Its attempts whose outcome is not final yet."""
        return [each for each in list(self.branch.children) if isinstance(each, Attempt)]

    def _is_first_attempt(self, task: Task) -> bool:
        """Whether no process has run the task. In the step that a turn resumes, one may have."""
        if self._first_checkpoint is None:
            self._first_checkpoint = task.checkpoint
        if not task.shared_id or task.shared_id in self._shared_ids:
            return False
        self._shared_ids.add(task.shared_id)
        is_resumed = (self.resumes or self.may_resume) and task.checkpoint == self._first_checkpoint
        return not is_resumed and task.first_attempt not in self.branch.run.undecided

    def _replace_abandoned(self, task: Task) -> str | None:
        """The abandoned attempt that this task repeats. Tasks of one name pair up in order."""
        for each in self.abandoned:
            if each.task == task.name and each.branch not in self._replaced:
                self._replaced.add(each.branch)
                return each.branch
        return None

    def _link_to_earlier(self, attempt: Attempt) -> Attempt | None:
        """Finds the attempts that this one replaces, and returns the one that it does again."""
        task = attempt.task
        before = self.tasks.setdefault(task.id, self.failed.pop(task.id, []))
        if not (before or self.rewound):
            before.append(attempt)
            return None
        for each in before:
            # A retry may resume its inner steps, and then those that had finished stand.
            # They have lost only if they are run again, or if a handler takes over.
            done_again = each.enclosing is not None and each.enclosing.doomed
            if done_again or (each.doomed and task.handles_error):
                for loser in each.with_inner():
                    loser.doomed = True
        attempt.earlier = [a for each in before for a in each.with_inner() if a.doomed]
        again = [] if task.handles_error else [e for e in self.rewound if e.task.name == task.name]
        attempt.earlier[:0] = [each for each in again if each not in attempt.earlier]
        tried = [
            each for each in (*again, *before) if each.doomed and each.run.name == attempt.run.name
        ]
        before.append(attempt)
        return tried[-1] if tried and not task.handles_error else None

    @contextmanager
    def _running(self, attempt: Attempt, pauses: Exceptions) -> Iterator[None]:
        try:
            try:
                with attempt:
                    yield
            except pauses:
                self.succeed(attempt)
                raise
            self.succeed(attempt)
        finally:
            if attempt.is_open:
                self.fail(attempt)

    def _to_undo(self, attempts: list[Attempt]) -> list[Attempt]:
        return [each for each in attempts if self.options.undo and each.doomed and not each.decided]

    async def _undo_aside(self, attempts: list[Attempt]) -> None:
        if losers := self._to_undo(attempts):
            await aside(partial(abort_attempts, losers, self.options.undo, may_retry=True))
