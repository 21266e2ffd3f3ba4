"""What a Redis command did, as far as its words and redis-py's reply prove it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from monitor.sdk.adapters.redis.commands import Words, access, spelled_out, text_of
from monitor.sdk.report.digests import ABSENT, UNKNOWN

PRESENT = b"1"  # the value of a member, or of an entry


class Operation(Struct):
    """`part` is a field, a member or an element. Without one, it is the whole key."""

    kind: Literal["read", "write", "add", "push", "pop", "list", "delete", "unknown"]
    key: Any
    part: Any = None
    value: Any = UNKNOWN
    before: Any = UNKNOWN
    amount: int = 0  # of an increment
    items: Iterable[tuple[Any, Any]] = ()  # of a listing: each part, with its value
    changed_nothing: bool = False  # it found the cell as it would have left it


Operations = Iterable[Operation]
Follow = Callable[[Words, Any], Operations]
_EXPIRIES = ("EXPIRE", "PEXPIRE", "EXPIREAT", "PEXPIREAT", "PERSIST")
_NO_CHANGE = frozenset([*_EXPIRIES, *(f"H{name}" for name in _EXPIRIES), "XACK", "XGROUP"])
_COMPARISONS = frozenset(["IFEQ", "IFNE", "IFDEQ", "IFDNE"])
_NO_OPTIONS: frozenset[str] = frozenset()
_FOLLOWED: dict[str, Follow] = {}


def operations_of(words: Words, reply: object) -> Operations:
    """The reply is UNKNOWN if none came."""
    if words[0] not in _FOLLOWED:
        words = spelled_out(words)
    if reply is not UNKNOWN and (follow := _FOLLOWED.get(words[0])):
        return follow(words, reply)
    return () if words[0] in _NO_CHANGE else _unknown_writes(words)


def _unknown_writes(words: Words) -> Operations:
    return [Operation("unknown", key) for key in access(words).writes]


def _follows(names: str) -> Callable[[Follow], Follow]:
    def register(follow: Follow) -> Follow:
        _FOLLOWED.update(dict.fromkeys(names.split(), follow))
        return follow

    return register


def _held(reply: object) -> object:
    return ABSENT if reply is None else reply


def _pairs(words: Words) -> Iterator[tuple[Any, Any]]:
    return zip(words[::2], words[1::2], strict=False)


def _each_or_none(count: int, operations: list[Operation]) -> Operations:
    """A reply that counts the changes says which they were only if it is all, or none."""
    if count == len(operations):
        return operations
    if count:
        return [replace(operation, value=UNKNOWN, before=UNKNOWN) for operation in operations]
    return [
        replace(operation, kind="write", before=operation.value, changed_nothing=True)
        for operation in operations
    ]


@_follows("GET GETEX")
def _get(words: Words, reply: Any) -> Operations:
    return [Operation("read", words[1], None, _held(reply))]


@_follows("MGET")
def _mget(words: Words, reply: Any) -> Operations:
    pairs = zip(words[1:], reply, strict=False)
    return [Operation("read", key, None, value) for key, value in pairs if value is not None]


@_follows("SET")
def _set(words: Words, reply: Any) -> Operations:
    options = set(map(text_of, words[3:])) if len(words) > 3 else _NO_OPTIONS
    if not options.isdisjoint(_COMPARISONS):
        return _unknown_writes(words)
    if "GET" not in options:
        before = ABSENT if "NX" in options else UNKNOWN
        return [Operation("write", words[1], None, words[2], before)] if reply else ()
    seen = Operation("read", words[1], None, _held(reply))
    is_refused = ("XX" if reply is None else "NX") in options
    return (
        [seen] if is_refused else [seen, Operation("write", words[1], None, words[2], seen.value)]
    )


@_follows("GETSET")
def _getset(words: Words, reply: Any) -> Operations:
    return _set([*words, "GET"], reply)


@_follows("SETNX")
def _setnx(words: Words, reply: Any) -> Operations:
    return _set([*words, "NX"], reply)


@_follows("SETEX PSETEX")
def _setex(words: Words, reply: Any) -> Operations:
    return [Operation("write", words[1], None, words[3])]


@_follows("MSET MSETNX")
def _mset(words: Words, reply: Any) -> Operations:
    before = ABSENT if words[0] == "MSETNX" else UNKNOWN
    return [
        Operation("write", key, None, value, before) for key, value in _pairs(words[1:]) if reply
    ]


@_follows("GETDEL")
def _getdel(words: Words, reply: Any) -> Operations:
    seen = Operation("read", words[1], None, _held(reply))
    return [seen] if reply is None else [seen, Operation("write", words[1], None, ABSENT, reply)]


@_follows("DEL UNLINK")
def _delete(words: Words, reply: Any) -> Operations:
    return _each_or_none(reply, [Operation("delete", key, None, ABSENT) for key in words[1:]])


@_follows("INCR DECR INCRBY DECRBY HINCRBY")
def _increment(words: Words, reply: Any) -> Operations:
    amount = (int(words[-1]) if len(words) > 2 else 1) * (-1 if words[0][0] == "D" else 1)
    field = words[2] if words[0] == "HINCRBY" else None
    return [Operation("add", words[1], field, reply, reply - amount, amount)] if amount else ()


@_follows("HGET HMGET")
def _hget(words: Words, reply: Any) -> Operations:
    pairs = zip(words[2:], [reply] if words[0] == "HGET" else reply, strict=False)
    return [Operation("read", words[1], field, _held(value)) for field, value in pairs]


@_follows("HGETALL")
def _hgetall(words: Words, reply: Any) -> Operations:
    return [Operation("list", words[1], items=reply.items())]


@_follows("HSET HMSET HSETNX")
def _hset(words: Words, reply: Any) -> Operations:
    fields = dict(_pairs(words[2:]))
    if words[0] == "HSETNX" and not reply:
        return ()
    before = ABSENT if words[0] != "HMSET" and reply == len(fields) else UNKNOWN
    return [Operation("write", words[1], field, value, before) for field, value in fields.items()]


@_follows("HDEL SREM ZREM XDEL")
def _remove(words: Words, reply: Any) -> Operations:
    before = PRESENT if words[0] in ("SREM", "XDEL") else UNKNOWN
    return _each_or_none(
        reply, [Operation("write", words[1], e, ABSENT, before) for e in words[2:]]
    )


@_follows("SADD")
def _sadd(words: Words, reply: Any) -> Operations:
    return _each_or_none(
        reply, [Operation("write", words[1], e, PRESENT, ABSENT) for e in words[2:]]
    )


@_follows("SISMEMBER SMISMEMBER")
def _sismember(words: Words, reply: Any) -> Operations:
    pairs = zip(words[2:], [reply] if words[0] == "SISMEMBER" else reply, strict=False)
    return [
        Operation("read", words[1], each, PRESENT if is_in else ABSENT) for each, is_in in pairs
    ]


@_follows("SMEMBERS")
def _smembers(words: Words, reply: Any) -> Operations:
    return [Operation("list", words[1], items=((each, PRESENT) for each in reply))]


@_follows("ZADD")
def _zadd(words: Words, reply: Any) -> Operations:
    if text_of(words[2]) in ("NX", "XX", "GT", "LT", "CH", "INCR"):
        return _unknown_writes(words)
    scores = {member: float(score) for score, member in _pairs(words[2:])}
    before = ABSENT if reply == len(scores) else UNKNOWN
    return [Operation("write", words[1], member, score, before) for member, score in scores.items()]


@_follows("ZSCORE")
def _zscore(words: Words, reply: Any) -> Operations:
    return [Operation("read", words[1], words[2], ABSENT if reply is None else float(reply))]


@_follows("RPUSH LPUSH RPUSHX LPUSHX")
def _push(words: Words, reply: Any) -> Operations:
    return [Operation("push", words[1], each) for each in words[2:] if reply]


@_follows("LPOP RPOP")
def _pop(words: Words, reply: Any) -> Operations:
    popped = reply if isinstance(reply, list) else [] if reply is None else [reply]
    return [Operation("pop", words[1], each) for each in popped]


@_follows("BLPOP BRPOP")
def _blocking_pop(words: Words, reply: Any) -> Operations:
    return [Operation("pop", reply[0], reply[1])] if reply else ()


@_follows("LREM")
def _lrem(words: Words, reply: Any) -> Operations:
    return [Operation("pop", words[1], words[3])] * reply


@_follows("LRANGE LINDEX")
def _lrange(words: Words, reply: Any) -> Operations:
    shown = reply if words[0] == "LRANGE" else [] if reply is None else [reply]
    return [Operation("list", words[1], items=((each, None) for each in shown))]


@_follows("XADD")
def _xadd(words: Words, reply: Any) -> Operations:
    return [Operation("write", words[1], reply, PRESENT, ABSENT)] if reply else ()


@_follows("XRANGE XREVRANGE")
def _xrange(words: Words, reply: Any) -> Operations:
    return [Operation("list", words[1], items=((entry[0], PRESENT) for entry in reply))]
