"""Effects that are beyond the reach of a rollback."""

from typing import Final

from monitor.engine import signals
from monitor.engine.rules.deeds import is_an_extra, suspect_repeat
from monitor.engine.rules.retry_waits import awaits_a_retry
from monitor.engine.rules.rewrites import queued_attempt
from monitor.engine.state import deeds
from monitor.engine.state.deeds import attempt_of, first_attempt, first_made, is_done, same_effect
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import LOST, Branch, Call, Finding, LogPosition, Step
from monitor.engine.verdicts.catalog import Captions, Damage, Unverified
from monitor.engine.verdicts.evidence import Verdict, showing
from monitor.engine.verdicts.findings import Inquiry, file, judges
from monitor.model.event import Event

_COMPENSATE: Final = "compensate it, and do not retry"

ZOMBIE_WRITE = Damage(
    name="zombie_write",
    action="repair",
    refusal="RollbackDivergenceError",
    title="A branch wrote after it had lost",
    sentence="{culprit} {detail} {keys} after it had been rolled back; stop it and repair what it "
    "changed.",
    captions=Captions("Nothing will undo this", "follows", "Meant to be the end"),
    meaning="A branch wrote, or advanced a log, after it had been rolled back. Usually a "
    "cancelled task kept running.",
    remedy="Stop the task, and repair the key. Wait for a cancelled task to finish before you "
    "roll it back.",
    blind_spot="A write more than `retention` after the abort, which looks like a new branch and "
    "ends as an `abandoned_branch`.",
)
IRREVERSIBLE_EFFECT = Damage(
    name="irreversible_effect",
    topic="leftover",
    action="compensate",
    refusal="RollbackDivergenceError",
    needs_order=False,
    title="A loser did what cannot be undone",
    sentence="{culprit} was rolled back, but its effect {keys} cannot be undone and was not "
    "compensated; {detail}.",
    captions=Captions("Cannot be undone", "outlives", "Nothing compensates it"),
    meaning="A loser did something marked `irreversible`, such as a payment or an email. Within "
    "`effect_wait` (30 seconds) of its loss, no `undo` said that it was compensated, and no "
    "survivor made the call with the same idempotency key, or said that it keeps the effect. A "
    "retry that is under way extends that wait, if the effect has such a key.",
    remedy="Compensate it by hand. **Do not retry**, which would do it twice, unless the retry "
    "sends the same idempotency key. Hold such effects back until the branch has won.",
    blind_spot="Effects that are not marked, and whether a compensation really worked.",
)
UNCONFIRMED_EFFECT = Unverified(
    name="unconfirmed_effect",
    topic="leftover",
    title="A loser's call was never answered",
    sentence="{culprit} was rolled back with no answer to its call for {keys}; find out whether it "
    "happened, and compensate it if so.",
    captions=Captions("May have happened", "outlives", "Does not take it back"),
    meaning="A loser's effect is only `sent`. Usually the branch was cancelled, or timed out, "
    "while it waited for the reply. It waits as `irreversible_effect` does.",
    remedy="Ask the receiver whether it happened. Until you know, retry only with the same "
    "idempotency key.",
    blind_spot="Effects that are reported only after the call, with no `sent`.",
)


@signals.WROTE.listen
def _on_write(space: Space, branch: Branch, write: Step) -> None:
    if write.event.irreversible and branch.id:
        _on_call(space, branch, write)
    elif branch.state == LOST:
        write.reported = True
        prove = showing(write.id, write.event, branch)
        space.verdicts.append(Verdict(ZOMBIE_WRITE, branch, write.key, prove, detail="wrote"))


@signals.ADVANCED.listen
def _on_advance(space: Space, taken: LogPosition, _: LogPosition | None) -> None:
    if (branch := space.branch(taken.branch)).state == LOST:
        prove = showing(taken.id, taken.event, branch)
        space.verdicts.append(Verdict(ZOMBIE_WRITE, branch, taken.key, prove, detail="advanced"))


def _on_call(space: Space, branch: Branch, write: Step) -> None:
    if (call := deeds.note_call(space, branch, write)) is not None:
        file(space, Finding(space.next_moment(), "loser's call", branch.id, call=call.id))
        suspect_repeat(space, branch, call)


