"""Who reports, as a real worker sees it."""

import signal
import time

import pytest

from monitor.codec.avro import decode_alert
from monitor.model.event import Event
from monitor.transport.roster import read_roster
from tests.support.processes import run_rollwatch
from tests.support.servers import KafkaServer
from tests.support.waiting import wait_for
from tests.worker.shards import SETTINGS, judge, take_over


def presence(source, status):
    return Event("shop", "presence", source=source, status=status)


def at_work(source):
    seq = time.time_ns() // 1000
    write = Event("shop", "write", source, "A", seq, key=source, digest="a", source=source)
    return [presence(source, "start"), write]


def test_the_roster_and_the_metric_follow_a_source(pipeline):
    worker = pipeline.worker()
    assert worker.metric("rollwatch_sources") == 0
    pipeline.send(at_work("agent-1"))
    wait_for(lambda: worker.metric("rollwatch_sources") == 1, "the source")
    wait_for(lambda: "agent-1" in repr(read_roster(pipeline.settings)), "the roster")

    pipeline.send([presence("agent-1", "end")])

    wait_for(lambda: worker.metric("rollwatch_sources") == 0, "its end")


def test_a_source_vanishes_from_a_namespace_that_is_only_in_redis(new_pipeline):
    pipeline = new_pipeline(**SETTINGS)
    pipeline.send(at_work("agent-1"))
    judge(take_over(pipeline), pipeline.records(pipeline.settings.events_topic), then_wait=30)
    claim = take_over(pipeline)
    assert claim.shard.partition.namespaces == (0, 1)

    claim.shard.partition.arrive([[presence("agent-2", "start")]], claim.shard.clock.now)
    judge(claim, [], then_wait=50)

    (alert,) = (decode_alert(entry.value) for entry in claim.outbox)
    assert (alert.rule, alert.culprit_run) == ("evidence_gap", "agent-1")


@pytest.mark.chaos
def test_a_dead_source_is_reported_within_90_s_and_an_outage_reports_nobody(new_pipeline):
    def beat_for(seconds, until=lambda: False):
        started = time.monotonic()
        while time.monotonic() - started < seconds and not until():
            pipeline.send([presence("lives", "alive")])
            time.sleep(5)

    with KafkaServer() as kafka:
        pipeline = new_pipeline(kafka=kafka.bootstrap)
        worker = pipeline.worker()
        pipeline.send(at_work("lives") + at_work("dies"))
        beat_for(90, until=pipeline.alerts)
        assert [(a.rule, a.culprit_run) for a in pipeline.alerts()] == [("evidence_gap", "dies")]

        kafka.process.send_signal(signal.SIGSTOP)
        time.sleep(100)
        kafka.process.send_signal(signal.SIGCONT)
        time.sleep(12)  # the worker's canary is back before the source
        beat_for(60)

        assert len(pipeline.settle()) == 1
        assert worker.metric("rollwatch_sources") >= 1


def test_a_demo_that_has_exited_is_not_reporting(new_pipeline):
    pipeline = new_pipeline(**SETTINGS)
    run_rollwatch("demo", env=pipeline.env)
    claim = take_over(pipeline)
    judge(claim, pipeline.records(pipeline.settings.events_topic), then_wait=1)

    listing = claim.shard.partition.sources.listing(claim.shard.clock.now)

    assert {source.status for source in listing.sources} == {"ended"}
