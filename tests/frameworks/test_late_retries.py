"""A queue's retry that comes long after `effect_wait`, and in another process."""

from textwrap import dedent

import pytest
from msgspec import convert
from msgspec.structs import replace

from monitor.engine.engine import Engine
from monitor.model.event import Event
from monitor.model.policy import Policy, Scope
from monitor.model.timing import Timing
from tests.effects.payments import Payments
from tests.frameworks.tools import QUIET, frameworks_python
from tests.frameworks.variants import APPS, POLICY
from tests.run.both_ways import run_once
from tests.support.servers import RedisServer

FAULTS = [
    ("gives_up", "interrupted_effect"),
    ("gives_up", "overdue_retry"),  # its retries never use the store, as if they were still queued
    ("left", "incomplete_undo"),
]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    command = [frameworks_python(), APPS / "celery_late.py"]
    with RedisServer() as broker, Payments() as bank:
        env = QUIET | {"BROKER": broker.url, "BANK": bank.url}
        outcome = run_once(tmp_path_factory.mktemp("late"), command, policy=POLICY, env=env)
        assert outcome.code == 0, outcome.stderr
        assert sorted(bank.charges) == ["gives_up", "same_key", "same_key_at_last"]
    return outcome


def orders_and_rules(alerts):
    return sorted((keys[0].rpartition("/")[2].partition("#")[0], rule) for keys, rule in alerts)


def test_the_workers_own_stderr_has_no_alert_and_says_what_it_could_not_verify(outcome):
    assert "Alerts: none" in outcome.said
    assert "Not verified: 7 findings" in outcome.said


def test_the_recording_shows_just_the_faults(outcome):
    alerts = [each for each in outcome.alerts() if each["event_class"] != "hazard"]
    assert orders_and_rules((each["keys"], each["rule"]) for each in alerts) == FAULTS


@pytest.mark.parametrize("delay", [180, 3600])
def test_a_live_monitor_waits_for_the_retries_and_no_longer(outcome, delay):
    """The recording is replayed as if each retry had come that many seconds later."""
    events = []
    for event in convert(outcome.events, list[Event]):
        late = delay * (int(event.branch.partition("-")[2]) - 1)
        if event.op == "abort" and event.labels:
            assert event.labels == {"retry_within": "2" if event.branch == "attempt-1" else "1"}
            event = replace(event, labels={"retry_within": str(2 * delay - late)})
        events.append(replace(event, ts=event.ts + late, seq=event.seq + late * 10**6))
    events.sort(key=lambda event: event.seq)
    engine, start = Engine(Timing(), Policy(atomic=(Scope(key="orders/*"),))), events[0].ts
    found = []
    for second in range(0, 2 * delay + 120, 10):
        while events and events[0].ts <= start + second:
            found += [(second, each) for each in engine.feed(events[0], events.pop(0).ts)]
        found += [(second, each) for each in engine.tick(start + second)]
    found = [(second, each) for second, each in found if each.event_class != "hazard"]
    assert orders_and_rules((each.keys, each.rule) for _, each in found) == FAULTS
    assert [delay <= s < delay + 90 for s, each in found if "left" in each.keys[0]] == [True]


def test_a_retry_that_never_uses_the_store_still_ends_the_wait(tmp_path, services):
    """The retries are eager, so one process sees them all, and the delays are Celery's default."""
    app = """
        import os, celery, redis
        store = redis.from_url(os.environ["REDIS"])
        @celery.Celery(broker="memory://").task(bind=True)
        def checkout(task):
            if not task.request.retries:
                store.set(f"orders/{os.getpid()}", 1, ex=60)
            if task.request.retries < 2:
                raise task.retry()
        checkout.apply()
    """
    command, env = [frameworks_python(), "-c", dedent(app)], {"REDIS": services.redis}
    outcome = run_once(tmp_path, command, policy=POLICY, env=env)
    promises = [event["labels"] for event in outcome.events if event["op"] == "abort"]
    assert promises == [{"retry_within": "540"}, {"retry_within": "360"}]
    assert outcome.rules() == (["incomplete_undo"], []) and "Alerts: 1 damage" in outcome.said
