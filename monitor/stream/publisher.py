"""Publishes outbox entries, in the same Kafka transaction as the receipts for them."""

import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from threading import Thread
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from monitor.errors import UserError
from monitor.settings import Settings
from monitor.stream.clients import client_config, kafka_client, kafka_reason, producer_config
from monitor.stream.outbox import Entry, Receipt
from monitor.stream.reader import AlertReader
from monitor.stream.topics import ensure_topics

_TUNING = {
    # A worker killed inside a transaction holds back the alerts topic's readers for this long.
    "transaction.timeout.ms": 10_000,
    "retry.backoff.ms": 20,
    # A producer that fails is replaced anyway, and one that starts over by itself can hang.
    "metadata.recovery.strategy": "none",
}
_KEEP_PUBLISHED_IDS = 600.0


class PublishingFailed(Exception):
    """Only the group's receipts can now tell what was published. The message has no secrets."""


class Parcel(NamedTuple):
    """One partition's share of a transaction."""

    partition: int
    offset: int
    entries: Sequence[Entry]
    receipt: Receipt


class Publisher:
    """Blocks, so it is given a thread of its own.

    Kafka refuses the receipts, and so the whole transaction, of a worker whose place in the group
    has passed to another. That one reads the receipts only once no transaction holds them.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._id = f"{settings.group}-{secrets.token_hex(8)}"
        self._producer: Producer | None = None
        self._published_ids: set[str] | None = None
        self._ids_needed_at = 0.0

    def publish(self, parcels: Sequence[Parcel], member: Any, new_owner: bool) -> list[Entry]:
        """Returns the entries that went out. With no parcels, it only connects.

        `new_owner` says that a partition was taken over since the last call.
        """
        if new_owner or time.monotonic() - self._ids_needed_at > _KEEP_PUBLISHED_IDS:
            self._published_ids = None
        try:
            return self._publish(parcels, member)
        except (KafkaException, BufferError, UserError) as error:
            reason = kafka_reason(self._settings, error)
        # Out here, no traceback keeps the producer alive to fence its successor with a retry.
        self._published_ids = None
        self._disconnect()
        raise PublishingFailed(reason)

    def _publish(self, parcels: Sequence[Parcel], member: Any) -> list[Entry]:
        producer = self._producer if self._producer is not None else self._connect()
        entries = [entry for parcel in parcels for entry in parcel.entries if self._is_new(entry)]
        if canaries := [entry for entry in entries if entry.kind == "canary"]:
            self._rehearse(producer, canaries)
        if parcels:
            self._commit(producer, parcels, entries, member)
        return entries

    def _connect(self) -> Producer:
        """Also ends whatever transaction the last producer left open."""
        settings = self._settings
        config = client_config(settings, _TUNING, {}) | producer_config(settings)
        config["transactional.id"] = self._id
        self._producer = kafka_client(Producer, settings, config)
        ensure_topics(settings, settings.alerts_topic, settings.dead_letter_topic)
        self._producer.init_transactions(settings.connect_timeout)
        return self._producer

    def _disconnect(self) -> None:
        producer, self._producer = self._producer, None
        if producer is not None:
            with suppress(KafkaException):
                producer.purge()
                producer.poll(0)

    def _commit(
        self, producer: Producer, parcels: Sequence[Parcel], entries: Sequence[Entry], member: Any
    ) -> None:
        topic, timeout = self._settings.events_topic, self._settings.connect_timeout
        offsets = [
            TopicPartition(topic, parcel.partition, parcel.offset, parcel.receipt.to_metadata())
            for parcel in parcels
        ]
        producer.begin_transaction()
        self._produce(producer, (entry for entry in entries if entry.kind != "canary"))
        _give_up_after(timeout, producer.send_offsets_to_transaction, offsets, member, timeout)
        producer.commit_transaction(timeout)

    def _rehearse(self, producer: Producer, canaries: Sequence[Entry]) -> None:
        """The alerts topic must acknowledge them; then the abort hides them from its readers."""
        timeout = self._settings.connect_timeout
        producer.begin_transaction()
        errors = self._produce(producer, canaries)
        if producer.flush(timeout):
            errors.append(KafkaError(KafkaError._TIMED_OUT))
        if errors:
            raise KafkaException(errors[0])
        producer.abort_transaction(timeout)

    def _produce(self, producer: Producer, entries: Iterable[Entry]) -> list[KafkaError]:
        """The list fills as deliveries fail."""
        settings = self._settings
        errors: list[KafkaError] = []
        for entry in entries:
            producer.produce(
                settings.dead_letter_topic
                if entry.kind == "dead_letter"
                else settings.alerts_topic,
                entry.value,
                entry.key,
                headers=list(entry.headers.items()),
                on_delivery=lambda error, _: errors.append(error) if error else None,
            )
        return errors

    def _is_new(self, entry: Entry) -> bool:
        """A rebuild raises old alerts again. Those still on the alerts topic are left out."""
        if not entry.maybe_published or entry.kind != "alert":
            return True
        if self._published_ids is None:
            self._published_ids = self._read_published_ids()
        self._ids_needed_at = time.monotonic()
        return entry.headers["id"] not in self._published_ids

    def _read_published_ids(self) -> set[str]:
        ids: set[str] = set()
        with AlertReader(self._settings, from_start=True) as reader:
            while not reader.caught_up:
                ids.update(alert.id for alert in reader.poll())
                if reader.problem:
                    raise UserError(reader.problem)
        return ids


def _give_up_after(timeout: float, call: Callable[..., None], *arguments: object) -> None:
    """librdkafka 2.16 ignores its timeout while it waits on a coordinator that it has dropped.

    Walking away is safe: offsets alone commit nothing, and the next producer aborts them.
    """
    outcome: list[KafkaError | None] = []

    def run() -> None:
        try:
            call(*arguments)
            outcome.append(None)
        except KafkaException as error:
            outcome.append(error.args[0])

    thread = Thread(target=run, daemon=True)
    thread.start()
    thread.join(timeout + 1)
    failure = outcome[0] if outcome else KafkaError(KafkaError._TIMED_OUT)
    if failure is not None:
        raise KafkaException(failure)
