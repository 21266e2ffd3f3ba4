"""A task queue's attempt, whose retry may come much later and in another process."""

from collections.abc import Iterable
from itertools import islice
from math import ceil
from typing import TYPE_CHECKING
from weakref import WeakSet

from monitor.sdk.instrument.seen import seen
from monitor.sdk.integrations.frameworks.scopes import Exceptions, TurnScope, begin_attempt

if TYPE_CHECKING:
    from monitor.sdk.tree import Channel

# A task may be retried for ever, but what its attempt left must be reported at some point.
_LONGEST_WAIT_FOR_LATER_RETRIES = 900.0
_MOST_RETRIES_COUNTED = 1000

# The namespaces that tasks have used in this process. The core's lock covers it.
_used_by_tasks: "WeakSet[Channel]" = WeakSet()


class QueuedAttempt(TurnScope):
    """`work` names the task in every process, and `number` counts its attempts from 1."""

    def __init__(
        self,
        queue: str,
        work: str,
        number: int,
        is_redelivery: bool = False,
        pauses: Exceptions = (),
    ) -> None:
        from monitor.model.event import RETRIED_BY

        turn = begin_attempt(work, number, is_redelivery, {RETRIED_BY: queue})
        super().__init__(queue, turn, pauses)
        self._run, self._number = turn.branch.run.name, number
        if seen.awaited_attempts.get(self._run) == number:
            del seen.awaited_attempts[self._run]
        if number > 1:
            self._announce_retry()

    def _announce_retry(self) -> None:
        """What an earlier attempt left waits for this one, which may never use that store."""
        branch = self.turn.branch
        with (core := branch.run.core).lock:
            for channel in list(_used_by_tasks):
                core.join(channel, branch)

    def leave(self) -> None:
        super().leave()
        branch = self.turn.branch
        with branch.run.core.lock:
            for channel in branch.counts:
                # A shared store makes its own events, and a fork elsewhere may take a checkpoint.
                if channel.shared_store is None and channel.on_fork is None:
                    _used_by_tasks.add(channel)

    def will_be_retried(self, delays: Iterable[float]) -> None:
        """Call it before the end, with the seconds before each retry that may follow."""
        from monitor.model.event import RETRY_WITHIN

        if upcoming := list(islice(delays, _MOST_RETRIES_COUNTED)):
            later = min(sum(upcoming[1:]), _LONGEST_WAIT_FOR_LATER_RETRIES)
            self.turn.abort_labels = {RETRY_WITHIN: str(ceil(max(upcoming[0] + later, 0)))}
            self.goes_on_elsewhere()

    def goes_on_elsewhere(self) -> None:
        """A retry or an error handler is queued, and any process may get it."""
        seen.await_attempt(self._run, self._number + 1)
