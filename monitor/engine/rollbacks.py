"""Undo and restore: which value each one puts back, and what it passes over on the way."""

from bisect import bisect_left, bisect_right
from itertools import islice

from monitor.engine.access import FORGOTTEN_CHECKPOINT, note_blind
from monitor.engine.event import Event
from monitor.engine.rows import (
    LOST,
    OPEN,
    ORIGINAL,
    ROLLBACK,
    SEEN,
    SURVIVED,
    WRONG,
    WRONG_AGE,
    Branch,
    Step,
)
from monitor.engine.rules.erasures import suspect_erasure
from monitor.engine.rules.gaps import report_gap
from monitor.engine.rules.leftovers import look_for_leftovers
from monitor.engine.rules.logs import check_undo_of_logs
from monitor.engine.space import Key, Space, generation_of, within
from monitor.engine.values import (
    LOOK_BACK,
    adopt,
    below,
    candidates,
    changed_since,
    checkpoint_of,
    held_at,
    in_checkpoint,
    index_digest,
    is_doubtful,
    learn,
    open_key,
    original,
    with_digest,
)


def on_undo(space: Space, branch: Branch, event: Event) -> None:
    if space.logs:
        check_undo_of_logs(space, branch, event)
    name, prefix = event.key, event.prefix or ""
    if name is not None:
        if name not in space.keys:
            if event.digest is None and not branch.drifted:
                note_blind(space, event)
                return
            open_key(space, name, event, event.digest)
        names = [name]
    elif event.digest is None:
        note_blind(space, event)
        names = sorted(n for n in space.windows.get(branch.id) or () if n.startswith(prefix))
    else:
        note_blind(space, event)
        names = space.key_index().under(prefix)
    for name in names:
        _undo(space, space.keys[name], branch, event)
    if branch.state != OPEN:
        look_for_leftovers(space, names, 0)


def _undo(space: Space, key: Key, branch: Branch, event: Event) -> None:
    steps, digest = space.steps, event.digest
    moment = space.next_moment()
    retracted = False
    window = space.windows.get(branch.id)
    if window is not None and (writes := window.get(key.name)):
        for write_id in writes:
            write = steps[write_id]
            if not (write.undone and write.retracted_by):
                write.retracted_by, write.undone, write.revived_by = moment, True, 0
                space.dirty.add(write_id)
                retracted = True
        writes.clear()
    target: Step | None = steps[key.held]
    if retracted or digest is None:
        target = _step_down(space, key)
    if digest is not None and target is not None and target.digest != digest:
        target = _named_by_undo(space, key, target, digest)
    if target is None or target.id != key.held or retracted or branch.drifted:
        _roll_back(space, key, branch, event, moment, target)
    else:
        note_blind(space, event)


def _step_down(space: Space, key: Key) -> Step:
    value = space.steps[key.held]
    passed = []
    while value.undone and value.retracted_by:
        passed.append(value)
        value = below(space, key, value)
    for each in passed[:-1]:  # so that undoing n writes one by one does not take n² steps
        each.under = value.id
        space.dirty.add(each.id)
    return value


def _named_by_undo(space: Space, key: Key, expected: Step, digest: str) -> Step | None:
    """The value that an undo's digest stands for, when it is not the one underneath."""
    twins = list(islice(with_digest(space, key, digest), LOOK_BACK))
    for twin in twins:
        if not twin.retracted_by and space.branch(twin.branch).state != LOST:
            return twin
    if twins:
        return twins[0]
    if expected.digest is None and space.branch(expected.branch).state < SURVIVED:
        return expected  # a guess, too weak to learn from
    unknown = [
        value
        for value in (*islice(candidates(space, key, space.head.moment), LOOK_BACK), expected)
        if value.digest is None and space.branch(value.branch).state == SURVIVED
    ]
    named = unknown[0] if unknown else original(space, key)
    if named.digest is not None:
        return None
    learn(space, key, named, digest)
    return named


def on_restore(space: Space, branch: Branch, event: Event) -> None:
    note_blind(space, event)
    fork, prefix = checkpoint_of(space, branch), event.prefix or ""
    if event.key is not None:
        names = [event.key] if event.key in space.keys else []
    else:
        names = changed_since(space, fork, prefix)
        if event.generation is not None:
            names = sorted({*names, *_tagged_above(space, event.generation, prefix)})
    forgotten = fork < space.head.horizon
    if forgotten:
        report_gap(space, branch, FORGOTTEN_CHECKPOINT, event)
    for name in names:
        key = space.keys[name]
        if forgotten:
            adopt(space, key, event, SEEN, None)
        else:
            _restore(space, key, branch, event, _restored(space, key, fork, event.generation))
    if branch.state != OPEN:
        look_for_leftovers(space, names, 0)


def _tagged_above(space: Space, generation: int, prefix: str) -> list[str]:
    """Keys that hold a write with a higher generation, which may be from before the fork."""
    if space.tagged is None:
        values = (space.steps[key.held] for key in space.keys.values())
        space.tagged = sorted((tag, v.id) for v in values if (tag := generation_of(v)) is not None)
    start = bisect_left(space.tagged, (generation + 1, 0))
    above = {(tag, i): space.steps[i].key for tag, i in space.tagged[start:]}
    space.tagged[start:] = held = [e for e, name in above.items() if space.keys[name].held == e[1]]
    return [above[entry] for entry in held if above[entry].startswith(prefix)]


