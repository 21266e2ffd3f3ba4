"""Whether an event's verdict could depend on history that is archived, or was evicted.

Most events need only the last value of their key. The past matters to one that names another
value, goes back to an older moment, or comes late.
"""

from collections.abc import Callable
from math import inf
from typing import Final

from monitor.engine.eviction import tombstones
from monitor.engine.state.holes import (
    is_before_an_eviction,
    is_tracked,
    lacks_checkpoint,
    with_tombstones,
)
from monitor.engine.state.namespace import Key, within
from monitor.engine.state.overlay import look_up
from monitor.engine.state.rows import (
    LOST,
    OPEN,
    OUTSIDER,
    SURVIVED,
    UNPLACED,
    WRITE,
    WRONG,
    Branch,
    Step,
)
from monitor.engine.state.versions import LOOK_BACK, open_key
from monitor.engine.store.loading import OutOfReach
from monitor.engine.store.resident import Resident
from monitor.engine.store.signatures import checksum, subject
from monitor.engine.store.stored import Summary
from monitor.engine.verdicts.catalog import earliest_seq_needed
from monitor.model.event import ABSENT, Event
from monitor.model.parts import is_row_change

ON_KEYS: Final = frozenset({"read", "write", "undo", "restore"})

_MOST_DOUBTED: Final = 16  # prefixes; past that, the whole namespace is doubted


def is_plain(space: Resident, event: Event) -> bool:
    """A quick look that spares most events `need_of`: their key is new, or as it was left."""
    archive, name, op, run = space.archive, event.key, event.op, event.run
    has_holes = space.now < space.holes_until
    if has_holes and not _is_by_a_known_branch(space, event):
        return False
    if run not in space.runs and run in archive.runs:
        return False
    if name is not None and not has_holes and name not in archive.last:
        return True  # all of the key's history is in memory
    if name is None:
        return op not in ON_KEYS
    if earliest_seq_needed(event) is not None:
        return False
    key, found = look_up(space.keys, name), event.digest if op == "read" else event.before
    if found is None or space.late or event.snapshot:
        return False
    if key is not None and len(key.steps) > 1:
        held = space.steps[key.held]
        return held.digest == found and (op != "undo" or _is_own(space, key, held, event))
    last = archive.last.get(name)
    if last is None:
        return op != "undo" and key is not None and found == space.steps[key.held].digest
    digest, number = last
    if found != digest or op == "undo" or (space.head.restores and space.was_restored(name)):
        return False
    if number in archive.unchecked or (key is not None and space.steps[key.held].segment != number):
        return False
    if key is None and op == "write":
        _add_stub(space, name, event)
    return True


def _is_by_a_known_branch(space: Resident, event: Event) -> bool:
    """Whether no hole can bear on the event, apart from its key's history."""
    if event.irreversible or event.op == "restore" or space.now < space.head.dropped.until:
        return False
    if event.op == "fork":
        return event.parent is None and event.retry_of is None
    branch = space.named(event.run, event.branch)
    return event.branch is None if branch is None else not branch.mixed


def _is_own(space: Resident, key: Key, held: Step, undo: Event) -> bool:
    """Whether an open branch takes back its own write, and puts back the stub below it."""
    if held.kind != WRITE or not held.branch or undo.digest != space.steps[key.steps[0]].digest:
        return False
    writer = space.branches[held.branch]
    first = writer.first
    return writer.state == OPEN and first.branch == undo.branch and first.run == undo.run


def need_of(space: Resident, event: Event) -> dict[str, int] | None:
    """By key, the oldest segment to load; ask again after that. Raises OutOfReach.

    It gives the event's key its stub. The event's run must have been loaded.
    """
    is_evicted = space.now < space.holes_until
    wanted = _need_of_keys(space, event, is_evicted)
    if is_evicted and tombstones.is_evicted(space, event):
        raise OutOfReach
    if is_evicted and not wanted and (event.snapshot or event.op == "restore"):
        _check_checkpoint(space, event)
    elif is_evicted and event.op == "write" and event.before is None and event.digest is not None:
        tombstones.recognise(space, event.key or "", event, event.digest)  # it may change nothing
    return wanted


def _check_checkpoint(space: Resident, event: Event) -> None:
    """An open branch can go back over evicted history, for the keys that did not change in it."""
    branch = space.named(event.run, event.branch)
    if branch is None:
        return
    if lacks_checkpoint(space, branch):
        raise OutOfReach
    if is_tracked(branch) and tombstones.was_changed(space, event, branch.checkpoint):
        if event.op != "restore":
            raise OutOfReach
        tombstones.restore_in_part(space, branch, event)
        doubt_keys(space, event)


