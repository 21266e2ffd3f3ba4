"""The guard across a fleet. Each `Watch` stands for a process: they share nothing but Redis."""

import gc
import time

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from monitor import RollbackContaminationError, RolledBackElsewhere
from monitor.sdk.adapters.redis.adapter import BOOKKEEPING
from tests.fleet.stores import bookkeeping, contents
from tests.sdk.support import Taped
from tests.sdk.test_langgraph import THREAD, build
from tests.support.waiting import wait_for


def test_a_rollback_spares_an_equal_write_that_was_committed(fleet, plain):
    plain.hset("h", "k", 0)
    a, b = fleet.branch(), fleet.branch()
    a.db("HSET", "h", "k", 42)
    b.db("HSET", "h", "k", 42)
    b.commit()
    a.rollback()
    assert (plain.hget("h", "k"), fleet.verdicts()) == ("42", [])


def test_two_losers_in_write_order_leave_the_original(fleet, plain):
    plain.hset("h", "k", 0)
    a, b = fleet.branch(), fleet.branch()
    a.db("HSET", "h", "k", 1)
    b.db("HSET", "h", "k", 2)
    a.rollback()
    b.rollback()
    assert (plain.hget("h", "k"), fleet.verdicts()) == ("0", [])
    assert all(event.before for event in fleet.events if event.op == "undo")


def test_a_value_that_a_loser_once_wrote_can_be_committed_and_read(fleet, plain):
    plain.set("stock", 5)
    loser, other = fleet.branch(), fleet.branch()
    loser.db("DECR", "stock")
    loser.rollback()
    other.db("DECR", "stock")
    other.commit()
    with loser.run.branch() as reader:
        assert loser.watch.redis("db", plain).get("stock") == "4"
    reader.commit()
    assert (loser.watch.alerts, fleet.verdicts()) == ([], [])


@pytest.mark.parametrize("observe", [False, True])
def test_a_dirty_read_from_another_process_is_refused_or_reported(fleet, plain, observe):
    writer, reader = fleet.branch("writer"), fleet.branch("reader", observe=observe)
    writer.db("SET", "price", 1)
    reader.db("GET", "price")
    writer.rollback()
    if not observe:
        with pytest.raises(RollbackContaminationError, match=r"writer"):
            reader.commit()
        assert reader.watch.alerts == []
    reader.commit(force=not observe)
    ((rule, culprit),) = [(alert.rule, alert.culprit) for alert in reader.watch.alerts]
    assert (rule, culprit, fleet.verdicts()) == ("contaminated_read", "writer", [rule])


def test_asking_whether_a_key_exists_does_not_depend_on_its_value(fleet):
    winner, loser, asker = fleet.branch(), fleet.branch(), fleet.branch()
    winner.db("SET", "k", 1)
    loser.db("SET", "k", 2)
    assert asker.db("EXISTS", "k")
    loser.rollback()
    with pytest.raises(RollbackContaminationError, match="still undecided"):
        asker.commit()
    winner.commit()
    asker.commit()
    assert fleet.verdicts() == []


def test_reconcile_runs_the_winner_again_on_clean_state(watch, a, b, plain):
    db = watch.redis("db", plain)
    db.set("price", 100)
    b.wrap(db.set)("price", 1)

    def quote(_=None):
        db.set("quote", int(db.get("price")) * 3)

    a.wrap(quote)()
    assert a.run.reconcile(a, reexecute=quote).reexecuted
    assert (contents(plain), watch.verdicts()) == ({"price": "100", "quote": "300"}, [])


@pytest.mark.parametrize(
    "command",
    [
        ("SET", "s", 2),
        ("SET", "s", 2, "EX", 9),
        ("DEL", "s", "h"),
        ("INCR", "s"),
        ("HDEL", "h", "f"),
        ("HSET", "h", "f", 2),
        ("HINCRBY", "h", "f", 2),
    ],
    ids=str,
)
def test_expiry_times_survive_a_rollback(fleet, plain, command):
    plain.pipeline().set("s", 1, ex=500).hset("h", "f", 1).expire("h", 700).execute()
    if fields_expire := "hexpire" in plain.command():  # from Redis 7.4 on
        plain.hexpire("h", 600, "f")

    def state():
        of_field = fields_expire and plain.hpexpiretime("h", "f")
        return contents(plain), plain.pexpiretime("s"), plain.pexpiretime("h"), of_field

    before = state()
    (loser := fleet.branch()).db(*command)
    loser.rollback()
    assert state() == before


