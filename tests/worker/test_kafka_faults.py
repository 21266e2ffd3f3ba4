"""Kafka down, and an events topic that has expired or changed."""

import signal
import time

import pytest
from confluent_kafka import OFFSET_END, Producer, TopicPartition
from confluent_kafka.admin import NewPartitions, NewTopic

from monitor.codec.avro import encode_events
from monitor.transport.topics import ensure_topics
from tests.support.processes import run_rollwatch
from tests.support.servers import KafkaServer, reserved_port
from tests.support.waiting import wait_for
from tests.worker.histories import (
    as_lines,
    case,
    check_ids,
    clean_rollback,
    fleet,
    pieces,
    without_counts,
)

# A broker that has crashed may come back only once its old session is over.
QUICK_RETURN = {"broker.session.timeout.ms": "4000", "broker.heartbeat.interval.ms": "500"}


def finish(futures):
    return [future.result() for future in futures.values()]


@pytest.mark.parametrize("outage", ["crash", pytest.param("hang", marks=pytest.mark.chaos)])
def test_kafka_down_for_longer_than_the_branch_timeout_sets_off_no_timeouts(new_pipeline, outage):
    branch_timeout = 15
    with KafkaServer(QUICK_RETURN) as kafka:
        pipeline = new_pipeline(kafka=kafka.bootstrap, branch_timeout=branch_timeout)
        events = fleet(seed=30)
        before, after = pieces(events, 2)
        expected = check_ids(events)
        worker = pipeline.worker()
        pipeline.send(before)
        wait_for(lambda: worker.metric("rollwatch_open_branches"), "open branches")

        kafka.stop() if outage == "crash" else kafka.process.send_signal(signal.SIGSTOP)
        went_down = time.monotonic()
        worker.wait_for_output("cannot reach Kafka")
        wait_for(lambda: worker.get("/readyz")[0] == 503, "/readyz to fail")
        wait_for(lambda: time.monotonic() - went_down > branch_timeout, "the timeout to pass")
        assert worker.get("/healthz")[0] == 200
        kafka.start() if outage == "crash" else kafka.process.send_signal(signal.SIGCONT)
        pipeline.send(after)

        alerts = pipeline.settle()
        assert sorted(alert.id for alert in alerts) == expected
        assert max(alert.detected_at for alert in alerts) > time.time() - (
            time.monotonic() - went_down - branch_timeout
        )
        worker.wait_until_ready()
        # Once for each outage. A broker that wakes may be away again while it gets its lead back.
        said = worker.output
        assert said.count("cannot reach Kafka") == said.count("Kafka is working again") <= 2
        assert "Traceback" not in worker.output

        kafka.stop()
        assert worker.stop() == 0
        pipeline.close()


@pytest.mark.chaos
def test_kafka_crashing_at_each_step_of_a_transaction(new_pipeline):
    with KafkaServer(QUICK_RETURN) as kafka:
        pipeline = new_pipeline(kafka=kafka.bootstrap)
        events = []
        for seed, point in enumerate(["after_produce", "after_offsets", "after_commit"] * 2):
            worker = pipeline.worker(sabotage=f"KILL:{point}:1:{kafka.process.pid}")
            events += (more := fleet(seed, copies=1))
            pipeline.send(more)
            worker.wait_for_output("sabotaged")
            kafka.stop()
            worker.wait_for_output("given up")
            kafka.start()

            assert pipeline.settled_ids() == check_ids(events)
            worker.wait_until_ready()
            worker.stop()
        pipeline.close()


def test_events_that_expired_unread_raise_an_evidence_gap_and_no_damage(pipeline):
    namespace = pipeline.namespace_in(0, "cut")
    events = clean_rollback(namespace)
    worker = pipeline.worker()
    pipeline.send(events[:3])
    pipeline.settle()
    worker.stop()
    pipeline.send(events[3:5])
    admin = pipeline.admin()
    finish(admin.delete_records([TopicPartition(pipeline.settings.events_topic, 0, OFFSET_END)]))
    pipeline.send(without_counts(events[5:]))

    worker = pipeline.worker()

    alerts = pipeline.settle()
    assert {alert.rule for alert in alerts} == {"evidence_gap"}
    assert any("before they were judged" in alert.summary for alert in alerts)
    assert worker.metric("rollwatch_expired_records_total") >= 2


