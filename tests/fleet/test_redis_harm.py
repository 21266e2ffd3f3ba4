"""Watching must never harm the application. Each of these is right without rollwatch."""

import asyncio
import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import redis.asyncio
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy

from monitor import RollbackContaminationError
from monitor.model.policy import Mute, Policy
from monitor.settings import Settings
from tests.fleet.stores import bookkeeping, contents
from tests.sdk.support import Taped
from tests.sdk.test_langgraph import THREAD
from tests.support.waiting import wait_for

both_modes = pytest.mark.parametrize("observe", [False, True], ids=["guard", "observe"])


def do(send, commands):
    return [send(*command.split()) for command in commands.split(", ") if command]


def rules(branch):
    return sorted(alert.rule for alert in branch.watch.alerts)


@both_modes
def test_an_abort_leaves_a_marker_and_says_so(fleet, plain, observe):
    loser = fleet.branch(observe=observe)
    loser.db("SET", "paid", 1, "NX", "EX", 500)
    loser.abort()
    assert (contents(plain), plain.ttl("paid") > 0) == ({"paid": "1"}, True)
    assert fleet.verdicts() == rules(loser) == ["incomplete_undo"]
    assert bookkeeping(plain) == set()


COMPENSATIONS = [
    ("DECR stock", "INCR stock"),
    ("SET stock 4", "SET stock 5"),
    ("HINCRBY h f -1", "HINCRBY h f 1"),
    ("HSET h g 1", "HDEL h g"),
    ("SET new 1 EX 500", "DEL new"),
    ("SET session b EX 500", "SET session a EX 500"),
    ("INCR new", "DECR new"),
    ("SADD set b", "SREM set b"),
    ("ZINCRBY z 0.1 a", "ZINCRBY z -0.1 a"),
    ("RPUSH jobs c", "RPOP jobs"),
    ("RPUSH jobs c", "LREM jobs 1 c"),
    ("LPOP jobs", "LPUSH jobs a"),
    ("LMOVE jobs doing LEFT LEFT", "LMOVE doing jobs LEFT LEFT"),
    ("XADD x 5-1 k v", "XDEL x 5-1"),
    ("EXPIRE stock 500", "PERSIST stock"),
]
SHOP = "SET stock 5, HSET h f 5, SET session a EX 500, SADD set a, ZADD z 1.1 a, RPUSH jobs a b"


@pytest.mark.parametrize("where", ["db", "outside", None])
@pytest.mark.parametrize(("act", "compensation"), COMPENSATIONS)
def test_an_application_that_compensates_is_judged_truly(fleet, plain, act, compensation, where):
    do(plain.execute_command, SHOP)
    loser = fleet.branch(observe=True)
    do(loser.db, act)
    if where:
        do(getattr(loser, where), compensation)
    left = contents(plain)
    loser.abort()
    assert (contents(plain), bookkeeping(plain)) == (left, set())
    assert rules(loser) == ([] if where else ["incomplete_undo"])
    # An outsider that takes a loser's write out has read it, which only the worker can tell.
    assert fleet.verdicts() == rules(loser) or where == "outside"


@pytest.mark.parametrize("where", ["db", "outside", None])
def test_stock_is_judged_truly_beside_anothers_sale(fleet, plain, where):
    plain.set("stock", 5)
    loser, other = (fleet.branch(observe=True, counters="stock") for _ in range(2))
    loser.db("DECR", "stock")
    other.db("DECRBY", "stock", 2)
    other.commit()
    if where:
        getattr(loser, where)("INCR", "stock")
    loser.abort()
    assert plain.get("stock") == ("3" if where else "2")
    assert fleet.verdicts() == rules(loser) == ([] if where else ["incomplete_undo"])


def test_stock_that_is_put_back_outside_the_branch_raises_nothing(fleet, plain):
    plain.set("stock", 5)
    loser = fleet.branch(observe=True)
    loser.db("DECR", "stock")
    loser.outside("INCR", "stock")
    loser.abort()
    assert (plain.get("stock"), fleet.verdicts()) == ("5", [])


