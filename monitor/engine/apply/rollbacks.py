"""What undo and restore share: putting a value back, and erasing the writes above it."""

from itertools import islice

from monitor.engine import signals
from monitor.engine.apply.sight import report_gap
from monitor.engine.state.holes import may_have_changed, may_lack_branches
from monitor.engine.state.namespace import Key, Space, insert, within
from monitor.engine.state.rows import (
    LOST,
    ROLLBACK,
    SEEN,
    SURVIVED,
    WRONG,
    WRONG_AGE,
    Branch,
    Step,
)
from monitor.engine.state.versions import (
    LOOK_BACK,
    below,
    held_at,
    index_digest,
    with_digest,
)
from monitor.model.event import Event


def roll_back(
    space: Space, key: Key, branch: Branch, event: Event, moment: int, target: Step | None
) -> None:
    """Record the step. With no `target`, the undo left a value that the key never held."""
    step = Step(
        moment, key.name, branch.id, event.seq, space.now, ROLLBACK, moment, moment, None, event
    )
    space.steps[moment] = step
    key.steps.append(moment)
    if branch.id:
        space.window_of(branch.id, key.name)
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
    if key.has_erasure and target.digest is not None:
        for twin in list(islice(with_digest(space, key, target.digest), LOOK_BACK)):
            if twin.erased:
                _make_intact(space, key, twin)
    if key.intact and key.intact[-1] > target.age:
        _erase_above(space, key, branch, step, target)


def _leave_wrong_value(space: Space, key: Key, branch: Branch, step: Step) -> None:
    step.kind, step.age, step.digest, step.covered = WRONG, WRONG_AGE, step.event.digest, key.held
    index_digest(key, step)
    covered = space.steps[key.held]
    # A compensated effect may leave any value, so that value is never reported as a leftover.
    step.reported = covered.event.irreversible and covered.retracted_by == step.id
    if may_lack_branches(space) or may_have_changed(space, key, step_down(space, key)):
        report_gap(space, branch, "its undo names a value that missing events may have written")
    _owe_undo(space, key, step)
    signals.LEFT_NEW_VALUE.emit(space, step, branch)


def _put_back(space: Space, key: Key, step: Step, target: Step) -> None:
    writer = space.branch(target.branch)
    earlier = target.retracted_by if target.retracted_by != step.id else 0
    if (
        writer.id != step.branch
        and target.kind != WRONG
        and _comes_back(space, key, target, earlier)
    ):
        target.revived_by, step.reverses = step.id, earlier
        space.dirty.add(target.id)
    if target.retracted_by:
        target.retracted_by = 0
        for branch_id in (writer.id, *writer.ancestors) if space.retracted else ():
            space.retracted.pop((branch_id, key.name), None)
        _owe_undo(space, key, target)
    elif not target.erased:
        return
    _make_intact(space, key, target)


def _owe_undo(space: Space, key: Key, value: Step) -> None:
    """Adds the value to those that its branch has yet to undo."""
    insert(space.window_of(value.branch, key.name), value.id)
    if key.owned is not None:
        insert(key.owned, value.id)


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


def _make_intact(space: Space, key: Key, value: Step) -> None:
    value.erased = False
    space.dirty.add(value.id)
    if value.age == value.id:
        insert(key.intact, value.id)


def _erase_above(space: Space, key: Key, branch: Branch, step: Step, target: Step) -> None:
    """Each write leaves `intact` once, so only its first eraser is blamed."""
    intact, equal, erased = key.intact, [], []
    while intact and intact[-1] > target.age:
        write = space.steps[intact.pop()]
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
            break  # this survivor had already replaced the older writes
    while equal:
        intact.append(equal.pop())
    for write in reversed(erased):
        if write.kind != SEEN and space.branch(write.branch).state != LOST:
            write.erasers += (step.id,)
            key.has_erasure = True
            space.note_unsettled(key, space.steps[key.held])
            branch.wrote = True  # so that it is reported as abandoned if it never ends
            signals.ERASED.emit(space, step, write)


def step_down(space: Space, key: Key) -> Step:
    value = space.steps[key.held]
    passed = []
    while value.undone and value.retracted_by:
        passed.append(value)
        value = below(space, key, value)
    for each in passed[:-1]:  # so that undoing n writes one by one does not take n² steps
        each.covered = value.id
        space.dirty.add(each.id)
    return value
