"""The Lua script, and the clients that run it."""

import inspect
import re
from collections.abc import Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any

import redis
import redis.asyncio
from redis.backoff import FullJitterBackoff
from redis.client import NEVER_DECODE
from redis.exceptions import NoScriptError
from redis.retry import Retry

from monitor.errors import UserError

_ALWAYS = ("branches", "cells", "lists", "keys", "reads", "commands", "needs")
# Each of these becomes a function of its name, which is made only if needs.lua asks for it.
_ON_DEMAND = "read_commands write_commands list_commands notes writes losers outcomes upgrade"


def _lua(name: str) -> str:
    """Without comments and indents, since the source is sometimes sent along."""
    text = files(__package__).joinpath("lua", f"{name}.lua").read_text()
    return re.sub(r"(?m)^ +| *-- .*$", "", text)


SOURCE = "".join(
    [
        *map(_lua, _ALWAYS),
        *(
            f"local {name} = needs.{name} and function()\n{_lua(name)}end\n"
            for name in _ON_DEMAND.split()
        ),
        _lua("requests"),
    ]
).encode()
SHA = sha1(SOURCE, usedforsecurity=False).hexdigest()
AS_BYTES = {NEVER_DECODE: True}

_BLOCKING_CONNECTIONS: dict[type, type] = {
    redis.asyncio.Connection: redis.Connection,
    redis.asyncio.SSLConnection: redis.SSLConnection,
    redis.asyncio.UnixDomainSocketConnection: redis.UnixDomainSocketConnection,
}
_OF_THE_LOOP = ("retry", "redis_connect_func", "maint_notifications_config")


def evaluate(client: Any, arguments: Sequence[object]) -> Any:
    """`arguments` begin with the number of keys."""
    try:
        return client.execute_command("EVALSHA", SHA, *arguments, **AS_BYTES)
    except NoScriptError:
        return client.execute_command("EVAL", SOURCE, *arguments, **AS_BYTES)


def address_of(client: object) -> tuple[object, ...]:
    if not isinstance(client, redis.Redis | redis.asyncio.Redis):
        raise UserError(
            f"watch.redis takes a redis.Redis or a redis.asyncio.Redis, not {type(client).__name__}"
            ". Redis Cluster cannot change a key and the bookkeeping in one step."
        )
    pool = client.connection_pool
    options = pool.connection_kwargs
    place = getattr(pool, "service_name", None) or options.get("path")
    server = place or (options.get("host", "localhost"), options.get("port", 6379))
    return server, int(options.get("db") or 0)


def blocking_client(client: Any, given: redis.Redis | None) -> redis.Redis:
    """For commits, rollbacks and leases, which are plain calls whatever the client."""
    if given is not None:
        return given
    if isinstance(client, redis.Redis):
        return client
    pool = client.connection_pool
    kind = _BLOCKING_CONNECTIONS.get(pool.connection_class)
    if kind is None:
        raise UserError(
            f"commits need a blocking client, and none can be made for {pool.connection_class}: "
            "pass blocking=, a redis.Redis for the same database"
        )
    known = {*inspect.signature(redis.Redis).parameters, "path"}.difference(_OF_THE_LOOP)
    options = {name: value for name, value in pool.connection_kwargs.items() if name in known}
    retry = Retry(FullJitterBackoff(), 3)  # as an idle connection may have been closed
    return redis.Redis.from_pool(redis.ConnectionPool(kind, retry=retry, **options))
