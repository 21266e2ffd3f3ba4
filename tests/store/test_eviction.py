"""What goes last when room runs out, and which events evicted history makes unverified."""

import pytest
from msgspec.structs import replace

from monitor.engine.engine import Engine
from monitor.engine.eviction.stages import evict_settled
from monitor.engine.state.tuning import Tuning
from tests.engine.driving import Driver, crowd
from tests.engine.histories import NOW, alerts_of, brief, history, vouched
from tests.store.steady_fleet import SHAPES, run_fleet

LIMIT = 300_000


def flood(driver, namespace="ns", runs=1500):
    """Settled runs in a directory of their own, until all that came before them is evicted."""
    run = "t{0}/A fork; t{0}/A write other/f{0} a{0} before=; t{0}/A commit"
    before = driver.partition.stats.evictions
    for _ in range(runs // 100):
        start = driver.partition.stats.events
        text = ";".join(map(run.format, range(start, start + 100)))
        driver.judge(vouched(history(text, namespace, first_seq=1000 + start)))
        driver.squeeze(store=LIMIT)
        driver.save(check=False)
    assert driver.partition.stats.evictions > before + runs


def across_an_eviction(before, after):
    """The alerts of the second part, and those that `check` gives for it."""
    driver, first, second = Driver(), history(before), history(after, first_seq=10**6)
    driver.judge(vouched(first))
    flood(driver)
    driver.reload()
    earlier = {alert.id for alert in driver.alerts}
    found = driver.judge(vouched(second)) + driver.wait(60)
    return brief(found), brief(a for a in alerts_of(first + second) if a.id not in earlier)


OPEN = "long/L fork; long/L write own/a x before=;"
LOSER = "r/B fork; r/B write k lost before=o; r/B undo k o; r/B abort"
AS_CHECK = {
    "a restore of its own directory": (OPEN, "long/L restore prefix=own/; long/L abort", []),
    "a restore of its own key": (OPEN, "long/L restore key=own/a; long/L abort", []),
    "a restore of what changed before its fork": (
        f"- write own/b v before=; {OPEN}",
        "long/L restore prefix=own/; long/L abort",
        [],
    ),
    "a restore over a survivor in its directory": (
        f"{OPEN} r/W fork; r/W write own/deep/b v before=; r/W commit",
        "long/L restore prefix=own/; long/L abort",
        ["orphaned_effect L W"],
    ),
    "a snapshot of what a survivor has changed": (
        f"{OPEN} - write k new before=old",
        "r/W write k newer before=new; long/L read k old snapshot; r/W commit; long/L commit",
        [],
    ),
    "a read of what a loser left as it was": (LOSER, "- read k o", []),
    "a read of a value that a survivor wrote again": (
        f"{LOSER}; - write k lost before=o",
        "- read k lost",
        [],
    ),
    "a change that nobody reported": ("- write k v before=", "- read k other", []),
    "a loser that wrote what the key held": ("- write k v", "r/A write k v; r/A abort", []),
    "a retry of an evicted attempt": (LOSER, "r/C fork retry_of=B; r/C commit", []),
    "an undo to the last value, with no before": (
        "- write k v",
        "r/A fork; r/A write k w; r/A undo k v; r/A abort",
        [],
    ),
}
UNVERIFIED = {
    "a read of a loser's value": (LOSER, "r2/R read k lost; r2/R commit"),
    "a write by a loser": (LOSER, "r/B write j late"),
    "a restore over a survivor far from its keys": (
        f"{OPEN} - write far/b v before=",
        "long/L undo own/a; long/L restore prefix=far/; long/L abort",
    ),
    "a restore that brings a loser's write back": (
        f"r/B fork; r/B write k lost before=o; {OPEN} r/B undo k o; r/B abort",
        "long/L undo own/a; long/L restore key=k; long/L abort",
    ),
    "a snapshot that holds a loser's write": (
        f"r/B fork; r/B write k lost before=o; {OPEN} r/B undo k o; r/B abort",
        "long/L read k snapshot; long/L commit",
    ),
    "a snapshot that shows a loser's write": (
        f"r/B fork; r/B write k lost before=o; {OPEN} r/B undo k o; r/B abort",
        "long/L read k lost snapshot; long/L commit",
    ),
    "an undo to an older value, with no before": (
        "- write k old; - write k new",
        "r/A fork; r/A write k w; r/A undo k old; r/A abort",
    ),
    "the first look after an undo that read nothing back": (
        "r/B fork; r/B write k lost before=o; r/B undo k; r/B abort",
        "- read k surprise",
    ),
}


@pytest.mark.parametrize("name", AS_CHECK)
def test_eviction_changes_no_verdict_on(name):
    before, after, expected = AS_CHECK[name]
    assert across_an_eviction(before, after) == (expected, expected)


@pytest.mark.parametrize("name", UNVERIFIED)
def test_a_fault_whose_proof_was_evicted_is_a_gap(name):
    found, of_check = across_an_eviction(*UNVERIFIED[name])
    assert of_check
    assert {each.split()[0] for each in found} == {"evidence_gap"}


@pytest.mark.parametrize(("digest", "is_damage"), [("third", True), ("first", False)])
def test_a_restore_to_an_evicted_value_erases_a_later_one_unless_they_may_be_equal(
    digest, is_damage
):
    found, of_check = across_an_eviction(
        f"{OPEN} - write far/k second before=first",
        f"- write far/k {digest} before=second; long/L restore prefix=far/; long/L abort",
    )
    assert ("orphaned_effect L" in found) == ("orphaned_effect L" in of_check) == is_damage
    assert "evidence_gap L" in found


def when_short_of_room(before, after):
    """The alerts of the second part, if the first was evicted with little room for tombstones."""
    engine = Engine()
    crowd(engine.tombstones)
    for event in history(before):
        engine.feed(event, NOW)
    evict_settled(engine, engine.spaces["ns"], lambda ns: len(ns.archive.segments), 0)
    return brief(a for each in history(after, first_seq=100) for a in engine.feed(each, NOW))


UNDO = "r/A fork; r/A write d/k w {}; r/A undo d/k {}; r/A abort"


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("- read d/k v", UNDO.format("", "wrong"), ["evidence_gap A"]),
        (LOSER.replace(" k ", " d/k "), UNDO.format("", "wrong"), ["evidence_gap A"]),
        ("- read d/k v", "r/A write d/k v; r/A abort", ["evidence_gap A"]),
        ("- read d/k v", UNDO.format("before=v", "wrong"), ["incomplete_undo A"]),
        ("- read d/k v", UNDO.format("before=v", "v"), []),
        ("- read elsewhere/k v", UNDO.format("", "v"), []),
        ("- write j v; - read d/k v", UNDO.format("", "v"), []),
        ("- write j v; - read d/k v", UNDO.format("", "wrong"), ["evidence_gap A"]),
    ],
)
def test_a_key_that_no_survivor_changed_hides_no_damage(before, after, expected):
    assert when_short_of_room(before, after.replace("r/A", "s/A")) == expected


