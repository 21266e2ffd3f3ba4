"""`send`, `alerts` and `doctor` on real servers."""

import dataclasses
import json
import random
import signal
import subprocess
from functools import partial
from pathlib import Path

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic
from msgspec.structs import replace

from monitor.codec import avro
from monitor.codec.jsonl import event_to_json, parse_event
from monitor.engine.history import in_order
from monitor.model.event import Event
from monitor.transport.alert_reader import AlertReader
from monitor.transport.clients import producer_config
from monitor.transport.producer import EventProducer, NotAcknowledged
from monitor.transport.topic_reader import every_record
from monitor.transport.topics import connect_admin, ensure_topics, partition_for
from tests.codec.samples import ALERT, DEAD_LETTER, LARGEST_ALERT
from tests.support.pipeline import settings_from
from tests.support.processes import ROLLWATCH, Process, run_rollwatch
from tests.support.servers import RedisServer, reserved_port
from tests.support.waiting import PATIENCE, wait_for

CASES = sorted((Path(__file__).parents[1] / "cases").glob("*.jsonl"))


@pytest.fixture
def settings(pipeline_env):
    return settings_from(pipeline_env)


def events_in(settings):
    records = list(every_record(settings, settings.events_topic))
    return [event for record in records for event in avro.decode_events(record.value())]


def publish(settings, topic, *values, commit=True):
    ensure_topics(settings, topic)
    producer = Producer(producer_config(settings, {"transactional.id": settings.group}))
    producer.init_transactions(PATIENCE)
    producer.begin_transaction()
    for value in values:
        producer.produce(topic, value)
    producer.flush(PATIENCE)
    (producer.commit_transaction if commit else producer.abort_transaction)(PATIENCE)


def create_topic(settings, name, config):
    admin, _ = connect_admin(settings)
    admin.create_topics([NewTopic(name, 1, config=config)])[name].result(PATIENCE)
    wait_for(lambda: name in admin.list_topics().topics, "the topic")


def by_namespace(events):
    return sorted(events, key=lambda event: event.namespace)


def test_send_publishes_in_judging_order_keyed_and_with_no_seq_made_up(pipeline_env, settings):
    events = [parse_event(line) for path in CASES for line in path.read_text().splitlines()]
    random.Random(1).shuffle(events)
    events += [Event("日本", "write", key=str(n % 2)) for n in range(4)]
    result = run_rollwatch(
        "send", "-", env=pipeline_env, input="\n".join(map(event_to_json, events))
    )
    assert (result.returncode, result.stdout) == (0, ""), result.stderr
    assert f"Sent {len(events)} events" in result.stderr
    assert by_namespace(events_in(settings)) == by_namespace(in_order(events))
    for record in every_record(settings, settings.events_topic):
        namespace = avro.decode_events(record.value())[0].namespace
        assert record.key() == namespace.encode()
        assert record.partition() == partition_for(namespace, settings.partitions)


def test_namespaces_are_partitioned_as_in_java():
    # Hashes from Kafka's own UtilsTest.testMurmur2.
    for key, java_hash in {"21": -973932308, "foobar": -790332482, "abc": 479470107}.items():
        assert partition_for(key, 1009) == (java_hash & 0x7FFFFFFF) % 1009


def test_send_with_a_bad_line_sends_the_rest_and_exits_2(pipeline_env, settings):
    result = run_rollwatch("send", "-", env=pipeline_env, input="oops\n" + CASES[0].read_text())
    assert result.returncode == 2
    assert "<stdin>:1: not valid JSON" in result.stderr
    assert len(events_in(settings)) == len(CASES[0].read_text().splitlines())


@pytest.mark.parametrize("interrupted", [False, True])
def test_send_follows_a_pipe_that_stays_open(settings, interrupted):
    command = [*ROLLWATCH, "send", "--follow", "-", "--kafka", settings.kafka]
    command += ["--events-topic", settings.events_topic, "--partitions", "2"]
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # background jobs ignore it
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
    ) as send:
        print('{"namespace": "n", "op": "read", "key": "k"}', file=send.stdin, flush=True)
        assert wait_for(lambda: events_in(settings), "the event") == [Event("n", "read", key="k")]
        if interrupted:
            send.send_signal(signal.SIGINT)
            send.wait(PATIENCE)
    assert send.returncode == (130 if interrupted else 0)


def test_what_kafka_refuses_is_not_called_sent(pipeline_env, settings):
    create_topic(settings, settings.events_topic, {"max.message.bytes": "70"})
    result = run_rollwatch("send", CASES[0], env=pipeline_env)
    assert result.returncode == 2
    assert "Kafka did not acknowledge every event" in result.stderr
    with EventProducer(settings) as producer, pytest.raises(NotAcknowledged):
        producer.publish([Event("n", "read", key="k")])