def flaky_payment(watch, db, claim, undo):
    payments = []

    def pay(state):
        is_new = claim(db)
        db.decr("stock")
        if is_new:
            payments.append(1)
            if len(payments) == 1:
                raise ConnectionError
        return {}

    graph = StateGraph(dict)
    graph.add_node("pay", pay, retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    graph.add_edge(START, "pay")
    watch.langgraph(graph.compile(checkpointer=InMemorySaver()), undo=undo).invoke({}, THREAD)
    return len(payments)


CLAIMS = {
    "SET NX": lambda db: db.set("paid", 1, nx=True, ex=500),
    "GET": lambda db: not db.get("paid") and db.set("paid", 1),
    "EXISTS": lambda db: not db.exists("paid") and db.hset("paid", "by", "me"),
    "HSETNX": lambda db: db.hsetnx("paid", "order", 1),
    "SADD": lambda db: db.sadd("paid", "order"),
    "INCR": lambda db: db.incr("paid") == 1,
    "ZADD NX": lambda db: db.zadd("paid", {"order": 1}, nx=True),
    "ZADD": lambda db: db.zadd("paid", {"order": 1}),
    "EXISTS, RPUSH": lambda db: not db.exists("paid") and db.rpush("paid", "order"),
    "XLEN, XADD": lambda db: not db.xlen("paid") and db.xadd("paid", {"order": 1}),
    "TTL": lambda db: db.ttl("paid") == -2 and db.set("paid", 1),
    "KEYS": lambda db: not db.keys("pai*") and db.set("paid", 1),
    "HGETALL": lambda db: "order" not in db.hgetall("hash") and db.hset("hash", "order", 1),
    "LPOS": lambda db: db.lpos("list", "order") is None and db.rpush("list", "order"),
    "HSET": lambda db: db.hset("hash", "order", 1),
    "RPUSH": lambda db: db.rpush("paid", "order") == 1,
    "LRANGE": lambda db: "order" not in db.lrange("list", 0, -1) and db.rpush("list", "order"),
    "GET, SET": lambda db: "order" not in db.get("text") and db.set("text", "earlier,order"),
    "HGET, HSET": lambda db: (
        db.hget("hash", "earlier") != "paid" and db.hset("hash", "earlier", "paid") == 0
    ),
    "GETSET": lambda db: db.getset("text", "paid") != "paid",
}


@pytest.mark.parametrize("claim", CLAIMS)
def test_an_automatic_undo_keeps_a_claim(watch, plain, claim):
    do(plain.execute_command, "SET stock 5, HSET hash earlier 1, RPUSH list earlier, SET text a")
    assert flaky_payment(watch, watch.redis("db", plain), CLAIMS[claim], True) == 1
    assert (plain.get("stock"), plain.ttl("paid") > 0) == ("4", claim == "SET NX")
    assert [alert.rule for alert in watch.alerts] == ["incomplete_undo"]
    assert "incomplete_undo" in watch.verdicts()


def test_an_automatic_undo_takes_out_what_claims_nothing(watch, plain):
    def work(db):
        do(db.execute_command, "KEYS paid:*, SET draft 1, RPUSH chat b")
        return True

    do(plain.execute_command, "SET stock 5, RPUSH chat a")
    flaky_payment(watch, watch.redis("db", plain), work, True)
    assert (contents(plain), watch.alerts) == ({"stock": "4", "draft": "1", "chat": ["a", "b"]}, [])


@pytest.mark.parametrize(("undo", "warnings"), [(True, 1), (["stock", "flag"], 0)])
def test_an_automatic_undo_says_that_it_takes_back_a_number_that_was_read(
    watch, plain, caplog, undo, warnings
):
    plain.mset({"stock": 5, "flag": 0})
    flaky_payment(watch, watch.redis("db", plain), lambda db: db.incr("flag") == 1, undo)
    assert (plain.mget("stock", "flag"), watch.alerts) == (["4", "1"], [])
    assert caplog.text.count("undo takes back") == warnings


@pytest.mark.parametrize(
    "move", ["LMOVE jobs doing LEFT LEFT", "BLMOVE jobs doing LEFT LEFT 1", "SMOVE set doing a"]
)
def test_an_undone_move_leaves_the_job_in_one_place(watch, plain, move):
    do(plain.execute_command, SHOP)
    before = contents(plain)
    die_after(watch, watch.redis("db", plain, lease=0.2), f"EXISTS doing, {move}")
    assert (contents(plain), watch.verdicts()) == (before, [])


def test_a_pattern_lets_a_claim_be_undone(watch, plain):
    plain.set("stock", 5)
    assert flaky_payment(watch, watch.redis("db", plain), CLAIMS["SET NX"], ["pa*"]) == 2
    assert (plain.get("stock"), watch.verdicts()) == ("4", [])


def test_an_automatic_undo_keeps_a_muted_key(plain):
    mute = Mute(key="stock", rules=frozenset({"incomplete_undo"}), reason="counts attempts")
    watch = Taped(settings=Settings(policy=Policy((mute,))))
    plain.set("stock", 5)
    flaky_payment(watch, watch.redis("db", plain), CLAIMS["SET NX"], ["pa*"])
    assert (plain.get("stock"), watch.alerts) == ("3", [])


def die_after(watch, db, commands):
    with watch.run().branch():
        do(db.execute_command, commands)
    gc.collect()
    wait_for(lambda: db.roll_back_abandoned() or not db.exists("rollwatch:journal:db:leases"), "it")


def test_a_dead_process_keeps_its_claims(watch, plain):
    plain.set("stock", 5)
    die_after(watch, watch.redis("db", plain, lease=0.2), "SET paid 1 NX, DECR stock")
    assert contents(plain) == {"paid": "1", "stock": "5"}
    assert watch.verdicts() == [alert.rule for alert in watch.alerts] == ["incomplete_undo"]


def test_nothing_is_rolled_back_for_a_dead_observer(observer, plain):
    die_after(observer, observer.redis("db", plain, lease=0.2), "SET k 1, RPUSH l a")
    assert (contents(plain), bookkeeping(plain)) == ({"k": "1", "l": ["a"]}, set())
    assert observer.verdicts() == ["abandoned_branch"]


def test_an_observer_that_was_frozen_goes_on(fleet, plain):
    slow, guard = fleet.branch(observe=True, lease=0.2), fleet.branch()
    slow.db("SET", "k", 1)
    guard.db("GET", "k")
    with slow.run.core.lock:  # which stops its renewals
        wait_for(lambda: guard.db("GET", "no") or "heads" not in bookkeeping(plain), "its lease")
    assert slow.db("INCR", "k") == 2
    slow.commit()
    guard.commit()
    assert (contents(plain), fleet.verdicts()) == ({"k": "2"}, ["evidence_gap"])


def test_an_observer_goes_on_when_the_bookkeeping_is_wiped(fleet, plain):
    branch = fleet.branch(observe=True)
    do(branch.db, "SET k 1, FLUSHDB, SET k 2")
    branch.commit()
    assert (contents(plain), fleet.verdicts()) == ({"k": "2"}, ["evidence_gap", "unreported_write"])


def test_a_pipeline_with_an_expire_is_reported(fleet, plain):
    plain.set("stock", 100)
    loser = fleet.branch(counters="stock")
    do(loser.db, "HSET h f loser, DECRBY stock 30")
    db = loser.watch.redis("db", plain)
    db.pipeline().hset("h", "f", "loser").decr("stock").expire("h", 500).execute()
    loser.rollback()
    assert contents(plain) == {"stock": "99", "h": {"f": "loser"}}
    assert (plain.ttl("h") > 0, fleet.verdicts()) == (True, [])


TAKES = [
    ("RPUSH jobs j", "LPOP jobs"),
    ("RPUSH jobs j", "BLPOP none jobs 1"),
    ("RPUSH jobs j", "LMOVE jobs doing LEFT RIGHT"),
    ("RPUSH jobs j", "BLMOVE jobs doing LEFT RIGHT 1"),
    ("RPUSH jobs j", "LMPOP 1 jobs LEFT"),
    ("SADD jobs j", "SPOP jobs"),
    ("ZADD jobs 1 j", "ZPOPMIN jobs"),
    ("ZADD jobs 1 j", "BZPOPMIN jobs 1"),
    ("XADD jobs * k j", "XREAD STREAMS jobs 0"),
    ("XADD jobs * k j", "XREAD BLOCK 9 STREAMS jobs 0"),
]


@pytest.mark.parametrize("who", ["db", "outside"])
@pytest.mark.parametrize(("put", "take"), TAKES)
def test_taking_a_losers_job_is_caught(fleet, plain, put, take, who):
    loser, taker = fleet.branch("loser"), fleet.branch()
    do(loser.db, put)
    assert do(getattr(taker, who), take)[0]
    loser.rollback()
    if who == "db":
        with pytest.raises(RollbackContaminationError, match="loser"):
            taker.commit()
        taker.rollback()
        assert (contents(plain), bookkeeping(plain)) == ({}, set())
    assert fleet.verdicts() == ([] if who == "db" else ["contaminated_read"])


@pytest.mark.parametrize(
    ("put", "take"),
    [
        ("RPUSH jobs j", "BLPOP jobs 0"),
        ("ZADD jobs 1 j", "BZPOPMIN jobs 0"),
        ("XADD jobs * k j", "XREAD BLOCK 0 STREAMS jobs $"),
    ],
)
def test_a_job_is_traced_though_its_writer_lost_before_the_taker_told(fleet, plain, put, take):
    loser, taker = fleet.branch("loser"), fleet.branch()
    taker.db("GET", "the script is loaded")
    with ThreadPoolExecutor() as pool:
        taken = pool.submit(do, taker.db, take)
        wait_for(lambda: plain.info("clients")["blocked_clients"], "the taker to block")
        with taker.run.core.lock:  # which holds back its note
            do(loser.db, put)
            loser.rollback()
        assert taken.result()[0]
    with pytest.raises(RollbackContaminationError, match="loser"):
        taker.commit()


@pytest.mark.parametrize("take", ["BLPOP jobs 0.02", "BLMOVE jobs done LEFT RIGHT 0.02"])
def test_blocked_consumers_do_each_committed_job_once_and_no_other(fleet, plain, take):
    wanted, done, producing = [], [], threading.Event()

    def produce(number):
        chance, first = random.Random(number), fleet.branch()
        for job in range(number * 100, number * 100 + 40):
            branch = first.run.branch()
            branch.wrap(first.outside)("RPUSH", "jobs", job)
            branch.commit() if chance.random() < 0.7 else branch.rollback()
            wanted.extend([] if branch.lost else [str(job)])

    def consume(number):
        chance, first = random.Random(number), fleet.branch()
        while producing.is_set() or plain.exists("jobs"):
            branch = first.run.branch()
            reply = branch.wrap(do)(first.outside, take)[0]
            try:
                branch.commit(wait=60) if chance.random() < 0.8 else branch.rollback()
            except RollbackContaminationError:
                branch.rollback()
            if reply and not branch.lost:
                done.append(reply if isinstance(reply, str) else reply[1])

    producing.set()
    with ThreadPoolExecutor(5) as pool:
        consumers = [pool.submit(consume, number) for number in range(3)]
        list(pool.map(produce, range(2)))
        producing.clear()
        for each in consumers:
            each.result()
    assert sorted(done) == sorted(wanted)
    assert sorted(plain.lrange("done", 0, -1)) == (sorted(wanted) if "done" in take else [])
    assert set(fleet.verdicts()) <= {"evidence_gap"}  # for a job that went before its rollback


def test_consumers_of_a_queue_are_independent_and_a_loser_puts_its_job_back(fleet, plain):
    plain.rpush("jobs", *"abcd")
    first, second, third = (fleet.branch() for _ in range(3))
    first.db("LPOP", "jobs")
    second.db("BLPOP", "jobs", 1)
    third.db("LPOP", "jobs")
    third.commit()
    third.outside("LPUSH", "jobs", "urgent")
    first.rollback()
    second.rollback()
    assert (plain.lrange("jobs", 0, -1), fleet.verdicts()) == (["urgent", "a", "b", "d"], [])


def test_a_rollback_finds_its_entries_among_a_plain_clients(fleet, plain):
    plain.rpush("jobs", "a", "b")
    (loser := fleet.branch()).db("RPUSH", "jobs", "x", "y")
    plain.pipeline().lpop("jobs").rpush("jobs", "c", "x").execute()
    loser.rollback()
    assert (plain.lrange("jobs", 0, -1), fleet.verdicts()) == (["b", "c", "x"], [])


def test_a_job_that_a_plain_client_took_is_unverified(fleet, plain):
    (loser := fleet.branch()).db("RPUSH", "jobs", "x", "y")
    plain.lpop("jobs")
    loser.rollback()
    assert (contents(plain), fleet.verdicts()) == ({}, ["evidence_gap"])


BUMP = "return redis.call('HINCRBY',KEYS[1],'f',1)"
UNKNOWN = [
    ("APPEND stock 0", "stock"),
    (("EVAL", BUMP, 1, "h"), "h"),
    ("LSET jobs 0 x", "jobs"),
    ("SUNIONSTORE set none", "set"),
    ("XADD x 1-1 k v, XTRIM x MAXLEN 0", "x"),
    ("PUBLISH news hello", "news%channel"),
    (("EVAL", "return 1", 0), "EVAL%script"),
]


@pytest.mark.parametrize(("act", "key"), UNKNOWN)
@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_what_cannot_be_followed_is_reported_and_left_alone(fleet, plain, act, key, end):
    do(plain.execute_command, SHOP)
    branch = fleet.branch()
    do(branch.db, act) if isinstance(act, str) else branch.db(*act)
    left = contents(plain)
    branch.db("SET", "other", 1)
    getattr(branch, end)()
    assert any((e.op, e.key, e.digest) == ("write", key, None) for e in fleet.events)
    assert contents(plain) == left | ({"other": "1"} if end == "commit" else {})
    assert fleet.verdicts() == rules(branch) == ([] if end == "commit" else ["evidence_gap"])
    assert end == "commit" or f'"{key}"' in branch.watch.alerts[0].summary
    assert bookkeeping(plain) == set()


def test_an_unknown_act_does_not_hide_a_leftover(fleet):
    do((loser := fleet.branch()).db, "PUBLISH news hello, SET k 1")
    loser.abort()
    assert fleet.verdicts() == rules(loser) == ["incomplete_undo"]


def test_a_rollback_leaves_its_write_under_anothers_unknown_act(fleet, plain):
    (loser := fleet.branch()).db("HSET", "h", "f", 1)
    loser.outside("EVAL", BUMP, 1, "h")
    loser.rollback()
    assert (contents(plain), fleet.verdicts()) == ({"h": {"f": "2"}}, ["evidence_gap"])


def test_scripts_that_change_nothing_in_the_end_raise_nothing(fleet, plain):
    loser = fleet.branch()
    do(loser.db, "HSET h f 1, SET lock me NX EX 500")
    loser.db("EVAL", "return redis.call('HGET', KEYS[1], 'f')", 1, "h")
    loser.db("EVAL", "return redis.call('DEL', KEYS[1])", 1, "lock")
    loser.rollback()
    assert (contents(plain), fleet.verdicts()) == ({}, [])


@both_modes
@pytest.mark.parametrize("is_held", [False, True])
def test_a_lock_that_a_script_released_ties_nobody_to_its_last_holder(
    fleet, plain, observe, is_held
):
    def lock_of(branch):
        return redis.lock.Lock(branch.watch.redis("db", plain), "lock", timeout=500)

    loser, other = fleet.branch(observe=observe), fleet.branch(observe=observe)
    for _ in range(2):
        with loser, lock_of(loser):
            pass
    with other, lock_of(other):
        if is_held:
            loser.rollback()
    if not is_held:
        loser.rollback()
    other.commit()
    assert (contents(plain), bookkeeping(plain)) == ({}, set())
    assert fleet.verdicts() == rules(loser) == rules(other) == []


def test_the_bookkeeping_is_neither_counted_nor_picked(fleet):
    branch = fleet.branch(observe=True)
    assert do(branch.db, "SET k 1, DEL k, DBSIZE, RANDOMKEY")[2:] == [0, None]
    branch.db("SET", "k", 1)
    assert {(branch.db("DBSIZE"), branch.outside("RANDOMKEY")) for _ in range(20)} == {(1, "k")}


def test_a_reader_of_an_unknown_act_is_refused_once(fleet, plain):
    writer, reader, retry = fleet.branch("writer"), fleet.branch(), fleet.branch()
    writer.db("EVAL", BUMP, 1, "h")
    reader.db("HGET", "h", "f")
    writer.rollback()
    with pytest.raises(RollbackContaminationError, match="writer"):
        reader.commit()
    retry.db("HGET", "h", "f")
    retry.commit()


def test_a_capped_stream_loses_the_losers_entry(fleet, plain):
    loser = fleet.branch()
    do(loser.db, "XADD x MAXLEN 2 1-1 by loser, XADD x MAXLEN 2 2-1 by loser")
    do(loser.outside, "XADD x MAXLEN 2 3-1 by another")
    loser.rollback()
    assert (contents(plain), fleet.verdicts()) == ({"x": [{"by": "another"}]}, [])


def test_a_watched_transaction_is_followed(watch, a, plain):
    def double(pipeline):
        stock = int(pipeline.get("stock"))
        if stock == 5:
            plain.set("stock", 6)
        pipeline.multi()
        pipeline.set("stock", stock * 2)

    plain.set("stock", 5)
    a.wrap(watch.redis("db", plain).transaction)(double, "stock")
    assert plain.get("stock") == "12"
    a.rollback()
    assert (plain.get("stock"), watch.verdicts()) == ("6", [])


def test_a_range_of_scores_depends_only_on_the_members_in_it(fleet, plain):
    plain.zadd("z", {"a": 1, "b": 2})
    writer, reader = fleet.branch(), fleet.branch()
    writer.db("ZADD", "z", 9, "c")
    do(reader.db, "ZRANGEBYSCORE z 0 5, ZRANGE z 0 1, ZSCORE z a")
    writer.rollback()
    reader.commit()
    assert fleet.verdicts() == []


@pytest.mark.parametrize("key", ["stock", "h", "set", "z", "jobs"])
@pytest.mark.parametrize("milliseconds", [30, -1])
def test_a_key_that_a_loser_let_expire_comes_back(fleet, plain, key, milliseconds):
    do(plain.execute_command, SHOP)
    before, loser, reader = contents(plain), fleet.branch(), fleet.branch()
    loser.db("PEXPIRE", key, milliseconds)
    wait_for(lambda: not plain.exists(key), "the expiry")
    reader.db("EXISTS", key)
    loser.rollback()
    assert (contents(plain), plain.ttl(key), fleet.verdicts()) == (before, -1, [])
    with pytest.raises(RollbackContaminationError):
        reader.commit()


def test_a_rate_limit_keeps_the_expiry_that_the_survivor_asked_for(fleet, plain):
    loser, other = (fleet.branch(counters="rate:*") for _ in range(2))
    for branch in (loser, other):
        do(branch.db, "INCR rate:me, EXPIRE rate:me 500 NX")
    other.commit()
    loser.rollback()
    assert (plain.get("rate:me"), plain.ttl("rate:me") > 0, fleet.verdicts()) == ("1", True, [])


def test_an_expiry_that_was_settled_ends_undecided_writes_quietly(fleet, plain):
    plain.pipeline().hset("h", "f", 1).pexpire("h", 300).execute()
    (loser := fleet.branch()).db("HSET", "h", "f", 2)
    wait_for(lambda: not plain.exists("h"), "the expiry")
    loser.rollback()
    assert (contents(plain), bookkeeping(plain), fleet.verdicts()) == ({}, set(), [])


def test_branches_that_have_read_only_each_other_commit_together(fleet, plain):
    branches = [fleet.branch() for _ in range(4)]
    for branch in branches * 2:
        branch.db("INCRBY", "tokens", 10)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda branch: branch.commit(wait=60), branches))
    assert (plain.get("tokens"), bookkeeping(plain), fleet.verdicts()) == ("80", set(), [])
    assert [event.op for event in fleet.events].count("commit") == 4


