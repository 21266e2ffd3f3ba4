import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from monitor.codec.validate import OP_FIELDS
from monitor.engine.verdicts.catalog import RULES
from monitor.model.event import Event
from monitor.present.evidence import Timeline
from monitor.present.html.timeline import render_timeline
from monitor.present.terminal import format_alert
from tests.server.support import case_alerts, case_names, numbered

# The history, its rule, and where the arrow runs.
ARROWS = [
    ("embedding-from-loser", "contaminated_read", "C write → B read"),
    ("deduplicated-against-loser", "contaminated_read", "C write → A read"),
    ("child-falls-with-parent", "contaminated_read", "C write → X read"),
    ("read-between-commit-and-rollback", "torn_reconciliation", "B write → None read"),
    ("rechunked-cache-key", "residue_read", "B write → T3 read"),
    ("pruned-file", "orphaned_effect", "B1 restore → B2 write"),
    ("pruned-directory", "orphaned_effect", "B1 undo → B2 write"),
    ("restore-behind-fork", "orphaned_effect", "B restore → A write"),
    ("generation-goes-back", "generation_regression", "B write → A write"),
    ("pruned-file-retried", "retry_after_violation", "B3 fork → B1 restore"),
    ("rechunked-cache-key", "journal_key_drift", "B write → B abort"),
    ("checkpoint-holds-loser", "contaminated_checkpoint", "B restore → A write"),
    ("undo-in-write-order", "undo_order", "B undo → A write"),
    ("undo-skipped", "incomplete_undo", "A write → A abort"),
    ("undo-leaves-wrong-value", "incomplete_undo", "A undo → A abort"),
    ("rewind-of-a-finished-turn", "incomplete_undo", "T1 write → T1 abort"),
    ("cancelled-task-keeps-writing", "zombie_write", "A write → A abort"),
    ("loser-sent-email", "irreversible_effect", "B write → B abort"),
    ("log-cut-back", "log_truncation", "A advance → B advance"),
    ("replay-diverges", "replay_divergence", "A replay"),
    ("loser-advanced-log", "barrier_breach", "B advance → B abort"),
    ("silent-writer", "unreported_write", "B read → A write"),
    ("events-lost", "evidence_gap", "A commit"),
    ("committed-and-aborted", "conflicting_outcome", "A abort → A commit"),
    ("branch-never-ends", "abandoned_branch", "A write"),
    ("dirty-read-both-commit", "isolation_breach", "B write → A read"),
    ("rechunked-key-on-winner", "unstable_journal_key", "A write"),
]


def alert_of(case, rule):
    return next(alert for alert in case_alerts(case) if alert.rule == rule)


def headings(alert):
    """The words over each lane, from left to right."""
    tree = ElementTree.fromstring(render_timeline(alert))
    lanes = (each for each in tree.iter("div") if each.get("class").startswith("lane "))
    return [" ".join(" ".join(lane.itertext()).split()) for lane in lanes]


def event(op, branch, **fields):
    return Event("n", op, "r", branch, **fields)


@pytest.mark.parametrize(("case", "rule", "arrow"), ARROWS)
def test_the_arrow_joins_the_steps_that_matter(case, rule, arrow):
    timeline = Timeline(alert_of(case, rule))
    ends = [
        f"{step.event.branch} {step.event.op}" for step in (timeline.cause, timeline.effect) if step
    ]
    assert " → ".join(ends) == arrow


@pytest.mark.parametrize("case", case_names())
def test_every_alert_of_every_case_marks_a_step(case):
    for alert in case_alerts(case):
        assert Timeline(alert).cause is not None


def test_lanes_say_role_fate_and_what_to_invalidate():
    assert headings(alert_of("child-falls-with-parent", "contaminated_read")) == [
        "culprit C child of P run child-falls-with-parent Rolled back",
        "victim X run child-falls-with-parent.r2 Kept Invalidate",
        "P run child-falls-with-parent Rolled back",
    ]


def test_an_outsider_can_be_the_victim():
    alert = alert_of("read-between-commit-and-rollback", "torn_reconciliation")
    assert headings(alert)[1] == "victim Outsider In no branch"


def test_the_terminal_and_the_browser_mark_the_same_steps():
    alert = alert_of("pruned-file", "orphaned_effect")
    captions = RULES[alert.rule].captions
    assert f"over every key (generation 10)  ← {captions.cause}" in format_alert(alert)
    for picture in (format_alert(alert), render_timeline(alert)):
        assert picture.index(captions.effect) < picture.index(captions.cause)


