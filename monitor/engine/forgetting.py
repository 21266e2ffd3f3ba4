"""What a namespace can forget without inventing damage, and what it keeps."""

from bisect import bisect_right
from itertools import islice

from monitor.engine.fates import survive
from monitor.engine.findings import drop, wake
from monitor.engine.indexes import reindex
from monitor.engine.rows import COMMITTED, LOST, OPEN, ROLLBACK, ROW_TYPES, SEEN, SURVIVED, Step
from monitor.engine.rules.gaps import gap_verdict
from monitor.engine.space import Key, Space
from monitor.engine.values import LOOK_BACK, below, candidates, step_at

# Bytes of one row with its share of the indexes, as measured with tracemalloc.
_SPACE_BYTES = 4200
_RUN_BYTES = 450
_BRANCH_BYTES = 900
_STEP_BYTES = 500
_KEY_BYTES = 60
_FINDING_BYTES = 1200
_SENT_BYTES = 900


def weigh(space: Space) -> int:
    branches, steps = len(space.branches), len(space.steps) + len(space.slots)
    findings = len(space.findings) + len(space.scans)
    return (
        _SPACE_BYTES
        + len(space.runs) * _RUN_BYTES
        + branches * _BRANCH_BYTES
        + steps * _STEP_BYTES
        + len(space.keys) * _KEY_BYTES
        + findings * _FINDING_BYTES
        + len(space.sent) * _SENT_BYTES
        + (2 * branches + steps + findings + 3) * space.head.text_size
    )


def is_empty(space: Space) -> bool:
    return not (space.branches or space.steps or space.slots or space.sent)


def sweep(space: Space, cutoff: float, residue_cutoff: float, spare_checkpoints: bool) -> int:
    """Forget what was settled by `cutoff`, and return how many rows that was."""
    before = _row_count(space)
    cut = _cut(space, cutoff, spare_checkpoints)
    _drop_idle_findings(space, cutoff)
    kept = _needed_steps(space, cut, residue_cutoff)
    for step in [step for step_id, step in space.steps.items() if step_id not in kept]:
        space.delete("steps", step)
    for slot in [slot for slot in space.slots.values() if slot.time <= residue_cutoff]:
        space.delete("slots", slot)
    needed = _needed_branches(space, cutoff)
    for branch in [branch for each, branch in space.branches.items() if each not in needed]:
        space.delete("branches", branch)
    condemning = {branch.condemned_by for branch in space.branches.values()}
    for sent in list(space.sent.values()):
        involved = [each for each in (sent.culprit, sent.victim) if each]
        # While both can still act, the same alert could come again.
        could_recur = all(each in needed for each in involved) if involved else sent.time > cutoff
        if not could_recur and sent.id not in condemning:
            space.delete("sent", sent)
    forgotten = before - _row_count(space)
    if forgotten:
        reindex(space)
    return forgotten


def _row_count(space: Space) -> int:
    return sum(len(getattr(space, table)) for table in ROW_TYPES)


def _cut(space: Space, cutoff: float, spare_checkpoints: bool) -> int:
    """The last moment whose steps may go."""
    cut = next((s.id - 1 for s in space.steps.values() if s.time > cutoff), space.head.moment)
    if spare_checkpoints:
        active_since = space.now - space.timing.branch_timeout
        for branch in space.branches.values():
            if branch.state < SURVIVED and branch.heard > active_since:
                cut = min(cut, branch.checkpoint)
    return cut


def _drop_idle_findings(space: Space, cutoff: float) -> None:
    """Scans that no rewind can reach, and retries of branches that were never condemned."""
    if space.scans:
        waiting = (b.committed_at for b in space.branches.values() if b.state == COMMITTED)
        oldest = min(waiting, default=space.head.moment)
        for scan in list(space.scans.values()):
            if scan.id <= oldest or space.branch(scan.branch).state == LOST:
                space.delete("scans", scan)
    for finding in [each for each in space.findings.values() if each.kind == "retry"]:
        target = space.branch(finding.moment)
        if target.state >= SURVIVED and target.heard <= cutoff:
            drop(space, finding)


def _needed_steps(space: Space, cut: int, residue_cutoff: float) -> set[int]:
    steps = space.steps
    roots = _steps_of_findings(space)
    undecided = {each for each, branch in space.branches.items() if branch.state < SURVIVED}
    roots += [s for s in steps.values() if s.id > cut or s.branch in undecided]
    busy = {step.key for step in roots}
    for key in space.keys.values():
        last = steps[key.steps[-1]]
        if key.name not in busy:
            residue = space.branch(steps[key.held].branch).state == LOST
            if not residue or last.time <= residue_cutoff:
                continue
        roots.append(steps[key.steps[0]])
        if key.steps[0] <= cut and len(key.steps) > 1:
            roots += (step_at(space, key, cut), last, *candidates(space, key, cut))
    kept = _with_references(space, roots, cut)
    for key in space.keys.values():
        if key.steps[0] <= cut and len(key.steps) > 1:
            _note_forgotten(space, key, kept, cut)
    return kept


