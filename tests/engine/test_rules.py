"""The edges of each rule that the recorded cases do not reach."""

import pytest

from tests.engine.histories import alerts_of, brief, damage, history, proves_itself

WIPE = "A fork; B write k b before=v; A restore; A abort"
STORIES = {
    # Reads
    "an ancestor may not read residue": (
        "P fork; A fork parent=P; A write k a; A abort; P read k; P commit",
        ["incomplete_undo A", "residue_read A P"],
    ),
    "a scan sees a loser's delete": (
        "A write d/k '' before=v; B read prefix=d/; A undo d/k v; A abort; B commit",
        ["contaminated_read A B"],
    ),
    "a prefix is literal text": (
        "A write dx a; B read prefix=d*; B read prefix=d.; A undo dx; A abort; B commit",
        [],
    ),
    "a snapshot can hold a loser's write": (
        "A write k a; B fork; A undo k; B read k snapshot; A abort; B commit",
        ["contaminated_read A B"],
    ),
    "a snapshot scan too": (
        "A write k a; B fork; A undo k; B read prefix= snapshot; A abort; B commit",
        ["contaminated_read A B"],
    ),
    "a snapshot shows the branch's own write": (
        "A write k a; B fork; B write k b; B read k snapshot; A undo k; A abort; B commit",
        [],
    ),
    "a digest wins over a clean undo": (
        "A write k a before=v; A undo k v; A abort; B read k a; B commit",
        ["residue_read A B"],
    ),
    "a digest prefers a write that turns out to survive": (
        "S write k x before=v; A write k x; C write k c; B read k x; A undo k; A abort; B commit;"
        "C commit; S commit",
        [],
    ),
    "equal to the rightful value only if a third branch loses": (
        "X write k x before=v; A write k v; B read k v; A undo k; A abort; B commit; X commit",
        ["contaminated_read A B"],
    ),
    "and harmless when it does": (
        "X write k x before=v; A write k v; B read k v; A undo k; A abort; B commit; X undo k;"
        "X abort",
        [],
    ),
    "a scan of a turn that is rewound later": (
        "S fork; T fork parent=S; T write d/k t; T commit; U fork parent=S; U read prefix=d/;"
        "U commit; T undo d/k; T abort",
        ["contaminated_read T U"],
    ),
    "turns that read each other are no hazard": (
        "S fork; T fork parent=S; T write k t; T commit; U fork parent=S; U read k; U commit",
        [],
    ),
    "a snapshot does not show an open child's write": (
        "L write k x before=o; P fork; L undo k o; L abort; C fork parent=P; C write k y;"
        "P read prefix=k snapshot; C undo k o; C abort; P commit",
        ["residue_read L P"],
    ),
    # Erasures
    "an outsider's write is erased": (
        "A fork; - write k o; A restore; A abort",
        ["orphaned_effect A"],
    ),
    "an eraser that commits": ("A fork; - write k o; A restore; A commit", ["orphaned_effect A"]),
    "someone else writes the value back": (f"{WIPE}; - write k b; B commit", []),
    "someone else writes another value": (
        f"{WIPE}; - write k o; B commit",
        ["orphaned_effect A B"],
    ),
    "read before the rewrite": (
        f"{WIPE}; - read k v; B write k b; B commit",
        ["orphaned_effect A B"],
    ),
    "scanned before the rewrite": (
        f"{WIPE}; - read prefix=; B write k b; B commit",
        ["orphaned_effect A B"],
    ),
    "a loser's read does not count": (f"{WIPE}; C read k; C abort; B write k b; B commit", []),
    "put back before the eraser ends": (
        "A fork; - write k o before=v; A restore; A undo k o; A abort",
        [],
    ),
    "only the first eraser": (
        "A fork; C fork; - write k o; A restore; C write k c; C restore; C abort; A abort",
        ["orphaned_effect A"],
    ),
    "only the last survivor's write": (
        "A fork; B write k b; C write k c; A restore; A abort; B commit; C commit",
        ["orphaned_effect A C"],
    ),
    "a value known only from a read": (
        "- write k v; A fork; B read k other; B commit; A write k a; A undo k v; A abort",
        [],
    ),
    "an unreported write may be older than the checkpoint": (
        "- write k v0; A fork; A write k a before=v1; A restore; A abort",
        [],
    ),
    "a correct undo to an undecided value that equals the original": (
        "S write k s before=v; B write k v; A write k a; A undo k v; A abort; S commit; B undo k s;"
        "B abort",
        [],
    ),
    "a lower generation is kept": (
        "A fork; B write k b generation=4; B commit; A restore generation=5; A abort",
        [],
    ),
    "a restore keeps to its scope": (
        "A fork; A write a/k a; - write b/k o; A restore prefix=a/; A abort",
        [],
    ),
    "an eraser that never ends is not passed over": (
        "A fork; - write k o; A restore",
        ["abandoned_branch A"],
    ),
    # Leftovers
    "a survivor takes its own write back": (
        "S write k s before=v; S undo k v; S commit; A write k v; A abort",
        [],
    ),
    "a leftover under a write that survives": ("A write k a; B write k b; A abort; B commit", []),
    "a leftover that is uncovered later": (
        "A write k a; B write k b; A abort; B undo k a; B abort",
        ["undo_order A"],
    ),
    "a read-back shows that the undo failed": (
        "A write k a before=v; A undo k a; A abort",
        ["incomplete_undo A"],
    ),
    "a drifted key that was undone anyway": (
        "A write k a journal_key=j; A undo k; A abort",
        ["unstable_journal_key A"],
    ),
    "writes with no digest are undone one by one": (
        "- write k; A write k; A write k; A write k v3; A undo k v2; A undo k v1;"
        "A undo k o; A abort",
        [],
    ),
    # Effects, logs, generations and retries
    "a restore compensates nothing": (
        "A write pay x irreversible; A restore; A abort",
        ["irreversible_effect A"],
    ),
    "an irreversible zombie": ("A abort; A write pay x irreversible", ["irreversible_effect A"]),
    "a zombie advance": ("A abort; A advance log position=1", ["zombie_write A"]),
    "a child of a loser is born lost": (
        "P abort; A fork parent=P; A write k a",
        ["zombie_write A"],
    ),
    "a lease is renewed": ("A advance l position=3; A advance l position=3; A commit", []),
    "a log is undone": ("A advance l position=3; A undo l; A commit", ["log_truncation A"]),
    "a failed replay": ("A replay expected=x; A commit", ["replay_divergence A"]),
    "a replay from before the advance": (
        "A replay expected=x digest=x; B advance l position=1; B abort; A commit",
        ["barrier_breach B"],
    ),
    "a commit below its own write": (
        "A write k a generation=5; A commit generation=4",
        ["generation_regression A"],
    ),
    "a second episode after the counter recovers": (
        "- write k a generation=5; A write j b generation=3; B write i c generation=4;"
        "- write k d generation=5; C write h e generation=4; A commit; B commit; C commit",
        ["generation_regression A", "generation_regression C"],
    ),
    "a retry that comes before the alert": (
        f"{WIPE}; C fork retry_of=A; B commit; C commit",
        ["orphaned_effect A B", "retry_after_violation C"],
    ),
    "a retry under the same name": (
        f"{WIPE}; B commit; A fork retry_of=A; A commit",
        ["orphaned_effect A B", "retry_after_violation A"],
    ),
    # Fates and gaps
    "a parent that never appears": (
        "A fork parent=P; A write k a; A commit; A abort",
        ["conflicting_outcome A"],
    ),
    "a parent that appears late": (
        "A fork parent=P; A write k a; A commit; P fork; P undo k ''; P abort",
        [],
    ),
    "parents in a circle": ("A fork parent=B; B fork parent=A; A commit; B commit", []),
    "a loser commits": ("P fork; A fork parent=P; P abort; A commit", ["conflicting_outcome A"]),
    "a read's digest is proof despite a gap": (
        "A write k a; A abort count=4; B read k a; B commit",
        ["evidence_gap A", "residue_read A B"],
    ),
    "an ancestor's gap covers its children": (
        "P fork; A fork parent=P; A write k a; A commit; P abort count=2",
        ["evidence_gap P"],
    ),
    "an unreported write may be a child's lost event": (
        "P fork; C fork parent=P; C write k v1 before=o; C write k v3 before=v2; C commit count=4;"
        "P restore; P abort",
        ["evidence_gap C", "evidence_gap P", "unreported_write - C"],
    ),
    "a wrong value may be a sibling's lost write": (
        "A fork; B fork; A write k v1 before=o; B commit count=2; A undo k v2; A abort",
        ["evidence_gap A", "evidence_gap B"],
    ),
    "a parent with no fork started before its child": (
        "C fork parent=P; C write k x before=o; C commit; P restore; P abort",
        [],
    ),
    "a wrong before": (
        "A write k a; B write k b before=x; A commit; B commit",
        ["unreported_write - B"],
    ),
    "a quiet change to a settled key": ("- write k a; B write k b before=x; B commit", []),
}


