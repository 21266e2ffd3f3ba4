"""Tracing over a real events topic. The alerts are those that `check` gives."""

import time

import pytest
from confluent_kafka import Producer, TopicPartition
from msgspec.structs import replace

from monitor.engine.history import judge
from monitor.trace.kafka import Tracer
from monitor.trace.spread import trace
from monitor.transport.clients import producer_config
from monitor.transport.producer import EventProducer
from monitor.transport.topics import connect_admin, partition_for
from tests.engine.histories import history
from tests.incidents.plans import as_json
from tests.support.pipeline import settings_from
from tests.support.waiting import PATIENCE
from tests.trace.fleet import Fleet
from tests.trace.test_spread import LEFT, SHOP

PARTITIONS = 5


@pytest.fixture
def settings(pipeline_env):
    return settings_from(pipeline_env | {"ROLLWATCH_PARTITIONS": str(PARTITIONS)})


@pytest.fixture
def publish(settings):
    with EventProducer(settings) as producer:
        yield producer.publish


def tracing(settings, events, max_events=10**6, incident=None, delay=0):
    """A function that brings the trace up to date, and says how many records that took."""
    judged = judge(events, time.time() + delay)
    alerts = [alert for alert in judged if alert.event_class != "hazard"]
    incident = incident or alerts[0].incident
    tracer = Tracer(settings, max_events)

    def update():
        progress = []
        own = [alert for alert in alerts if alert.incident == incident]
        result = tracer.trace(own, lambda done, total: progress.append((done, total)))
        assert progress[-1][0] == progress[-1][1]
        return result, progress[-1][0]

    return update


def names(result):
    found = as_json(result)
    return (
        {(each["run"], each["branch"], each["hops"]) for each in found["branches"]},
        {(each["namespace"], each["key"]) for each in found["keys"]},
        found["complete"],
    )


def test_it_finds_what_a_recording_shows(settings, publish):
    fleets = (Fleet(seed, "ts") for seed in range(400))
    events, expected = next(
        (fleet.events, result)
        for fleet in fleets
        for result in trace(fleet.events)
        if len({key.namespace for key in result.keys}) == 3 and result.branches[-1].hops > 1
    )
    publish(events)
    result, _ = tracing(settings, events, incident=expected.incident)()
    assert names(result) == names(expected)


def test_it_goes_on_from_where_it_stopped_and_ticks_off_a_repair(settings, publish):
    for seq in range(40):
        publish(history("o/b read k", "bystander", seq))
    publish(SHOP)
    update = tracing(settings, SHOP)
    first, first_records = update()
    assert names(first) == names(trace(SHOP)[0])
    assert first.events == len(SHOP)
    assert first.looked_from < first.looked_until <= time.time()

    publish(history("f/f fork; f/f write invoice right; f/f commit", "billing", 100))
    later, records = update()
    assert {key["key"] for key in as_json(later)["keys"]} == {"quote", "mail"}
    assert records < 10 < 40 < first_records


def test_a_leftover_that_nobody_read_costs_one_partition(settings, publish):
    others = [f"n{n}" for n in range(40) if partition_for(f"n{n}", 5) != partition_for("ns", 5)]
    publish(event for name in others for event in history("o/b read k", name))
    publish(events := history(LEFT))
    result, records = tracing(settings, events)()
    assert (names(result), records) == ((set(), {("ns", "price")}, True), 1)


def test_it_looks_further_back_for_the_cause(settings, publish):
    events = history(f"{LEFT} o/b fork; o/b read price bad; o/b commit")
    publish(events)
    an_hour_later = tracing(settings, events, delay=3600)
    assert names(an_hour_later()[0]) == names(trace(events)[0])


def test_it_says_when_it_stops_at_its_limit(settings, publish):
    publish(SHOP)
    result, _ = tracing(settings, SHOP, max_events=5)()
    assert "It stopped at its limit of 5 events." in result.missing


def test_it_says_when_records_have_expired(settings, publish):
    publish(events := history(LEFT))
    admin, _ = connect_admin(settings)
    place = TopicPartition(settings.events_topic, partition_for("ns", PARTITIONS), 1)
    [deleted] = admin.delete_records([place]).values()
    deleted.result(PATIENCE)
    result, _ = tracing(settings, events)()
    assert "may have expired" in " ".join(result.missing)


def test_it_says_when_a_record_is_unreadable(settings, publish):
    publish(events := history(LEFT))
    publish([replace(events[0], namespace="elsewhere")])
    producer = Producer(producer_config(settings))
    producer.produce(settings.events_topic, b"not events", b"ns")
    assert producer.flush(PATIENCE) == 0
    result, _ = tracing(settings, events)()
    assert result.missing == ['Records of "ns" expired or are unreadable.']