def test_a_deleted_hash_gets_its_expiry_back_beside_anothers_field(fleet, plain):
    plain.pipeline().hset("h", "f", 1).expire("h", 700).execute()
    expiry, loser, winner = plain.pexpiretime("h"), fleet.branch(), fleet.branch()
    loser.db("DEL", "h")
    winner.db("HSET", "h", "g", 2)
    winner.commit()
    loser.rollback()
    assert (plain.hgetall("h"), plain.pexpiretime("h")) == ({"f": "1", "g": "2"}, expiry)


def test_a_rollback_does_not_bring_back_what_has_expired(fleet, plain):
    plain.set("session", "old", px=300)
    expires = plain.pexpiretime("session") / 1000
    (loser := fleet.branch()).db("SET", "session", "new")
    wait_for(lambda: time.time() > expires + 0.01, "the expiry")
    loser.rollback()
    assert (contents(plain), fleet.verdicts()) == ({}, [])


def test_a_rollback_spares_a_plain_clients_write(fleet, plain):
    (loser := fleet.branch()).db("MSET", "k", 1, "j", 1)
    plain.set("k", "plain")
    loser.rollback()
    assert contents(plain) == {"k": "plain"}


def test_a_live_branch_keeps_its_lease_and_a_stalled_one_is_told_that_it_lost(fleet, plain):
    slow, other = fleet.branch("slow", lease=2), fleet.branch()
    slow.db("SET", "k", 1)
    for _ in range(12):
        time.sleep(0.2)
        other.db("GET", "unrelated")
    assert plain.get("k") == "1"
    with slow.run.core.lock:  # which stops its renewals, as a frozen process's would
        wait_for(lambda: other.db("GET", "unrelated") or not plain.exists("k"), "the rollback")
    for act in (lambda: slow.db("SET", "k", 2), slow.commit):
        with pytest.raises(RolledBackElsewhere):
            act()
    slow.rollback()
    other.commit()
    assert (contents(plain), bookkeeping(plain), fleet.verdicts()) == ({}, set(), [])


def test_a_branch_that_the_application_dropped_is_rolled_back(watch, plain, caplog):
    db = watch.redis("db", plain, lease=0.2)
    with watch.run().branch():
        db.set("k", 1)
    gc.collect()
    wait_for(lambda: db.roll_back_abandoned() or not plain.exists("k"), "the rollback")
    assert "whose lease had run out" in caplog.text


@pytest.mark.parametrize("undo", [False, True])
def test_a_failed_langgraph_node_is_rolled_back_only_if_asked(watch, plain, undo):
    db = watch.redis("db", plain)

    def counts(state):
        db.incr("calls")

    def fails(state):
        db.set("k", 1)
        raise ValueError

    with pytest.raises(ValueError):
        watch.langgraph(build(counts, fails, saver=InMemorySaver()), undo=undo).invoke({}, THREAD)
    left, alerts = ({}, []) if undo else ({"k": "1"}, ["incomplete_undo"])
    assert (contents(plain), bookkeeping(plain)) == ({"calls": "1"} | left, set())
    assert watch.verdicts() == [alert.rule for alert in watch.alerts] == alerts


def test_an_adopted_branch_is_rolled_back_where_it_is(fleet, plain):
    giver, taker = fleet.branch(), fleet.branch()
    giver.db("SET", "k", 1)
    with taker.watch.adopt(giver.hand_over()) as adopted:
        taker.watch.redis("db", plain).set("j", 1)
    adopted.rollback()
    assert (contents(plain), bookkeeping(plain), fleet.verdicts()) == ({}, set(), [])


def test_the_bookkeeping_does_not_grow_with_traffic(plain):
    watch = Taped(observe=True)
    db, run = watch.redis("db", plain), watch.run()
    (stuck := run.branch()).wrap(db.incr)("hits")
    for number in range(1200):
        with run.branch() as branch:
            db.pipeline().incr("hits").set("last", number).rpush("log", "same").execute()
        branch.commit() if number % 2 else branch.rollback()
    assert len(plain.keys(f"{BOOKKEEPING}*")) < 15
    assert (
        plain.hlen(f"{BOOKKEEPING}db:branches") == 1 + plain.zcard(f"{BOOKKEEPING}db:ended") == 1001
    )
    assert 0 < plain.hstrlen(f"{BOOKKEEPING}db:versions:hits", "s") < 1000
    stuck.rollback()
    assert (plain.get("hits"), plain.llen("log"), bookkeeping(plain)) == ("600", 600, set())
