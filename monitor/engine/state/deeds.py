"""The calls that did a deed, or may have, and the attempts that made them.

These rows outlast the branches and steps that they were cut from, so they refer only to each other.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Final

from msgspec.structs import replace

from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import LOST, SURVIVED, Attempt, Branch, Call, Step
from monitor.model.event import Event

MOST_CALLS: Final = 256
"""How many calls of one deed, in one run, a new one is compared with."""

_NUMBERED: Final = re.compile(r"(.*\battempt-)([1-9][0-9]{0,8})", re.DOTALL)

_Entry = tuple[str | None, ...]


def _entries(call: Call) -> Iterator[_Entry]:
    event = call.event
    yield "run", event.run
    yield "deed", event.run, event.key
    if effect := effect_name(call):
        yield effect


def effect_name(call: Call) -> _Entry | None:
    """What it shares with other calls that stand for the same effect, if there can be any."""
    event = call.event
    if event.idempotency_key:
        return "idempotency", event.key, event.idempotency_key
    return ("kept", str(call.shared)) if call.shared else None


def index_deeds(space: Space) -> None:
    space.deed_index = {}
    for call in space.calls.values():
        _index_call(space, call)
    for attempt in space.attempts.values():
        _index_attempt(space, attempt)


def _index_call(space: Space, call: Call) -> None:
    for entry in _entries(call):
        space.deed_index.setdefault(entry, []).append(call.id)


def _index_attempt(space: Space, attempt: Attempt) -> None:
    space.deed_index["name", attempt.first.run, attempt.first.branch] = [attempt.id]


def has_deeds(space: Space, run: str | None) -> bool:
    return ("run", run) in space.deed_index


def calls_in(space: Space, run: str | None) -> list[Call]:
    return [space.calls[each] for each in space.deed_index.get(("run", run), ())]


def calls_of(space: Space, event: Event) -> list[Call]:
    """The latest calls of the event's deed in its run, oldest first."""
    ids = space.deed_index.get(("deed", event.run, event.key), [])
    return [space.calls[each] for each in ids[-MOST_CALLS:]]


def is_about_a_call(space: Space, event: Event) -> bool:
    """Whether it reports a call or its compensation, and says nothing of what a store holds."""
    if event.op == "undo":
        is_bare = event.digest is None and event.before is None
        return is_bare and ("deed", event.run, event.key) in space.deed_index
    return event.op == "write" and event.status is not None and event.before is None


def has_too_many_calls(space: Space, event: Event) -> bool:
    return len(space.deed_index.get(("deed", event.run, event.key), ())) > MOST_CALLS


def same_effect(space: Space, call: Call) -> list[Call]:
    """The calls, of any run, that stand for the same effect as this one. It is among them."""
    ids = space.deed_index.get(effect_name(call) or (), [])
    return [space.calls[each] for each in sorted({call.id, *ids[-MOST_CALLS:]})]


def is_done(call: Call) -> bool:
    return call.event.status != "sent"


def was_made(call: Call) -> bool:
    """Or else it only says that a retry keeps an earlier attempt's effect."""
    return call.event.status != "kept"


def first_made(calls: Iterable[Call]) -> Call:
    """Of calls that make one effect, that which was done first, or else sent first."""
    return min(calls, key=lambda each: (not was_made(each), not is_done(each), each.at))


def attempt_of(space: Space, call: Call) -> Attempt:
    return space.attempts[call.attempts[0]]


def fate(space: Space, attempt: Attempt) -> int:
    """Only a settled branch is forgotten, so one that is gone and has not lost has survived."""
    branch = space.branches.get(attempt.branch)
    return LOST if attempt.lost else SURVIVED if branch is None else branch.state


def first_attempt(space: Space, attempt: Attempt) -> Attempt:
    """The first attempt at the same piece of work."""
    while attempt.retries:
        attempt = space.attempts[attempt.retries]
    return attempt


