"""Redis: whether it would take a save, and keep it."""

from collections.abc import Iterator
from typing import Any

from redis import Redis, RedisError

from monitor.doctor import Finding
from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.clients import connect_redis, redis_fault, redis_info
from monitor.transport.redis_transaction import command, run_if


def examine_redis(settings: Settings) -> Iterator[Finding]:
    key = f"{settings.redis_prefix}:{{{settings.group}:0}}:doctor"
    try:
        client = connect_redis(settings, key)
    except UserError as error:
        remedy = "check the URL, the user and password, and rediss:// with ?ssl_ca_certs= for TLS"
        yield Finding("fail", str(error), remedy if settings.redis else "")
        return
    with client:
        yield Finding("ok", settings.redact(f"Redis at {settings.redis} answers"))
        yield from _script_problems(settings, client, key)
        try:
            # Once each, however many primaries a cluster has.
            infos = redis_info(settings)
            yield from dict.fromkeys(each for info in infos for each in _findings(settings, info))
        except RedisError as error:
            text = settings.redact(f"cannot see Redis's eviction policy: {error}")
            yield Finding("warn", text, "allow INFO, or make sure that it is not allkeys-*")


def _script_problems(settings: Settings, client: Redis, key: str) -> Iterator[Finding]:
    # With this header, Redis refuses the script wherever it would refuse a save.
    try:
        check = command("EVAL", "#!lua\nredis.call('HLEN', KEYS[1]) return 0", 1, key)
        run_if(client, [key], check, [])
    except RedisError as error:
        remedy = (
            "use a Redis 7 or later that is a primary and has memory free, and a user with "
            f"~{settings.redis_prefix}:* +@read +@write +@scripting +@connection "
            "+@transaction"
        )
        yield Finding("fail", settings.redact(f"a worker could not save: {error}"), remedy)


def _findings(settings: Settings, info: dict[str, Any]) -> Iterator[Finding]:
    if fault := redis_fault(info):
        yield Finding("fail", fault)
    else:
        yield Finding("ok", "Redis evicts none of the monitor's state")
    if info.get("cluster_enabled") and settings.redis_layout != "cluster":
        text = "Redis is a node of a cluster, and only its own share of the keys can be reached"
        yield Finding("warn", text, "start the URL with redis+cluster:// or rediss+cluster://")
    if (limit := info.get("maxmemory")) and info["used_memory"] > 0.8 * limit:
        text = f"Redis has used {info['used_memory'] / limit:.0%} of its memory"
        yield Finding("warn", text, "raise maxmemory; workers wait while it is full")
    if not info.get("aof_enabled"):
        text = "Redis has no append-only file, so its restart makes workers read the log again"
        yield Finding("warn", text, "set appendonly yes in redis.conf")
