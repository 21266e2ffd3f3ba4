"""Which keys each Redis command reads and writes. It needs no server, and no redis-py."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Words = Sequence[Any]  # a command's name, and then its arguments


class Access(NamedTuple):
    reads: Words
    writes: Words

    @property
    def keys(self) -> list[Any]:
        return [*self.reads, *self.writes]


def text_of(word: object) -> str:
    """A command's name or an option, in capitals."""
    return (word.decode(errors="replace") if isinstance(word, bytes) else str(word)).upper()


def spelled_out(words: Words) -> list[Any]:
    """redis-py gives some names, such as "XGROUP CREATE", as one word."""
    first = words[0].decode(errors="replace") if isinstance(words[0], bytes) else words[0]
    name, *rest = first.split() or [""]
    return [name.upper(), *rest, *words[1:]]


def _counted(words: Words, at: int) -> Words:
    """The keys that follow their number."""
    count = text_of(words[at]) if at < len(words) else ""
    return words[at + 1 : at + 1 + int(count)] if count.isdecimal() else ()


def _after(words: Words, option: str, start: int) -> Words:
    for at in range(start, len(words)):
        if text_of(words[at]) == option:
            return words[at + 1 :]
    return ()


def _streams(words: Words, start: int) -> Words:
    keys_and_ids = _after(words, "STREAMS", start)
    return keys_and_ids[: len(keys_and_ids) // 2]


def _both(keys: Words) -> Access:
    return Access(keys, keys)


_LAYOUTS: dict[str, Callable[[Words], Access]] = {
    """GET STRLEN GETRANGE SUBSTR GETBIT BITCOUNT BITPOS BITFIELD_RO DIGEST TYPE TTL PTTL EXPIRETIME
    PEXPIRETIME DUMP SORT_RO HGET HMGET HSTRLEN HEXISTS HGETALL HKEYS HVALS HLEN HSCAN HRANDFIELD
    HTTL HPTTL HEXPIRETIME HPEXPIRETIME LRANGE LINDEX LLEN LPOS SISMEMBER SMISMEMBER SMEMBERS SCARD
    SSCAN SRANDMEMBER ZSCORE ZMSCORE ZCARD ZCOUNT ZLEXCOUNT ZRANGE ZREVRANGE ZRANGEBYSCORE
    ZREVRANGEBYSCORE ZRANGEBYLEX ZREVRANGEBYLEX ZRANK ZREVRANK ZSCAN ZRANDMEMBER XRANGE XREVRANGE
    XLEN GEOPOS GEODIST GEOHASH GEOSEARCH GEORADIUS_RO GEORADIUSBYMEMBER_RO
    """: lambda words: Access(words[1:2], ()),
    "MGET EXISTS SINTER SUNION SDIFF PFCOUNT": lambda words: Access(words[1:], ()),
    "LCS": lambda words: Access(words[1:3], ()),
    "SINTERCARD ZINTER ZUNION ZDIFF ZINTERCARD": lambda words: Access(_counted(words, 1), ()),
    "EVAL_RO EVALSHA_RO FCALL_RO": lambda words: Access(_counted(words, 2), ()),
    "XREAD": lambda words: Access(_streams(words, 1), ()),
    "XREADGROUP": lambda words: Access(_streams(words, 4), ()),
    """SET SETEX PSETEX APPEND SETRANGE RESTORE EXPIRE PEXPIRE EXPIREAT PEXPIREAT PERSIST HSET HMSET
    HDEL HSETEX HEXPIRE HPEXPIRE HEXPIREAT HPEXPIREAT HPERSIST RPUSH LPUSH RPUSHX LPUSHX LSET
    LINSERT LREM LTRIM SADD SREM ZADD ZREM ZREMRANGEBYSCORE ZREMRANGEBYRANK ZREMRANGEBYLEX XADD XDEL
    XDELEX XTRIM XACK XACKDEL XSETID PFADD GEOADD
    """: lambda words: Access((), words[1:2]),
    "DEL UNLINK": lambda words: Access((), words[1:]),
    "MSET": lambda words: Access((), words[1::2]),
    "XGROUP": lambda words: Access((), words[2:3]),
    """SETNX GETSET GETDEL GETEX DELEX DELIFEQ INCR INCRBY DECR DECRBY INCRBYFLOAT SETBIT BITFIELD
    MOVE HSETNX HINCRBY HINCRBYFLOAT HGETDEL HGETEX LPOP RPOP SPOP ZINCRBY ZPOPMIN ZPOPMAX XCLAIM
    XAUTOCLAIM
    """: lambda words: _both(words[1:2]),
    "MSETNX": lambda words: _both(words[1::2]),
    "BLPOP BRPOP BZPOPMIN BZPOPMAX": lambda words: _both(words[1:-1]),
    "LMPOP ZMPOP": lambda words: _both(_counted(words, 1)),
    "BLMPOP BZMPOP EVAL EVALSHA FCALL": lambda words: _both(_counted(words, 2)),
    "RENAME RENAMENX SMOVE LMOVE BLMOVE RPOPLPUSH BRPOPLPUSH": lambda words: Access(
        words[1:2], words[1:3]
    ),
    "COPY": lambda words: Access(words[1:2], words[2:3]),
    "ZRANGESTORE GEOSEARCHSTORE": lambda words: Access(words[2:3], words[1:2]),
    "SINTERSTORE SUNIONSTORE SDIFFSTORE PFMERGE": lambda words: Access(words[2:], words[1:2]),
    "ZINTERSTORE ZUNIONSTORE ZDIFFSTORE": lambda words: Access(_counted(words, 2), words[1:2]),
    "BITOP": lambda words: Access(words[3:], words[2:3]),
    "SORT GEORADIUS GEORADIUSBYMEMBER": lambda words: Access(
        words[1:2], (_after(words, "STORE", 2) or _after(words, "STOREDIST", 2))[:1]
    ),
    "MIGRATE": lambda words: _both(_after(words, "KEYS", 6) or words[3:4]),
}
_LAYOUT_OF = {name: layout for names, layout in _LAYOUTS.items() for name in names.split()}
_NONE = Access((), ())

SCRIPTS = frozenset({"EVAL", "EVALSHA", "FCALL", "EVAL_RO", "EVALSHA_RO", "FCALL_RO"})
WIPES = frozenset({"FLUSHDB", "FLUSHALL", "SWAPDB"})


def is_of_a_module(name: str) -> bool:
    """Such as JSON.SET. The commands of the search module name an index, and no key."""
    return "." in name and not name.startswith("FT.")


def access(words: Words) -> Access:
    """Of words that are `spelled_out`. A module's command may read and write its first argument.

    The options that make a write conditional, such as the NX of SET, are not looked at.
    """
    if layout := _LAYOUT_OF.get(words[0]):
        return layout(words)
    return _both(words[1:2]) if is_of_a_module(words[0]) else _NONE