@pytest.mark.parametrize(("digest", "rule"), [("new", "incomplete_undo"), ("v", "evidence_gap")])
def test_after_an_unverified_undo_only_a_value_that_may_be_old_is_doubted(digest, rule):
    after = f"r/A undo k stray; s/B write k {digest} before=stray; s/B abort"
    assert when_short_of_room("- write k v before=", after) == ["evidence_gap A", f"{rule} B"]


@pytest.mark.parametrize(("prefix", "expected"), [("own/", []), ("k", ["evidence_gap L"])])
def test_a_fork_just_after_an_evicted_write_is_unverified_only_for_its_key(prefix, expected):
    engine = Engine()
    write, fork, *end = history(f"- write k v before=; L fork; L restore prefix={prefix}; L abort")
    engine.feed(replace(write, seq=10**6, source="one"), NOW)
    engine.feed(replace(fork, seq=10**6 + 50_000, source="another"), NOW)
    evict_settled(engine, engine.spaces["ns"], lambda ns: len(ns.archive.segments), 0)
    end = [replace(each, seq=10**7 + each.seq, source="another") for each in end]
    assert brief([alert for each in end for alert in engine.feed(each, NOW + 9)]) == expected


def test_an_unverified_restore_of_one_directory_costs_no_verdict_in_another():
    found, _ = across_an_eviction(f"{OPEN} {LOSER}", "r/B restore prefix=far/; long/L abort")
    assert sorted(found) == ["evidence_gap B", "incomplete_undo L"]


def test_a_branch_that_outlives_the_tombstones_is_told_that_its_checkpoint_is_gone():
    driver = Driver()
    driver.judge(history(f"{OPEN} - write far/k v before="))
    flood(driver)
    driver.wait(2 * driver.timing.retention)
    restore = history("long/L restore prefix=far/; long/L abort", first_seq=10**6)
    assert "evidence_gap L" in brief(driver.judge(restore))


def test_open_branches_outlast_the_settled_history_of_other_namespaces():
    driver, forks = Driver(), ";".join(f"r{n}/A write k{n} v before=" for n in range(700))
    driver.judge(history(forks, "open"))
    driver.save()
    size = driver.partition.stored
    run = "t{0}/A fork; t{0}/A write f{0} a{0} before=; t{0}/A commit"
    for number in range(12):
        driver.judge(history(";".join(map(run.format, range(600))), f"settled-{number}"))
    driver.save(check=False)
    assert 5 * size < driver.partition.stored * 0.9
    assert driver.squeeze(store=5 * size) == []
    assert driver.partition.stored <= 5 * size
    assert driver.partition.stats.open_branches == 700


@pytest.mark.parametrize("neighbours", [1, 5])
def test_a_namespace_within_its_share_keeps_its_past_whatever_its_neighbours_leave_open(neighbours):
    driver, run = Driver(), "t{0}/A fork; t{0}/A write f{0} a{0} before=; t{0}/A commit"
    driver.judge(vouched(history(";".join([LOSER, *map(run.format, range(1500))]))))
    driver.save(check=False)
    size = driver.partition.stored
    assert size > Tuning().least_stored
    forks = ";".join(f"r{n}/A write k{n} v before=" for n in range(2000))
    for number in range(neighbours):
        driver.judge(history(forks, f"open-{number}"))
    driver.save(check=False)
    alerts = driver.squeeze(store=(limit := 1.1 * size * (neighbours + 1)))
    assert alerts and "ns" not in {alert.namespace for alert in alerts}
    assert driver.partition.stored <= limit
    stale = vouched(history("- read k lost", first_seq=10**6))
    assert "residue_read B" in brief(driver.judge(stale) + driver.wait(100))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_two_hundredth_of_the_full_rate_stays_quiet_and_proves_every_fault(shape):
    outcome = run_fleet(shape, 1 / 200)
    assert (outcome.unproven, outcome.unexpected, outcome.forced_evictions) == ({}, [], 0)
    assert outcome.planted >= 7 and outcome.evictions > outcome.events / 2
    assert outcome.memory <= 1 and outcome.stored < 1
