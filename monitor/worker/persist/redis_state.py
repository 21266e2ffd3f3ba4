"""One partition's tables in Redis. Only the holder of the latest claim can change them."""

import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from redis import Redis, RedisError

from monitor.codec.avro import encode_alert
from monitor.engine.partition.formats import STATE_FORMAT, TABLES, migrate, tables_to_load
from monitor.engine.store.tables import Changes, Rows, StoreFailed
from monitor.errors import UserError
from monitor.model.alert import Alert
from monitor.settings import Settings
from monitor.transport.clients import redis_for
from monitor.transport.redis_transaction import Command, PartlyRun, command, run_if
from monitor.worker.consume.topic_identity import TopicPin
from monitor.worker.persist import scripts

LAYOUT = 1
"""The version of the meta row and the outbox. STATE_FORMAT is that of the engine's rows."""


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
    maybe_published: bool = False  # raised while going over old ground

    @staticmethod
    def of(alert: Alert, kind: Literal["alert", "canary"] = "alert") -> "Entry":
        headers = {name: getattr(alert, name) for name in ("id", "event_class", "rule", "severity")}
        key, value, frontier = alert.incident.encode(), encode_alert(alert), alert.invalidate_count
        return Entry(kind=kind, key=key, value=value, headers=headers, frontier=frontier)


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
    """Safe to send again when its fate is unknown."""

    position: Position
    entries: Sequence[Entry]
    commands: list[Command]
    rows: int

    @property
    def size(self) -> int:
        return sum(sum(map(len, words)) for words in self.commands)


def key_prefix(settings: Settings, partition: int) -> str:
    return f"{settings.redis_prefix}:{{{settings.group}:{partition}}}:"


def refuse_foreign_state(redis: Redis, settings: Settings, pin: TopicPin, partition: int) -> None:
    """Raises UserError if a newer release, or another topic, is behind the stored state."""
    key = key_prefix(settings, partition) + "meta"
    redis = redis_for(redis, settings, key)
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
    """Every method blocks, and can raise RedisError."""

    def __init__(self, redis: Redis, settings: Settings, pin: TopicPin, partition: int) -> None:
        self.token = secrets.token_hex(8)
        self.pin, self.partition = pin, partition
        prefix = key_prefix(settings, partition)
        redis = redis_for(redis, settings, prefix)
        self._redis, self._settings = redis, settings
        self._keys = [prefix + "meta", prefix + "outbox", *(f"{prefix}table:{t}" for t in TABLES)]
        self._saves = 0
        self._is_saving = False  # changes have left the engine, and may not have reached Redis
        self._read = redis.register_script(scripts.READ)
        self._condemn = redis.register_script(scripts.CONDEMN)
        self._claim = redis.register_script(scripts.CLAIM)
        self._trim = redis.register_script(scripts.TRIM)

    def claim(self, discard: bool = False) -> Stored:
        """Takes the partition over, and reads all but the namespaces.

        What is torn, or to `discard`, is emptied.
        """
        refuse_foreign_state(self._redis, self._settings, self.pin, self.partition)
        pin = self.pin.to_text()
        found = self._claim(self._keys, [self.token, LAYOUT, STATE_FORMAT, pin, int(discard)])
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
        """Rows of the last save, table by table. Raises StoreFailed, and never RedisError."""
        if self._is_saving:
            raise StoreFailed("Redis has not confirmed its last save")
        arguments: list[bytes | str | int] = [self.token, self._saves]
        for table, names in wanted:
            arguments += (3 + TABLES.index(table), len(names), *names)
        try:
            found: bytes | list[list[bytes]] = self._read(self._keys, arguments)
        except RedisError as error:
            raise StoreFailed(f"cannot read from Redis: {self._settings.redact(error)}") from None
        if isinstance(found, bytes):
            raise StoreFailed(found.decode())
        return found

    def condemn(self) -> None:
        """Has the next claim take the state as torn."""
        self._condemn(self._keys[:1], [self.token])

    def prepare(self, position: Position, changes: Changes, entries: Sequence[Entry]) -> Save:
        self._is_saving = True
        meta, outbox, *keys = self._keys
        commands = [command("HSET", meta, "dirty", 1)]
        if entries:
            commands.append(command("RPUSH", outbox, *map(msgspec.msgpack.encode, entries)))
        for table, key in zip(TABLES, keys, strict=True):
            if rows := changes.get(table):
                commands += _changing(key, rows)
        position_text = msgspec.json.encode(position)
        commands.append(self._script(scripts.AFTER_SAVE, LAYOUT, STATE_FORMAT, position_text))
        return Save(position, entries, commands, rows=sum(map(len, changes.values())))

    def save(self, save: Save) -> None:
        """Rows, position and new outbox entries, all or none. Raises ClaimLost."""
        check = self._script(scripts.BEFORE_SAVE, self.token, self._saves)
        try:
            refusal = run_if(self._redis, self._keys, check, save.commands)
        except PartlyRun:
            self.condemn()
            raise
        if isinstance(refusal, bytes):
            raise ClaimLost(refusal.decode())
        self._saves, self._is_saving = self._saves + 1, False

    def trim(self, keep: int) -> None:
        """Drops all but the newest `keep` outbox entries. Works when Redis is full, too."""
        self._trim(self._keys, [self.token, self._saves, keep])

    def _script(self, script: str, *arguments: str | bytes | int) -> Command:
        return command("EVAL", script, len(self._keys), *self._keys, *arguments)


def _changing(key: str, rows: Mapping[bytes, bytes | None]) -> list[Command]:
    setting, deleting = command("HSET", key), command("HDEL", key)
    for name, row in rows.items():
        if row is None:
            deleting.append(name)
        else:
            setting += (name, row)
    return [each for each in (setting, deleting) if len(each) > 2]
