"""Kafka clients made from the settings, with errors that hold no secret."""

from collections.abc import Callable
from typing import Any, TypeVar

from confluent_kafka import KafkaError, KafkaException

from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.msk import iam_options

_Client = TypeVar("_Client")
Config = dict[str, Any]


def client_config(settings: Settings, tunable: Config, required: Config) -> Config:
    """The user's `kafka_options` override `tunable`. The guarantees need `required`, so it wins."""
    defaults = {
        "client.id": "rollwatch",
        "socket.keepalive.enable": True,
        # A new client waits half of this before it connects to the broker that it needs.
        "reconnect.backoff.ms": 20,
        "reconnect.backoff.max.ms": 2000,
        # librdkafka would write each failed attempt to stderr. `error_cb` hears of them instead.
        "log_level": 7 if "debug" in settings.kafka_options else 0,
    }
    fixed = {
        "bootstrap.servers": settings.need_kafka(),
        # A topic that the broker made by itself would have the wrong settings.
        "allow.auto.create.topics": False,
    }
    if settings.msk_region:
        defaults |= iam_options(settings.msk_region)
    # librdkafka has two names for this one, and takes whichever comes last.
    given = {
        "message.timeout.ms" if name == "delivery.timeout.ms" else name: value
        for name, value in settings.kafka_options.items()
        if name != "transactional.id"
    }
    return defaults | tunable | given | fixed | required


def producer_config(settings: Settings, required: Config | None = None) -> Config:
    return client_config(
        settings,
        {"compression.type": "lz4", "linger.ms": 5},
        # The partitioner is Java's, so that producers in any language agree on a namespace's.
        {"enable.idempotence": True, "partitioner": "murmur2_random", **(required or {})},
    )


def transactional_config(settings: Settings, transactional_id: str) -> Config:
    tunable = {
        # A worker killed inside a transaction holds back the alerts topic's readers for this long.
        "transaction.timeout.ms": 10_000,
        "retry.backoff.ms": 20,
        # A producer that fails is replaced anyway, and one that starts over by itself can hang.
        "metadata.recovery.strategy": "none",
    }
    config = client_config(settings, tunable, {}) | producer_config(settings)
    # librdkafka refuses either timeout if it outlasts the transaction, and picks one that fits if
    # it is left out.
    for name in ("message.timeout.ms", "socket.timeout.ms"):
        config.pop(name, None)
    return config | {"transactional.id": transactional_id}


def consumer_config(settings: Settings, required: Config | None = None) -> Config:
    """Commits nothing by itself, and reports an expired offset rather than jump."""
    return client_config(
        settings,
        # With the default of a second, a consumer that is behind spends most of its time idle.
        # With much less than a tenth, its thread keeps waking to find the queue still full.
        {"fetch.queue.backoff.ms": 100, "fetch.wait.max.ms": 100},
        {
            "group.id": settings.group,
            "enable.auto.commit": False,
            "auto.offset.reset": "error",
            "isolation.level": "read_committed",
            **(required or {}),
        },
    )


def kafka_client(kind: Callable[[Config], _Client], settings: Settings, config: Config) -> _Client:
    """`kind(config)`, with a setting that librdkafka refuses raised as UserError."""
    try:
        return kind(config)
    except (KafkaException, TypeError, ValueError) as error:
        raise UserError(f"a Kafka option is wrong: {kafka_reason(settings, error)}") from None


def kafka_reason(settings: Settings, error: BaseException | KafkaError) -> str:
    cause = error.args[0] if isinstance(error, KafkaException) and error.args else error
    return settings.redact(cause.str() if isinstance(cause, KafkaError) else cause)


class ConnectionWatch:
    """An `error_cb` that keeps the cause of a failure, where the call itself only times out."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.cause: str | None = None
        self.refused = False  # TLS or SASL said no, so waiting will not help

    def __call__(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN and not self.refused:
            self.cause = kafka_reason(self._settings, error)
            self.refused = error.code() in (KafkaError._AUTHENTICATION, KafkaError._SSL)

    def unreachable(self, error: BaseException | KafkaError) -> UserError:
        cause = self.cause or kafka_reason(self._settings, error)
        return UserError(f"cannot reach Kafka at {self._settings.kafka}: {cause}")
