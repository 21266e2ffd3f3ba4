"""redis-py's clients and pipelines, with their commands sent by a `Plan`.

redis-py then reads the plan's replies as if they came from Redis. So its own code decodes them,
calls its callbacks, and raises its errors.
"""

from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import redis
import redis.asyncio
from redis.client import EMPTY_RESPONSE
from redis.exceptions import RedisError, ResponseError

from monitor.sdk.adapters.redis.adapter import RedisAdapter
from monitor.sdk.adapters.redis.commands import Words
from monitor.sdk.adapters.redis.plans import Plan, Route
from monitor.sdk.adapters.redis.script import AS_BYTES


class _Replay:
    """A connection that sends nothing, and has its replies already."""

    _resp2_fallback = False

    def __init__(self, route: Route, replies: list[Any], connection: Any = None) -> None:
        self._encoder, self._replies, self._connection = route.encoder, iter(replies), connection

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def pack_commands(self, commands: Iterable[Words]) -> list[bytes]:
        return []

    def send_packed_command(self, *arguments: Any, **options: Any) -> Any:
        pass

    def read_response(self, disable_decoding: bool = False, **options: Any) -> Any:
        reply = next(self._replies)
        if isinstance(reply, Exception):
            raise reply
        is_raw = disable_decoding or not self._encoder.decode_responses
        return reply if is_raw else self._decoded(reply)

    def _decoded(self, reply: Any) -> Any:
        if isinstance(reply, dict):
            return {self._decoded(key): self._decoded(value) for key, value in reply.items()}
        if isinstance(reply, list | set):
            return type(reply)(map(self._decoded, reply))
        return self._encoder.decode(reply)


class _AsyncReplay(_Replay):
    async def send_packed_command(self, *arguments: Any, **options: Any) -> None:
        pass

    async def read_response(self, disable_decoding: bool = False, **options: Any) -> Any:
        return super().read_response(disable_decoding)


def _carry_out(plan: Plan, connection: Any) -> None:
    while plan.wire:
        replies: list[Any] = []
        try:
            connection.send_packed_command(connection.pack_commands(plan.wire))
            for _ in plan.wire:
                try:
                    replies.append(connection.read_response(disable_decoding=True))
                except ResponseError as error:
                    replies.append(error)
        except RedisError:
            if plan.is_answered:  # what was popped must reach the application
                return
            raise
        plan.receive(replies)


async def _carry_out_async(plan: Plan, connection: Any) -> None:
    while plan.wire:
        replies: list[Any] = []
        try:
            await connection.send_packed_command(connection.pack_commands(plan.wire))
            for _ in plan.wire:
                try:
                    replies.append(await connection.read_response(disable_decoding=True))
                except ResponseError as error:
                    replies.append(error)
        except RedisError:
            if plan.is_answered:
                return
            raise
        plan.receive(replies)


class _StandIn:
    """Shares the client's state, so that all the methods that it inherits work."""

    def __init__(self, route: Route) -> None:
        self._route = route

    def __getattr__(self, name: str) -> Any:
        if name == "_route":  # while it is being copied
            raise AttributeError(name)
        return getattr(self._route.client, name)

    def __repr__(self) -> str:
        return f"<watched Redis {self._route.adapter.name!r}>"

    def __del__(self) -> None:
        """The connections are the client's."""

    def client(self) -> Any:
        return stand_in(self._route.adapter, self._route.client.client())

    def lock(self, *arguments: Any, **options: Any) -> Any:
        """A lock is no branch's state: a rollback must neither release it nor bring it back."""
        return self._route.client.lock(*arguments, **options)

    def pipeline(self, *arguments: Any, **options: Any) -> Any:
        pipeline = self._route.client.pipeline(*arguments, **options)
        pipeline.__class__ = _AsyncPipeline if isinstance(self, redis.asyncio.Redis) else _Pipeline
        pipeline._route = self._route
        return pipeline

    def roll_back_abandoned(self) -> None:
        """What every command does first: see to the branches whose leases have run out."""
        self._route.adapter.roll_back_abandoned()

    def _pipeline_for(self, plan: Plan, words: Words, options: dict[str, Any]) -> Any:
        """A command and its notes must share a connection."""
        pipeline = self.pipeline(transaction=False)
        pipeline.command_stack, pipeline._plan = [(words, options)], plan
        return pipeline


def _only(replies: list[Any]) -> Any:
    if isinstance(replies[0], Exception):
        raise replies[0]
    return replies[0]


class WatchedRedis(_StandIn, redis.Redis):
    def execute_command(self, *words: Any, **options: Any) -> Any:
        client = self._route.client
        with closing(Plan(self._route, [words])) as plan:
            if plan.is_plain:
                return client.execute_command(*words, **options)
            while plan.is_one_call:
                try:
                    reply = client.execute_command(*plan.wire[0], **AS_BYTES)
                except ResponseError as error:
                    reply = error
                plan.receive([reply])
            if plan.wire:
                return _only(self._pipeline_for(plan, words, options).execute(False))
        return client.parse_response(_Replay(self._route, plan.replies), words[0], **options)

    def close(self) -> None:
        self._route.client.close()


