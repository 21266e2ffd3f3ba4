"""A task queue retries minutes after an attempt has failed, and the retry may keep what that left.

The attempt's fork names the queue, and its abort says whether a retry is to come, and how soon.
"""

from itertools import islice

from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import LOST, OPEN, Branch
from monitor.engine.state.versions import LOOK_BACK
from monitor.engine.verdicts.findings import Inquiry
from monitor.model.event import RETRIED_BY, RETRY_WITHIN


def queued_attempt(space: Space, branch: Branch) -> Branch | None:
    """The task queue's attempt that the branch is, or is a part of."""
    root = space.branch(branch.ancestors[-1]) if branch.ancestors else branch
    return root if RETRIED_BY in (root.first.labels or {}) else None


def awaits_a_queued_retry(inquiry: Inquiry, loser: Branch) -> bool:
    """Whether a task queue may yet run the loser's work again. If so, the finding waits."""
    space = inquiry.space
    abort = space.branch(loser.lost_with).abort
    if space.final or not (abort and abort.discovered and queued_attempt(space, loser)):
        return False
    newest = islice(reversed(space.runs[loser.first.run].names.values()), LOOK_BACK)
    attempts = [root for each in newest if (root := queued_attempt(space, space.branch(each)))]
    if not attempts or any(each.state not in (OPEN, LOST) for each in attempts):
        return False
    if running := [each.id for each in attempts if each.state == OPEN and not each.silent]:
        inquiry.waits.extend(running)
        return True
    latest, wait = max(attempts, key=lambda each: each.id), space.timing.effect_wait
    seconds = (latest.abort.labels or {}).get(RETRY_WITHIN, "") if latest.abort else ""
    due = latest.heard + wait + (float(seconds) if seconds.isdecimal() else 0)
    # Nothing wakes a paused finding when the retry ends, so it is looked at from time to time.
    return inquiry.waits_until(min(due, space.now + wait + 1))
