"""Whether an event's verdict could depend on history that is archived, or was forgotten early.

Most events need only the last value of their key. The past matters to one that names another
value, goes back to an older moment, or comes late.
"""

from collections.abc import Callable
from math import inf
from typing import Final

from monitor.engine.state.namespace import Key, within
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
from monitor.engine.state.versions import LOOK_BACK, learn, open_key
from monitor.engine.store.archive import Summary
from monitor.engine.store.marks import Traces, checksum, subject
from monitor.engine.store.recall import OutOfReach
from monitor.engine.store.resident import Resident
from monitor.engine.verdicts.catalog import earliest_seq_needed
from monitor.model.event import Event
from monitor.model.parts import is_row_change

_ON_KEYS: Final = frozenset({"read", "write", "undo", "restore"})


def is_plain(space: Resident, event: Event) -> bool:
    """A quick look that spares most events `need_of`: their key has no past, or is as it was left.

    It holds only while nothing has been forgotten early.
    """
    archive, name, op = space.archive, event.key, event.op
    if event.run not in space.runs and event.run in archive.runs:
        return False
    if name is None:
        return op not in _ON_KEYS
    if earliest_seq_needed(event) is not None:
        return name not in archive.last
    key, found = space.keys.get(name), event.digest if op == "read" else event.before
    if found is None or space.late or event.snapshot:
        return name not in archive.last
    if key is not None and len(key.steps) > 1:
        held = space.steps[key.held]
        is_explained = held.digest == found and (op != "undo" or _is_own(space, key, held, event))
        return is_explained or name not in archive.last
    last = archive.last.get(name)
    if last is None:
        return True
    digest, number = last
    if found != digest or op == "undo" or (space.head.restores and space.was_restored(name)):
        return False
    if number in archive.unchecked or (key is not None and space.steps[key.held].under != -number):
        return False
    if key is None and op == "write":
        _add_stub(space, name, event)
    return True


def _is_own(space: Resident, key: Key, held: Step, undo: Event) -> bool:
    """Whether an open branch takes back its own write, and puts back the stub below it."""
    if held.kind != WRITE or not held.branch or undo.digest != space.steps[key.steps[0]].digest:
        return False
    writer = space.branches[held.branch]
    first = writer.first
    return writer.state == OPEN and first.branch == undo.branch and first.run == undo.run


def need_of(space: Resident, traces: Traces, event: Event) -> dict[str, int] | None:
    """By key, the oldest segment to load; ask again after that. Raises OutOfReach.

    It gives the event's key its stub. The event's run must have been loaded.
    """
    is_traced = space.now < space.notes.traced_until
    if is_traced and _names_the_forgotten(space, traces, event):
        raise OutOfReach
    op, name = event.op, event.key
    if op not in _ON_KEYS:
        return None
    key = None
    if name is not None:
        key = space.keys.get(name)
        if key is None and name in space.archive.last:
            key = _add_stub(space, name, event)
    goes_back = space.late or event.snapshot or op == "undo" or op == "restore"
    oldest = _for_moment(space, event, is_traced) if goes_back else 0
    if (since := earliest_seq_needed(event)) is not None:
        needed = _for_seq(space, since - 1e6 * space.timing.clock_skew, is_traced)
        oldest = min(filter(None, (oldest, needed)), default=0)
    if oldest:
        if name is None:
            if wanted := _changed_under(space, event.prefix or "", oldest):
                return wanted
        elif space.segment_below(name) >= oldest:
            return {name: oldest}
    if name is None:
        is_wipe = op == "undo" and event.digest is not None
        return _for_wipe(space, traces, event, is_traced) if is_wipe else None
    if is_traced:
        key = _recognise(space, traces, key, event)
    elif key is None or not space.steps[key.steps[0]].under:
        return None
    number = space.segment_below(name) if key and _needs_last_steps(space, key, event) else 0
    if not number and event.before is not None and not is_row_change(event):
        number = _for_value(space, traces, name, event, event.before, is_look=True)
    if not number and op != "write" and event.digest is not None:
        number = _for_value(space, traces, name, event, event.digest, is_look=op == "read")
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


def _names_the_forgotten(space: Resident, traces: Traces, event: Event) -> bool:
    """Whether it speaks of a branch that only the traces know. A fork may reuse a name."""
    is_call = event.irreversible and event.op == "write"
    if is_call and subject(space.name, "deed", event.run) + checksum(event.key) in traces:
        return True
    for name in (event.parent, event.retry_of) if event.op == "fork" else (event.branch,):
        is_unknown = name is not None and space.named(event.run, name) is None
        if is_unknown and subject(space.name, "run", event.run) + checksum(name) in traces:
            return True
    return False