def test_an_alert_that_names_no_cause_is_drawn_without_an_arrow():
    picture = render_timeline(numbered(1, cause=None, effect=None))
    assert "Restores its checkpoint" in picture
    assert "arrow" not in picture


def test_an_alert_of_a_later_rule_keeps_its_arrow():
    assert "leads to" in render_timeline(numbered(1, rule="a_rule_of_a_later_release"))


@pytest.mark.parametrize(
    ("history", "fates"),
    [
        ([("commit", "A"), ("abort", "A")], ["survived"]),
        ([("abort", "A"), ("commit", "A")], ["lost"]),
        ([("abort", "A"), ("fork", "A"), ("commit", "A")], ["lost", "survived"]),
        ([("fork", "P"), ("fork", "C"), ("commit", "C"), ("abort", "C")], ["undecided", "lost"]),
        ([("fork", "P"), ("fork", "C"), ("commit", "C"), ("abort", "P")], ["lost", "lost"]),
    ],
)
def test_fates(history, fates):
    events = [event(op, who, parent="P" if who == "C" else None) for op, who in history]
    assert [lane.fate for lane in Timeline(numbered(1, evidence=events)).lanes] == fates


@st.composite
def any_event(draw):
    op = draw(st.sampled_from(list(OP_FIELDS)))
    branches, keys = st.sampled_from(["B1", "B2", "P"]), st.sampled_from(["plan.md", "x", ""])
    choices = dict.fromkeys(("parent", "retry_of", "run_id", "gap"), branches)
    choices |= dict.fromkeys(("key", "prefix", "journal_key", "digest", "before", "expected"), keys)
    choices |= dict.fromkeys(("generation", "position", "count"), st.integers(0, 3))
    choices |= {"status": st.sampled_from(["sent", "done", "failed"]), "idempotency_key": keys}
    fields = {name: draw(st.none() | choices.get(name, st.booleans())) for name in OP_FIELDS[op]}
    branch = draw(branches | st.none())
    return Event("n", op, branch and "run-1", branch, **fields)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(any_event(), max_size=25), st.integers(-1, 25), st.none() | st.integers(-1, 25))
def test_any_evidence_draws_under_any_rule(evidence, cause, effect):
    for rule in ("orphaned_effect", "evidence_gap", "a_rule_of_a_later_release"):
        alert = numbered(1, rule=rule, evidence=evidence, cause=cause, effect=effect)
        tree = ElementTree.fromstring(render_timeline(alert))
        rows = list(tree.iter("li")) + tree.findall("p[@class='prologue']")
        assert len(rows) == min(len(evidence), 20)
        assert sum(map(format_alert(alert).count, "┬✓✗↩○●")) == len(rows)


@pytest.mark.parametrize(
    "pair",
    [
        ("x" * 34 + "1", "x" * 34 + "2"),
        ("x" * 59 + "1", "x" * 59 + "2"),
        ("x" * 200 + "1", "x" * 200 + "2"),
        ("x" * 100 + "1" + "x" * 100, "x" * 100 + "2" + "x" * 100),
        ("sha256:" + "a1" * 32, "sha256:" + "b2" * 32),
        ("sha256:" + "a" * 63 + "1", "sha256:" + "a" * 63 + "2"),
    ],
)
@pytest.mark.parametrize("field", ["run", "branch", "key", "digest"])
def test_different_names_are_never_drawn_alike(pair, field):
    write = event("write", "main", key="k", digest="d")
    evidence = [replace(write, **{field: text}) for text in pair]
    alert = numbered(1, evidence=evidence, cause=None, effect=None)
    rows = [re.sub(r"^[^●]*● *", "", row) for row in format_alert(alert).splitlines()[-2:]]
    tree = ElementTree.fromstring(render_timeline(alert))
    parts = tree.iter("strong") if field in ("run", "branch") else tree.findall(".//li/div")
    assert len({"".join(part.itertext()) for part in parts}) == len(set(rows)) == 2


@pytest.mark.parametrize(
    ("retry", "words"),
    [
        ("safe", "not known until it is traced: rollwatch trace gives the plan"),
        ("after_repair", "only after the repair"),
        ("never", "NOT SAFE"),
    ],
)
def test_the_terminal_gives_the_advice(retry, words):
    assert f"retry      {words}\n" in format_alert(numbered(1, retry=retry))
