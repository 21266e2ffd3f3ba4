"""Small histories, whose plans are model-labelled."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from monitor import trace
from monitor.engine.rules.spread import SPREAD_RULES
from monitor.incidents.plan import make_plan
from monitor.incidents.worse_news import worse_news
from monitor.present.plan import checklist, under_plan
from tests.engine.histories import NOW, alerts_of, case, history
from tests.incidents.plans import CHARGE, DIRTY, INVOICE, plans_now, plans_of

REPLY = """dropped fork; dropped read balance 50; dropped write balance 45 before=50
    again fork; again read balance 45; again write balance 40 before=45; again commit
    dropped abort"""


def lists(plan):
    return {
        name: [getattr(each, "key", each.branch) for each in step.left]
        for name, step in plan.steps.items()
        if step.left
    }


def test_a_charge_two_hops_away_makes_it_never_and_is_no_key_to_repair():
    [plan] = plans_of([*INVOICE, *CHARGE])
    assert [alert.retry for alert in alerts_of([*INVOICE, *CHARGE])] == ["safe"]
    assert plan.retry == "never"
    assert lists(plan) == {"compensate": ["charge"], "repair": ["invoice"], "run_again": ["A", "C"]}
    assert "Only then, run again:" in checklist(plan)


def test_the_advice_gets_better_with_each_step_until_it_is_repaired():
    events = [*INVOICE, *CHARGE]
    alerts, advice = alerts_of(events), []
    steps = [
        ("pay/C undo charge", "payments"),
        ("- write invoice ''", "billing"),
        ("A2 fork retry_of=A; A2 commit; pay/C2 fork retry_of=C; pay/C2 commit", "billing"),
    ]
    for number, (text, namespace) in enumerate(steps, 1):
        events += history(text, namespace, 100 * number)
        advice += [plan.advice for plan in plans_now(alerts, events)]
    assert [each.split()[0] for each in advice] == ["Repair", "A", "Repaired:"]
    assert advice[1] == "A retry is safe."


def test_a_stored_result_that_a_retry_would_build_on_is_repaired_first():
    [plan] = plans_of(REPLY)
    assert (plan.retry, plan.repair.left[0].put_back) == ("after_repair", "50")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pruned-file", {"repair": ["plan.md"], "discard": ["B2"]}),
        ("pruned-file-retried", {"repair": ["plan.md"], "discard": ["B3", "B2"]}),
    ],
)
def test_an_erased_write_is_put_back_and_nothing_is_run_again(name, expected):
    [plan] = plans_of(events := case(name))
    assert (plan.retry, lists(plan), plan.repair.left[0].put_back) == ("never", expected, "edited")
    assert "Discard; do not retry:" in checklist(plan) and "un again" not in checklist(plan)
    [after] = plans_now(alerts_of(events), events + history("- write plan.md edited", name, 50))
    assert (after.repaired, after.retry) == (True, "never")


def test_what_no_event_can_show_repaired_is_never_called_so():
    [plan] = plans_of(case("position-taken-twice"))
    assert (plan.repaired, list(lists(plan))) == (False, ["discard"])
    [plan] = plans_of(case("read-between-commit-and-rollback"))  # an outsider was misled
    assert (plan.repaired, lists(plan)) == (False, {})


@pytest.mark.parametrize(
    ("calls", "retry", "expected"),
    [
        (
            "A write pay p irreversible status=sent; A write pay p irreversible status=done",
            "never",
            1,
        ),
        ("A write pay p irreversible status=sent", "never", 1),
        (
            "A write pay p irreversible status=sent; A write pay p irreversible status=failed",
            "safe",
            0,
        ),
        ("A write pay p irreversible; A undo pay", "safe", 0),
    ],
)
def test_a_call_is_one_effect_unless_it_failed(calls, retry, expected):
    [plan] = plans_of(f"{DIRTY}; {calls}; A commit")
    assert (plan.retry, len(plan.compensate.left)) == (retry, expected)
    assert ("find out whether it happened" in checklist(plan)) == calls.endswith("sent")


def test_an_earlier_effect_forbids_a_retry_unless_it_has_an_idempotency_key():
    def retry(fields):
        return plans_of(
            f"A write pay p irreversible {fields}; {DIRTY}; A commit".replace("A fork;", "")
        )

    assert retry("")[0].retry == "never"
    assert retry("idempotency_key=k")[0].compensate.left == []


def test_a_call_that_was_only_discovered_makes_it_unknown_and_no_worse():
    charge = [replace(each, discovered=each.irreversible) for each in CHARGE]
    [plan] = plans_of([*INVOICE, *charge])
    assert plan.compensate.left == [] and "may be irreversible" in checklist(plan)
    assert plan.retry == "unknown"


def test_a_repeat_is_to_be_compensated_and_forbids_a_retry_even_then():
    events = case(name := "both-executions-finish")
    [plan] = plans_of(events)
    [extra] = plan.compensate.left
    undo = history(f"{extra.run}/{extra.branch} undo {extra.key}", name, 50)
    [after] = plans_now(alerts_of(events), events + undo)
    assert (after.repaired, after.retry) == (True, "never")
    [partly] = plans_now(
        alerts_of(events), [each for each in events if each.branch != extra.branch]
    )
    assert "do not show 1 of its alerts" in checklist(partly)


def test_safe_needs_a_whole_fresh_trace_of_every_alert():
    events = history(f"{DIRTY}; A commit")
    [alert], [plan] = alerts_of(events), plans_of(events)
    assert (alert.retry, plan.retry) == ("safe", "safe")
    others = [
        make_plan([alert], None),
        make_plan([alert], plan.trace, is_stale=True),
        make_plan([alert, replace(alert, id="newer")], plan.trace),
        make_plan([alert], replace(plan.trace, missing=["It stopped."])),
        *plans_now([alert], []),
    ]
    assert {each.retry for each in others} == {"unknown"}


def test_worse_news_is_raised_once_and_only_when_no_alert_has_said_it():
    def news(events, *more):
        alerts = [*alerts_of(events), *more]
        return worse_news(plans_now(alerts, events)[0], alerts, NOW)

    assert news(history(f"{DIRTY}; A commit")) == news(case("loser-sent-email")) == []
    assert news(history(f"{DIRTY}; A write pay p irreversible; A commit")) == []
    [stored] = news(INVOICE)
    [paid] = news([*INVOICE, *CHARGE], stored)
    assert {stored.rule, paid.rule} == SPREAD_RULES
    assert (stored.retry, paid.retry, paid.victim, paid.keys) == (
        "after_repair",
        "never",
        "C",
        ["charge"],
    )
    assert news([*INVOICE, *CHARGE], stored, paid) == []
    assert plans_now([paid], [])[0].retry == "never"


def test_a_trace_knows_nothing_of_incidents():
    for path in Path(trace.__file__).parent.glob("*.py"):
        assert "monitor.incidents" not in path.read_text(), path


STOCK = f"A read stock 10; A write stock 9 before=10; {DIRTY.replace('A fork;', '')}; A commit"


def plan_after(text):
    [plan] = plans_now(alerts_of(history(STOCK)), history(f"{STOCK}; {text}"))
    return plan


def test_a_retry_that_came_before_the_repair_leaves_the_key_to_repair():
    retry = "A2 fork retry_of=A; A2 read stock 9; A2 write stock 8 before=9; A2 commit"
    plan = plan_after(retry)
    assert (plan.repaired, lists(plan)) == (False, {"repair": ["stock"]})
    assert 'again by the retry of r/A; put back "8", without the change by r/A' in checklist(plan)
    assert plan_after(f"{retry}; - write stock 9").repaired


@pytest.mark.parametrize("work", ["", "A2 read stock 9; A2 write stock 9 before=9;"])
def test_a_retry_that_did_not_change_the_key_again_needs_no_repair(work):
    assert plan_after(f"A2 fork retry_of=A; {work} A2 commit").repaired


@pytest.mark.parametrize(
    ("outsider", "retry"),
    [
        ("- read stock 9 source=p; - write stock 14 before=9 source=p", "after_repair"),
        ("- read stock 9 source=p; - write stock 10 before=9 source=p", "safe"),
        ("- read stock 9 source=q; - write stock 14 before=9 source=p", "safe"),
        ("- read stock 9 source=p; - write stock 14 source=p; - write stock 15 source=p", "safe"),
    ],
)
def test_an_outsider_who_adds_to_a_counter_has_not_repaired_it(outsider, retry):
    plan = plan_after(outsider)
    assert plan.retry == retry
    remedy = 'put back "14", without the change by r/A; if an outsider'
    assert (remedy in checklist(plan)) == (retry == "after_repair")


def test_an_outsider_who_builds_on_a_bad_value_does_not_make_a_retry_safe():
    added = f"{REPLY}; - read balance 40 source=p; - write balance 45 before=40 source=p"
    [plan] = plans_of(added)
    assert plan.retry == "unknown" and "may still be wrong" in checklist(plan)
    assert plans_of(f"{added}; - write balance 55")[0].retry == "safe"


@pytest.mark.parametrize("key", ["charge", "a; b", '5" disk'])
def test_an_alert_gives_no_order_that_the_plan_has_overtaken(key):
    *events, undo = (
        replace(each, key=each.key and key)
        for each in history("L fork; L write k c irreversible; L abort; L undo k")
    )
    [alert], [plan] = alerts_of(events), plans_of(events)
    assert under_plan(plan, alert) == alert
    [after] = plans_now([alert], [*events, undo])
    assert under_plan(after, alert).summary == alert.summary.replace(
        "; compensate it, and do not retry", ""
    )
