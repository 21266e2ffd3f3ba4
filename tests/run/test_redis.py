"""redis-py on a real Redis, with no adapter."""

import json
from collections import Counter
from contextlib import ExitStack
from secrets import token_hex

import pytest
import redis

from tests.run.both_ways import both_ways, run_once
from tests.run.test_http import by_run
from tests.support.processes import Process
from tests.support.servers import reserved_port
from tests.support.waiting import wait_for

ATOMIC = '[[atomic]]\nnamespace = "redis/*"\nkey = "*"'
PROGRAMS = """
    from tests.run import redis_programs, shop
    redis_programs.main(shop.attempt)
"""


@pytest.fixture
def env(services):
    given = {"REDIS": services.redis, "PREFIX": f"shop{token_hex(4)}:"}
    yield given
    with redis.Redis.from_url(services.redis) as client:
        for key in client.scan_iter(given["PREFIX"] + "*", count=10_000):
            client.delete(key)


@pytest.mark.parametrize(
    ("seed", "replies"), [(1, "bytes"), pytest.param(2, "text", marks=pytest.mark.chaos)]
)
def test_exactly_the_attempts_that_left_something_page(tmp_path, env, seed, replies):
    outcome = both_ways(tmp_path, PROGRAMS, seed, replies, policy=ATOMIC, env=env)
    damaged = json.loads(outcome.stdout)
    assert 20 < len(damaged) < 100
    assert by_run(outcome) == {run: ["incomplete_undo"] for run in damaged}
    assert f"Alerts: {len(damaged)} damage." in outcome.said


def test_with_no_declaration_nothing_warns_and_the_summary_has_the_policy(tmp_path, env):
    outcome = run_once(tmp_path, PROGRAMS, 1, "bytes", env=env)
    assert outcome.verdict() == "clean" and "Alerts: none" in outcome.said
    outcome.config.write_text(outcome.said.partition("into the policy:\n")[2])
    assert outcome.verdict() == "damage"


def test_the_commands_on_the_wire_are_the_same(tmp_path, env):
    app = """
        import asyncio, os, redis
        from tests.run.shop import attempt
        for kind in (redis.Connection, redis.asyncio.Connection):
            def spy(self, data, *args, send=kind.send_packed_command, **options):
                print([bytes(each) for each in ([data] if isinstance(data, bytes) else data)])
                return send(self, data, *args, **options)
            kind.send_packed_command = spy
        key = os.environ["PREFIX"] + "k"
        async def main():
            async with redis.asyncio.from_url(os.environ["REDIS"]) as db:
                await db.set(key, 1)
                print(await db.pipeline().incr(key).get(key).execute())
        with attempt("sync"), redis.from_url(os.environ["REDIS"]) as db:
            db.mset({key: 5, key + "2": 1})
            db.transaction(lambda pipe: (pipe.get(key + "2"), pipe.multi(), pipe.incr(key)), key)
        with attempt("async"):
            key += "3"
            asyncio.run(main())
    """
    outcome = both_ways(tmp_path, app, policy=ATOMIC, env=env)
    assert "MULTI" in outcome.stdout
    assert by_run(outcome) == {"sync": ["incomplete_undo"], "async": ["incomplete_undo"]}


