"""Finds a transaction that stays open. Readers see nothing past it, and get no error."""

import time
from collections.abc import Iterator

from confluent_kafka import OFFSET_END, TopicPartition
from confluent_kafka.admin import ClusterMetadata  # type: ignore[attr-defined]

from monitor.doctor import Diagnosis
from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.clients import transactional_config
from monitor.transport.topic_reader import UNCOMMITTED, TopicReader

_OFFSETS_TOPIC = "__consumer_offsets"
_GRACE = 50.0  # brokers look for expired transactions every 10 s
_LONGEST = 900.0  # the brokers' default limit, for producers that are not ours


def examine_transactions(settings: Settings, cluster: ClusterMetadata) -> Iterator[Diagnosis]:
    ours = (settings.alerts_topic, settings.dead_letter_topic)
    timeout = int(transactional_config(settings, "")["transaction.timeout.ms"]) / 1000
    for name in (settings.events_topic, *ours, _OFFSETS_TOPIC):
        numbers = list(cluster.topics[name].partitions) if name in cluster.topics else []
        if numbers and name == _OFFSETS_TOPIC:
            numbers = [_offsets_partition(settings.group, len(numbers))]
        try:
            for start, age in _open_transactions(settings, name, numbers):
                if age > timeout + _GRACE:
                    is_hanging = name in ours or age > _LONGEST + _GRACE
                    yield _diagnosis(settings, start, age, is_hanging)
        except UserError as error:
            yield Diagnosis("warn", f"cannot look for hanging transactions in {name}: {error}")


def _offsets_partition(group: str, partitions: int) -> int:
    """The partition that holds a group's offsets, which the brokers choose by String.hashCode."""
    code = 0
    for character in group:
        code = (31 * code + ord(character)) % 2**32
    return min(code, 2**32 - code) % 2**31 % partitions


def _open_transactions(
    settings: Settings, name: str, numbers: list[int]
) -> Iterator[tuple[TopicPartition, float]]:
    """Where the oldest open transaction of each partition starts, and its age in seconds."""
    if not numbers:
        return
    with TopicReader(settings, name, UNCOMMITTED) as reader:
        written = reader.offsets(OFFSET_END, numbers)
        with TopicReader(settings, name) as committed:
            stable = committed.offsets(OFFSET_END, numbers)
        for number, start in stable.items():
            # There is no record if the transaction's closing marker is all that is left.
            first = next(reader.read({number: start}, written), None) if start >= 0 else None
            if first is not None:
                yield TopicPartition(name, number, start), time.time() - first.timestamp()[1] / 1000


def _diagnosis(
    settings: Settings, start: TopicPartition, age: float, is_hanging: bool
) -> Diagnosis:
    tool = f"kafka-transactions.sh --bootstrap-server {settings.kafka}"
    place = f"--topic {start.topic} --partition {start.partition}"
    abort = f"{tool} abort {place} --start-offset {start.offset}"
    text = (
        f"the transaction that starts at offset {start.offset} of {start.topic}, partition "
        f"{start.partition}, has been open for {age / 60:.0f} min, and nothing after it can be read"
    )
    if is_hanging:
        return Diagnosis("fail", text, abort)
    find = f"{tool} find-hanging {place} --max-transaction-timeout 1"
    return Diagnosis("warn", text, f"if `{find}` lists it: {abort}")
