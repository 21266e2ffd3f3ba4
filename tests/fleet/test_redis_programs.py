"""Random programs over all of Redis's data types get the same replies, watched or not."""

import asyncio
import inspect
import random
import re
from contextlib import nullcontext, suppress

import pytest
import redis
import redis.asyncio

from monitor.sdk.adapters.redis.followed import FOLLOWED, TOLD_AFTERWARDS
from tests.fleet.stores import bookkeeping, contents
from tests.sdk.support import Taped

# S, H, L, T, Z and X are keys that are usually a string, a hash, a list, a set, a sorted set and a
# stream. K is any key, V a value, M a member, N a small integer, and ID the next id of a stream.
STRINGS = """
get(S) | set(S, V) | set(S, V, nx=True) | set(S, V, xx=True, get=True) | set(K, V, ex=5000)
set(S, V, keepttl=True) | set(S, V, ex=-1) | set(S, V, exat=1) | setnx(S, V) | setex(S, 5000, V)
psetex(S, 5000000, V) | getset(S, V) | getdel(S) | getex(S, ex=9000) | getex(S, persist=True)
getex(S) | strlen(S) | getrange(S, 0, N) | mset({S: V, K: V}) | msetnx({S: V, K: V}) | mget(S, K)
mget([]) | incr(S) | decr(S, N) | incrby(S, 2**62 + 1) | incrbyfloat(S, 0.1) | append(S, V)
execute_command("incr", S) | execute_command("DECR", S) | setrange(S, 1, V) | setbit(S, 1, 1)
bitcount(S) | bitop("OR", S, S, S) | execute_command("GET") | execute_command("SET", S, V, "NO")
execute_command("get s1") | pfadd("hll", M) | pfcount("hll") | set(S, None)"""
HASHES = """
hset(H, M, V) | hset(H, mapping={M: V, M: N}) | execute_command("HMSET", H, M, V) | hsetnx(H, M, V)
hget(H, M) | hmget(H, M, M) | hstrlen(H, M) | hexists(H, M) | hgetall(H) | hkeys(H) | hvals(H)
hlen(H) | hscan(H, match="a*") | hincrby(H, M, N) | hincrbyfloat(H, M, 1.5) | hdel(H, M, M)
execute_command("HSET", H, M, V, M)"""
LISTS = """
rpush(L, V, V) | lpush(L, V) | rpush(L, V) | rpushx(L, V) | lpushx(L, V) | lpop(L) | rpop(L)
lpop(L, N) | rpop(L, 2) | lrange(L, 0, -1) | lrange(L, N, N) | lindex(L, N) | llen(L) | lpos(L, V)
ltrim(L, N, N) | ltrim(L, 0, 2) | ltrim(L, "x", 1) | lrem(L, N, V) | lset(L, N, V) | rpoplpush(L, L)
linsert(L, "before", V, V) | lmove(L, L, "LEFT", "RIGHT") | blpop([L, L], 0.001) | brpop(L, 0.001)
blmove(L, L, 0.001) | brpoplpush(L, L, 0.001) | lmpop(2, L, L, direction="LEFT", count=2)
blmpop(0.001, 1, L, direction="RIGHT") | sort(L, alpha=True) | sort(L, alpha=True, store=L)"""
SETS = """
sadd(T, M, M) | srem(T, M) | sismember(T, M) | smismember(T, [M, M]) | smembers(T) | scard(T)
sscan(T) | smove(T, T, M) | spop(T, 9) | sinter(T, T) | sunionstore(T, [T, T]) | spop("none")"""
SORTED_SETS = """
zadd(Z, {M: N, M: 0.1}) | zadd(Z, {M: N}, nx=True) | zadd(Z, {M: N}, xx=True, ch=True)
zadd(Z, {M: N}, gt=True) | zadd(Z, {M: N}, incr=True) | zadd(Z, {M: "inf"}) | zincrby(Z, 0.3, M)
zadd(Z, {M: N}, nx=True, incr=True) | zrem(Z, M) | zscore(Z, M) | zmscore(Z, [M, M]) | zcard(Z)
zcount(Z, "(0", "+inf") | zrange(Z, 0, -1, withscores=True) | zrange(Z, N, N) | zrank(Z, M)
zrevrange(Z, 0, 1, withscores=True) | zrangebyscore(Z, 0, 2, withscores=True) | zscan(Z)
zrevrangebyscore(Z, 9, N) | zpopmin(Z) | zpopmax(Z, 2) | bzpopmin([Z, Z], 0.001)
zmpop(1, [Z], min=True, count=2) | bzmpop(0.001, 1, [Z], max=True) | zremrangebyscore(Z, N, 1)
zremrangebyrank(Z, 0, 0) | zremrangebylex("none", "-", "+") | zunionstore(Z, [Z, Z])
geoadd("geo", (13, 38, M)) | geopos("geo", M) | bzpopmax(Z, 0.001)"""
STREAMS = """
xadd(X, {M: V}, id=ID) | xadd(X, {M: V}, id=ID, maxlen=2, approximate=False) | xlen(X) | xrange(X)
xadd(X, {M: V}, id="1-1") | xadd(X, {M: V}, id=ID, nomkstream=True) | xrevrange(X, count=1)
xread({X: 0}) | xread({X: "$"}, block=1) | xtrim(X, 1, approximate=False) | xdel(X, LAST)
xgroup_create(X, "g", 0, mkstream=True) | xreadgroup("g", "c", {X: ">"}) | xack(X, "g", LAST)"""
KEYS = """
dbsize() | randomkey()
delete(K, K) | unlink(K) | exists(K, K) | type(K) | expire(K, 5000) | expire(K, 9000, gt=True)
expire(K, 7000, nx=True) | pexpire(K, -1) | expireat(K, 2**32) | pexpireat(K, 2**42) | persist(K)
ttl(K) | pttl(K) | expiretime(K) | pexpiretime(K) | keys("*") | scan(0, count=10000) | rename(K, K)
copy(K, K) | touch(K) | publish("news", V) | ping() | echo(V) | execute_command("NOSUCH", K)
eval("return redis.call('INCR', KEYS[1])", 1, S) | eval("return {KEYS[1], 3}", 1, K)
eval("return 1", 0) | evalsha("0" * 40, 1, K)"""
GROUPS = [
    re.split(r" \| |\n", group.strip())
    for group in (STRINGS, HASHES, LISTS, SETS, SORTED_SETS, STREAMS, KEYS)
]
NAMES = [letter + digit for letter in "shltzx" for digit in "12"]
CLOCKED = ("ttl", "pttl", "expiretime", "pexpiretime")
UNORDERED = ("keys", "scan", "smembers", "sscan", "sinter", "spop")


