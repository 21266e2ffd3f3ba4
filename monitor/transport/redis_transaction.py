"""A Redis transaction that runs only if a script allows it.

Rows do not go through the script itself: Lua would copy and hash every byte of them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from redis import Redis, ResponseError

_CHUNK_BYTES = 100_000  # a save can be tens of megabytes, and is never copied whole

Command = list[bytes]


class PartlyRun(ResponseError):
    """A command failed within the transaction, and Redis has kept what the others did."""


def command(*words: str | bytes | int) -> Command:
    return [word if isinstance(word, bytes) else str(word).encode() for word in words]


def run_if(redis: Redis, keys: Sequence[str], check: Command, commands: Sequence[Command]) -> Any:
    """The commands run if `check` gives 0 and none of the keys changes in between.

    Returns what it gave, and can raise RedisError.
    """
    opening = command("WATCH", *keys), check, command("MULTI")
    connection: Any = redis.connection_pool.get_connection()
    try:
        while True:
            # The commands wait for the answer to MULTI: without it, each would run by itself.
            _, verdict, _ = _ask(connection, opening)
            if verdict:
                connection.disconnect()  # which ends the transaction
                return verdict
            *_, answers = _ask(connection, [*commands, command("EXEC")])
            if answers is not None:
                for answer in answers:
                    if isinstance(answer, Exception):
                        raise PartlyRun(answer)
                return verdict
    except BaseException:
        connection.disconnect()
        raise
    finally:
        redis.connection_pool.release(connection)


def _ask(connection: Any, commands: Sequence[Command]) -> list[Any]:
    connection.send_packed_command(_packed(commands))
    return [connection.read_response() for _ in commands]


def _packed(commands: Sequence[Command]) -> Iterator[bytearray]:
    """Packing a save with redis-py or hiredis takes a tenth of the worker's time."""
    chunk = bytearray()
    for words in commands:
        chunk += b"*%d\r\n" % len(words)
        for word in words:
            chunk += b"$%d\r\n%b\r\n" % (len(word), word)
            if len(chunk) > _CHUNK_BYTES:
                yield chunk
                chunk = bytearray()
    yield chunk
