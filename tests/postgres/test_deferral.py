"""The engine in the agent's process judges a branch's rows later, and to the same verdicts."""

import threading
import time

import pytest
from msgspec.structs import replace

from monitor.sdk.guard.local_engine import LocalEngine
from monitor.settings import load_settings
from tests.postgres import support
from tests.postgres.support import ROWS, Client, play, unwatched, winner
from tests.postgres.test_retries import in_a_queue
from tests.postgres.test_verdicts import COMPENSATIONS


def clean_up_in_a_branch(url):
    unwatched(url, ROWS)
    client = Client("psycopg", url)
    with pytest.raises(TimeoutError), next(in_a_queue(1)):
        client("INSERT INTO orders (ref) VALUES ('r2')")
        raise TimeoutError
    with winner("cleanup"):
        client("DELETE FROM orders WHERE ref = 'r2'")
        client("SELECT * FROM stock WHERE sku = 'a'")
    client.close()


def test_a_wait_does_not_run_out_ahead_of_a_deferred_cleanup(agent, shop):
    *earlier, cleanup, read, commit = agent(clean_up_in_a_branch, shop).events
    assert (cleanup.op, read.op, commit.op) == ("write", "read", "commit")
    alerts, now = [], time.time() + 1000
    engine = LocalEngine(load_settings(), 2**26, alerts.extend, threading.RLock())
    for event in earlier:
        engine.feed(replace(event, ts=now))
    engine.defer(replace(cleanup, ts=now + 1))
    engine.defer(replace(read, ts=now + 60))
    engine.feed(replace(commit, ts=now + 60))
    engine.finish()
    assert [alert.rule for alert in alerts] == ["covered_write"]


def rules_raised_here(url, script, defers):
    core = support.watch._core
    play("psycopg", url, "-: SELECT 1")  # so that the database has its channel
    for channel in core._channels.values():
        channel.defers_acts = defers
    play("psycopg", url, script)
    return [alert.rule for alert in support.watch.alerts]


def play_all(url, defers):
    for script, _ in COMPENSATIONS.values():
        rules = rules_raised_here(url, "\n".join(script), defers)
    return rules


def test_the_alerts_are_those_of_judging_each_act_at_once(shop):
    with support.Agent() as deferring, support.Agent() as prompt:
        rules = deferring(play_all, shop, True).result
        assert "orphaned_effect" in rules
        assert rules == prompt(play_all, shop, False).result