@pytest.mark.parametrize("command", [("send", "-"), ("alerts",)], ids=lambda words: words[0])
def test_a_missing_or_unreachable_kafka_gets_one_line(command):
    nobody = f"127.0.0.1:{reserved_port()}"
    for flags, message in (
        ((), "no Kafka is set"),
        (("--kafka", nobody, "--connect-timeout", "0.5"), f"cannot reach Kafka at {nobody}"),
        (("--kafka", nobody, "-X", "linger=1"), 'No such configuration property: "linger"'),
    ):
        result = run_rollwatch(*command, *flags)
        assert result.returncode == 2
        (line,) = result.stderr.splitlines()
        assert message in line


def test_alerts_shows_only_committed_alerts_and_names_what_it_skips(pipeline_env, settings):
    def alerts(*flags):
        return run_rollwatch("alerts", "--until-idle", "0", *flags, env=pipeline_env)

    topic = settings.alerts_topic
    publish(settings, topic, avro.encode_alert(ALERT))
    publish(settings, topic, avro.encode_alert(replace(ALERT, id="aborted")), commit=False)
    result = alerts("--from-start", "--format", "json")
    assert result.returncode == 0
    assert [json.loads(line)["id"] for line in result.stdout.splitlines()] == [ALERT.id]

    publish(settings, topic, b"junk")
    with AlertReader(settings, from_start=True) as reader:
        wait_for(lambda: reader.poll() is None or reader.bad_records, "the commit")
    result = alerts("--from-start", "--format", "cef")
    assert (result.returncode, result.stdout[:6]) == (2, "CEF:0|")
    assert "Skipped partition 0, offset" in result.stderr


def test_alerts_starts_at_the_end_and_prints_at_once(pipeline_env, settings):
    publish(settings, settings.alerts_topic, avro.encode_alert(replace(ALERT, id="earlier")))
    wait_for(lambda: list(every_record(settings, settings.alerts_topic)), "the commit")
    with Process("alerts", env=pipeline_env) as alerts:
        alerts.wait_for_output("Reading")
        publish(settings, settings.alerts_topic, avro.encode_alert(ALERT))
        alerts.wait_for_output(ALERT.id)
        assert "id         earlier" not in alerts.output


def test_the_largest_alert_and_dead_letter_fit_their_topics(settings):
    alert = replace(LARGEST_ALERT, summary="")
    padding = avro.MAX_OUTPUT_BYTES - len(avro.encode_alert(alert)) - 10
    letter = replace(DEAD_LETTER, value=random.Random(1).randbytes(2**21))
    uncompressed = dataclasses.replace(settings, kafka_options={"compression.type": "none"})
    for topic, record in (
        (settings.alerts_topic, avro.encode_alert(replace(alert, summary="s" * padding))),
        (settings.dead_letter_topic, avro.encode_dead_letter(letter)),
    ):
        publish(uncompressed, topic, record)
        (stored,) = wait_for(lambda topic=topic: list(every_record(settings, topic)), "the commit")
        assert stored.value() == record
        assert len(record) > avro.MAX_OUTPUT_BYTES - 20


def test_doctor_passes_what_we_create(pipeline_env, settings):
    ensure_topics(settings)
    with RedisServer("--appendonly", "yes", "--maxmemory-policy", "volatile-lru") as redis:
        result = run_rollwatch("doctor", "--redis", redis.url, env=pipeline_env)
    assert result.returncode == 0
    assert "warn  cannot tell who is reporting: no worker has" in result.stdout
    assert result.stdout.endswith("0 failures, 1 warning.\n")


def test_doctor_says_what_to_change_and_changes_nothing(pipeline_env, settings):
    wrong = {"cleanup.policy": "compact", "retention.ms": "3600000", "max.message.bytes": "9999"}
    create_topic(settings, settings.events_topic, wrong)
    with RedisServer("--maxmemory-policy", "allkeys-lru", "--maxmemory", "1") as redis:
        result = run_rollwatch("doctor", "--redis", redis.url, env=pipeline_env)
    assert result.returncode == 1
    for advice in (
        f"{settings.events_topic} --add-config message.timestamp.type=LogAppendTime",
        "--add-config cleanup.policy=delete",
        "--add-config max.message.bytes=",
        "an outage of more than 1h",
        f"the topic {settings.alerts_topic} does not exist",
        "a worker could not save",
        "(maxmemory-policy is allkeys-lru): set it to noeviction",
        "raise maxmemory",
    ):
        assert advice in result.stdout
    assert settings.alerts_topic not in connect_admin(settings)[1].topics


def test_doctor_reports_both_services_when_neither_is_there():
    result = run_rollwatch("doctor", "--redis", f"redis://127.0.0.1:{reserved_port()}")
    assert result.returncode == 1
    assert "FAIL  no Kafka is set" in result.stdout
    assert "FAIL  cannot reach Redis at" in result.stdout
