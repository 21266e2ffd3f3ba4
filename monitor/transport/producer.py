"""Publishes events, and waits until Kafka has them."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Self

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from monitor.codec.avro import encode_batches
from monitor.errors import UserError
from monitor.model.event import Event
from monitor.settings import Settings
from monitor.transport.clients import ConnectionWatch, kafka_client, kafka_reason, producer_config
from monitor.transport.topics import ensure_topics

_WINDOW = 2000  # of a stream, so many events are grouped by namespace at a time


class NotAcknowledged(UserError):
    """Some of the events may have arrived. Those with a `seq` are safe to send again."""


class Receipts:
    """Kafka's answers to the records of one caller. They arrive on whichever thread polls."""

    def __init__(self) -> None:
        self.expected = 0
        self.error: KafkaError | None = None
        self._answers: list[None] = []  # appending is safe from any thread, and adding is not

    def __call__(self, error: KafkaError | None, _message: Message) -> None:
        if error is not None and self.error is None:
            self.error = error
        self._answers.append(None)

    @property
    def are_settled(self) -> bool:
        return self.error is not None or len(self._answers) == self.expected


def records_of(events: list[Event]) -> Iterator[tuple[bytes, bytes]]:
    """Yields the key and the value of each record."""
    return ((batch[0].namespace.encode(), record) for batch, record in encode_batches(events))


def _windows(events: Iterable[Event]) -> Iterator[list[Event]]:
    remaining, size = iter(events), None if isinstance(events, list) else _WINDOW
    while window := list(islice(remaining, size)):
        yield window


class EventProducer:
    """Keyed by namespace, several events a record. Threads may share one.

    Making one connects, creates the events topic if it is missing, and raises UserError.
    """

    def __init__(self, settings: Settings, timeout: float | None = None) -> None:
        """`timeout` is how long a record may go unacknowledged: by default 3 connect_timeouts."""
        self._settings = settings
        self._watch = ConnectionWatch(settings)
        self.partitions = ensure_topics(settings, settings.events_topic)[settings.events_topic]
        timeout = 3 * settings.connect_timeout if timeout is None else timeout
        required = {"error_cb": self._watch, "message.timeout.ms": max(int(timeout * 1000), 100)}
        self._producer = kafka_client(Producer, settings, producer_config(settings, required))

    def publish(self, events: Iterable[Event]) -> int:
        """Blocks until all of these valid events are acknowledged, and returns their number."""
        receipts, total = Receipts(), 0
        for window in _windows(events):
            total += len(window)
            for key, record in records_of(window):
                while not self.offer(key, record, receipts):
                    self.poll(0.1)
            self.poll()
        while not receipts.are_settled:
            self.poll(0.02)
        self.raise_if_failed(receipts)
        return total

    def offer(self, key: bytes, record: bytes, receipts: Receipts) -> bool:
        """Never blocks. False says that the client's queue is full: poll, and offer it again."""
        self.raise_if_failed(receipts)
        try:
            self._producer.produce(self._settings.events_topic, record, key, on_delivery=receipts)
        except BufferError:
            return False
        except KafkaException as error:
            raise self._failure(error.args[0]) from None
        receipts.expected += 1
        return True

    def poll(self, timeout: float = 0) -> None:
        """Hands out the answers that have come, waiting at most so long for the first."""
        self._producer.poll(timeout)

    def raise_if_failed(self, receipts: Receipts) -> None:
        if receipts.error is not None:
            raise self._failure(receipts.error)

    def _failure(self, error: KafkaError) -> NotAcknowledged:
        reason = kafka_reason(self._settings, error)
        if error.code() == KafkaError._MSG_TIMED_OUT and self._watch.cause:
            reason += f" ({self._watch.cause})"
        return NotAcknowledged(f"Kafka did not acknowledge every event: {reason}")

    def close(self) -> None:
        """Drops whatever a failed `publish` left waiting."""
        self._producer.purge()
        self._producer.flush(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
