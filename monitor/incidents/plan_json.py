"""A plan and its trace, in the public formats of docs/events.md."""

from collections.abc import Iterable, Sequence
from typing import Any

from monitor.incidents.json_types import (
    AdviceJson,
    BatchOutcomeJson,
    BranchNameJson,
    BranchTaskJson,
    HarmedBranchJson,
    HarmedKeyJson,
    HarmJson,
    KeyNameJson,
    KeyTaskJson,
    PlanJson,
    StandingJson,
    TraceJson,
)
from monitor.incidents.plan import Plan, gravity_of
from monitor.incidents.state import AlertFacts, Change, State, standing
from monitor.model.alert import BranchName
from monitor.trace.result import Harmed, HarmedBranch, HarmedKey, Trace

MAX_PATH = 41  # 20 hops. Whole paths along one long chain would be quadratic.


def incident_to_dict(
    incident: str, changes: Sequence[Change], alerts: Sequence[AlertFacts], plan: Plan
) -> StandingJson:
    state, change, reopened = standing(changes, alerts)
    times = [alert.detected_at for alert in alerts]
    return {
        "incident": incident,
        "state": state,
        "reopened": reopened,
        "at": change.at if change else None,
        "by": change.by if change else None,
        "note": change.note if change else None,
        **_advice(plan),
        "to_do": {
            "compensate": len(plan.compensate.left),
            "repair": len(plan.repair.left),
            "discard": len(plan.discard.left),
            "run_again": len(plan.run_again.left),
        },
        "alerts": len(alerts),
        "first_detected_at": min(times),
        "last_detected_at": max(times),
    }


def plan_to_dict(plan: Plan) -> PlanJson:
    return {
        **_advice(plan),
        "compensate": list(map(_key_task, plan.compensate.left)),
        "repair": list(map(_key_task, plan.repair.left)),
        "discard": list(map(_branch_task, plan.discard.left)),
        "run_again": list(map(_branch_task, plan.run_again.left)),
    }


def batch_to_dict(plans: Sequence[Plan], state: State, changed: bool) -> BatchOutcomeJson:
    """A change to many incidents, or a look at what it would change."""
    gravest = max(plans, key=gravity_of, default=None)
    return {
        "count": len(plans),
        "retry": gravest.retry if gravest else None,
        "repaired": sum(plan.repaired for plan in plans),
        "state": state,
        "changed": changed,
    }


def trace_to_dict(plan: Plan) -> TraceJson:
    """The plan must have a trace."""
    trace = plan.trace
    assert trace is not None

    def keys(items: Iterable[HarmedKey]) -> list[HarmedKeyJson]:
        return [{**_key_name(each), **_harm(trace, each)} for each in items]

    def branches(items: Iterable[HarmedBranch]) -> list[HarmedBranchJson]:
        return [
            {**_branch_name(each), **_harm(trace, each), "irreversible": each.irreversible}
            for each in items
        ]

    readers = [each for each in trace.branches if not each.repaired and not _is_ordered(each)]
    return {
        "incident": trace.incident,
        "plan": plan_to_dict(plan),
        "branches": branches(each for each in readers if not each.undecided),
        "keys": keys(plan.repair.left),
        "effects": keys(plan.compensate.left),
        "complete": trace.complete,
        "missing": trace.missing,
        "undecided": branches(each for each in readers if each.undecided),
        "invalidated": branches(b for b in trace.branches if not b.repaired and _is_ordered(b)),
        "read_outside": list(map(_key_name, plan.read_outside)),
        "repaired_branches": branches(each for each in trace.branches if each.repaired),
        "repaired_keys": keys([*plan.repair.done, *plan.compensate.done]),
        "events": trace.events,
        "looked_from": trace.looked_from,
        "looked_until": trace.looked_until,
    }


def _is_ordered(branch: HarmedBranch) -> bool:
    return branch.how == "invalidated"


def _advice(plan: Plan) -> AdviceJson:
    return {"retry": plan.retry, "repaired": plan.repaired, "traced": plan.is_traced}


def _key_task(key: HarmedKey) -> KeyTaskJson:
    task: KeyTaskJson = {
        "namespace": key.namespace,
        "key": key.key,
        "how": key.how,
        "run": key.run,
        "branch": key.branch,
    }
    if key.is_effect:
        task["unconfirmed"] = key.unconfirmed
    else:
        task["put_back"], task["take_out"] = key.put_back, list(map(_branch_name, key.take_out))
    return task


def _branch_task(branch: HarmedBranch) -> BranchTaskJson:
    return {
        **_branch_name(branch),
        "how": branch.how,
        "turn": branch.turn,
        "with_parent": branch.within is not None,
        "irreversible": branch.irreversible,
    }


def _harm(trace: Trace, item: Harmed) -> HarmJson:
    path: list[Any] = [
        _key_name(each) if isinstance(each, HarmedKey) else _branch_name(each)
        for each in trace.path(item, MAX_PATH)
    ]
    harm: HarmJson = {"hops": item.hops, "how": item.how, "path": path}
    if item.repaired:
        harm["repaired_by"] = item.repaired_by
    return harm


def _key_name(key: HarmedKey) -> KeyNameJson:
    return {"namespace": key.namespace, "key": key.key}


def _branch_name(branch: HarmedBranch | BranchName) -> BranchNameJson:
    return {"run": branch.run, "branch": branch.branch}