def has_other_attempts(space: Space, call: Call) -> bool:
    return any(a.retries or a.is_retried for a in map(space.attempts.__getitem__, call.attempts))


def common_attempt(space: Space, one: Call, other: Call) -> int:
    """The attempt that made both, or 0. Branches that were only discovered divide nothing."""
    common = next((each for each in one.attempts if each in other.attempts), 0)
    if not common or common in (one.attempts[0], other.attempts[0]):
        return common
    between = {common, *set(one.attempts).symmetric_difference(other.attempts)}
    return common if all(space.attempts[each].first.discovered for each in between) else 0


def rival_attempts(space: Space, one: Call, other: Call) -> tuple[Attempt, Attempt] | None:
    """Two attempts at one piece of work, of which each made one of the calls, or its child did."""
    shared = set(one.attempts).intersection(other.attempts)
    theirs: dict[int, Attempt] = {}
    for attempt in map(space.attempts.__getitem__, other.attempts):
        theirs.setdefault(first_attempt(space, attempt).id, attempt)
    for ours in map(space.attempts.__getitem__, one.attempts):
        rival = theirs.get(first_attempt(space, ours).id)
        if rival is not None and not (ours.id in shared and rival.id in shared):
            return ours, rival
    return None


def named(space: Space, run: str | None, name: str | None) -> Attempt | None:
    ids = space.deed_index.get(("name", run, name))
    return space.attempts[ids[0]] if ids else None


def attempt_at(space: Space, branch: Branch) -> Attempt | None:
    attempt = named(space, branch.first.run, branch.first.branch)
    return attempt if attempt is not None and attempt.branch == branch.id else None


def shared_run_id(space: Space, branch: Branch) -> str | None:
    """Attempts in different processes each have a `run_id`, but their deed is one incident."""
    for member in (*reversed(branch.ancestors), branch.id) if space.attempts else ():
        attempt = attempt_at(space, space.branch(member))
        if attempt is not None and (run_id := first_attempt(space, attempt).run_id):
            return run_id
    return branch.first.run_id


def is_accounted_for(space: Space, branch: Branch, write: Event) -> bool:
    """Whether each of the branch's calls for that deed failed, or is a survivor's effect too."""
    if not write.irreversible or (attempt := attempt_at(space, branch)) is None:
        return False
    own = (call for call in calls_of(space, write) if call.attempts[0] == attempt.id)
    return all(
        any(fate(space, attempt_of(space, each)) == SURVIVED for each in same_effect(space, call))
        for call in own
    )


def note_call(space: Space, branch: Branch, write: Step) -> Call | None:
    """The call that an irreversible write begins or ends. None if it did not take place."""
    event = write.event
    if event.status == "kept":
        _note_keeping(space, branch, write)
        return None
    if event.status != "sent":
        for call in reversed(calls_of(space, event)):
            if not is_done(call) and _answers(event, call.event):
                return _end_call(space, call, write)
    if event.status == "failed":
        return None
    return _add_call(space, _new_call(space, branch, write))


def _note_keeping(space: Space, branch: Branch, write: Step) -> None:
    """The branch takes one effect for its own, as it would by using the same idempotency key."""
    event = write.event
    calls = [each for each in calls_of(space, event) if was_made(each) and each.undo is None]
    calls = [each for each in calls if event.digest in (None, each.event.digest)]
    if not calls:
        return
    keeping = _new_call(space, branch, write)
    earlier = [each for each in calls if rival_attempts(space, keeping, each)]
    if not earlier:
        return
    # An alert about a repeat may have said already which one stays.
    kept = max(earlier, key=lambda each: (each.is_kept, is_done(each), each.id))
    if effect_name(kept) is None:
        kept.shared = kept.id
        space.dirty.add(kept.id)
        space.deed_index[effect_name(kept) or ()] = [kept.id]
    keeping.event = replace(event, idempotency_key=kept.event.idempotency_key)
    keeping.shared = kept.shared
    _add_call(space, keeping)


