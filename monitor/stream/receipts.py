"""Asks Kafka what has been published of a partition's outbox."""

from collections.abc import Collection
from concurrent.futures import Future
from typing import Any

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from monitor.settings import Settings
from monitor.stream.clients import client_config, kafka_client
from monitor.stream.outbox import Receipt
from monitor.stream.shard import Shard


class ReceiptInquiries:
    """Never blocks. Kafka answers only once no open transaction could change the answer."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._open: dict[Shard, tuple[Future[Any], AdminClient]] = {}

    def ask(self, shards: Collection[Shard]) -> None:
        settings = self._settings
        unknown = [shard for shard in shards if shard.receipt is None and shard not in self._open]
        if not unknown:
            return
        # A new client each time: after an outage, an old one waits on a dead coordinator link.
        admin = kafka_client(AdminClient, settings, client_config(settings, {}, {}))
        for shard in unknown:
            partition = TopicPartition(settings.events_topic, shard.number)
            answers = admin.list_consumer_group_offsets(
                [ConsumerGroupTopicPartitions(settings.group, [partition])],
                require_stable=True,
                request_timeout=settings.connect_timeout,
            )
            self._open[shard] = answers[settings.group], admin

    def collect(self) -> list[tuple[Shard, Receipt | KafkaException]]:
        done = [shard for shard, (answer, _) in self._open.items() if answer.done()]
        return [(shard, _read(self._open.pop(shard)[0])) for shard in done]


def _read(answer: Future[Any]) -> Receipt | KafkaException:
    if error := answer.exception():
        return KafkaException(*error.args)
    (committed,) = answer.result().topic_partitions
    if committed.error:
        return KafkaException(committed.error)
    return Receipt.from_metadata(committed.metadata)
