"""redis-py. It only looks at commands and their replies, and sends nothing of its own."""

import os
import socket
import sys
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from monitor.sdk.adapters.redis import commands
from monitor.sdk.instrument.family import say_once
from monitor.sdk.integrations.base import Observation, around, current_branch, settings, the_watch

if TYPE_CHECKING:
    from monitor.sdk.branches import Branch
    from monitor.sdk.integrations.redis.reports import Database

_ADAPTER = commands.__name__.rpartition(".")[0]  # `watch.redis`, which reports for itself
_THIS_HOST = ("localhost", "127.0.0.1", "::1")

_databases: dict[str, "Database"] = {}


def attach(redis: Any) -> None:
    refusals = (redis.ResponseError, redis.DataError, redis.AuthenticationError)

    @around(redis.Redis, "execute_command")
    @around(redis.asyncio.Redis, "execute_command")
    @around(redis.client.Pipeline, "immediate_execute_command")
    @around(redis.asyncio.client.Pipeline, "immediate_execute_command")
    def command(client: object, *words: object, **_: object) -> Observation:
        if not _matters(branch := current_branch()):
            return
        try:
            reply = yield
        except refusals:
            return
        except BaseException:
            _report(client, branch, [words], None)
        else:
            _report(client, branch, [words], [reply])

    @around(redis.client.Pipeline, "execute")
    @around(redis.asyncio.client.Pipeline, "execute")
    def pipeline(client: Any, *_: object, **__: object) -> Observation:
        if not _matters(branch := current_branch()):
            return
        queued = [words for words, _options in client.command_stack]
        try:
            replies = yield
        except (redis.WatchError, redis.exceptions.ExecAbortError, redis.DataError):
            return
        except BaseException:  # after one command's error, the others' replies are lost
            _report(client, branch, queued, None)
        else:
            _report(client, branch, queued, replies)

    @around(redis.cluster.RedisCluster, "__init__")
    @around(redis.asyncio.cluster.RedisCluster, "__init__")
    def cluster(*_: object, **__: object) -> Observation:
        say_once("the commands of a RedisCluster are not watched.")
        yield


def _matters(branch: "Branch | None") -> bool:
    """Outside a run, only atomic keys do, so a broker's or a cache's traffic costs nothing."""
    if branch is None and not settings().policy.atomic:
        return False
    if f"{_ADAPTER}.client" not in sys.modules:
        return True
    frame = sys._getframe(4)  # past the observer and its shield
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("redis."):
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith(_ADAPTER)


def _report(
    client: Any, branch: "Branch | None", sent: list[Any], replies: Sequence[object] | None
) -> None:
    if type(client).__module__.startswith(_ADAPTER):
        return
    pool = client.connection_pool
    options = pool.connection_kwargs
    place = getattr(pool, "service_name", None) or options.get("path")
    name = _namespace(place, options.get("host"), options.get("port"), options.get("db"))
    for number, given in enumerate(sent):
        words = commands.spelled_out(given)
        if branch is None and not any(_is_atomic(name, e) for e in commands.access(words).keys):
            continue
        if replies is not None and isinstance(replies[number], Exception):
            continue
        database, acts_of, unknown = _database(name)
        for act in acts_of(words, unknown if replies is None else replies[number]):
            if branch is not None or _is_atomic(name, act.key):
                database.report(branch, act, _text(act.key))


@lru_cache(256)
def _namespace(place: str | None, host: str | None, port: int | None, db: int | None) -> str:
    """A loopback address is another server on each host."""
    if place is None:
        host = socket.gethostname() if (host or "localhost") in _THIS_HOST else host
        place = f"{host}:{port or 6379}"
    elif os.sep in place:
        place = f"{socket.gethostname()}:{place}"
    return f"redis/{place}/{db or 0}"


@cache
def _database(name: str) -> tuple["Database", Any, object]:
    watch = the_watch()  # first, since it imports the SDK under a lock
    from monitor.sdk.integrations.redis.acts import acts_of
    from monitor.sdk.integrations.redis.reports import Database
    from monitor.sdk.report.digests import UNKNOWN

    with watch._core.lock:  # two threads can both miss the cache
        if name not in _databases:
            _databases[name] = Database(watch, name)
    return _databases[name], acts_of, UNKNOWN


def _is_atomic(namespace: str, key: object) -> bool:
    return settings().policy.is_atomic(namespace, _text(key))


def _text(key: object) -> str:
    if isinstance(key, bytes | bytearray | memoryview):
        return bytes(key).decode(errors="surrogateescape")
    return str(key)
