"""`check` has no append times, so it may be unable to say where a clock's events belong."""

from collections import Counter

import pytest
from msgspec.structs import replace

from tests.engine.executions import ACT, Execution
from tests.engine.histories import alerts_of, brief, damage
from tests.order.support import EPOCH, reported
from tests.order.test_skewed_oracle import BLIND

AN_HOUR = 3600 * 10**6 // ACT


def verdict(events):
    classes = {alert.event_class for alert in alerts_of(events)} - {"hazard"}
    return "damage" if "byzantine_rollback" in classes else "warning" if classes else "silent"


@pytest.mark.parametrize("without", [BLIND, (*BLIND, "equal_values")], ids=["repeats", "unique"])
@pytest.mark.parametrize("seeds", [300, pytest.param(2000, marks=pytest.mark.chaos)])
def test_clocks_an_hour_apart_give_no_false_damage_and_hide_none(without, seeds):
    tally = Counter()
    for seed in range(seeds):
        for careful in (True, False):
            execution = Execution(seed, careful, telling=True, without=without)
            if careful or execution.differs():
                tally[careful, verdict(execution.as_reported(skew=AN_HOUR))] += 1
    print(dict(tally))
    assert tally[True, "damage"] == tally[False, "silent"] == 0
    assert tally[False, "damage"] >= 0.95 * (tally[False, "damage"] + tally[False, "warning"])
    assert tally[True, "warning"] <= seeds * (0.01 if "equal_values" in without else 0.3)


def test_nor_do_they_give_false_damage_where_digests_are_left_out():
    for seed in (*range(700), 805, 1025, 1350, 1782, 2552, 2729):
        assert verdict(Execution(seed, careful=True).as_reported(skew=AN_HOUR)) != "damage", seed


@pytest.mark.parametrize(("pause", "expected"), [(3000, "damage"), (350_000, "warning")])
def test_equal_values_do_not_order_processes_that_never_ran_at_one_time(pause, expected):
    """If W's clock is ahead, W wrote first, and the undo rightly left its value."""
    events = reported(f"""
        p1 L fork; p1 L write k y before=x; p1 L undo k y before=y; p1 L abort; +{pause}
        p2 W fork; p2 W write k y before=y; p2 W commit""")
    assert verdict(events) == expected


def test_a_child_that_begins_before_its_parent_shows_a_wrong_clock():
    events = reported("""
        p2 C fork parent=P; p2 C commit; +9000
        p3 M fork; p3 M write k x before=x; p3 M undo k o before=x; p3 M abort; +9000
        p1 P fork; p1 P write k x before=o; p1 P undo k x before=x; p1 P abort""")
    assert verdict(events) == "warning"


def test_right_clocks_are_not_doubted_for_the_values_that_a_restore_brings_back():
    for seed in range(200):
        execution = Execution(seed, careful=False, telling=True)
        slow = [
            replace(event, seq=EPOCH + event.seq * 3 * 10**6, source=event.branch or "outsider")
            for event in execution.events
        ]
        assert not execution.differs() or verdict(slow) == "damage", seed


def test_a_child_whose_clock_is_ahead_is_no_zombie():
    events = reported("""
        p1 P fork; p1 P undo k old before=new; p1 P abort; +300000
        p2 C fork parent=P; p2 C write k new before=old; p2 C commit""")
    assert verdict(events) == "silent"


def test_a_clock_that_many_values_hold_in_place_proves_a_leftover():
    turns = (
        f"+200; p{n % 2} W{n} write k v{n + 1} before=v{n}; p{n % 2} W{n} commit" for n in range(30)
    )
    events = reported(f"{';'.join(turns)}; p1 L write k lost before=v30; p1 L abort")
    skewed = [replace(e, seq=e.seq + 3600 * 10**6 * (e.source == "p1")) for e in events]
    assert brief(damage(alerts_of(skewed))) == ["incomplete_undo L"]