def test_readers_retries_and_what_cannot_be_followed(tmp_path, env):
    app = """
        import os, monitor, redis
        from contextlib import suppress
        from tests.run.shop import attempt, attempts
        db, at = redis.from_url(os.environ["REDIS"]), os.environ["PREFIX"].__add__
        attempts("metered", lambda: db.incr(at("n")), lambda: db.incr(at("n")))
        attempts("history", lambda: db.rpush(at("l"), "hi"), lambda: db.lrange(at("l"), 0, -1))
        attempts("neighbour", lambda: db.hset(at("h"), "a", 1), lambda: db.hget(at("h"), "b"))
        with attempt("script"), db.lock(at("lock")):
            pass
        with attempt("refused"), suppress(redis.ResponseError):
            db.rpush(at("n"), 1)
        with attempt("rebuilt"):
            db.delete(at("h")), db.hset(at("h"), "a", 1)
        db.set(at("stock"), 9)
        with attempt("saga"):
            db.decr(at("stock"))
            with attempt("other", fails=False):
                db.decrby(at("stock"), 2)
            db.incr(at("stock"))
        with attempt("scratch", fails=False):
            db.set(at("tmp"), 1)
            with attempt("other", fails=False):
                db.set(at("tmp"), 2)
            db.delete(at("tmp"))
        with attempt("eraser"):
            db.set(at("tmp2"), 1)
            with attempt("other", fails=False):
                db.set(at("tmp2"), 2)
            db.delete(at("tmp2"))
    """
    assert by_run(run_once(tmp_path, app, policy=ATOMIC, env=env)) == {
        "metered": ["incomplete_undo", "unproven_retry"],
        "history": ["incomplete_undo", "residue_read"],
        "neighbour": ["incomplete_undo"],
        "script": ["evidence_gap"],
        "rebuilt": ["evidence_gap"],
        "eraser": ["incomplete_undo"],
    }


def test_what_goes_through_an_adapter_is_reported_once(tmp_path, env):
    app = """
        import os, monitor, redis
        watch, key = monitor.instrument(), os.environ["PREFIX"] + "k"
        db = watch.redis("shop", redis.from_url(os.environ["REDIS"]))
        with watch.run() as run, run.branch() as branch:
            db.set(key, 1), db.pipeline().incr(key).execute(), db.get(key)
            branch.commit()
        db.get(key)
    """
    outcome = run_once(tmp_path, app, policy=ATOMIC, env=env)
    assert {event["namespace"] for event in outcome.events} == {"shop"}


def test_a_hedge_warns_and_an_explicit_abort_pages_with_no_policy(tmp_path, env):
    app = """
        import os, monitor, redis
        db, at = redis.from_url(os.environ["REDIS"]), os.environ["PREFIX"].__add__
        watch = monitor.instrument()
        watch.best_of(lambda: db.set(at("a"), 1), lambda: db.get(at("a")) and 2, score=int)
        with watch.run("explicit").branch() as branch:
            db.set(at("b"), 1)
        branch.abort()
    """
    outcome = run_once(tmp_path, app, env=env)
    assert by_run(outcome) == {"best_of": ["undeclared_read"], "explicit": ["incomplete_undo"]}
    assert "Alerts: 1 damage, 1 unverified" in outcome.said


def test_a_retry_that_finds_its_change_already_made_is_clean(tmp_path, env):
    app = """
        import os, redis, tenacity
        def attempts(name, *works):
            left = list(works)
            def work():
                left.pop(0)()
                assert not left
            work.__name__ = name
            tenacity.retry(work)()
        db, at = redis.from_url(os.environ["REDIS"]), os.environ["PREFIX"].__add__
        db.sadd(at("members"), "a", "b"), db.zadd(at("ranks"), {"a": 1})
        db.hset(at("fields"), "a", 1), db.set(at("plain"), 1), db.sadd(at("full"), "a")
        steps = {
            "sadd": lambda: db.sadd(at("new"), "a"),
            "srem": lambda: db.srem(at("members"), "a"),
            "zrem": lambda: db.zrem(at("ranks"), "a"),
            "hdel": lambda: db.hdel(at("fields"), "a"),
            "del": lambda: db.delete(at("plain")),
        }
        for name, step in steps.items():
            attempts(name, step, step)
        attempts("more", lambda: db.sadd(at("m"), "a"), lambda: db.sadd(at("m"), "a", "b"))
        attempts("other", lambda: db.sadd(at("o"), "a"), lambda: db.sadd(at("full"), "a"))
        claim = lambda: db.setnx(at("claim"), 1)
        attempts("claim", claim, claim)
        nothing = lambda: (db.sadd(at("full"), "a"), db.delete(at("none")))
        attempts("nothing", nothing, nothing, list)
        again = lambda: db.sadd(at("left"), "a")
        attempts("left", again, again, list)
    """
    found = by_run(run_once(tmp_path, app, policy=ATOMIC, env=env))
    assert found == {name: ["incomplete_undo"] for name in ("other", "claim", "left")}


