"""`rollwatch incidents` and `rollwatch trace --incident`, beside a real worker."""

import json

import pytest
from msgspec.structs import replace

from monitor.cli.main import main
from monitor.codec.avro import encode_alert
from monitor.incidents.alerts import publish_alerts
from monitor.incidents.writing import Record, write_records
from monitor.transport.producer import EventProducer
from monitor.transport.topic_reader import every_record
from monitor.transport.topics import ensure_topics
from tests.engine.histories import alerts_of, case, history
from tests.server.support import SPREAD
from tests.support.pipeline import settings_from
from tests.support.processes import Worker


@pytest.fixture
def rollwatch(pipeline_env, monkeypatch, capsys):
    def run(*words, code=0):
        assert main([*words, "--format", "json"]) == code
        out, run.err = capsys.readouterr()
        return list(map(json.loads, out.splitlines()))

    for name, value in pipeline_env.items():
        monkeypatch.setenv(name, value)
    return run


def test_from_open_to_resolved_and_open_again(pipeline_env, rollwatch):
    def listed(alerts):
        return [each for each in rollwatch("incidents") if each["alerts"] == alerts]

    with Worker(pipeline_env) as worker, EventProducer(settings_from(pipeline_env)) as producer:
        producer.publish(SPREAD)
        [row] = worker.wait_until(lambda: listed(2), "the incident was listed")
        incident = row["incident"]
        assert (row["state"], row["retry"]) == ("open", "after_repair")
        [found] = rollwatch("trace", "--incident", incident)
        assert {each["branch"] for each in found["branches"]} == {"A", "B", "C"}
        assert found["complete"] and "Looked from" in rollwatch.err

        [row] = rollwatch("incidents", "ack", incident, "--note", "Looking", "--by", "on-call")
        assert (row["state"], row["by"], row["note"]) == ("acknowledged", "on-call", "Looking")

        rollwatch("incidents", "resolve", incident, "--accept", "prices", "quote", code=2)
        assert "holds no leftover" in rollwatch.err
        rollwatch("incidents", "resolve", incident, "--accept", "prices", "price", "--by", "me")
        assert '[ ] "invoice" in billing' in rollwatch.err
        assert '[x] "price" in prices: accepted by me' in rollwatch.err
        assert rollwatch("incidents") == []
        assert [each["state"] for each in rollwatch("incidents", "--all")] == ["resolved"]

        # Only the second of these raises an alert.
        later = "late/R read price wrong; late/R commit; task/L write stock 0"
        producer.publish(history(later, "prices", 50))
        [row] = worker.wait_until(lambda: listed(3), "it was reopened")
        assert (row["state"], row["reopened"]) == ("open", True)


def test_a_long_list_shows_the_latest_of_equals(pipeline_env, rollwatch, capsys):
    settings, [alert] = settings_from(pipeline_env), alerts_of(case("pruned-file"))
    ensure_topics(settings)
    alerts = [replace(alert, id=f"a{n}", incident=f"i{n}", detected_at=n + 1.0) for n in range(103)]
    publish_alerts(settings, [*alerts, alerts[-1]])
    cut_short = encode_alert(replace(alert, id="cut", incident="i102"))[:-9]
    write_records(settings, settings.alerts_topic, [Record(b"", cut_short), Record(b"", b"junk")])
    for incident in ("i0", "i101"):
        rollwatch("incidents", "resolve", incident, "--no-trace", "--by", "me")
    publish_alerts(settings, [replace(alerts[0], id="news", detected_at=200.0)])

    assert len(rollwatch("incidents", "--no-trace")) == 102
    rows = rollwatch("incidents", "--no-trace", "--limit", "3")
    found = [(row["incident"], row["alerts"], row["reopened"]) for row in rows]
    assert found == [("i100", 1, False), ("i102", 1, False), ("i0", 2, True)]
    assert main(["incidents"]) == 0
    out, err = capsys.readouterr()
    assert out.count("the last at") == 100
    assert err.splitlines()[0] == (
        "102 incidents, of which these are the gravest 100 of each state, untraced. "
        "--all also lists 1 resolved."
    )


def test_a_storm_hides_no_graver_or_open_incident(pipeline_env, rollwatch, capsys):
    def publish(text, *incidents):
        alert, *_ = alerts_of(history(text))
        publish_alerts(settings, [replace(alert, id=each, incident=each) for each in incidents])

    def listing():
        assert main(["incidents"]) == 0
        out, err = capsys.readouterr()
        return [line.split()[0] for line in out.splitlines() if "the last at" in line], out, err

    ensure_topics(settings := settings_from(pipeline_env))
    publish("L write charge v irreversible; L abort", "paid")
    publish("L write k v; L abort", *(f"storm-{n}" for n in range(120)))
    shown, out, err = listing()
    assert (len(shown), shown[-2:]) == (100, ["storm-119", "paid"])
    assert "  21 open: incomplete_undo\n" in err
    assert "until then" not in out and out.count("a repair may not be enough") == 99

    rollwatch("incidents", "ack", "--matching", "incomplete_undo", "--yes", "--no-trace", "--by=me")
    publish("L write k v; L abort", "fresh")
    publish("L write k v; L abort", "storm-7")  # the workers may repeat an alert
    shown, _, err = listing()
    assert (len(shown), shown[-3:]) == (102, ["storm-7", "fresh", "paid"])
    assert "  20 acknowledged: incomplete_undo\n" in err


def test_a_published_alert_has_the_key_and_the_headers_of_a_workers(pipeline_env):
    settings, [alert] = settings_from(pipeline_env), alerts_of(case("pruned-file"))
    ensure_topics(settings)
    publish_alerts(settings, [alert])
    [record] = every_record(settings, settings.alerts_topic)
    assert record.key().decode() == alert.incident
    assert {name: value.decode() for name, value in record.headers()} == {
        "id": alert.id,
        "event_class": "byzantine_rollback",
        "rule": alert.rule,
        "severity": alert.severity,
    }


def test_saying_that_a_branch_was_discarded_repairs_and_raises_nothing(pipeline_env, rollwatch):
    with Worker(pipeline_env) as worker, EventProducer(settings_from(pipeline_env)) as producer:
        producer.publish(case("replay-diverges"))
        [row] = worker.wait_until(lambda: rollwatch("incidents"), "the incident was listed")
        assert row["to_do"]["discard"] and not row["repaired"]
        [row] = rollwatch("incidents", "resolve", row["incident"], "--discarded", "--by", "me")
        assert (row["repaired"], row["retry"]) == (True, "never")
        assert "discarded by me" in rollwatch.err

        # The worker has judged the discard once it has judged what came after it.
        producer.publish(history("next/L write k v; next/L abort", row["namespace"], 500))
        [later] = worker.wait_until(lambda: rollwatch("incidents"), "the next one was listed")
        assert later["run"] == "next"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["incidents", "ack"], "needs an incident's ID"),
        (["incidents", "ack", "i", "--accept-all"], "only resolve"),
        (["incidents", "ack", "i", "--discarded"], "is for resolve"),
        (["incidents", "ack", "i", "--by", "me"], 'no alert of an incident "i"'),
        (["incidents", "resolve", "--matching", " ", "--yes"], "has no words"),
        (["incidents", "resolve", "i", "--matching", "x"], "in place of an ID"),
        (["trace"], "give event files"),
    ],
)
def test_a_mistake_gets_its_cause(words, cause, rollwatch):
    rollwatch(*words, code=2)
    assert cause in rollwatch.err
