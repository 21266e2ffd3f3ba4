"""State that any release stored must open in this one. tests/worker/make_golden.py writes it."""

import json
import time
from base64 import b64decode

import pytest

from monitor.codec.jsonl import parse_event
from monitor.transport.receipts import Receipt
from tests.engine.histories import vouched
from tests.worker.make_golden import CURRENT, GOLDEN
from tests.worker.shards import SETTINGS, judge, outbox_ids, take_over


def test_the_current_format_has_a_sample():
    assert CURRENT.exists()


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*.json")), ids=lambda path: path.stem)
def test_stored_rows_carry_on_to_the_right_alerts(new_pipeline, path):
    pipeline = new_pipeline(**SETTINGS)
    sample = json.loads(path.read_text())
    pipeline.redis.rpush(pipeline.key(0, "outbox"), *map(b64decode, sample["outbox"]))
    for name, rows in sample["hashes"].items():
        decoded = {b64decode(field): b64decode(value) for field, value in rows.items()}
        pipeline.redis.hset(pipeline.key(0, name), mapping=decoded)

    claim = take_over(pipeline)
    assert claim.shard.offset > 0, "the rows were thrown away as unreadable"
    assert claim.shard.partition.held > 0
    for event in (parse_event(json.dumps(each)) for each in sample["remaining_events"]):
        # Its stale read is damage only if no producer can be behind.
        is_stale = event.namespace == "packed" and event.source is None
        claim.shard.partition.arrive(
            [vouched([event]) if is_stale else [event]], claim.shard.clock.now
        )
    claim.shard.clock.anchor(time.monotonic())
    judge(claim, [], then_wait=250)

    assert outbox_ids(claim) == sample["alert_ids"]


def test_a_stored_receipt_is_read():
    stored = '{"cursor":"3fa9-7","offset":12,"time":1.5,"reported_at":2.5,"problem":null}'
    assert Receipt.from_metadata(stored) == Receipt(
        cursor="3fa9-7", offset=12, time=1.5, reported_at=2.5
    )
    assert Receipt.from_metadata("set by another tool") == Receipt.from_metadata(None) == Receipt()
