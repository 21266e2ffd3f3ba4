"""Writes that are too rare to keep a connection for."""

from collections.abc import Sequence
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, Producer

from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.clients import kafka_client, kafka_reason, producer_config

_PER_FLUSH = 10_000  # well within the client's queue
# An idempotent producer often sleeps for half a second before it asks the broker for its id.
_AT_LEAST_ONCE = {"enable.idempotence": False, "acks": "all", "max.in.flight": 1}


class Record(NamedTuple):
    key: bytes
    value: bytes
    headers: dict[str, str] | None = None
    partition: int = -1  # as the key decides


def write_records(
    settings: Settings, topic: str, records: Sequence[Record], may_repeat: bool = False
) -> None:
    """Writes them in order, and blocks until Kafka has them. Raises UserError.

    `may_repeat` says that all readers drop a record which a retry has written twice.
    """
    errors: list[KafkaError | None] = []
    timeout = max(round(3000 * settings.connect_timeout), 100)
    required = {"message.timeout.ms": timeout, **(_AT_LEAST_ONCE if may_repeat else {})}
    config = producer_config(settings, required)
    producer = kafka_client(Producer, settings, config)
    try:
        for start in range(0, len(records), _PER_FLUSH):
            for key, value, headers, partition in records[start : start + _PER_FLUSH]:
                producer.produce(
                    topic,
                    value,
                    key,
                    partition,
                    on_delivery=lambda error, _: errors.append(error),
                    headers=list((headers or {}).items()),
                )
            producer.flush()
            if failure := next(filter(None, errors), None):
                raise KafkaException(failure)
    except KafkaException as error:
        raise UserError(f"cannot write to {topic}: {kafka_reason(settings, error)}") from None
