"""A thread is a run, and each call of its agent is a turn, which can be rewound for a while."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from functools import partial
from secrets import token_hex
from typing import cast

from monitor.sdk.attempts.attempt import Attempt, Call, Options, settle
from monitor.sdk.attempts.turn import Thread, Turn
from monitor.sdk.branches import Branch, Run
from monitor.sdk.core import Core
from monitor.sdk.guard.commit import commit
from monitor.sdk.guard.outcomes import shared_stores
from monitor.sdk.guard.waiting import aside

MAX_REWINDABLE = 2000  # turns; the oldest become final first


class Turns:
    """A finished turn stays open for `rewind_window`, so that a rewind can abort its attempts.

    All of a watch's agents share one, since a server may build its agent anew for each request.
    """

    def __init__(self, core: Core) -> None:
        self.core = core
        self._rewindable: OrderedDict[Turn, float] = OrderedDict()  # until when
        self._failed: dict[Hashable, list[Attempt]] = {}
        self._alarm: threading.Timer | None = None

    @classmethod
    def of(cls, core: Core) -> "Turns":
        with core.lock:
            return cast(Turns, core.companions.setdefault(cls, cls(core)))

    def begin(self, options: Options, thread: Thread | None = None, stem: str = "run") -> Turn:
        """Inside a branch, the turn is its child. With no thread, `stem` starts the run's name."""
        name, outer = f"turn-{token_hex(4)}", self.core.caller()
        with self.core.lock:
            if isinstance(outer, Branch) and outer.state != "survived":
                branch = outer.branch(name)
            else:
                run = self.core.digests.key(thread.id)[:250] if thread else f"{stem}-{token_hex(6)}"
                branch = Run.named(self.core, run).branch(name)
            branch.is_discovered = options.discovered
            call = outer.call if isinstance(outer, Attempt) else Call(options)
            return Turn(options, branch, call, thread, _doomed(self._resting(thread)), self._failed)

    def end(self, turn: Turn) -> None:
        """The call is over. Its failed attempts are aborted, and those that succeeded stand."""
        self._settle_and_end(turn, self._losers(turn))

    async def aend(self, turn: Turn) -> None:
        losers = self._losers(turn)
        if any(turn.options.undo or each.writes_under_way for each in losers):
            await aside(partial(self._settle_and_end, turn, losers))
        else:
            self._settle_and_end(turn, losers)

    def rewind(self, options: Options, thread: Thread, checkpoint: str) -> None:
        """The thread goes on from `checkpoint`, so what ran from there on has lost."""
        if (losers := self._doom_from(thread, checkpoint)) and options.undo:
            settle(losers, options.undo)

    async def arewind(self, options: Options, thread: Thread, checkpoint: str) -> None:
        if (losers := self._doom_from(thread, checkpoint)) and options.undo:
            await aside(partial(settle, losers, options.undo))

    def _losers(self, turn: Turn) -> list[Attempt]:
        with self.core.lock:
            for attempt in turn.attempts():
                attempt.doomed |= attempt.is_open  # still running, with nobody left to hear it
            return _doomed([turn, *self._resting(turn.thread)])

    def _settle_and_end(self, turn: Turn, losers: list[Attempt]) -> None:
        settle(losers, turn.options.undo)
        turn.tasks.clear()
        turn.rewound.clear()
        branch, window = turn.branch, turn.options.rewind_window
        can_rest = window > 0 and turn.thread and branch.parent is None and branch.counts
        # In a shared store, an undecided write would hold up the other processes.
        if can_rest and not shared_stores(self.core, [branch]):
            with self.core.lock:
                branch.is_resting = True
                self._rewindable[turn] = time.monotonic() + window
        else:
            commit(self.core, [branch], force=True)
        self._expire(time.monotonic())

    def _doom_from(self, thread: Thread, checkpoint: str) -> list[Attempt]:
        with self.core.lock:
            turns = self._resting(thread)
            for attempt in (each for turn in turns for each in turn.attempts()):
                if attempt.task.checkpoint >= checkpoint:
                    attempt.doomed = attempt.is_rejected = True
            return _doomed(turns)

    def close(self) -> None:
        self._expire(float("inf"))

    def _resting(self, thread: Thread | None) -> list[Turn]:
        return [each for each in self._rewindable if each.thread == thread] if thread else []

    def _expire(self, now: float) -> None:
        while True:
            with self.core.lock:
                turn, until = next(iter(self._rewindable.items()), (None, 0.0))
                if turn is None or (until > now and len(self._rewindable) <= MAX_REWINDABLE):
                    return self._set_alarm(None if turn is None else until)
                del self._rewindable[turn]
            if turn.process == os.getpid():  # else it is the parent's, from before a fork
                settle(_doomed([turn]), None)
                commit(self.core, [turn.branch], force=True)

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
