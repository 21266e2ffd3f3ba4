"""Health, metrics, the canary and the status: green only while a bug would be caught."""

import dataclasses
import re
from dataclasses import replace

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, Producer
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from monitor.codec.avro import decode_alert
from monitor.model.event import Event
from monitor.transport.status import pipeline_status
from tests.support.processes import Process
from tests.support.servers import reserved_port
from tests.support.waiting import wait_for
from tests.worker.histories import case


def canaries(worker):
    return min(worker.metric("rollwatch_canaries_total", partition=str(n)) for n in (0, 1))


def test_metrics_count_what_happened_and_name_nothing_of_the_users(pipeline):
    worker = pipeline.worker()
    events = case("pruned-file", "secret-namespace") + case("branch-never-ends", "secret-too")
    pipeline.send(events)

    wait_for(lambda: worker.metric("rollwatch_alerts_total", rule="orphaned_effect"), "the count")
    wait_for(lambda: canaries(worker), "the canaries")
    wait_for(lambda: worker.metric("rollwatch_held_events") == 0, "the reorder wait")

    assert worker.metric("rollwatch_events_total") == len(events)
    assert worker.metric("rollwatch_alerts_total") == 1
    assert worker.metric("rollwatch_invalidated_branches_sum") == 2
    assert worker.metric("rollwatch_open_branches") >= 1
    assert worker.metric("rollwatch_state_bytes") > 0
    assert "secret" not in worker.get("/metrics")[1]
    assert pipeline.settings.group not in worker.get("/metrics")[1]
    assert worker.get("/elsewhere")[0] == 404

    def committed():
        request = ConsumerGroupTopicPartitions(pipeline.settings.group)
        (answer,) = admin.list_consumer_group_offsets([request]).values()
        return sum(each.offset for each in answer.result().topic_partitions)

    admin = pipeline.admin()
    wait_for(lambda: committed() >= len(events), "offsets that lag tools can read")


def test_the_canary_passes_every_partition_pages_nobody_and_leaves_nothing(new_pipeline, tmp_path):
    config = tmp_path / "rollwatch.toml"
    config.write_text('[[mute]]\nnamespace = "*"\nrules = ["contaminated_read"]\nreason = "all"\n')
    pipeline = new_pipeline(
        canary_interval=0.1, retention=0.5, reorder_wait=0, publish_hazards="true", config=config
    )
    worker = pipeline.worker()

    def most_state_until(rounds):
        sizes = [0]

        def is_done():
            sizes.append(worker.metric("rollwatch_state_bytes"))
            return canaries(worker) >= rounds

        wait_for(is_done, "the canaries")
        return max(sizes)

    early = most_state_until(5)
    assert most_state_until(16) <= 2 * early

    assert pipeline.alerts() == []
    assert worker.metric("rollwatch_alerts_total") == worker.metric("rollwatch_events_total") == 0
    aborted = pipeline.records(pipeline.settings.alerts_topic, isolation="read_uncommitted")
    assert {decode_alert(record.value()).event_class for record in aborted} == {"hazard"}


@pytest.mark.parametrize("until", ["failure", pytest.param("overdue", marks=pytest.mark.chaos)])
def test_an_alerts_topic_that_takes_nothing_is_noticed_before_any_alert(new_pipeline, until):
    pipeline = new_pipeline(canary_interval=0.5)
    worker = pipeline.worker()
    wait_for(lambda: pipeline_status(pipeline.settings).ok, "a good status")
    admin = pipeline.admin()

    def limit_records_to(size):
        change = ConfigEntry("max.message.bytes", size, incremental_operation=AlterConfigOpType.SET)
        topic = ConfigResource(
            "topic", pipeline.settings.alerts_topic, incremental_configs=[change]
        )
        admin.incremental_alter_configs([topic])[topic].result()

    limit_records_to("100")
    wait_for(lambda: "cannot publish alerts" in worker.get("/readyz")[1], "/readyz to fail")
    pipeline.send(case("pruned-file"))
    if until == "overdue":
        wait_for(lambda: worker.metric("rollwatch_outbox_age_seconds") > 30, "an old outbox")
        assert "to be published" in worker.get("/readyz")[1]
        assert not pipeline_status(pipeline.settings).ok
    limit_records_to("1048588")

    assert [alert.rule for alert in pipeline.settle()] == ["orphaned_effect"]
    worker.wait_until_ready()


