"""Whatever is archived, unloaded or evicted, the verdicts are those of `check`, or the
namespace gets an `evidence_gap`."""

import os
import random
from itertools import accumulate
from math import inf

import pytest
from msgspec.structs import replace

from monitor.engine.engine import Engine
from monitor.engine.eviction.stages import evict_settled
from monitor.engine.store.archiving import archive_settled
from tests.engine.driving import EAGER, Driver, EagerDriver, crowd
from tests.engine.executions import Execution
from tests.engine.histories import EXPECTED, NOW, alerts_of, case, damage, history
from tests.engine.noise import noise

SEEDS = range(int(os.environ.get("SEEDS", "200")))
ONCE_WRONG = (8, 239, 254, 332, 368, 439, 547, 605, 623, 805, 814, 890, 932, 1000, 1018, 1022, 1054)
ONCE_WRONG += (1241, 1274, 1296, 1368, 1640, 1656, 2156, 2234, 2801, 3126, 3231, 3841)
DOUBTS = ("evidence_gap", "unreported_write", "unconfirmed_rollback")
# In a file time stands still, so nothing here may end before the last event has come.
PATIENT = {"ancestor_wait": 500, "branch_timeout": 600}
CASES = [name for name in EXPECTED if not any(event.source for event in case(name))]


def random_history(seed, namespace="ns"):
    """Episodes on the same keys, most with runs of their own, so that much of it settles."""
    rng, events = random.Random(seed), []
    if seed % 3 == 0:
        return [e for e in Execution(seed, False, namespace, length=90).events if e.seq]
    for episode in range(5):
        part = noise(seed * 5 + episode, rng.randint(5, 25), (namespace,))
        tag = rng.randint(0, episode) if rng.random() < 0.3 else episode
        names = dict.fromkeys((event.run, event.branch) for event in part if event.run)
        if rng.random() < 0.8:
            ends = [f"{run}/{branch} {rng.choice(['commit', 'abort'])}" for run, branch in names]
            part += history(";".join(ends), namespace)
        events += [replace(event, run=event.run and f"{event.run}{tag}") for event in part]
    if seed % 3 == 1:  # without what keeps most keys in memory
        events = [e for e in events if e.op != "restore" and e.parent is None and e.key != "log"]
    return [replace(event, seq=seq) for seq, event in enumerate(events, 1)]


def ids(alerts, namespace="ns"):
    return sorted((each.rule, each.id) for each in alerts if each.namespace == namespace)


def live(events):
    """`check`, but for the order in which the last waits end."""
    engine = Engine(Driver(**PATIENT).timing)
    alerts = [alert for event in events for alert in engine.feed(event, NOW)]
    return alerts + engine.tick(NOW + 1500)


def live_ids(events):
    return ids(live(events), events[0].namespace)


def clean_runs(namespace, start, count):
    run = "r{0}/A fork; r{0}/A write k{0} a{0} before=; r{0}/A commit"
    return history(";".join(map(run.format, range(start, start + count))), namespace, 3 * start + 1)


@pytest.mark.parametrize("name", CASES)
def test_a_case_that_is_archived_and_unloaded_after_every_event(name):
    driver = EagerDriver(reorder_wait=0, **PATIENT)
    for event in case(name):
        driver.judge([event])
        driver.unload()
        driver.save()
    driver.wait(1500)
    assert sorted(a.id for a in driver.alerts) == sorted(a.id for a in alerts_of(case(name)))


def test_archiving_unloading_and_reloading_change_no_verdict():
    loads = 0
    for seed in SEEDS:
        rng, driver = random.Random(seed), EagerDriver(reorder_wait=0, **PATIENT)
        events = random_history(seed)
        for event in events:
            driver.judge([event])
            driver.save(check=rng.random() < 0.1)
            if rng.random() < 0.1:
                rng.choice([driver.unload, driver.reload])()
        driver.wait(1500)
        assert ids(driver.alerts) == live_ids(events), seed
        loads += driver.readings.count("packs")
    assert loads > 5 * len(SEEDS)


def test_archiving_changes_no_verdict_that_rests_on_clocks():
    for seed in SEEDS[::2]:
        rng = random.Random(seed)
        events = random_history(seed)
        stamps = accumulate(rng.choices([5000, 50_000, 150_000, 400_000], k=len(events)))
        archiving, plain = EagerDriver(**PATIENT), EagerDriver(memory=inf, **PATIENT)
        for event, seq in zip(events, stamps, strict=True):
            for driver in (archiving, plain):
                driver.send([replace(event, seq=seq, source=event.branch or "-")], gap=0.2)
        assert ids(archiving.alerts + archiving.wait(1500)) == ids(
            plain.alerts + plain.wait(1500)
        ), seed