def calls(chance, forms):
    last = 1

    def fill(match):
        nonlocal last
        word = match[0]
        if word in ("ID", "LAST"):
            last += word == "ID"
            return f'"{last}-1"'
        if word in "SHLTZX" and chance.random() < 0.95:
            return repr(word.lower() + chance.choice("112"))
        options = {"V": ["é", "", 1, 7, "a"], "M": "abc", "N": range(-2, 3)}.get(word, NAMES)
        return repr(chance.choice(options))

    while True:
        yield re.sub(r"\b([SHLTZXKVMN]|ID|LAST)\b", fill, chance.choice(forms))


def program(chance, length):
    """Each step has who acts, how the calls are sent, and the calls."""
    forms = [form for group in chance.sample(GROUPS[:-1], 2) for form in group * 2] + GROUPS[-1]
    stream = calls(chance, forms)
    for _ in range(length):
        how = chance.choice(["alone"] * 5 + ["pipeline", "transaction", "watch", "conflict", "end"])
        count = 1 if how == "alone" else chance.randint(2, 4)
        yield chance.randrange(4), how, [next(stream) for _ in range(count)], chance.random() < 0.5


async def settled(result):
    return await result if inspect.isawaitable(result) else result


def comparable(call, reply):
    if call.startswith("randomkey"):
        return type(reply), "rollwatch" in repr(reply)
    name = call.partition("(")[0]
    if isinstance(reply, Exception):
        return repr(reply)
    if name in CLOCKED:
        return min(reply, 1)
    if name in UNORDERED and reply is not None:
        return type(reply), sorted(reply[1] if "scan" in name else reply)
    return repr(reply)


async def send(client, how, texts, raises):
    def call(target, text):
        return eval(f"target.{text}", {"target": target})

    if how == "alone":
        return comparable(texts[0], await settled(call(client, texts[0])))
    pipeline, replies = client.pipeline(transaction=how != "pipeline"), []
    try:
        if how in ("watch", "conflict"):
            await settled(pipeline.watch("watched"))
            replies.append(comparable(texts[0], await settled(call(pipeline, texts[0]))))
            if how == "conflict":
                await settled(client.incr("watched"))
            pipeline.multi()
            texts = texts[1:]
        for text in texts:
            call(pipeline, text)
        return replies + list(map(comparable, texts, await settled(pipeline.execute(raises))))
    finally:
        await settled(pipeline.reset())


async def outcomes(client, steps, watch=None, lose="abort"):
    branches, found = [None] * 4, []
    for who, how, texts, coin in steps:
        if watch and who and branches[who] is None:
            branches[who] = watch.run().branch()
        if how == "end":
            if branch := branches[who]:
                getattr(branch, "commit" if coin else lose)()
                branches[who] = None
            continue
        with branches[who] or nullcontext():
            try:
                found.append((how, texts, await send(client, how, texts, coin)))
            except (redis.RedisError, TypeError) as error:
                found.append((how, texts, repr(error)))
    for branch in filter(None, branches):
        getattr(branch, lose)()
    return found


def stored(url):
    with redis.Redis.from_url(url, encoding_errors="replace", decode_responses=True) as client:
        values = contents(client)
        return values, {key: round(client.ttl(key), -3) for key in values}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", [redis.Redis, redis.asyncio.Redis])
