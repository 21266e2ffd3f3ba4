"""The plan is carried out on the stores, from its public JSON and from nothing else."""

from collections import Counter

import pytest
from msgspec.structs import replace

from monitor.demo.fleet import run_fleet
from monitor.incidents.discard import discards
from monitor.incidents.plan_json import plan_to_dict
from monitor.model.event import Event
from monitor.present.plan import checklist
from tests.engine.histories import alerts_of
from tests.incidents.jobs import Trial
from tests.incidents.plans import plans_now, plans_of

OPERATOR = (None, None)


def carry_out(trial, plans, leave_out=None):
    world = trial.world

    def tasks(step):
        return [
            task for plan in plans for task in plan[step] if leave_out not in (step, task["how"])
        ]

    for run, branch, key in {(t["run"], t["branch"], t["key"]) for t in tasks("compensate")}:
        world.bank = [charge for charge in world.bank if charge[:3] != (run, branch, key)]
        world.emit((run, branch), "payments", "undo", key=key)
    for task in tasks("repair"):
        place = (task["namespace"], task["key"])
        value = int(task["put_back"]) if task["put_back"] else None
        shares = [world.share((t["run"], t["branch"]), place, value) for t in task["take_out"]]
        world.write(OPERATOR, place, value and value - sum(shares))
    afresh = [task for task in tasks("discard") if task["how"] != "invalidated"]
    in_turn = sorted([*tasks("run_again"), *afresh], key=lambda task: task["turn"])
    jobs = list(dict.fromkeys(trial.jobs[task["run"], task["branch"]] for task in in_turn))
    if len(plans) > 1:  # no plan orders another's branches
        jobs.sort(key=list(trial.jobs.values()).index)
    discarded = {trial.jobs[task["run"], task["branch"]] for task in afresh}
    for job in jobs:
        if not set(job.line()[1:]) & set(jobs):
            world.run(job, retry=job not in discarded, afresh=job in discarded)


def check(seeds, one_incident):
    met = Counter()
    for seed in seeds:
        trial = Trial(seed, one_incident)
        events = trial.world.events
        plans = [plan_to_dict(plan) for plan in plans_of(events)]
        before = alerts_of(events)
        for plan in plans:
            steps = ("compensate", "repair", "discard", "run_again")
            met.update(f"{step} {task['how']}" for step in steps for task in plan[step])
            met.update("take out" for task in plan["repair"] if task["take_out"])
            met[plan["retry"]] += 1
        carry_out(trial, plans)
        assert trial.world.state == trial.right.state, seed
        said = (event for plan in plans_now(before, events) for event in discards(plan, "on-call"))
        events += [replace(event, seq=seq) for seq, event in enumerate(said, len(events))]
        after = [alert for alert in alerts_of(events) if alert.event_class != "hazard"]
        assert {alert.id for alert in after} <= {alert.id for alert in before}, seed
        assert all(plan.repaired for plan in plans_now(before, events)), seed
    return met


@pytest.mark.parametrize("one_incident", [True, False])
def test_carried_out_it_is_as_if_the_losers_had_never_run_and_no_alert_is_new(one_incident):
    met = check(range(150), one_incident)
    assert met.keys() >= {
        *(f"compensate {how}" for how in ("leftover", "derived", "earlier")),
        *(f"repair {how}" for how in ("leftover", "erased", "derived", "earlier")),
        *(f"run_again {how}" for how in ("read", "forked", "returned")),
        *("discard invalidated", "discard read", "take out", "after_repair", "never"),
    }


@pytest.mark.chaos
@pytest.mark.parametrize("one_incident", [True, False])
def test_on_many_more_histories(one_incident):
    check(range(150, 2500), one_incident)


@pytest.mark.parametrize("part", ["compensate", "repair", "run_again", "earlier", "returned"])
def test_each_part_of_the_plan_is_needed(part):
    def ends_wrong(seed):
        trial = Trial(seed, True)
        carry_out(trial, list(map(plan_to_dict, plans_of(trial.world.events))), leave_out=part)
        return trial.world.state != trial.right.state

    assert any(map(ends_wrong, range(150)))


def test_the_demos_incidents_end_repaired_by_events_that_a_person_could_type():
    outcomes = list(run_fleet())
    events = [event for outcome in outcomes for event in outcome.events]
    alerts = alerts_of(events)
    for plan in map(plan_to_dict, plans_now(alerts, events)):
        for task in plan["compensate"]:
            events.append(
                Event(task["namespace"], "undo", task["run"], task["branch"], key=task["key"])
            )
        for task in plan["repair"]:
            events.append(
                Event(task["namespace"], "write", key=task["key"], digest=task["put_back"])
            )
        for task in plan["run_again"]:
            retry = (events[0].namespace, task["run"], "again")
            events.append(Event(retry[0], "fork", *retry[1:], retry_of=task["branch"]))
            events.append(Event(retry[0], "commit", *retry[1:]))
    plans = plans_now(alerts, events)
    assert len(plans) >= 4 and all(plan.repaired for plan in plans), list(map(checklist, plans))
    assert {alert.id for alert in alerts_of(events)} <= {alert.id for alert in alerts}


@pytest.mark.parametrize("seed", [97, 114, 301, 397])
def test_evidence_shows_no_leftover_that_another_loser_had_covered(seed):
    alerts = alerts_of(Trial(seed, True).world.events)
    raised = {(each.rule, each.culprit) for each in alerts}
    for alert in alerts:
        again = alerts_of(alert.evidence)
        assert {(a.rule, a.culprit) for a in again if a.rule == "incomplete_undo"} <= raised
