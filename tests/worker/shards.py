"""A worker's hold on one partition, stepped by hand on real Kafka records and a real Redis."""

import time
from functools import partial

from monitor.codec.avro import decode_alert
from monitor.worker.consume.clock import Outages
from monitor.worker.consume.topic_identity import TopicPin
from monitor.worker.health.metrics import Metrics
from monitor.worker.persist.redis_state import Tables
from monitor.worker.protocol import Claim
from monitor.worker.shard import Shard

PIN = TopicPin("topic-id", 1)
METRICS = Metrics()
SETTINGS = {"partitions": 1, "ancestor_wait": 100, "branch_timeout": 200, "publish_hazards": "on"}
SETTINGS["effect_wait"] = 100


def new_tables(pipeline):
    return Tables(pipeline.redis, pipeline.settings, PIN, 0)


def take_over(pipeline):
    tables = new_tables(pipeline)
    return Claim(tables, partial(Shard, pipeline.settings, METRICS, tables, Outages()))


def judge(claim, records, then_wait):
    """Judges and saves, as if the log had then been silent for `then_wait` seconds."""
    if records:
        claim.shard.judge(records, confirm_topic=lambda: True)
    claim.shard.note_caught_up(time.monotonic() + then_wait)
    return claim.save()


def outbox_ids(claim):
    return sorted(decode_alert(entry.value).id for entry in claim.outbox)
