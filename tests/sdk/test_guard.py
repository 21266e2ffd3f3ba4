import pickle

import pytest

from monitor import (
    ABSENT,
    ByzantineRollbackViolation,
    RollbackContaminationError,
    RollbackDivergenceError,
    SpeculativeSiblingDivergence,
    Watch,
)
from monitor.model.alert import BranchName
from monitor.model.policy import Mute, Policy
from monitor.sdk.guard.checks import Draft
from monitor.settings import Settings
from tests.sdk.support import Taped


def quote_on_a_discount(watch):
    prices, run = watch.mapping("prices", {"price": 100}), watch.run("task-7")
    a, b = run.branch("a"), run.branch("b")
    with b:
        prices["price"] = 1
    with a:
        assert prices["price"] * 3 == 3
    return a, b


class Journaled:
    """A store whose undo puts the old value back, whatever has happened since."""

    def __init__(self, watch, **data):
        self.data = data
        self.report = watch.namespace("store", read_back=lambda key: data.get(key, ABSENT))

    def put(self, branch, key, value, **options):
        old = self.data.get(key, ABSENT)
        self.data[key] = value
        options.setdefault("undo", lambda: self.set(options.get("journal_key", key), old))
        with branch:
            self.report.write(key, value, before=old, **options)

    def set(self, key, value):
        self.data[key] = value
        if value is ABSENT:
            del self.data[key]


def test_a_commit_on_a_losers_write_is_refused_with_the_alert():
    watch = Watch()
    prices = watch.mapping("prices", {"price": 100})
    with pytest.raises(RollbackContaminationError) as caught, watch.run("task-7") as run:
        a, b = run.branch("a"), run.branch("b")
        with b:
            prices["price"] = 1
        with a:
            prices["price"] * 3
        b.rollback()
        a.commit()
    alert = caught.value.alert
    assert (alert.rule, alert.culprit, alert.victim) == ("contaminated_read", "b", "a")
    assert caught.value.retry_safe
    assert pickle.loads(pickle.dumps(caught.value)).alert == alert
    assert (prices["price"], watch.alerts) == (100, [])


def test_a_commit_waits_for_an_undecided_writer(watch):
    a, b = quote_on_a_discount(watch)
    with watch.refuses(RollbackContaminationError, "contaminated_read") as caught:
        a.commit()
    assert "undecided" in str(caught.value)
    b.commit()
    a.commit()
    assert watch.verdicts() == []


def test_branches_that_read_each_other_commit_as_a_set(watch):
    data, run = watch.mapping("m"), watch.run()
    a, b = run.branch("a"), run.branch("b")
    with a:
        data["a"] = 1
    with b:
        data["b"] = data["a"]
    with a:
        data["b"]
    with watch.refuses(RollbackContaminationError, "contaminated_read"):
        b.commit()
    run.commit(a, b)
    assert watch.verdicts() == []


def test_a_turn_may_read_the_turn_before_but_not_another_chats(watch):
    data, chat = watch.mapping("m"), watch.run().branch("chat")
    for turn in (chat.branch("1"), chat.branch("2")):
        with turn:
            data["n"] = data.get("n", 0) + 1
        turn.commit()
    with watch.run().branch("other") as other:
        data["n"]
    with watch.refuses(RollbackContaminationError, "contaminated_read"):
        other.commit()
    chat.commit()
    other.commit()
    assert watch.verdicts() == []


def test_a_parent_cannot_commit_on_a_turn_that_read_a_rewound_one(watch):
    data, chat = watch.mapping("m"), watch.run().branch("chat")
    first, second = chat.branch("1"), chat.branch("2")
    with first:
        data["k"] = 1
    first.commit()
    with second:
        data["k"]
    second.commit()
    first.rollback()
    with watch.refuses(RollbackContaminationError, "contaminated_read"):
        chat.commit()


def test_a_judge_may_read_its_candidates(watch):
    data, judge = watch.mapping("m"), watch.run().branch("judge")
    with judge.branch("candidate") as candidate:
        data["k"] = 1
    with judge:
        data["k"]
    candidate.rollback()
    judge.commit()
    assert watch.verdicts() == []


def test_a_commit_on_residue_is_refused(watch):
    data = watch.mapping("m")
    with watch.run().branch("loser") as loser:
        data["k"] = 1
    loser.abort()
    with watch.run().branch("later") as later:
        data["k"]
    with watch.refuses(RollbackContaminationError, "residue_read"):
        later.commit()