def test_under_any_budget_a_verdict_is_that_of_check_or_there_is_a_gap():
    exact = 0
    for seed in SEEDS:
        rng, driver = random.Random(seed), EagerDriver(reorder_wait=0, **PATIENT)
        events, runs = random_history(seed), 0
        limits = rng.choices([12_000, 30_000, 60_000, 120_000, 10**6], k=2)
        for event in events:
            driver.judge([event])
            if rng.random() < 0.1:
                driver.judge(clean_runs(f"neighbour-{rng.randrange(3)}", runs, 3))
                runs += 3
                driver.squeeze(*limits)
                rng.choice([driver.save, driver.reload])()
        driver.wait(1500)
        found, expected = ids(driver.alerts), live_ids(events)
        gaps = {each for each in found if each[0] == "evidence_gap"} - set(expected)
        assert found == expected or gaps or ids(driver.alerts, "*"), seed
        exact += found == expected
    assert 0.1 * len(SEEDS) < exact < 0.9 * len(SEEDS)


def evicting(events, rng, is_short_of_room):
    """The alerts when all that is settled is evicted now and then."""
    engine, alerts = Engine(Driver(**PATIENT).timing, tuning=EAGER), []
    engine.room = 2**30
    if is_short_of_room:
        crowd(engine.tombstones)
    for event in events:
        alerts += engine.feed(event, NOW)
        if rng.random() < 0.04:
            archive_settled(space := engine.spaces["ns"], engine.store, spare_checkpoints=False)
            space.notes.omits_before = False  # as if the first such write were still to come
            evict_settled(engine, space, lambda ns: len(ns.archive.segments), 0)
    return alerts + engine.tick(NOW + 1500)


def culprit(alert):
    return alert.culprit_run, alert.culprit


def harm(alert):
    return alert.rule, alert.victim_run, alert.victim


@pytest.mark.parametrize("is_short_of_room", [False, True])
def test_eviction_invents_no_damage_and_loses_no_alert_in_silence(is_short_of_room):
    exact = 0
    for seed in sorted({*SEEDS, *ONCE_WRONG}):
        events = random_history(seed)
        found, expected = evicting(events, random.Random(seed), is_short_of_room), live(events)
        for alert in damage(found):
            is_blamed = culprit(alert) in map(culprit, damage(expected))
            # These are reported once, so an unverified first culprit can leave it to the second.
            is_once = alert.rule in ("orphaned_effect", "generation_regression")
            assert is_blamed or (is_once and harm(alert) in map(harm, expected)), seed
        gaps = [each for each in found if each.rule in DOUBTS]
        if set(ids(gaps)) <= set(ids(expected)):
            lost = (each for each in expected if (each.rule, each.id) not in ids(found))
            assert set(map(culprit, lost)) <= set(map(culprit, gaps)), seed
        exact += ids(found) == ids(expected)
    assert exact > 0.15 * len(SEEDS)


def test_a_quiet_namespace_gives_exactly_what_check_gives():
    tuning = EAGER._replace(least_memory=2**18, least_stored=2**16)
    driver = Driver(reorder_wait=0, tuning=tuning, **PATIENT)
    quiet = {f"ns{seed}": random_history(seed, f"ns{seed}") for seed in range(6)}
    for part in range(4):
        for events in quiet.values():
            driver.judge(events[len(events) * part // 4 : len(events) * (part + 1) // 4])
        for start in range(1500 * part, 1500 * (part + 1), 300):
            driver.judge(clean_runs("noisy", start, 300))
            driver.squeeze(600_000, 900_000)
            assert driver.partition.weight <= 600_000
            assert driver.partition.stored <= 900_000
            driver.save(check=False)
    assert driver.partition.stats.evictions > 5000
    driver.wait(1500)
    for name, events in quiet.items():
        assert ids(driver.alerts, name) == live_ids(events), name


def test_the_guard_refuses_what_check_would_or_says_that_it_cannot_tell():
    for seed in SEEDS:
        rng, plain, bounded = random.Random(seed), Engine(), Engine(tuning=EAGER)
        limit, has_gap = rng.choice([30_000, 60_000, 10**7]), False
        for event in random_history(seed):
            has_gap |= bool(bounded.shrink(limit, NOW))
            foretold, expected = bounded.preview([event], NOW), plain.preview([event], NOW)
            has_gap |= any(a.rule == "evidence_gap" for a in foretold if a not in expected)
            assert ids(damage(foretold)) == ids(damage(expected)) or has_gap, seed
            bounded.feed(event, NOW)
            plain.feed(event, NOW)
        assert limit < 10**7 or not bounded.stats.evictions
