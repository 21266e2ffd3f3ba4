"""The worker's steps. They all run on one thread, in the order that `app` calls them."""

import time
from functools import partial

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.clients import (
    client_config,
    kafka_client,
    kafka_reason,
)
from monitor.transport.redis_clients import (
    REDIS_ERRORS,
    connect_redis,
    drop_connections,
    redis_reason,
    refuse_unsafe_redis,
)
from monitor.transport.roster import RosterPublisher
from monitor.transport.topics import ensure_topics
from monitor.worker.consume.intake import Batch, Intake
from monitor.worker.consume.log_end import Blockage, LogEnd
from monitor.worker.consume.membership import Membership
from monitor.worker.consume.prober import PROBE_TIMEOUT, QUICK_METADATA, Prober
from monitor.worker.consume.topic_identity import TopicWatch
from monitor.worker.health.canary import CanarySender
from monitor.worker.health.metrics import Metrics
from monitor.worker.health.readiness import Health
from monitor.worker.health.troubles import Troubles
from monitor.worker.memory import Budgets
from monitor.worker.persist.redis_state import Tables, refuse_foreign_state
from monitor.worker.protocol import Claim, Link, Protocol, Stage
from monitor.worker.publish.publisher import Publisher
from monitor.worker.shard import Shard

_LONGEST_TRANSACTION = 40.0  # Kafka aborts a dead worker's within 20 s
_LAST_PUBLICATION = 5.0  # seconds that a stopping worker waits for its outbox


