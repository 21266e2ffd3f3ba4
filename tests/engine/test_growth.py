"""Ten times the history takes about ten times the work, counted in lines of the engine run."""

import sys

import pytest

from monitor.engine.apply import scans
from monitor.engine.engine import Engine
from monitor.engine.state.tuning import Tuning
from monitor.engine.verdicts import alerting
from monitor.model.policy import Mute, Policy
from tests.engine.executions import Execution
from tests.engine.histories import alerts_of, history
from tests.engine.noise import noise

SCAN = "read prefix=k snapshot"
REPLAY = "W replay expected=x digest=x; W commit"
CHAIN = "b{n} fork parent=b{up}; b{n} write k{n} v"
# A part with {n} is repeated, and one with {down} in reverse. These histories are correct.
SHAPES = {
    "forks first, then restores": ["b{n} fork", "b{n} write k{n} v; b{n} restore; b{n} abort"],
    "forks first, then scans": ["b{n} fork", f"b{{n}} {SCAN}; b{{n}} write k{{n}}; b{{n}} commit"],
    "retries on new keys": ["A fork", "A write k{n} v; A restore", "A abort"],
    "retries on one key": ["A fork", "A read k snapshot; A write k v{n}; A restore", "A abort"],
    "retries by generation": ["A write k{n} v generation=2; A restore generation=1", "A abort"],
    "retries by undo": ["A fork", "A write k{n} v; A undo prefix=k", "A abort"],
    "an old snapshot": ["A fork", f"b{{n}} write k{{n}} v; b{{n}} commit; A {SCAN}", "A commit"],
    "losers on a log": ["b{n} fork", "W fork", "b{n} advance l position={n}; b{n} abort", REPLAY],
    "losers in turn": ["b{n} fork; b{n} advance l position={n}; b{n} abort", REPLAY],
    "a long search": ["W fork", "b{n} fork; b{n} advance l position={n}; b{n} abort", REPLAY],
    "savepoints that commit": [CHAIN, "b{down} commit"],
    "savepoints that are undone": [CHAIN, "b{down} undo prefix=; b{down} abort"],
    "savepoints that are restored": [CHAIN, "b{down} restore; b{down} abort"],
    "savepoints on one key": [
        "b{n} fork parent=b{up}; b{n} write k v{n}",
        "b{down} undo k; b{down} abort",
    ],
    "savepoints undone at once": [CHAIN, "b0 undo k{n}", "b0 abort"],
    "listings of a busy folder": ["W write k{n} v; b{n} read prefix=k", "W commit", "b{n} commit"],
    "snapshots of it": ["W write k{n} v", f"b{{n}} {SCAN}", "W commit", "b{n} commit"],
}
# With the rules that each raises.
DAMAGED_SHAPES = {
    "scans of one loser's leftovers": (
        ["L write k{n} v", "L abort", "b{n} read prefix=k; b{n} commit"],
        {"incomplete_undo", "residue_read"},
    ),
    "scans of many losers' leftovers": (
        ["b{n} write k{n} v; b{n} abort; - read prefix=k"],
        {"incomplete_undo", "residue_read"},
    ),
    "scans of a turn that is rewound": (
        [
            "T fork parent=C; C fork",
            "T write k{n} v",
            "T commit",
            "b{n} read prefix=k; b{n} commit",
            "T undo prefix=; T abort",
        ],
        {"contaminated_read"},
    ),
    "scans of what a restore erased": (
        [
            "L fork",
            "W write k{n} v",
            "L restore; L abort",
            "b{n} read prefix=k; b{n} commit",
            "W commit",
        ],
        {"orphaned_effect"},
    ),
    "a run that is invalidated again and again": (
        ["b{n} replay expected=x; b{n} commit"],
        {"replay_divergence"},
    ),
}


def lines_run(parts, size, rules=frozenset()):
    texts = (
        part.format(n=n, up=n - 1, down=size - 1 - n)
        for part in parts
        for n in range(size if "{" in part else 1)
    )
    events, lines, earlier = history(";".join(texts)), 0, sys.gettrace()

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        alerts = alerts_of(events)
    finally:
        sys.settrace(earlier)
    assert {alert.rule for alert in alerts if alert.event_class != "hazard"} == rules
    return lines


@pytest.mark.parametrize("shape", SHAPES)
def test_work_grows_with_the_history(shape):
    assert lines_run(SHAPES[shape], 1000) < 12 * lines_run(SHAPES[shape], 100)


@pytest.mark.parametrize("shape", DAMAGED_SHAPES)
def test_work_grows_with_a_damaged_history(shape, monkeypatch):
    monkeypatch.setattr(alerting, "MAX_INVALIDATE", 20)
    parts, rules = DAMAGED_SHAPES[shape]
    assert lines_run(parts, 1000, rules) < 12 * lines_run(parts, 100, rules)


def any_history(seed):
    return noise(seed, length=120) if seed % 2 else Execution(seed, False, length=100).events


@pytest.mark.parametrize("tuning", [Tuning(few_branches=0), Tuning(recent=0), Tuning(recent=10**9)])
def test_tuning_changes_no_alert(tuning):
    for seed in range(300):
        events = any_history(seed)
        assert alerts_of(events, Engine(tuning=tuning)) == alerts_of(events), seed


def test_a_scan_that_follows_few_keys_misses_no_reader(monkeypatch):
    def victims(seed):
        alerts = alerts_of(Execution(seed, False, length=100).events)
        return {(a.culprit, a.victim) for a in alerts if a.action == "reexecute"}

    plain = list(map(victims, range(300)))
    monkeypatch.setattr(scans, "MAX_KEYS", 1)
    assert list(map(victims, range(300))) == plain


def test_muted_keys_do_not_hide_the_others_from_a_scan():
    writes = "; ".join(f"L write a/{n} v" for n in range(50))
    events = history(f"{writes}; L write z v; R read prefix=; L undo prefix=; L abort; R commit")
    mute = Mute(key="a/*", rules=frozenset({"contaminated_read"}), reason="scratch")
    assert [alert.keys for alert in alerts_of(events, Engine(policy=Policy((mute,))))] == [["z"]]