@signals.EVENT["fork"].listen
def _on_fork(space: Space, branch: Branch, fork: Event) -> None:
    # A branch's row keeps only its first fork, so a later fork's `retry_of` is noted at once.
    if (space.calls and deeds.has_deeds(space, fork.run)) or (branch.sent > 1 and fork.retry_of):
        for call in deeds.note_fork(space, branch, fork):
            suspect_repeat(space, branch, call)


@signals.EVENT["undo"].listen
def _on_undo(space: Space, branch: Branch, undo: Event) -> None:
    if space.calls and deeds.has_deeds(space, undo.run):
        deeds.note_compensation(space, branch, undo)


@signals.ENDED.listen
def _on_end(space: Space, branch: Branch, changed: list[int]) -> None:
    if space.attempts:
        for each in (branch, *map(space.branch, changed)):
            deeds.note_end(space, each)


@signals.SWEEPING.listen
def _forget_old_deeds(space: Space, cutoff: float) -> None:
    if space.calls or space.attempts:
        deeds.forget_deeds(space, space.now - space.timing.effect_retention)


@judges("loser's call")
def _judge_losers_call(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    branch, call = space.branch(finding.branch), space.calls.get(finding.call)
    if call is None or call.undo is not None:
        return None
    if inquiry.survives(branch.id) is not False or space.has_gap(branch):
        return None
    since = max(call.time, attempt_of(space, call).time)
    advice = _COMPENSATE
    if call.shared and _is_kept_by_a_retry(inquiry, call):
        return None
    if call.event.idempotency_key:
        # The guard lets such a branch roll back, since that is how its retry begins.
        if space.cautious or _may_be_adopted(inquiry, call):
            return None
        line = map(space.attempts.__getitem__, deeds.works_of(space, call))
        makers = (attempt_of(space, each) for each in same_effect(space, call))
        since = max(since, *(each.time for each in (*line, *makers)))
        advice = "either finish the work with the same idempotency key, or compensate it"
    if inquiry.waits_until(since + space.timing.effect_wait) or is_an_extra(inquiry, call):
        return None
    if queued_attempt(space, branch) and awaits_a_retry(inquiry, branch):
        return None
    rule = IRREVERSIBLE_EFFECT if is_done(call) else UNCONFIRMED_EFFECT
    prove = showing(call.at, call.event, branch)
    return Verdict(rule, branch, call.event.key, prove, detail=advice)


def _is_kept_by_a_retry(inquiry: Inquiry, call: Call) -> bool:
    """Whether a surviving retry keeps the effect, or an undecided one still may."""
    keepers = (attempt_of(inquiry.space, each) for each in same_effect(inquiry.space, call))
    if any(not each.lost and inquiry.survives(each.branch) for each in keepers):
        inquiry.dismiss()
        return True
    return bool(inquiry.waits)


def _may_be_adopted(inquiry: Inquiry, call: Call) -> bool:
    """Whether another call with its idempotency key takes the effect over, or a retry's may."""
    space, calls = inquiry.space, same_effect(inquiry.space, call)
    makers = [each for each in (attempt_of(space, each) for each in calls) if not each.lost]
    if first_made(calls).id != call.id or any(inquiry.survives(each.branch) for each in makers):
        inquiry.dismiss()
        return True
    if not makers and not space.final:
        works = deeds.works_of(space, call)
        for other in map(space.branches.__getitem__, sorted(space.runs[call.event.run].open)):
            retry = None if other.silent else deeds.attempt_at(space, other)
            if retry and retry.id not in call.attempts and first_attempt(space, retry).id in works:
                inquiry.waits.append(other.id)
    return bool(inquiry.waits)


@judges("irreversible")
def _judge_stored_write(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    """The tables of formats 1 and 2 hold this finding, which has a step and no call."""
    space = inquiry.space
    branch, write = space.branch(finding.branch), space.steps[finding.step]
    if inquiry.survives(branch.id) is not False or write.undone or space.has_gap(branch):
        return None
    prove = showing(write.id, write.event, branch)
    return Verdict(IRREVERSIBLE_EFFECT, branch, write.key, prove, detail=_COMPENSATE)
