"""Kafka records in, outbox entries out: the engine of one partition, with no I/O."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, Message
from msgspec.structs import astuple, replace

from monitor.codec.avro import (
    BadRecord,
    DeadLetter,
    decode_events,
    decode_records,
    encode_dead_letter,
)
from monitor.engine.partition.partition import Partition
from monitor.engine.partition.reorder import by_namespace
from monitor.engine.partition.work import Work
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.model.policy import Policy
from monitor.model.text import printable
from monitor.settings import Settings
from monitor.transport.topics import partition_for
from monitor.worker.consume.clock import LogClock, Outages
from monitor.worker.health.canary import Canary, harmless
from monitor.worker.health.metrics import Metrics
from monitor.worker.persist.redis_state import Entry, Stored, Tables

log = logging.getLogger("rollwatch")

_MOST_KNOWN_NAMESPACES = 2000
_MOST_MESSAGES = 20
_NO_NAMESPACE = "(unknown)"


class _PartitionPolicy(Policy, frozen=True, kw_only=True):
    """Mutes end by the broker's time, outages included, and never cover the canary."""

    clock: LogClock
    canary_namespace: str

    def is_muted(self, rule: str, namespace: str, key: str | None, now: float) -> bool:
        return namespace != self.canary_namespace and Policy.is_muted(
            self, rule, namespace, key, now + self.clock.downtime
        )


