"""`watch.redis` when Redis is full, evicts, denies scripts, or loses a reply."""

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from monitor import RolledBackElsewhere
from tests.fleet.stores import Fleet, bookkeeping, contents
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def _default_configuration(plain):
    yield
    plain.config_set("maxmemory", 0, "maxmemory-policy", "noeviction")


def outcome(act, client):
    try:
        return act(client)
    except redis.RedisError as error:
        return repr(error)


@pytest.mark.parametrize("observe", [False, True])
def test_a_full_redis_answers_as_it_does_alone_and_rolls_back(fleet, plain, observe):
    plain.pipeline().set("k", "old").rpush("l", "a").execute()
    loser = fleet.branch(observe=observe)
    db = loser.watch.redis("db", plain)
    loser.db("SET", "k", "new")
    plain.config_set("maxmemory", 1)
    for act in (
        lambda client: client.get("k"),
        lambda client: client.set("j", 1),
        lambda client: client.sinter("a", "b"),
        lambda client: client.append("j", 1),
        lambda client: client.pipeline(False).get("k").incr("n").execute(),
        lambda client: client.pipeline().get("k").incr("n").execute(),
        lambda client: client.pipeline().get("k").append("n", 1).execute(),
    ):
        assert loser.wrap(outcome)(act, db) == outcome(act, plain)
    assert loser.db("LPOP", "l") == "a"
    loser.rollback()
    assert (contents(plain), bookkeeping(plain)) == ({"k": "old", "l": ["a"]}, set())
    assert fleet.verdicts() == []


@pytest.mark.parametrize("act", ["SET k new EX 500", "EXPIRE k 500", "EXPIRE h 500"])
def test_a_key_that_was_evicted_for_a_losers_expiry_comes_back(fleet, plain, act):
    plain.pipeline().set("k", "old").hset("h", "f", 1).execute()
    before, loser, key = contents(plain), fleet.branch(), act.split()[1]
    loser.db(*act.split())
    plain.config_set("maxmemory", 1, "maxmemory-policy", "volatile-lru")
    wait_for(lambda: not plain.exists(key), "the eviction")
    loser.rollback()
    assert (contents(plain), plain.ttl(key), fleet.verdicts()) == (before, -1, [])


@pytest.mark.parametrize("key", ["k", "h"])
@pytest.mark.parametrize("change", [None, "write", "rollback"])
def test_a_large_key_comes_back_unless_it_changed_after_its_copy(fleet, plain, key, change):
    plain.set("k", "x" * 1_000_000)
    plain.hset("h", mapping=dict.fromkeys(range(300), "x" * 1000))
    before, loser, other = contents(plain), fleet.branch(), fleet.branch()
    if change == "rollback":
        other.db("HSET", "h", "f", 1)
    loser.db("EXPIRE", key, 600)
    loser.db("EXPIRE", key, 500)
    if change == "write":
        loser.outside("HSET", "h", "f", 1)
        before["h"]["f"] = "1"
    other.rollback()
    plain.config_set("maxmemory", 1, "maxmemory-policy", "volatile-lru")
    wait_for(lambda: not plain.exists(key), "the eviction")
    loser.rollback()
    if change and key == "h":
        assert (plain.exists("h"), fleet.verdicts()) == (0, ["evidence_gap"])
    else:
        assert (contents(plain), plain.ttl(key), fleet.verdicts()) == (before, -1, [])
    assert bookkeeping(plain) == set()


def test_a_huge_key_that_a_loser_let_expire_is_not_lost_in_silence(fleet, plain):
    plain.hset("h", mapping=dict.fromkeys(range(8000), "x" * 100))
    (loser := fleet.branch()).db("PEXPIRE", "h", 20)
    wait_for(lambda: not plain.exists("h"), "the expiry")
    loser.rollback()
    assert fleet.verdicts() == ["evidence_gap"]


@pytest.mark.parametrize("part", ["wrote", "versions", "heads"])
def test_a_rollback_says_so_if_its_bookkeeping_was_evicted(fleet, plain, part):
    (loser := fleet.branch()).db("SET", "k", 1)
    plain.delete(*plain.keys(f"rollwatch:journal:db:{part}*"))
    loser.rollback()
    assert (contents(plain), fleet.verdicts()) in (({"k": "1"}, ["evidence_gap"]), ({}, []))


def test_a_branch_whose_reads_were_evicted_cannot_commit(fleet, plain):
    writer, reader = fleet.branch(), fleet.branch()
    writer.db("SET", "k", 1)
    reader.db("GET", "k")
    plain.delete(*plain.keys("rollwatch:journal:db:saw:*"))
    with pytest.raises(RolledBackElsewhere, match="has lost what"):
        reader.commit()