def _add_stub(space: Resident, name: str, event: Event) -> Key:
    digest, number = space.archive.last[name]
    key = open_key(space, name, event, digest)
    first = space.steps[key.held]
    first.under = -number
    if space.head.doubt and space.head.doubt > space.archive.summary(number).moment:
        first.doubt = first.id
    return key


def _oldest(space: Resident, matters: Callable[[Summary], bool]) -> int:
    return next((each.number for each in space.archive.segments if matters(each)), 0)


def _is_above(highest: int | None, number: float) -> bool:
    return highest is not None and highest > number


def _for_moment(space: Resident, event: Event, is_traced: bool) -> int:
    """The oldest segment with steps that the event may go back over, or 0."""
    branch, generation = space.named(event.run, event.branch), event.generation
    if event.op == "undo" and not space.late and (branch is None or branch.state < SURVIVED):
        return 0
    numbers = [_for_seq(space, event.seq or 0, is_traced)] if space.late else []
    if event.op == "restore" and generation is not None:
        if is_traced and _is_above(space.notes.traced_generation, generation):
            raise OutOfReach
        numbers.append(_oldest(space, lambda each: _is_above(each.generation, generation)))
    elif event.op == "restore" and event.clock is not None:
        fork = (branch.first if branch else event).seq or 0
        numbers.append(_for_seq(space, fork - 2e6 * space.timing.clock_skew, is_traced))
    if branch is not None and event.op == "undo":
        numbers.append(_for_own(space, branch, is_traced))
    elif event.op == "restore" or event.snapshot:
        # A parent that turns up only now gets the checkpoint of its first child.
        children = space.parentless.get((event.run, event.branch or ""), ())
        for each in [branch] if branch else map(space.branch, children):
            numbers.append(_for_checkpoint(space, each, is_traced))
    return min(filter(None, numbers), default=0)


def _for_checkpoint(space: Resident, branch: Branch, is_traced: bool) -> int:
    if branch.checkpoint == UNPLACED:
        return _for_seq(space, branch.first.seq or 0, is_traced)
    if branch.checkpoint >= space.archive.top or branch.checkpoint < space.head.horizon:
        return 0  # the second is reported as a forgotten checkpoint
    return _oldest(space, lambda each: each.top > branch.checkpoint)


def _for_seq(space: Resident, seq: float, is_traced: bool) -> int:
    if is_traced and _is_above(space.notes.traced_seq, seq):
        raise OutOfReach
    return _oldest(space, lambda each: _is_above(each.seq, seq))


def _for_own(space: Resident, branch: Branch, is_traced: bool) -> int:
    """An undo takes back its subtree's steps, which may be archived if the branch has ended."""
    if branch.state < SURVIVED:
        return 0
    eldest = branch.eldest or branch.id
    if is_traced and eldest < space.head.horizon:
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


def _for_wipe(space: Resident, traces: Traces, undo: Event, is_traced: bool) -> dict[str, int]:
    """An undo with a digest sets every key under its prefix."""
    if is_traced:
        raise OutOfReach
    prefix, digest = undo.prefix or "", undo.digest or ""
    for name in space.archive.keys_under(prefix):
        if name not in space.keys and space.archive.last[name][0] != digest:
            _add_stub(space, name, undo)
    names = space.keys_under(prefix)
    needs = {name: _for_value(space, traces, name, undo, digest, is_look=False) for name in names}
    return {name: number for name, number in needs.items() if number}


def _recognise(space: Resident, traces: Traces, key: Key | None, event: Event) -> Key | None:
    """A trace cannot give back a key's last value, but knows it when it is shown."""
    first = space.steps[key.steps[0]] if key else None
    if first is None or (first.digest is None and not space.segment_below(first.key)):
        name, digest = event.key or "", event.digest if event.op != "write" else None
        last = traces.latest(subject(space.name, "key", name))
        for shown in (event.before, digest) if last else ():
            if shown is not None and checksum(shown) == last:
                key = key or open_key(space, name, event, None)
                learn(space, key, space.steps[key.steps[0]], shown)
                break
    return key


def _for_value(
    space: Resident, traces: Traces, name: str, event: Event, digest: str, is_look: bool
) -> int:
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
    if space.now < space.notes.traced_until:
        is_unknown = key is not None and not has_twin and steps[key.held].digest is None
        is_telling = is_stray or is_unknown or is_first_look
        if (about if is_telling else about + checksum(digest)) in traces:
            raise OutOfReach
    return 0


def _is_unchecked(space: Resident, name: str) -> bool:
    """Whether a look at the key may be the first after a blind rollback, or after a gap."""
    below = space.segment_below(name)
    return below > 0 and (space.was_restored(name) or below in space.archive.unchecked)
