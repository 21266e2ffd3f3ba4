"""A framework may end a failed attempt long before its retry, which may keep what that one left.

A task queue's abort says whether a retry is to come, and how soon. Any other gets `effect_wait`.
"""

from itertools import islice

from monitor.engine.rules.rewrites import queued_attempt, retried
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import LOST, OPEN, Branch, Step
from monitor.engine.state.versions import LOOK_BACK
from monitor.engine.verdicts.catalog import Captions, Unverified
from monitor.engine.verdicts.evidence import Proof, Verdict
from monitor.engine.verdicts.findings import Inquiry
from monitor.model.event import RETRY_WITHIN

OVERDUE_RETRY = Unverified(
    name="overdue_retry",
    title="A failed attempt's write awaits a retry that has not come",
    sentence="{culprit} failed and left its write in {keys}, and the retry that its queue promised "
    "has not used this store; check that the task is still queued.",
    captions=Captions("Left for the retry", "outlives", "Promises a retry"),
    meaning="A task queue's attempt failed, and its retry was due more than `effect_wait` ago. The "
    "queue may be behind, or the retry may have ended without using this store. If the retry "
    "comes, it is judged as usual.",
    remedy="If the task has ended, put the rightful value back. If it is still queued, see to the "
    "queue's workers.",
    blind_spot="A retry that never uses the store, whose leftovers get this warning and no page.",
)


def attempts_at(space: Space, branch: Branch) -> list[Branch]:
    """The recent attempts at a queue's task, or else a loser and the retries of its work."""
    names = space.runs[branch.first.run].names
    newest = map(space.branch, islice(reversed(names.values()), LOOK_BACK))
    if queued_attempt(space, branch):
        return [root for each in newest if (root := queued_attempt(space, each))]
    retries = [chain[0] for each in newest if (chain := retried(space, each, branch))]
    return [space.branch(branch.lost_with), *retries]


def awaits_a_retry(inquiry: Inquiry, loser: Branch) -> bool:
    """Whether a framework may yet run the loser's work again. If so, the finding waits."""
    space = inquiry.space
    abort = space.branch(loser.lost_with).abort
    attempts = attempts_at(space, loser) if abort and abort.discovered and not space.final else []
    if not attempts or any(each.state not in (OPEN, LOST) for each in attempts):
        return False
    if running := [each.id for each in attempts if each.state == OPEN and not each.silent]:
        inquiry.waits.extend(running)
        return True
    latest, wait = max(attempts, key=lambda each: each.id), space.timing.effect_wait
    due = latest.heard + wait + (_promised_delay(latest) or 0)
    # Nothing wakes a paused finding when the retry ends, so it is looked at from time to time.
    return inquiry.waits_until(min(due, space.now + wait + 1))


def if_overdue(space: Space, value: Step) -> Verdict | None:
    """A leftover is only unverified while the retry that its queue promised has not been seen."""
    writer = space.branch(value.branch)
    attempts = attempts_at(space, writer) if queued_attempt(space, writer) else []
    if not attempts or any(each.state != LOST for each in attempts):
        return None
    if _promised_delay(max(attempts, key=lambda each: each.id)) is None:
        return None

    def prove(proof: Proof) -> None:
        proof.value(value)
        proof.outlives(value.id, writer)
        proof.needs_labels = True  # they hold the queue's promise

    return Verdict(OVERDUE_RETRY, writer, value.key, prove)


def _promised_delay(attempt: Branch) -> float | None:
    seconds = (attempt.abort.labels or {}).get(RETRY_WITHIN, "") if attempt.abort else ""
    return float(seconds) if seconds.isdecimal() else None
