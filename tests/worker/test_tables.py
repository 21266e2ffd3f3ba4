"""Claims, saves and readings, on a real Redis."""

from copy import copy
from functools import partial

import pytest
from redis import ConnectionError as RedisConnectionError
from redis import Redis, ResponseError
from redis.client import Pipeline

from monitor.engine.partition import formats
from monitor.engine.partition.formats import TABLES
from monitor.engine.store.tables import StoreFailed
from monitor.local.servers import RedisServer
from monitor.settings import Settings
from monitor.transport.redis_clients import connect_redis
from monitor.worker.persist.redis_state import ClaimLost, Entry, Position, Tables
from tests.worker.shards import PIN, new_tables

TABLE = TABLES[-1]


def entry(cursor):
    return Entry(kind="alert", key=b"k", value=b"\x00\xff", headers={}, created=0, cursor=cursor)


@pytest.fixture
def tables(pipeline):
    tables = new_tables(pipeline)
    assert not tables.claim().was_torn
    return tables


def test_a_large_save_is_written_whole_with_exact_numbers(pipeline, tables):
    rows = {b"%d" % number: bytes([number % 256]) * (number % 3) for number in range(25_001)}
    position = Position(2**62 + 1, 1798701325.556123, 0.25)
    entries = [entry(str(number)) for number in range(9000)]
    tables.save(tables.prepare(Position(), {TABLE: rows}, entries))
    doomed = dict.fromkeys(list(rows)[:9001])
    tables.save(tables.prepare(position, {TABLE: doomed | {b"new": b"row"}}, []))

    stored = new_tables(pipeline).claim()

    assert stored.position == position
    assert stored.rows[TABLE] == {k: v for k, v in rows.items() if k not in doomed} | {
        b"new": b"row"
    }
    assert stored.outbox == entries
    assert not stored.was_torn


def test_only_the_latest_claim_can_save_or_trim(pipeline, tables):
    tables.save(tables.prepare(Position(1), {}, [entry("a")]))
    new_tables(pipeline).claim()

    with pytest.raises(ClaimLost, match="another worker"):
        tables.save(tables.prepare(Position(2), {TABLE: {b"k": b"v"}}, []))
    tables.trim(keep=0)

    stored = new_tables(pipeline).claim()
    assert (stored.position, stored.rows[TABLE], stored.outbox) == (Position(1), {}, [entry("a")])


def test_a_save_whose_answer_was_lost_is_applied_once(pipeline, tables):
    save = tables.prepare(Position(1), {}, [entry("a")])
    tables.save(save)
    tables._saves -= 1  # as after a timeout
    tables.trim(keep=0)
    tables.save(save)
    tables.save(tables.prepare(Position(2), {}, [entry("b")]))

    assert new_tables(pipeline).claim().outbox == [entry("a"), entry("b")]


def test_a_replica_that_missed_a_save_is_noticed_under_the_same_claim(pipeline, tables):
    meta = pipeline.key(0, "meta")
    stale = pipeline.redis.dump(meta)
    tables.save(tables.prepare(Position(1), {}, []))
    pipeline.redis.restore(meta, 0, stale, replace=True)

    with pytest.raises(ClaimLost, match="back in time"):
        tables.save(tables.prepare(Position(2), {}, []))


@pytest.mark.parametrize(("keep", "left"), [(0, ""), (1, "c"), (3, "abc")])
def test_trimming_keeps_the_newest(pipeline, tables, keep, left):
    tables.save(tables.prepare(Position(), {}, [entry(name) for name in "abc"]))
    tables.trim(keep)
    tables.trim(keep)

    stored = new_tables(pipeline).claim()
    assert (stored.outbox, stored.was_torn) == ([entry(name) for name in left], False)


def test_a_save_that_fails_halfway_leaves_state_that_is_seen_to_be_torn(pipeline, tables):
    tables.save(tables.prepare(Position(1), {TABLES[0]: {b"k": b"old"}}, []))
    save = tables.prepare(Position(2), {TABLES[0]: {b"k": b"new"}, TABLE: {b"k": b"v"}}, [])

    save.commands[-1][1].append(b"a name with no row")

    with pytest.raises(ResponseError):
        tables.save(save)

    assert pipeline.redis.hget(pipeline.key(0, f"table:{TABLES[0]}"), "k") == b"new"
    stored = new_tables(pipeline).claim()
    assert (stored.was_torn, stored.position, stored.rows[TABLES[0]]) == (True, Position(), {})


def just_before_the_rows_are_sent(monkeypatch, action):
    multi, actions = Pipeline.multi, [action]

    def interrupted(transaction):
        if actions:
            actions.pop()()
        multi(transaction)

    monkeypatch.setattr(Pipeline, "multi", interrupted)


