"""A thread is a run, and each call of its agent is a turn, which can be rewound for a while."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Literal, cast

from monitor.sdk.attempts.attempt import Attempt, Invocation, Options, abort_attempts
from monitor.sdk.attempts.inner import enclosing
from monitor.sdk.attempts.lifecycle import Abandoned, abort_elsewhere, commit_attempt, register
from monitor.sdk.attempts.turn import Labels, Thread, Turn
from monitor.sdk.branches import Branch, Run
from monitor.sdk.core import Core, merge_labels
from monitor.sdk.guard.outcomes import abort, shared_stores
from monitor.sdk.guard.waiting import aside
from monitor.sdk.tree import BranchState

MAX_REWINDABLE = 2000  # turns; the oldest become final first

# A turn that pauses has finished, and one that is cancelled has failed. A guardrail rejects one.
Ending = Literal["finished", "failed", "rejected"]


class Turns:
    """A finished turn stays open for `rewind_window`, so that a rewind can abort its attempts.

    All of a watch's agents share one, since a server may build its agent anew for each request.
    """

    def __init__(self, core: Core) -> None:
        self.core = core
        self.running: dict[BranchState, Turn] = {}
        self._rewindable: OrderedDict[Turn, float] = OrderedDict()  # until when
        self._resting: dict[Thread | None, list[Turn]] = {}  # the same turns
        self._abandoned: dict[Thread | None, list[Abandoned]] = {}  # for the thread's next turn
        self._failed: dict[Hashable, list[Attempt]] = {}
        self._alarm: threading.Timer | None = None

    @classmethod
    def of(cls, core: Core) -> "Turns":
        return cast(Turns, core.companions.get(cls) or core.companions.setdefault(cls, cls(core)))

    def begin(
        self,
        options: Options,
        thread: Thread | None = None,
        stem: str = "run",
        labels: Labels = None,
        name: str | None = None,
        retry_of: str | None = None,
    ) -> Turn:
        """Inside a branch, the turn is its child. With no thread, `stem` starts the run's name.

        Another process can rewind a thread's turn as a whole, by its `name`.
        """
        outer = enclosing(self.core)
        with self.core.lock:
            run = outer.run if outer else self._run(thread.id if thread else None, stem)
            open_parent = None
            if name and thread:
                outer = open_parent = _fork(
                    options, run, outer, f"kept-{os.urandom(4).hex()}", None, labels
                )
            turn = self._open(options, run, outer, name or _new_name(), retry_of, labels)
            if thread is not None:
                turn.open_parent = open_parent
                turn.thread, turn.rewound = thread, _doomed(self._resting.get(thread, []))
                turn.abandoned = self._abandoned.pop(thread, [])
            return turn

    def begin_attempt(
        self, options: Options, work: str, number: int, is_redelivery: bool, labels: Labels = None
    ) -> Turn:
        """An attempt that any process may retry. `work` names its run in all of them."""
        name, tried = f"attempt-{number}", f"attempt-{number - 1}" if number > 1 else None
        if is_redelivery:
            name, tried = f"{name}-again-{os.urandom(4).hex()}", "attempt-1"
        with self.core.lock:
            return self._open(options, self._run(work), None, name, tried, labels)

    def around(self, branch: BranchState | None) -> Turn | None:
        """The innermost turn under way that the branch is a part of."""
        while branch is not None and branch not in self.running:
            branch = branch.parent
        return None if branch is None else self.running.get(branch)

    def end(self, turn: Turn, ending: Ending = "finished") -> None:
        """The call is over. Its failed attempts are aborted, and those that succeeded stand.

        Unless it has finished, the effects of those are lost too, or wait for a resumption.
        """
        self._abort_losers_and_end(turn, self._losers(turn), ending)

    async def aend(self, turn: Turn, ending: Ending = "finished") -> None:
        losers = self._losers(turn)
        if any(turn.options.undo or each.writes_under_way for each in losers):
            await aside(partial(self._abort_losers_and_end, turn, losers, ending))
        else:
            self._abort_losers_and_end(turn, losers, ending)

    def rewind(
        self, options: Options, thread: Thread, checkpoint: str, abandoned: Sequence[Abandoned] = ()
    ) -> None:
        """The thread goes on from `checkpoint`, so what ran from there on has lost.

        `abandoned` is all of that which the thread's history knows, in any process.
        """
        if (losers := self._doom_from(thread, checkpoint, abandoned)) and options.undo:
            abort_attempts(losers, options.undo)

    async def arewind(
        self, options: Options, thread: Thread, checkpoint: str, abandoned: Sequence[Abandoned] = ()
    ) -> None:
        if (losers := self._doom_from(thread, checkpoint, abandoned)) and options.undo:
            await aside(partial(abort_attempts, losers, options.undo))

    def resting(self, thread: Thread | None) -> list[Turn]:
        """Its finished turns that can still be rewound."""
        return list(self._resting.get(thread, ()))

    def reject(self, turn: Turn) -> None:
        """The application has thrown the whole turn away."""
        if not turn.branch.decided:
            turn.branch.effects_fate = "rejected"
            abort(self.core, [turn.branch])

    def abort_abandoned(
        self, options: Options, thread: Thread, abandoned: Sequence[Abandoned]
    ) -> None:
        """Abort them in other processes. Those older than the rewind window are final already."""
        losers = [each for each in abandoned if each.age < options.rewind_window]
        abort_elsewhere(self._run(thread.id), losers, thread.namespace, options.discovered)

    def close(self) -> None:
        self._expire(float("inf"))

    def _run(self, name: str | None, stem: str = "") -> Run:
        key = f"{stem}-{os.urandom(6).hex()}" if name is None else self.core.digests.key(name)[:250]
        return Run.named(self.core, key)

    def _open(
        self,
        options: Options,
        run: Run,
        outer: Branch | None,
        name: str,
        retry_of: str | None,
        labels: Labels,
    ) -> Turn:
        branch = _fork(options, run, outer, name, retry_of, labels)
        invocation = (
            outer.invocation if isinstance(outer, Attempt) and not outer.is_discovered else None
        )
        turn = Turn(options, branch, invocation or Invocation(options), None, [], self._failed)
        self.running[branch] = turn
        return turn

    def _losers(self, turn: Turn) -> list[Attempt]:
        with self.core.lock:
            self.running.pop(turn.branch, None)
            losers = []
            for attempt in turn.attempts():
                attempt.doomed |= attempt.is_open  # still running, with nobody left to hear it
                if attempt.doomed:
                    losers.append(attempt)
            return losers + _doomed(self.resting(turn.thread)) if turn.thread else losers

    def _abort_losers_and_end(self, turn: Turn, losers: list[Attempt], ending: Ending) -> None:
        turn.tools.abort_failed()
        abort_attempts(losers, turn.options.undo)
        if turn.thread is not None:
            if turn.abandoned:
                self.abort_abandoned(turn.options, turn.thread, turn.abandoned)
            self._decide_cut_short(turn, ending)
        for part in (turn.tasks, turn.rewound, turn.abandoned):
            part.clear()
        turn.is_cut_short = ending == "failed"
        if ending == "rejected":
            self.reject(turn)
        elif turn.is_cut_short and turn.options.discovered and not turn.can_resume:
            abort(self.core, [turn.branch], labels=turn.abort_labels)
        if self._can_rest(turn):
            if turn.open_parent is not None:
                commit_attempt(turn.branch)
            with self.core.lock:
                turn.outermost.is_resting = True
                self._rewindable[turn] = time.monotonic() + turn.options.rewind_window
                self._resting.setdefault(turn.thread, []).append(turn)
        else:
            self._make_final(turn)
        if self._rewindable:
            self._expire(time.monotonic())

    def _decide_cut_short(self, turn: Turn, ending: Ending) -> None:
        """Decide the thread's failed turns, which this one has finished or passed over."""
        for earlier in self.resting(turn.thread):
            if earlier.is_cut_short and (ending == "finished" or not turn.resumes):
                earlier.is_cut_short = False
                if not turn.resumes:
                    earlier.outermost.effects_fate = "interrupted"

    def _can_rest(self, turn: Turn) -> bool:
        branch = turn.branch
        if not (
            turn.options.rewind_window > 0 and turn.thread and branch.counts and branch.is_open
        ):
            return False
        is_free = branch.parent is None or all(e.is_discovered for e in branch.parent.lineage())
        # In a shared store, an undecided write would hold up the other processes.
        return is_free and not shared_stores(self.core, [branch])

    def _make_final(self, turn: Turn) -> None:
        if turn.is_cut_short:
            turn.outermost.effects_fate = "interrupted"
        commit_attempt(turn.branch)
        if turn.open_parent is not None:
            commit_attempt(turn.open_parent)

    def _doom_from(
        self, thread: Thread, checkpoint: str, abandoned: Sequence[Abandoned]
    ) -> list[Attempt]:
        with self.core.lock:
            turns = self.resting(thread)
            for attempt in (each for turn in turns for each in turn.attempts()):
                if attempt.task.checkpoint >= checkpoint:
                    attempt.doomed, attempt.effects_fate = True, "rejected"
            ours = {
                a.task.first_attempt for turn in turns for a in turn.invocation.attempts.values()
            }
            self._abandoned[thread] = [each for each in abandoned if each.branch not in ours]
            if len(self._abandoned) > MAX_REWINDABLE:
                del self._abandoned[next(iter(self._abandoned))]
            return _doomed(turns)

    def _expire(self, now: float) -> None:
        while True:
            with self.core.lock:
                turn, until = next(iter(self._rewindable.items()), (None, 0.0))
                if turn is None or (until > now and len(self._rewindable) <= MAX_REWINDABLE):
                    return self._set_alarm(None if turn is None else until)
                del self._rewindable[turn]
                self._resting[turn.thread].remove(turn)
                if not self._resting[turn.thread]:
                    del self._resting[turn.thread]
            if turn.process == os.getpid():  # else it is the parent's, from before a fork
                abort_attempts(_doomed([turn]), None)
                self._make_final(turn)

    def _set_alarm(self, when: float | None) -> None:
        """An idle process must end its turns too, or the monitor would call them abandoned."""
        alarm = self._alarm
        is_set = alarm is not None and alarm.is_alive() and alarm is not threading.current_thread()
        if when is None:
            self._alarm = None
            if alarm is not None:
                alarm.cancel()
        elif not is_set:
            delay = min(when - time.monotonic(), threading.TIMEOUT_MAX)
            self._alarm = threading.Timer(delay, lambda: self._expire(time.monotonic()))
            self._alarm.daemon = True
            self._alarm.start()


def _doomed(turns: list[Turn]) -> list[Attempt]:
    return [each for turn in turns for each in turn.attempts() if each.doomed]


def _fork(
    options: Options,
    run: Run,
    outer: Branch | None,
    name: str,
    retry_of: str | None,
    labels: Labels,
) -> Branch:
    if name in run.undecided:
        name = f"{name}-{os.urandom(4).hex()}"
    merged = merge_labels(outer.labels if outer else run.labels, labels)
    branch = Branch(run, name, outer, None, merged)
    branch.is_discovered = options.discovered
    register(branch, retry_of)
    return branch


def _new_name() -> str:
    return f"turn-{os.urandom(4).hex()}"
