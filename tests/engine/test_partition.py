"""Order, repeats, time and memory."""

import pytest
from msgspec.structs import replace

from monitor.engine.signals import EVENT
from tests.engine.driving import EAGER, Driver
from tests.engine.histories import EXPECTED, NOW, alerts_of, brief, case, damage, history

DAY = 86400
LEFTOVER = "A fork; A write k a; A abort"


def clean_runs(count, first_seq=1, namespace="ns", start=0):
    run = "r{0}/A fork; r{0}/A write k{0} a; r{0}/A commit"
    return history(";".join(map(run.format, range(start, start + count))), namespace, first_seq)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_case_sent_backwards_and_twice_within_the_wait(name):
    driver = Driver()
    driver.send(case(name)[::-1] * 2, gap=0.003)
    driver.wait(4000)
    assert sorted(a.id for a in driver.alerts) == sorted(a.id for a in alerts_of(case(name)))


def test_events_are_held_for_the_wait_and_no_longer():
    driver = Driver()
    assert driver.send(history(LEFTOVER)) + driver.wait(0.75) == []
    assert (driver.partition.held, driver.partition.next_due) == (3, NOW + 1)
    assert brief(driver.wait(0.25)) == ["incomplete_undo A"]


def test_events_with_no_seq_are_judged_as_they_arrive():
    events = [replace(event, seq=None) for event in history(f"{LEFTOVER}; {LEFTOVER}")]
    assert [a.id for a in Driver().judge(events)] == [a.id for a in alerts_of(events)]


def test_a_turn_waits_for_its_chat_only_so_long():
    driver = Driver()
    assert driver.judge(case("chat-still-open")) + driver.wait(29) == []
    assert brief(driver.wait(1)) == ["contaminated_read B A"]


def test_silence_is_reported_and_the_branch_can_still_end():
    driver = Driver()
    assert driver.judge(history("A write k a")) + driver.wait(3599) == []
    assert brief(driver.wait(1)) == ["abandoned_branch A"]
    assert brief(driver.judge(history("A abort", first_seq=2))) == ["incomplete_undo A"]


def test_a_barrier_breach_is_due_at_the_commit_of_a_later_winner():
    driver = Driver()
    assert (
        driver.judge(history("B advance log position=1; B abort; A fork")) + driver.wait(99) == []
    )
    assert brief(driver.judge(history("A commit", first_seq=9))) == ["barrier_breach B"]


def test_a_late_event_is_a_gap_only_where_order_could_matter():
    driver = Driver()
    driver.judge(history("A write k a; A commit", first_seq=100))
    assert driver.judge(history("B fork; B write j b; B commit")) == []
    assert brief(driver.judge(history("C write k c; C abort", first_seq=10))) == ["evidence_gap C"]
    assert driver.partition.stats.late == 5


def test_a_late_fork_gets_the_checkpoint_of_its_seq():
    driver = Driver()
    driver.judge(history("- write j o seq=1; - write k o seq=5"))
    (alert,) = driver.judge(history("A fork seq=3; A restore seq=6; A abort seq=7"))
    assert (alert.rule, alert.keys) == ("orphaned_effect", ["k"])


@pytest.mark.parametrize("pause", [5, 1800, 2 * DAY])
def test_a_history_sent_again_pages_nobody_twice(pause):
    events = case("generation-goes-back") + clean_runs(100, 50, "generation-goes-back")
    driver = Driver()
    first = driver.judge(events)
    for _ in range(3):
        driver.wait(pause)
        driver.judge(events)
        driver.judge(events[:4])
    assert damage(driver.alerts) == first != []


def test_repeats_are_known_for_as_long_as_the_generation_mark():
    events = history("- write k a generation=1; - write k b generation=2; A write j c; A abort")
    driver = Driver()
    first = driver.judge(events)
    driver.squeeze(9000)
    assert driver.judge(events[:1]) == [] != first


def test_a_seq_from_the_far_future_blinds_nothing_for_long():
    driver = Driver()
    driver.judge(history("- write x o", first_seq=10**17))
    assert brief(driver.judge(history(LEFTOVER))) == ["incomplete_undo A"]
    for minute in range(40):
        assert driver.judge(clean_runs(1, 100 + 3 * minute, start=minute)) + driver.wait(60) == []
    late = driver.partition.stats.late
    driver.judge(clean_runs(1, 1000))
    assert driver.partition.stats.late == late


