"""Reads of a database's rows, which have a `since`.

A client knows only between which two moments the database took its snapshot, and it may select
only some columns. So such a read is matched with every value that the row held in that time.
"""

from collections.abc import Iterator
from itertools import islice, pairwise

from monitor.engine import signals
from monitor.engine.apply.scans import scan
from monitor.engine.state.namespace import Key, Space
from monitor.engine.state.rows import LOST, SEEN, SURVIVED, WRITE, Branch, Step
from monitor.engine.state.versions import LOOK_BACK, adopt, below, newest_first
from monitor.model.event import Event
from monitor.model.parts import agrees, is_whole, looks_alike

_MOST_STEPS_OF_A_SCAN = 4096


def adopts(space: Space, read: Event) -> bool:
    """Whether the reader would have written the very value that an unsettled write has left."""
    key = space.keys.get(read.key or "") if read.expected is not None else None
    if key is None:
        return False
    held = space.steps[key.held]
    return held.digest == read.expected and space.branch(held.branch).state != SURVIVED


def read_rows(space: Space, reader: Branch, read: Event) -> None:
    if read.inspect or reader.state == LOST:
        return
    if read.key is None:
        _scan_rows(space, reader, read)
    elif (key := space.keys.get(read.key)) is not None:
        _read_row(space, reader, read, key)


def _read_row(space: Space, reader: Branch, read: Event, key: Key) -> None:
    stood, seen = list(_values_since(space, key, read)), read.digest
    matches = [each for each in stood if seen is None or agrees(seen, each[0].digest)]
    is_sure = seen is not None and len({value.branch for value, _ in matches}) == 1
    if not matches and seen is not None:
        if space.branch(stood[0][0].branch).state == LOST:  # someone unwatched has repaired it
            adopt(space, key, read, SEEN, seen if is_whole(seen) else None)
        # A replica may lag, and an unwatched client may have built on an undecided write.
        older = (each for each in _values(space, key) if agrees(seen, each[0].digest))
        matches = list(islice(older, 1)) or [
            each for each in stood if space.branch(each[0].branch).state != LOST
        ]
    if space.witness is not None:
        for value, moment in matches:
            if not looks_alike(seen, value.digest, below(space, key, value).digest):
                space.witness(reader, read, value, moment)
    _tell(space, reader, read, matches, is_sure)


def _scan_rows(space: Space, reader: Branch, read: Event) -> None:
    """A scan may have seen the current values, or those replaced while the query ran."""
    scan(space, reader, read)
    earliest = (read.since or 0) - 1e6 * space.timing.clock_skew
    names: dict[str, None] = {}
    for step in islice(newest_first(space), _MOST_STEPS_OF_A_SCAN):
        if step.seq is None or step.seq < earliest:
            break
        if step.key.startswith(read.prefix or ""):
            names[step.key] = None
    for name in names:
        replaced = list(_values_since(space, space.keys[name], read))[1:]
        _tell(space, reader, read, replaced, False)


def _tell(
    space: Space, reader: Branch, read: Event, values: list[tuple[Step, int]], is_sure: bool
) -> None:
    unsettled = [each for each in values if space.branch(each[0].branch).state != SURVIVED]
    at = space.next_moment() if unsettled else 0
    for value, moment in unsettled:
        signals.DIRTY_READ.emit(space, signals.Read(reader, read, at, value, moment, not is_sure))


def _values(space: Space, key: Key) -> Iterator[tuple[Step, int]]:
    """What the key has held, newest first, each with the step that put it there."""
    for step_id in islice(reversed(key.steps), LOOK_BACK):
        yield space.steps[space.steps[step_id].holds], step_id


def _values_since(space: Space, key: Key, read: Event) -> Iterator[tuple[Step, int]]:
    """A change is stamped before it commits, so the old value can be read just after the stamp."""
    since = read.since or 0
    yield space.steps[key.held], key.steps[-1]
    for (_, change_id), (value, moment) in pairwise(_values(space, key)):
        change = space.steps[change_id]
        if _only_keeps(space, change) and _had_returned(space, change, read):
            return  # a survivor had taken the row over before the read can have begun
        if change.seq is not None and change.seq >= since:
            yield value, moment
            continue
        is_near = change.seq is not None and since - change.seq < 1e6 * space.timing.clock_skew
        if is_near and not _had_returned(space, change, read):
            yield value, moment
        return


def _only_keeps(space: Space, change: Step) -> bool:
    """Whether a survivor took a loser's row for its own, unchanged."""
    is_same = change.kind == WRITE and change.digest == change.event.before
    under = space.steps.get(change.covered)
    if not is_same or under is None or space.branch(change.branch).state != SURVIVED:
        return False
    return space.branch(under.branch).state == LOST


def _had_returned(space: Space, change: Step, read: Event) -> bool:
    """Whether the change was surely committed when the read began."""
    maker = space.branch(change.branch)
    outcome = maker.commit or maker.abort
    if outcome is None:
        return maker.id != 0 and (maker.first.run, maker.first.branch) == (read.run, read.branch)
    return outcome.source == read.source or (outcome.seq or 0) <= (read.since or 0)
