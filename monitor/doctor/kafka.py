"""Kafka: the options, the connection, the topics, and what is on them."""

from collections.abc import Iterator, Mapping
from typing import Literal

from confluent_kafka import Consumer, KafkaException, Producer
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ConfigResource,
    ResourceType,
    TopicMetadata,
)

from monitor.codec.avro import MAX_OUTPUT_BYTES
from monitor.codec.validate import MAX_RECORD_BYTES
from monitor.config.values import show
from monitor.doctor import Diagnosis
from monitor.doctor.fleet import examine_fleet
from monitor.doctor.transactions import examine_transactions
from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.clients import (
    consumer_config,
    kafka_client,
    kafka_reason,
    producer_config,
    transactional_config,
)
from monitor.transport.roster import read_roster
from monitor.transport.topics import connect_admin

_DAY = 86400


def examine_kafka(settings: Settings) -> Iterator[Diagnosis]:
    try:
        admin, cluster = connect_admin(settings)
    except UserError as error:
        remedy = "check the address, and security.protocol, ssl.* and sasl.* in kafka_options"
        yield Diagnosis("fail", str(error), remedy if settings.kafka else "")
        return
    yield Diagnosis("ok", f"Kafka at {settings.kafka} answers; brokers: {len(cluster.brokers)}")
    for name in (settings.events_topic, settings.alerts_topic, settings.dead_letter_topic):
        if name in cluster.topics:
            yield from _examine_topic(settings, admin, cluster.topics[name], len(cluster.brokers))
        else:
            remedy = "start a worker, which creates it; if it exists, let this user describe it"
            yield Diagnosis("warn", f"the topic {name} does not exist", remedy)
    if problems := list(_option_problems(settings)):
        yield from problems
    else:
        yield from examine_transactions(settings, cluster)
        if settings.events_topic in cluster.topics:
            yield from examine_fleet(read_roster(settings))


def _option_problems(settings: Settings) -> Iterator[Diagnosis]:
    """Some options suit one kind of client, and are refused by another."""
    try:
        kafka_client(Producer, settings, producer_config(settings))
        kafka_client(Producer, settings, transactional_config(settings, f"{settings.group}-doctor"))
        kafka_client(Consumer, settings, consumer_config(settings)).close()
    except UserError as error:
        yield Diagnosis("fail", str(error), "take it out of kafka_options")


def _examine_topic(
    settings: Settings, admin: AdminClient, topic: TopicMetadata, brokers: int
) -> Iterator[Diagnosis]:
    name = str(topic.topic)
    resource = ConfigResource(ResourceType.TOPIC, name)
    try:
        futures = admin.describe_configs([resource], request_timeout=settings.connect_timeout)
        config = {key: entry.value for key, entry in futures[resource].result().items()}
    except KafkaException as error:
        text = f"cannot see the settings of {name}: {kafka_reason(settings, error)}"
        yield Diagnosis("warn", text, "allow DescribeConfigs on the topic")
        return
    replicas = min((len(each.replicas) for each in topic.partitions.values()), default=0)
    problems = list(_topic_config_problems(settings, name, config, replicas))
    if leaderless := [number for number, each in topic.partitions.items() if each.leader < 0]:
        text = f"{len(leaderless)} partitions of {name} have no leader"
        problems.append(Diagnosis("fail", text, "bring their brokers back"))
    if replicas < min(brokers, 2):
        text = f"{name} has one replica, so a broker's failure loses records"
        problems.append(Diagnosis("warn", text, "add replicas with kafka-reassign-partitions.sh"))
    shape = f"partitions: {len(topic.partitions)}, replicas: {replicas}"
    yield from problems or [Diagnosis("ok", f"the topic {name} is set up well; {shape}")]


def _topic_config_problems(
    settings: Settings, name: str, config: Mapping[str, str], replicas: int
) -> Iterator[Diagnosis]:
    def change(level: Literal["warn", "fail"], key: str, value: object, harm: str) -> Diagnosis:
        remedy = (
            f"kafka-configs.sh --bootstrap-server {settings.kafka} --alter "
            f"--entity-type topics --entity-name {name} --add-config {key}={value}"
        )
        return Diagnosis(level, f"{name} has {key}={config[key]}, so {harm}", remedy)

    is_events = name == settings.events_topic
    if is_events and config.get("message.timestamp.type") == "CreateTime":
        harm = "a producer's clock can move the monitor's"
        yield change("fail", "message.timestamp.type", "LogAppendTime", harm)
    if "compact" in config.get("cleanup.policy", ""):
        yield change("fail", "cleanup.policy", "delete", "Kafka drops all but each key's last")
    largest = MAX_RECORD_BYTES if is_events else MAX_OUTPUT_BYTES
    if int(config.get("max.message.bytes", 2**20)) < largest + 2000:
        yield change("fail", "max.message.bytes", 1048588, "the largest records are refused")
    if 0 <= (kept := int(config.get("retention.ms", -1)) / 1000) < _DAY:
        harm = f"an outage of more than {show(kept, 'DURATION')} loses records"
        yield change("warn", "retention.ms", 7 * _DAY * 1000, harm)
    if replicas > 2 and config.get("min.insync.replicas") == "1":
        yield change("warn", "min.insync.replicas", 2, "one copy counts as acknowledged")
    if replicas > 1 and config.get("unclean.leader.election.enable") == "true":
        harm = "a failover can lose acknowledged records"
        yield change("warn", "unclean.leader.election.enable", "false", harm)
