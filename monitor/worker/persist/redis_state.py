"""One partition's tables in Redis. Only the holder of the latest claim can change them."""

import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from redis import WatchError

from monitor.codec.avro import alert_headers, alert_key, encode_alert
from monitor.engine.partition.formats import STATE_FORMAT, TABLES, migrate, tables_to_load
from monitor.engine.store.tables import Changes, Rows, StoreFailed
from monitor.errors import UserError
from monitor.model.alert import Alert
from monitor.settings import Settings
from monitor.transport.redis_clients import REDIS_ERRORS, Client, redis_reason
from monitor.worker.consume.topic_identity import TopicPin
from monitor.worker.persist import scripts

LAYOUT = 1
"""The version of the meta row and the outbox. STATE_FORMAT is that of the engine's rows."""

Command = tuple[str, list[bytes]]  # its name and its arguments
# redis-py copies each command several times, which takes twice as long for one of megabytes.
_MOST_ARGUMENTS = 128  # even, so that a row stays with its name


class ClaimLost(Exception):
    """Redis no longer holds what this worker last saved. The message says how."""


class Entry(msgspec.Struct, kw_only=True):
    """A record for Kafka. It is saved in Redis, as MessagePack, before it is published."""

    kind: Literal["alert", "dead_letter", "canary"]
    key: bytes | None
    value: bytes
    headers: dict[str, str]
    created: float = msgspec.field(default_factory=time.time)  # epoch seconds
    frontier: int = 0  # how many branches the alert invalidates
    cursor: str = ""  # unique for ever, so that no rebuilt outbox can be mistaken for this one
    maybe_published: bool = False  # it was raised while a rebuild read events again

    @staticmethod
    def of(alert: Alert, kind: Literal["alert", "canary"] = "alert") -> "Entry":
        return Entry(
            kind=kind,
            key=alert_key(alert),
            value=encode_alert(alert),
            headers=alert_headers(alert),
            frontier=alert.invalidate_count,
        )


class Position(msgspec.Struct, frozen=True):
    offset: int = 0  # of the next record
    time: float = 0.0  # see LogClock
    downtime: float = 0.0


class Stored(NamedTuple):
    position: Position
    rows: Rows
    outbox: list[Entry]
    was_torn: bool


class Save(NamedTuple):
    """One save's commands. It is safe to send again if Redis's answer was lost."""

    position: Position
    entries: Sequence[Entry]
    commands: list[Command]
    rows: int

    @property
    def size(self) -> int:
        return sum(sum(map(len, arguments)) for _, arguments in self.commands)


def key_prefix(settings: Settings, partition: int) -> str:
    return f"{settings.redis_prefix}:{{{settings.group}:{partition}}}:"


def refuse_foreign_state(redis: Client, settings: Settings, pin: TopicPin, partition: int) -> None:
    """Raises UserError if a newer release, or another topic, is behind the stored state."""
    key = key_prefix(settings, partition) + "meta"
    if redis.type(key) != b"hash":
        return
    fields: list[Any] = redis.hmget(key, ["layout", "format", "topic"])
    layout, rows_format, pinned = fields
    for stored, known in ((layout, LAYOUT), (rows_format, STATE_FORMAT)):
        if stored and stored.isdigit() and int(stored) > known:
            raise UserError(
                f"the state in Redis ({key}) has format {int(stored)}, from a newer rollwatch; "
                f"this one reads up to {known} and has left it untouched. Upgrade this worker"
            )
    if pinned and (earlier := TopicPin.parse(pinned)):
        pin.refuse_change_from(earlier, settings)


