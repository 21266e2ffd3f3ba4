"""Shares a worker's memory budget among its partitions."""

import time
from collections.abc import Collection, Iterable, Iterator
from weakref import WeakKeyDictionary

from monitor.stream.shard import Shard

_EASY_SHARE = 0.9  # above it, forgetting starts, so that the budget itself is seldom reached
_REGROWTH = 1.05  # what is left after a pass cannot be forgotten yet, so looking again must wait
_SECONDS_A_TURN = 0.005
_SECONDS_AN_EVENT = 30e-6  # several times what it takes to forget one


class MemoryBudget:
    """Forgets between batches, a little at a time, so that no alert waits for it.

    Only if that does not keep state within the budget does the worker stop to forget.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._allowance = 0.0
        self._current: tuple[Shard, Iterator[None]] | None = None
        self._floors: WeakKeyDictionary[Shard, int] = WeakKeyDictionary()

    def note_intake(self, events: int) -> None:
        self._allowance = events * _SECONDS_AN_EVENT

    def tend(self, shards: Collection[Shard]) -> None:
        weights = {shard: shard.partition.weight for shard in shards}
        total, easy = sum(weights.values()), int(self._limit * _EASY_SHARE)
        if total > self._limit:
            self._current = None
            limit = fair_limit(weights.values(), easy)
            for shard in shards:
                shard.shrink(limit)
            self._floors.clear()
        elif total > easy and self._current is None:
            self._start(weights, fair_limit(weights.values(), easy))
        if self._current is not None and self._current[0] not in weights:
            self._current = None
        if self._current is not None:
            self._go_on(*self._current)
        self._allowance = 0.0

    def _start(self, weights: dict[Shard, int], limit: int) -> None:
        for shard in sorted(weights, key=weights.__getitem__, reverse=True):
            if weights[shard] > max(limit, self._floors.get(shard, 0) * _REGROWTH):
                self._current = (shard, shard.shrink_gradually(limit))
                return

    def _go_on(self, shard: Shard, slices: Iterator[None]) -> None:
        deadline = time.monotonic() + _SECONDS_A_TURN + self._allowance
        for _ in slices:
            if time.monotonic() > deadline:
                return
        self._current, self._floors[shard] = None, shard.partition.weight


def fair_limit(weights: Iterable[int], budget: int) -> int:
    """The highest limit on each that brings the sum within budget: the heaviest give way first."""
    remaining = sorted(weights, reverse=True)
    while len(remaining) > 1 and remaining[-1] * len(remaining) <= budget:
        budget -= remaining.pop()
    return budget // len(remaining)
