"""A task queue ends a failed attempt before it starts the retry, which may want the attempt's rows.

So where a framework ended the attempt, its rows wait `effect_wait` before they count as left.
What a task queue's attempt wrote, in any store, waits for the retry that the queue has promised.
"""

from bisect import bisect_right
from itertools import islice

from monitor.engine.rules.queued_retries import awaits_a_queued_retry, queued_attempt
from monitor.engine.rules.rewrites import retried
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import LOST, OPEN, Finding, Step
from monitor.engine.state.versions import LOOK_BACK
from monitor.engine.verdicts.findings import Inquiry
from monitor.model.event import Event
from monitor.model.parts import is_about_a_row


def gets_a_second_chance(inquiry: Inquiry, value: Step, moment: int) -> bool:
    """Whether the loser's row, as it stood at that moment, has been taken over or yet may be."""
    space, writer = inquiry.space, inquiry.space.branch(value.branch)
    if (abort := _frameworks_abort(space, value)) is None:
        return False
    later = _steps_after(space, value, moment)
    # What such a write keeps of the loser's, and whether it stands, is judged on its own.
    if later and retried(space, space.branch(later[0].branch), writer):
        return True
    if _cleanup(inquiry, value, moment, abort) or awaits_a_queued_retry(inquiry, writer):
        return True
    newest = islice(reversed(space.runs[writer.first.run].names.values()), LOOK_BACK)
    retries = [each for each in map(space.branch, newest) if retried(space, each, writer)]
    if space.final or any(each.state not in (OPEN, LOST) for each in retries):
        return False
    if running := [each.id for each in retries if each.state == OPEN and not each.silent]:
        inquiry.waits.extend(running)
        return True
    attempts = (space.branch(writer.lost_with), *retries)
    return inquiry.waits_until(max(each.heard for each in attempts) + space.timing.effect_wait)


def is_read_to_clean_up(inquiry: Inquiry, value: Step, finding: Finding) -> bool | None:
    """Whether the attempt's caller loaded the row and then put it right. None while it yet may."""
    space, abort = inquiry.space, _frameworks_abort(inquiry.space, value)
    if abort is None or finding.event is None or finding.event.source != abort.source:
        return False
    if cleanup := _cleanup(inquiry, value, finding.moment, abort):
        return (cleanup.branch, cleanup.event.source) == (finding.branch, abort.source)
    due = space.branch(space.branch(value.branch).lost_with).heard + space.timing.effect_wait
    return None if not value.reported and inquiry.waits_until(due) else False


def _frameworks_abort(space: Space, value: Step) -> Event | None:
    writer = space.branch(value.branch)
    abort = space.branch(writer.lost_with).abort
    can_wait = is_about_a_row(value.event) or queued_attempt(space, writer) is not None
    return abort if abort and abort.discovered and can_wait and not space.cautious else None


def _steps_after(space: Space, value: Step, moment: int) -> list[Step]:
    steps = space.keys[value.key].steps
    place = bisect_right(steps, moment)
    return [space.steps[each] for each in steps[place : place + LOOK_BACK]]


def _cleanup(inquiry: Inquiry, value: Step, moment: int, abort: Event) -> Step | None:
    """A prompt write that put the rightful value back. It gets a `covered_write`."""
    space = inquiry.space
    key, deadline = space.keys[value.key], (abort.ts or 0) + space.timing.effect_wait
    for step in _steps_after(space, value, moment):
        is_prompt = step.event.partial and (step.event.ts or 0) <= deadline
        if is_prompt and inquiry.is_rightful(key, step.digest, moment):
            return step
    return None