def test_a_claim_between_the_check_and_the_rows_refuses_the_save(pipeline, tables, monkeypatch):
    just_before_the_rows_are_sent(monkeypatch, new_tables(pipeline).claim)

    with pytest.raises(ClaimLost, match="another worker"):
        tables.save(tables.prepare(Position(2), {TABLE: {b"k": b"v"}}, [entry("a")]))

    stored = new_tables(pipeline).claim()
    assert (stored.position, stored.rows[TABLE], stored.outbox) == (Position(), {}, [])


def test_a_table_that_goes_between_the_check_and_the_rows_is_missed(pipeline, tables, monkeypatch):
    tables.save(tables.prepare(Position(1), {TABLE: {b"old": b"v"}}, []))
    key = pipeline.key(0, f"table:{TABLE}")
    just_before_the_rows_are_sent(monkeypatch, lambda: pipeline.redis.delete(key))

    with pytest.raises(ClaimLost, match="torn"):
        tables.save(tables.prepare(Position(2), {TABLE: {b"new": b"v"}}, []))


def test_a_save_that_overtakes_its_own_repeat_is_applied_once(pipeline, tables, monkeypatch):
    save, first_try = tables.prepare(Position(1), {}, [entry("a")]), copy(tables)
    just_before_the_rows_are_sent(monkeypatch, lambda: first_try.save(save))
    tables.save(save)
    tables.save(tables.prepare(Position(2), {}, [entry("b")]))

    assert new_tables(pipeline).claim().outbox == [entry("a"), entry("b")]


@pytest.mark.parametrize("barred", ["multi", "watch", "exec", "rpush"])
def test_a_user_who_lacks_a_command_saves_nothing(barred):
    with RedisServer() as server, Redis.from_url(server.url) as redis:
        tables = Tables(redis, Settings(), PIN, 0)
        tables.claim()
        before = {key: redis.dump(key) for key in redis.scan_iter()}
        redis.execute_command("ACL", "SETUSER", "default", f"-{barred}")

        with pytest.raises(ResponseError, match=barred):
            tables.save(tables.prepare(Position(1), {TABLE: {b"k": b"v"}}, [entry("a")]))

        assert {key: redis.dump(key) for key in redis.scan_iter()} == before


def test_a_connection_that_breaks_within_a_save_is_reported_as_such(monkeypatch):
    with RedisServer() as server:
        tables = Tables(connect_redis(Settings(redis=server.url)), Settings(), PIN, 0)
        tables.claim()
        save = tables.prepare(Position(1), {}, [entry("a")])
        with Redis.from_url(server.url) as other:
            drop = partial(other.client_kill_filter, _type="normal")
            just_before_the_rows_are_sent(monkeypatch, drop)
            with pytest.raises(RedisConnectionError):
                tables.save(save)
        tables.save(save)

        assert tables.claim().outbox == [entry("a")]


def test_rows_are_read_on_demand_and_only_as_last_saved(pipeline, tables):
    rows = {b"%d" % number: b"row %d" % number for number in range(9000)}
    save = tables.prepare(Position(1), {"packs": rows, "seen": {b"k": b"v"}}, [])
    with pytest.raises(StoreFailed, match="not confirmed"):
        tables.read([("seen", [b"k"])])
    tables.save(save)

    found = tables.read([("packs", list(rows)), ("seen", [b"missing", b"k"])])

    assert found == [list(rows.values()), [b"", b"v"]]
    assert "packs" not in new_tables(pipeline).claim().rows
    with pytest.raises(StoreFailed, match="another worker"):
        tables.read([("seen", [b"k"])])


def test_older_rows_go_through_each_migration_in_one_save(pipeline, tables, monkeypatch):
    def adding(word):
        return lambda rows: {TABLE: {k + word: v + word for k, v in rows[TABLE].items()}}

    tables.save(tables.prepare(Position(7), {TABLE: {b"k": b"v"}}, [entry("a")]))
    old = formats.STATE_FORMAT - 2
    pipeline.redis.hset(pipeline.key(0, "meta"), "format", old)
    monkeypatch.setitem(formats.MIGRATIONS, old, adding(b"+1"))
    monkeypatch.setitem(formats.MIGRATIONS, old + 1, adding(b"+2"))

    for _ in range(2):
        stored = new_tables(pipeline).claim()
        assert (stored.position, stored.outbox) == (Position(7), [entry("a")])
        assert stored.rows[TABLE] == {b"k+1+2": b"v+1+2"}