def _steps_of_findings(space: Space) -> list[Step]:
    needed: list[Step] = []
    for finding in space.findings.values():
        if finding.step:
            step = space.steps[finding.step]
            key = space.keys[step.key]
            needed.append(step)
            if finding.moment:
                needed.append(step_at(space, key, finding.moment))
                needed += islice(candidates(space, key, finding.moment), LOOK_BACK)
    return needed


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
        if step.branch and step.under in steps:
            if step.kind == ROLLBACK:
                roots.append(steps[step.under])
            elif step.retracted_by or branches[step.branch].state != SURVIVED:
                roots.append(_relink(space, step, cut))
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
    if under.id != write.under:
        write.under = under.id
        space.dirty.add(write.id)
    return under


def _note_forgotten(space: Space, key: Key, kept: set[int], cut: int) -> None:
    """Move the horizon past every hole, and drop an original that no longer is one."""
    old = key.steps[: bisect_right(key.steps, cut)]
    lost = [each for each in old if each not in kept]
    if not lost:
        return
    space.head.horizon = max(space.head.horizon, old[-1])
    first = space.steps[old[0]]
    if first.id in kept and first.digest is not None:
        gone = (space.steps[each] for each in reversed(lost))
        if any(s.kind != ROLLBACK and space.branch(s.branch).state == SURVIVED for s in gone):
            first.digest = None
            space.dirty.add(first.id)


def _needed_branches(space: Space, cutoff: float) -> set[int]:
    branches = space.branches
    needed = {each for each, b in branches.items() if b.state < SURVIVED or b.heard > cutoff}
    needed.update([step.branch for step in space.steps.values()])
    needed.update(slot.branch for slot in space.slots.values())
    needed.update(scan.branch for scan in space.scans.values())
    for finding in space.findings.values():
        needed.update((finding.branch, *finding.waits))
        if finding.kind == "barrier":
            needed.add(space.runs[branches[finding.branch].first.run].replayer)
    needed.discard(0)
    for branch_id in list(needed):
        needed.update(branches[branch_id].ancestors)
    return needed


def give_up(space: Space, cutoff: float, reason: str) -> list[int]:
    """Report undecided branches last heard of by `cutoff`. Publish, then `discard` the result."""
    old = [b for b in space.branches.values() if b.state < SURVIVED and b.heard <= cutoff]
    doomed = {each.id: each for b in old if b.state == OPEN for each in space.subtree(b)}
    for branch in old:
        if branch.state == COMMITTED and branch.id not in doomed:
            # An old turn of a chat: the chat is told, and its later turns are still judged.
            line = (space.branches[each] for each in branch.ancestors)
            chat = next((each for each in line if each.state == OPEN), branch)
            space.verdicts.append(gap_verdict(chat, reason))
            wake(space, survive(space, branch))
    space.verdicts += (gap_verdict(b, reason) for b in doomed.values() if b.state == OPEN)
    if old:
        space.head.amnesia_until = space.now + space.timing.branch_timeout
    return list(doomed)


def discard(space: Space, branch_ids: list[int]) -> None:
    """Remove branches. Their writes become values that nobody is known to have written."""
    doomed = set(branch_ids)
    if not doomed:
        return
    for finding in list(space.findings.values()):
        involved = {finding.branch, *finding.waits}
        if finding.step:
            involved.add(space.steps[finding.step].branch)
        if not doomed.isdisjoint(involved):
            space.delete("findings", finding)
    for scan in [each for each in space.scans.values() if each.branch in doomed]:
        space.delete("scans", scan)
    for slot in [each for each in space.slots.values() if each.branch in doomed]:
        space.delete("slots", slot)
    for step in space.steps.values():
        if step.branch in doomed:
            step.branch, step.retracted_by = 0, 0
            step.kind = step.kind if step.kind == ROLLBACK else SEEN
            space.dirty.add(step.id)
            first = space.steps[space.keys[step.key].steps[0]]
            first.doubt = space.head.moment
            space.dirty.add(first.id)
    for branch_id in branch_ids:
        branch = space.branches[branch_id]
        space.stats.open_branches -= branch.state == OPEN
        space.delete("branches", branch)
    reindex(space)