@pytest.mark.parametrize(
    "options",
    [{}, {"protocol": 2}, {"protocol": 3, "decode_responses": True, "encoding_errors": "replace"}],
    ids=["default", "resp2", "resp3-decoded"],
)
def test_an_observer_changes_no_reply_and_no_data(url, plain, kind, options, rounds=8):
    chance = random.Random(f"{kind.__module__} {options} {rounds}")

    plain.config_set("hz", 500)  # or a blocking command waits for a tenth of a second

    async def compare():
        client = kind.from_url(url, **options)
        for _ in range(rounds):
            steps = list(program(chance, 100))
            plain.flushall()
            expected, left = await outcomes(client, steps), stored(url)
            plain.flushall()
            if chance.random() < 0.3:
                plain.script_flush()
            watch = Taped(observe=True)
            found = await outcomes(watch.redis("db", client), steps, watch)
            for each, its_twin in zip(found, expected, strict=True):
                assert each == its_twin
            assert (stored(url), bookkeeping(plain)) == (left, set())
            assert not [event for event in watch.events if "unwatched" in (event.gap or "")]
        await settled(getattr(client, "aclose", client.close)())

    asyncio.run(compare())


@pytest.mark.chaos
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", [redis.Redis, redis.asyncio.Redis])
@pytest.mark.parametrize("protocol", [2, 3])
def test_many_more_programs(url, plain, kind, protocol):
    test_an_observer_changes_no_reply_and_no_data(url, plain, kind, {"protocol": protocol}, 100)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("lose", ["commit", "rollback"])
def test_no_program_is_blamed_for_what_it_did_not_do(plain, url, lose, rounds=15):
    """A healthy one raises nothing. Rollbacks may mislead readers, but they erase nothing."""
    chance = random.Random(rounds)
    plain.config_set("hz", 500)
    due = {"contaminated_read", "residue_read", "torn_reconciliation", "evidence_gap"}
    for _ in range(rounds):
        plain.flushall()
        # A stream takes no entry back, and an id that is used again is one entry to the worker.
        steps = [each for each in program(chance, 100) if not re.search('xdel|"1-1"', repr(each))]
        watch = Taped(observe=True)
        with redis.Redis.from_url(url) as client:
            asyncio.run(outcomes(watch.redis("db", client), steps, watch, lose))
        assert set(watch.verdicts()) <= (due if lose == "rollback" else set())
        assert bookkeeping(plain) == set()


@pytest.mark.chaos
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("lose", ["commit", "rollback"])
def test_many_more_verdicts(plain, url, lose):
    test_no_program_is_blamed_for_what_it_did_not_do(plain, url, lose, 200)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_programs_have_every_command_that_is_followed(plain):
    pipeline, chance = plain.pipeline(), random.Random(0)
    for form in (form for group in GROUPS for form in group):
        eval(f"target.{next(calls(chance, [form]))}", {"target": pipeline})
    sent = {words[0].upper() for words, _ in pipeline.command_stack}
    assert sent >= FOLLOWED.keys() | TOLD_AFTERWARDS


def test_the_table_has_the_arities_and_the_flags_that_redis_gives(plain):
    known = plain.command()
    for name, followed in FOLLOWED.items():
        arity = (followed.arguments + 1) * (-1 if followed.takes_more else 1)
        truth = known[name.lower()]
        assert (name, truth["arity"]) == (name, arity)
        assert (name, "denyoom" in truth["flags"]) == (name, followed.needs_memory)


CHANGES = [
    form
    for group in GROUPS
    for form in group
    if not re.match(
        r"append|set[rb]|bitop|pf|geo|l(set|ins)|sort|[sz]union|ren|copy|eval|pub", form
    )
    and not re.match(r"x(trim|del|group|ack|readg)|.*maxlen|ltrim.*x|set\(S, None", form)
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_rollback_of_what_is_followed_leaves_the_store_as_it_was(url, plain, rounds=40):
    chance = random.Random(rounds)
    plain.config_set("hz", 500)
    for _ in range(rounds):
        plain.flushall()
        watch, history = Taped(), []
        db, run, types = watch.redis("db", plain), watch.run(), set()
        branches = [run.branch() for _ in range(3)]
        kinds = chance.sample("SHLTZK", 2)
        stream = calls(chance, [f for f in CHANGES if re.search(rf"\b[{''.join(kinds)}]\b", f)])
        for step in range(70):
            if step == 30:
                before = stored(url)
            text = next(stream)
            who = chance.randrange(3) if step >= 30 else None
            with (
                nullcontext() if who is None else branches[who],
                suppress(redis.ResponseError, UnicodeError),
            ):
                history.append(f"{who} {text} {eval(f'db.{text}', {'db': db})}")
            types |= {(key, plain.type(key)) for key in plain.keys("??")}
        if len(dict(types)) < len(types):
            run.rollback(*branches)  # a key cannot go back to its type under another's write
        for branch in chance.sample(branches, 3):
            branch.rollback()
        told = "\n".join(history)
        assert (stored(url), bookkeeping(plain), watch.verdicts()) == (before, set(), []), told


@pytest.mark.chaos
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_many_more_rollbacks(url, plain):
    test_a_rollback_of_what_is_followed_leaves_the_store_as_it_was(url, plain, rounds=600)
