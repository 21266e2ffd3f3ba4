"""Reads the events topic, from exactly the offsets that it is told."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from monitor.settings import Settings
from monitor.transport.clients import client_config, consumer_config, kafka_client

# An alert waits for the rest of its batch, but each batch has a fixed cost.
_EVENTS_PER_BATCH = 3000
_GATHER = 0.02  # seconds; under load, this much latency buys large batches
# librdkafka's own limits let the records waiting in it outweigh the memory budget.
_PREFETCH = {
    "queued.max.messages.kbytes": 8192,
    "queued.min.messages": 30_000,
    "fetch.max.bytes": 2 * 2**20,
    "max.partition.fetch.bytes": 256 * 2**10,
}


class Batch(NamedTuple):
    records: dict[int, list[Message]]  # by partition
    errors: list[tuple[int | None, KafkaError]]


class Intake:
    def __init__(self, settings: Settings) -> None:
        self._topic = settings.events_topic
        config = client_config(settings, _PREFETCH, {}) | consumer_config(settings)
        self._consumer = kafka_client(Consumer, settings, config)
        self._reading: set[int] = set()
        self._batch_size = 16
        self._is_flowing = False

    def read_only(self, offsets: Mapping[int, int]) -> None:
        """Reads these partitions and no others. Those not being read start at their offsets."""
        if offsets.keys() == self._reading:
            return
        for partition in self._reading - offsets.keys():
            self.stop(partition)
        if new := offsets.keys() - self._reading:
            self._consumer.incremental_assign(
                [TopicPartition(self._topic, each, offsets[each]) for each in new]
            )
            self._reading |= new

    def stop(self, partition: int) -> None:
        """Also drops what was fetched of it and not yet returned."""
        if partition in self._reading:
            self._reading.remove(partition)
            self._consumer.incremental_unassign([TopicPartition(self._topic, partition)])

    def fetch(self, timeout: float) -> Batch:
        """Blocks for at most `timeout`."""
        consumer = self._consumer
        if self._is_flowing:
            messages = consumer.consume(self._batch_size, min(timeout, _GATHER))
        elif (first := consumer.poll(timeout)) is not None:
            messages = [first, *consumer.consume(self._batch_size, 0)]
        else:
            messages = []
        self._is_flowing = len(messages) > 1
        batch = Batch(defaultdict(list), [])
        if any(map(Message.error, messages)):
            batch.errors.extend((m.partition(), error) for m in messages if (error := m.error()))
            messages = [message for message in messages if message.error() is None]
        for partition, records in groupby(messages, Message.partition):
            batch.records[partition] += records  # type: ignore[index]
        return batch

    def note_yield(self, records: int, events: int) -> None:
        """Keeps a batch to about the same work, however many events a record holds."""
        fitting = _EVENTS_PER_BATCH * records // max(events, records)
        self._batch_size = max(1, min(fitting, 2 * self._batch_size))

    def position(self, partition: int) -> int:
        """Unlike the last record's offset, this is past markers and aborted transactions."""
        if partition not in self._reading:
            return -1
        return self._consumer.position([TopicPartition(self._topic, partition)])[0].offset

    def extent(self, partition: int, timeout: float) -> tuple[int, int]:
        """The first offset that Kafka holds, and the end. Blocks; raises KafkaException."""
        return self._consumer.get_watermark_offsets(TopicPartition(self._topic, partition), timeout)

    def close(self) -> None:
        self._consumer.close()
