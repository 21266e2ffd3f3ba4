"""A deed that is done twice."""

from collections.abc import Callable, Iterable
from typing import Final

from msgspec.structs import replace

from monitor.engine import signals
from monitor.engine.state import deeds
from monitor.engine.state.deeds import (
    attempt_of,
    fate,
    first_attempt,
    first_made,
    is_done,
    rival_attempts,
    same_effect,
    was_made,
)
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import LOST, OUTSIDER, SURVIVED, Attempt, Branch, Call, Finding
from monitor.engine.state.stamps import raced
from monitor.engine.verdicts.catalog import Captions, Damage, Rule, Unverified
from monitor.engine.verdicts.evidence import Proof, Verdict
from monitor.engine.verdicts.findings import Inquiry, file, file_paused, judges, resume
from monitor.model.event import Event
from monitor.model.text import quoted

_MOST_NAMED: Final = 8
_MOST_SHOWN: Final = 3

REPEATED_EFFECT = Damage(
    name="repeated_effect",
    action="compensate",
    refusal="RepeatedEffectError",
    per_key=True,
    needs_order=False,
    title="A retry did the same deed again",
    sentence="{keys} was done {detail}, and do not retry.",
    captions=Captions("Does it again", "repeats", "Was done already"),
    meaning="An attempt and its retry, at any distance and with their children, both did one "
    "[deed](sdk.md#effects), such as a payment, with no idempotency key in common. It does not "
    "matter whether they committed, lost or died. The culprit is the one that finished last.",
    remedy="Compensate the calls that the summary names. **Do not retry.** Then give the call an "
    "idempotency key that is the same in every attempt.",
    blind_spot="Retries that do not set `retry_of`, that belong to another run, or that come more "
    "than `effect_retention` (24 hours) after the first call. A receiver that ignores its "
    "idempotency keys.",
)
POSSIBLE_REPEAT = Unverified(
    name="possible_repeat",
    refusal="RepeatedEffectError",
    per_key=True,
    title="A retry may have done the same deed again",
    sentence="{keys} may have been done {detail}; ask the receiver before you compensate or retry.",
    captions=Captions("Calls again", "may repeat", "The earlier call"),
    meaning="An attempt and its retry both called for one deed, with no idempotency key in "
    "common, and `effect_wait` (30 seconds) later the outcome of a call was still unknown. It is "
    "raised too if the earlier attempt lost events, which may include a compensation.",
    remedy="Ask the receiver how often it happened, and compensate any extra. An idempotency key "
    "makes such a retry safe.",
    blind_spot="The same as `repeated_effect`.",
)
DUPLICATE_EFFECT = Unverified(
    name="duplicate_effect",
    per_key=True,
    title="One branch made the same call twice",
    sentence="{culprit} called for {keys} {detail} with the same arguments; find out whether that "
    "was meant.",
    captions=Captions("The same call again", "repeats", "The earlier call"),
    meaning="One branch, or a branch and its descendant, called for a deed more than once, with "
    "the same arguments and no idempotency key in common. Usually a library retried without "
    "telling. Branches that `rollwatch run` discovered under one turn count as one, so a model "
    "that asks for the same tool call twice is reported too.",
    remedy="If it was not meant, compensate the extra, and give the call an idempotency key. If "
    "it was, give each call a key of its own, such as `reminder/7/2`.",
    blind_spot="Retries inside the call that is reported, and arguments that change from one try "
    "to the next, such as a timestamp.",
)


def suspect_repeat(space: Space, branch: Branch, call: Call) -> None:
    """Runs when a call is sent or answered. A deed's only call, as most are, files nothing."""
    if deeds.has_too_many_calls(space, call.event) and deeds.has_other_attempts(space, call):
        reason = f"its run has called for one deed more than {deeds.MOST_CALLS} times"
        signals.FOUND_GAP.emit(space, signals.Gap(branch, reason, (call.at, call.event)))
    if not (others := [*_rivals(space, call), *_duplicates(space, call)]):
        return
    timing, event = space.timing, call.event
    if is_done(call):
        certain = Finding(space.next_moment(), "repeat", branch.id, call=call.id)
        if space.late:
            file_paused(space, certain, timing.reorder_wait)  # its compensation may follow it
        elif timing.hears_others and any(each.event.clock != event.clock for each in others):
            file_paused(space, certain, timing.clock_skew)  # a compensation may be stamped late
        else:
            file(space, certain)
    possible = Finding(space.next_moment(), "possible repeat", branch.id, call=call.id)
    file_paused(space, possible, timing.effect_wait)
    if all(map(is_done, (call, *others))):
        resume(space, possible)  # no answer is left to wait for


