"""What must hold for any events at all, sensible or not."""

import random
from functools import partial

import pytest

from monitor.engine.engine import Engine
from monitor.engine.partition.reorder import by_namespace
from tests.engine.driving import EagerDriver
from tests.engine.executions import Execution
from tests.engine.histories import EXPECTED, NOW, alerts_of, case, damage, history, proves_itself
from tests.engine.noise import noise

SEEDS = range(150)
SHORT = {"ancestor_wait": 3, "branch_timeout": 12, "retention": 5, "residue_retention": 40}
SHORT |= {"effect_wait": 3, "effect_retention": 20}


def any_history(seed):
    if seed % 3:
        return noise(seed, length=70, namespaces=("ns", "other")[: 1 + seed % 2])
    return [event for event in Execution(seed, careful=False, length=70).events if event.seq]


def roughly_ordered(events, rng):
    repeated = events + rng.choices(events, k=5)
    return sorted(repeated, key=lambda event: event.seq + rng.choice([0, 0, 0, 0, 2, 9]))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_case_reloaded_after_every_event_gives_the_ids_of_a_file(name):
    driver = EagerDriver()
    for event in case(name):
        driver.send([event], gap=0.4)
        driver.reload()
    driver.wait(4000)
    assert sorted(a.id for a in driver.alerts) == sorted(a.id for a in alerts_of(case(name)))


def test_reloads_and_clock_ticks_change_no_alert_while_state_is_forgotten():
    for seed in SEEDS:
        rng = random.Random(seed)
        backlog, live = EagerDriver(**SHORT), EagerDriver(**SHORT)
        for event in roughly_ordered(any_history(seed), rng):
            gap = rng.choice([0, 0.25, 0.25, 0.5, 1, 4])
            backlog.send([event], gap)
            live.wait(gap / 2)
            live.send([event], gap / 2)
            rng.choice([live.reload, live.reload, live.save, live.collect])()
        backlog.wait(400)
        live.wait(400)
        assert live.alerts == backlog.alerts, seed
        live.save()
        assert {table for table, rows in live.rows.items() if rows} == {"clock", "sources"}, seed
        assert live.partition._engine.weight == live.partition.stats.open_branches == 0, seed


def test_a_preview_foretells_the_alerts_and_changes_nothing():
    def gist(alerts):
        return {(a.id, a.action) for a in alerts}

    for seed in range(80):
        asked, plain = Engine(), Engine()
        events = any_history(seed)
        for index, event in enumerate(events):
            asked.preview(events[index : index + 6], NOW)
            foretold = asked.preview([event], NOW)
            alerts = asked.feed(event, NOW)
            assert alerts == plain.feed(event, NOW), seed
            assert gist(damage(alerts)) <= gist(foretold), seed
        assert asked.finish(NOW) == plain.finish(NOW), seed


def test_an_event_that_comes_too_late_invents_no_damage():
    for seed in range(600):
        rng, driver = random.Random(seed), EagerDriver()
        events = Execution(seed, careful=True, length=60).events
        index = rng.randrange(len(events))
        late, until = events.pop(index), index + rng.randint(1, 8)
        driver.judge(events[:until])
        # Until it has come, nothing says that it is missing.
        if not damage(driver.alerts):
            driver.judge([late, *events[until:]])
            driver.wait(4000)
            assert damage(driver.alerts) == [], seed


@pytest.mark.parametrize("pressure", ["time", "memory"])
def test_forgetting_invents_no_damage(pressure):
    for seed in SEEDS:
        rng = random.Random(seed)
        events = Execution(seed, careful=True, length=120).events
        driver = EagerDriver(**SHORT) if pressure == "time" else EagerDriver()
        for event in events:
            driver.send([event], gap=rng.choice([0.1, 0.5, 3]))
            if pressure == "memory" and rng.random() < 0.2:
                driver.squeeze(*rng.choices([1, 20_000, 40_000], k=2))
                driver.reload()
        driver.wait(4000)
        assert damage(driver.alerts) == [], seed


def test_any_events_survive_any_budget():
    for seed in SEEDS:
        rng, driver = random.Random(seed), EagerDriver(**SHORT)
        for event in roughly_ordered(any_history(seed), rng):
            driver.send([event], gap=0.3)
            if rng.random() < 0.15:
                driver.squeeze(*rng.choices([1, 15_000, 30_000], k=2))
                rng.choice([driver.reload, driver.save])()
            if rng.random() < 0.02:
                driver.partition.lose_events("a test", driver.now, rng.choice([None, "ns"]))
        driver.wait(400)
        driver.wait(400)
        driver.save()
        assert {table for table, rows in driver.rows.items() if rows} == {"clock", "sources"}, seed


def test_nearly_all_evidence_of_senseless_histories_proves_itself():
    found = [alert for seed in range(1500) for alert in damage(alerts_of(noise(seed)))]
    assert all(1 <= len(alert.evidence) <= 20 for alert in found)
    assert sum(map(proves_itself, found)) > 0.997 * len(found) > 3000


@pytest.mark.parametrize(
    "text",
    [
        "D fork; C fork parent=B; C fork parent=D; s/D write k x; B restore",
        "B fork parent=E; E fork parent=B; E commit; E fork; B write k b",
        "B write k x; A write k a; A fork parent=B; A restore; B undo prefix=k",
        "D write k z; B undo j ''; C write k c; D fork parent=B; B restore; D undo prefix= digest=",
    ],
)
def test_a_reload_changes_no_alert_of_a_tangled_tree(text):
    steady, reloading = EagerDriver(), EagerDriver()
    for event in history(text):
        steady.judge([event])
        reloading.judge([event])
        reloading.reload()
    steady.wait(4000)
    reloading.wait(4000)
    assert reloading.alerts == steady.alerts


def test_events_of_one_append_time_can_arrive_together_or_apart():
    for seed in SEEDS:
        rng = random.Random(seed)
        together, apart = EagerDriver(**SHORT), EagerDriver(**SHORT)
        events = roughly_ordered(noise(seed, 70, ("ns", "other")[: 1 + seed % 2]), rng)
        while events:
            size, gap = rng.randint(1, 9), rng.choice([0.25, 0.5, 2])
            batch, events = events[:size], events[size:]
            apart.wait(gap)
            apart.send(batch)
            together.now += gap
            together.partition.arrive(by_namespace(batch), together.now)
            together.collect()
            together.reload()
        together.wait(400)
        apart.wait(400)
        in_each_namespace = partial(sorted, key=lambda alert: alert.namespace)
        assert in_each_namespace(together.alerts) == in_each_namespace(apart.alerts), seed
