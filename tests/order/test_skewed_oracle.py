"""The oracle again, with each branch a source: reports up to 3 acts late, clocks 10 acts apart."""

from collections import Counter

import pytest
from msgspec.structs import replace

from tests.engine.executions import Execution
from tests.engine.histories import alerts_of, damage
from tests.order.support import reported

SEEDS = range(700)
BLIND = ("restore", "exact", "wipe_prefix")


def tally(one_source=False, **how):
    """Verdicts on histories with correct rollbacks, and on those that execution shows harmed."""
    healthy, harmed = Counter(), Counter()
    for seed in SEEDS:
        for careful, counts in ((True, healthy), (False, harmed)):
            execution = Execution(seed, careful, **how)
            if careful or execution.differs():
                alerts = alerts_of(execution.as_reported(one_source=one_source))
                classes = {alert.event_class for alert in alerts} - {"hazard"}
                counts["damage" if damage(alerts) else "warning" if classes else "silent"] += 1
    print(dict(healthy), dict(harmed))
    assert harmed.total() > len(SEEDS) / 3
    assert healthy["damage"] == 0
    return healthy, harmed


@pytest.mark.parametrize("one_source", [False, True], ids=["processes", "threads"])
def test_where_undos_read_back_the_damage_is_proven(one_source):
    healthy, harmed = tally(one_source, telling=True, without=(*BLIND, "equal_values"))
    assert harmed["silent"] == 0
    assert harmed["damage"] >= 0.99 * harmed.total()
    assert healthy["warning"] <= 0.01 * healthy.total()


def test_values_that_repeat_leave_a_little_unproven():
    """A value with two writers can fit a harmless order as well as the true one."""
    healthy, harmed = tally(telling=True, without=BLIND)
    assert harmed["silent"] <= 0.01 * harmed.total()
    assert harmed["damage"] >= 0.95 * harmed.total()
    assert healthy["warning"] <= 0.01 * healthy.total()


@pytest.mark.parametrize(
    ("stamped", "harmed"),
    [
        pytest.param(
            """p1 L write k x before=o; p2 W write k x before=x; p3 R read k x
            p2 W commit; p3 R commit; p1 L undo k x before=x; p1 L abort""",
            (0, 2, 1, 3, 4, 5, 6),
            id="a survivor writes the loser's value",
        ),
        pytest.param(
            """p1 P fork; p2 C fork parent=P; p3 L write k y before=o; p3 L undo k o before=y
            p2 C write k y before=o; p1 P read k y; p2 C undo k o before=y
            p2 C abort; p3 L abort; p1 P commit""",
            (0, 1, 2, 5, 3, 4, 6, 7, 8, 9),
            id="the reader's own child writes it",
        ),
    ],
)
def test_a_harmed_execution_can_report_just_what_a_healthy_one_does(stamped, harmed):
    """Each pair differs only in when a read took place, by 2 ms, which no clock can tell."""
    events, exact = reported(stamped), {"source": None, "seq": None}
    as_stamped = [replace(event, **exact) for event in events]
    assert damage(alerts_of([as_stamped[at] for at in harmed]))
    assert not damage(alerts_of(as_stamped))
    assert not damage(alerts_of(events))


def test_blind_restores_are_seldom_silent():
    _, harmed = tally(telling=True)
    assert harmed["silent"] <= 0.01 * harmed.total()


def test_reports_that_leave_out_digests_never_make_a_correct_rollback_damage():
    _, harmed = tally()
    assert harmed["silent"] <= 0.02 * harmed.total()
