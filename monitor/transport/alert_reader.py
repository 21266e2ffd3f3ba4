"""Reads a whole topic, in no group and leaving no trace, and knows when it cannot."""

import time
from collections.abc import Callable
from typing import Self

from confluent_kafka import (
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)

from monitor.codec.avro import BadRecord, decode_alert
from monitor.errors import UserError
from monitor.model.alert import Alert
from monitor.settings import Settings
from monitor.transport.clients import ConnectionWatch, consumer_config, kafka_client, kafka_reason
from monitor.transport.topics import connect_admin, describe_topic, ensure_topics

_BATCH = 500
_PROBE_INTERVAL = 2.0
_PROBE_TIMEOUT = 4.0
_MISSING_FOR = 10.0  # a broker that is starting may not know of a topic yet
_FATAL = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNKNOWN_TOPIC,
)


class TopicReader:
    """Sees only records whose transaction committed. For one thread.

    Making one connects, creates the topic if it is missing, and raises UserError. Without
    `from_start`, it sees what is published from then on.

    A consumer is as silent about a frozen broker or a replaced topic as about a quiet one. So the
    reader also asks about the topic every few seconds.
    """

    def __init__(self, settings: Settings, topic: str, from_start: bool = False) -> None:
        self.problem: str | None = None  # why nothing can be read just now; it clears by itself
        self._settings, self._topic = settings, topic
        self._watch = ConnectionWatch(settings)
        self._partitions = ensure_topics(settings, topic)[topic]
        self._behind = set(range(self._partitions))
        self._admin, _ = connect_admin(settings)
        self._missing_since: float | None = None
        required = {
            "group.id": f"{settings.group}-reader",  # the client insists; it is never joined
            "auto.offset.reset": "earliest",
            "enable.partition.eof": True,
            "error_cb": self._watch,
        }
        self._consumer = kafka_client(Consumer, settings, consumer_config(settings, required))
        try:
            self._id = describe_topic(self._admin, topic, settings.connect_timeout).id
            self._consumer.assign([self._start(number, from_start) for number in self._behind])
        except KafkaException as error:
            self.close()
            raise self._watch.unreachable(error) from None
        self._probed_at = time.monotonic()

    def _start(self, number: int, from_start: bool) -> TopicPartition:
        # Asked for the beginning before it knows the leader, the client sleeps for half a second.
        # If offset 0 has expired, it goes to the earliest that has not.
        position = TopicPartition(self._topic, number, 0)
        if from_start:
            return position
        _, end = self._consumer.get_watermark_offsets(position, self._settings.connect_timeout)
        return TopicPartition(position.topic, number, end)

    @property
    def caught_up(self) -> bool:
        """Whether, as of the last poll, Kafka was there and had nothing more."""
        return not self._behind and self.problem is None

    def records(self, timeout: float = 0.5) -> list[Message]:
        """Waits only for the first record, or for a few seconds while Kafka does not answer.

        Raises UserError if the topic is forbidden, gone or changed. Then make a new reader.
        """
        if time.monotonic() - self._probed_at > _PROBE_INTERVAL:
            self.probe()
        first = self._consumer.poll(timeout)
        messages = () if first is None else (first, *self._consumer.consume(_BATCH, 0))
        return [message for message in messages if self._is_record(message)]

    def probe(self, timeout: float = _PROBE_TIMEOUT) -> bool:
        """Whether the topic can be read now. Raises UserError as `records` does."""
        missing_since, self._missing_since = self._missing_since, None
        try:
            now = describe_topic(self._admin, self._topic, timeout)
        except KafkaException as error:
            if error.args[0].code() not in _FATAL:
                self.problem = str(self._watch.unreachable(error))
                return False
            self._missing_since = missing_since or time.monotonic()
            self.problem = str(failure := self._failure(kafka_reason(self._settings, error)))
            if time.monotonic() - self._missing_since > _MISSING_FOR:
                raise failure from None
            return False
        finally:
            self._admin.poll(0)  # or its errors would pile up
            self._probed_at = time.monotonic()
        if now.id != self._id:
            raise self._failure("it was deleted and made again")
        if now.partitions != self._partitions:
            raise self._failure(f"it went from {self._partitions} to {now.partitions} partitions")
        self._watch.cause = None
        self.problem = None if now.has_leaders else str(self._failure("it has no leader"))
        return self.problem is None

    def _failure(self, reason: str) -> UserError:
        return UserError(f"cannot read the topic {self._topic}: {reason}")

    def _is_record(self, message: Message) -> bool:
        partition = message.partition() or 0
        if (error := message.error()) is None:
            self._behind.add(partition)
        elif error.code() == KafkaError._PARTITION_EOF:
            self._behind.discard(partition)
        elif error.code() in _FATAL or error.fatal():
            raise self._failure(kafka_reason(self._settings, error))
        return error is None

    def close(self) -> None:
        self._consumer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AlertReader(TopicReader):
    def __init__(
        self,
        settings: Settings,
        from_start: bool = False,
        on_bad_record: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__(settings, settings.alerts_topic, from_start)
        self.bad_records = 0
        self._on_bad_record = on_bad_record

    def poll(self, timeout: float = 0.5) -> list[Alert]:
        """`records`, decoded."""
        alerts = []
        for record in self.records(timeout):
            try:
                alerts.append(decode_alert(record.value()))
            except BadRecord as reason:
                self.bad_records += 1
                if self._on_bad_record:
                    place = f"partition {record.partition()}, offset {record.offset()}"
                    self._on_bad_record(f"{place}: {reason}")
        return alerts
