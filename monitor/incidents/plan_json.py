"""A plan and its trace, in the public formats of docs/events.md."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import to_builtins

from monitor.incidents.plan import Plan, gravity_of
from monitor.incidents.state import AlertFacts, Change, State, standing
from monitor.trace.result import Harmed, HarmedBranch, HarmedKey, Trace

MAX_PATH = 41  # 20 hops. Whole paths along one long chain would be quadratic.


def incident_to_dict(
    incident: str, changes: Sequence[Change], alerts: Sequence[AlertFacts], plan: Plan
) -> dict[str, Any]:
    state, change, reopened = standing(changes, alerts)
    times = [alert.detected_at for alert in alerts]
    return {
        "incident": incident,
        "state": state,
        "reopened": reopened,
        "at": change and change.at,
        "by": change and change.by,
        "note": change and change.note,
        **_advice(plan),
        "to_do": {name: len(step.left) for name, step in plan.steps.items()},
        "alerts": len(alerts),
        "first_detected_at": min(times, default=None),
        "last_detected_at": max(times, default=None),
    }


def plan_to_dict(plan: Plan) -> dict[str, Any]:
    return _advice(plan) | {name: list(map(_task, step.left)) for name, step in plan.steps.items()}


def batch_to_dict(plans: Sequence[Plan], state: State, changed: bool) -> dict[str, Any]:
    """A change to many incidents, or a look at what it would change."""
    gravest = max(plans, key=gravity_of, default=None)
    return {
        "count": len(plans),
        "retry": gravest and gravest.retry,
        "repaired": sum(plan.repaired for plan in plans),
        "state": state,
        "changed": changed,
    }


def trace_to_dict(plan: Plan) -> dict[str, Any]:
    """The plan must have a trace."""
    trace = plan.trace
    assert trace is not None

    def entries(items: Iterable[Harmed]) -> list[dict[str, Any]]:
        return [_entry(trace, item) for item in items]

    readers = [each for each in trace.branches if not each.repaired and not _is_ordered(each)]
    return {
        "incident": trace.incident,
        "plan": plan_to_dict(plan),
        "branches": entries(each for each in readers if not each.undecided),
        "keys": entries(plan.repair.left),
        "effects": entries(plan.compensate.left),
        "complete": trace.complete,
        "missing": trace.missing,
        "undecided": entries(each for each in readers if each.undecided),
        "invalidated": entries(b for b in trace.branches if not b.repaired and _is_ordered(b)),
        "read_outside": list(map(_name, plan.read_outside)),
        "repaired_branches": entries(each for each in trace.branches if each.repaired),
        "repaired_keys": entries([*plan.repair.done, *plan.compensate.done]),
        "events": trace.events,
        "looked_from": trace.looked_from,
        "looked_until": trace.looked_until,
    }


def _is_ordered(branch: HarmedBranch) -> bool:
    return branch.how == "invalidated"


def _advice(plan: Plan) -> dict[str, Any]:
    return {"retry": plan.retry, "repaired": plan.repaired, "traced": plan.is_traced}


def _task(item: Harmed) -> dict[str, Any]:
    fields = _name(item) | {"how": item.how}
    if isinstance(item, HarmedBranch):
        order = {"turn": item.turn, "with_parent": item.within is not None}
        return fields | order | {"irreversible": item.irreversible}
    fields |= {"run": item.run, "branch": item.branch}
    if item.is_effect:
        return fields | {"unconfirmed": item.unconfirmed}
    return fields | {"put_back": item.put_back, "take_out": to_builtins(list(item.take_out))}


def _entry(trace: Trace, item: Harmed) -> dict[str, Any]:
    path = [_name(each) for each in trace.path(item, MAX_PATH)]
    fields = _name(item) | {"hops": item.hops, "how": item.how, "path": path}
    if isinstance(item, HarmedBranch):
        fields["irreversible"] = item.irreversible
    return fields | {"repaired_by": item.repaired_by} if item.repaired else fields


def _name(item: Harmed) -> dict[str, Any]:
    if isinstance(item, HarmedKey):
        return {"namespace": item.namespace, "key": item.key}
    return {"run": item.run, "branch": item.branch}
