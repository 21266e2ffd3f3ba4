"""Which keys a restore changes, and which value it puts back in each."""

from bisect import bisect_left

from monitor.engine import signals
from monitor.engine.apply.checkpoints import changed_since, note_visit, to_visit
from monitor.engine.apply.races import doubt, note_restore, racing_steps
from monitor.engine.apply.rollbacks import roll_back
from monitor.engine.apply.sight import FORGOTTEN_CHECKPOINT, note_blind, report_gap
from monitor.engine.state.holes import lacks_checkpoint
from monitor.engine.state.namespace import Key, Space, generation_of
from monitor.engine.state.rows import (
    OPEN,
    ORIGINAL,
    SEEN,
    Branch,
    Step,
)
from monitor.engine.state.versions import (
    adopt,
    below,
    checkpoint_of,
    in_checkpoint,
    original,
)
from monitor.engine.state.windows import writes_on
from monitor.model.event import Event


def on_restore(space: Space, branch: Branch, event: Event) -> None:
    note_blind(space, event)
    fork, prefix = checkpoint_of(space, branch), event.prefix or ""
    forgotten = lacks_checkpoint(space, branch)
    if event.key is not None:
        names = [event.key] if event.key in space.keys else []
    else:
        if forgotten or branch.state != OPEN:
            names = changed_since(space, fork, prefix)
        else:
            names = to_visit(space, "restore", branch, fork, prefix)
        if event.generation is not None:
            names = sorted({*names, *_tagged_above(space, event.generation, prefix)})
    if forgotten:
        report_gap(space, branch, FORGOTTEN_CHECKPOINT, event)
    rivals = {} if forgotten else racing_steps(space, branch, event, fork)
    names = sorted({*names, *rivals}) if rivals else names
    note_restore(space, event)
    astray = []  # keys that a generation or a race leaves with another value than the checkpoint's
    for name in names:
        key = space.keys[name]
        if forgotten:
            adopt(space, key, event, SEEN, None)
            continue
        if name in rivals:
            _assume_the_best(space, key, branch, event, rivals[name])
            astray.append(name)
            continue
        value = in_checkpoint(space, key, fork)
        target = _of_generation(space, key, value, fork, event.generation)
        _restore(space, key, branch, event, target)
        if target is not value:
            astray.append(name)
    if event.key is None and not forgotten:
        note_visit(space, "restore", branch, fork, prefix, astray)
    signals.ROLLED_BACK.emit(space, branch, names)


def _assume_the_best(space: Space, key: Key, branch: Branch, event: Event, rival: Step) -> None:
    moment = space.next_moment()
    own = _writes_above(space, key, branch, original(space, key))
    _retract(space, own, moment)
    target = space.steps[key.held]
    while target.retracted_by:
        target = below(space, key, target)
    roll_back(space, key, branch, event, moment, target)
    doubt(space, key, branch, rival, moment)


def _tagged_above(space: Space, generation: int, prefix: str) -> list[str]:
    """Keys that hold a write with a higher generation, which may be from before the fork."""
    if space.tagged is None:
        values = (space.steps[key.held] for key in space.keys.values())
        space.tagged = sorted((tag, v.id) for v in values if (tag := generation_of(v)) is not None)
    start = bisect_left(space.tagged, (generation + 1, 0))
    above = {(tag, i): space.steps[i].key for tag, i in space.tagged[start:] if i in space.steps}
    space.tagged[start:] = held = [e for e, name in above.items() if space.keys[name].held == e[1]]
    return [above[entry] for entry in held if above[entry].startswith(prefix)]


def _of_generation(space: Space, key: Key, value: Step, fork: int, generation: int | None) -> Step:
    """What a restore to that generation puts back, where the checkpoint holds `value`."""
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
    own = _writes_above(space, key, branch, target)
    if own or target.id != key.held:
        moment = space.next_moment()
        _retract(space, own, moment)
        roll_back(space, key, branch, event, moment, target)


def _retract(space: Space, writes: list[Step], moment: int) -> None:
    for write in writes:
        write.retracted_by, write.undone, write.revived_by = moment, False, 0
        space.dirty.add(write.id)


def _writes_above(space: Space, key: Key, branch: Branch, target: Step) -> list[Step]:
    """The writes of the branch's subtree that the restore is about to retract."""
    low, high = space.retracted.get((branch.id, key.name), (0, 0))
    after = max(target.id, high) if low <= target.id else target.id
    writes = list(writes_on(space, branch, key, after))
    if high or len(writes) > space.tuning.recent:  # a retry loop must not revisit every try
        space.retracted[branch.id, key.name] = (target.id, key.steps[-1])
    return [write for write in writes if not write.retracted_by]
