"""Small histories, whose answers are model-labelled."""

import sys
import time

import pytest
from msgspec.structs import replace

from monitor.incidents.accept import acceptances
from monitor.model.policy import Mute, Policy, Scope
from monitor.present.plan import checklist
from monitor.trace import spread
from monitor.trace.flows import judge_flows
from monitor.trace.spread import trace
from tests.engine.histories import EXPECTED, alerts_of, case, damage, history
from tests.incidents.plans import as_json, plans_of

DIRTY = "x fork; a fork; x write price bad before=ok; a read price bad; x undo price ok; x abort;"
LEFT = "x fork; x write price bad before=ok; x abort;"
SHOP = [
    *history(
        f"{DIRTY} a write quote q; a commit; s/b fork; s/b read quote q; s/b commit", "prices"
    ),
    *history(
        """a fork; a write invoice i; a commit; s/c fork; s/c read invoice i; s/c write mail m
        s/c commit; t/d fork; t/d read prefix=ma; t/d commit
        t/e fork; t/e read other; t/e commit""",
        "billing",
    ),
]


def left(events, **options):
    """The branches with their hops, and the keys, of the one incident."""
    [result] = map(
        as_json, trace(history(events) if isinstance(events, str) else events, **options)
    )
    branches = {each["branch"]: each["hops"] for each in result["branches"]}
    return branches, {each["key"] for each in (*result["keys"], *result["effects"])}


def test_it_crosses_runs_and_namespaces_and_gives_each_path():
    assert left(SHOP) == ({"a": 1, "b": 2, "c": 2, "d": 3}, {"quote", "invoice", "mail"})
    path = as_json(trace(SHOP)[0])["branches"][-1]["path"]
    assert [each.get("key") or each["branch"] for each in path] == [
        *("price", "a", "invoice", "c", "mail", "d")
    ]


@pytest.mark.parametrize(
    ("text", "branches", "keys"),
    [
        # Only what comes after the read.
        (
            f"""a fork; a write early e; c fork parent=a; {DIRTY.replace("a fork;", "")}
            d fork parent=a; d write late l; d commit; c write own o; c commit; a commit""",
            {"a": 1, "d": 1},
            {"late"},
        ),
        (f"{DIRTY} a write q 1; a commit; j fork; j read q 1 inspect; j commit", {"a": 1}, {"q"}),
        (f"{DIRTY} a write q 1; a commit; l fork; l read q 1; l abort", {"a": 1}, {"q"}),
        (
            f"""{DIRTY} s fork; a write q 1 before=0; a commit
            s read q 0 snapshot; s read prefix=q snapshot; s commit""",
            {"a": 1},
            {"q"},
        ),
        # A child commits into its parent, which goes on; or does not; or has it retried first.
        (
            f"""p fork; p write early e; {DIRTY.replace("a fork", "a fork parent=p")} a commit
            p write late l; p commit; o/b fork; o/b read late l; o/b commit""",
            {"a": 1, "p": 1, "b": 2},
            {"late"},
        ),
        (
            f"""g fork; p fork parent=g; {DIRTY.replace("a fork", "a fork parent=p")} a commit
            p commit; n fork parent=g; n write late l; n commit; g commit""",
            {"a": 1, "p": 1, "g": 1, "n": 1},
            {"late"},
        ),
        (
            f"p fork; {DIRTY.replace('a fork', 'a fork parent=p')} a commit; p commit",
            {"a": 1},
            set(),
        ),
        (
            f"""p fork; {DIRTY.replace("a fork", "a fork parent=p")} a commit
            a2 fork parent=p retry_of=a; a2 commit; p write late l; p commit""",
            {},
            set(),
        ),
        # A loser that writes the same value again does not launder it.
        (
            f"""{DIRTY} a write q 1; a commit
            l fork; l write q 1; b fork; b read q 1; b commit; l undo q 1; l abort""",
            {"a": 1, "b": 2},
            {"q"},
        ),
        (
            """x fork; w fork; w write k new before=old; w commit; x restore; x abort
            b fork; b read k old; b commit""",
            {"b": 1},
            {"k"},
        ),
        # Ticking off.
        (f"{DIRTY} a write q 1; a commit; b fork; b write q 2; b commit", {"a": 1}, set()),
        (
            f"{DIRTY} a write q 1; a commit; b fork; b read q 1; b write q 2; b commit",
            {"a": 1, "b": 2},
            {"q"},
        ),
        (
            f"{DIRTY} a write q 1; a commit; b fork; b write q 2; b undo q 1; b abort",
            {"a": 1},
            {"q"},
        ),
        (f"{DIRTY} a write q 1; a commit; a2 fork retry_of=a; a2 write q 2; a2 commit", {}, set()),
        (f"{DIRTY} a write q 1; a commit; a2 fork retry_of=a; a2 commit", {}, {"q"}),
        (f"{DIRTY} a commit; a2 fork retry_of=a; a2 abort", {"a": 1}, set()),
        (
            f"{DIRTY} a commit; a2 fork retry_of=a; a2 abort; a3 fork retry_of=a2; a3 commit",
            {},
            set(),
        ),
        (f"{DIRTY} a commit; a fork retry_of=a; a commit", {}, set()),
        (
            f"{LEFT} a read price; a commit; a2 fork retry_of=a; a2 read price; a2 commit",
            {"a": 1, "a2": 1},
            {"price"},
        ),
        (f"{LEFT} - write price ok", {}, set()),
        (f"{LEFT} x undo price ok", {}, set()),
        ("x fork; x write pay p irreversible; x restore; x abort", {}, {"pay"}),
    ],
)
def test_what_is_left_to_do(text, branches, keys):
    assert left(text) == (branches, keys)


