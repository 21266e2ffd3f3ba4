"""`watch.redis` stands in for redis-py: the same replies, or a refusal to run the command."""

import asyncio
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import redis
import redis.asyncio

from monitor import UnreportableCommand
from monitor.errors import UserError
from monitor.sdk.adapters.redis.client import KINDS
from monitor.sdk.conformance import Conformance
from tests.fleet.stores import bookkeeping, contents

CALLS = """
set("s", "é") | get("s") | get("none") | set("s", 1, nx=True) | set("n", 1, xx=True)
set("s", "b", get=True) | set("t", 1, ex=500) | set("t", 2, keepttl=True) | ttl("s") | pttl("no")
setnx("s", 1) | setnx("u", 1) | setex("v", 500, 1) | psetex("w", 500000, 1) | getset("s", "long")
strlen("s") | getrange("s", 1, 2) | mset({"a": 1, "b": 2}) | mget("a", "none", "b") | mget([])
getdel("a") | getdel("a") | incr("c") | decr("c", 5) | incrby("big", 2**63 - 1) | incr("big")
execute_command("incr", "c") | execute_command("DECR", "c") | incrbyfloat("f", 0.1) | incr("s")
hset("h", "x", 1) | hset("h", mapping={"z": 2, "y": 3}) | execute_command("HMSET", "h", "w", 1)
hsetnx("h", "x", 5) | hsetnx("h", "q", 5) | hget("h", "x") | hget("h", "none") | hstrlen("h", "x")
hmget("h", "x", "none", "y") | hexists("h", "x") | hgetall("h") | hgetall("none") | hkeys("h")
hvals("h") | hlen("h") | hscan("h", match="x*") | hincrby("h", "x", 2) | hincrbyfloat("h", "g", 1.5)
hdel("h", "z", "none") | get("h") | hget("s", "x") | hset("s", "x", 1) | exists("h", "s", "none")
type("h") | type("none") | rpush("l", "a", "b") | lpush("l", "c") | lrange("l", 0, -1) | llen("l")
lindex("l", 1) | lindex("l", 9) | rpush("s", 1) | xadd("x", {"k": "v"}, id="1-1") | xlen("x")
xadd("x", {"k": "v"}, id="1-1") | xadd("no", {"k": 1}, nomkstream=True) | xrange("x")
xrevrange("x", count=1) | keys("h*") | keys("roll*") | scan(0, match="bi?", count=10000)
delete("b", "none", "b") | unlink("h") | ping() | execute_command("GET") | set("s", 1, ex=-1)
"""


async def outcomes(client):
    found = []
    for call in CALLS.strip().replace("\n", " | ").split(" | "):
        try:
            result = eval(f"client.{call}", {"client": client})
            found.append((call, repr(await result if inspect.isawaitable(result) else result)))
        except redis.ResponseError as error:
            found.append((call, type(error)))
    return found


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", [redis.Redis, redis.asyncio.Redis])
@pytest.mark.parametrize(
    "options", [{}, {"decode_responses": True}, {"protocol": 2}, {"protocol": 3}], ids=str
)
def test_every_command_answers_as_the_plain_client_does(watch, a, url, plain, kind, options):
    sent = set()

    class Noting(kind):
        def execute_command(self, *words, **options):
            sent.add(words[0].upper())
            return super().execute_command(*words, **options)

    async def compare():
        client = Noting.from_url(url, **options)
        expected, left = await outcomes(client), contents(plain)
        plain.flushall()
        with a:
            assert await outcomes(watch.redis("db", client)) == expected
        assert contents(plain) == left
        if kind is redis.asyncio.Redis:
            await client.aclose()

    asyncio.run(compare())
    assert sent >= KINDS.keys()
    a.rollback()
    assert (contents(plain), bookkeeping(plain), watch.verdicts()) == ({}, set(), [])


class TestStrings(Conformance):
    @pytest.fixture
    def store(self, watch, plain):
        db = watch.redis("db", plain)
        return SimpleNamespace(put=db.set, get=db.get, delete=db.delete, peek=plain.get)


class TestHashFields(Conformance):
    @pytest.fixture
    def store(self, watch, plain):
        db = watch.redis("db", plain)
        return SimpleNamespace(
            put=lambda key, text: db.hset("h", key, text),
            get=lambda key: db.hget("h", key),
            delete=lambda key: db.hdel("h", key),
            peek=lambda key: plain.hget("h", key),
        )


