"""Saying that a branch's result has been thrown away, which no event of its own can.

A branch has one outcome, so an `abort` after its commit would be a conflict. The word comes as an
outsider's look, which changes nothing for the workers.
"""

import time

from monitor.incidents.plan import Plan
from monitor.model.event import Event
from monitor.trace.result import DISCARDED_BRANCH, DISCARDED_BY, DISCARDED_RUN


def discards(plan: Plan, by: str) -> list[Event]:
    """One event for each branch that is still to be discarded, and has ended."""
    return [
        Event(
            each.namespace,
            "read",
            prefix="",
            inspect=True,
            ts=time.time(),
            labels={DISCARDED_RUN: each.run, DISCARDED_BRANCH: each.branch, DISCARDED_BY: by},
        )
        for each in plan.discard.left
        if not each.undecided
    ]
