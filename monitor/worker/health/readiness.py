"""Whether the worker's silence can be trusted, and the gauges that say why not."""

import logging
import time
from collections.abc import Mapping, Sequence

from monitor.worker.consume.log_end import LogEnd
from monitor.worker.consume.membership import Membership
from monitor.worker.health.metrics import Metrics
from monitor.worker.health.troubles import Troubles
from monitor.worker.protocol import Claim, Stage
from monitor.worker.shard import Shard

log = logging.getLogger("rollwatch")

MAX_LAG = 30.0
MAX_OUTBOX_AGE = 30.0
_STALLED_AFTER = 15.0
_HUNG_AFTER = 300.0
_COUNT_SOURCES_EVERY = 5.0  # the one gauge that takes a walk through all that it counts


class Health:
    """`refresh` runs on the worker's thread; `alive` and `ready` on any."""

    def __init__(
        self,
        metrics: Metrics,
        troubles: Troubles,
        membership: Membership,
        claims: Mapping[int, Claim],
        ends: Sequence[LogEnd],
    ) -> None:
        self._metrics, self._troubles, self._membership = metrics, troubles, membership
        self._claims, self._ends = claims, ends
        self._problems = ["starting"]
        self._refreshed_at = self._count_sources_at = time.monotonic()
        metrics.ready.set_function(lambda: self.ready()[0])

    def alive(self) -> tuple[bool, object]:
        """An outage leaves this true, since a restart would not end it."""
        is_alive = time.monotonic() - self._refreshed_at < _HUNG_AFTER
        return is_alive, "ok" if is_alive else "the worker is hung"

    def ready(self) -> tuple[bool, object]:
        problems = self._problems
        if time.monotonic() - self._refreshed_at > _STALLED_AFTER:
            problems = ["the worker has stalled", *problems]
        return not problems, {"ready": not problems, "problems": problems}

    def problem_of(self, claim: Claim) -> str | None:
        return next(iter(self._troubles.all()), None) or _own_problem(claim)

    def refresh(self) -> None:
        problems = self._troubles.all()
        if not self._membership.has_joined:
            problems.append("not in the consumer group")
        for number in sorted(self._membership.partitions):
            claim = self._claims.get(number)
            if problem := (_own_problem(claim) if claim else "not loaded yet"):
                problems.append(f"partition {number}: {problem}")
        if self._problems and not problems:
            log.info("ready, with %d of %d partitions", len(self._claims), len(self._ends))
        elif problems and not self._problems and not self._troubles.all():
            log.info("not ready: %s", problems[0])
        self._set_gauges()
        self._problems, self._refreshed_at = problems, time.monotonic()

    def _set_gauges(self) -> None:
        metrics, claims = self._metrics, self._claims.values()
        shards = [claim.shard for claim in claims]
        for shard in shards:
            shard.count()
            label = str(shard.number)
            metrics.lag.labels(label).set(max(0, self._ends[shard.number].offset - shard.offset))
            metrics.lag_seconds.labels(label).set(_lag_seconds(shard))
        metrics.partitions.set(len(self._membership.partitions))
        metrics.open_branches.set(sum(shard.partition.stats.open_branches for shard in shards))
        if (now := time.monotonic()) >= self._count_sources_at:
            self._count_sources_at = now + _COUNT_SOURCES_EVERY
            metrics.sources.set(sum(s.partition.sources.reporting(s.clock.now) for s in shards))
        metrics.held_events.set(sum(shard.partition.held for shard in shards))
        metrics.waiting_namespaces.set(sum(shard.partition.behind for shard in shards))
        metrics.state_bytes.set(sum(shard.partition.weight for shard in shards))
        metrics.stored_bytes.set(sum(shard.partition.stored for shard in shards))
        for index, place in enumerate(("memory", "redis")):
            metrics.namespaces.labels(place).set(sum(s.partition.namespaces[index] for s in shards))
        metrics.outbox_entries.set(sum(claim.unpublished for claim in claims))
        metrics.outbox_age.set(max(map(_outbox_age, claims), default=0))


def _lag_seconds(shard: Shard) -> float:
    return time.monotonic() - (shard.caught_up_at or shard.loaded_at)


def _outbox_age(claim: Claim) -> float:
    return max(0.0, time.time() - claim.outbox[0].created) if claim.outbox else 0.0


def _own_problem(claim: Claim) -> str | None:
    shard = claim.shard
    if claim.stage == Stage.CLAIMED:
        return "waiting for Kafka to say what has been published"
    if shard.caught_up_at is None:
        return "catching up with the log"
    if (lag := _lag_seconds(shard)) > MAX_LAG:
        return f"{lag:.0f} s behind the log"
    if (age := _outbox_age(claim)) > MAX_OUTBOX_AGE:
        return f"an alert has waited {age:.0f} s to be published"
    if shard.canary.is_overdue(time.monotonic()):
        return "the canary has not come back"
    return None