def _need_of_keys(space: Resident, event: Event, is_evicted: bool) -> dict[str, int] | None:
    op, name = event.op, event.key
    if op not in ON_KEYS:
        return None
    key = None
    if name is not None:
        key = space.keys.get(name)
        if key is None and name in space.archive.last:
            key = _add_stub(space, name, event)
    goes_back = space.late or event.snapshot or op == "undo" or op == "restore"
    oldest = _for_moment(space, event) if goes_back else 0
    if (since := earliest_seq_needed(event)) is not None:
        needed = _for_seq(space, since - 1e6 * space.timing.clock_skew)
        oldest = min(filter(None, (oldest, needed)), default=0)
    if oldest:
        if name is None:
            if wanted := _changed_under(space, event.prefix or "", oldest):
                return wanted
        elif space.segment_below(name) >= oldest:
            return {name: oldest}
    if name is None:
        is_wipe = op == "undo" and event.digest is not None
        return _for_wipe(space, event) if is_wipe else None
    if not is_evicted and (key is None or not space.steps[key.steps[0]].segment):
        return None
    number = space.segment_below(name) if key and _needs_last_steps(space, key, event) else 0
    if not number and event.before is not None and not is_row_change(event):
        number = _for_value(space, name, event, event.before, is_look=True)
    if not number and op != "write" and event.digest is not None:
        number = _for_value(space, name, event, event.digest, is_look=op == "read")
    return {name: number} if number else None


def _needs_last_steps(space: Resident, key: Key, event: Event) -> bool:
    if event.op == "undo" and not key.intact and space.steps[key.held].kind == WRONG:
        return True  # it may pass over one more survivor
    found = event.digest if event.op == "read" else event.before
    is_rewrite = event.op == "write" and space.steps[key.held].digest == event.digest
    if is_rewrite and event.clock is not None and found not in (None, event.digest):
        return len(key.steps) == 1  # the value may have been only read so far, ahead of this write
    if found is not None or event.clock is None or len(key.steps) > 1 or event.op == "restore":
        return False
    # Only the stamps put it after the key's last change, which must then be no close thing.
    below, since = space.segment_below(key.name), (event.seq or 0) - 1e6 * space.timing.clock_skew
    return below > 0 and _is_above(space.archive.summary(below).seq, since)


def _add_stub(space: Resident, name: str, event: Event) -> Key:
    digest, number = space.archive.last[name]
    key = open_key(space, name, event, digest)
    first = space.steps[key.held]
    first.segment = number
    if space.head.missed.moment > space.archive.summary(number).moment:
        first.missed = first.id
    return key


def _oldest(space: Resident, matters: Callable[[Summary], bool]) -> int:
    return next((each.number for each in space.archive.segments if matters(each)), 0)


def _is_above(highest: int | None, number: float) -> bool:
    return highest is not None and highest > number


def _for_moment(space: Resident, event: Event) -> int:
    """The oldest segment with steps that the event may go back over, or 0."""
    branch, generation = space.named(event.run, event.branch), event.generation
    if event.op == "undo" and not space.late and (branch is None or branch.state < SURVIVED):
        return 0
    numbers = [_for_seq(space, event.seq or 0)] if space.late else []
    if event.op == "restore" and generation is not None:
        if any(_is_above(each.generation, generation) for each in with_tombstones(space)):
            raise OutOfReach
        numbers.append(_oldest(space, lambda each: _is_above(each.generation, generation)))
    elif event.op == "restore" and event.clock is not None:
        fork = (branch.first if branch else event).seq or 0
        # The tombstones of changes since a checkpoint include those that raced with its fork.
        checkpoint = branch.checkpoint if branch and is_tracked(branch) else space.head.moment
        numbers.append(_for_seq(space, fork - 2e6 * space.timing.clock_skew, checkpoint))
    if branch is not None and event.op == "undo":
        numbers.append(_for_own(space, branch))
    elif event.op == "restore" or event.snapshot:
        # A parent that turns up only now gets the checkpoint of its first child.
        children = space.parentless.get((event.run, event.branch or ""), ())
        for each in [branch] if branch else map(space.branch, children):
            numbers.append(_for_checkpoint(space, each))
    return min(filter(None, numbers), default=0)


def _for_checkpoint(space: Resident, branch: Branch) -> int:
    if branch.checkpoint == UNPLACED:
        return _for_seq(space, branch.first.seq or 0)
    if branch.checkpoint >= space.archive.top or lacks_checkpoint(space, branch):
        return 0  # the second is reported as a forgotten checkpoint
    return _oldest(space, lambda each: each.top > branch.checkpoint)


