"""What the relay does when an incident is acknowledged or resolved, on real Kafka."""

import json

import pytest

from monitor.incidents.log import KafkaIncidentLog
from tests.relay.alerts import make_alert, make_change, parse_cef
from tests.relay.daemons import AlertmanagerDaemon, RsyslogDaemon


@pytest.fixture
def record(topics):
    with KafkaIncidentLog(topics.settings) as log:

        def record(state, *alerts):
            log.record(change := make_change(state, *alerts))
            return change

        yield record


def actions(pagerduty):
    events = pagerduty.accepted
    return [(each["event_action"], each["dedup_key"].removeprefix("rollwatch-")) for each in events]


def test_from_the_page_to_resolved_and_open_again(
    relay_to, topics, record, tmp_path, hook, pagerduty, splunk, slack
):
    rules = ("contaminated_read", "irreversible_effect", "contaminated_read")
    read, payment, again = (make_alert(rule, incident="i") for rule in rules)

    def notified(status):
        alerts = (alert for message in hook.accepted for alert in message["alerts"])
        return {alert["labels"]["page"] for alert in alerts if alert["status"] == status}

    with AlertmanagerDaemon(tmp_path, hook.url) as manager, RsyslogDaemon(tmp_path) as rsyslog:
        destinations = {
            "manager": {"type": "alertmanager", "url": manager.wait_until_listening().url},
            "syslog": {"type": "syslog", "host": "127.0.0.1", "port": rsyslog.port, "tls": False},
            "pagerduty": pagerduty,
            "splunk": splunk,
            "slack": slack,
        }
        with relay_to(**destinations) as relay:
            topics.publish(read)
            relay.wait_until(lambda: notified("firing") and pagerduty.accepted, "the page")
            record("acknowledged", read)
            relay.wait_until(lambda: len(pagerduty.accepted) == 2, "the acknowledgment")
            relay.wait_until(lambda: len(splunk.accepted) == 2, "its record")
            topics.publish(payment)
            relay.wait_until(lambda: len(notified("firing")) == 2, "the worse news")
            relay.wait_until(lambda: len(splunk.accepted) == len(rsyslog.records) == 3, "records")
            relay.wait_until(lambda: len(pagerduty.accepted) == 3, "the second page")
            assert relay.stop() == 0
        record("resolved", read, payment)
        with relay_to(**destinations) as relay:
            relay.wait_until(lambda: notified("resolved") == {read.id, payment.id}, "the resolve")
            relay.wait_until(lambda: len(pagerduty.accepted) == 5, "PagerDuty's resolve")
            relay.wait_until(
                lambda: (len(splunk.accepted), len(rsyslog.records)) == (5, 4), "records"
            )
            topics.publish(read, again)
            relay.wait_until(lambda: again.id in notified("firing"), "the new damage")
            relay.wait_until(lambda: topics.committed("pagerduty") == 4, "PagerDuty's page")
            relay.wait_until(lambda: topics.committed("slack") == 4, "Slack's page")
            assert "Traceback" not in relay.output
        assert parse_cef(rsyslog.records[3][-1])[1]["act"] == "resolved"
    assert actions(pagerduty) == [
        ("trigger", read.id),
        ("acknowledge", read.id),
        ("trigger", payment.id),
        ("resolve", read.id),
        ("resolve", payment.id),
        ("trigger", again.id),
    ]
    assert [(each["finding_info"]["uid"], each["status"]) for each in splunk.accepted[:5]] == [
        (read.id, "New"),
        (read.id, "In Progress"),
        (payment.id, "New"),
        (read.id, "Resolved"),
        (payment.id, "Resolved"),
    ]
    assert len(slack.accepted) == 3


def test_a_backlog_keeps_its_order_and_a_siem_hears_only_of_its_own_incidents(
    relay_to, topics, record, tmp_path, pagerduty
):
    ours, theirs = make_alert(namespace="ours"), make_alert(namespace="theirs")
    topics.publish(*(make_alert("evidence_gap", incident="noise") for _ in range(600)))
    topics.publish(ours, theirs)
    record("resolved", theirs)
    change = record("resolved", ours)
    file = {"type": "file", "path": str(path := tmp_path / "ours.jsonl"), "namespaces": "ours"}
    with relay_to(file=file, pagerduty=(pagerduty, {"namespaces": "ours"})) as relay:
        relay.wait_until(lambda: relay.metric("rollwatch_relay_state_changes_total") == 2, "both")
    ids = [json.loads(line)["metadata"]["uid"] for line in path.read_text().splitlines()]
    assert ids == [ours.id, f"{change.id}-{ours.id}"]
    assert actions(pagerduty) == [("trigger", ours.id), ("resolve", ours.id)]