@pytest.mark.parametrize("sibling_committed", [True, False])
def test_a_restore_that_would_erase_a_sibling_is_refused(watch, sibling_committed):
    store, run = watch.namespace("files"), watch.run("r")
    a, b = run.branch("a"), run.branch("b")
    with b:
        store.fork()
    with a:
        store.write("k", 1, before=ABSENT)
    if sibling_committed:
        a.commit()
    refused = watch.refuses(ByzantineRollbackViolation, "orphaned_effect")
    with refused as caught, b, store.restoring():
        pytest.fail("the restore went ahead")
    assert BranchName("r", "b") in caught.value.invalidate
    assert not caught.value.retry_safe


def test_a_restore_may_erase_those_that_go_with_it(watch):
    store, run = watch.namespace("files"), watch.run()
    a, b = run.branch("a"), run.branch("b")
    with b:
        store.fork()
    with a:
        store.write("k", 1, before=ABSENT)
    with b, store.restoring(together_with=[a]):
        pass
    run.rollback(a, b)
    assert watch.verdicts() == []


def test_after_an_unguarded_erasure_there_is_no_retry(watch):
    store, run = watch.namespace("files"), watch.run()
    a, b = run.branch("a"), run.branch("b")
    with b:
        store.fork()
    with a:
        store.write("k", 1, before=ABSENT)
    a.commit()
    with b:
        store.restore()
    b.abort()
    with watch.refuses(ByzantineRollbackViolation, "retry_after_violation"):
        run.branch("again", retry_of=b)


def test_undos_out_of_order_are_refused_and_a_set_goes_in_reverse(watch):
    store, run = Journaled(watch, k=0), watch.run()
    a, b = run.branch("a"), run.branch("b")
    store.put(a, "k", 1)
    store.put(b, "k", 2)
    store.put(a, "k", 3)
    with watch.refuses(ByzantineRollbackViolation, "orphaned_effect"):
        a.rollback()
    assert store.data == {"k": 3}
    run.rollback(a, b)
    assert (store.data, watch.verdicts()) == ({"k": 0}, [])


def test_an_undo_that_would_bring_back_a_loser_is_refused(watch):
    store, run = Journaled(watch, k=0), watch.run()
    a, b = run.branch("a"), run.branch("b")
    store.put(a, "k", 1)
    store.put(b, "k", 2)
    with a:
        store.report.undo("k")
    a.abort()
    with watch.refuses(RollbackDivergenceError, "undo_order"):
        b.rollback()
    with watch.refuses(RollbackDivergenceError, "undo_order"), b, store.report.undoing("k", 1):
        pytest.fail("the undo went ahead")


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"journal_key": "other"}, "journal_key_drift"),
        ({"undo": None}, "incomplete_undo"),
        ({"undo": None, "irreversible": True}, "irreversible_effect"),
    ],
)
def test_a_rollback_that_would_leave_something_is_refused_until_it_is_mended(watch, options, rule):
    store, branch = Journaled(watch), watch.run().branch("a")
    store.put(branch, "k", 1, **options)
    with watch.refuses(RollbackDivergenceError, rule):
        branch.rollback()
    with branch, store.report.undoing("k", ABSENT):
        store.set("k", ABSENT)
    branch.rollback()
    assert watch.verdicts() == []


@pytest.mark.parametrize("undo", [lambda: None, lambda: 1 / 0], ids=["does nothing", "raises"])
def test_an_undo_that_does_not_work_is_found_out(watch, undo):
    store, branch = Journaled(watch), watch.run().branch("a")
    store.put(branch, "fine", 1)
    store.put(branch, "k", 1, undo=undo)
    with pytest.raises(RollbackDivergenceError, match="did not work") as caught:
        branch.rollback()
    assert (caught.value.alert.keys, store.data, branch.state) == (["k"], {"k": 1}, "open")


def test_the_end_of_a_run_undoes_what_is_safe_and_reports_the_rest(watch):
    store = Journaled(watch, k=0)
    with pytest.raises(ByzantineRollbackViolation), watch.run() as run:
        a, b = run.branch("a"), run.branch("b")
        store.put(b, "k", 1)
        store.put(b, "own", 1)
        store.put(b, "no undo", 1, undo=None)
        store.put(a, "k", 2)
        a.commit()
    assert (store.data, b.state) == ({"k": 2, "no undo": 1}, "lost")
    assert watch.verdicts() == ["incomplete_undo"]


def test_the_end_of_a_run_does_not_hide_the_agents_own_error(watch):
    with pytest.raises(KeyError), watch.run() as run:
        Journaled(watch).put(run.branch(), "k", 1, undo=None)
        raise KeyError


def test_a_generation_that_goes_back_is_refused(watch):
    store, run = watch.namespace("n"), watch.run()
    with run.branch("a") as a:
        store.write("k", 1, generation=5)
    with watch.refuses(ByzantineRollbackViolation, "generation_regression"):
        a.commit(generation=4)


def crossed_barrier(watch):
    log, run = watch.namespace("log"), watch.run()
    a, b = run.branch("a"), run.branch("b")
    with b:
        log.advance("offset", 1)
    return log, a, b