class Shard:
    def __init__(
        self, settings: Settings, metrics: Metrics, tables: Tables, outages: Outages, stored: Stored
    ) -> None:
        self.number, self._partitions = tables.partition, tables.pin.partitions
        self.offset = stored.position.offset
        self.clock = clock = LogClock(
            settings, outages, stored.position.time, stored.position.downtime
        )
        self.canary = canary = Canary(settings, self.number, self._partitions, tables.token)
        self.loaded_at = time.monotonic()
        self.caught_up_at: float | None = None
        tables_of_policy = astuple(settings.policy)
        policy = _PartitionPolicy(*tables_of_policy, clock=clock, canary_namespace=canary.namespace)
        work, room = Work(time.perf_counter, time.thread_time), settings.memory_budget
        self.partition = Partition(settings.timing, policy, stored.rows, tables.read, room, work)
        self.entries: list[Entry] = []  # not yet saved
        self._settings, self._metrics = settings, metrics
        self._known: set[str] = set()  # namespaces that belong here
        self._is_confirmed = False  # the topic, in this batch
        self._appended: float | None = None  # the broker's time of the records at hand
        self._said: set[str] = set()

    def judge(self, records: Sequence[Message], confirm_topic: Callable[[], object]) -> int:
        """Returns the number of events. `confirm_topic` is called before a record is blamed
        for its partition, and raises if it is the topic that has changed."""
        total, received = 0, time.monotonic()
        self._is_confirmed = False
        for stamp, appended_together in groupby(records, Message.timestamp):
            now, together = self._time_of(*stamp), list(appended_together)
            if now > self.partition.now:
                self.partition.advance(now)  # first, so that the new events are in cache when held
            try:
                groups = by_namespace(decode_records(list(map(Message.value, together))))
            except BadRecord:
                groups = []
            if groups and all(self._belongs_here(group[0].namespace) for group in groups):
                total += self._arrive(groups, now)
            else:
                total += self._sift(together, now, confirm_topic)
        self.offset = (records[-1].offset() or 0) + 1
        self.clock.anchor(received)
        self._metrics.events.inc(total)
        self._collect()
        return total

    def _sift(
        self, records: Sequence[Message], now: float, confirm_topic: Callable[[], object]
    ) -> int:
        """Some are refused, and each of those keeps its place among the others."""
        arrived: list[Event] = []
        total = 0
        for record in records:
            try:
                events = decode_events(record.value())
            except BadRecord as error:
                reason, namespace = str(error), _namespace_in_key(record)
            else:
                if self._belongs_here(namespace := events[0].namespace):
                    arrived += events
                    continue
                self._is_confirmed = self._is_confirmed or bool(confirm_topic())
                reason = _misplaced(partition_for(namespace, self._partitions))
            total += self._arrive(by_namespace(arrived), now)
            arrived = []
            self._refuse(record, reason, namespace)
        return total + self._arrive(by_namespace(arrived), now)

    def _arrive(self, groups: list[list[Event]], now: float) -> int:
        canaries = sum(len(each) for each in groups if each[0].namespace == self.canary.namespace)
        return self.partition.arrive(groups, now, self._appended) - canaries

    def note_caught_up(self, moment: float) -> None:
        self.caught_up_at = moment
        if self.clock.at_silence(moment):
            self.partition.advance(self.clock.now)
            self._collect()

    def is_waiting_for_time(self, within: float = 0.0) -> bool:
        due = self.partition.next_due
        return due is not None and self.clock.would_reach(due, time.monotonic() + within)

    def skip_lost_records(self, offset: int, reason: str) -> None:
        log.warning("partition %d: %s", self.number, reason)
        self.clock.at_gap()
        self.partition.lose_events(reason, self.clock.now)
        self.offset = offset
        self._collect()

    def make_room(self, memory: float, store: float) -> Iterator[None]:
        for _ in self.partition.make_room(memory, store):
            self._collect()  # a save in between must have the alerts of what was forgotten
            yield
        self._collect()

    def _belongs_here(self, namespace: str) -> bool:
        if namespace in self._known:
            return True
        if partition_for(namespace, self._partitions) != self.number:
            return False
        if len(self._known) >= _MOST_KNOWN_NAMESPACES:
            self._known.clear()
        self._known.add(namespace)
        return True

    def _time_of(self, kind: int, milliseconds: int) -> float:
        if kind == TIMESTAMP_LOG_APPEND_TIME:
            appended = self._appended = milliseconds / 1000
        else:
            self._appended = None
            appended = time.time()  # never the producer's clock, which may be years off
            self._say_once(
                "records lack the broker's time, so a backlog may be judged differently from "
                "live traffic, and no clock is measured: set "
                "message.timestamp.type=LogAppendTime on the events topic"
            )
        return self.clock.at_record(appended)

    def _refuse(self, record: Message, reason: str, namespace: str) -> None:
        letter = DeadLetter(
            reason=reason,
            topic=self._settings.events_topic,
            partition=self.number,
            offset=record.offset() or 0,
            key=record.key(),
            value=record.value(),
            failed_at=self.clock.time,
        )
        name, value = f"{letter.topic}/{self.number}/{letter.offset}", encode_dead_letter(letter)
        entry = Entry(kind="dead_letter", key=name.encode(), value=value, headers={"id": name})
        self.entries.append(entry)
        self._say_once(f"a record went to {self._settings.dead_letter_topic}: {printable(reason)}")
        # It may have held the undo that a verdict rests on, and nobody is paged by a topic.
        origin = f"offset {letter.offset} of partition {self.number}"
        why = f"the record at {origin} went to the dead-letter topic ({reason})"
        self.partition.lose_events(why, self.clock.now, namespace)

    def _say_once(self, message: str) -> None:
        """A flood of one fault is for the metrics to show."""
        if message not in self._said and len(self._said) < _MOST_MESSAGES:
            self._said.add(message)
            log.warning("partition %d: %s", self.number, message)

    def _collect(self) -> None:
        """Call after anything that can raise alerts."""
        for alert in self.partition.take_alerts():
            self._enter(replace(alert, detected_at=alert.detected_at + self.clock.downtime))
        for trace in self.partition.take_faults():
            lines = "\n".join(printable(line, 400) for line in trace.splitlines())
            self._say_once(f"the engine failed on a namespace, which is now unverified:\n{lines}")

    def _enter(self, alert: Alert) -> None:
        if alert.namespace == self.canary.namespace:
            if self.canary.is_awaited(alert):
                self.entries.append(Entry.of(harmless(alert), "canary"))
        elif alert.event_class != "hazard" or self._settings.publish_hazards:
            self.entries.append(Entry.of(alert))
        else:
            self._metrics.alerts.labels(alert.event_class, alert.rule).inc()

    def count(self) -> None:
        """Moves what the engine has counted to the metrics."""
        metrics, stats = self._metrics, self.partition.stats
        metrics.late_events.inc(stats.late)
        metrics.repeated_events.inc(stats.repeats)
        metrics.evictions.inc(stats.evictions)
        metrics.forced_evictions.inc(stats.forced_evictions)
        metrics.engine_faults.inc(stats.faults)
        metrics.overruns.inc(stats.overruns)
        stats.late = stats.repeats = stats.faults = stats.overruns = 0
        stats.evictions = stats.forced_evictions = 0
        while stats.muted:
            rule, more = stats.muted.popitem()
            metrics.muted.labels(rule).inc(more)


def _namespace_in_key(record: Message) -> str:
    return (record.key() or b"")[:1024].decode(errors="ignore") or _NO_NAMESPACE


def _misplaced(home: int) -> str:
    return (
        f"its namespace belongs in partition {home}: key each record by its namespace, "
        "with the murmur2_random partitioner"
    )
