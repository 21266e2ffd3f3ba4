"""What a key holds, held, and ought to hold."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from typing import Final

from monitor.engine.state.namespace import Key, Space
from monitor.engine.state.overlay import look_up
from monitor.engine.state.rows import (
    ADOPTED,
    LOST,
    ORIGINAL,
    ORIGINAL_AGE,
    ROLLBACK,
    SEEN,
    SURVIVED,
    UNPLACED,
    WRONG,
    Branch,
    Step,
)
from monitor.model.event import Event, Op

LOOK_BACK: Final = 64
"""How many undecided writes are looked through at once. Past it, a finding waits for them."""


def open_key(space: Space, name: str, event: Event, digest: str | None) -> Key:
    moment = space.next_moment()
    space.steps[moment] = Step(
        moment, name, 0, event.seq, space.now, ORIGINAL, moment, ORIGINAL_AGE, digest
    )
    key = space.keys[name] = Key(name, moment, [moment], [])
    if space.key_names is not None:
        space.key_names.add(name)
    return key


def put(
    space: Space, key: Key, branch_id: int, event: Event, kind: int, digest: str | None
) -> Step:
    """Put a new value on top."""
    moment = space.next_moment()
    value = space.steps[moment] = Step(
        moment,
        key.name,
        branch_id,
        event.seq,
        space.now,
        kind,
        moment,
        moment,
        digest,
        event,
        key.held,
    )
    key.held = moment
    key.steps.append(moment)
    key.intact.append(moment)
    if key.live is not None:
        key.live.append(moment)
    if key.owned is not None:
        key.owned.append(moment)
    if key.by_digest is not None:
        index_digest(key, value)
    if space.unsettled is not None or space.tagged is not None:
        space.note_held(key, value)
    return value


def adopt(space: Space, key: Key, shown_by: Event, kind: int, digest: str | None) -> Step:
    """Take a value that no event wrote as an outsider's write."""
    # As evidence, the event has to adopt the value in the same way again.
    op: Op = "read" if kind == SEEN else "write"
    event = Event(
        space.name, op, seq=shown_by.seq, key=key.name, digest=digest, inspect=kind == SEEN
    )
    return put(space, key, 0, event, kind, digest)


def learn(space: Space, key: Key, value: Step, digest: str) -> None:
    value.digest = digest
    space.dirty.add(value.id)
    index_digest(key, value)


def index_digest(key: Key, value: Step) -> None:
    if key.by_digest is not None and value.digest is not None:
        insort(key.by_digest.setdefault(value.digest, []), value.id)


def original(space: Space, key: Key) -> Step:
    return space.steps[key.steps[0]]


def below(space: Space, key: Key, value: Step) -> Step:
    return look_up(space.steps, value.covered) or original(space, key)


def step_at(space: Space, key: Key, moment: int) -> Step:
    return space.steps[key.steps[max(bisect_right(key.steps, moment) - 1, 0)]]


def held_at(space: Space, key: Key, moment: int) -> Step:
    return space.steps[step_at(space, key, moment).holds]


def in_checkpoint(space: Space, key: Key, moment: int) -> Step:
    """What a checkpoint taken at that moment holds for the key."""
    following = bisect_right(key.steps, moment)
    if not following and original(space, key).segment:  # a stub for what is archived
        following = 1
    if following < len(key.steps):
        step = space.steps[key.steps[following]]
        # An unreported write is noticed after it happened, maybe before the checkpoint.
        if step.kind in (ADOPTED, SEEN):
            return step
    return held_at(space, key, moment)


def checkpoint_of(space: Space, branch: Branch) -> int:
    if branch.checkpoint == UNPLACED:
        branch.checkpoint = moment_of(space, branch.first.seq or 0)
        space.dirty.add(branch.id)
    return branch.checkpoint


def newest_first(space: Space) -> Iterator[Step]:
    return map(space.steps.__getitem__, reversed(space.steps))


def moment_of(space: Space, seq: int) -> int:
    """Where an event that came late belongs among the steps."""
    for step in newest_first(space):
        if step.seq is None or step.seq <= seq:
            return max(step.id, space.archived_by(seq))
    return space.archived_by(seq)


def read_back_undo(space: Space, value: Step) -> Step | None:
    """The undo that took this write out, if it read back another value."""
    undo = look_up(space.steps, value.retracted_by)
    return undo if undo and undo.event.digest not in (None, value.digest) else None


def with_digest(space: Space, key: Key, digest: str) -> Iterator[Step]:
    """Values with this digest, newest first. Of the losers', only the newest."""
    if key.by_digest is None:
        key.by_digest = {}
        for step_id in key.steps:
            index_digest(key, space.steps[step_id])
    ids = key.by_digest.get(digest, [])
    passed_a_loser = False
    for index in range(len(ids) - 1, -1, -1):
        value = space.steps[ids[index]]
        if space.branch(value.branch).state == LOST:
            if passed_a_loser:
                del ids[index]
                continue
            passed_a_loser = True
        yield value


def _live(space: Space, key: Key) -> list[int]:
    if key.live is None:
        key.live = [each for each in key.steps if space.steps[each].kind not in (ROLLBACK, WRONG)]
    return key.live


def counts_at(value: Step, moment: int) -> bool:
    # A write that its own branch took back is not owed to anyone, even if the branch commits.
    return not value.retracted_by or value.retracted_by > moment


def candidates(space: Space, key: Key, moment: int) -> Iterator[Step]:
    """The writes that may turn out to be the rightful one at that moment, newest first."""
    live = _live(space, key)
    for index in range(max(bisect_right(live, moment), 1) - 1, -1, -1):
        value = space.steps[live[index]]
        state = space.branch(value.branch).state
        if state == LOST:
            del live[index]
        elif counts_at(value, moment):
            yield value
            if state == SURVIVED:
                return


def successors(space: Space, key: Key, value: Step, moment: int) -> Iterator[Step]:
    """Later writes that may have replaced this one rightfully by that moment, oldest first."""
    live = _live(space, key)
    index = bisect_left(live, value.id + 1)
    while index < len(live) and live[index] <= moment:
        later = space.steps[live[index]]
        if space.branch(later.branch).state == LOST:
            del live[index]
            continue
        if counts_at(later, moment):
            yield later
        index += 1


def undecided_write(space: Space, key: Key) -> Step | None:
    for step_id in islice(reversed(key.steps), LOOK_BACK):
        step = space.steps[step_id]
        if step.kind != ROLLBACK and space.branch(step.branch).state < SURVIVED:
            return step
    return None


def may_lack_a_write(space: Space, key: Key, saw: Step, moment: int) -> bool:
    for count, value in enumerate(candidates(space, key, moment)):
        if value.age <= saw.age:
            break
        if (value.erasers and not value.reported) or count == LOOK_BACK:
            return True
    return False


def last_own_step(space: Space, branch: Branch, name: str) -> Step | None:
    """Its latest write on the key or, failing that, its latest rollback."""
    pending = map(space.steps.__getitem__, reversed(space.windows[branch.id][name]))
    history = takewhile(branch.id.__lt__, reversed(space.keys[name].steps))
    steps = chain(pending, map(space.steps.__getitem__, history))
    return next((step for step in steps if step.branch == branch.id), None)
