"""The `kafka` destination, on real Kafka."""

import json
import subprocess
import uuid
from contextlib import closing
from pathlib import Path

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from monitor.errors import UserError
from monitor.incidents.log import KafkaIncidentLog
from monitor.local.kafka_jars import KAFKA_VERSION, maven_jars
from monitor.relay.config import read_destinations
from monitor.relay.destinations.base import TryAgain
from monitor.settings import load_settings
from monitor.transport.clients import consumer_config
from monitor.transport.topics import ensure_topics
from tests.engine.histories import alerts_of
from tests.incidents.plans import INVOICE
from tests.relay.alerts import hard_alerts, make_alert, make_change
from tests.relay.harness import write_config
from tests.support.servers import reserved_port
from tests.support.waiting import PATIENCE


def records(settings, topic, count):
    ensure_topics(settings, topic)
    with closing(Consumer(consumer_config(settings, {"group.id": "siem"}))) as consumer:
        consumer.assign([TopicPartition(topic, 0, OFFSET_BEGINNING)])
        return [consumer.poll(PATIENCE) for _ in range(count)]


def receiver(tmp_path, env, **table):
    config = write_config(tmp_path, it={"type": "kafka", "topic": f"siem-{uuid.uuid4()}"} | table)
    settings = load_settings(environ=env | {"ROLLWATCH_CONFIG": str(config)})
    return read_destinations(settings)[0].receiver


def test_each_finding_is_created_and_closed_as_plain_json(relay_to, topics):
    settings, ocsf, ecs = topics.settings, f"ocsf-{uuid.uuid4()}", f"ecs-{uuid.uuid4()}"
    seen, also_seen, later = alerts = [make_alert(incident="i") for _ in range(3)]
    hazard = make_alert("isolation_breach", incident="i")  # it was never sent, so it is not closed
    topics.publish(*alerts, hazard)
    with KafkaIncidentLog(settings) as log:
        log.record(make_change("resolved", seen, also_seen, hazard))
    tables = {"type": "kafka", "topic": ocsf}, {"type": "kafka", "topic": ecs, "format": "ecs"}
    with relay_to(ocsf=tables[0], ecs=tables[1]):
        findings, documents = records(settings, ocsf, 5), records(settings, ecs, 4)
    assert {each.key() for each in (*findings, *documents)} == {b"i"}
    values = [json.loads(each.value()) for each in findings]
    assert [(each["activity_name"], each["finding_info"]["uid"]) for each in values] == [
        *(("Create", alert.id) for alert in (seen, also_seen, later)),
        *(("Close", alert.id) for alert in (seen, also_seen)),
    ]
    assert len({each["metadata"]["uid"] for each in values}) == 5
    assert json.loads(documents[-1].value())["rollwatch"]["state"] == "resolved"


def test_no_record_calls_a_retry_safe_since_the_spread_is_not_yet_known(relay_to, topics):
    topic = f"ocsf-{uuid.uuid4()}"
    [alert] = alerts_of(INVOICE)
    assert alert.retry_safe and alert.summary.endswith("run the reader again.")
    topics.publish(alert)
    with relay_to(ocsf={"type": "kafka", "topic": topic}):
        [record] = records(topics.settings, topic, 1)
    finding = json.loads(record.value())
    assert (finding["unmapped"]["retry"], finding["unmapped"]["retry_safe"]) == ("unknown", False)
    assert finding["message"].endswith("follow the incident's plan.")


def test_the_largest_alerts_fit_and_one_that_cannot_holds_up_no_other(tmp_path, pipeline_env):
    assert receiver(tmp_path, pipeline_env).send(hard_alerts()) == ([], (), None)
    huge = make_alert(summary="x" * 2**21)
    result = receiver(tmp_path, pipeline_env, format="ecs").send([huge, make_alert()])
    assert ([each for each, _ in result.rejected], result.unsent) == ([huge], ())


def test_another_cluster_is_waited_for_and_gets_none_of_our_options(tmp_path, pipeline_env):
    env = pipeline_env | {"ROLLWATCH_KAFKA_OPTION_SECURITY_PROTOCOL": "SSL"}
    assert not receiver(tmp_path, env, kafka=env["ROLLWATCH_KAFKA"]).send([make_alert()]).unsent
    down = receiver(
        tmp_path, {"ROLLWATCH_CONNECT_TIMEOUT": "0.2"}, kafka=f"127.0.0.1:{reserved_port()}"
    )
    with pytest.raises(TryAgain, match="cannot reach Kafka"):
        down.send([make_alert()])


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ({"topic": "rollwatch-alerts"}, "rollwatch's own"),
        ({"format": "cef"}, "format"),
        ({'kafka_options."sasl.password"': "hunter2"}, "no secret"),
    ],
)
def test_a_mistake_gets_its_cause(tmp_path, table, cause):
    with pytest.raises(UserError, match=cause):
        receiver(tmp_path, {}, **table)


@pytest.mark.chaos
def test_kafka_connects_own_converter_reads_it(tmp_path, topics):
    topic = f"siem-{uuid.uuid4()}"
    receiver(tmp_path, topics.env, topic=topic).send([alert := make_alert()])
    [record] = records(topics.settings, topic, 1)
    parts = ("connect-json", "kafka-clients")
    artifacts = (f"org.apache.kafka:{part}:{KAFKA_VERSION}" for part in parts)
    jars = maven_jars(f"connect-json-{KAFKA_VERSION}", *artifacts)
    java = ["java", "-cp", f"{jars}/*", Path(__file__).with_name("LikeASink.java")]
    printed = subprocess.run(java, input=record.value(), capture_output=True, check=True).stdout
    assert f"uid={alert.id}" in printed.decode()  # a Java map, and not the JSON's text
