"""How a worker keeps its partitions within the budgets for memory and for Redis."""

from contextlib import nullcontext

import pytest

from monitor.codec.avro import decode_alert
from monitor.engine.eviction.budget import fair_limit
from monitor.engine.partition.formats import TABLES
from monitor.engine.partition.reorder import by_namespace
from monitor.worker.memory import Budgets
from tests.engine.driving import Driver
from tests.engine.histories import NOW, history
from tests.worker.shards import SETTINGS, take_over

SETTLED = "r{0}/A write k{0} a; r{0}/A commit"
UNDECIDED = "r{0}/A write k{0} a"


def holding(pipeline, run, namespaces=1):
    claim, budgets = take_over(pipeline), Budgets(pipeline.settings, 1, lambda _: nullcontext())
    for number in range(6000):
        events = history(run.format(number), f"ns{number % namespaces}", 2 * number)
        claim.shard.partition.arrive(by_namespace(events), NOW + number / 100)
        if number % 100 == 0:
            claim.save()
            budgets.tend([claim.shard])
    claim.shard.partition.advance(NOW + 65)
    for _ in range(100):
        claim.save()
        budgets.tend([claim.shard])
    return claim


def rules_of(claim):
    claim.save()
    saved = [decode_alert(entry.value) for entry in claim.outbox]
    return {alert.rule for alert in saved + claim.shard.partition.take_alerts()}


@pytest.mark.parametrize(
    ("weights", "budget", "limit"),
    [([500], 100, 100), ([10, 20, 500], 100, 70), ([10, 300, 500], 100, 45), ([90] * 4, 100, 25)],
)
def test_the_heaviest_give_way_first(weights, budget, limit):
    assert fair_limit(weights, budget) == limit


def test_namespaces_that_do_not_fit_in_memory_wait_in_redis(new_pipeline):
    claim = holding(new_pipeline(memory_budget="2MB", **SETTINGS), UNDECIDED, namespaces=300)
    partition = claim.shard.partition

    assert partition.weight <= 2 * 2**20
    assert partition.namespaces[1] > 200
    assert (partition.stats.evictions, partition.stats.open_branches) == (0, 6000)
    assert rules_of(claim) == set()


@pytest.mark.parametrize(("run", "rules"), [(SETTLED, set()), (UNDECIDED, {"evidence_gap"})])
def test_redis_holds_no_more_than_its_budget(new_pipeline, run, rules):
    pipeline = new_pipeline(redis_budget="700kB", **SETTINGS)
    claim = holding(pipeline, run)

    keys = [pipeline.key(0, f"table:{table}") for table in TABLES]
    used = sum(pipeline.redis.memory_usage(key, samples=0) or 0 for key in keys)
    assert 0.3 < used / pipeline.settings.redis_budget < 1.15
    assert claim.shard.partition.stats.evictions
    assert bool(claim.shard.partition.stats.forced_evictions) or run == SETTLED
    assert rules_of(claim) == rules


def test_what_fits_the_memory_is_kept_even_through_a_burst(new_pipeline):
    roomy = Driver()
    roomy.judge(history(";".join(map(UNDECIDED.format, range(6000)))))
    needed = roomy.partition.weight
    pipeline = new_pipeline(memory_budget=f"{int(needed * 1.04) // 1024}kB", **SETTINGS)
    claim = holding(pipeline, UNDECIDED)
    assert rules_of(claim) == set()

    claim.shard.partition.arrive(by_namespace(history("- read k;" * 3000, "other")), NOW + 66)
    assert claim.shard.partition.weight > pipeline.settings.memory_budget
    Budgets(pipeline.settings, 1, lambda _: nullcontext()).tend([claim.shard])

    assert claim.shard.partition.weight < pipeline.settings.memory_budget
    assert rules_of(claim) == set()