@pytest.mark.parametrize(
    "act",
    [
        lambda db: db.sadd("set", 1),
        lambda db: db.lpop("list"),
        lambda db: db.expire("k", 5),
        lambda db: db.flushall(),
        lambda db: db.delete("k", "list"),
        lambda db: db.set("list", 1),
        lambda db: db.xadd("stream", {"a": 1}, maxlen=1),
        lambda db: db.eval("return redis.call('DEL', 'k')", 0),
        lambda db: db.pipeline().set("k", 2).sadd("set", 1).execute(),
        lambda db: db.transaction(lambda each: each.multi() or each.set("k", 2), "k"),
        lambda db: db.rpush("list", *range(8000)),
    ],
)
def test_what_cannot_be_reported_raises_in_a_branch_and_runs_outside(watch, a, plain, act):
    db = watch.redis("db", plain)
    db.set("k", 1)
    db.rpush("list", "x")
    with a, pytest.raises(UnreportableCommand, match="inside a branch"):
        act(db)
    assert (contents(plain), plain.ttl("k")) == ({"k": "1", "list": ["x"]}, -1)
    act(db)


def test_a_command_a_pipeline_and_an_outcome_are_one_round_trip_each(watch, a, b, plain):
    db, sent, execute = watch.redis("db", plain), [], plain.execute_command
    db.get("the script is loaded")
    plain.execute_command = lambda *words, **options: sent.append(1) or execute(*words, **options)
    with a:
        assert db.pipeline().set("k", 1).incr("k").hset("h", "f", 1).execute() == [True, 2, 1]
    with b:
        db.set("other", 1)
    a.rollback()
    b.commit()
    assert (len(sent), contents(plain)) == (4, {"other": "1"})


def test_keys_and_values_may_be_any_bytes(watch, a, url):
    client = redis.Redis.from_url(url)
    db, odd = watch.redis("db", client), b"\xff\x00#%" * 2000
    client.mset({odd: odd, "h#f": "a string"})
    with a:
        db.set(odd, b"\xfe")
        db.hset("h", mapping={odd: odd, "f": 1})
        db.set("h#f", 2)
    a.rollback()
    assert (client.get(odd), client.get("h#f"), client.exists("h")) == (odd, b"a string", 0)
    assert len({event.key for event in watch.events if event.op == "write"}) == 4
    assert watch.verdicts() == []


def test_sync_and_async_clients_of_one_name_share_their_branches(watch, a, url, plain):
    async def read():
        async with watch.redis("db", redis.asyncio.Redis.from_url(url)) as db:
            return await db.pipeline().get("k").execute()

    db = watch.redis("db", plain)
    with a:
        db.set("k", 1)
        assert asyncio.run(read()) == [b"1"]
    a.commit()
    assert [event.op for event in watch.events] == ["fork", "write", "read", "commit"]


@pytest.mark.parametrize("turns", range(1, 12, 2))
def test_a_task_that_is_cancelled_in_a_command_leaves_nothing(watch, a, url, plain, turns):
    async def race():
        async with watch.redis("db", redis.asyncio.Redis.from_url(url)) as db:
            await db.get("connected")
            with a:
                task = asyncio.create_task(db.set("k", 1))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            a.rollback()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            await asyncio.gather(*others, return_exceptions=True)

    asyncio.run(race())
    assert (contents(plain), watch.verdicts()) == ({}, [])


def test_what_it_cannot_stand_in_for_is_refused_at_once(watch, plain, url):
    with pytest.raises(UserError, match="not dict"):
        watch.redis("db", {})
    db = watch.redis("db", plain)
    assert isinstance(db, redis.Redis)
    with pytest.raises(UserError, match="name of its own"):
        watch.redis("db", redis.Redis.from_url(url.rsplit("/", 1)[0] + "/5"))
    with pytest.raises(UserError, match="name of its own"):
        watch.namespace("db")


def test_the_page_is_right(url):
    page = (Path(__file__).parents[2] / "docs/redis.md").read_text()
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    exec(example.replace("redis://localhost:6379", url), {})
    table = re.search(r"\| Strings .*?\n\n", page, re.DOTALL)[0]
    assert set(re.findall("`([A-Z]+)`", table)) == KINDS.keys()


def test_a_huge_hash_is_not_gone_through(watch, a, plain):
    db = watch.redis("db", plain)
    plain.hset("h", mapping=dict.fromkeys(range(7001), 1))
    with a:
        db.hset("h", "0", 2)
        with pytest.raises(UnreportableCommand, match="more than 7000 fields"):
            db.delete("h")
    assert db.unlink("h") == 1
    a.rollback()
    assert (contents(plain), len(watch.events) < 10, watch.verdicts()) == ({}, True, [])


def test_a_lock_is_not_rolled_back(watch, a, plain):
    db = watch.redis("db", plain)
    with a, db.lock("turn"):
        db.set("k", 1)
    assert plain.lock("turn").acquire(blocking=False)
    a.rollback()
    assert list(contents(plain)) == ["turn"]
