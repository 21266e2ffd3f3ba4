"""The one plan for an incident. The console, the report, the commands and the pages all show it."""

from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from monitor.engine.rules.spread import SPREAD_RULES
from monitor.incidents.state import ADVICE, RETRY_RANK, AlertFacts, worst, worst_retry
from monitor.model.alert import Retry
from monitor.trace.result import HarmedBranch, HarmedKey, Trace

REPAIRED = "Repaired: nothing is left to do."
_Item = TypeVar("_Item", HarmedKey, HarmedBranch)


class Step(NamedTuple, Generic[_Item]):
    left: list[_Item]
    done: list[_Item]


class Plan(NamedTuple):
    """The four steps are taken in this order. They are empty until there is a trace."""

    retry: Retry
    repaired: bool  # nothing is left to do, and nothing can have been missed
    is_traced: bool  # the trace is up to date, and has started from every alert
    trace: Trace | None
    compensate: Step[HarmedKey]
    repair: Step[HarmedKey]
    discard: Step[HarmedBranch]
    run_again: Step[HarmedBranch]

    @property
    def steps(self) -> dict[str, Step[HarmedKey] | Step[HarmedBranch]]:
        return {
            "compensate": self.compensate,
            "repair": self.repair,
            "discard": self.discard,
            "run_again": self.run_again,
        }

    @property
    def advice(self) -> str:
        return REPAIRED if self.repaired else ADVICE[self.retry]

    @property
    def read_outside(self) -> list[HarmedKey]:
        return _once_each(key for key in self.trace.keys if key.read_outside) if self.trace else []


def make_plan(
    alerts: Sequence[AlertFacts],
    trace: Trace | None,
    *,
    lost: Retry = "safe",
    is_stale: bool = False,
) -> Plan:
    """`lost` is the worst advice of alerts that are no longer at hand. `is_stale` says that the
    trace could not be brought up to date."""
    news = [alert for alert in alerts if alert.event_class != "hazard"]
    found = trace or Trace(incident="")
    is_traced = trace is not None and not is_stale
    is_traced &= all(each.id in found.alert_ids or each.rule in SPREAD_RULES for each in news)
    is_whole = is_traced and found.complete
    compensate = _step(key for key in found.keys if key.is_effect)
    repair = _repairs(key for key in found.keys if not key.is_effect)
    discard = _step(branch for branch in found.branches if branch.condemned)
    in_turn = sorted(found.branches, key=lambda each: (each.turn, each.within is not None))
    run_again = _step(branch for branch in in_turn if not branch.condemned)

    advice = [lost]
    is_owed = any(not effect.is_in_doubt for effect in compensate.left)
    if is_owed or any(each.irreversible for each in run_again.left):
        advice.append("never")
    # When all is repaired, a discarded branch is still condemned, and a repeated deed stands once.
    if any(discard) or any(effect.how == "repeated" for effect in compensate.done):
        advice.append("never")
    if repair.left:
        advice.append("after_repair")
    if found.has_undeclared_effect:
        advice.append("unknown")
    if not is_whole:
        # Only a whole trace can overrule the alerts, or show that a retry is safe.
        said = worst_retry(news)
        is_mended = is_traced and said == "after_repair" and not repair.left
        advice.append("unknown" if is_mended else said)
        if news and worst(advice) == "safe":
            advice.append("unknown")
    steps = (compensate, repair, discard, run_again)
    repaired = is_whole and any(step.done for step in steps) and not any(s.left for s in steps)
    repaired &= lost == "safe" and not any(key.read_outside for key in found.keys)
    return Plan(worst(advice), repaired, is_traced, trace, *steps)


def gravity_of(plan: Plan) -> int:
    """Orders plans by their advice, the worst highest."""
    return -1 if plan.repaired else RETRY_RANK[plan.retry]


def _step(items: Iterable[_Item]) -> Step[_Item]:
    step: Step[_Item] = Step([], [])
    for item in items:
        (step.done if item.repaired else step.left).append(item)
    return step


def _repairs(values: Iterable[HarmedKey]) -> Step[HarmedKey]:
    """Each key once. It is done when none of its bad values is left."""
    left, done = _step(values)
    bad = {(key.namespace, key.key) for key in left}
    mended = (key for key in done if (key.namespace, key.key) not in bad)
    return Step(_once_each(left), _once_each(mended))


def _once_each(keys: Iterable[HarmedKey]) -> list[HarmedKey]:
    first: dict[tuple[str, str], HarmedKey] = {}
    for each in keys:
        first.setdefault((each.namespace, each.key), each)
    return list(first.values())
