"""How an alert gets from a partition's engine to the alerts topic exactly once.

1. Claim. A token in Redis shuts out the last owner, and its rows, offset and outbox are loaded.
2. Ask. Kafka's receipt names the last entry that was published. Only then is the log read.
3. Save. Changed rows, the offset and new entries go to Redis together, or not at all.
4. Publish. Saved entries go to Kafka in one transaction with the receipt for them.
5. Trim. What a receipt covers leaves the outbox in Redis.

A crash before 3 judges the same events again, and one after it finds the entries in the outbox,
where the receipt tells which have gone out. A failed transaction goes back to 2.
"""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from enum import Enum, auto
from itertools import count
from typing import Any

from monitor.engine.store.tables import StoreFailed
from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.receipts import Receipt
from monitor.transport.redis_clients import REDIS_ERRORS, redis_reason
from monitor.worker.health.metrics import Metrics
from monitor.worker.health.troubles import Troubles
from monitor.worker.persist.redis_state import ClaimLost, Entry, Position, Save, Stored, Tables
from monitor.worker.publish.publisher import Parcel, Publisher, PublishingFailed
from monitor.worker.shard import Shard

log = logging.getLogger("rollwatch")

_REPORT_INTERVAL = 5.0
_IDLE_SAVE_INTERVAL = 5.0
_SHORTEST_SAVE_INTERVAL = 0.03
_SAVING_PER_TURN = 0.015  # a third of what a full batch takes
_CURRENT_WITHIN = 2.0
_TIME_MARGIN = 5.0  # an alert raised again can be a little later than it first was
_MOST_WAITING_ENTRIES, _MOST_WAITING_BYTES = 5000, 8 * 2**20
_MOST_ENTRIES = 500  # from one partition in one transaction
_REDIS_RETRY = 1.0  # also time enough to hear that a partition has gone to another worker
_KAFKA_RETRY = 0.25
_QUIET_FAILURES = 2  # a rebalance fails a transaction or two


class Stage(Enum):
    """What is known of a partition's outbox."""

    CLAIMED = auto()  # Kafka has yet to say what earlier owners published
    KNOWN = auto()  # none of it is published
    PUBLISHING = auto()
    IN_DOUBT = auto()  # a transaction failed, and may have committed all the same


class Link(Enum):
    """The publisher's connection to Kafka."""

    DISCONNECTED = auto()
    CONNECTED = auto()
    BROKEN = auto()  # by an outage, which may have left a transaction open
    RECOVERING = auto()


class Claim:
    """A partition while this worker holds it. Making one is step 1, and can raise ClaimLost."""

    def __init__(self, tables: Tables, new_shard: Callable[[Stored], Shard]) -> None:
        self.tables, self.number = tables, tables.partition
        stored = tables.claim()
        try:
            self.shard = new_shard(stored)
        except Exception as error:
            if isinstance(error, StoreFailed) and not error.is_torn:
                raise ClaimLost(str(error)) from None
            log.warning("partition %d: unreadable rows (%s)", self.number, type(error).__name__)
            self.shard = new_shard(stored := tables.claim(discard=True))
        self.stage, self.receipt = Stage.CLAIMED, Receipt()
        self.saved, self.saved_at = stored.position, time.monotonic()
        self.outbox = stored.outbox  # saved, and not known to be published
        self.unconfirmed: Save | None = None  # sent to Redis, which did not answer
        self.was_torn, self.needs_trim = stored.was_torn, False
        self.old_ground = (0, 0.0)  # in a rebuild, the offset and time once reached
        self._cursors = (f"{tables.token}-{number}" for number in count())

    @property
    def reached(self) -> tuple[int, float]:
        return self.saved.offset, self.saved.time

    @property
    def unpublished(self) -> int:
        unconfirmed = self.unconfirmed.entries if self.unconfirmed else ()
        return len(self.shard.entries) + len(unconfirmed) + len(self.outbox)

    @property
    def may_read(self) -> bool:
        has_room = len(self.outbox) < _MOST_WAITING_ENTRIES and (
            sum(len(entry.value) for entry in self.outbox) < _MOST_WAITING_BYTES
        )
        return has_room and self.stage != Stage.CLAIMED

    def save(self) -> Save:
        """Step 3. Raises ClaimLost, or REDIS_ERRORS, after which it sends the same save again."""
        if self.unconfirmed is None:
            shard, (old_offset, old_time) = self.shard, self.old_ground
            entries, shard.entries = shard.entries, []
            again = old_time > 0 and self.reached < (old_offset, old_time + _TIME_MARGIN)
            for entry in entries:
                entry.cursor, entry.maybe_published = next(self._cursors), again
            position = Position(shard.offset, shard.clock.time, shard.clock.downtime)
            self.unconfirmed = self.tables.prepare(
                position, shard.partition.take_changes(), entries
            )
        self.tables.save(save := self.unconfirmed)
        self.unconfirmed, self.saved, self.saved_at = None, save.position, time.monotonic()
        self.outbox += save.entries
        return save

    def accept(self, receipt: Receipt) -> None:
        """The end of steps 2 and 4."""
        self.stage, self.receipt = Stage.KNOWN, receipt
        for index, entry in enumerate(self.outbox):
            if entry.cursor == receipt.cursor:
                del self.outbox[: index + 1]
                self.needs_trim = True
                break