def _effects(call: Call, others: Iterable[Call]) -> list[Call]:
    """One call for each effect that the receiver may have made of them, besides this call's."""
    own, found = call.event.idempotency_key, dict[object, Call]()
    for each in filter(was_made, others):
        key = each.event.idempotency_key
        if each.id != call.id and not (key and key == own):
            name = key or each.id
            found[name] = first_made((found.get(name, each), each))
    return list(found.values())


def _rivals(space: Space, call: Call) -> list[Call]:
    """What other attempts did, or may have done, of the same deed."""
    if not deeds.has_other_attempts(space, call):
        return []
    calls = deeds.calls_of(space, call.event)
    return _effects(call, (each for each in calls if rival_attempts(space, call, each)))


def _was_compensated_before(space: Space, earlier: Call, later: Call) -> bool:
    if earlier.undo is None:
        return False
    moment, undo = earlier.undo
    done = later.event
    came_late = undo.seq is not None and done.seq is not None and undo.seq < done.seq
    return moment < later.at or came_late or raced(undo, done, space.timing.clock_skew)


def _is_proven(space: Space, call: Call) -> bool:
    """A call by a branch with a gap is unproven, since a lost event may have compensated it."""
    return is_done(call) and not attempt_of(space, call).gap


def _rank(space: Space, call: Call) -> tuple[bool, bool, bool, int]:
    """The highest effect is kept. An earlier choice wins, or two plans would refund every call."""
    calls = same_effect(space, call)
    fates = {fate(space, attempt_of(space, each)) for each in calls}
    return fates != {LOST}, any(each.is_kept for each in calls), SURVIVED in fates, call.id


