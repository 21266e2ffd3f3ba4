from pathlib import Path

import msgspec
import pytest
from confluent_kafka import Producer

from monitor.errors import UserError
from monitor.incidents.log import CHANGE_KEY, KafkaIncidentLog
from monitor.incidents.state import Change, standing
from monitor.settings import Settings
from monitor.transport.clients import producer_config
from tests.relay.alerts import make_alert, make_change
from tests.support.pipeline import settings_from
from tests.support.servers import reserved_port
from tests.support.waiting import PATIENCE, wait_for


@pytest.mark.parametrize(
    ("state", "seen", "news", "expected"),
    [
        ("resolved", "irreversible_effect", "contaminated_read", "open"),
        ("resolved", "irreversible_effect", "evidence_gap", "open"),
        ("resolved", "contaminated_read", "isolation_breach", "resolved"),
        ("acknowledged", "residue_read", "residue_read", "acknowledged"),
        ("acknowledged", "residue_read", "contaminated_read", "acknowledged"),
        ("acknowledged", "contaminated_read", "residue_read", "open"),
        ("acknowledged", "evidence_gap", "contaminated_read", "open"),
        ("acknowledged", "irreversible_effect", "irreversible_effect", "open"),
    ],
)
def test_what_reopens(state, seen, news, expected):
    change = make_change(state, first := make_alert(seen))
    assert standing([change], [first, first]) == (state, change, False)
    # A worker that is behind can publish an alert that was detected before the change.
    late = make_alert(news, detected_at=1.0)
    assert standing([change], [first, late]) == (expected, change, expected == "open")


def test_a_change_to_a_huge_incident_fits_a_record_and_covers_all_of_it():
    alerts = [make_alert(id=f"{number:040}", detected_at=1.0 + number) for number in range(30_000)]
    change = make_change("resolved", *alerts, accepted=[("\0" * 1024, "\0" * 4096)] * 500)
    assert len(msgspec.json.encode(change)) < 900_000
    assert standing([change], alerts).state == "resolved"


@pytest.mark.parametrize(
    "words", [{"by": " "}, {"by": "x" * 101}, {"note": "x" * 2001}, {"note": "\ud800"}]
)
def test_a_name_or_note_that_will_not_do_is_refused(words):
    with pytest.raises(ValueError, match=r"name|note"):
        make_change("resolved", make_alert(), **words)


def test_two_servers_agree_whatever_else_is_in_the_topic(pipeline_env):
    settings, alert = settings_from(pipeline_env), make_alert(incident="i")
    with KafkaIncidentLog(settings) as one, KafkaIncidentLog(settings) as two:
        one.record(first := make_change("acknowledged", alert, by="a"))
        assert one.changes("i") == [first]
        producer = Producer(producer_config(settings))
        for key, value in ((CHANGE_KEY, b"\xff{"), (CHANGE_KEY, None), (b"a.relay.b", b"{}")):
            producer.produce(settings.page_log_topic, value, key)
        assert producer.flush(PATIENCE) == 0
        two.record(first, second := make_change("resolved", alert, by="b"))
        wait_for(lambda: one.changes("i") == two.changes("i") == [first, second], "agreement")


def test_without_kafka_nothing_is_taken_as_recorded():
    settings = Settings(kafka=f"127.0.0.1:{reserved_port()}", connect_timeout=0.2)
    with KafkaIncidentLog(settings) as log:
        with pytest.raises(UserError, match="cannot reach Kafka"):
            log.record(make_change("resolved", make_alert(incident="i")))
        assert (log.changes("i"), log.caught_up) == ([], False)


def test_the_first_format_of_a_change_still_opens():
    stored = Path(__file__).with_name("change_1.json").read_bytes()
    change = msgspec.json.decode(stored, type=Change)
    assert (change.by, change.accepted) == ("oncall", [("cache", "plan")])
    assert standing([change], [make_alert(id="read")]).state == "resolved"
