"""What the plan and a page say to do about a deed."""

import pytest

from monitor.incidents.plan import make_plan
from monitor.present.plan import checklist, task_name
from monitor.trace.spread import trace
from tests.effects.histories import calls
from tests.engine.histories import alerts_of

B, C = "B fork retry_of=A;", "C fork retry_of=B;"


def plan_for(text):
    events = calls(text)
    (found,) = trace(events)
    return make_plan(alerts_of(events), found)


@pytest.mark.parametrize(
    ("text", "branch", "how"),
    [
        ("A sends; A abort", "A", "maybe_left"),
        (f"A sends; A abort; {B} B pays; B commit", "A", "maybe_repeated"),
        (f"A sends; A commit; {B} B sends; B commit", "A", "maybe_repeated"),
        ("A pays; A pays; A commit", "A", "maybe_repeated"),
    ],
)
def test_an_unverified_effect_is_a_question_for_the_receiver(text, branch, how):
    plan = plan_for(text)
    assert [(each.branch, each.how) for each in plan.compensate.left] == [(branch, how)]
    assert (plan.retry, plan.repaired) == ("unknown", False)
    assert "Ask the receiver" in checklist(plan)
    assert "cannot be traced" not in checklist(plan)
    assert task_name(plan.compensate.left[0]).endswith("if confirmed)")


def test_a_proven_repeat_stays_proven_beside_a_doubt_and_each_call_has_its_own_name():
    plan = plan_for(f"A pays; A abort; {B} B sends; B abort; {C} C pays; C commit")
    assert plan.retry == "never"
    first, second = map(task_name, plan.compensate.left)
    assert first.endswith("/A)") and second.endswith("/B, if confirmed)")


def test_the_plan_spares_the_effect_that_a_retry_keeps():
    plan = plan_for(f"A pays; A abort; {B} B pays; B abort; {C} C keeps; C commit")
    assert [each.branch for each in plan.compensate.left] == ["A"]
