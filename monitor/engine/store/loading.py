"""Archived runs and keys are copied back into memory when an event needs them."""

from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import TypeVar

from msgspec import msgpack
from zstandard import ZstdError, decompress

from monitor.engine.state.indexes import index_branches, index_sent, reindex
from monitor.engine.state.lineage import descend
from monitor.engine.state.rows import Branch, Step
from monitor.engine.store.archiving import plan_archiving
from monitor.engine.store.resident import STEP_BYTES, Resident
from monitor.engine.store.stored import Segment, SegmentOutline, SegmentRuns
from monitor.engine.store.tables import Store, StoreFailed


class OutOfReach(Exception):
    """The history that an event needs was evicted, or is too much to bring back."""


_Part = TypeVar("_Part", SegmentRuns, Segment, SegmentOutline)


def read_segments(space: Resident, store: Store, numbers: range, part: type[_Part]) -> list[_Part]:
    (blobs,) = store.get(space.name, packs=numbers)
    try:
        return [msgpack.decode(decompress(blob), type=part) for blob in blobs]
    except (ZstdError, ValueError) as error:
        raise StoreFailed("a segment is unreadable", is_torn=True) from error


def load_runs(space: Resident, store: Store, runs: Iterable[str | None]) -> None:
    """Their branches and alerts. Their steps stay where they are."""
    by_segment: dict[int, set[str | None]] = {}
    for run in runs:
        if run not in space.runs and run in space.archive.runs:
            by_segment.setdefault(space.archive.runs[run], set()).add(run)
    for number, wanted in sorted(by_segment.items()):
        (archived,) = read_segments(space, store, range(number, number + 1), SegmentRuns)
        stored = map(Branch.from_fields, archived.branches)
        branches = {each.id: each for each in stored if each.first.run in wanted}
        _extend_ancestors(branches)
        sent = {
            each.id: each for each in archived.sent if (each.culprit or each.victim) in branches
        }
        if space.saved:
            # A save finds new rows at the end of their table, which these are about to take.
            for table in (space.branches, space.sent):
                space.dirty.update(takewhile(space.saved.__lt__, reversed(table)))
            space.dirty.update(branches, sent)
        space.branches.update(branches)
        space.sent.update(sent)
        index_branches(space, branches.values())
        index_sent(space, sent.values())


def _extend_ancestors(branches: Mapping[int, Branch]) -> None:
    """An archived branch names only its parent, which may have started after it."""
    for branch in branches.values():
        line = []
        while len(branch.ancestors) == 1 and (parent := branches.get(branch.ancestors[0])):
            line.append((branch, parent))
            branch = parent
        for child, parent in reversed(line):
            child.ancestors = descend(parent.id, parent.ancestors)


def load_keys(space: Resident, store: Store, wanted: Mapping[str, int], room: float) -> None:
    """Each key's steps, back to those in the segment of that number. Raises OutOfReach."""
    try:
        parts = _fetch(space, store, wanted, room)
    except OutOfReach:
        if len(wanted) > 1:  # so that the next event need not find it out again
            space.too_far = max(space.too_far, min(wanted.values()))
        raise
    space.notes.goes_back |= len(wanted) > space.tuning.recent
    returning = [step for each in parts.values() for part in each for step in part]
    load_runs(space, store, {step.event.run for step in returning if step.branch})
    space.share_text(returning)
    steps, real = space.steps, {}
    for name, oldest_first in parts.items():
        if key := space.keys.get(name):
            oldest_first.append([steps.pop(each) for each in key.steps])
        joined, replaced = _join(oldest_first)
        steps.update((step.id, step) for step in joined)
        real.update(replaced)
    space.steps = dict(sorted(steps.items()))
    for finding in space.findings.values():
        finding.step = real.get(finding.step, finding.step)
    reindex(space)
    space.rewrite()
    plan_archiving(space, archived_at=0)


def _fetch(
    space: Resident, store: Store, wanted: Mapping[str, int], room: float
) -> dict[str, list[list[Step]]]:
    """Follows each key from stub to stub, and reads each segment once."""
    room = max(room, space.tuning.least_memory)
    most = (room - space.weigh()) / (STEP_BYTES + 2 * space.head.text_size)
    # Many keys come back once, and may have been archived from a memory that was full of them.
    most_to_read = max(space.tuning.most_rows_to_read, room / STEP_BYTES if len(wanted) > 1 else 0)
    parts: dict[str, list[list[Step]]] = {name: [] for name in wanted}
    due: dict[int, set[str]] = {}
    for name in wanted:
        due.setdefault(space.segment_below(name), set()).add(name)
    read = kept = 0
    for summary in reversed(space.archive.segments):
        if not (names := due.pop(summary.number, None)):
            continue
        if (read := read + summary.rows) > most_to_read:
            raise OutOfReach
        found: dict[str, list[Step]] = {name: [] for name in names}
        numbers = range(summary.number, summary.number + 1)
        (segment,) = read_segments(space, store, numbers, Segment)
        for step in map(Step.from_fields, segment.steps):
            if step.key in names:
                found[step.key].append(step)
        if (kept := kept + sum(map(len, found.values()))) > most:
            raise OutOfReach
        for name, part in found.items():
            parts[name].append(part)
            if part[0].segment >= wanted[name]:
                due.setdefault(part[0].segment, set()).add(name)
    return {name: each[::-1] for name, each in parts.items()}


def _join(parts: list[list[Step]]) -> tuple[list[Step], dict[int, int]]:
    """One key's steps, and the real value that took the place of each stub."""
    joined, real = list(parts[0]), {}
    values = {step.id: step for step in joined}
    for stub, *later in parts[1:]:
        first, last = joined[0], joined[-1]
        value = values[last.holds]
        real[stub.id] = value.id
        first.missed, last.looked = max(first.missed, stub.missed), stub.looked or last.looked
        if value.digest is None:
            value.digest = stub.digest  # it was learnt since
        for step in later:
            step.holds = real.get(step.holds, step.holds)
            step.covered = real.get(step.covered, step.covered)
            values[step.id] = step
        joined += later
    return joined, real
