"""Redis: whether it would take a save, and keep it."""

from collections.abc import Iterator
from typing import Any

from monitor.doctor import Diagnosis
from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.redis_clients import (
    REDIS_ERRORS,
    Client,
    connect_redis,
    redis_fault,
    redis_info,
    redis_reason,
)


def examine_redis(settings: Settings) -> Iterator[Diagnosis]:
    key = f"{settings.redis_prefix}:{{{settings.group}:0}}:doctor"
    try:
        client = connect_redis(settings)
    except UserError as error:
        remedy = "check the URL, the user and password, and rediss:// with ?ssl_ca_certs= for TLS"
        yield Diagnosis("fail", str(error), remedy if settings.redis else "")
        return
    with client:
        yield Diagnosis("ok", settings.redact(f"Redis at {settings.redis} answers"))
        yield from _script_problems(settings, client, key)
        try:
            # Each result is given once, however many primaries a cluster has.
            infos = redis_info(client)
            yield from dict.fromkeys(each for info in infos for each in _diagnoses(settings, info))
        except REDIS_ERRORS as error:
            text = f"cannot see Redis's eviction policy: {redis_reason(settings, error)}"
            yield Diagnosis("warn", text, "allow INFO, or make sure that it is not allkeys-*")


def _script_problems(settings: Settings, client: Client, key: str) -> Iterator[Diagnosis]:
    try:
        with client.pipeline(transaction=True) as transaction:
            transaction.watch(key)
            # With this header, Redis refuses the script wherever it would refuse a save.
            transaction.execute_command("EVAL", "#!lua\nredis.call('HLEN', KEYS[1])", 1, key)
            transaction.multi()
            transaction.execute()
    except REDIS_ERRORS as error:
        remedy = (
            "use a Redis 7 or later that is a primary and has memory free, and a user with "
            f"~{settings.redis_prefix}:* +@read +@write +@scripting +@connection "
            "+@transaction"
        )
        yield Diagnosis("fail", f"a worker could not save: {redis_reason(settings, error)}", remedy)


def _diagnoses(settings: Settings, info: dict[str, Any]) -> Iterator[Diagnosis]:
    if fault := redis_fault(info):
        yield Diagnosis("fail", fault)
    else:
        yield Diagnosis("ok", "Redis evicts none of the monitor's state")
    if info.get("cluster_enabled") and settings.redis_layout != "cluster":
        text = "Redis is a node of a cluster, and only its own share of the keys can be reached"
        yield Diagnosis("warn", text, "start the URL with redis+cluster:// or rediss+cluster://")
    if (limit := info.get("maxmemory")) and info["used_memory"] > 0.8 * limit:
        text = f"Redis has used {info['used_memory'] / limit:.0%} of its memory"
        yield Diagnosis("warn", text, "raise maxmemory; workers wait while it is full")
    if not info.get("aof_enabled"):
        text = "Redis has no append-only file, so its restart makes workers read the log again"
        yield Diagnosis("warn", text, "set appendonly yes in redis.conf")
