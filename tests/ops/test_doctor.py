"""What `doctor` finds in Kafka beyond the topics' settings."""

import time
from contextlib import contextmanager

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import NewTopic

from monitor.doctor.kafka import examine_kafka
from monitor.doctor.transactions import _offsets_partition
from monitor.transport.clients import transactional_config
from monitor.transport.topics import connect_admin, ensure_topics
from tests.support.pipeline import settings_from
from tests.support.waiting import PATIENCE, wait_for


def about(words, settings):
    return [diagnosis for diagnosis in examine_kafka(settings) if words in diagnosis.text]


@contextmanager
def open_transaction(settings, topic, minutes_ago):
    """The topic takes the producer's timestamps, so that the test need not wait."""
    admin, _ = connect_admin(settings)
    admin.create_topics([NewTopic(topic, 1)])[topic].result()
    config = {"transactional.id": topic, "transaction.timeout.ms": 600_000}
    producer = Producer({"bootstrap.servers": settings.kafka, **config})
    producer.init_transactions(PATIENCE)
    producer.begin_transaction()
    producer.produce(topic, b"settled")
    producer.commit_transaction(PATIENCE)
    producer.begin_transaction()
    producer.produce(topic, b"open", timestamp=int(1000 * (time.time() - 60 * minutes_ago)))
    assert producer.flush(PATIENCE) == 0
    yield
    producer.abort_transaction(PATIENCE)


def test_a_hanging_transaction_is_named_with_the_command_that_aborts_it(pipeline_env):
    settings = settings_from(pipeline_env)
    with open_transaction(settings, settings.alerts_topic, minutes_ago=3):
        (diagnosis,) = about(f"of {settings.alerts_topic}, partition 0, has been open", settings)
    assert diagnosis.level == "fail"
    assert diagnosis.remedy == (
        f"kafka-transactions.sh --bootstrap-server {settings.kafka} abort "
        f"--topic {settings.alerts_topic} --partition 0 --start-offset 2"
    )
    wait_for(lambda: not about(f"of {settings.alerts_topic}, ", settings), "the abort")


@pytest.mark.parametrize(("minutes", "levels"), [(-5, []), (3, ["warn"]), (20, ["fail"])])
def test_an_agents_own_transaction_may_be_a_long_one(pipeline_env, minutes, levels):
    settings = settings_from(pipeline_env)
    with open_transaction(settings, settings.events_topic, minutes):
        diagnoses = about(f"of {settings.events_topic}, partition 0, has been open", settings)
    assert [diagnosis.level for diagnosis in diagnoses] == levels


def test_a_groups_offsets_are_looked_for_where_java_puts_them():
    # The last has the one hash whose absolute value Kafka takes to be 0.
    java_hashes = {"hello": 99162322, "Hello World": -862545276, "polygenelubricants": 0}
    for group, code in java_hashes.items():
        assert _offsets_partition(group, 50) == abs(code) % 50


@pytest.mark.parametrize("name", ["delivery.timeout.ms", "message.timeout.ms", "socket.timeout.ms"])
def test_timeouts_meant_for_other_clients_do_not_stop_transactions(pipeline_env, name):
    variable = f"ROLLWATCH_KAFKA_OPTION_{name.upper().replace('.', '_')}"
    settings = settings_from(pipeline_env | {variable: "120000"})
    ensure_topics(settings, settings.alerts_topic)
    producer = Producer(transactional_config(settings, settings.group))
    producer.init_transactions(PATIENCE)
    producer.begin_transaction()
    producer.produce(settings.alerts_topic, b"")
    producer.commit_transaction(PATIENCE)
    assert about("option", settings) == []


@pytest.mark.parametrize(
    ("option", "value"), [("ACKS", "1"), ("LINGER_MS", "20000"), ("MAX_POLL_INTERVAL_MS", "1000")]
)
def test_an_option_that_only_one_kind_of_client_refuses(pipeline_env, option, value):
    settings = settings_from(pipeline_env | {f"ROLLWATCH_KAFKA_OPTION_{option}": value})
    (diagnosis,) = about("a Kafka option is wrong", settings)
    assert diagnosis.level == "fail"
    assert option.lower().replace("_", ".") in diagnosis.text
