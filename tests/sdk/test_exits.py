"""However a real process ends, its evidence arrives, or the monitor says that it may not have."""

import os
import re
import signal
import subprocess
import sys
import textwrap
import time
from collections import Counter

import pytest

from monitor.transport.alert_reader import AlertReader
from monitor.transport.topics import ensure_topics
from tests.sdk.support import KEY, verdicts
from tests.sdk.test_streaming import records_of
from tests.support.pipeline import settings_from
from tests.support.processes import ROLLWATCH, Process, Worker
from tests.support.servers import KafkaServer
from tests.support.waiting import PATIENCE

AGENT = """
import asyncio, multiprocessing, os, signal, sys, time
from functools import partial
from monitor import Watch
from monitor.sdk.report.waits import Waits
PATIENT = Waits(exit=100, sigterm=100)  # for a loaded machine
Watch = partial(Watch, waits=PATIENT)

def harm(watch, name="prices"):
    prices, run = watch.mapping(name), watch.run()
    with run.branch() as loser:
        prices["price"] = 1
    with run.branch() as reader:
        prices["price"]
    loser.rollback()
    reader.commit()

def stop_me():
    os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture
def env(pipeline_env):
    return pipeline_env | {"ROLLWATCH_DIGEST_KEY": KEY}


@pytest.fixture
def run_agent(env, tmp_path):
    def run(code):
        settings = settings_from(env)
        ensure_topics(settings, settings.events_topic)
        (program := tmp_path / "agent.py").write_text(AGENT + textwrap.dedent(code))
        done = subprocess.run(
            [sys.executable, program],
            env=os.environ | env,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done, records_of(settings)

    return run


def comings_and_goings(events):
    """For each source in each namespace, as letters: start, alive, end, and . for other events."""
    stories = {}
    for event in events:
        stories.setdefault((event.source, event.namespace), []).append((event.status or ".")[0])
    return ["".join(each) for each in stories.values()]


ENDINGS = {
    "by itself": ("harm(Watch(observe=True))", 0),
    "with no handler": (
        "harm(Watch(observe=True)); stop_me(); time.sleep(100)",
        -signal.SIGTERM,
    ),
    "with a handler that exits at once": (
        """
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        harm(Watch(observe=True)); stop_me(); time.sleep(100)
        """,
        7,
    ),
    "with a handler that was set after the watch was made": (
        """
        watch = Watch(observe=True)
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        harm(watch); stop_me(); time.sleep(100)
        """,
        7,
    ),
    "with a handler that was set last, and raises the signal again": (
        """
        harm(watch := Watch(observe=True))
        old = signal.signal(signal.SIGTERM, lambda *_: None)
        stop_me()
        signal.signal(signal.SIGTERM, old)
        signal.raise_signal(signal.SIGTERM); time.sleep(100)
        """,
        -signal.SIGTERM,
    ),
    "after finishing its work": (
        """
        told = []
        signal.signal(signal.SIGTERM, lambda *_: told.append(1))
        watch = Watch(observe=True)
        watch.mapping("prices").get("price"); stop_me(); harm(watch)
        sys.exit(len(told) + 2)
        """,
        3,
    ),
    "through asyncio": (
        """
        async def main():
            told = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.set)
            harm(Watch(observe=True)); stop_me()
            await told.wait()
            return 4
        sys.exit(asyncio.run(main()))
        """,
        4,
    ),
    "ignoring the signal": (
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        harm(Watch(observe=True)); stop_me(); sys.exit(5)
        """,
        5,
    ),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_evidence_arrives_and_the_exit_status_is_the_applications(run_agent, ending):
    code, status = ENDINGS[ending]
    done, events = run_agent(code)
    assert (done.returncode, verdicts(events)) == (status, ["contaminated_read"])
    (story,) = comings_and_goings(events)
    assert re.fullmatch(r"(s[.a]*e)+", story)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_is_terminated_loses_nothing(run_agent, method):
    done, events = run_agent(f"""
        watch = Watch(observe=True)

        def task(number):
            harm(watch, f"prices-{{number}}")

        if __name__ == "__main__":
            with multiprocessing.get_context({method!r}).Pool(2) as pool:
                pool.map(task, range(20), chunksize=1)
    """)
    assert (done.returncode, Counter(verdicts(events))) == (0, {"contaminated_read": 20})
    assert all(re.fullmatch(r"(s[.a]*e)+", story) for story in comings_and_goings(events))


def idle_agent(env, heartbeat="PATIENT.heartbeat"):
    code = f"""
        watch = Watch(waits=PATIENT._replace(heartbeat={heartbeat}))
        prices = watch.mapping("prices")
        assert watch.flush(100)
        print("ready", flush=True)
        time.sleep(1000)
    """
    return Process("-c", AGENT + textwrap.dedent(code), env=env, command=[sys.executable])


def seconds_until_a_kill_is_reported(env, command, *agents):
    """The first agent is killed, having sent no event."""
    with Worker(env, command=command) as worker:
        for agent in agents:
            agent.wait_for_output("ready")
        worker.wait_until_ready()
        agents[0].kill()
        killed, alerts = time.monotonic(), []
        with AlertReader(settings_from(env), from_start=True) as reader:

            def its_alerts():
                alerts.extend(reader.poll())
                return [each for each in alerts if f":{agents[0].process.pid}:" in each.summary]

            (alert,) = worker.wait_until(its_alerts, "its alert")
    assert (alert.rule, alert.namespace) == ("evidence_gap", "prices")
    return time.monotonic() - killed


def test_a_killed_agent_gets_an_evidence_gap(env):
    impatient = """
        from monitor.cli.main import main
        from monitor.engine.partition import sources
        sources.OVERDUE, sources.GRACE, sources.SILENCE = 1, 1, 2
        main()
    """
    with idle_agent(env, 0.2) as doomed, idle_agent(env, 0.2) as neighbour:
        command = [sys.executable, "-c", textwrap.dedent(impatient)]
        seconds_until_a_kill_is_reported(env, command, doomed, neighbour)


@pytest.mark.chaos
def test_with_no_other_traffic_that_takes_under_90_seconds(env):
    with idle_agent(env) as doomed:
        print(seconds := seconds_until_a_kill_is_reported(env, ROLLWATCH, doomed))
    assert seconds < 90


@pytest.mark.chaos
def test_an_outage_of_kafka_sets_off_no_gap(env):
    with KafkaServer() as kafka:
        env = env | {"ROLLWATCH_KAFKA": kafka.bootstrap}
        with Worker(env) as worker, idle_agent(env) as agent:
            agent.wait_for_output("ready")
            worker.wait_until_ready()
            worker.wait_until(lambda: worker.metric("rollwatch_sources") == 1, "it was heard")
            kafka.stop()
            time.sleep(95)
            kafka.start()
            worker.wait_until_ready()
            time.sleep(70)
            assert worker.metric("rollwatch_sources") == 1
            with AlertReader(settings_from(env), from_start=True) as reader:
                assert [alert for _ in range(10) for alert in reader.poll()] == []