def _new_call(space: Space, branch: Branch, write: Step) -> Call:
    event = write.event
    if not has_deeds(space, event.run):
        for member in map(space.branches.__getitem__, space.runs[event.run].names.values()):
            if member.first.retry_of:
                _link(space, member, member.first.retry_of)
    members = [branch, *map(space.branches.__getitem__, branch.ancestors)]
    line = [_attempt_for(space, each).id for each in members]
    if (parent := members[-1].first.parent) and not space.named(event.run, parent):
        line.append(_attempt_named(space, event.run, parent).id)  # its fork may yet come
    return Call(space.next_moment(), event, write.id, space.now, tuple(line))


def _add_call(space: Space, call: Call) -> Call:
    space.calls[call.id] = call
    _index_call(space, call)
    return call


def _answers(outcome: Event, sent: Event) -> bool:
    """By name, since a reply can come after the branch was forgotten."""
    return (
        outcome.branch == sent.branch
        and (outcome.digest is None or sent.digest in (None, outcome.digest))
        and outcome.idempotency_key in (None, sent.idempotency_key)
    )


def _end_call(space: Space, call: Call, write: Step) -> Call | None:
    outcome, sent = write.event, call.event
    if outcome.status == "failed":
        space.delete("calls", call)
        for entry in _entries(call):
            space.deed_index[entry].remove(call.id)
            if not space.deed_index[entry]:
                del space.deed_index[entry]
        return None
    digest = sent.digest if outcome.digest is None else outcome.digest
    call.event = replace(outcome, digest=digest, idempotency_key=sent.idempotency_key)
    call.at, call.time = write.id, space.now
    space.dirty.add(call.id)
    return call


def note_fork(space: Space, branch: Branch, fork: Event) -> list[Call]:
    """Returns the calls that have turned out to be of one piece of work with others."""
    known = named(space, fork.run, fork.branch)
    if not fork.retry_of:
        if known is not None:
            _attempt_for(space, branch)
        return []
    # Most forks are their branch's first mention, so that no call can be on their side yet.
    own = first_attempt(space, known).id if known and known.branch in (0, branch.id) else 0
    ours = _calls_for(space, fork.run, own) if own else []
    _link(space, branch, fork.retry_of)
    if not ours:
        return []
    merged = _calls_for(space, fork.run, first_attempt(space, space.attempts[own]).id)
    return merged if len(merged) > len(ours) else []


def _calls_for(space: Space, run: str | None, work: int) -> list[Call]:
    return [call for call in calls_in(space, run) if work in works_of(space, call)]


def works_of(space: Space, call: Call) -> set[int]:
    """The first attempt at each piece of work that the call is part of."""
    return {first_attempt(space, space.attempts[each]).id for each in call.attempts}


def _link(space: Space, retry: Branch, name: str) -> None:
    run, live = retry.first.run, space.named(retry.first.run, name)
    if live is not None and live.id != retry.id:
        tried = _attempt_for(space, live)
    else:
        tried = _attempt_named(space, run, name)
        numbered = _NUMBERED.fullmatch(name)
        if numbered and retry.first.branch == f"{numbered[1]}{int(numbered[2]) + 1}":
            # The attempts in between may never have come here, but their names tell the rest.
            _join(space, tried, _attempt_named(space, run, f"{numbered[1]}1"))
    _join(space, _attempt_for(space, retry), tried)


def _join(space: Space, retry: Attempt, tried: Attempt) -> None:
    later, first = first_attempt(space, retry), first_attempt(space, tried)
    if later.id != first.id:
        later.retries, first.is_retried = first.id, True
        first.run_id = first.run_id or first.first.run_id or later.run_id or later.first.run_id
        space.dirty.add(later.id)
    _touch(space, first)


def _attempt_for(space: Space, branch: Branch) -> Attempt:
    first = branch.first
    attempt = named(space, first.run, first.branch)
    if attempt is None or attempt.branch not in (0, branch.id):
        attempt = _new_attempt(space, first)
    if not attempt.branch:
        attempt.branch, attempt.first = branch.id, first
        _note_fate(space, attempt, branch)
    return attempt


