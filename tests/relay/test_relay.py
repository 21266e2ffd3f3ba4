"""The `rollwatch relay` process, on real Kafka."""

import json
import time

from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import NewPartitions
from msgspec.structs import replace

from monitor.codec.avro import decode_alert, encode_alert
from monitor.transport.clients import producer_config
from monitor.transport.topics import connect_admin
from tests.relay import mocks
from tests.relay.alerts import make_alert, parse_cef
from tests.relay.daemons import AlertmanagerDaemon, RsyslogDaemon
from tests.support.servers import reserved_port
from tests.support.waiting import PATIENCE


def paged(webhook):
    return [message["data"]["id"] for message in webhook.accepted]


def test_one_incident_is_one_page_and_41_records_at_all_eight(
    relay_to, topics, tmp_path, hook, pagerduty, slack, webhook, splunk, elastic
):
    rules = ["incomplete_undo", *["residue_read"] * 40]
    alerts = [make_alert(rule, incident="stale") for rule in rules]
    alerts[1] = replace(alerts[1], rule="from_a_newer_worker")
    ids, log = [alert.id for alert in alerts], tmp_path / "alerts.jsonl"
    with AlertmanagerDaemon(tmp_path, hook.url) as manager, RsyslogDaemon(tmp_path) as rsyslog:
        tables = {
            "manager": {"type": "alertmanager", "url": manager.url},
            "syslog": {"type": "syslog", "host": "127.0.0.1", "port": rsyslog.port, "tls": False},
            "file": {"type": "file", "path": str(log)},
            "pagerduty": pagerduty,
            "slack": slack,
            "webhook": webhook,
            "splunk": splunk,
            "elastic": elastic,
        }
        topics.publish(*alerts[:2])
        with relay_to(**tables) as relay:
            relay.wait_until(lambda: hook.accepted, "the page")
            topics.publish(*alerts[2:], make_alert("isolation_breach"))
            for name in tables:
                relay.wait_until(lambda name=name: topics.committed(name) == 42, f"{name}'s commit")
            relay.wait_until(lambda: len(rsyslog.records) >= 41, "the records")
            outcomes = ("delivered", "folded", "unrouted", "rejected")
            assert [relay.count("slack", each) for each in outcomes] == [1, 39, 2, 0]
            assert [relay.count("splunk", each) for each in outcomes] == [41, 0, 1, 0]
            assert json.loads(relay.get("/readyz")[1]) == dict.fromkeys(tables, "ok")
            assert relay.stop() == 0
            assert "Traceback" not in relay.output
            assert "TestWebhookToken" not in relay.output
        assert [parse_cef(record[-1])[1]["externalId"] for record in rsyslog.records] == ids
    assert [len(mock.accepted) for mock in (hook, pagerduty, slack, webhook)] == [1, 1, 1, 1]
    assert splunk.ids == list(elastic.documents) == ids
    assert [json.loads(line)["metadata"]["uid"] for line in log.read_text().splitlines()] == ids


def test_a_destination_that_is_down_delays_no_other_and_catches_up(
    relay_to, topics, tmp_path, webhook, splunk, elastic
):
    webhook.down = splunk.down = True
    port = reserved_port()
    syslog = {"type": "syslog", "host": "127.0.0.1", "port": port, "tls": False}
    alerts = [make_alert(incident=str(number % 2)) for number in range(500)]
    with relay_to(webhook=webhook, splunk=splunk, elastic=elastic, syslog=syslog) as relay:
        topics.publish(*alerts)
        relay.wait_until(lambda: topics.committed("elastic") == 500, "the healthy one")
        for name in ("webhook", "splunk", "syslog"):

            def metric(suffix, name=name):
                return relay.metric(f"rollwatch_relay_{suffix}", destination=name)

            relay.wait_until(lambda metric=metric: metric("failed_attempts_total") >= 2, "retries")
            assert (topics.committed(name), metric("healthy")) == (0, 0)
            assert metric("waiting_seconds") > 0
        status, body = relay.get("/readyz")
        assert (status, json.loads(body)["splunk"]) == (503, "HTTP 503 down")
        assert relay.get("/healthz")[0] == 200
        webhook.down = splunk.down = False
        with RsyslogDaemon(tmp_path, port=port) as rsyslog:
            relay.wait_until(lambda: len(rsyslog.records) == len(splunk.ids) == 500, "catching up")
        relay.wait_until(lambda: topics.committed("webhook") == 500, "the pages")
        relay.wait_until_ready()
    assert splunk.ids == [alert.id for alert in alerts]
    assert paged(webhook) == [alerts[0].id, alerts[1].id]


def test_a_kill_in_mid_delivery_loses_nothing_and_repeats_only_what_was_in_flight(
    relay_to, topics, webhook, splunk
):
    before, in_flight, after = (make_alert() for _ in range(3))
    with relay_to(webhook=webhook, splunk=splunk) as relay:
        topics.publish(before)
        relay.wait_until(
            lambda: topics.committed("webhook") == topics.committed("splunk") == 1, "it"
        )
        webhook.gate.clear()
        splunk.gate.clear()
        topics.publish(in_flight)
        relay.wait_until(lambda: len(webhook.accepted) == len(splunk.ids) == 2, "the delivery")
        relay.kill()
    webhook.gate.set()
    splunk.gate.set()
    sibling = make_alert(incident=in_flight.incident)
    rebuilt = replace(before, detected_at=time.time() + 86400)
    days_later = replace(rebuilt, id="reused-run-name")
    topics.publish(sibling, rebuilt, after, days_later)
    with relay_to(webhook=webhook, splunk=splunk) as relay:
        relay.wait_until(
            lambda: topics.committed("webhook") == topics.committed("splunk") == 6, "it"
        )
    keys = [request.headers["webhook-id"] for request in webhook.requests]
    assert keys == [before.id, in_flight.id, in_flight.id, after.id, days_later.id]
    expected = (before, in_flight, in_flight, sibling, rebuilt, after, days_later)
    assert splunk.ids == [alert.id for alert in expected]


