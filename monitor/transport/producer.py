"""Publishes events, and waits until Kafka has them."""

from collections.abc import Iterable
from itertools import islice
from typing import Self

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from monitor.codec.avro import encode_batches
from monitor.errors import UserError
from monitor.model.event import Event
from monitor.settings import Settings
from monitor.transport.clients import ConnectionWatch, kafka_client, kafka_reason, producer_config
from monitor.transport.topics import ensure_topics

_WINDOW = 50_000  # events that are grouped by namespace at a time


class NotAcknowledged(UserError):
    """Some of the events may have arrived. Those with a `seq` are safe to send again."""


class _Receipts:
    def __init__(self) -> None:
        self.answered: list[None] = []  # appending is safe from whichever thread polls
        self.error: KafkaError | None = None

    def __call__(self, error: KafkaError | None, _message: Message) -> None:
        if error is not None and self.error is None:
            self.error = error
        self.answered.append(None)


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
        receipts = _Receipts()
        records = total = 0
        remaining = iter(events)
        while receipts.error is None and (window := list(islice(remaining, _WINDOW))):
            total += len(window)
            for batch, record in encode_batches(window):
                self._produce(batch[0].namespace.encode(), record, receipts)
                records += 1
        while receipts.error is None and len(receipts.answered) < records:
            self._producer.poll(0.02)
        if receipts.error is not None:
            raise self._failure(receipts.error)
        return total

    def _produce(self, key: bytes, record: bytes, receipts: _Receipts) -> None:
        while receipts.error is None:
            try:
                self._producer.produce(
                    self._settings.events_topic, record, key, on_delivery=receipts
                )
            except BufferError:
                self._producer.poll(0.1)
            except KafkaException as error:
                raise self._failure(error.args[0]) from None
            else:
                self._producer.poll(0)
                return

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
