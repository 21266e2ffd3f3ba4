"""Which old steps a key still needs. Steps refer only to steps of their own key."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from monitor.engine.state.holes import note_dropped
from monitor.engine.state.namespace import Key, Space
from monitor.engine.state.rows import LOST, ROLLBACK, SURVIVED, WRONG, Finding, Step
from monitor.engine.state.versions import below, counts_at, step_at

_ID = attrgetter("id")


def forget_steps(
    space: Space, key: Key, cut: int, residue_cutoff: float, findings: Sequence[Finding]
) -> None:
    """Forget what it can of the steps up to the moment `cut`. `findings` are about this key."""
    ids, fetch, branches = key.steps, space.steps.__getitem__, space.branches
    count = bisect_right(ids, cut)
    if count == len(ids) and not findings and _is_settled(space, key, residue_cutoff):
        _delete_key(space, key)
        return
    if count == 1:
        return
    old, newer = list(map(fetch, ids[:count])), list(map(fetch, ids[count:]))
    moments = {cut, *(finding.moment for finding in findings if finding.moment)}
    roots = [old[0], *(fetch(finding.step) for finding in findings)]
    roots += [step for step in old if step.branch and branches[step.branch].state < SURVIVED]
    roots += [step_at(space, key, moment) for moment in moments if moment <= cut]
    roots += _last_survivors(space, old, moments)
    roots += [s for s in newer if s.holds <= cut or 0 < (s.covered or s.reverses) <= cut]
    kept = _with_references(space, roots, cut)
    if gone := [step for step in old if step.id not in kept]:
        note_dropped(space, old[-1].id)
        _delete_steps(space, key, gone, [step for step in old if step.id in kept] + newer)


def _is_settled(space: Space, key: Key, residue_cutoff: float) -> bool:
    """Whether no undecided branch has touched the key, and it holds no recent residue."""
    steps, branches = space.steps, space.branches
    for step_id in key.steps:
        step = steps[step_id]
        if step.branch and branches[step.branch].state < SURVIVED:
            return False
    return step.time <= residue_cutoff or space.branch(steps[key.held].branch).state != LOST


def _last_survivors(space: Space, steps: list[Step], moments: set[int]) -> Iterator[Step]:
    """For each moment, the write that is rightful if all the undecided ones lose."""
    writes = [s for s in steps if s.kind < WRONG and space.branch(s.branch).state == SURVIVED]
    for moment in moments:
        for index in reversed(range(bisect_right(writes, moment, key=_ID))):
            if counts_at(writes[index], moment):
                yield writes[index]
                break


def _with_references(space: Space, roots: list[Step], cut: int) -> set[int]:
    steps, branches = space.steps, space.branches
    kept: set[int] = set()
    while roots:
        step = roots.pop()
        step_id = step.id
        if step_id in kept:
            continue
        kept.add(step_id)
        if step.kind == ROLLBACK:
            roots.append(steps[step.holds])
        if step.erasers or step.revived_by:
            roots += (steps[each] for each in (*step.erasers, step.revived_by) if each)
        # An undo can still step down through a write, unless it has survived.
        is_undoable = step.branch and (step.retracted_by or branches[step.branch].state != SURVIVED)
        if is_undoable and step.covered in steps:
            roots.append(_relink(space, step, cut))
        elif step.branch and step.reverses in steps:
            roots.append(steps[step.reverses])
    return kept


def _relink(space: Space, write: Step, cut: int) -> Step:
    """Skip the old writes underneath that an undo would pass over, or that only pile up."""
    key = space.keys[write.key]
    old_loser = write.id <= cut and space.branch(write.branch).state == LOST
    residue = old_loser and not write.retracted_by
    under = below(space, key, write)
    while under.id <= cut and (state := space.branch(under.branch).state) >= SURVIVED:
        if not (under.undone and under.retracted_by) and not (residue and state == LOST):
            break
        under = below(space, key, under)
    if under.id != write.covered:
        write.covered = under.id
        space.dirty.add(write.id)
    return under


def _delete_key(space: Space, key: Key) -> None:
    """This is what becomes of most keys."""
    ids, steps, windows = key.steps, space.steps, space.windows
    if len(ids) > 1:
        note_dropped(space, ids[-1])
    for step_id in ids:
        if key.name in windows.get(owner := steps[step_id].branch, ()):
            _leave_window(space, owner, key)
    space.delete_all("steps", ids)
    del space.keys[key.name]


def _leave_window(space: Space, owner: int, key: Key) -> None:
    window = space.windows[owner]
    del window[key.name]
    if not window:
        del space.windows[owner]


def _delete_steps(space: Space, key: Key, gone: list[Step], left: list[Step]) -> None:
    steps, still_there = space.steps, _owners(left)
    space.delete_all("steps", [step.id for step in gone])
    for owner in _owners(gone):
        if owner in still_there:
            window = space.windows[owner]
            window[key.name] = list(filter(steps.__contains__, window[key.name]))
        else:
            _leave_window(space, owner, key)
    key.steps = list(filter(steps.__contains__, key.steps))
    key.intact = list(filter(steps.__contains__, key.intact))
    key.has_erasure = key.has_erasure and any(step.erasers for step in left)
    key.live = key.by_digest = None
    original = left[0]
    if original.digest is not None and any(
        step.kind != ROLLBACK and space.branch(step.branch).state == SURVIVED for step in gone
    ):
        original.digest = None  # a survivor replaced it, and that is forgotten
        space.dirty.add(original.id)


def _owners(steps: Iterable[Step]) -> set[int]:
    return {step.branch for step in steps} - {0}