def _for_seq(space: Resident, seq: float, moment: float = inf) -> int:
    """The oldest segment with a higher `seq`. No hole up to that moment may have one."""
    if any(each.moment <= moment and _is_above(each.seq, seq) for each in with_tombstones(space)):
        raise OutOfReach
    return _oldest(space, lambda each: _is_above(each.seq, seq))


def _for_own(space: Resident, branch: Branch) -> int:
    """An undo takes back its subtree's steps, which may be archived if the branch has ended."""
    if branch.state < SURVIVED:
        return 0
    eldest = branch.eldest or branch.id
    if with_tombstones(space) and (
        eldest < space.head.dropped.moment or is_before_an_eviction(space, eldest)
    ):
        raise OutOfReach
    return _oldest(space, lambda each: each.top > eldest) if eldest < space.archive.top else 0


def _changed_under(space: Resident, prefix: str, oldest: int) -> dict[str, int]:
    if space.loaded.get(prefix, inf) <= oldest:
        return {}
    if oldest <= space.too_far:
        raise OutOfReach
    names = (
        name for name in space.archive.keys_under(prefix) if space.segment_below(name) >= oldest
    )
    if not (wanted := dict.fromkeys(names, oldest)):
        space.loaded[prefix] = oldest
    return wanted


def _for_wipe(space: Resident, undo: Event) -> dict[str, int]:
    """An undo with a digest sets every key under its prefix."""
    if with_tombstones(space):
        raise OutOfReach
    prefix, digest = undo.prefix or "", undo.digest or ""
    for name in space.archive.keys_under(prefix):
        if name not in space.keys and space.archive.last[name][0] != digest:
            _add_stub(space, name, undo)
    names = space.keys_under(prefix)
    needs = {name: _for_value(space, name, undo, digest, is_look=False) for name in names}
    return {name: number for name, number in needs.items() if number}


def _for_value(space: Resident, name: str, event: Event, digest: str, is_look: bool) -> int:
    """The segment in which the key may have held this digest, unless memory explains it.

    A look says what the key holds; any other digest is what an undo has put back.
    """
    key, steps = space.keys.get(name), space.steps
    is_pinned = event.snapshot and event.branch is not None
    has_twin = has_survivor = False
    if key is not None:
        first = steps[key.steps[0]]
        if first.digest == digest:
            if is_look and len(key.steps) == 1 and not is_pinned and _is_unchecked(space, name):
                first.looked = space.next_moment()
                space.dirty.add(first.id)
            return 0
        if is_look and steps[key.held].digest == digest and not is_pinned:
            return 0
        actor = space.named(event.run, event.branch) or OUTSIDER
        for step in map(steps.__getitem__, reversed(key.steps[-LOOK_BACK:])):
            writer = space.branch(step.branch)
            stands = not step.retracted_by and not (actor.id and within(writer, actor.id))
            if step.digest == digest and (is_look or step.kind != WRONG):
                has_twin = True
                if writer.state == SURVIVED if is_look else stands and writer.state != LOST:
                    return 0
            if stands and writer.state == SURVIVED:
                has_survivor = has_survivor or step.id in key.intact[-LOOK_BACK:]
    is_read_back = not is_look or (key is not None and steps[key.steps[-1]].raced)
    about, is_stray = subject(space.name, "key", name), is_read_back and not has_twin
    is_first_look = is_look and (key is None or key.held == key.steps[0])
    if below := space.segment_below(name):
        if number := space.archive.newest_with(about + checksum(digest), below):
            return number
        # An undo to a value that the key never held goes over the last survivor's, or names one
        # whose digest was never told.
        if is_stray and not has_survivor:
            return below
        if is_stray and (number := space.archive.newest_with(about + checksum(None), below)):
            return number
        if is_first_look and (is_pinned or _is_unchecked(space, name)):
            return below
    if space.now < space.holes_until:
        is_unknown = key is not None and not has_twin and steps[key.held].digest is None
        is_stray = is_stray or is_unknown or (not is_look and digest == ABSENT)
        if tombstones.needs_evicted_value(space, event, digest, is_stray, is_first_look):
            raise OutOfReach
    return 0


def _is_unchecked(space: Resident, name: str) -> bool:
    """Whether a look at the key may be the first after a blind rollback, or after a gap."""
    below = space.segment_below(name)
    return below > 0 and (space.was_restored(name) or below in space.archive.unchecked)


def doubt_keys(space: Resident, event: Event) -> None:
    """The event was judged without its past, which rules/evicted.py allows for on its keys."""
    prefix = event.key or event.prefix or ""
    doubted = {each: until for each, until in space.notes.doubted.items() if space.now < until}
    if len(doubted) >= _MOST_DOUBTED:
        prefix, doubted = "", {}
    space.notes.doubted = {**doubted, prefix: space.now + space.timing.retention}