class Tables:
    """Every method blocks, and can raise REDIS_ERRORS."""

    def __init__(self, redis: Client, settings: Settings, pin: TopicPin, partition: int) -> None:
        self.token = secrets.token_hex(8)
        self.pin, self.partition = pin, partition
        prefix = key_prefix(settings, partition)
        self._redis, self._settings = redis, settings
        self._keys = [prefix + "meta", prefix + "outbox", *(f"{prefix}table:{t}" for t in TABLES)]
        self._saves = 0
        self._is_saving = False  # changes have left the engine, and may not have reached Redis

    def claim(self, discard: bool = False) -> Stored:
        """Takes the partition over, and reads all but the namespaces.

        The state is emptied if it is torn, or if `discard` is set.
        """
        refuse_foreign_state(self._redis, self._settings, self.pin, self.partition)
        pin = self.pin.to_text()
        arguments = self.token, LAYOUT, STATE_FORMAT, pin, int(discard)
        found = self._run(self._redis, scripts.CLAIM, *arguments)
        if found == b"newer":
            raise ClaimLost("a newer rollwatch has just claimed it")
        self._saves, self._is_saving = 0, False
        rows_format: Any = self._redis.hget(self._keys[0], "format")
        is_old = int(rows_format or STATE_FORMAT) < STATE_FORMAT
        names = tables_to_load(int(rows_format or STATE_FORMAT))
        reads = self._redis.pipeline(transaction=False)  # a full Redis refuses MULTI
        for table in names:
            reads.hgetall(self._keys[2 + TABLES.index(table)])
        reads.lrange(self._keys[1], 0, -1)
        reads.hmget(self._keys[0], ["token", "position"])
        *tables, outbox, (token, position) = reads.execute()
        if token != self.token.encode():
            raise ClaimLost("another worker has claimed it")
        try:
            stored = Stored(
                msgspec.json.decode(position or b"", type=Position),
                dict(zip(names, tables, strict=True)),
                [msgspec.msgpack.decode(entry, type=Entry) for entry in outbox],
                was_torn=found == b"torn",
            )
            changes = migrate(stored.rows, int(rows_format)) if is_old else {}
        except ValueError:
            return self.claim(discard=True)
        if is_old:
            self.save(self.prepare(stored.position, changes, []))
            return self.claim()
        return stored

    def read(self, wanted: Sequence[tuple[str, Sequence[bytes]]]) -> list[list[bytes]]:
        """Rows of the last save, table by table. Raises StoreFailed, and no error of Redis."""
        if self._is_saving:
            raise StoreFailed("Redis has not confirmed its last save")
        arguments: list[bytes | str | int] = [self.token, self._saves]
        for table, names in wanted:
            arguments += (3 + TABLES.index(table), len(names), *names)
        try:
            found: bytes | list[list[bytes]] = self._run(self._redis, scripts.READ, *arguments)
        except REDIS_ERRORS as error:
            reason = redis_reason(self._settings, error)
            raise StoreFailed(f"cannot read from Redis: {reason}") from None
        if isinstance(found, bytes):
            raise StoreFailed(found.decode())
        return found

    def condemn(self) -> None:
        """Makes the next claim treat the state as torn."""
        self._redis.eval(scripts.CONDEMN, 1, self._keys[0], self.token)

    def prepare(self, position: Position, changes: Changes, entries: Sequence[Entry]) -> Save:
        self._is_saving = True
        meta, outbox, *keys = (key.encode() for key in self._keys)
        commands: list[Command] = [("HSET", [meta, b"dirty", b"1"])]
        if entries:
            commands.append(("RPUSH", [outbox, *map(msgspec.msgpack.encode, entries)]))
        for table, key in zip(TABLES, keys, strict=True):
            if rows := changes.get(table):
                commands += _changing(key, rows)
        return Save(position, entries, commands, rows=sum(map(len, changes.values())))

    def save(self, save: Save) -> None:
        """Writes the rows, position and new outbox entries, all or none. Raises ClaimLost."""
        while True:
            try:
                self._save_if_unchanged(save)
                break
            except WatchError as error:
                # redis-py also raises this for a failure of the connection, which is its context.
                if isinstance(error.__context__, REDIS_ERRORS):
                    raise error.__context__ from None
        self._saves, self._is_saving = self._saves + 1, False

    def _save_if_unchanged(self, save: Save) -> None:
        """Raises WatchError if a key changes between the check of the claim and the write."""
        with self._redis.pipeline(transaction=True) as transaction:
            transaction.watch(*self._keys)
            verdict = self._run(transaction, scripts.BEFORE_SAVE, self.token, self._saves)
            if isinstance(verdict, bytes):
                raise ClaimLost(verdict.decode())
            if verdict:
                return  # an earlier try got through, and only its answer was lost
            transaction.multi()
            # Rows do not go through a script, since Lua would copy and hash every byte of them.
            for name, arguments in save.commands:
                transaction.execute_command(name, *arguments)
            position = msgspec.json.encode(save.position)
            self._run(transaction, scripts.AFTER_SAVE, LAYOUT, STATE_FORMAT, position)
            answers = transaction.execute(raise_on_error=False)
        for answer in answers:
            if isinstance(answer, Exception):
                self.condemn()  # Redis has kept what the other commands did
                raise answer

    def trim(self, keep: int) -> None:
        """Drops all but the newest `keep` outbox entries. Works when Redis is full, too."""
        self._run(self._redis, scripts.TRIM, self.token, self._saves, keep)

    def _run(self, client: Any, script: str, *arguments: str | bytes | int) -> Any:
        # EVALSHA would save little, and on a cluster it needs every primary to load the script.
        # A cluster's pipeline has no `eval` method.
        return client.execute_command("EVAL", script, len(self._keys), *self._keys, *arguments)


def _changing(key: bytes, rows: Mapping[bytes, bytes | None]) -> list[Command]:
    setting: list[bytes] = []
    deleting: list[bytes] = []
    for name, row in rows.items():
        if row is None:
            deleting.append(name)
        else:
            setting += (name, row)
    return [
        (command, [key, *arguments[start : start + _MOST_ARGUMENTS]])
        for command, arguments in (("HSET", setting), ("HDEL", deleting))
        for start in range(0, len(arguments), _MOST_ARGUMENTS)
    ]
