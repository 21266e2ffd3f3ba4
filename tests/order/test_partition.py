"""A worker orders as `check` does, however events are batched and whenever it is restarted."""

import random

import pytest
from msgspec.structs import replace

from monitor.engine.partition.reorder import by_namespace
from tests.engine.driving import Driver
from tests.engine.executions import ACT, Execution
from tests.engine.histories import NOW, alerts_of, brief
from tests.order.support import reported


def verdicts(alerts):
    return sorted((alert.id, alert.rule) for alert in alerts)


def arrivals(execution, rng, **how):
    """Each event with when it reaches the log: up to 60 ms after its act, and some twice."""
    pairs = zip(execution.events, execution.as_reported(**how), strict=True)
    timed = [(true.seq * ACT / 1e6 + rng.uniform(0, 0.06), event) for true, event in pairs]
    timed += [(at + 0.2, event) for at, event in timed if rng.random() < 0.02]
    return sorted(((NOW + round(at, 2), event) for at, event in timed), key=lambda each: each[0])


def run(timed, reload_chance=0.0, batched=False):
    driver, rng, batches = Driver(), random.Random(0), {}
    for at, event in timed:
        batches.setdefault(at, []).append(event)
    for at, events in batches.items():
        for batch in [events] if batched else [[event] for event in events]:
            driver.partition.arrive(by_namespace(batch), at)
            driver.now = at
            driver.collect()
            if (roll := rng.random()) < reload_chance:
                driver.reload()
            elif roll < 5 * reload_chance:
                driver.save()
    for _ in range(12):
        driver.wait(0.1)
        if reload_chance:
            driver.reload()
    assert driver.partition.held == 0
    assert driver.partition.stats.late == 0
    driver.save()
    assert not driver.rows.get("held")
    driver.wait(100)
    return driver.alerts


@pytest.mark.parametrize("telling", [True, False])
def test_a_worker_agrees_with_check(telling):
    found = 0
    for seed in range(300):
        execution = Execution(seed, careful=seed % 3 == 0, telling=telling)
        timed = arrivals(execution, random.Random(seed), one_source=seed % 4 == 0)
        expected = verdicts(alerts_of([event for _, event in timed]))
        assert verdicts(run(timed)) == expected, seed
        found += len(expected)
    assert found > 200


def test_a_long_race_is_the_same_in_any_batches_and_across_restarts():
    for seed in range(4):
        execution = Execution(seed, careful=seed % 2, length=700, telling=True)
        timed = arrivals(execution, random.Random(seed))
        alerts = run(timed)
        assert verdicts(alerts) == verdicts(alerts_of([event for _, event in timed])), seed
        assert run(timed, batched=True) == alerts, seed
        assert run(timed, reload_chance=0.03) == alerts, seed


DIRTY_READ = """
    p1 R read k bad; p1 R commit; p2 L write k bad before=old
    p2 L undo k old before=bad; p2 L abort
"""


def test_a_restart_at_any_point_keeps_what_was_suspected():
    events = reported(DIRTY_READ)
    for restart_at in range(2 * len(events)):
        driver = Driver()
        for step in range(3 * len(events)):
            driver.send(events[step : step + 1])
            driver.wait(0.15)
            if step == restart_at:
                driver.reload()
        assert brief(driver.alerts) == ["contaminated_read L R"], restart_at


def test_an_old_sdk_without_a_source_is_ordered_against_a_new_one():
    events = [replace(e, source=None) if e.branch == "R" else e for e in reported(DIRTY_READ)]
    assert brief(Driver().judge(events)) == brief(alerts_of(events)) == ["contaminated_read L R"]


def test_events_that_fit_wait_no_longer_than_before():
    driver = Driver()
    driver.send(reported("p1 A write k a before=''; p1 A abort"))
    driver.wait(0.9)
    driver.send(reported("p2 B read j v; p2 B commit", start=900))
    assert brief(driver.wait(0.11 + driver.timing.clock_skew)) == ["incomplete_undo A"]


def test_a_seq_that_is_not_in_microseconds_holds_nothing_for_long():
    driver = Driver()
    for number in range(100):
        position = number + 1 - 2 * (number % 2)
        (event,) = reported(f"p{number % 2} - advance log position={position}")
        driver.send([replace(event, seq=number)], gap=0.1)
        assert driver.partition.held <= 45


def test_a_lost_record_keeps_its_place_behind_a_window():
    driver = Driver()
    driver.send(reported(DIRTY_READ))
    driver.partition.lose_events("unreadable", driver.now + 0.1, "ns")
    driver.now += 0.2
    driver.send(reported("p1 - read j v", start=200))
    assert [alert.rule for alert in driver.wait(2)] == ["contaminated_read", "evidence_gap"]


def test_a_cover_in_the_next_round_is_waited_for():
    race = "p1 R read j new; p1 R commit; p2 - write j new before=old"
    loser = "p1 L write k a before=o; +940; p1 L abort; +80; p2 - write k b before=a"
    later = "; ".join(f"+200; p{n % 2} - read j new; p1 - write n {n % 2}" for n in range(20))
    events, driver = reported(f"{race}; {loser}; {later}"), Driver()
    for event in events:
        driver.wait((event.seq - events[0].seq) / 1e6 + NOW - driver.now)
        driver.send([event])
    assert driver.alerts + driver.wait(100) == []