def test_incidents_held_in_a_flood_survive_a_restart(relay_to, topics, webhook):
    with relay_to(webhook=(webhook, {"max_pages": 1, "flood_window": "1h"})) as relay:
        topics.publish(make_alert())
        relay.wait_until(lambda: topics.committed("webhook") == 1, "the first page")
        topics.publish(*(make_alert() for _ in range(30)))
        relay.wait_until(lambda: relay.metric("rollwatch_relay_held_incidents") == 30, "the rest")
        assert (relay.stop(), topics.committed("webhook"), len(webhook.accepted)) == (0, 1, 1)
    with relay_to(webhook=(webhook, {"max_pages": 1, "flood_window": "2s"})) as relay:
        relay.wait_until(lambda: topics.committed("webhook") == 31, "the summary")
    assert sum(message["data"]["incident_count"] for message in webhook.accepted) == 31
    assert "rollwatch.flood" in [message["type"] for message in webhook.accepted]


def test_what_is_rejected_for_good_is_a_dead_letter_and_blocks_nothing(
    relay_to, topics, slack, elastic
):
    refused, fine = make_alert(incident="same"), make_alert(incident="same")
    slack.script += [(429, "slow down", {"Retry-After": "1"}), (410, f"gone: {slack.url}")]
    elastic.statuses[refused.id] = [400]
    topics.publish(b"not avro", refused)
    with relay_to(slack=slack, elastic=elastic) as relay:
        relay.wait_until(lambda: topics.committed("slack") == 2, "the rejection")
        assert relay.get("/readyz")[0] == 503
        topics.publish(fine)
        relay.wait_until(
            lambda: topics.committed("slack") == topics.committed("elastic") == 3, "it"
        )
        assert relay.metric("rollwatch_relay_dead_letters_total") == 4
        assert mocks.SECRET_PATH not in relay.output
    assert (len(slack.accepted), list(elastic.documents)) == (1, [fine.id])
    letters = {(letter.source, letter.offset): letter for letter in topics.dead_letters()}
    assert letters["slack", 0].value == letters["elastic", 0].value == b"not avro"
    assert decode_alert(letters["elastic", 1].value) == refused
    assert letters["slack", -1].reason == "HTTP 410 gone: ***"
    assert json.loads(letters["slack", -1].value)["alert_id"] == refused.id


def test_a_pager_that_is_wound_back_gets_only_what_it_missed(relay_to, topics, slack):
    slack.script.append((404, "channel_not_found"))
    topics.publish(missed := make_alert(), make_alert())
    for count in (1, 2):
        with relay_to(slack=slack) as relay:
            relay.wait_until(lambda: topics.committed("slack") == 2, "the end")
            assert (relay.stop(), len(slack.accepted)) == (0, count)
        topics.wind_back("slack")
    assert missed.id in str(slack.accepted[-1])


def test_two_relays_page_once_for_an_incident_on_two_partitions(relay_to, topics, webhook):
    admin, _ = connect_admin(topics.settings)
    [grown] = admin.create_partitions([NewPartitions(topics.settings.alerts_topic, 2)]).values()
    grown.result()
    topics = type(topics)(topics.env)
    with relay_to(webhook=webhook) as one, relay_to(webhook=webhook) as two:
        one.wait_until_ready(), two.wait_until_ready()
        for partition in (1, 0):
            topics.publish(make_alert(incident="shared"), partition=partition)
        one.wait_until(
            lambda: one.count("webhook", "folded") + two.count("webhook", "folded"), "it"
        )
        [active] = [relay for relay in (one, two) if relay.metric("rollwatch_relay_active")]
        assert active.stop() == 0
        topics.publish(make_alert(incident="shared"), other := make_alert(), partition=1)
        (two if active is one else one).wait_until(lambda: other.id in paged(webhook), "takeover")
    assert len(webhook.accepted) == 2


def test_a_new_pager_skips_the_past_and_nobody_sees_an_aborted_alert(
    relay_to, topics, webhook, splunk
):
    topics.publish(past := make_alert())
    producer = Producer(producer_config(topics.settings, {"transactional.id": past.id}))
    producer.init_transactions(PATIENCE)
    producer.begin_transaction()
    producer.produce(topics.settings.alerts_topic, encode_alert(make_alert()))
    producer.flush(PATIENCE)
    producer.abort_transaction(PATIENCE)
    with relay_to(webhook=(webhook, {"backfill": 0}), splunk=splunk) as relay:
        relay.wait_until_ready()
        relay.wait_until(lambda: topics.committed("splunk") == 3, "it passed the aborted record")
        topics.publish(new := make_alert())
        relay.wait_until(lambda: new.id in paged(webhook) and new.id in splunk.ids, "the new one")
    assert (paged(webhook), splunk.ids) == ([new.id], [past.id, new.id])


def test_alerts_that_expired_undelivered_are_reported(relay_to, topics, splunk):
    with relay_to(splunk=splunk) as relay:
        assert relay.wait_until_ready().stop() == 0
    topics.publish(make_alert(), make_alert(), kept := make_alert())
    admin, _ = connect_admin(topics.settings)
    [deleted] = admin.delete_records([TopicPartition(topics.settings.alerts_topic, 0, 2)]).values()
    deleted.result()
    with relay_to(splunk=splunk) as relay:
        relay.wait_until(lambda: splunk.ids == [kept.id], "what was left")
        assert relay.metric("rollwatch_relay_expired_total") == 2
