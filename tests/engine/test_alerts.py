"""The fields of an alert, and the policy."""

import pytest
from msgspec.structs import replace

from monitor.engine.engine import Engine
from monitor.model.alert import BranchName
from monitor.model.policy import Mute, Policy, Scope
from tests.engine.histories import NOW, alerts_of, brief, case, history

LEFTOVER = "A fork; A write k a; A abort"
FAMILY = "A fork; A2 fork parent=A; s/B fork; s/B2 fork parent=B; other fork; s/bystander fork"


def frontier(alert):
    return {f"{name.run}/{name.branch}" for name in alert.invalidate}


def test_the_whole_alert():
    events = case("pruned-file")
    (alert,) = alerts_of(events)
    assert (alert.event_class, alert.severity) == ("byzantine_rollback", "critical")
    run = "pruned-file"
    assert (alert.culprit_run, alert.victim_run, alert.keys) == (run, run, ["plan.md"])
    assert alert.invalidate == [BranchName(run, "B2"), BranchName(run, "B1")]
    assert (alert.retry_safe, alert.detected_at, alert.evidence) == (False, NOW, events)
    assert alert.summary == (
        'The rollback of branch "B1" erased what branch "B2" had written to "plan.md"; '
        "do not retry, invalidate both branches and put the write back."
    )
    assert len(alert.id) <= 40


def test_the_frontier_follows_the_action():
    (read,) = alerts_of(
        history(f"{FAMILY}; A write k a; s/B read k; A undo k; A abort; s/B commit")
    )
    assert (frontier(read), read.retry_safe) == ({"s/B", "s/B2"}, True)
    wipe = f"{FAMILY}; s/B write k b generation=7; s/B commit; A restore generation=%d; A abort"
    (subtree,) = alerts_of(history(wipe % 6))
    assert frontier(subtree) == {"s/B", "s/B2", "r/A", "r/A2"}
    (tree,) = alerts_of(history(wipe % 7))
    assert frontier(tree) == {"s/B", "s/B2", "r/A", "r/A2", "r/other"}


def test_many_keys_are_one_alert():
    writes = "; ".join(f"A write k{n:02} a" for n in range(30))
    (alert,) = alerts_of(history(f"{writes}; A abort"))
    assert (alert.keys, alert.key_count) == ([f"k{n:02}" for n in range(20)], 30)
    assert '"k00" and 29 more keys' in alert.summary


def test_a_key_found_later_does_not_send_it_again():
    alerts = alerts_of(history("A abort; A write j a; A write k a; - read j; - read k"))
    assert brief(alerts) == ["residue_read A", "zombie_write A"]


def test_a_reused_run_name_gives_a_new_id_with_or_without_seq():
    events = history(f"{LEFTOVER}; {LEFTOVER}")
    for variant in (events, [replace(event, seq=None) for event in events]):
        first, second = alerts_of(variant)
        assert first.id != second.id
        assert first.incident == second.incident


def test_an_incident_spans_namespaces():
    here, there = alerts_of(history(LEFTOVER, "here") + history(LEFTOVER, "there"))
    (other_run,) = alerts_of(history(LEFTOVER.replace("A ", "s/A ")))
    assert here.id != there.id
    assert here.incident == there.incident != other_run.incident


def test_labels_reach_the_alert_and_the_culprits_win():
    events = history("A fork; B fork; A write k a; B read k; A undo k; A abort; B commit")
    events[0] = replace(events[0], labels={"team": "a"})
    events[3] = replace(events[3], labels={"team": "b", "trace": "t"})
    assert alerts_of(events)[0].labels == {"team": "a", "trace": "t"}


def test_names_stay_text_in_the_summary():
    name = "{victim}\x1b[2J\n‮" + "x" * 500
    (alert,) = alerts_of([replace(event, branch=name) for event in history(LEFTOVER)])
    assert alert.culprit == name
    assert alert.summary.isprintable()
    assert '"{victim}\\x1b[2J\\n\\u202ex' in alert.summary
    assert len(alert.summary) < 200


def test_a_mute_hides_only_its_keys_and_counts_them():
    mute = Mute(namespace="n*", key="tmp/*", rules=frozenset({"incomplete_undo"}), reason="scratch")
    events = history("A write tmp/1 a; A write tmp/2 a; A write k a; A abort")
    engine = Engine(policy=Policy((mute,)))
    assert [alert.keys for alert in alerts_of(events, engine)] == [["k"]]
    assert engine.stats.muted == {"incomplete_undo": 1}
    expired = Engine(policy=Policy((replace(mute, until=NOW),)))
    assert [alert.key_count for alert in alerts_of(events, expired)] == [3]


def test_in_an_evictable_cache_only_absence_is_forgiven():
    def judged(text):
        return brief(alerts_of(history(text), Engine(policy=Policy(evictable=(Scope(key="c/*"),)))))

    evicts = "- write KEY v; A write KEY a; A undo KEY ''; A abort"
    assert judged(evicts.replace("KEY", "c/1")) == []
    assert judged(evicts.replace("KEY", "k")) == ["orphaned_effect A"]
    assert judged("A write c/1 a before=v; B read c/1 ''; A commit; B commit") == []
    assert judged("A write c/1 a; A abort") == ["incomplete_undo A"]


READ = "A write k a before=v; B read k a"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (f"{READ}; A undo k; A abort; B commit", {"safe"}),
        (f"{READ}; A abort; B commit", {"after_repair"}),
        ("A write k a; A abort; B read k; B commit", {"after_repair"}),
        (f"{READ}; B write pay x irreversible; A undo k; A abort; B commit", {"never"}),
        ("A write pay x irreversible; A abort", {"never"}),
        ("A write pay x irreversible; A abort count=5", {"unknown"}),
        ("A fork; - write k o; A restore; A abort", {"never"}),
    ],
)
def test_the_advice_on_retrying(text, advice):
    alerts = alerts_of(history(text))
    assert {alert.retry for alert in alerts} == advice
    assert {alert.retry_safe for alert in alerts} == {advice == {"safe"}}


def test_two_runs_of_one_name_are_two_incidents():
    def incident(namespace, run_id):
        (alert,) = alerts_of(history(LEFTOVER.replace("fork", f"fork run_id={run_id}"), namespace))
        return alert.incident

    assert incident("here", "one") == incident("there", "one") != incident("there", "two")