def _attempt_named(space: Space, run: str | None, name: str) -> Attempt:
    return named(space, run, name) or _new_attempt(space, Event(space.name, "fork", run, name))


def _new_attempt(space: Space, first: Event) -> Attempt:
    attempt = Attempt(space.next_moment(), first, space.now)
    space.attempts[attempt.id] = attempt
    _index_attempt(space, attempt)
    return attempt


def note_end(space: Space, branch: Branch) -> None:
    if (attempt := attempt_at(space, branch)) is not None:
        _note_fate(space, attempt, branch)
        _touch(space, first_attempt(space, attempt))


def _note_fate(space: Space, attempt: Attempt, branch: Branch) -> None:
    attempt.lost = branch.state == LOST
    if branch.abort is not None:
        attempt.end = (branch.aborted_at, branch.abort)
    elif branch.commit is not None:
        attempt.end = (branch.committed_at, branch.commit)
    attempt.gap = attempt.end is not None and branch.gap
    _touch(space, attempt)


def _touch(space: Space, attempt: Attempt) -> None:
    attempt.time = space.now
    space.dirty.add(attempt.id)


def note_compensation(space: Space, branch: Branch, undo: Event) -> None:
    """It covers the calls of the branch and its descendants, or else those of earlier attempts.

    A `partial` one covers only one of them: the last that was done, or else the last sent.
    """
    if undo.key is None:
        under = undo.prefix or ""
        calls = [c for c in calls_in(space, undo.run) if (c.event.key or "").startswith(under)]
    else:
        calls = calls_of(space, undo)
    undoer = named(space, undo.run, undo.branch)
    covered = [call for call in calls if undoer is not None and undoer.id in call.attempts]
    if not covered and undo.key is not None:
        above = (attempt_at(space, space.branch(each)) for each in branch.ancestors)
        works = {
            first_attempt(space, each).id for each in (undoer, *above) if each and each.retries
        }
        own = {branch.id, *branch.ancestors}
        covered = [call for call in calls if _is_earlier(space, call, undo, works, own)]
    if undo.partial and undo.key is not None:
        standing = [call for call in covered if call.undo is None]
        covered = sorted(standing, key=is_done)[-1:]
    moment = space.next_moment() if covered else 0
    for call in covered:
        for each in same_effect(space, call):  # they were one effect, and it is gone
            each.undo = each.undo or (moment, undo)
            space.dirty.add(each.id)


def _is_earlier(space: Space, call: Call, undo: Event, works: set[int], own: set[int]) -> bool:
    """A branch that was forgotten comes back as a new one, with only its name."""
    return any(
        each.branch not in own
        and (
            first_attempt(space, each).id in works
            or (each.lost and each.first.branch == undo.branch)
        )
        for each in map(space.attempts.__getitem__, call.attempts)
    )


def forget_deeds(space: Space, cutoff: float) -> list[Call]:
    """Forgets, and returns, the calls made by `cutoff` that no finding is about."""
    cited = {finding.call for finding in space.findings.values()}
    gone = [call for call in space.calls.values() if call.time <= cutoff and call.id not in cited]
    space.delete_all("calls", [call.id for call in gone])
    runs = {call.event.run for call in space.calls.values()}
    kept = {each for call in space.calls.values() for each in call.attempts}
    for attempt in space.attempts.values():
        is_recent = attempt.time > cutoff and attempt.first.run in runs
        if attempt.id in kept or is_recent or fate(space, attempt) < SURVIVED:
            kept.add(attempt.id)
            while attempt.retries:
                kept.add((attempt := space.attempts[attempt.retries]).id)
    if gone or len(kept) < len(space.attempts):
        space.delete_all("attempts", [each for each in space.attempts if each not in kept])
        space.calls, space.attempts = space.calls.copy(), space.attempts.copy()  # gives room back
        index_deeds(space)
    return gone
