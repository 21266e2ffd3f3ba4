"""Publishes outbox entries, in the same Kafka transaction as the receipts for them."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from confluent_kafka import OFFSET_END, KafkaError, KafkaException, TopicPartition

from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.alert_reader import every_alert
from monitor.transport.clients import kafka_reason
from monitor.transport.receipts import Receipt, read_receipts
from monitor.transport.topic_reader import UNCOMMITTED, NoSuchTopic, TopicReader
from monitor.transport.topics import ensure_topics
from monitor.worker.health.canary import sample_alert
from monitor.worker.persist.redis_state import Entry
from monitor.worker.publish.transactions import ANY_PARTITION, Transactions

_KEEP_PUBLISHED_IDS = 600.0
_DOUBT_AFTER_RECOVERY = 30.0
_LONGEST_WAIT = 25.0  # a transaction open for longer is stuck, and a repeat is the lesser harm
_REBALANCE_ERRORS = (
    KafkaError.ILLEGAL_GENERATION,
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError.REBALANCE_IN_PROGRESS,
)


class PublishingFailed(Exception):
    """Only the group's receipts can now tell what was published. The message has no secrets."""

    def __init__(self, reason: str, is_rebalance: bool) -> None:
        super().__init__(reason)
        self.is_rebalance = is_rebalance


class Parcel(NamedTuple):
    """One partition's share of a transaction."""

    partition: int
    offset: int
    entries: Sequence[Entry]
    receipt: Receipt


class Publisher:
    """Blocks, so it is given a thread of its own. Raises PublishingFailed.

    Kafka refuses the receipts, and so the whole transaction, of a worker whose place in the group
    has passed to another. That one reads the receipts only once no transaction holds them.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._real = Transactions(settings)
        # Apart, because an abort would also end a real transaction whose marker a broker lost.
        self._rehearsals = Transactions(settings)
        self._alert_partitions = 0  # 0 until the topics are known to exist
        self._published_ids: set[str] | None = None
        self._ids_needed_at = self._doubt_all_until = 0.0
        self._last_committed: list[Entry] = []

    def receipts(self, partitions: list[int]) -> dict[int, Receipt]:
        """Safe beside the other calls. Raises UserError."""
        return read_receipts(self._settings, partitions, settled=True)

    def forget_published(self) -> None:
        self._published_ids = None

    def publish(self, parcels: Sequence[Parcel], member: Any) -> list[Entry]:
        """Returns the entries that went out. With no parcels, it only connects."""
        if time.monotonic() - self._ids_needed_at > _KEEP_PUBLISHED_IDS:
            self._published_ids = None

        def send() -> list[Entry]:
            entries = [each for parcel in parcels for each in parcel.entries if self._is_new(each)]
            if not entries and self._settings.canary_interval:
                self._rehearsals.connect()  # can take half a second, so while no alert waits
            # The alerts topic must acknowledge a canary; the abort then hides it from readers.
            if canaries := [(each, ANY_PARTITION) for each in entries if each.kind == "canary"]:
                self._rehearsals.run(canaries, (), None, commit=False)
            if parcels:
                real = [(each, ANY_PARTITION) for each in entries if each.kind != "canary"]
                self._real.run(real, [self._offset(each) for each in parcels], member, commit=True)
                self._last_committed = [each for each in entries if each.kind == "alert"]
            return entries

        return self._attempt(send)

    def recover(self, member: Any) -> list[Entry]:
        """Call after an outage, before anything else is published.

        A broker that crashes can fail to mark a transaction as ended. That hides the receipts and
        all later alerts, until the producer's next marker ends it, either way. So abort one in the
        same places, and then go by what the alerts topic holds.
        """

        def send() -> list[Entry]:
            entry = Entry.of(sample_alert(), "canary")
            everywhere = [(entry, number) for number in range(self._alert_partitions)]
            offsets = [self._offset(Parcel(0, 0, (), Receipt()))]
            self._real.run(everywhere, offsets, member, commit=False)
            self._rehearsals.run(everywhere, (), None, commit=False)
            self._published_ids = None
            self._doubt_all_until = time.monotonic() + _DOUBT_AFTER_RECOVERY
            # The last commit was acknowledged, and has left the outbox, but may just have fallen.
            if fallen := [(e, ANY_PARTITION) for e in self._last_committed if self._is_new(e)]:
                self._real.run(fallen, (), None, commit=True)
                self._published_ids = None
            return []

        return self._attempt(send)

    def _attempt(self, send: Callable[[], list[Entry]]) -> list[Entry]:
        settings = self._settings
        try:
            if not self._alert_partitions:
                sizes = ensure_topics(settings, settings.alerts_topic, settings.dead_letter_topic)
                self._alert_partitions = sizes[settings.alerts_topic]
            self._real.connect()
            return send()
        except (KafkaException, BufferError, UserError) as error:
            reason = kafka_reason(settings, error)
            code = error.args[0].code() if isinstance(error, KafkaException) else None
        # Out here, no traceback keeps a producer alive to fence its successor with a retry.
        self._alert_partitions, self._published_ids = 0, None
        self._real.disconnect()
        self._rehearsals.disconnect()
        raise PublishingFailed(reason, is_rebalance=code in _REBALANCE_ERRORS)

    def _offset(self, parcel: Parcel) -> TopicPartition:
        topic, metadata = self._settings.events_topic, parcel.receipt.to_metadata()
        return TopicPartition(topic, parcel.partition, parcel.offset, metadata)

    def _is_new(self, entry: Entry) -> bool:
        """A rebuild raises old alerts again. Those still on the alerts topic are left out."""
        is_doubted = entry.maybe_published or time.monotonic() < self._doubt_all_until
        if not is_doubted or entry.kind != "alert":
            return True
        if self._published_ids is None:
            self._published_ids = _read_published_ids(self._settings)
        self._ids_needed_at = time.monotonic()
        return entry.headers["id"] not in self._published_ids


def _read_published_ids(settings: Settings) -> set[str]:
    """Blocks. Raises UserError or KafkaException."""
    _wait_for_open_transactions(settings)
    return {alert.id for alert in every_alert(settings)}


def _wait_for_open_transactions(settings: Settings) -> None:
    """An open transaction hides whatever was committed after it began."""
    topic, deadline = settings.alerts_topic, time.monotonic() + _LONGEST_WAIT
    with suppress(NoSuchTopic):
        with TopicReader(settings, topic, UNCOMMITTED) as reader:
            written = reader.offsets(OFFSET_END)
        with TopicReader(settings, topic) as reader:
            while time.monotonic() < deadline and any(
                end < written[number] for number, end in reader.offsets(OFFSET_END, written).items()
            ):
                time.sleep(0.1)