@pytest.mark.chaos
def test_a_first_worker_on_a_log_that_has_expired_says_so_once(pipeline):
    pipeline.send(case("pruned-file", pipeline.namespace_in(1, "gone")))
    admin = pipeline.admin()
    finish(admin.delete_records([TopicPartition(pipeline.settings.events_topic, 1, OFFSET_END)]))
    worker = pipeline.worker()
    pipeline.settle()
    worker.stop()
    pipeline.worker()

    (alert,) = pipeline.settle()
    assert alert.rule == "evidence_gap"
    assert abs(alert.detected_at - time.time()) < 3600


def test_added_partitions_stop_the_worker_with_the_remedy(pipeline):
    worker = pipeline.worker()
    admin = pipeline.admin()
    finish(admin.create_partitions([NewPartitions(pipeline.settings.events_topic, 3)]))

    for stopped in (worker, pipeline.worker(ready=False)):
        assert stopped.wait() == 2
        last_line = stopped.output.splitlines()[-1]
        assert "went from 2 to 3 partitions" in last_line
        assert "new --events-topic" in last_line
        assert "Traceback" not in stopped.output
    assert pipeline.dead_letters() == []


def test_a_recreated_topic_stops_the_worker_and_the_remedy_works(pipeline):
    worker = pipeline.worker()
    pipeline.settle()
    admin = pipeline.admin()
    topic = pipeline.settings.events_topic
    finish(admin.delete_topics([topic]))
    wait_for(lambda: topic not in admin.list_topics().topics, "the deletion")
    ensure_topics(pipeline.settings)

    for stopped in (worker, pipeline.worker(ready=False)):
        assert stopped.wait() == 2
        assert "a new --group" in stopped.output.splitlines()[-1]
        assert "Traceback" not in stopped.output
    assert pipeline.alerts() == []

    pipeline.worker(group=f"{pipeline.settings.group}-2")
    events = case("pruned-file")
    assert run_rollwatch("send", "-", env=pipeline.env, input=as_lines(events)).returncode == 0
    wait_for(lambda: [alert.id for alert in pipeline.alerts()] == check_ids(events), "the alert")


@pytest.mark.chaos
def test_a_deleted_topic_stops_the_worker(pipeline):
    worker = pipeline.worker()
    admin = pipeline.admin()
    finish(admin.delete_topics([pipeline.settings.events_topic]))

    assert worker.wait() == 2
    assert "was deleted" in worker.output


@pytest.mark.chaos
def test_a_producers_timestamp_never_moves_the_clock(pipeline_env, new_pipeline):
    topic = pipeline_env["ROLLWATCH_EVENTS_TOPIC"] + "-create-time"
    admin = new_pipeline().admin()
    finish(admin.create_topics([NewTopic(topic, 2)]))
    pipeline = new_pipeline(events_topic=topic)
    worker = pipeline.worker()
    events = clean_rollback("steady")
    producer = Producer({"bootstrap.servers": pipeline.settings.kafka})
    for index, event in enumerate(events):
        years_ago = 1 if index % 2 else int(time.time() * 1000)
        record = encode_events([event])
        producer.produce(topic, record, partition=pipeline.home("steady"), timestamp=years_ago)
    assert producer.flush(60) == 0

    assert pipeline.settle() == []
    assert "message.timestamp.type=LogAppendTime" in worker.output


@pytest.mark.chaos
def test_time_passes_after_a_transactional_producers_last_marker(new_pipeline):
    pipeline = new_pipeline(canary_interval=0)
    pipeline.worker()
    producer = Producer({"bootstrap.servers": pipeline.settings.kafka, "transactional.id": "fleet"})
    producer.init_transactions(60)
    for name, end in (("kept", "commit_transaction"), ("dropped", "abort_transaction")):
        producer.begin_transaction()
        record = encode_events(case("undo-skipped", pipeline.namespace_in(0, name)))
        producer.produce(pipeline.settings.events_topic, record, partition=0)
        producer.flush(60)
        getattr(producer, end)(60)

    (alert,) = wait_for(pipeline.alerts, "the alert")
    assert alert.namespace.startswith("kept")
    assert pipeline.settle() == [alert]


@pytest.mark.parametrize("service", ["kafka", "redis"])
def test_an_unreachable_service_gets_one_line(pipeline_env, service):
    nowhere = f"127.0.0.1:{reserved_port()}"
    address = {"kafka": nowhere, "redis": f"redis://:hunter2@{nowhere}"}[service]

    result = run_rollwatch(
        "worker", f"--{service}={address}", "--connect-timeout=2", env=pipeline_env
    )

    assert result.returncode == 2
    (line,) = result.stderr.splitlines()
    assert f"cannot reach {service.title()}" in line
    assert nowhere in line
    assert "hunter2" not in line