class WatchedAsyncRedis(_StandIn, redis.asyncio.Redis):  # type: ignore[misc]
    async def execute_command(self, *words: Any, **options: Any) -> Any:
        client = self._route.client
        with closing(Plan(self._route, [words])) as plan:
            if plan.is_plain:
                return await client.execute_command(*words, **options)
            while plan.is_one_call:
                try:
                    reply = await client.execute_command(*plan.wire[0], **AS_BYTES)
                except ResponseError as error:
                    reply = error
                plan.receive([reply])
            if plan.wire:
                return _only(await self._pipeline_for(plan, words, options).execute(False))
        replay = _AsyncReplay(self._route, plan.replies)
        return await client.parse_response(replay, words[0], **options)

    async def initialize(self) -> Any:
        await self._route.client.initialize()
        return self

    async def aclose(self, *arguments: Any, **options: Any) -> None:
        await self._route.client.aclose(*arguments, **options)


class _Queue:
    """The plan is made once for each `execute`, so that a retry sends the same requests."""

    _route: Route
    _plan: Plan | None = None
    watching: bool

    def _plan_for(self, commands: Sequence[tuple[Words, Any]], is_transaction: bool) -> Plan:
        if self._plan is None:
            sent = [
                words
                for words, options in commands
                if not (is_transaction and EMPTY_RESPONSE in options)  # redis-py leaves those out
            ]
            self._plan = Plan(self._route, sent, is_transaction, self.watching)
        return self._plan

    def _close_plan(self) -> None:
        plan, self._plan = self._plan, None
        if plan is not None:
            plan.close()


class _Pipeline(_Queue, redis.client.Pipeline):
    def execute(self, raise_on_error: bool = True) -> list[Any]:
        try:
            return super().execute(raise_on_error)
        finally:
            self._close_plan()

    def _answered(self, connection: Any, plan: Plan) -> Any:
        _carry_out(plan, connection)
        return connection if plan.is_plain else _Replay(self._route, plan.replies, connection)

    def _execute_transaction(self, connection: Any, commands: Any, raise_on_error: bool) -> Any:
        answered = self._answered(connection, self._plan_for(commands, True))
        return super()._execute_transaction(answered, commands, raise_on_error)

    def _execute_pipeline(self, connection: Any, commands: Any, raise_on_error: bool) -> Any:
        answered = self._answered(connection, self._plan_for(commands, False))
        return super()._execute_pipeline(answered, commands, raise_on_error)  # type: ignore[no-untyped-call]

    def _send_command_parse_response(
        self, conn: Any, command_name: Any, *words: Any, **options: Any
    ) -> Any:
        """A command between WATCH and MULTI, which redis-py does not send again."""
        with closing(Plan(self._route, [words])) as plan:
            if plan.is_plain:
                return super()._send_command_parse_response(conn, command_name, *words, **options)  # type: ignore[no-untyped-call]
            return self.parse_response(self._answered(conn, plan), command_name, **options)  # type: ignore[no-untyped-call]


class _AsyncPipeline(_Queue, redis.asyncio.client.Pipeline):  # type: ignore[misc]
    async def execute(self, raise_on_error: bool = True) -> Any:
        try:
            return await super().execute(raise_on_error)
        finally:
            self._close_plan()

    async def _answered(self, connection: Any, plan: Plan) -> Any:
        await _carry_out_async(plan, connection)
        return connection if plan.is_plain else _AsyncReplay(self._route, plan.replies, connection)

    async def _execute_transaction(
        self, connection: Any, commands: Any, raise_on_error: Any
    ) -> Any:
        answered = await self._answered(connection, self._plan_for(commands, True))
        return await super()._execute_transaction(answered, commands, raise_on_error)

    async def _execute_pipeline(self, connection: Any, commands: Any, raise_on_error: bool) -> Any:
        answered = await self._answered(connection, self._plan_for(commands, False))
        return await super()._execute_pipeline(answered, commands, raise_on_error)

    async def _send_command_parse_response(
        self, conn: Any, command_name: Any, *words: Any, **options: Any
    ) -> Any:
        with closing(Plan(self._route, [words])) as plan:
            if plan.is_plain:
                return await super()._send_command_parse_response(
                    conn, command_name, *words, **options
                )  # type: ignore[no-untyped-call]
            return await self.parse_response(
                await self._answered(conn, plan), command_name, **options
            )


def stand_in(
    adapter: RedisAdapter, client: object, counters: str | Iterable[str] = ()
) -> WatchedRedis | WatchedAsyncRedis:
    adapter.admit(client, counters)
    route = Route(adapter, client)
    is_async = isinstance(client, redis.asyncio.Redis)
    return WatchedAsyncRedis(route) if is_async else WatchedRedis(route)