class LosesReplies(redis.Connection):
    """It drops the connection once Redis has answered, as many times as `losses` says."""

    losses = 0

    def read_response(self, *arguments, **options):
        reply = super().read_response(*arguments, **options)
        if LosesReplies.losses and isinstance(reply, list):
            LosesReplies.losses -= 1
            self.disconnect()
            raise redis.ConnectionError("the reply was lost")
        return reply


@pytest.fixture
def lossy(url):
    options = {"retry": Retry(NoBackoff(), 1), "retry_on_error": [redis.ConnectionError]}
    with redis.Redis.from_url(url, connection_class=LosesReplies, **options) as client:
        yield Fleet(client)


def test_a_script_that_is_sent_again_runs_once(lossy, plain):
    branch = lossy.branch()
    db = branch.watch.redis("db", lossy.client)
    for act, reply in (
        (lambda: db.incr("n"), 1),
        (lambda: db.pipeline().rpush("l", "a").incr("n").execute(), [1, 2]),
        (lambda: db.lpop("l"), b"a"),
        (lambda: db.get("n"), b"2"),
        (branch.commit, None),
    ):
        LosesReplies.losses = 1
        assert (branch.wrap(act)(), LosesReplies.losses) == (reply, 0)
    assert (contents(plain), lossy.verdicts()) == ({"n": "2"}, [])


def test_the_events_of_a_command_that_got_no_answer_still_arrive(lossy, plain):
    branch = lossy.branch()
    LosesReplies.losses = 2
    with pytest.raises(redis.ConnectionError):
        branch.db("SET", "k", 1)
    branch.rollback()
    assert [event.op for event in lossy.events] == ["fork", "write", "undo", "abort"]
    assert (contents(plain), lossy.verdicts()) == ({}, [])


def test_the_script_declares_its_keys(fleet, plain):
    plain.config_set("slowlog-log-slower-than", 0)
    (branch := fleet.branch()).db("MSET", "a", 1, "b", 2)
    branch.commit()
    logged = [each["command"].split() for each in plain.slowlog_get(100)]
    plain.config_set("slowlog-log-slower-than", 10000)
    commit, write, *_ = [words[2:] for words in logged if words[0] in ("EVALSHA", b"EVALSHA")]
    assert [int(commit[0]), int(write[0]), len(write[2])] == [1, 3, 1]


@pytest.mark.parametrize("denial", ["-@scripting", "resetkeys ~app:*"])
def test_an_observer_that_may_not_run_the_script_runs_the_commands(url, plain, denial, caplog):
    plain.execute_command("ACL", "SETUSER", "app", "reset", *f"on nopass +@all ~* {denial}".split())

    def double(pipeline):
        pipeline.multi()
        pipeline.incr("app:n")

    for act in (
        lambda db: db.incr("app:n"),
        lambda db: db.append("app:n", 1),
        lambda db: db.pipeline().incr("app:n").execute(),
        lambda db: db.pipeline().incr("app:n").append("app:s", 1).execute(),
        lambda db: db.transaction(double, "app:n"),
    ):
        plain.flushdb()
        with redis.Redis.from_url(url, username="app", password="any") as client:
            branch = (fleet := Fleet(client)).branch(observe=True)
            branch.wrap(act)(branch.watch.redis("db", client))
            branch.commit()
        assert plain.get("app:n") == "1"
        assert fleet.verdicts() == [each.rule for each in branch.watch.alerts] == ["evidence_gap"]
    assert "commands run unwatched" in caplog.text


def commands_for(plain, act):
    """The work, counted and not timed."""
    plain.config_resetstat()
    act()
    return plain.info("stats")["total_commands_processed"]


@pytest.mark.parametrize("command", [("RPUSH", "l", "same"), ("LPOP", "l")])
def test_pushes_pops_and_their_undo_take_linear_work(fleet, plain, command):
    def work(count):
        plain.delete("l")
        plain.rpush("l", *range(3000))
        loser = fleet.branch()
        pipeline = loser.watch.redis("db", plain).pipeline()
        for _ in range(count):
            pipeline.execute_command(*command)
        doing = commands_for(plain, loser.wrap(pipeline.execute))
        plain.rpush("l", "same")
        undoing = commands_for(plain, loser.rollback)
        assert plain.lrange("l", 0, -1) == [*map(str, range(3000)), "same"]
        return doing, undoing, plain.info("commandstats").keys()

    (doing, undoing, _), (doing_more, undoing_more, used) = work(300), work(3000)
    assert (doing_more < 11 * doing, undoing_more < 11 * undoing) == (True, True)
    assert not used & {"cmdstat_lpos", "cmdstat_lrem", "cmdstat_linsert"}  # each walks the list
