"""Whatever is saved, and whenever, a worker that loads it says what `check` says."""

import gc
import random
import time
from datetime import UTC, datetime, timedelta

import pytest

from monitor.codec.avro import decode_alert
from monitor.model.event import Event
from tests.worker.histories import all_cases, case, cases, check_ids, interleaved
from tests.worker.shards import SETTINGS, judge, outbox_ids, take_over


def records_of(pipeline, events):
    pipeline.send(events)
    return pipeline.records(pipeline.settings.events_topic)


def ids_after_timeouts(pipeline):
    judge(take_over(pipeline), [], then_wait=250)
    return outbox_ids(take_over(pipeline))


def test_reloading_after_every_event_of_every_case(new_pipeline):
    pipeline = new_pipeline(reorder_wait=0, **SETTINGS)
    for record in records_of(pipeline, all_cases()):
        claim = take_over(pipeline)
        assert claim.shard.offset == record.offset()
        judge(claim, [record], then_wait=0.001)
        assert claim.shard.partition.held == 0

    assert ids_after_timeouts(pipeline) == check_ids(all_cases(), hazards=True)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.chaos) for seed in range(2, 20))]
)
def test_random_batches_with_events_still_held(new_pipeline, seed):
    rng = random.Random(seed)
    pipeline = new_pipeline(reorder_wait=0.2, **SETTINGS)
    events = interleaved(list(cases().values()), rng)
    records = records_of(pipeline, events)
    claim = take_over(pipeline)
    while claim.shard.offset < len(records):
        batch = records[claim.shard.offset : claim.shard.offset + rng.choice([1, 2, 5, 20, 60])]
        judge(claim, batch, then_wait=rng.choice([0, 0.05, 0.15]))
        if rng.random() < 0.7:
            claim = take_over(pipeline)

    assert ids_after_timeouts(pipeline) == check_ids(events, hazards=True)


def test_a_save_costs_what_changed_and_not_the_size_of_a_branch(new_pipeline):
    pipeline = new_pipeline(reorder_wait=0, **SETTINGS)
    writes = [Event("big", "write", "run", "long", n, key=f"k{n}") for n in range(3001)]
    *history, last = records_of(pipeline, writes)
    claim = take_over(pipeline)
    first, second = (judge(claim, records, then_wait=0.001) for records in (history, [last]))

    assert first.size > 20 * second.size


def test_a_partition_that_is_given_up_is_freed_without_the_garbage_collector(new_pipeline):
    pipeline = new_pipeline(reorder_wait=0, **SETTINGS)
    records = records_of(pipeline, all_cases())
    gc.collect()
    gc.disable()
    try:
        claim = take_over(pipeline)
        judge(claim, records, then_wait=0.001)
        del claim
        assert gc.collect() < len(cases())
    finally:
        gc.enable()


def test_a_mute_ends_by_the_brokers_time_even_after_an_outage(new_pipeline, tmp_path):
    config = tmp_path / "rollwatch.toml"
    until = datetime.now(UTC) + timedelta(hours=2)
    config.write_text(
        f'[[mute]]\nnamespace = "*"\nrules = ["incomplete_undo"]\nreason = "known"\n'
        f"until = {until.isoformat()}\n"
    )
    pipeline = new_pipeline(reorder_wait=0, config=config, **SETTINGS)
    muted, later = case("undo-skipped", "muted"), case("undo-skipped", "later")
    records = records_of(pipeline, muted + later)
    claim = take_over(pipeline)
    judge(claim, records[: len(muted)], then_wait=0.001)
    claim.shard.clock.downtime += 3 * 3600
    claim.shard.clock.time += 3 * 3600
    for event in later:
        claim.shard.partition.arrive([[event]], claim.shard.clock.now)
    claim.shard.clock.anchor(time.monotonic())
    judge(claim, [], then_wait=0.001)

    assert outbox_ids(claim) == check_ids(later)
    assert decode_alert(claim.outbox[0].value).detected_at > until.timestamp()
