"""The topics: their settings, their creation, and where a namespace goes."""

import time
from contextlib import suppress
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicCollection, murmur2
from confluent_kafka.admin import AdminClient, ClusterMetadata  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.clients import (
    Config,
    ConnectionWatch,
    client_config,
    kafka_client,
    kafka_reason,
)

_DAY_MS = 86_400_000
# MSK Serverless manages the others itself, and refuses a topic that names one.
_ALLOWED_EVERYWHERE = {"cleanup.policy", "message.timestamp.type", "retention.ms"}
_CONFIG_REFUSED = (KafkaError.INVALID_CONFIG, KafkaError.POLICY_VIOLATION)


class TopicShape(NamedTuple):
    id: str  # a topic that is deleted and made again gets another
    partitions: int
    has_leaders: bool


def partition_for(namespace: str, partitions: int) -> int:
    """Chooses the partition as Java's default partitioner does."""
    return murmur2(namespace.encode(), partitions)


def connect_admin(settings: Settings) -> tuple[AdminClient, ClusterMetadata]:
    """Returns a client and the cluster's metadata. Raises UserError with the cause."""
    watch = ConnectionWatch(settings)
    admin = kafka_client(AdminClient, settings, client_config(settings, {}, {"error_cb": watch}))
    return admin, wait_for_metadata(admin, settings, watch)


def wait_for_metadata(
    client: AdminClient | Consumer,
    settings: Settings,
    watch: ConnectionWatch,
    topic: str | None = None,
) -> ClusterMetadata:
    """Asks about one topic or all. `watch` is the client's `error_cb`. Raises UserError."""
    deadline = time.monotonic() + settings.connect_timeout
    patience = 1.0  # short at first, so that a wrong password is reported at once
    while True:
        try:
            left = max(deadline - time.monotonic(), 0.1)
            return client.list_topics(topic, timeout=min(patience, left))
        except KafkaException as error:
            client.poll(0)
            if watch.refused or time.monotonic() >= deadline:
                raise watch.unreachable(error) from None
            patience *= 2


def describe_topic(admin: AdminClient, name: str, timeout: float) -> TopicShape:
    """Blocks, and raises KafkaException."""
    topic = admin.describe_topics(TopicCollection([name]), request_timeout=timeout)[name].result()
    has_leaders = all(each.leader is not None for each in topic.partitions)
    return TopicShape(str(topic.topic_id), len(topic.partitions), has_leaders)


def ensure_topics(
    settings: Settings, *names: str, partitions: int | None = None, config: Config | None = None
) -> dict[str, int]:
    """Create those of `names` (by default all three) that are missing; return partition counts.

    A topic that exists is left as it is. `partitions` and `config` override the usual
    ones. Raises UserError.
    """
    names = names or (settings.events_topic, settings.alerts_topic, settings.dead_letter_topic)
    admin, cluster = connect_admin(settings)
    replicas = settings.replication or min(3, len(cluster.brokers))
    missing = [
        _new_topic(settings, name, replicas, partitions, config or {})
        for name in names
        if name not in cluster.topics
    ]
    if missing:
        _create(settings, admin, missing)
    deadline = time.monotonic() + settings.connect_timeout
    while waiting := [name for name in names if not _is_ready(cluster, name, missing)]:
        if time.monotonic() > deadline:
            raise UserError(
                f"the topic {waiting[0]} is not ready, or this user may not describe it"
            )
        time.sleep(0.05)
        with suppress(KafkaException):
            cluster = admin.list_topics(timeout=settings.connect_timeout)
    return {name: len(cluster.topics[name].partitions) for name in names}


def _is_ready(cluster: ClusterMetadata, name: str, created: list[NewTopic]) -> bool:
    partitions = cluster.topics[name].partitions.values() if name in cluster.topics else ()
    is_new = any(topic.topic == name for topic in created)
    return bool(partitions) and not (is_new and any(each.leader < 0 for each in partitions))


def _new_topic(
    settings: Settings, name: str, replicas: int, partitions: int | None, extra: Config
) -> NewTopic:
    is_events = name == settings.events_topic
    config = {
        "cleanup.policy": "delete",
        "message.timestamp.type": "LogAppendTime",
        "min.insync.replicas": str(2 if replicas > 2 else 1),
        "retention.ms": str((7 if is_events else 30) * _DAY_MS),
        **extra,
    }
    # Alerts are few, and one partition keeps them in one order.
    partitions = partitions or (settings.partitions if is_events else 1)
    return NewTopic(name, num_partitions=partitions, replication_factor=replicas, config=config)


def _create(settings: Settings, admin: AdminClient, topics: list[NewTopic]) -> None:
    timeout = 3 * settings.connect_timeout
    futures = admin.create_topics(topics, operation_timeout=timeout, request_timeout=timeout)
    for topic in topics:
        try:
            futures[topic.topic].result()
        except KafkaException as error:
            code, config = error.args[0].code(), topic.config or {}
            fewer = {name: config[name] for name in config if name in _ALLOWED_EVERYWHERE}
            if code in _CONFIG_REFUSED and fewer != config:
                shape = (topic.num_partitions, topic.replication_factor)
                _create(settings, admin, [NewTopic(topic.topic, *shape, config=fewer)])
            # Workers that start together all try to create it.
            elif code != KafkaError.TOPIC_ALREADY_EXISTS:
                reason = kafka_reason(settings, error)
                raise UserError(f"cannot create the topic {topic.topic}: {reason}") from None
