"""A real Celery worker, whose retries come in other processes and after `effect_wait`."""

from pathlib import Path

import pytest
from msgspec import convert
from msgspec.structs import replace

from monitor.engine.engine import Engine
from monitor.model.event import RETRY_WITHIN, Event
from tests.frameworks.tools import frameworks_python
from tests.postgres.support import ROWS, new_database, unwatched
from tests.run.both_ways import run_once
from tests.support.servers import RedisServer

CLEANED_UP = ("covered_write", "orders/7")
KEPT = [("kept_row", "orders/2"), ("kept_row", "orders/3")]
REPEATED = ("incomplete_undo", "orders/5")


@pytest.fixture(scope="module")
def outcome(server, tmp_path_factory):
    unwatched(url := new_database(server), ROWS)
    command = [frameworks_python(), Path(__file__).parent / "apps/celery_orders.py"]
    with RedisServer() as broker:
        env = {"BROKER": broker.url, "DATABASE_URL": url, "ROLLWATCH_EFFECT_WAIT": "0.1s"}
        outcome = run_once(tmp_path_factory.mktemp("celery"), command, env=env)
    assert outcome.code == 0, outcome.stderr
    skus = [sku for (sku,) in unwatched(url, "SELECT sku FROM orders WHERE id > 1 ORDER BY id")]
    assert skus == ["keeps-0", "resumes-0", "resumes-1", "repeats-0", "repeats-0"]
    return outcome


def test_the_workers_own_stderr_shows_no_damage(outcome):
    assert "BYZANTINE" not in outcome.said
    assert "Not verified" in outcome.said


def test_only_the_repeated_insert_pages(outcome):
    alerts = [each for each in outcome.alerts() if each["event_class"] != "hazard"]
    assert sorted((each["rule"], *each["keys"]) for each in alerts) == [CLEANED_UP, REPEATED, *KEPT]


@pytest.mark.parametrize("delay", [180, 600, 3600])
def test_a_live_monitor_never_pages_for_a_retry_that_is_late(outcome, delay):
    """The recording is replayed with Celery's default of 180 s, and retries after `delay`."""
    events = []
    for event in convert(outcome.events, list[Event]):
        late = delay if event.branch == "attempt-2" else 0
        event = replace(event, ts=event.ts + late, seq=event.seq + late * 10**6)
        if event.since:
            event = replace(event, since=event.since + late * 10**6)
        if RETRY_WITHIN in (event.labels or {}):
            event = replace(event, labels={RETRY_WITHIN: "180"})
        if event.namespace.startswith("postgres/"):
            events.append(event)
    events.sort(key=lambda event: event.seq)
    engine, start, alerts = Engine(), events[0].ts, []
    for second in range(0, delay + 120, 10):
        while events and events[0].ts <= start + second:
            alerts += engine.feed(events[0], events.pop(0).ts)
        alerts += engine.tick(start + second)
    found = [(each.rule, *each.keys) for each in alerts if each.event_class != "hazard"]
    overdue = [("overdue_retry", f"orders/{n}") for n in (2, 3, 5) if delay > 180]
    assert sorted(found) == [CLEANED_UP, REPEATED, *KEPT, *overdue]
