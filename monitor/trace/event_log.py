"""Reads stretches of the events topic, in no group and leaving no trace."""

import time
from collections.abc import Iterator
from typing import Self

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)

from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.clients import consumer_config, kafka_client, kafka_reason
from monitor.transport.topics import connect_admin, describe_topic

Offsets = dict[int, int]  # by partition


class EventLog:
    """The topic as it was when this was made. Leaving it turns Kafka's errors into UserError."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._topic = topic = settings.events_topic
        self._answers: dict[int, Offsets] = {}
        admin, cluster = connect_admin(settings)
        if topic not in cluster.topics:
            raise UserError(f"there is no topic {topic}, or this user may not read it")
        self.partitions = list(cluster.topics[topic].partitions)
        required = {"group.id": f"{settings.group}-reader", "enable.partition.eof": True}
        self._consumer = kafka_client(Consumer, settings, consumer_config(settings, required))
        try:
            self.id = describe_topic(admin, topic, settings.connect_timeout).id
            self.first, self.end = self._ask(OFFSET_BEGINNING), self._ask(OFFSET_END)
        except KafkaException as error:
            self.__exit__(None, error)

    def offsets_at(self, moment: float) -> Offsets:
        """Of the first records from then on."""
        when = round(max(moment, 0) * 1000)
        if when not in self._answers:
            self._answers[when] = self._ask(when)
        found = self._answers[when]
        return {n: end if found[n] < 0 else min(found[n], end) for n, end in self.end.items()}

    def read(self, starts: Offsets, ends: Offsets) -> Iterator[Message]:
        left = {number for number, start in starts.items() if start < ends[number]}
        self._consumer.assign([TopicPartition(self._topic, n, starts[n]) for n in left])
        heard_at = time.monotonic()
        while left:
            if (first := self._consumer.poll(0.25)) is None:
                if time.monotonic() - heard_at > 3 * self._settings.connect_timeout:
                    raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
                continue
            for message in (first, *self._consumer.consume(1000, 0)):
                number, error = message.partition() or 0, message.error()
                if error is not None and error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                offset = message.offset() or 0
                if number in left and error is None and offset < ends[number]:
                    yield message
                if number in left and offset + (error is None) >= ends[number]:
                    left.remove(number)
                    self._consumer.incremental_unassign([TopicPartition(self._topic, number)])
            heard_at = time.monotonic()

    def _ask(self, when: int) -> Offsets:
        asked = [TopicPartition(self._topic, number, when) for number in self.partitions]
        found = self._consumer.offsets_for_times(asked, self._settings.connect_timeout)
        if error := next((each.error for each in found if each.error), None):
            raise KafkaException(error)
        return {each.partition: each.offset for each in found}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: object, *_: object) -> None:
        self._consumer.close()
        if isinstance(error, KafkaException):
            reason = kafka_reason(self._settings, error)
            raise UserError(f"cannot read the topic {self._topic}: {reason}") from None
