"""Which value an undo puts back."""

from bisect import bisect_left
from collections.abc import Iterable
from itertools import islice

from monitor.engine import signals
from monitor.engine.apply.checkpoints import changed_since, note_visit
from monitor.engine.apply.looks import take_before
from monitor.engine.apply.races import race_restores
from monitor.engine.apply.rollbacks import roll_back, step_down
from monitor.engine.apply.sight import note_blind
from monitor.engine.state.namespace import Key, Space, within
from monitor.engine.state.overlay import look_up
from monitor.engine.state.rows import (
    LOST,
    OPEN,
    SEEN,
    SURVIVED,
    WRITE,
    Branch,
    Step,
)
from monitor.engine.state.versions import (
    LOOK_BACK,
    below,
    candidates,
    learn,
    open_key,
    original,
    put,
    with_digest,
)
from monitor.engine.state.windows import keys_of, writes_on
from monitor.model.event import ABSENT, Event


def on_undo(space: Space, branch: Branch, event: Event) -> None:
    name, prefix = event.key, event.prefix or ""
    if name is not None:
        key, before = look_up(space.keys, name), event.before
        was_restored = space.head.restores and space.was_restored(name)
        if key is None:
            if event.digest is None and before is None and not branch.drifted:
                note_blind(space, event)
                return
            key = open_key(space, name, event, event.digest if before is None else before)
        elif before is not None and (
            space.steps[key.held].digest != before or key.held != key.steps[-1] or was_restored
        ):
            take_before(space, key, branch, event, before)
        _undo(space, key, branch, event)
        if was_restored:
            race_restores(space, key, branch, event)
        for listener in signals.ROLLED_BACK.listeners:
            listener(space, branch, [name])
        return
    note_blind(space, event)
    names = _own_keys(space, branch, prefix) if event.digest is None else space.keys_under(prefix)
    for name in names:
        _undo(space, space.keys[name], branch, event)
        if space.head.restores and space.was_restored(name):
            race_restores(space, space.keys[name], branch, event)
    signals.ROLLED_BACK.emit(space, branch, names)


def _own_keys(space: Space, branch: Branch, prefix: str) -> list[str]:
    """The keys under the prefix on which the subtree may have something left to undo."""
    names: Iterable[str] = keys_of(space, branch)
    if branch.state == OPEN and not branch.drifted:
        visits = space.visits
        last = visits.get(("undo", prefix, branch.id)) or visits.get(("undo", prefix, 0))
        if last is not None and within(space.branch(last.branch), branch.id):
            since = space.head.moment - last.ended
            if len(list(islice(keys_of(space, branch), since + 1))) > since:
                rest = keys_of(space, branch, last.branch)
                names = [*changed_since(space, last.ended, prefix), *rest]
        note_visit(space, "undo", branch, 0, prefix, ())
        names = (name for name in names if any(writes_on(space, branch, space.keys[name])))
    return sorted({name for name in names if name.startswith(prefix)})


def _undo(space: Space, key: Key, branch: Branch, event: Event) -> None:
    steps, digest = space.steps, event.digest
    moment = space.next_moment()
    retracted = _retract(space, key, branch, moment)
    expected = step_down(space, key) if retracted or digest is None else steps[key.held]
    target: Step | None = expected
    if digest is not None and expected.digest != digest:
        if retracted and _may_be_a_merge(space, key, event, retracted, expected):
            _merge(space, key, branch, event, moment, expected)
            return
        target = _named_by_undo(space, key, branch, expected, digest)
    unexplained = not retracted and target is not None and expected.kind == SEEN
    if target is None or target.id != key.held or retracted or branch.drifted:
        roll_back(space, key, branch, event, moment, target)
        if unexplained:
            signals.LEFT_NEW_VALUE.emit(space, steps[moment], branch)
    elif digest is None and event.key is not None:
        roll_back(space, key, branch, event, moment, target)  # the next look will check it
    else:
        note_blind(space, event)


def _retract(space: Space, key: Key, branch: Branch, moment: int) -> list[Step]:
    if branch.id in space.children:
        writes = list(writes_on(space, branch, key))[::-1]
    else:  # most branches have no children, and need no search
        window = look_up(space.windows, branch.id)
        ids = None if window is None else look_up(window, key.name)
        writes = [] if ids is None else [space.steps[each] for each in ids]
    for write in writes:
        write.retracted_by, write.undone, write.revived_by = moment, True, 0
        space.note_change(write.id)
        space.windows[write.branch][key.name].clear()
    return writes


def _may_be_a_merge(space: Space, key: Key, undo: Event, own: list[Step], rest: Step) -> bool:
    """Whether the undo may have taken its branch's part out of a value that others share."""
    if undo.partial:
        since = len(key.steps) - bisect_left(key.steps, own[0].id)
        return since > len(own) or any(write.merged for write in own)
    if undo.digest == ABSENT or next(with_digest(space, key, undo.digest or ""), None):
        return False
    if any(write.merged for write in own):
        return True
    if rest.id < own[0].id or space.branch(rest.branch).state == LOST:
        return False
    # If the original is unknown, the undo likely put it back, unless a write built on the loser's.
    return below(space, key, own[0]).digest is not None or rest.event.before is not None


def _merge(space: Space, key: Key, branch: Branch, undo: Event, moment: int, rest: Step) -> None:
    """What the undo left counts as a new write by the last writer, and survives if that does."""
    roll_back(space, key, branch, undo, moment, rest)
    owner = space.branch(rest.branch)
    first = owner.first
    write = Event(space.name, "write", first.run, first.branch, undo.seq, key.name, undo.digest)
    value = put(space, key, owner.id, write, WRITE, undo.digest)
    value.merged = True
    if owner.id:
        space.window_of(owner.id, key.name).append(value.id)
    if not undo.partial:
        signals.LEFT_NEW_VALUE.emit(space, space.steps[moment], owner)


def _named_by_undo(
    space: Space, key: Key, branch: Branch, expected: Step, digest: str
) -> Step | None:
    """The value that an undo's digest stands for, when it is not the one underneath."""
    twins = list(islice(with_digest(space, key, digest), LOOK_BACK))
    for twin in twins:
        if not twin.retracted_by and space.branch(twin.branch).state != LOST:
            return twin
    if twins:
        return twins[0]
    if expected.digest is None and space.branch(expected.branch).state < SURVIVED:
        return expected  # this is only a guess, so the digest is not recorded
    unknown = [
        value
        for value in (*islice(candidates(space, key, space.head.moment), LOOK_BACK), expected)
        if value.digest is None and space.branch(value.branch).state == SURVIVED
    ]
    named = unknown[0] if unknown else original(space, key)
    if named.digest is not None:
        return None
    if not _may_be_halfway(space, key, branch):
        learn(space, key, named, digest)
    return named


def _may_be_halfway(space: Space, key: Key, branch: Branch) -> bool:
    """Undoing writes one by one shows the earlier ones, whose digests may never have been told."""
    recent = (space.steps[each] for each in key.steps[-LOOK_BACK:] if each > branch.id)
    taken_out = [step for step in recent if step.kind == WRITE and step.retracted_by]
    return any(write.digest is None for write in taken_out[:-1])
