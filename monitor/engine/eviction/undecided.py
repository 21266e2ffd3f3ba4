"""Giving up on branches whose fate is not known, which is always reported."""

from monitor.engine import signals
from monitor.engine.apply.branches import survive
from monitor.engine.state.holes import note_missed_branches
from monitor.engine.state.indexes import reindex
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import COMMITTED, OPEN, ROLLBACK, SEEN, SURVIVED
from monitor.engine.verdicts.findings import wake


def give_up(space: Space, cutoff: float, reason: str) -> list[int]:
    """Report undecided branches last heard of by `cutoff`. Publish, then `discard` the result."""
    old = [b for b in space.branches.values() if b.state < SURVIVED and b.heard <= cutoff]
    doomed = {each.id: each for b in old if b.state == OPEN for each in space.subtree(b)}
    for branch in old:
        if branch.state == COMMITTED and branch.id not in doomed:
            # An old turn of a chat: the chat is told, and its later turns are still judged.
            line = (space.branches[each] for each in branch.ancestors)
            chat = next((each for each in line if each.state == OPEN), branch)
            signals.FOUND_GAP.emit(space, signals.Gap(chat, reason))
            wake(space, survive(space, branch))
    for branch in doomed.values():
        if branch.state == OPEN:
            signals.FOUND_GAP.emit(space, signals.Gap(branch, reason))
    if old:
        note_missed_branches(space, space.now + space.timing.branch_timeout)
    return list(doomed)


def discard(space: Space, branch_ids: list[int]) -> None:
    """Remove branches. Their writes become values that nobody is known to have written."""
    doomed = set(branch_ids)
    if not doomed:
        return
    rivals = (space.branches[each] for each in doomed)
    cut_short = {rival.first.run for rival in rivals if rival.state == OPEN and not rival.silent}
    for finding in list(space.findings.values()):
        involved = {finding.branch, *finding.waits}
        if finding.step:
            involved.add(space.steps[finding.step].branch)
        rivalled = finding.has_rivals and space.branches[finding.branch].first.run in cut_short
        if rivalled or not doomed.isdisjoint(involved):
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
            first.missed = space.head.moment
            space.dirty.add(first.id)
    for branch_id in branch_ids:
        branch = space.branches[branch_id]
        space.stats.open_branches -= branch.state == OPEN
        space.delete("branches", branch)
    reindex(space)
