"""Which keys a restore changes, and which value it puts back in each."""

from bisect import bisect_left, bisect_right

from monitor.engine.event import Event
from monitor.engine.rollbacks import roll_back
from monitor.engine.rows import (
    OPEN,
    ORIGINAL,
    SEEN,
    Branch,
    Step,
)
from monitor.engine.rules.gaps import report_gap
from monitor.engine.rules.leftovers import look_for_leftovers
from monitor.engine.sight import FORGOTTEN_CHECKPOINT, note_blind
from monitor.engine.space import Key, Space, generation_of
from monitor.engine.values import (
    adopt,
    below,
    changed_since,
    checkpoint_of,
    in_checkpoint,
)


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
    above = {(tag, i): space.steps[i].key for tag, i in space.tagged[start:] if i in space.steps}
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
        roll_back(space, key, branch, event, moment, target)
