"""The skewed oracle in a worker, with clocks an hour apart, and sources that stall or die."""

import random
from collections import Counter

import pytest

from tests.engine.executions import ACT, Execution
from tests.engine.histories import damage
from tests.order.network import deliver, links_of
from tests.order.test_skewed_oracle import BLIND

SIZES = pytest.mark.parametrize("seeds", [60, pytest.param(1500, marks=pytest.mark.chaos)])


def troubled(execution, rng, deaths=False):
    links, length = links_of(execution, rng), len(execution.events) * ACT / 1e6
    for link in links:
        link.ahead = rng.choice([0, rng.uniform(-2, 2), rng.uniform(-1800, 1800)])
        link.transit = rng.uniform(0.0005, 0.01)
        link.starts, link.ends = rng.uniform(-2, -0.6), rng.uniform(0, 3)
        if rng.random() < 0.3:
            begins = rng.uniform(-0.5, length)
            link.stall = (begins, begins + rng.choice([1.5, rng.uniform(0, 60)]))
    if deaths:
        for link in rng.sample(links, min(len(links), rng.choice([1, 1, 2]))):
            link.dies, link.ends = rng.uniform(-0.4, length), 100
    return links


def tally(seeds, deaths=False, **how):
    """Verdicts on histories with correct rollbacks, and on those that execution shows harmed."""
    healthy, harmed = Counter(), Counter()
    for seed in range(seeds):
        for careful, counts in ((True, healthy), (False, harmed)):
            execution = Execution(seed, careful, telling=True, **how)
            if careful or execution.differs():
                alerts = deliver(troubled(execution, random.Random(seed), deaths)).alerts
                classes = {alert.event_class for alert in alerts} - {"hazard"}
                verdict = "damage" if damage(alerts) else "warning" if classes else "silent"
                counts[verdict] += 1
                assert verdict != ("damage" if careful else "silent"), seed
    print(dict(healthy), dict(harmed))
    assert harmed.total() > seeds / 4
    return healthy, harmed


@SIZES
def test_with_unique_values_and_undos_that_read_back_the_damage_is_proven(seeds):
    healthy, harmed = tally(seeds, without=(*BLIND, "equal_values"))
    assert harmed["damage"] >= 0.99 * harmed.total()
    assert healthy["warning"] <= 0.01 * healthy.total()


@SIZES
def test_values_that_repeat_give_no_false_damage_and_no_silence(seeds):
    healthy, _ = tally(seeds, without=BLIND)
    assert healthy["warning"] <= 0.01 * healthy.total()


@SIZES
def test_nor_do_sources_that_die_with_events_unsent(seeds):
    tally(seeds, deaths=True, without=BLIND)