@pytest.fixture
def cluster(tmp_path):
    """The ports of two nodes, each of which has half of the slots."""
    with ExitStack() as stack:
        ports, buses = [reserved_port(), reserved_port()], [reserved_port(), reserved_port()]
        for port, bus, slots in zip(ports, buses, [(0, 8191), (8192, 16383)], strict=True):
            options = ["--bind", "127.0.0.1", "--port", port, "--cluster-port", bus, "--save", ""]
            options += ["--cluster-enabled", "yes", "--cluster-config-file", tmp_path / f"{port}"]
            server = stack.enter_context(Process(*options, command=["redis-server"]))
            server.wait_for_output("Ready to accept")
            redis.Redis("127.0.0.1", port).execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        nodes = [redis.Redis("127.0.0.1", port) for port in ports]
        nodes[0].execute_command("CLUSTER", "MEET", "127.0.0.1", ports[1], buses[1])
        wait_for(
            lambda: all(b"state:ok" in each.execute_command("CLUSTER", "INFO") for each in nodes),
            "the cluster",
        )
        yield ports


def test_a_cluster_is_one_namespace_whichever_node_a_client_starts_from(tmp_path, cluster):
    app = """
        import asyncio, os, sys, redis
        from tests.run.shop import attempt
        first, second = map(int, sys.argv[1:])
        db, at = redis.RedisCluster("127.0.0.1", first), f"{os.getpid()}:".__add__
        keys = [at(each) for each in "abcdefgh"]
        with attempt("left"):
            print(db.set(at("left"), 1), db.pipeline().incr(at("n")).sadd(at("s"), 1).execute())
        with attempt("tidy"):
            db.mset_nonatomic(dict.fromkeys(keys, 1))
            print(db.delete(*keys))
        resolver = redis.commands.policies.DynamicPolicyResolver(db.commands_parser)
        splitting = redis.RedisCluster("127.0.0.1", first, policy_resolver=resolver)
        with attempt("split", fails=False):
            print(splitting.mset({key + "2": 1 for key in keys}))
        with attempt("transaction"), db.pipeline(transaction=True) as pipe:
            pipe.watch(at("t"))
            print(pipe.get(at("t")), pipe.multi(), pipe.set(at("t"), 1).execute())
        async def main():
            async with redis.asyncio.RedisCluster("127.0.0.1", second) as db:
                with attempt("async"):
                    print(await db.set(at("x"), 1), await db.pipeline().set(at("y"), 1).execute())
                with attempt("async_tidy"):
                    await db.mset_nonatomic(dict.fromkeys(keys, 1))
                    print(await db.delete(*keys))
                with attempt("reader", fails=False):
                    print(await db.get(at("left")))
        asyncio.run(main())
    """
    outcome = both_ways(tmp_path, app, *cluster, policy=ATOMIC)
    assert by_run(outcome) == {
        "left": ["incomplete_undo", "residue_read"],
        "transaction": ["incomplete_undo"],
        "async": ["incomplete_undo"],
    }
    assert len({event["namespace"] for event in outcome.events}) == 1
    steps = Counter((e["run"], e["op"]) for e in outcome.events if "key" in e)
    assert [steps[run, "write"] for run in ("left", "tidy", "transaction", "async")] == [3, 8, 1, 2]
    assert [steps["tidy", "undo"], steps["async_tidy", "undo"]] == [8, 8]
    assert [steps["transaction", "read"], steps["split", "write"]] == [1, 8]