def test_a_rewrite_that_has_not_committed_ticks_nothing_off():
    result = plans_of(f"{LEFT} o/b fork; o/b write price new")[0]
    assert [(key.key, key.acceptable) for key in result.repair.left] == [("price", False)]


def of_run(run_id, events):
    return [replace(each, run_id=run_id) if each.op == "fork" else each for each in events]


def test_a_later_run_can_retry_a_branch_but_a_namesakes_retry_ticks_nothing_off():
    ours = of_run("1", history(f"{DIRTY} a commit"))
    retry = "again fork retry_of=a; again commit"
    assert left(ours + of_run("2", history(retry, first_seq=50))) == ({}, set())
    theirs = of_run("2", history(f"a fork; a abort; {retry}", "theirs"))
    assert left(ours + theirs) == ({"a": 1}, set())


def test_a_namesake_in_another_run_is_spared():
    ours = of_run("1", history(f"{DIRTY} a commit"))
    theirs = of_run("2", history("a fork; a write k v; a commit", "theirs"))
    assert left(ours + theirs) == ({"a": 1}, set())
    assert left(ours + of_run("1", theirs)) == ({"a": 1}, {"k"})


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"{LEFT} o/b fork; o/b read price bad", "has not ended"),
        (f"{LEFT} o/b fork; o/b commit count=5", "are missing"),
        (f"{LEFT} x commit", "unverified"),
    ],
)
def test_it_says_what_is_missing(text, reason):
    result = trace(history(text))[0]
    assert not result.complete
    assert reason in " ".join(result.missing)


def test_an_open_branch_that_the_harm_has_not_reached_leaves_it_complete():
    assert trace(history(f"{LEFT} o/b fork; o/b read other; o/b write other v"))[0].complete


def test_it_says_when_it_stops_at_its_limit():
    scene = spread.Scene(judge_flows(SHOP, 0.0, None, None), None, 0.0)
    result = scene.trace(*scene.incidents.popitem(), max_items=3)
    assert len(result.keys) + len(result.branches) == 3
    assert result.missing == ["It stopped at its limit of 3 branches and keys."]


def test_what_the_policy_allows_is_not_traced():
    events = history(
        """x fork; x write price bad; x write lesson l; x write cached '' before=c; x abort
        a fork; a read lesson l; a read cached ''; a commit"""
    )
    mute = Mute(key="lesson", rules=frozenset({"incomplete_undo", "residue_read"}), reason="-")
    assert left(events) == ({"a": 1}, {"price", "lesson", "cached"})
    assert left(events, policy=Policy((mute,), (Scope(key="cached"),))) == ({}, {"price"})


