"""A restore reads nothing back, so what it did to a key rests on order alone.

Where another process changed the key within `clock_skew` of the restore or of its checkpoint,
the engine assumes the best, doubts the key, and lets the next look decide.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice
from os.path import commonprefix

from msgspec.structs import replace

from monitor.engine import signals
from monitor.engine.apply.checkpoints import steps_from
from monitor.engine.apply.rollbacks import roll_back
from monitor.engine.state.namespace import Key, Space, within
from monitor.engine.state.rows import LOST, Branch, Step
from monitor.engine.state.stamps import covers, follows, raced
from monitor.engine.state.versions import LOOK_BACK, learn, original, with_digest
from monitor.model.event import Event

_MOST_RESTORES = 16


def note_restore(space: Space, event: Event) -> None:
    """Keep the last restore of each scope. Past a few, the oldest two become one wider one."""
    scope = (event.key, event.prefix or "")
    kept = [each for each in space.head.restores if (each[1].key, each[1].prefix or "") != scope]
    if len(kept) >= _MOST_RESTORES:
        (_, oldest), (moment, older) = kept[:2]
        scopes = [each.key or each.prefix or "" for each in (oldest, older)]
        prefix = commonprefix(scopes)  # noqa: RUF071 - keys are not paths
        kept[:2] = [(moment, replace(older, key=None, prefix=prefix))]
    space.head.restores = (*kept, (space.next_moment(), replace(event, labels=None)))


def racing_steps(space: Space, branch: Branch, restore: Event, fork: int) -> dict[str, Step]:
    """By key, a change that may lie on either side of the restore, or of its checkpoint."""
    skew = space.timing.clock_skew
    found: dict[str, Step] = {}
    if restore.clock is None or restore.generation is not None:
        return found
    names = [restore.key] if restore.key is not None else None
    if names is None and space.key_index().count(restore.prefix or "") < space.tuning.recent:
        names = space.keys_under(restore.prefix or "")
    for moment, edge in ((fork, branch.first), (space.head.moment + 1, restore)):
        if names is None:
            sides = [steps_from(space, moment, way) for way in (-1, 1)]
        else:
            keys = [space.keys[name] for name in names if name in space.keys]
            sides = [_steps_of(space, key, moment, way) for key in keys for way in (-1, 1)]
        for side in sides:
            for step in side:
                if not _is_near(step, edge.seq, 2 * skew):
                    break
                is_other = not within(space.branch(step.branch), branch.id)
                if is_other and raced(step.event, edge, skew) and covers(restore, step.key):
                    found[step.key] = step
    return found


def _steps_of(space: Space, key: Key, moment: int, way: int) -> Iterator[Step]:
    place = bisect_left(key.steps, moment)
    places = range(place, len(key.steps)) if way > 0 else range(place - 1, -1, -1)
    return (space.steps[key.steps[at]] for at in places)


def _is_near(step: Step, seq: int | None, seconds: float) -> bool:
    return step.seq is not None and seq is not None and abs(step.seq - seq) < seconds * 1e6


def doubt(space: Space, key: Key, restorer: Branch, rival: Step, at: int) -> None:
    """Flags the restore's step, at moment `at`, as one that may have left another value."""
    step, first = space.steps[at], original(space, key)
    earlier = space.steps.get(first.missed)
    step.raced, step.missed = True, earlier.missed if earlier and earlier.raced else first.missed
    first.missed, restorer.wrote = at, True
    space.dirty.update((first.id, restorer.id))
    signals.RACED.emit(space, step, rival)


def race_restores(space: Space, key: Key, branch: Branch, event: Event) -> None:
    """A change that was stamped just after a restore may have come just before it."""
    change = space.steps[key.steps[-1]]
    for moment, restore in reversed(space.head.restores) if change.event is event else ():
        restorer = space.named(restore.run, restore.branch)
        if (
            restorer is not None
            and restore.generation is None
            and raced(restore, event, space.timing.clock_skew)
            and covers(restore, key.name)
            and not within(branch, restorer.id)
            and not _began_after(space, key, moment)
        ):
            at = space.next_moment()
            roll_back(space, key, restorer, restore, at, space.steps[key.held])
            doubt(space, key, restorer, change, at)
            return


def _began_after(space: Space, key: Key, restored_at: int) -> bool:
    """Whether this or an earlier `before` found a value that only the restore can have left."""
    place = bisect_left(key.steps, restored_at)
    step = space.steps[key.steps[place]]
    if step.event.op != "restore" or step.raced:
        return False
    covered = space.steps[space.steps[key.steps[place - 1]].holds]
    return bool(step.looked) and covered.digest not in (None, space.steps[step.holds].digest)


def settle_race(space: Space, key: Key, step: Step, look: Event, digest: str) -> bool:
    """Take the look as what the restore read back, if it surely came after the race."""
    held, skew = space.steps[key.held], space.timing.clock_skew
    twins = list(islice(with_digest(space, key, digest), LOOK_BACK))
    # The assumed value, and the restorer's own, were there before the restore too.
    proves_nothing_early = held.digest in (None, digest) or any(t.id > step.branch for t in twins)
    if proves_nothing_early and not follows(look, step.event, skew):
        return False
    rivals = map(space.steps.__getitem__, key.steps[-LOOK_BACK:-1])
    if not all(follows(look, each.event, skew) for each in rivals if each.branch != step.branch):
        return False
    first = original(space, key)
    if not twins and held.digest is not None and first.digest is None:
        learn(space, key, first, digest)
        twins = [first]
    if first.missed == step.id:
        first.missed = step.missed
        space.dirty.add(first.id)
    restorer = space.branch(step.branch)
    if twins and held.digest not in (None, digest):
        kept = (t for t in twins if not t.retracted_by and space.branch(t.branch).state != LOST)
        read_back = replace(step.event, digest=digest)
        moment, _ = space.next_moment(), space.next_moment()  # the second is kept for the look
        roll_back(space, key, restorer, read_back, moment, next(kept, twins[0]))
        space.steps[key.steps[-1]].seq = look.seq
    signals.ROLLED_BACK.emit(space, restorer, [key.name])
    return True
