import json
from itertools import islice

from monitor.codec.validate import validate
from monitor.demo.fleet import RUNS_IN_A_ROUND, fleet_events, run_fleet
from monitor.engine.history import judge
from monitor.transport.alert_reader import AlertReader
from tests.support.pipeline import settings_from
from tests.support.processes import Process, Worker, run_rollwatch
from tests.support.servers import reserved_port

RULES = [
    "repeated_effect",
    "contaminated_read",
    "orphaned_effect",
    "journal_key_drift",
    "residue_read",
    "irreversible_effect",
]


def test_a_run_raises_an_alert_exactly_when_it_did_real_harm():
    outcomes = list(run_fleet())
    assert [bool(each.alerts) for each in outcomes] == [bool(each.harm) for each in outcomes]
    assert [alert.rule for each in outcomes for alert in each.alerts] == RULES


def test_demos_and_rounds_do_not_collide():
    rounds = islice(run_fleet(forever=True), 2 * RUNS_IN_A_ROUND)
    events = [*fleet_events(), *(event for outcome in rounds for event in outcome.events)]
    alerts = [each for each in judge(map(validate, events), 0) if each.event_class != "hazard"]
    assert sorted(alert.rule for alert in alerts) == sorted(3 * RULES)
    assert len({alert.id for alert in alerts}) == 18
    assert len({alert.incident for alert in alerts}) == 15


def test_it_tells_its_story_on_one_screen():
    result = run_rollwatch("demo", env={"COLUMNS": "100"})
    assert result.returncode == 0
    assert "The customer was quoted $3, not $300." in result.stdout
    assert "The customer paid $80 for a $40 order." in result.stdout
    assert "42 runs were clean, and 6 raised 6 alerts" in result.stdout
    assert len(result.stdout.splitlines()) <= 50
    assert "\x1b" not in result.stdout


def test_evidence_on_a_terminal_that_has_only_ascii():
    result = run_rollwatch("demo", "--evidence", env={"PYTHONIOENCODING": "ascii"})
    assert result.returncode == 0
    assert "restores its checkpoint" in result.stdout


def test_forever_goes_past_the_first_round_until_it_is_stopped():
    with Process("demo", "--forever") as demo:
        demo.wait_until(lambda: demo.output.count("✓") > 42, "a second round")
        assert demo.stop() == 0


def test_with_kafka_a_worker_raises_the_same_alerts(pipeline_env):
    with Worker(pipeline_env) as worker:
        result = run_rollwatch("demo", "--format", "json", env=pipeline_env)
        assert result.returncode == 0, result.stderr
        shown = [json.loads(line) for line in result.stdout.splitlines()]
        arrived = []
        with AlertReader(settings_from(pipeline_env), from_start=True) as reader:
            worker.wait_until(lambda: arrived.extend(reader.poll()) or arrived[5:], "six alerts")
    assert {alert.id for alert in arrived} == {alert["id"] for alert in shown}
    assert all(alert.labels == {"demo": "true"} for alert in arrived)


def test_a_kafka_that_is_down_gets_one_line():
    env = {"ROLLWATCH_KAFKA": f"127.0.0.1:{reserved_port()}", "ROLLWATCH_CONNECT_TIMEOUT": "0.5"}
    result = run_rollwatch("demo", env=env)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("rollwatch demo: cannot reach Kafka")
    assert result.stderr.count("\n") == 1
