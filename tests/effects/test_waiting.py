"""What waits for how long, and what is remembered, as a worker judges it."""

import random

import pytest

from monitor.engine.state.rows import ROW_TYPES
from tests.effects.histories import calls
from tests.effects.test_verdicts import VERDICTS, B, C
from tests.engine.driving import EAGER, Driver
from tests.engine.histories import alerts_of, brief, proves_itself

HOUR = 3600


class Fleet(Driver):
    """It is saved and taken over at every step."""

    seq = 1

    def does(self, text):
        events = calls(text, first_seq=self.seq)
        self.seq += len(events)
        alerts = self.judge(events)
        self.reload()
        return brief(alerts)

    def after(self, seconds):
        alerts = self.wait(seconds)
        self.reload()
        return brief(alerts)

    @property
    def space(self):
        return self.partition._engine.find("ns")


def test_a_loser_pages_after_the_wait_unless_it_is_compensated():
    fleet = Fleet()
    assert fleet.does("A pays; A abort; s/B pays; s/B abort") == fleet.after(20) == []
    assert fleet.does("A undo pay") == []
    assert fleet.after(15) == ["irreversible_effect B"]
    assert fleet.after(HOUR) == []


def test_a_repeat_does_not_wait():
    assert Fleet().does(f"A pays; A abort; {B} B pays") == ["repeated_effect B"]


@pytest.mark.parametrize(
    ("end", "expected"),
    [("A commit", ["repeated_effect A"]), ("A undo pay partial; A abort", [])],
)
def test_an_attempt_that_was_frozen_reports_after_its_retry_has_committed(end, expected):
    fleet = Fleet()
    fleet.judge(calls(f"{B} B sends; B pays; B commit", first_seq=100))
    fleet.wait(10)
    fleet.judge(calls(f"A fork; A sends; A pays; {end}"))
    fleet.wait(60)
    assert brief(fleet.alerts) == expected


def test_a_call_in_flight_is_given_time_to_fail():
    fleet = Fleet()
    assert fleet.does(f"A pays; A commit; {B} B sends") == fleet.after(20) == []
    assert fleet.does(f"B fails; B abort; {C} C sends") == fleet.after(20) == []
    assert fleet.after(15) == ["possible_repeat C"]
    assert fleet.does("C pays") == ["repeated_effect C"]


@pytest.mark.parametrize(
    ("end", "expected"),
    [("C pays k1; C commit", []), ("C abort", ["irreversible_effect A"])],
)
def test_a_keyed_loser_waits_for_as_long_as_retries_keep_coming(end, expected):
    fleet = Fleet()
    assert fleet.does("A pays k1; A abort") == fleet.after(25) == []
    assert fleet.does(f"{B} B abort") == fleet.after(25) == []
    assert fleet.does(C) == fleet.after(600) == []
    assert fleet.does(end) == fleet.after(25) == []
    assert fleet.after(10) == expected


@pytest.mark.parametrize("archives", [False, True])
def test_a_deed_outlasts_retention_and_the_attempts_in_between(archives):
    fleet = Fleet(tuning=EAGER if archives else None)
    fleet.does("A fork; a fork parent=A; a pays; a commit; A commit")
    fleet.after(10 * HOUR)
    fleet.does(f"{B} B abort")
    fleet.after(10 * HOUR)
    assert not fleet.space.branches and not fleet.space.archive.segments
    assert fleet.does(f"{C} C pays; C commit") == ["repeated_effect C"]
    assert '2 times, by "a" and "C"' in fleet.alerts[0].summary
    assert proves_itself(fleet.alerts[0])


def test_an_attempt_that_died_hours_ago_is_still_repeated():
    fleet = Fleet()
    fleet.does("attempt-1 fork; attempt-1 pays")
    assert fleet.after(30 * HOUR) == ["abandoned_branch attempt-1"]
    retry = "attempt-4 fork retry_of=attempt-3; attempt-4 pays"
    assert fleet.does(retry) == ["repeated_effect attempt-4"]


def test_a_refund_counts_after_its_branch_is_forgotten():
    fleet = Fleet()
    fleet.does("A pays; A abort; - write pay other")
    assert fleet.after(2 * HOUR) == ["irreversible_effect A"]
    assert not fleet.space.branches
    assert fleet.does(f"A undo pay; {B} B pays; B commit") == fleet.after(HOUR / 2) == []


def test_after_effect_retention_nothing_is_left():
    fleet = Fleet(effect_retention=HOUR)
    fleet.does(f"A pays k1; A abort; {B} B pays k1; B commit; {C} C abort")
    fleet.after(5 * HOUR)
    assert not any(getattr(fleet.space, table) for table in ROW_TYPES)
    assert fleet.does("D fork retry_of=A; D pays; D commit") == []


def test_without_room_an_old_deed_is_a_gap_and_a_new_one_is_not():
    fleet = Fleet()
    fleet.send(calls(";".join(f"r{n}/A pays; r{n}/A commit" for n in range(1500))), gap=0.01)
    fleet.seq = 3001
    fleet.after(HOUR)
    assert fleet.squeeze(store=150_000) == []
    assert 0 < len(fleet.space.calls) < 1500
    retries = "{0}/B fork retry_of=A; {0}/B pays; {0}/B commit"
    assert fleet.does(retries.format("r0")) == ["evidence_gap B"]
    assert fleet.does(retries.format("r1499")) == ["repeated_effect B"]
    assert fleet.does(retries.format("new")) == []


@pytest.mark.parametrize("name", VERDICTS)
def test_a_worker_says_what_check_says(name):
    fleet, rng, events = Fleet(tuning=EAGER), random.Random(name), calls(VERDICTS[name][0])
    for event in events:
        fleet.judge([event])
        rng.choice((fleet.reload, fleet.unload, fleet.save))()
    fleet.after(HOUR / 2)
    assert sorted(a.id for a in fleet.alerts) == sorted(a.id for a in alerts_of(events))
