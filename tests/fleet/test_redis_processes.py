"""Four real processes with skewed clocks, one of them killed. The truth is what they saw."""

import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from monitor import Watch
from monitor.transport.alert_reader import AlertReader
from tests.fleet.redis_agent import AGENTS, DOOMED, KEYS, writers_in_sum
from tests.fleet.stores import bookkeeping
from tests.sdk.support import KEY, run_python
from tests.support.pipeline import settings_from
from tests.support.processes import Worker, run_rollwatch
from tests.support.waiting import PATIENCE, wait_for

SKEWS = [0.05, -3600, 0, 3600]


def run_the_fleet(env, url, folder, plain):
    # A dead process keeps a counter that it has created, as that may be a claim.
    plain.mset({f"count/{number}": 0 for number in range(10)})
    with ExitStack() as stack:
        agents = []
        for number, skew in enumerate(SKEWS):
            agent = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "tests.fleet.redis_agent",
                    f"{number}",
                    url,
                    folder,
                    f"{skew}",
                ],
                env=os.environ | env,
                cwd=Path(__file__).parents[2],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            agents.append(stack.enter_context(agent))
            stack.callback(agent.kill)
        assert [each.stdout.readline() for each in agents] == ["ready\n"] * AGENTS
        for each in agents:
            print(file=each.stdin, flush=True)
        doomed = agents.pop(DOOMED)
        assert doomed.stdout.readline() == "kill me\n"
        wait_for(lambda: plain.hexists("hash", "doomed"), "its writes")
        doomed.kill()
        wait_for(lambda: not plain.hexists("hash", "doomed"), "another to roll it back")
        for each in agents:
            each.stdin.close()
        assert [each.wait(PATIENCE) for each in agents] == [0] * len(agents)
    lines = [line for path in folder.glob("*.diary") for line in path.read_text().splitlines()]
    return {entry["name"]: entry for entry in map(json.loads, lines)}


def force_a_dirty_read(settings, plain):
    """Gives the worker something to say, after all the rest."""
    with Watch(settings=settings, observe=True) as watch, watch.run() as run:
        db, loser, reader = watch.redis("db", plain), run.branch("loser"), run.branch("reader")
        loser.wrap(db.set)("last", 1)
        reader.wrap(db.get)("last")
        loser.rollback()
        reader.commit()


def test_the_guard_holds_and_the_worker_agrees(pipeline_env, url, plain, tmp_path):
    env = pipeline_env | {"ROLLWATCH_DIGEST_KEY": KEY, "ROLLWATCH_REORDER_WAIT": "3"}
    settings, alerts = settings_from(env), []
    with Worker(env) as worker, AlertReader(settings, from_start=True) as reader:
        worker.wait_until_ready()
        branches = run_the_fleet(env, url, tmp_path, plain)
        force_a_dirty_read(settings, plain)
        worker.wait_until(
            lambda: alerts.extend(reader.poll()) or any(a.victim == "reader" for a in alerts),
            "the last alert",
        )
    survivors = {name: each for name, each in branches.items() if each["fate"] == "survived"}
    refused = [each for each in branches.values() if each["fate"] == "refused"]
    print(Counter(each["fate"] for each in branches.values()), Counter(a.rule for a in alerts))
    assert len(survivors) > 50 and len(refused) > 5

    def had_committed(name, moment, by):
        return name in survivors and survivors[name][moment] <= by

    for each in survivors.values():
        assert all(had_committed(name, "asked", each["answered"]) for name in each["saw"]), each
    for each in refused:
        assert not all(had_committed(name, "answered", each["asked"]) for name in each["saw"]), each

    def did(kind):
        return sorted(n for n, each in survivors.items() for act in each["wrote"] if act == kind)

    sums = [writers_in_sum(key, plain.get(key)) for key in plain.keys("count/*")]
    assert sorted(name for each in sums for name in each) == did("count")
    assert sorted(map(int, plain.lrange("list", 0, -1))) == did("append")
    assert sorted(int(entry["by"]) for _, entry in plain.xrange("stream")) == did("append")
    assert set(map(int, plain.mget(KEYS))) <= set(did("string"))
    assert set(map(int, plain.hmget("hash", KEYS))) <= set(did("field"))
    assert bookkeeping(plain) == set()

    damage = [(a.rule, a.victim) for a in alerts if a.event_class == "byzantine_rollback"]
    assert damage == [("contaminated_read", "reader")]
    checked = run_rollwatch("check", "--format", "json", *tmp_path.glob("*.jsonl"))
    assert checked.returncode in (0, 3), checked.stdout
    # The kill may have come between an act and its record. Until then, nothing is in doubt.
    *_, last_whole_line, _ = (tmp_path / f"{DOOMED}.jsonl").read_text().split("\n")
    for alert in map(json.loads, checked.stdout.splitlines()):
        latest = max(event["seq"] for event in alert["evidence"])
        assert alert["event_class"] == "hazard" or latest >= json.loads(last_whole_line)["seq"]


METER = """
import sys, time, redis
from monitor import Watch

watch = Watch(digest_key="a key for the tests only", stream=False)
db = watch.redis("db", redis.Redis.from_url(sys.argv[1]), counters=sys.argv[2:])
plain = redis.Redis.from_url(sys.argv[1], db=1)
for number in range(10):
    with watch.run() as run:
        with run.branch() as branch:
            db.incrby("tokens", 100)
            plain.incr(f"arrived/{number}")
            while int(plain.get(f"arrived/{number}")) < 4:  # so that each reads all the others
                time.sleep(0.002)
            db.incrby("tokens", 10)
        branch.commit(wait=0 if sys.argv[2:] else 60)
assert not watch.alerts
"""


@pytest.mark.parametrize("counters", [[], ["tokens"]], ids=["together", "named"])
def test_four_processes_that_meter_tokens_all_commit(url, plain, counters):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: run_python(METER, url, *counters), range(4)))
    assert (plain.get("tokens"), bookkeeping(plain)) == ("4400", set())
