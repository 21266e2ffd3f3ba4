"""Waiting for the writers that a branch has read from, and passing together with them."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

from monitor.sdk.tree import BranchState

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05


def pauses(seconds: float) -> Iterator[float]:
    """How long to sleep between looks, until that much time has passed."""
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE
    while (left := deadline - time.monotonic()) > 0:
        yield min(pause, left)
        pause = min(pause * 2, _LONGEST_PAUSE)


async def aside(chore: Callable[[], object]) -> None:
    """On a thread of its own, as it may wait for the loop's pool. Cancelling does not stop it."""
    pool = ThreadPoolExecutor(1, "rollwatch")
    done = asyncio.wrap_future(pool.submit(copy_context().run, chore))
    pool.shutdown(wait=False)
    await asyncio.shield(done)


def passes_together(branches: Sequence[BranchState], awaited: Sequence[BranchState]) -> bool:
    """Whether all that they wait for are clean and waiting too, as when two read each other.

    If so, each of those is cleared, since none may now give up alone. It needs the core's lock.
    """
    group, ahead = set(branches), list(awaited)
    while ahead:
        if (writer := ahead.pop()) not in group and not writer.is_cleared:
            group.add(writer)
            if writer.standing is None:
                return False
            objection, further = writer.standing()
            if objection.alerts and not further:
                return False
            ahead += further
    for member in group:
        member.is_cleared = True
    return True
