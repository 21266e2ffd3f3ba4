"""`watch.redis` stands in for redis-py: the same replies, or a refusal to run the command."""

import asyncio
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import redis
import redis.asyncio

from monitor import UnreportableCommand
from monitor.errors import UserError
from monitor.sdk.adapters.redis.followed import FOLLOWED, TOLD_AFTERWARDS
from monitor.sdk.conformance import Conformance
from tests.fleet.stores import contents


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


def test_a_command_a_pipeline_and_an_outcome_are_one_round_trip_each(watch, a, b, plain):
    db = watch.redis("db", plain)
    db.get("the script is loaded")
    before = plain.info("stats")["total_reads_processed"]
    with a:
        assert db.pipeline().set("k", 1).incr("k").hset("h", "f", 1).execute() == [True, 2, 1]
    with b:
        db.set("other", 1)
    a.rollback()
    b.commit()
    trips = plain.info("stats")["total_reads_processed"] - before - 1
    assert (trips, contents(plain)) == (4, {"other": "1"})


def test_a_guarded_branch_cannot_wipe_the_database(watch, a, plain):
    db = watch.redis("db", plain)
    db.set("k", 1)
    with a, pytest.raises(UnreportableCommand, match="inside a branch"):
        db.flushdb()
    assert contents(plain) == {"k": "1"}
    db.flushdb()
    assert contents(plain) == {}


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


def test_what_it_cannot_wrap_is_refused_at_once(watch, plain, url):
    with pytest.raises(UserError, match="not dict"):
        watch.redis("db", {})
    db = watch.redis("db", plain)
    assert isinstance(db, redis.Redis)
    with pytest.raises(UserError, match="name of its own"):
        watch.redis("db", redis.Redis.from_url(url.rsplit("/", 1)[0] + "/5"))
    with pytest.raises(UserError, match="name of its own"):
        watch.namespace("db")


def test_the_manual_lists_the_commands_that_are_followed():
    page = (Path(__file__).parents[2] / "docs/sdk.md").read_text()
    table = re.search(r"\| Strings .*?\n\n", page, re.DOTALL)[0]
    assert set(re.findall("`([A-Z]+)`", table)) == FOLLOWED.keys() - {"PUBLISH"} | TOLD_AFTERWARDS


def test_a_huge_hash_is_not_gone_through(watch, a, plain):
    db = watch.redis("db", plain)
    plain.hset("h", mapping=dict.fromkeys(range(7001), 1))
    with a:
        db.hset("h", "0", 2)
        assert db.delete("h") == 1
    a.rollback()
    assert (contents(plain), len(watch.events) < 10) == ({}, True)
    assert watch.verdicts() == ["evidence_gap"]


def test_a_lock_is_not_rolled_back(watch, a, plain):
    db = watch.redis("db", plain)
    with a, db.lock("turn"):
        db.set("k", 1)
    assert plain.lock("turn").acquire(blocking=False)
    a.rollback()
    assert list(contents(plain)) == ["turn"]
