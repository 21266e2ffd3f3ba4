"""Attempts in different processes, on a real Celery worker and a real Temporal server."""

from contextlib import ExitStack

import pytest

from monitor.codec.avro import decode_events
from tests.effects.payments import Payments
from tests.frameworks.tools import QUIET, frameworks_python, temporal_program
from tests.frameworks.variants import (
    APPS,
    CLEAN,
    INTERRUPTED,
    POLICY,
    REPEATED,
    TWICE_ON_PURPOSE,
    run_variants,
)
from tests.run.both_ways import ROOT
from tests.support.processes import ROLLWATCH, Process
from tests.support.servers import RedisServer, reserved_port
from tests.support.waiting import wait_for
from tests.worker.harness import Pipeline

APP_ENV = QUIET | {"PYTHONPATH": str(ROOT)}


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    port = reserved_port()
    options = ["--headless", "--ip", "127.0.0.1", "--port", port]
    options += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false"]
    # A home of its own, so that it finds nobody's profile.
    env = {"HOME": str(tmp_path_factory.mktemp("home")), "TEMPORAL_VERSION_CHECK_DISABLED": "1"}
    with Process("server", "start-dev", *options, command=[temporal_program()], env=env) as server:
        server.wait_for_output(f":{port}")
        yield {"TEMPORAL": f"127.0.0.1:{port}"}


def test_celery(tmp_path):
    with RedisServer() as broker:
        outcome, results = run_variants(tmp_path, "celery_shop", env={"BROKER": broker.url})
    assert results == {
        "pays_once": CLEAN,
        "sent_twice": TWICE_ON_PURPOSE,
        "chained": TWICE_ON_PURPOSE,
        "retried": REPEATED,
        "skips_an_attempt": REPEATED,
        "retried_with_key": CLEAN,
        "retried_before_paying": CLEAN,
        "gives_up": INTERRUPTED,
        "retries_inside": REPEATED,
        "retried_eagerly": REPEATED,
        "eager_inside_a_loop": REPEATED,
        "redelivered": REPEATED._replace(unverified="abandoned_branch"),
    }
    assert "the worker ended with 0" in outcome.stdout
    assert 'key = "celery' not in outcome.said  # its own books are nothing to declare
    assert len({event["source"] for event in outcome.events}) > 4


@pytest.mark.chaos
def test_prefork_children_that_leave_are_not_called_lost(tmp_path, pipeline_env):
    (config := tmp_path / "rollwatch.toml").write_text(POLICY)
    with RedisServer() as broker, Payments() as bank, Pipeline(pipeline_env) as pipeline:
        pipeline.worker()
        env = pipeline.env | APP_ENV | {"BROKER": broker.url, "BANK": bank.url}
        env |= {"ROLLWATCH_DIGEST_KEY": "a key that only these tests use"}
        app = [frameworks_python(), APPS / "celery_shop.py", "pays_once", "sent_twice", "retried"]
        with Process("run", "--config", config, "--", *app, env=env) as watched:
            assert watched.wait() == 0
        assert [alert.rule for alert in pipeline.settle()] == ["repeated_effect"]
        sources = {"start": set(), "alive": set(), "end": set()}
        for partition in range(pipeline.settings.partitions):
            for record in pipeline.records(pipeline.settings.events_topic, partition):
                for event in decode_events(record.value()):
                    if event.op == "presence":
                        sources[event.status].add(event.source)
    assert len(sources["start"]) >= 2
    assert sources["end"] == sources["start"]


def test_temporal(tmp_path, temporal):
    outcome, results = run_variants(tmp_path, "temporal_shop", env=temporal)
    assert results == {
        "pays_once": CLEAN,
        "two_activities": TWICE_ON_PURPOSE,
        "retried": REPEATED,
        "retried_in_a_thread": REPEATED,
        "retried_in_a_process": REPEATED,
        "retried_with_key": CLEAN,
        "retried_before_paying": CLEAN,
        "gives_up": INTERRUPTED,
    }
    aborts = [event for event in outcome.events if event["op"] == "abort"]
    # Only the last attempt of `gives_up` fails with no retry to come.
    assert [each["branch"] for each in aborts if "labels" not in each] == ["attempt-2"]
    assert {each["labels"]["retry_within"] for each in aborts if "labels" in each} == {"1"}
    assert "Runs: 16 of temporal." in outcome.said  # and none of the workflow's replayed tenacity


@pytest.mark.parametrize("key", ["none", pytest.param("key", marks=pytest.mark.chaos)])
def test_an_activity_times_out_on_one_worker_and_runs_again_on_another(
    tmp_path, temporal, pipeline_env, key
):
    (config := tmp_path / "rollwatch.toml").write_text(POLICY)
    work, queue = [frameworks_python(), APPS / "temporal_work.py"], f"activities-{key}"
    with ExitStack() as stack:
        bank, pipeline = map(stack.enter_context, (Payments(), Pipeline(pipeline_env)))
        pipeline.worker()
        env = pipeline.env | APP_ENV | temporal | {"BANK": bank.url}
        env |= {"ROLLWATCH_DIGEST_KEY": "a key that only these tests use"}

        def start(*arguments, watched=True):
            command = [*ROLLWATCH, "run", "--config", config, "--", *work] if watched else work
            return stack.enter_context(Process(*arguments, command=command, env=env))

        first = start("serve", queue)
        first.wait_for_output("serving")
        checkout = start("check_out", queue, f"order-{key}", key, watched=False)
        first.wait_for_output("stalled")  # it has charged, and runs on past its timeout
        second = start("serve", queue)
        assert checkout.wait() == 0
        if key != "key":
            wait_for(pipeline.alerts, "an alert, while the first attempt still runs")
        assert (first.stop(), second.stop()) == (0, 0)
        assert "repeated_effect" not in first.output + second.output  # neither could know alone
        assert len(bank.requests) == 2
        if key == "key":
            assert (len(bank.ledger), pipeline.settle()) == (1, [])
            return
        assert len(bank.ledger) == 2
        (alert,) = pipeline.settle()
    assert (alert.rule, alert.retry) == ("repeated_effect", "never")
    assert '"attempt-1" and "attempt-2"' in alert.summary
    assert len({event.source for event in alert.evidence}) == 2
