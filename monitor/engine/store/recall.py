"""Copies of packed runs and keys come back when an event needs them. The packs stay as they are."""

from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Final, TypeVar

from msgspec import Struct, msgpack
from zstandard import ZstdError, decompress

from monitor.engine.state.indexes import index_branches, index_sent, reindex
from monitor.engine.state.lineage import descend
from monitor.engine.state.rows import Branch, SentAlert, Step
from monitor.engine.store.packing import plan_packing
from monitor.engine.store.resident import STEP_BYTES, Resident
from monitor.engine.store.tables import Store, StoreFailed

_MOST_ROWS_TO_READ: Final = 200_000  # for one event, which holds up all the others


class OutOfReach(Exception):
    """The history that an event needs was forgotten early, or is too much to bring back."""


class _Runs(Struct, array_like=True):
    branches: list[Branch]
    sent: list[SentAlert]


class _Pack(_Runs):
    steps: list[Step]


_Part = TypeVar("_Part", bound=_Runs)


def _read(space: Resident, store: Store, number: int, part: type[_Part]) -> _Part:
    ((blob,),) = store.get(space.name, packs=range(number, number + 1))
    try:
        return msgpack.decode(decompress(blob), type=part)
    except (ZstdError, ValueError) as error:
        raise StoreFailed("a pack is unreadable", is_torn=True) from error


def recall_runs(space: Resident, store: Store, runs: Iterable[str | None]) -> None:
    """Their branches and alerts. Their steps stay where they are."""
    by_pack: dict[int, set[str | None]] = {}
    for run in runs:
        if run not in space.runs and run in space.archive.runs:
            by_pack.setdefault(space.archive.runs[run], set()).add(run)
    for number, wanted in sorted(by_pack.items()):
        packed = _read(space, store, number, _Runs)
        branches = {each.id: each for each in packed.branches if each.first.run in wanted}
        _extend_ancestors(branches)
        sent = {each.id: each for each in packed.sent if (each.culprit or each.victim) in branches}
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
    """A packed branch names only its parent, which may have started after it."""
    for branch in branches.values():
        line = []
        while len(branch.ancestors) == 1 and (parent := branches.get(branch.ancestors[0])):
            line.append((branch, parent))
            branch = parent
        for child, parent in reversed(line):
            child.ancestors = descend(parent.id, parent.ancestors)


def recall_keys(space: Resident, store: Store, wanted: Mapping[str, int], room: float) -> None:
    """Each key's steps, back to those in the pack of that number. Raises OutOfReach."""
    try:
        parts = _fetch(space, store, wanted, room)
    except OutOfReach:
        if len(wanted) > 1:  # so that the next event need not find it out again
            space.too_far = max(space.too_far, min(wanted.values()))
        raise
    space.notes.goes_back |= len(wanted) > 1
    returning = [step for each in parts.values() for part in each for step in part]
    recall_runs(space, store, {step.event.run for step in returning if step.branch})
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
    plan_packing(space, packed_at=0)


def _fetch(
    space: Resident, store: Store, wanted: Mapping[str, int], room: float
) -> dict[str, list[list[Step]]]:
    """Follows each key from stand-in to stand-in, and reads each pack once."""
    most = (room - space.weigh()) / (STEP_BYTES + 2 * space.head.text_size)
    # Many keys come back once, and may have been packed from a memory that was full of them.
    most_to_read = max(_MOST_ROWS_TO_READ, room / STEP_BYTES if len(wanted) > 1 else 0)
    parts: dict[str, list[list[Step]]] = {name: [] for name in wanted}
    due: dict[int, set[str]] = {}
    for name in wanted:
        due.setdefault(space.pack_below(name), set()).add(name)
    read = kept = 0
    for summary in reversed(space.archive.packs):
        if not (names := due.pop(summary.number, None)):
            continue
        if (read := read + summary.rows) > most_to_read:
            raise OutOfReach
        found: dict[str, list[Step]] = {name: [] for name in names}
        for step in _read(space, store, summary.number, _Pack).steps:
            if step.key in names:
                found[step.key].append(step)
        if (kept := kept + sum(map(len, found.values()))) > most:
            raise OutOfReach
        for name, part in found.items():
            parts[name].append(part)
            if -part[0].under >= wanted[name]:
                due.setdefault(-part[0].under, set()).add(name)
    return {name: each[::-1] for name, each in parts.items()}


def _join(parts: list[list[Step]]) -> tuple[list[Step], dict[int, int]]:
    """One key's steps, and the real value that took the place of each stand-in."""
    joined, real = list(parts[0]), {}
    values = {step.id: step for step in joined}
    for stand_in, *later in parts[1:]:
        first, last = joined[0], joined[-1]
        value = values[last.holds]
        real[stand_in.id] = value.id
        first.doubt, last.looked = max(first.doubt, stand_in.doubt), stand_in.looked or last.looked
        if value.digest is None:
            value.digest = stand_in.digest  # it was learnt since
        for step in later:
            step.holds = real.get(step.holds, step.holds)
            step.under = real.get(step.under, step.under)
            values[step.id] = step
        joined += later
    return joined, real