class Protocol:
    """Blocks only on Redis. Kafka is asked and told on other threads."""

    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        troubles: Troubles,
        publisher: Publisher,
        claim: Callable[[int], Claim],
        on_drop: Callable[[int], None],
        new_thread: Callable[[], Executor] = lambda: ThreadPoolExecutor(1),
    ) -> None:
        self.claims: dict[int, Claim] = {}
        self.link = Link.DISCONNECTED
        self._settings, self._metrics, self._troubles = settings, metrics, troubles
        self._publisher, self._new_claim, self._on_drop = publisher, claim, on_drop
        self._asking, self._publishing = new_thread(), new_thread()
        self._inquiry: tuple[Future[dict[int, Receipt]], list[Claim]] | None = None
        self._transaction: tuple[Future[list[Entry]], dict[Claim, Parcel]] | None = None
        self._failures = 0
        self._claim_at = self._redis_at = self._kafka_at = self._report_at = 0.0

    @property
    def is_stalled(self) -> bool:
        return "Redis" in self._troubles

    @property
    def is_publishing(self) -> bool:
        return self._transaction is not None

    def report_soon(self) -> None:
        self._report_at = 0.0

    def close(self) -> None:
        self._asking.shutdown()
        self._publishing.shutdown()

    def tend_redis(self, assigned: Collection[int], save_all: bool = False) -> None:
        """Steps 1, 3 and 5."""
        if time.monotonic() < self._redis_at:
            return
        was_stalled = self.is_stalled
        try:
            self._claim_next(assigned)
            self._save_those_due(save_all or was_stalled)
            for claim in self.claims.values():
                if claim.needs_trim:
                    claim.tables.trim(keep=len(claim.outbox))
                    claim.needs_trim = False
        except REDIS_ERRORS as error:
            self._redis_at = time.monotonic() + _REDIS_RETRY
            reason = redis_reason(self._settings, error)
            self._troubles.report("Redis", f"cannot use Redis: {reason}")
            return
        # A full Redis still gives a partition out; only a save shows that it has room.
        if was_stalled and (self.claims or not assigned):
            self._troubles.clear("Redis")

    def tend_kafka(self, member: Callable[[], Any], problem: Callable[[Claim], str | None]) -> None:
        """Steps 2 and 4. `member` proves this worker's place in the group, or gives None."""
        if self._transaction is not None and self._transaction[0].done():
            self._end_transaction(*self._transaction)
        if self._inquiry is not None and self._inquiry[0].done():
            self._take_receipts(*self._inquiry)
        if time.monotonic() < self._kafka_at:
            return
        if self.link == Link.BROKEN:
            if self._transaction is None and (proof := member()) is not None:
                self.link = Link.RECOVERING
                self._transaction = self._publishing.submit(self._publisher.recover, proof), {}
        elif self.link != Link.RECOVERING:
            if self._inquiry is None:
                self._ask_for_receipts()
            if self._transaction is None:
                self._begin_transaction(member, problem)

    def _claim_next(self, assigned: Collection[int]) -> None:
        """One at a time, so that the partitions already here are not kept waiting."""
        now = time.monotonic()
        if len(self.claims) == len(assigned) or now < self._claim_at:
            return
        number = min(each for each in assigned if each not in self.claims)
        try:
            claim = self.claims[number] = self._new_claim(number)
        except ClaimLost:
            self._claim_at = time.monotonic() + _REDIS_RETRY
            return
        took, offset = time.monotonic() - now, claim.saved.offset
        log.info("partition %d: taken over at offset %d in %.3f s", number, offset, took)

    def _ask_for_receipts(self) -> None:
        # A receipt read while our own transaction is under way could be out of date at once.
        under_way = {claim.number for claim in self._transaction[1]} if self._transaction else ()
        unknown = [
            claim
            for number, claim in self.claims.items()
            if claim.stage in (Stage.CLAIMED, Stage.IN_DOUBT) and number not in under_way
        ]
        if unknown:
            numbers = [claim.number for claim in unknown]
            self._inquiry = self._asking.submit(self._publisher.receipts, numbers), unknown

    def _take_receipts(self, answer: Future[dict[int, Receipt]], claims: list[Claim]) -> None:
        self._inquiry = None
        try:
            receipts = answer.result()
        except UserError as error:
            self._kafka_at = time.monotonic() + _KAFKA_RETRY
            self._troubles.report("reading offsets", str(error), lasts=15)
            self.link = Link.BROKEN  # a transaction of our own may be in the way
            return
        self._troubles.clear("reading offsets")
        self._publishing.submit(self._publisher.forget_published)  # another may have published
        for claim in claims:
            receipt = receipts[claim.number]
            is_behind = claim.was_torn or claim.reached < (receipt.offset, receipt.time)
            if claim.stage == Stage.CLAIMED and is_behind:
                self._rebuild(claim, receipt)
            claim.accept(receipt)

    def _rebuild(self, claim: Claim, receipt: Receipt) -> None:
        """Up to where the receipt was written, each alert may have gone out already."""
        state = "torn" if claim.was_torn else "missing or out of date"
        message = "partition %d: its state in Redis is %s; rebuilding from offset %d of the log"
        log.warning(message, claim.number, state, claim.saved.offset)
        self._metrics.rebuilds.inc()
        claim.old_ground = (receipt.offset, receipt.time)
        for entry in claim.outbox:
            entry.maybe_published = True

    def _save_those_due(self, everything: bool) -> None:
        """Alerts first. The others take turns, so that together they never hold one up."""
        now = time.monotonic()
        dues = ((0 if everything else self._save_due(c, now), n) for n, c in self.claims.items())
        for due, number in sorted(dues):
            if due > now or (due and time.monotonic() - now > _SAVING_PER_TURN):
                return
            try:
                save = self.claims[number].save()
            except ClaimLost as how:
                log.warning("partition %d: %s; loading it again", number, how)
                self._claim_at = time.monotonic() + _REDIS_RETRY
                self._drop(number)
            else:
                self._metrics.count_save(save.rows, save.size)

    def _save_due(self, claim: Claim, now: float) -> float:
        """0 is at once, ahead of anything that is merely due."""
        shard = claim.shard
        if shard.entries:
            # Behind the log, an alert is late already, and fewer saves catch up sooner.
            is_current = now - (shard.caught_up_at or 0) < _CURRENT_WITHIN
            if is_current and now - claim.saved_at >= _SHORTEST_SAVE_INTERVAL:
                return 0
        elif shard.offset == claim.saved.offset:
            return claim.saved_at + _IDLE_SAVE_INTERVAL  # to find out whether Redis still has it
        return claim.saved_at + self._settings.save_interval

    def _begin_transaction(
        self, member: Callable[[], Any], problem: Callable[[Claim], str | None]
    ) -> None:
        claims = [claim for claim in self.claims.values() if claim.stage == Stage.KNOWN]
        if claims and time.monotonic() >= self._report_at:
            self._report_at = time.monotonic() + _REPORT_INTERVAL
        else:
            claims = [claim for claim in claims if claim.outbox]
        proof = member() if claims else None
        if proof is None and self.link == Link.CONNECTED:
            return
        parcels = {}
        for claim in claims if proof is not None else ():  # with none, it only connects
            entries = claim.outbox[:_MOST_ENTRIES]
            offset, log_time = max(claim.reached, claim.old_ground)
            receipt = Receipt(
                cursor=entries[-1].cursor if entries else claim.receipt.cursor,
                offset=offset,
                time=log_time,
                reported_at=time.time(),
                problem=problem(claim),
                alerts_topic=self._settings.alerts_topic,
            )
            parcels[claim] = Parcel(claim.number, claim.saved.offset, entries, receipt)
            claim.stage = Stage.PUBLISHING
        job = self._publishing.submit(self._publisher.publish, list(parcels.values()), proof)
        self._transaction = job, parcels

    def _end_transaction(self, job: Future[list[Entry]], parcels: dict[Claim, Parcel]) -> None:
        self._transaction = None
        try:
            published = job.result()
        except PublishingFailed as error:
            for claim in parcels:
                claim.stage = Stage.IN_DOUBT
            is_sound = error.is_rebalance and self.link in (Link.CONNECTED, Link.DISCONNECTED)
            self.link = Link.DISCONNECTED if is_sound else Link.BROKEN
            self._failures += 1
            self._kafka_at = time.monotonic() + min(self._failures * _KAFKA_RETRY, 2)
            self.report_soon()
            if self._failures > _QUIET_FAILURES:
                self._troubles.report("publishing", f"cannot publish alerts: {error}")
            return
        if self.link != Link.BROKEN:
            self.link = Link.CONNECTED
        if parcels or not self.claims:
            self._failures = 0
            self._troubles.clear("publishing")
        for claim, parcel in parcels.items():
            claim.accept(parcel.receipt)
            if any(entry.kind == "canary" for entry in parcel.entries):
                trip = claim.shard.canary.note_return(time.monotonic())
                self._metrics.count_canary(claim.number, trip)
        for entry in published:
            self._count(entry)

    def _count(self, entry: Entry) -> None:
        if entry.kind == "dead_letter":
            self._metrics.dead_letters.inc()
        elif entry.kind == "alert":
            headers = entry.headers
            self._metrics.alerts.labels(headers["event_class"], headers["rule"]).inc()
            if entry.frontier:
                self._metrics.frontier.observe(entry.frontier)
            log.info("published %s %s %s", headers["event_class"], headers["rule"], headers["id"])

    def hand_over(self, number: int) -> None:
        """The save only spares the next owner some reading, so it may fail."""
        if number in self.claims:
            if not self.is_stalled:
                with suppress(ClaimLost, *REDIS_ERRORS):
                    self.claims[number].save()
            self._drop(number)
            log.info("partition %d: given up", number)

    @contextmanager
    def reading(self, number: int) -> Iterator[None]:
        """Around anything that judges. A failed reading leaves the partition half changed."""
        try:
            yield
        except StoreFailed as error:
            log.warning("partition %d: %s; loading it again", number, error)
            if error.is_torn:
                with suppress(*REDIS_ERRORS):  # the next owner comes upon the same row
                    self.claims[number].tables.condemn()
            self._claim_at = time.monotonic() + _REDIS_RETRY
            self._drop(number)

    def _drop(self, number: int) -> None:
        self.claims.pop(number).shard.count()
        self._metrics.forget_partition(number)
        self._on_drop(number)