def _restored(space: Space, key: Key, fork: int, generation: int | None) -> Step:
    value = in_checkpoint(space, key, fork)
    if generation is None:
        return value
    later = space.steps[key.held]
    while later.id > fork and later.kind != ORIGINAL:
        tag = generation_of(later)
        if tag is not None and tag < generation and not later.retracted_by:
            return later
        later = below(space, key, later)
    while (tag := generation_of(value)) is not None and tag > generation:
        value = below(space, key, value)
    return value


def _restore(space: Space, key: Key, branch: Branch, event: Event, target: Step) -> None:
    window = (space.windows.get(branch.id) or {}).get(key.name, [])
    own = [space.steps[each] for each in window[bisect_right(window, target.id) :]]
    own = [write for write in own if not write.retracted_by]
    if own or target.id != key.held:
        moment = space.next_moment()
        for write in own:
            write.retracted_by, write.undone, write.revived_by = moment, False, 0
            space.dirty.add(write.id)
        _roll_back(space, key, branch, event, moment, target)


def _roll_back(
    space: Space, key: Key, branch: Branch, event: Event, moment: int, target: Step | None
) -> None:
    """Record the step. With no `target`, the undo left a value that the key never held."""
    step = Step(
        moment, key.name, branch.id, event.seq, space.now, ROLLBACK, moment, moment, None, event
    )
    space.steps[moment] = step
    key.steps.append(moment)
    space.window_of(branch.id, key.name)
    for ancestor in branch.ancestors:
        space.window_of(ancestor, key.name)
    if target is None:
        target = step
        _leave_wrong_value(space, key, branch, step)
    else:
        step.holds = target.id
        if target.retracted_by or target.erased or target.branch:
            _put_back(space, key, step, target)
    key.held = target.id
    if space.unsettled is not None or space.tagged is not None:
        space.note_held(key, target)
    if key.scarred and target.digest is not None:
        for twin in list(islice(with_digest(space, key, target.digest), LOOK_BACK)):
            if twin.erased:
                _stand(space, key, twin)
    if key.standing and key.standing[-1] > target.age:
        _erase_above(space, key, branch, step, target)


def _leave_wrong_value(space: Space, key: Key, branch: Branch, step: Step) -> None:
    step.kind, step.age, step.digest, step.under = WRONG, WRONG_AGE, step.event.digest, key.held
    index_digest(key, step)
    covered = space.steps[key.held]
    # What stands after a compensation is whatever the other side says.
    step.reported = covered.event.irreversible and covered.retracted_by == step.id
    if space.now < space.head.amnesia_until or is_doubtful(space, key, _step_down(space, key)):
        report_gap(space, branch, "its undo names a value that missing events may have written")
    for branch_id in (branch.id, *branch.ancestors):
        space.window_of(branch_id, key.name).append(step.id)


def _put_back(space: Space, key: Key, step: Step, target: Step) -> None:
    writer = space.branch(target.branch)
    earlier = target.retracted_by if target.retracted_by != step.id else 0
    if (
        writer.id != step.branch
        and target.kind != WRONG
        and _comes_back(space, key, target, earlier)
    ):
        target.revived_by, step.under = step.id, earlier
        space.dirty.add(target.id)
    if target.retracted_by:
        target.retracted_by = 0
        for branch_id in (writer.id, *writer.ancestors):
            _insert(space.window_of(branch_id, key.name), target.id)
    elif not target.erased:
        return
    _stand(space, key, target)


def _comes_back(space: Space, key: Key, value: Step, retraction: int) -> bool:
    """Whether the key was rid of the value when its branch rolled it back or aborted."""
    writer = space.branch(value.branch)
    moments = [retraction] if retraction else []
    if writer.state == LOST and not value.revived_by:
        moments.append(space.branches[writer.lost_with].aborted_at)
    if not moments or (not retraction and value.id == key.held):
        return False
    then = held_at(space, key, min(moments))
    return then.id != value.id and (then.digest is None or then.digest != value.digest)


def _stand(space: Space, key: Key, value: Step) -> None:
    value.erased = False
    space.dirty.add(value.id)
    if value.age == value.id:
        _insert(key.standing, value.id)


def _insert(ids: list[int], new: int) -> None:
    index = bisect_left(ids, new)
    if ids[index : index + 1] != [new]:
        ids.insert(index, new)


def _erase_above(space: Space, key: Key, branch: Branch, step: Step, target: Step) -> None:
    """Each write leaves `standing` once, so only its first eraser is blamed."""
    standing, equal, erased = key.standing, [], []
    while standing and standing[-1] > target.age:
        write = space.steps[standing.pop()]
        if write.retracted_by:
            continue
        writer = space.branch(write.branch)
        if write.digest is not None and write.digest == target.digest:
            equal.append(write.id)
        else:
            write.erased = True
            space.dirty.add(write.id)
            if not within(writer, branch.id):
                erased.append(write)
        if writer.state == SURVIVED:
            break  # what lies below was replaced for good
    standing.extend(reversed(equal))
    for write in reversed(erased):
        suspect_erasure(space, key, branch, step, write)
