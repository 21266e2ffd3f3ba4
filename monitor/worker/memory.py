"""Shares the budgets for memory and for Redis among a worker's partitions."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager

from monitor.engine.eviction.budget import fair_limit
from monitor.settings import Settings
from monitor.worker.shard import Shard

_REDIS_SHARE = 0.9  # of its budget: Redis spends more on small rows than we estimate
_GOAL_SHARE, _URGENT_SHARE = 0.94, 1.1
_EASY_TURN, _URGENT_TURN = 0.02, 0.2  # seconds between two batches
_REGROWTH = 0.02  # what a pass leaves cannot go yet, so the next waits for growth or for time
_LONGEST_REST = 5.0


class Budgets:
    """Makes room between batches, a namespace at a time, so that no alert waits for it."""

    def __init__(
        self,
        settings: Settings,
        partitions: int,
        reading: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        self._memory = settings.memory_budget
        self._store_for_each = settings.redis_budget * _REDIS_SHARE / partitions
        self._reading = reading
        self._pending: dict[Shard, Iterator[None]] = {}
        self._left, self._rest_until = 0.0, 0.0

    def tend(self, shards: Collection[Shard]) -> None:
        self._pending = {shard: steps for shard, steps in self._pending.items() if shard in shards}
        if not shards:
            return
        now, fullness = time.monotonic(), self._fullness(shards)
        if fullness > 1 and sum(shard.partition.weight for shard in shards) > self._memory:
            for shard in shards:
                shard.partition.drop_copies()  # which may be enough, and loses nothing
            fullness = self._fullness(shards)
        if not self._pending:
            is_resting = now < self._rest_until and fullness < self._left + _REGROWTH
            if fullness <= 1 or is_resting:
                return
            weights = [shard.partition.weight for shard in shards]
            sizes = [shard.partition.stored for shard in shards]
            memory = fair_limit(weights, self._memory * _GOAL_SHARE)
            store = fair_limit(sizes, self._store_for_each * len(shards) * _GOAL_SHARE)
            self._pending = {shard: shard.make_room(memory, store) for shard in shards}
        self._go_on(now + (_URGENT_TURN if fullness > _URGENT_SHARE else _EASY_TURN))
        if not self._pending:
            self._left, self._rest_until = self._fullness(shards), now + _LONGEST_REST

    def _fullness(self, shards: Collection[Shard]) -> float:
        weight = sum(shard.partition.weight for shard in shards)
        stored = sum(shard.partition.stored for shard in shards)
        return max(weight / self._memory, stored / (self._store_for_each * len(shards)))

    def _go_on(self, deadline: float) -> None:
        for shard, steps in list(self._pending.items()):
            with self._reading(shard.number):
                for _ in steps:
                    if time.monotonic() > deadline:
                        return
            del self._pending[shard]