def test_a_branch_that_has_stopped_waiting_is_not_taken_along(fleet, plain):
    first, second = fleet.branch(), fleet.branch()
    for branch in (first, second, first):
        branch.db("INCR", "tokens")
    for branch in (first, second):
        with pytest.raises(RollbackContaminationError, match="still undecided"):
            branch.commit(wait=0.05)
    first.rollback()
    second.rollback()
    assert (contents(plain), fleet.verdicts()) == ({}, [])


def test_no_set_commits_together_if_one_of_it_rests_on_another(fleet, plain):
    first, second, third = (fleet.branch() for _ in range(3))
    third.db("SET", "k", 1)
    second.db("GET", "k")
    for branch in (first, second, first):
        branch.db("INCR", "tokens")
    with ThreadPoolExecutor(2) as pool:
        for each in [pool.submit(branch.commit, wait=0.3) for branch in (first, second)]:
            assert isinstance(each.exception(), RollbackContaminationError)


@pytest.mark.parametrize(
    ("pattern", "add"),
    [("tok*", "INCRBY tokens 5"), ("h#tok*", "HINCRBY h tokens 5"), ("z", "ZINCRBY z 5 me")],
)
def test_the_reply_of_a_named_counter_is_no_read(fleet, plain, pattern, add):
    loser, other = (fleet.branch(counters=[pattern]) for _ in range(2))
    for branch in (loser, other, loser, other):
        do(branch.db, add)
    other.commit(wait=0)
    loser.rollback()
    assert (float(do(plain.execute_command, add)[0]), fleet.verdicts()) == (15, [])


