"""Scans of a prefix. Their cost grows with the number of unsettled writers, and not of keys."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from math import inf

from monitor.engine import signals
from monitor.engine.apply.checkpoints import note_visit, to_visit
from monitor.engine.apply.sight import FORGOTTEN_CHECKPOINT, note_read, own_value, report_gap
from monitor.engine.state.holes import lacks_checkpoint
from monitor.engine.state.namespace import Key, Space, is_judging, within
from monitor.engine.state.rows import COMMITTED, LOST, OPEN, SURVIVED, Branch, Finding, Step
from monitor.engine.state.versions import (
    LOOK_BACK,
    candidates,
    checkpoint_of,
    held_at,
    may_lack_a_write,
)
from monitor.engine.verdicts.findings import identity
from monitor.model.alert import MAX_KEYS
from monitor.model.event import Event


class _Sample:
    """One alert covers a reader and a writer, so a scan follows only enough keys to fill it."""

    def __init__(self, space: Space, moment: int) -> None:
        self._space, self._moment = space, moment
        self._taken: Counter[int] = Counter()
        self._telling: Counter[int] = Counter()

    def is_full(self, group: int) -> bool:
        return self._telling[group] >= MAX_KEYS

    def takes(self, group: int, key: Key, saw: Step) -> bool:
        """A key counts toward a full sample only if it is sure to be listed in any alert."""
        space = self._space
        if self.is_full(group):
            return False
        self._taken[group] += 1
        rest = saw
        if group > 0:
            values = islice(candidates(space, key, self._moment), LOOK_BACK)
            rest = next((value for value in values if value.branch != group), saw)
            if space.branch(rest.branch).state != SURVIVED:
                return True
            if saw.digest is not None and saw.digest == rest.digest:
                return self._taken[group] <= MAX_KEYS
        self._telling[group] += not space.policy.mentions(space.name, key.name)
        return True


def scan(space: Space, branch: Branch, event: Event) -> None:
    """Only keys that hold an open or a lost write are visited: see `rescan` for the rest."""
    if event.inspect or branch.state == LOST:
        return
    prefix, pinned = event.prefix or "", bool(event.snapshot and branch.id)
    moment = checkpoint_of(space, branch) if pinned else space.head.moment
    if pinned and lacks_checkpoint(space, branch):
        report_gap(space, branch, FORGOTTEN_CHECKPOINT, event)
        return
    sample, seen = _Sample(space, moment), {}
    for group, names in _worth_a_look(space, branch, prefix, moment if pinned else None):
        for name in names:
            key = space.keys[name]
            saw = held_at(space, key, moment)
            is_unsettled = key.has_erasure or space.branch(saw.branch).state in (OPEN, LOST)
            if is_unsettled and not (pinned and own_value(space, branch, name)):
                if sample.takes(group, key, saw):
                    seen[name] = saw
                elif sample.is_full(group):
                    break
    at = space.next_moment()
    for name in sorted(seen):
        note_read(space, signals.Read(branch, event, at, seen[name], moment))
    if space.committed:
        since = moment if pinned else next(reversed(space.steps), 0)
        note = Finding(at, "scan", branch.id, moment=since, at=at, event=event)
        if space.filed.setdefault(identity(note), at) == at:
            space.scans[at] = note


def _worth_a_look(
    space: Space, reader: Branch, prefix: str, checkpoint: int | None
) -> Iterator[tuple[int, Iterable[str]]]:
    """Yields each group of `space.unsettled` that the scan must visit, with its keys in order."""
    if space.unsettled is None:
        space.unsettled = {}
        for name in sorted(space.keys):
            space.note_unsettled(space.keys[name], space.steps[space.keys[name].held])
    if checkpoint is not None:
        yield from _grouped(space, _unsettled_then(space, reader, checkpoint, prefix), checkpoint)
    groups = _changed_groups(space, reader, prefix, checkpoint is None)
    if len(groups) > LOOK_BACK and space.key_index().count(prefix) < len(groups):
        yield from _grouped(space, space.keys_under(prefix), checkpoint or space.head.moment)
        return
    line, until = {reader.id, *reader.ancestors}, inf if checkpoint is None else checkpoint
    for group in groups:
        writer = space.branch(group)
        if group > 0 and writer.state not in (OPEN, LOST):
            space.drop_unsettled(group)
        elif group not in line and not is_judging(reader, writer) and group <= until:
            yield group, _members(space, group, prefix)


def _changed_groups(space: Space, reader: Branch, prefix: str, is_live: bool) -> list[int]:
    """A reader that scans again finds nothing new in the groups that have not changed."""
    groups = space.unsettled or {}
    if len(groups) <= LOOK_BACK or not is_live or space.policy.expires:
        return list(groups)
    last = space.visits.get(("scan", prefix, reader.id))
    note_visit(space, "scan", reader, 0, prefix, ())
    since = last.ended if last and last.branch == reader.id else 0
    return list(takewhile(lambda group: groups[group].changed >= since, reversed(groups)))


def _members(space: Space, group: int, prefix: str) -> Iterator[str]:
    names = (space.unsettled or {})[group].names
    for name in names.walk(prefix):
        key = space.keys.get(name)
        if key and _is_member(space, key, group):
            yield name
        else:
            names.remove(name)
    if not names:
        space.drop_unsettled(group)


def _is_member(space: Space, key: Key, group: int) -> bool:
    held = space.steps[key.held]
    if group > 0:
        return held.branch == group
    return may_lack_a_write(space, key, held, space.head.moment)


def _grouped(space: Space, names: Iterable[str], moment: int) -> Iterator[tuple[int, list[str]]]:
    groups: dict[int, list[str]] = {}
    for name in names:
        key = space.keys[name]
        for group in space.groups_of(key, held_at(space, key, moment)):
            groups.setdefault(group, []).append(name)
    return iter(groups.items())


def _unsettled_then(space: Space, reader: Branch, checkpoint: int, prefix: str) -> list[str]:
    """Keys that have changed since the checkpoint, and were unsettled at that moment."""
    changed = map(space.keys.__getitem__, to_visit(space, "read", reader, checkpoint, prefix))
    names = [
        key.name
        for key in changed
        if key.has_erasure or space.branch(held_at(space, key, checkpoint).branch).state != SURVIVED
    ]
    note_visit(space, "read", reader, checkpoint, prefix, names)
    return names


def rescan(space: Space, root: Branch, losers: list[Branch]) -> None:
    """Committed branches are about to lose, so find the scans that saw their writes.

    Doing it now, not at each scan, keeps a chat's scans from costing all its earlier turns.
    """
    writers = [each for each in losers if each.state == COMMITTED and each.id in space.windows]
    since = min((each.committed_at for each in writers), default=space.head.moment)
    scans = [space.scans[i] for i in takewhile(since.__lt__, reversed(space.scans))]
    written = {each.id: sorted(space.windows[each.id]) for each in writers} if scans else {}
    for note in reversed(scans):
        reader, event = space.branch(note.branch), note.event
        if event is None or reader.state == LOST or within(reader, root.id):
            continue
        if note.moment < space.head.dropped.moment:
            report_gap(space, root, "a scan of its writes is older than the monitor remembers")
            continue
        sample, prefix = _Sample(space, note.moment), event.prefix or ""
        for writer, names in written.items():
            for name in map(names.__getitem__, range(bisect_left(names, prefix), len(names))):
                if sample.is_full(writer) or not name.startswith(prefix):
                    break
                key = space.keys[name]
                saw = held_at(space, key, note.moment)
                own = own_value(space, reader, name) if event.snapshot else None
                is_hidden = own is not None and own.id < note.id
                if saw.branch == writer and not is_hidden and sample.takes(writer, key, saw):
                    read = signals.Read(reader, event, note.id, saw, note.moment)
                    signals.DIRTY_READ.emit(space, read)