def test_a_losers_advance_needs_a_replay_even_where_the_winner_never_went(watch):
    log, a, b = crossed_barrier(watch)
    b.rollback()
    with watch.refuses(SpeculativeSiblingDivergence, "barrier_breach"):
        a.commit()
    with a:
        log.replay("state", "state")
    a.commit()
    assert watch.verdicts() == []


def test_the_replay_is_still_owed_when_the_winner_commits_first(watch):
    _, a, b = crossed_barrier(watch)
    a.commit()
    with watch.refuses(SpeculativeSiblingDivergence, "barrier_breach"):
        b.rollback()


@pytest.mark.parametrize("states", [("one", "another"), ("one",)], ids=["differs", "failed"])
def test_after_a_bad_replay_the_run_cannot_commit(watch, states):
    log, a, b = crossed_barrier(watch)
    b.rollback()
    with a:
        log.replay(*states)
    with watch.refuses(SpeculativeSiblingDivergence, "replay_divergence"):
        a.commit()


def test_outcomes_are_final_and_can_be_repeated(watch):
    a, b = quote_on_a_discount(watch)
    for _ in range(2):
        b.commit()
        a.rollback()
    for wrong in (a.commit, b.rollback):
        with pytest.raises(RuntimeError):
            wrong()
    assert watch.verdicts() == []


def test_force_goes_ahead_and_raises_the_alert(watch):
    a, b = quote_on_a_discount(watch)
    b.rollback()
    a.commit(force=True)
    assert [alert.rule for alert in watch.alerts] == watch.verdicts() == ["contaminated_read"]


def test_observing_reports_and_never_raises(observer):
    a, b = quote_on_a_discount(observer)
    Journaled(observer).put(b, "k", 1, undo=None)
    a.commit()
    b.rollback()
    b.commit()
    rules = {"contaminated_read", "incomplete_undo", "conflicting_outcome"}
    assert {alert.rule for alert in observer.alerts} == set(observer.verdicts()) == rules


@pytest.mark.parametrize("decided", [True, False])
def test_the_guard_reads_the_policy_file(tmp_path, monkeypatch, decided):
    config = tmp_path / "rollwatch.toml"
    config.write_text("""
        [[mute]]
        namespace = "pri*"
        key = "price"
        rules = ["contaminated_read"]
        reason = "quotes are advisory"
    """)
    monkeypatch.setenv("ROLLWATCH_CONFIG", str(config))
    watch = Taped()
    a, b = quote_on_a_discount(watch)
    if decided:
        b.rollback()
    a.commit()
    b.rollback()
    assert (watch.alerts, watch.muted) == ([], {"contaminated_read": 1})


def test_a_mute_that_has_expired_refuses_again():
    mute = Mute(rules=frozenset({"contaminated_read"}), reason="for a while", until=1.0)
    watch = Taped(settings=Settings(policy=Policy((mute,))))
    with pytest.raises(RollbackContaminationError):
        quote_on_a_discount(watch)[0].commit()


def test_an_evictable_cache_may_be_wiped(tmp_path, monkeypatch):
    config = tmp_path / "rollwatch.toml"
    config.write_text('[[evictable]]\nnamespace = "store"\n')
    monkeypatch.setenv("ROLLWATCH_CONFIG", str(config))
    watch = Taped()
    store, run = Journaled(watch), watch.run()
    a, b = run.branch("a"), run.branch("b")
    store.put(b, "k", 1)
    store.put(a, "k", 2)
    a.commit()
    with b, watch.namespace("store").undoing("k", ABSENT):
        del store.data["k"]
    b.abort()
    assert (store.data, watch.alerts) == ({}, [])


@pytest.mark.parametrize(
    ("fate", "op", "rules"),
    [
        (None, "abort", ["interrupted_effect"]),
        ("rejected", "abort", ["irreversible_effect"]),
        (None, "commit", []),
        ("interrupted", "commit", ["interrupted_effect"]),
    ],
)
def test_the_guard_foresees_the_fate_of_effects_that_is_then_reported(watch, a, fate, op, rules):
    a.is_discovered, a.effects_fate = True, fate
    with a, watch.effect("charge/7"):
        pass
    draft = Draft(watch._core)
    draft.end([a], op)
    foreseen = [alert.rule for alert in draft.alerts()]
    watch._core.end(a, op)
    assert foreseen == watch.verdicts() == rules


def test_a_write_that_lands_during_a_rollback_has_it_judged_again(watch, a):
    store = watch.namespace("n", private=True)
    with a:
        store.write("k", 1, before=0, undo=a.wrap(lambda: store.write("j", 1, before=0)))
    with pytest.raises(RollbackDivergenceError, match="did not work"):
        a.rollback()
    assert a.is_open