@pytest.mark.chaos
def test_a_transaction_that_hides_the_alerts_topic_is_noticed(pipeline):
    worker = pipeline.worker()
    options = {"transactional.id": pipeline.settings.group, "transaction.timeout.ms": 300_000}
    stranger = Producer({"bootstrap.servers": pipeline.settings.kafka, **options})
    stranger.init_transactions(60)
    stranger.begin_transaction()
    stranger.produce(pipeline.settings.alerts_topic, b"never committed")
    stranger.flush(60)

    wait_for(lambda: "hides new alerts" in worker.get("/readyz")[1], "/readyz to fail")
    wait_for(lambda: "hides" in str(pipeline_status(pipeline.settings).problems), "the status")
    stranger.abort_transaction(60)
    worker.wait_until_ready()


@pytest.mark.chaos
def test_a_rule_that_has_gone_blind_is_noticed(new_pipeline):
    pipeline = new_pipeline()
    worker = pipeline.worker(sabotage="blind")

    wait_for(lambda: "the canary has not come back" in worker.get("/readyz")[1], "/readyz to fail")
    wait_for(lambda: "canary" in str(pipeline_status(pipeline.settings).problems), "the status")


@pytest.mark.parametrize("ending", ["stop", pytest.param("kill", marks=pytest.mark.chaos)])
def test_the_status_follows_the_workers(pipeline, ending):
    def status():
        return pipeline_status(pipeline.settings)

    assert status() == (2, 0, ["every partition: no worker has reported yet"])
    worker = pipeline.worker()
    wait_for(lambda: status() == (2, 2, []), "a good status")
    mistaken = pipeline_status(dataclasses.replace(pipeline.settings, alerts_topic="other"))
    assert mistaken.problems == [
        f"every partition: alerts go to {pipeline.settings.alerts_topic}, not to other"
    ]

    getattr(worker, ending)()

    wait_for(lambda: status().watched == 0, "a bad status")
    assert "stopped" in status().problems[0]


def test_the_status_names_an_unreachable_kafka(pipeline):
    nowhere = replace(pipeline.settings, kafka=f"127.0.0.1:{reserved_port()}", connect_timeout=0.5)
    (problem,) = pipeline_status(nowhere).problems
    assert "cannot reach Kafka" in problem


def test_workers_on_one_host_each_listen_on_loopback(pipeline):
    workers = [pipeline.enter_context(Process("worker", env=pipeline.env)) for _ in range(2)]
    for worker in workers:
        worker.wait_for_output("ready, with")

    addresses = {re.search(r"http://(\S+)", worker.output)[1] for worker in workers}

    assert len(addresses) == 2
    assert all(address.startswith("127.0.0.1:") for address in addresses)


def test_state_is_kept_within_the_budget_and_the_loss_is_said(new_pipeline):
    pipeline = new_pipeline(memory_budget="1MB")
    hot, quiet = pipeline.namespace_in(0, "hot"), pipeline.namespace_in(1, "quiet")
    bug = case("pruned-file", quiet)
    worker = pipeline.worker()
    pipeline.send(bug[:-1])
    pipeline.send(Event(hot, "write", f"run-{n}", "open", n, key=f"k{n}") for n in range(5000))
    pipeline.settle()
    pipeline.send(bug[-1:])

    found = {(alert.namespace, alert.rule) for alert in pipeline.settle()}

    assert found == {(hot, "evidence_gap"), (quiet, "orphaned_effect")}
    wait_for(lambda: worker.metric("rollwatch_evictions_total"), "the count")
    assert worker.metric("rollwatch_state_bytes") <= 2**20
