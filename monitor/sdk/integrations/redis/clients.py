"""Observes each kind of client as it sends commands, and gets their replies."""

import sys
from collections.abc import Sequence
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Any

from monitor.sdk.adapters.redis import commands
from monitor.sdk.adapters.redis.commands import Words
from monitor.sdk.integrations.base import Observation, around, current_branch, settings, the_watch
from monitor.sdk.integrations.redis.names import cluster_namespace, key_text, server_namespace

if TYPE_CHECKING:
    from monitor.sdk.branches import Branch
    from monitor.sdk.integrations.redis.reports import Database

_ADAPTER = commands.__name__.rpartition(".")[0]  # `watch.redis`, which reports for itself
_ADAPTERS_CLIENT = f"{_ADAPTER}.client"

_databases: dict[str, "Database"] = {}
# A cluster's client may send one command as a pipeline of parts. Each part adds itself here.
_parts_sent: ContextVar[list[Words] | None] = ContextVar("rollwatch redis", default=None)


def attach(redis: Any) -> None:
    refusals = (redis.ResponseError, redis.DataError, redis.AuthenticationError)
    never_ran = (redis.WatchError, redis.exceptions.ExecAbortError, redis.DataError)

    def command(client: object, *words: object, **_: object) -> Observation:
        if not _matters(branch := current_branch(), client):
            return
        try:
            replies = [(yield)]
        except refusals:
            return
        except BaseException:
            replies = None
        _report(server_namespace(client), branch, [words], replies)

    def pipeline(client: Any, *_: object, **__: object) -> Observation:
        if not _matters(branch := current_branch(), client):
            return
        queued = [words for words, _options in client.command_stack]
        try:
            replies = yield
        except never_ran:
            return
        except BaseException:  # after one command's error, the others' replies are lost
            replies = None
        _report(server_namespace(client), branch, queued, replies)

    def cluster_command(client: object, *words: object, **_: object) -> Observation:
        client = getattr(client, "_pipe", client)  # a transaction sends for its pipeline
        if not _matters(branch := current_branch(), client):
            return
        parts: list[Words] = []
        outer = _parts_sent.set(parts)
        try:
            replies = [(yield)]
        except refusals:
            return
        except BaseException:
            replies = None
        finally:
            _parts_sent.reset(outer)
        if not parts:
            _report(cluster_namespace(client), branch, [words], replies)

    def cluster_pipeline(client: Any, *_: object, **__: object) -> Observation:
        if not _matters(branch := current_branch(), client):
            return
        queued = [each.args for each in _cluster_queue(client)]
        if (parts := _parts_sent.get()) is not None:
            parts += queued
        try:
            replies = yield
        except never_ran:
            return
        except BaseException:
            replies = None
        _report(cluster_namespace(client), branch, queued, replies)

    for package in (redis, redis.asyncio):
        around(package.Redis, "execute_command")(command)
        around(package.client.Pipeline, "immediate_execute_command")(command)
        around(package.client.Pipeline, "execute")(pipeline)
        around(package.cluster.RedisCluster, "execute_command")(cluster_command)
        around(package.cluster.ClusterPipeline, "execute")(cluster_pipeline)
        if transaction := getattr(package.cluster, "TransactionStrategy", None):
            around(transaction, "_immediate_execute_command")(cluster_command)


def _cluster_queue(pipeline: Any) -> Sequence[Any]:
    """Version 5 keeps the commands in the pipeline itself."""
    if (strategy := getattr(pipeline, "_execution_strategy", None)) is not None:
        return strategy._command_queue  # type: ignore[no-any-return]
    return getattr(pipeline, "_command_stack", None) or getattr(pipeline, "command_stack", ())


def _matters(branch: "Branch | None", client: object) -> bool:
    """Outside a run, only atomic keys do, so a broker's or a cache's traffic costs nothing."""
    if branch is None and not settings().policy.atomic:
        return False
    if _ADAPTERS_CLIENT not in sys.modules:
        return True
    if type(client).__module__.startswith(_ADAPTER):
        return False
    frame = sys._getframe(4)  # past the observer and its shield
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("redis."):
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith(_ADAPTER)


def _report(
    namespace: str | None,
    branch: "Branch | None",
    sent: Sequence[Words],
    replies: Sequence[object] | None,
) -> None:
    if namespace is not None and (branch is not None or _has_an_atomic_key(namespace, sent)):
        _database(namespace).report(branch, sent, replies)


def _has_an_atomic_key(namespace: str, sent: Sequence[Words]) -> bool:
    policy = settings().policy
    for words in sent:
        for key in commands.access(commands.spelled_out(words)).keys:
            if policy.is_atomic(namespace, key_text(key)):
                return True
    return False


@cache
def _database(name: str) -> "Database":
    watch = the_watch()  # first, since it imports the SDK under a lock
    from monitor.sdk.integrations.redis.reports import Database

    with watch._core.lock:  # two threads can both miss the cache
        if name not in _databases:
            _databases[name] = Database(watch, name)
    return _databases[name]