def test_the_guard_remembers_a_loser_after_its_record_has_gone(fleet, plain):
    loser, reader = fleet.branch("loser"), fleet.branch()
    loser.db("SET", "k", 1)
    reader.db("GET", "k")
    loser.rollback()
    for _ in range(1001):
        (other := loser.run.branch()).wrap(loser.outside)("GET", "k")
        other.commit()
    assert plain.hlen("rollwatch:journal:db:branches") == 1001  # the reader, and 1,000 others
    with pytest.raises(RollbackContaminationError, match="loser"):
        reader.commit()


@both_modes
@pytest.mark.parametrize("ttl", [None, 500])
def test_a_turn_on_the_agents_sdks_session(url, plain, observe, ttl):
    from agents import Agent, RunConfig, Runner
    from agents.extensions.memory import RedisSession
    from agents.testing import ScriptedModel, assistant_message

    watch = Taped(observe=observe)

    async def turn(session, text):
        agent = Agent(name="clerk", model=ScriptedModel([[assistant_message(f"{text}!")]]))
        with watch.run().branch() as branch:
            await Runner.run(
                agent, text, session=session, run_config=RunConfig(tracing_disabled=True)
            )
        return branch

    async def chat():
        async with watch.redis("db", redis.asyncio.Redis.from_url(url)) as db:
            session = RedisSession("chat", redis_client=db, ttl=ttl)
            (await turn(session, "hello")).commit()
            kept = await session.get_items()
            assert len(kept) == 2
            loser = await turn(session, "again")
            with loser:
                await session.pop_item()
                await session.clear_session()
            loser.rollback()
            assert await session.get_items() == kept
            # These conflict in their WATCH, and the session tries again.
            sessions = [RedisSession("chat", redis_client=db, ttl=ttl) for _ in range(5)]
            await asyncio.gather(*(each.add_items(kept) for each in sessions))
            assert len(await session.get_items()) == 12

    asyncio.run(chat())
    assert (plain.ttl("agents:session:chat:messages") > 0) == bool(ttl)
    assert (bookkeeping(plain), watch.alerts, watch.verdicts()) == (set(), [], [])