def test_a_clock_that_is_set_back_for_good_is_a_gap_and_then_accepted():
    driver = Driver()
    driver.judge(clean_runs(1))
    for minute in range(80):
        seq = 3 * minute + (10**17 if minute < 40 else 100)
        driver.judge(clean_runs(1, seq, start=minute + 1))
        driver.wait(60)
    assert {alert.rule for alert in driver.alerts} == {"evidence_gap"}
    assert brief(driver.judge(history(LEFTOVER, first_seq=9000))) == ["incomplete_undo A"]


def test_residue_outlives_retention_and_then_everything_goes():
    driver = Driver()
    driver.judge(history(LEFTOVER) + clean_runs(50, 10))
    driver.wait(3 * DAY)
    driver.reload()
    assert driver.partition.stored < 4000
    assert brief(driver.judge(history("- read k", first_seq=999))) == ["residue_read A"]
    driver.wait(30 * DAY)
    assert driver.partition._engine.weight == 0


def test_a_slow_branch_keeps_its_checkpoint():
    driver = Driver()
    driver.judge(history("A fork; - write k o"))
    driver.wait(3000)
    assert brief(driver.judge(history("A restore; A abort", first_seq=9))) == ["orphaned_effect A"]


def test_over_budget_settled_state_goes_first_and_undecided_last():
    driver = Driver()
    driver.judge(history("L write stale x; L abort; A fork; A write k a"))
    for batch in range(40):
        driver.judge(clean_runs(50, 100 + 150 * batch, start=50 * batch))
        driver.squeeze(300_000, 300_000)
        assert max(driver.partition.weight, driver.partition.stored) <= 300_000
    assert driver.partition.stats.evictions
    later = history("- read stale; A abort; B write j b", first_seq=9000)
    assert brief(driver.judge(later)) == ["incomplete_undo A", "residue_read L"]
    driver.tuning = EAGER
    driver.reload()
    assert "evidence_gap B" in brief(driver.squeeze(1, 1))


def test_a_restore_over_evicted_history_is_a_gap_and_what_is_left_is_proven():
    driver = Driver()
    driver.judge(history("A fork") + clean_runs(1000, 10))
    driver.squeeze(store=driver.partition.stored * 0.9)
    found = brief(driver.judge(history("A restore; A abort", first_seq=9999)))
    assert set(found) == {"evidence_gap A", "orphaned_effect A A"}


def test_a_save_costs_what_changed():
    driver = Driver()
    driver.judge(history(";".join(f"A write k{n % 3} v{n}" for n in range(2000))))
    driver.save()
    driver.judge(history("A write k0 last", first_seq=9000))
    rows = [row for table in driver.save().values() for row in table.values()]
    assert len(rows) <= 6
    assert sum(map(len, rows)) < 2000


def test_a_lost_record_taints_its_namespace_only():
    driver = Driver()
    driver.send(history("A write k a", "hit") + history("A write k a", "spared"))
    driver.partition.lose_events("a record was unreadable", driver.now, "hit")
    driver.reload()
    alerts = driver.judge(history("A abort", "hit", 5) + history("A abort", "spared", 5))
    found = [(alert.namespace, alert.rule) for alert in alerts]
    assert found == [("hit", "evidence_gap"), ("spared", "incomplete_undo")]


def test_an_engine_fault_makes_one_namespace_unverified(monkeypatch):
    monkeypatch.setattr(EVENT["replay"], "listeners", [lambda *_: 1 / 0])
    driver = Driver()
    broken = history("A write k a; A replay expected=x; A replay expected=x; A abort", "broken")
    for event in broken + history(LEFTOVER, "sound"):
        driver.partition.arrive([[event]], NOW)
    driver.partition.advance(NOW + 1)
    assert ["ZeroDivisionError" in fault for fault in driver.partition.take_faults()] == [True] * 2
    found = {(alert.namespace, alert.rule) for alert in driver.collect()}
    assert found == {("broken", "evidence_gap"), ("sound", "incomplete_undo")}
    driver.reload()
    assert driver.wait(4000) == []