@judges("repeat")
def _judge_repeat(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    call = space.calls.get(finding.call)
    if call is None or not is_done(call) or first_made(same_effect(space, call)).id != call.id:
        return None
    rivals = [e for e in _rivals(space, call) if not _was_compensated_before(space, e, call)]
    twins = [each for each in rivals if _is_proven(space, each) and each.at < call.at]
    twins = [each for each in twins if not _was_compensated_before(space, call, each)]
    if not twins:
        return None
    done = sorted([*twins, call], key=lambda each: each.id)
    standing = [each for each in done if each.undo is None]
    # A call that was done since this one may be the one to keep.
    proven = [each for each in rivals if _is_proven(space, each) and each.undo is None]
    kept = max([*standing, *proven], key=lambda each: _rank(space, each), default=None)
    extra = [each for each in standing if each is not kept]
    if kept is not None:  # this judge never waits, so it runs once and may note its choice
        kept.is_kept = True
        space.dirty.add(kept.id)
    detail = f"{len(done)} times, by {_names(done)}"
    if unsure := [each for each in rivals if not _is_proven(space, each)]:
        detail += f", and perhaps by {_names(unsure)}"
    detail += f"; compensate what {_names(extra)} did" if extra else "; check its compensation"
    return _verdict(space, REPEATED_EFFECT, finding, call, twins, detail)


@judges("possible repeat")
def _judge_possible_repeat(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    call = space.calls.get(finding.call)
    if call is None or call.undo is not None:
        return None
    effect = first_made(same_effect(space, call))
    rivals = [each for each in _rivals(space, call) if each.undo is None]
    if is_done(effect) and any(_is_proven(space, each) for each in rivals):
        return None  # it is a repeat for certain
    if earlier := [each for each in rivals if each.id < call.id]:
        calls = [*earlier, effect]
        detail = f"{len(calls)} times, by {_names([*earlier, call])}, and "
        if unknown := [each for each in calls if not is_done(each)]:
            detail += f"{_names(unknown)} got no answer"
        else:
            detail += "events that could show a compensation are missing"
        return _verdict(space, POSSIBLE_REPEAT, finding, call, earlier, detail)
    same = _duplicates(space, call)
    if not same:
        return None
    return _verdict(space, DUPLICATE_EFFECT, finding, call, same, f"{len(same) + 1} times")


def _duplicates(space: Space, call: Call) -> list[Call]:
    """Earlier calls with its arguments, by what counts as the same branch."""
    line, calls = call.attempts, deeds.calls_of(space, call.event)
    if attempt_of(space, call).first.discovered:
        kin = [each for each in calls if deeds.common_attempt(space, call, each)]
    else:
        kin = [each for each in calls if each.attempts[0] in line or line[0] in each.attempts]
    earlier = (each for each in kin if each.id < call.id and each.undo is None)
    return _effects(call, (each for each in earlier if each.event.digest == call.event.digest))


def _names(calls: list[Call]) -> str:
    names = [quoted(name) for name in dict.fromkeys(each.event.branch or "" for each in calls)]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _verdict(
    space: Space, rule: Rule, finding: Finding, call: Call, others: list[Call], detail: str
) -> Verdict:
    culprit = space.branches.get(attempt_of(space, call).branch) or space.branch(finding.branch)
    prove = _showing_calls(space, call, others[-_MOST_SHOWN:])
    return Verdict(rule, culprit, call.event.key, prove, detail=detail)


def _showing_calls(space: Space, call: Call, earlier: list[Call]) -> Callable[[Proof], None]:
    """Their branches may be long forgotten, so the forks and outcomes come from the attempts."""

    def prove(proof: Proof) -> None:
        shown = {call.attempts[0]}
        for each in earlier:
            shown.add(deeds.common_attempt(space, call, each))
            shown.update(
                (each.attempts[0], *(a.id for a in rival_attempts(space, call, each) or ()))
            )
        for each in (*earlier, call):
            line = [space.attempts[attempt] for attempt in each.attempts if attempt in shown]
            for attempt, parent in zip(line, [*line[1:], None], strict=True):
                proof.quote([(attempt.branch or attempt.id, _fork(space, attempt, parent))])
                if attempt.end is not None:
                    proof.quote([attempt.end])
            proof.add(each.at, each.event, OUTSIDER)
        if is_done(call) and any(not is_done(e) and e.attempts == call.attempts for e in earlier):
            # Without its own `sent`, its outcome would be taken for the earlier call's answer.
            proof.quote([(call.id, replace(call.event, status="sent"))])
        proof.cause, proof.effect = call.at, earlier[-1].at

    return prove


def _fork(space: Space, attempt: Attempt, parent: Attempt | None) -> Event:
    """It names the first attempt, since those in between are left out."""
    first = attempt.first
    if first.op != "fork":
        first = Event(first.namespace, "fork", first.run, first.branch, first.seq)
    retry_of = first_attempt(space, attempt).first.branch if attempt.retries else None
    return replace(first, parent=parent.first.branch if parent else None, retry_of=retry_of)


def is_an_extra(inquiry: Inquiry, call: Call) -> bool:
    """Whether the alert about a repeat has said already what to do with this call."""
    space = inquiry.space
    rivals = [each for each in _rivals(space, call) if each.undo is None]
    told = [each for each in rivals if _is_proven(space, each) or not is_done(call)]
    kept = max([call, *told], key=lambda each: _rank(space, each))
    if kept.id == call.id:
        return False
    for each in same_effect(space, kept):
        if not attempt_of(space, each).lost:
            # Asking makes the finding wait: if that attempt loses, this call may be the last one.
            inquiry.survives(attempt_of(space, each).branch)
    return True


def _standing(space: Space, run: str | None, key: str) -> list[Call]:
    """A call for each effect of the deed that was not compensated."""
    calls = deeds.calls_of(space, Event(space.name, "write", run, key=key))
    effects = {each.id: each for each in (first_made(same_effect(space, call)) for call in calls)}
    return [each for each in effects.values() if each.undo is None and was_made(each)]


def possible_extras(space: Space, run: str | None, key: str) -> list[Call]:
    """The calls that are extra, if every call took place and the deed was meant to be done once."""

    def is_extra(call: Call) -> bool:
        rank, rivals = _rank(space, call), (e for e in _rivals(space, call) if e.undo is None)
        return any(_rank(space, each) > rank for each in rivals) or bool(_duplicates(space, call))

    return list(filter(is_extra, _standing(space, run, key)))


def to_compensate(space: Space, run: str | None, key: str) -> list[Call]:
    """A call for each effect of the deed that stands, and that is a repeat or only a loser's."""

    def is_unwanted(call: Call) -> bool:
        rank = _rank(space, call)
        twins = (e for e in _rivals(space, call) if e.undo is None and is_done(e))
        return not rank[0] or any(_rank(space, each) > rank for each in twins)

    return list(filter(is_unwanted, _standing(space, run, key)))