class Worker:
    """Making one connects to Kafka and Redis, and raises UserError if either will not do."""

    def __init__(self, settings: Settings) -> None:
        settings.need_kafka()
        redis = connect_redis(settings)
        alert_partitions = range(ensure_topics(settings)[settings.alerts_topic])
        admin = kafka_client(AdminClient, settings, client_config(settings, {}, QUICK_METADATA))
        self.topic = TopicWatch(admin, settings)
        pin = self.topic.pin
        try:
            refuse_unsafe_redis(redis)
            for partition in range(pin.partitions):
                refuse_foreign_state(redis, settings, pin, partition)
        except REDIS_ERRORS as error:
            raise UserError(f"cannot use Redis: {redis_reason(settings, error)}") from None

        self.metrics = metrics = Metrics()
        self._settings, self._admin = settings, admin
        self._troubles = troubles = Troubles()
        self._probers = probers = Prober(settings), Prober(settings, committed=True)
        self._ends = [LogEnd(probers[0], settings.events_topic, n) for n in range(pin.partitions)]
        self._blockages = [Blockage(*probers, settings.alerts_topic, n) for n in alert_partitions]
        self._intake = Intake(settings)
        self._canaries = CanarySender(settings)
        self._roster = RosterPublisher(settings)
        self._redis = redis
        self._protocol = protocol = Protocol(
            settings, metrics, troubles, Publisher(settings), self._claim, self._intake.stop
        )
        self._claims = protocol.claims
        self._budgets = Budgets(settings, pin.partitions, protocol.reading)
        self._membership = Membership(settings, on_revoke=protocol.hand_over)
        self.health = Health(metrics, troubles, self._membership, self._claims, self._ends)

    def _claim(self, number: int) -> Claim:
        tables = Tables(self._redis, self._settings, self.topic.pin, number)
        outages = self._ends[number].outages
        return Claim(tables, partial(Shard, self._settings, self.metrics, tables, outages))

    def fetch(self) -> Batch:
        """Blocks for a moment if there is nothing to read."""
        claims, can_save = self._claims, not self._protocol.is_stalled
        self._intake.read_only(
            {n: claim.shard.offset for n, claim in claims.items() if can_save and claim.may_read}
        )
        if any(self._ends[n].is_urgent for n in claims) or (
            can_save and len(claims) < len(self._membership.partitions)
        ):
            return self._intake.fetch(0.003)
        is_waiting = self._protocol.is_publishing or any(
            claim.unpublished or claim.shard.is_waiting_for_time(0.1) for claim in claims.values()
        )
        return self._intake.fetch(0.02 if is_waiting else 0.1)

    def judge(self, batch: Batch) -> None:
        if batch.records:
            self._troubles.clear("reading")
            records = events = 0
            for number, received in batch.records.items():
                records += len(received)
                with self._protocol.reading(number):
                    events += self._claims[number].shard.judge(received, self.topic.confirm)
            self._intake.note_yield(records, events)
        for partition, error in batch.errors:
            if error.code() == KafkaError._AUTO_OFFSET_RESET and partition in self._claims:
                with self._protocol.reading(partition):
                    self._skip_lost_records(self._claims[partition].shard)
            else:
                self._note_reading_error(error)

    def _note_reading_error(self, error: KafkaError) -> None:
        reason = kafka_reason(self._settings, error)
        if error.fatal():
            raise UserError(f"Kafka has shut this worker out: {reason}")
        self._troubles.report("reading", f"cannot read the events topic: {reason}", lasts=10)

    def _skip_lost_records(self, shard: Shard) -> None:
        self._intake.stop(shard.number)  # whatever happens here, reading starts again
        try:
            first, end = self._intake.extent(shard.number, PROBE_TIMEOUT)
        except KafkaException:
            return
        if not self.topic.confirm():
            return
        where = f"of partition {shard.number} of the events topic"
        if shard.offset < first:
            self.metrics.expired_records.inc(first - shard.offset)
            lost = f"offsets {shard.offset} to {first - 1} {where}"
            shard.skip_lost_records(first, f"Kafka dropped {lost} before they were judged")
        else:
            reason = f"Kafka lost records before offset {shard.offset} {where}"
            shard.skip_lost_records(min(shard.offset, end), reason)

    def tend(self) -> None:
        """What follows each batch, or each wait for one."""
        if error := self._membership.poll():
            self._note_reading_error(error)
        assigned = self._membership.partitions
        if assigned and max(assigned) >= len(self._ends):
            self.topic.confirm()  # partitions were added, so this raises
            return
        for claim in list(self._claims.values()):
            self._ends[claim.number].collect()
            # Without Redis, time waits: a timer may have to wake a namespace.
            if claim.stage != Stage.CLAIMED and not self._protocol.is_stalled:
                with self._protocol.reading(claim.number):
                    self._follow_silence(claim.shard)
        if not self._protocol.is_stalled:
            self._budgets.tend([claim.shard for claim in self._claims.values()])
        self._protocol.tend_redis(assigned)
        if self._protocol.is_stalled:
            drop_connections(self._redis)
        self._protocol.tend_kafka(self._membership.proof, self.health.problem_of)

    def _follow_silence(self, shard: Shard) -> None:
        """Lets time pass where Kafka has confirmed that no record is waiting."""
        end = self._ends[shard.number]
        if end.has_answers:
            if shard.offset < end.offset:
                shard.offset = max(shard.offset, self._intake.position(shard.number))
            if (moment := end.caught_up_at(shard.offset)) is not None:
                if shard.caught_up_at is None:
                    self._protocol.report_soon()
                shard.note_caught_up(moment)
        if shard.offset >= end.offset and shard.is_waiting_for_time():
            end.ask(unless_within=0.02, urgent=True)

    def check_kafka(self) -> None:
        self._admin.poll(0)
        self.topic.check()
        for number, end in enumerate(self._ends):
            end.collect()
            # The others' partitions too: one may come here after an outage that we must know of.
            end.ask(unless_within=1.0 if number in self._claims else 3.0)
        relevant = [self._ends[number] for number in self._claims] or self._ends
        error = next((end.error for end in relevant if end.error), None)
        if (error is not None) != ("Kafka" in self._troubles):
            self._protocol.link = Link.BROKEN  # at its start and at its end
        if error is None:
            self._troubles.clear("Kafka")
        else:
            problem = f"at {self._settings.kafka}: {kafka_reason(self._settings, error)}"
            self._troubles.report("Kafka", f"cannot reach Kafka {problem}")

    def check_alerts_topic(self) -> None:
        if sum(each.has_lasted(_LONGEST_TRANSACTION) for each in self._blockages):
            self._troubles.report(
                "the alerts topic",
                f"an open transaction hides new alerts on {self._settings.alerts_topic} from its "
                "readers; run rollwatch doctor",
            )
        else:
            self._troubles.clear("the alerts topic")

    def send_canaries(self) -> None:
        now = time.monotonic()
        for number, claim in self._claims.items():
            shard = claim.shard
            is_current = shard.caught_up_at is not None and now - shard.caught_up_at < 10
            if is_current and not self._protocol.is_stalled and (run := shard.canary.next_run(now)):
                self._canaries.send(number, shard.canary.namespace, run)

    def send_roster(self) -> None:
        for number, claim in self._claims.items():
            if claim.stage != Stage.CLAIMED and self._roster.is_due(number):
                shard = claim.shard
                self._roster.send(number, shard.partition.sources.listing(shard.clock.now))

    def finish(self) -> None:
        """Saves, and publishes what it can. The next owner would do the rest."""
        protocol, claims = self._protocol, self._claims
        protocol.tend_redis(list(claims), save_all=True)
        protocol.report_soon()
        deadline = time.monotonic() + _LAST_PUBLICATION
        while time.monotonic() < deadline and "Kafka" not in self._troubles:
            protocol.tend_kafka(self._membership.proof, lambda claim: "the worker has stopped")
            if not protocol.is_publishing and not any(each.outbox for each in claims.values()):
                break
            time.sleep(0.01)
        protocol.tend_redis(list(claims))

    def close(self) -> None:
        """Can block for as long as Kafka is down."""
        self._claims.clear()
        self._canaries.close()
        self._roster.close()
        self._intake.close()
        self._membership.close()
        self._protocol.close()
        for prober in self._probers:
            prober.close()
