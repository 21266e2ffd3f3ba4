"""Kafka's record of what has been published of a partition's outbox."""

from collections.abc import Iterable

import msgspec
from confluent_kafka import Consumer, KafkaException, TopicPartition

from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.clients import consumer_config, kafka_client, kafka_reason


class Receipt(msgspec.Struct, frozen=True, kw_only=True):
    """The metadata of the group's offset, committed in the transaction that publishes."""

    cursor: str = ""  # of the last entry published
    # This is the furthest that the partition has been judged. If Redis is behind it, Redis has lost
    # state.
    offset: int = 0
    time: float = 0.0
    # These are for `pipeline_status`.
    reported_at: float = 0.0
    problem: str | None = None
    alerts_topic: str | None = None

    def to_metadata(self) -> str:
        return msgspec.json.encode(self).decode()

    @staticmethod
    def from_metadata(metadata: str | None) -> "Receipt":
        """Gives an empty receipt for an offset that expired, or that another tool set."""
        try:
            return msgspec.json.decode(metadata or "", type=Receipt)
        except msgspec.DecodeError:
            return Receipt()


def read_receipts(
    settings: Settings, partitions: Iterable[int], settled: bool
) -> dict[int, Receipt]:
    """Blocks, and raises UserError. `settled` waits until no transaction could change them."""
    # The admin client is avoided, since its group calls can hang or abort when a broker restarts.
    isolation = {"isolation.level": "read_committed" if settled else "read_uncommitted"}
    consumer = kafka_client(Consumer, settings, consumer_config(settings, isolation))
    try:
        asked = [TopicPartition(settings.events_topic, number) for number in partitions]
        committed = consumer.committed(asked, settings.connect_timeout)
        if error := next((each.error for each in committed if each.error), None):
            raise KafkaException(error)
    except KafkaException as failure:
        reason = kafka_reason(settings, failure)
        raise UserError(f"cannot read the offsets of {settings.group}: {reason}") from None
    finally:
        consumer.close()
    return {each.partition: Receipt.from_metadata(each.metadata) for each in committed}
