"""What the guard holds against an act, whichever store's history foresees it.

The guard names no rule. What it needs to know of one is in the rule's declaration.
"""

from collections.abc import Callable, Collection, Iterable, Sequence

from monitor.engine.verdicts.catalog import RULES
from monitor.model.alert import Alert, BranchName
from monitor.sdk.errors import (
    ByzantineRollbackViolation,
    Objection,
    RollbackDivergenceError,
    error_for,
    grounds,
)
from monitor.sdk.tree import Outcome

Foresee = Callable[[Outcome | None], list[Alert]]
"""The alerts that an act would raise if the undecided branches around it first ended that way."""


def culprit_of(alert: Alert) -> BranchName:
    return BranchName(alert.culprit_run or "", alert.culprit or "")


def victim_of(alert: Alert) -> BranchName:
    return BranchName(alert.victim_run or "", alert.victim or "")


def concerning(alerts: Sequence[Alert], names: Collection[BranchName]) -> list[Alert]:
    """The grounds to refuse whose victim is among `names`, or whose culprit if they have none."""
    if not alerts:
        return []
    return [
        alert
        for alert in grounds(alerts)
        if (victim_of if RULES[alert.rule].has_victim else culprit_of)(alert) in names
    ]


def erasures(alerts: Iterable[Alert]) -> list[Alert]:
    return [alert for alert in alerts if RULES[alert.rule].topic == "erasure"]


def to_commit(foresee: Foresee, family: Collection[BranchName]) -> Objection:
    """What a commit would make final: tainted reads, or writes that have been erased."""
    if alerts := concerning(foresee(None), family):
        return Objection(alerts)
    return Objection(concerning(foresee("abort"), family), is_pending=True)


def to_rollback(foresee: Foresee, losers: Collection[BranchName]) -> list[Alert]:
    """What a rollback would leave behind, bring back or erase. Its readers are not asked."""
    kinds = (ByzantineRollbackViolation, RollbackDivergenceError)
    certain, possible = foresee(None), foresee("commit")
    if not (certain or possible):
        return []
    alerts = [alert for alert in certain if error_for(alert) in kinds]
    # A write that is still undecided deserves the same care: it may well survive.
    alerts += [alert for alert in erasures(possible) if culprit_of(alert) in losers]
    once = {
        (each.namespace, each.rule, culprit_of(each), each.victim): each
        for each in alerts
        if victim_of(each) not in losers  # its own abort comes later
    }
    return list(once.values())