@pytest.mark.parametrize("name", STORIES)
def test_story(name):
    text, expected = STORIES[name]
    alerts = alerts_of(history(text))
    assert brief(alerts) == expected
    assert all(map(proves_itself, damage(alerts)))


def test_evidence_of_a_deep_tree_still_fits_and_proves():
    chain = "; ".join(f"N{n} fork parent=N{n - 1}" for n in range(1, 200))
    commits = "; ".join(f"N{n} commit" for n in range(199, 0, -1))
    text = (
        f"N0 fork; {chain}; N199 write k x; {commits}; s/R read k; s/R commit; N0 undo k; N0 abort"
    )
    (alert,) = alerts_of(history(text))
    assert (alert.rule, alert.culprit) == ("contaminated_read", "N199")
    assert proves_itself(alert)


def test_every_retry_in_a_long_chain_proves_itself():
    chain = "; ".join(f"R{n} fork retry_of=R{n - 1}" for n in range(1, 40))
    alerts = alerts_of(history(f"R0 replay expected=x; {chain}"))
    assert [alert.rule for alert in alerts] == ["replay_divergence"] + [
        "retry_after_violation"
    ] * 39
    assert all(map(proves_itself, alerts))


def test_nesting_past_the_limit_is_a_gap():
    chain = "; ".join(f"N{n} fork parent=N{n - 1}" for n in range(1, 1002))
    assert brief(alerts_of(history(f"N0 fork; {chain}"))) == ["evidence_gap N1001"]