def test_an_accepted_leftover_is_ticked_off_and_its_later_readers_are_clean():
    events = history(LEFT)
    events += acceptances(trace(events)[0], [("ns", "price")], "oncall")
    events += history("b fork; b read price bad; b read prefix=p; b commit", first_seq=9)
    assert [alert.rule for alert in alerts_of(events)] == ["incomplete_undo"]
    assert '[x] "price" in ns: accepted by oncall' in checklist(plans_of(events)[0])
    with pytest.raises(ValueError, match="holds no leftover"):
        acceptances(trace(events)[0], [("ns", "price")], "oncall")


def test_accepting_does_not_blur_an_earlier_read_among_clocks():
    def stamped(text, source, seconds_ago):
        start = round((time.time() - seconds_ago) * 1e6)
        return [replace(each, source=source) for each in history(text, first_seq=start)]

    events = stamped("x fork; x write price bad before=ok; x abort", "one", 60)
    events += stamped("o/b fork; o/b read price bad; o/b commit", "two", 30)
    events += acceptances(trace(events)[0], [("ns", "price")], "oncall")
    events += stamped("p/c fork; p/c read price bad; p/c commit", "two", -30)
    assert left(events) == ({"b": 1}, set())
    assert trace(events)[0].complete


@pytest.mark.parametrize("name", EXPECTED)
def test_whatever_an_alert_names_is_in_its_trace(name):
    traces = {result.incident: result for result in trace(case(name))}
    for alert in damage(alerts_of(case(name))):
        result = traces[alert.incident]
        branches = {(each.run, each.branch) for each in result.branches}
        assert {(each.run, each.branch) for each in alert.invalidate} <= branches
        if alert.action in ("repair", "reexecute", "compensate"):
            assert set(alert.keys) <= {each.key for each in result.keys}


def chain(size):
    links = (f"b{n} read k{n}; b{n} write k{n + 1} v; b{n} commit" for n in range(size))
    return "x write k0 bad; x abort;" + ";".join(links)


def scanners(size):
    writes = ";".join(f"a write k{n} v" for n in range(size))
    scans = ";".join(f"b{n} read prefix=k; b{n} commit" for n in range(size))
    return f"{DIRTY} {writes}; a commit; {scans}"


def incidents(size):
    return ";".join(f"r{n}/x write k{n} bad; r{n}/x abort" for n in range(size))


def retries(size):
    tries = (
        f"a{n + 1} fork retry_of=a{n}; a{n + 1} read price; a{n + 1} commit" for n in range(size)
    )
    return f"{LEFT} {';'.join(tries)}"


def nested(size):
    children = ";".join(f"c{n} fork parent=a; c{n} commit" for n in range(size))
    writes = ";".join(f"x write k{n} bad" for n in range(size))
    reads = ";".join(f"a read k{n}" for n in reversed(range(size)))
    return f"x fork; a fork; {writes}; x abort; {reads}; {children}; a commit"


def children(size):
    forks = ";".join(f"c{n} fork parent=p; c{n} read price" for n in range(size))
    commits = ";".join(f"c{n} commit; p write k{n} v" for n in reversed(range(size)))
    return f"{LEFT} p fork; {forks}; {commits}; p commit"


def updates(size):
    steps = "b{0} read n; b{0} write n v{0}; b{0} read price; b{0} commit"
    return LEFT + ";".join(map(steps.format, range(size)))


@pytest.mark.parametrize("shape", [chain, scanners, incidents, retries, nested, children, updates])
def test_its_work_grows_with_the_history_and_no_faster(shape):
    def calls(size):
        events, count = history(shape(size)), 0

        def profile(*_):
            nonlocal count
            count += 1

        sys.setprofile(profile)
        try:
            assert [as_json(result) for result in trace(events)]
        finally:
            sys.setprofile(None)
        return count

    assert calls(240) < 4.6 * calls(60)
