"""Redis clients made from the settings, for one server, Sentinel or Cluster.

A client never retries by itself, since its caller knows what is safe to repeat. After a failover,
calls fail until redis-py has found the new primary.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

from redis import Connection, Redis, RedisError, ResponseError, Sentinel, SSLConnection
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode, RedisCluster
from redis.connection import parse_url
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from monitor.errors import UserError
from monitor.settings import Settings

Client = Redis | RedisCluster
Options = dict[str, Any]

REDIS_ERRORS = (RedisError, RedisClusterException)

# redis-py names a Sentinel that failed by its client's repr, which lists every option.
_CLIENT_REPR = re.compile(r"<redis\.client\.Redis\(.*?\bhost=(.*?),port=(\d+).*?\)> - [\w:]*\w")


def connect_redis(settings: Settings, **options: Any) -> Client:
    """Returns a client that has had an answer. Raises UserError."""
    try:
        client = _client(settings, options)
        client.ping()
    except (TypeError, ValueError) as error:
        raise UserError(f"the Redis URL is wrong: {settings.redact(error)}") from None
    except (*REDIS_ERRORS, OSError) as error:
        url, reason = settings.redact(settings.redis), redis_reason(settings, error)
        raise UserError(f"cannot reach Redis at {url}: {reason}") from None
    return client


def redis_reason(settings: Settings, error: BaseException) -> str:
    """The error's message, without secrets, a script's digest or a client's options."""
    return settings.redact(_CLIENT_REPR.sub(r"\1:\2", str(error))).partition(" script: ")[0]


def drop_connections(client: Client) -> None:
    """After a failover, a new connection to the same address may reach the new primary."""
    if isinstance(client, Redis):  # a cluster redirects its clients by itself
        client.connection_pool.disconnect()


def _client(settings: Settings, given: Options) -> Client:
    url = settings.need_redis()
    options: Options = {
        "password": settings.redis_password,
        "socket_connect_timeout": settings.connect_timeout,
        "socket_timeout": settings.connect_timeout,
        "retry": Retry(NoBackoff(), 0),
        **given,
    }
    if not settings.redis_layout:
        return Redis.from_url(url, **options)
    # redis-py reads no URL that lists several hosts, so it is given only the login and the query.
    parts = urlsplit(url)
    login, at, hosts = parts.netloc.rpartition("@")
    options |= parse_url(f"redis://{login}{at}any?{parts.query}")  # type: ignore[no-untyped-call]
    del options["host"]
    options["ssl"] = parts.scheme.startswith("rediss")
    if settings.redis_layout == "sentinel":
        return _sentinel_client(settings, _addresses(hosts, 26379), parts.path.strip("/"), options)
    return _cluster_client(_addresses(hosts, 6379), parts.path.strip("/"), options)


def _addresses(hosts: str, default_port: int) -> list[tuple[str, int]]:
    listed = (urlsplit(f"//{host}") for host in hosts.split(","))
    return [(each.hostname or "", each.port or default_port) for each in listed]


def _sentinel_client(
    settings: Settings, addresses: list[tuple[str, int]], path: str, options: Options
) -> Redis:
    """For `redis+sentinel://HOST:PORT,.../NAME[/DB]`."""
    name, _, database = path.partition("/")
    if not name:
        raise ValueError("it needs the primary's name, as in redis+sentinel://HOST/mymaster")
    username, password = options.pop("sentinel_username", None), settings.redis_sentinel_password
    for_sentinels = options | {"username": username, "password": password, "db": 0}
    if database:
        options["db"] = int(database)
    sentinel = Sentinel(addresses, sentinel_kwargs=for_sentinels, **options)
    primary: Redis = sentinel.master_for(unquote(name))
    return primary


def _cluster_client(addresses: list[tuple[str, int]], path: str, options: Options) -> RedisCluster:
    """For `redis+cluster://HOST:PORT,...`."""
    if path not in ("", "0") or options.pop("db", 0):
        raise ValueError("a cluster has only database 0")
    # RedisCluster ignores an option that it does not know, whereas a connection refuses it.
    kind: Any = SSLConnection if options["ssl"] else Connection
    kind(**{name: value for name, value in options.items() if name != "ssl"})
    return RedisCluster(
        startup_nodes=[ClusterNode(*address) for address in addresses],  # type: ignore[no-untyped-call]
        dynamic_startup_nodes=False,  # the names in the URL may outlive every node's address
        require_full_coverage=False,
        reinitialize_steps=1,  # with no retries, every failure must look for the new primary
        **options,
    )


def redis_info(client: Client) -> Iterator[Options]:
    """INFO from each primary. Raises REDIS_ERRORS, and a ResponseError if an ACL withholds it."""
    if isinstance(client, Redis):
        yield client.info()
    else:
        for node in client.get_primaries():  # type: ignore[no-untyped-call]
            yield client.get_redis_connection(node).info()


def redis_fault(info: Options) -> str | None:
    """Why a server with this INFO cannot keep the workers' state, and what to do."""
    if int(str(info["redis_version"]).partition(".")[0]) < 7:
        return f"Redis {info['redis_version']} is too old: rollwatch needs 7 or later"
    # The volatile-* policies take only keys that expire, and none of the workers' does.
    if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
        return f"Redis may throw state away (maxmemory-policy is {policy}): set it to noeviction"
    return None


def refuse_unsafe_redis(client: Client) -> None:
    """Raises UserError or REDIS_ERRORS."""
    # An ACL may withhold INFO; an evicted key is still noticed at the next save.
    with suppress(ResponseError):
        for fault in filter(None, map(redis_fault, redis_info(client))):
            raise UserError(fault)
