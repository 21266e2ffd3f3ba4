"""Kafka and Redis clients made from the settings, with errors that hold no secret."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from confluent_kafka import KafkaError, KafkaException

from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.msk import iam_options

if TYPE_CHECKING:
    from redis import Redis

_Client = TypeVar("_Client")
Config = dict[str, Any]


def client_config(settings: Settings, tunable: Config, required: Config) -> Config:
    """The user's `kafka_options` beat `tunable`, but not `required`: the guarantees need those."""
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
    # librdkafka refuses either if it outlasts the transaction. Left out, each is made to fit.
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


def redis_client(settings: Settings, key: str = "", /, **options: Any) -> "Redis":
    """Connects on first use, and never retries: a repeated script could be applied twice.

    On Redis Cluster, it serves only the keys that have the hash tag of `key`.
    TLS is `rediss://`, verified; the URL's query takes `ssl_ca_certs` and redis-py's other options.
    """
    # The SDK imports this module, and must not load Redis.
    from redis import Redis

    from monitor.transport.redis_primary import Cluster, Sentinels

    url, options = settings.need_redis(), _redis_options(settings) | options
    try:
        if settings.redis_layout == "cluster":
            client = Cluster(url, options).client(key)
        elif settings.redis_layout == "sentinel":
            client = Sentinels(url, options, settings.redis_sentinel_password).client()
        else:
            client = Redis.from_url(url, **options)
        client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)
    except (TypeError, ValueError) as error:
        raise UserError(f"the Redis URL is wrong: {settings.redact(error)}") from None
    return client


def redis_for(shared: "Redis", settings: Settings, key: str) -> "Redis":
    """A client for the keys with the hash tag of `key`: `shared` itself, except on a cluster."""
    return redis_client(settings, key) if settings.redis_layout == "cluster" else shared


def _redis_options(settings: Settings) -> Config:
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    return {
        "password": settings.redis_password,
        "socket_connect_timeout": settings.connect_timeout,
        "socket_timeout": settings.connect_timeout,
        "retry": Retry(NoBackoff(), 0),
    }


def connect_redis(settings: Settings, key: str = "", /, **options: Any) -> "Redis":
    """A client that has had an answer. Raises UserError."""
    from redis import RedisError

    client = redis_client(settings, key, **options)
    try:
        client.ping()
    except (RedisError, OSError) as error:
        client.close()
        raise UserError(
            settings.redact(f"cannot reach Redis at {settings.redis}: {error}")
        ) from None
    return client


def redis_info(settings: Settings) -> Iterator[Config]:
    """INFO from each primary. Raises RedisError: a ResponseError if an ACL withholds it."""
    from monitor.transport.redis_primary import Cluster

    if settings.redis_layout == "cluster":
        primaries = Cluster(settings.need_redis(), _redis_options(settings)).primaries()
    else:
        primaries = [redis_client(settings)]
    for primary in primaries:
        with primary:
            yield primary.info()


def redis_fault(info: Config) -> str | None:
    """Why a server with this INFO cannot keep the workers' state, and what to do."""
    if int(str(info["redis_version"]).partition(".")[0]) < 7:
        return f"Redis {info['redis_version']} is too old: rollwatch needs 7 or later"
    # The volatile-* policies take only keys that expire, and none of the workers' does.
    if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
        return f"Redis may throw state away (maxmemory-policy is {policy}): set it to noeviction"
    return None


def refuse_unsafe_redis(settings: Settings) -> None:
    """Raises UserError or RedisError."""
    from redis import ResponseError

    # An ACL may withhold INFO; an evicted key is still noticed at the next save.
    with suppress(ResponseError):
        for fault in filter(None, map(redis_fault, redis_info(settings))):
            raise UserError(fault)
