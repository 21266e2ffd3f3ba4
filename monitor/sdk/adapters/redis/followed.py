"""The commands that the script follows exactly, and what it must be told of the others."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from monitor.sdk.adapters.redis.commands import Words, access, text_of

MOST_WORDS = 7000  # Lua can pass a function no more than 8,000

# The functions of lua/*_commands.lua, and the commands that each takes. After a name comes its
# number of arguments, with "+" if it takes more, and "!" if Redis refuses it when it is full.
_KINDS = {
    "read.get": "GET/1 STRLEN/1 GETRANGE/3 MGET/1+",
    "read.get_members": "HGET/2 HMGET/2+ HSTRLEN/2 SISMEMBER/2 SMISMEMBER/2+ ZSCORE/2 ZMSCORE/2+",
    "read.has_field": "HEXISTS/2",
    "read.all": "HGETALL/1 HVALS/1 LLEN/1 XLEN/1 SMEMBERS/1 SCARD/1",
    "read.names": "HKEYS/1 HLEN/1 ZCARD/1",
    "read.scan_members": "HSCAN/2+ SSCAN/2+ ZSCAN/2+",
    "read.range": "LRANGE/3 LINDEX/2",
    "read.scores": "ZRANGE/3+ ZREVRANGE/3+ ZRANGEBYSCORE/3+ ZREVRANGEBYSCORE/3+ ZCOUNT/3",
    "read.entries": "XRANGE/3+ XREVRANGE/3+",
    "read.exists": "EXISTS/1+ TYPE/1",
    "read.expiry": "TTL/1 PTTL/1 EXPIRETIME/1 PEXPIRETIME/1",
    "read.scan": "SCAN/1+ KEYS/1",
    "read.count_keys": "DBSIZE/0",
    "read.random_key": "RANDOMKEY/0",
    "write.set": "SET/2+! SETNX/2! GETSET/2! SETEX/3! PSETEX/3!",
    "write.set_many": "MSET/2+! MSETNX/2+!",
    "write.delete": "DEL/1+ UNLINK/1+",
    "write.take": "GETDEL/1",
    "write.expire": "EXPIRE/2+ PEXPIRE/2+ EXPIREAT/2+ PEXPIREAT/2+ PERSIST/1",
    "write.get_expiring": "GETEX/1+",
    "write.set_fields": "HSET/3+! HMSET/3+!",
    "write.set_new_field": "HSETNX/3!",
    "write.add_members": "SADD/2+!",
    "write.add_scores": "ZADD/3+!",
    "write.remove_members": "HDEL/2+ SREM/2+ ZREM/2+ XDEL/2+",
    "write.remove_scores": "ZREMRANGEBYSCORE/3 ZREMRANGEBYRANK/3 ZREMRANGEBYLEX/3",
    "write.move_member": "SMOVE/3",
    "write.pop_members": "SPOP/1+ ZPOPMIN/1+ ZPOPMAX/1+",
    "write.count": "INCR/1! INCRBY/2! DECR/1! DECRBY/2! INCRBYFLOAT/2! HINCRBY/3! "
    "HINCRBYFLOAT/3! ZINCRBY/3!",
    "list.push": "RPUSH/2+! LPUSH/2+! RPUSHX/2+! LPUSHX/2+!",
    "list.pop": "LPOP/1+ RPOP/1+",
    "list.move_entry": "LMOVE/4! RPOPLPUSH/2!",
    "list.trim": "LTRIM/3",
    "list.remove_equal": "LREM/3",
    "write.append": "XADD/4+! XTRIM/3+",
    "write.publish": "PUBLISH/2",
}


class Followed(NamedTuple):
    kind: str
    arguments: int
    takes_more: bool
    needs_memory: bool

    def fits(self, words: Words) -> bool:
        """Redis words its complaint differently to a script."""
        given = len(words) - 1
        return given == self.arguments or (self.takes_more and given > self.arguments)


FOLLOWED = {
    name: Followed(kind, int(form[0]), "+" in form, "!" in form)
    for kind, names in _KINDS.items()
    for name, _, form in (each.partition("/") for each in names.split())
}

# Of the other commands that read, these depend on all that their keys hold.
WHOLE_READS = frozenset(
    """DUMP COPY RENAME RENAMENX MOVE SORT SORT_RO SINTER SUNION SDIFF SINTERCARD SINTERSTORE
    SUNIONSTORE SDIFFSTORE ZINTER ZUNION ZDIFF ZINTERCARD ZINTERSTORE ZUNIONSTORE ZDIFFSTORE
    """.split()  # noqa: SIM905
)

# These may block, which a script cannot, so the script is told afterwards what they were given.
TOLD_AFTERWARDS = frozenset(
    """BLPOP BRPOP LMPOP BLMPOP BLMOVE BRPOPLPUSH BZPOPMIN BZPOPMAX ZMPOP BZMPOP XREAD XREADGROUP
    """.split()  # noqa: SIM905
)


def notes_after(words: Words, reply: Any) -> Iterator[tuple[str, list[Any]]]:
    """The functions of notes.lua that tell of that reply, each with its key and its arguments."""
    name = words[0]
    if name in ("BLPOP", "BRPOP"):
        yield "popped_entries", [reply[0], name[1], reply[1]]
    elif name in ("LMPOP", "BLMPOP"):
        side = words[len(access(words).reads) + (2 if name == "LMPOP" else 3)]
        yield "popped_entries", [reply[0], text_of(side)[0], *reply[1]]
    elif name in ("BLMOVE", "BRPOPLPUSH"):
        source, target = (text_of(each)[0] for each in words[3:5]) if name == "BLMOVE" else "RL"
        yield "moved_entry", [words[1], words[2], source, target, reply]
    elif name in ("BZPOPMIN", "BZPOPMAX"):
        yield "popped_scores", list(reply)
    elif name in ("ZMPOP", "BZMPOP"):
        yield "popped_scores", [reply[0], *(word for pair in reply[1] for word in pair)]
    else:
        for key, entries in reply.items() if isinstance(reply, dict) else reply:
            for first in range(0, len(entries), MOST_WORDS):
                ids = (entry[0] for entry in entries[first : first + MOST_WORDS])
                yield "read_stream", [key, *ids]


def as_from_redis(words: Words, reply: Any, is_resp3: bool) -> Any:
    """A script gets its replies in the older protocol, and passes large integers on as text."""
    name, kind = words[0], FOLLOWED[words[0]].kind
    if reply is None or isinstance(reply, Exception):
        return reply
    if kind == "write.count" and name != "ZINCRBY":
        return reply if name.endswith("FLOAT") else int(reply)
    if not is_resp3 or name[0] not in "HZ":
        return reply
    if name == "HGETALL":
        return dict(zip(reply[::2], reply[1::2], strict=True))
    if name in ("ZSCORE", "ZINCRBY", "ZADD") and isinstance(reply, bytes):
        return float(reply)
    if name == "ZMSCORE":
        return [score and float(score) for score in reply]
    has_scores = kind == "read.scores" and "WITHSCORES" in map(text_of, words[4:])
    if has_scores or kind == "write.pop_members":
        pairs = [
            [member, float(score)] for member, score in zip(reply[::2], reply[1::2], strict=True)
        ]
        return pairs[0] if pairs and len(words) == 2 else pairs
    return reply
