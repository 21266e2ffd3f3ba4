"""One pass over a namespace, which forgets what was settled by a given time."""

from itertools import takewhile

from monitor.engine import signals
from monitor.engine.eviction.branches import forget_branches
from monitor.engine.eviction.steps import forget_steps
from monitor.engine.state.holes import note_dropped
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import COMMITTED, LOST, SURVIVED, Finding
from monitor.engine.store.archiving import drop_segments
from monitor.engine.store.resident import Resident
from monitor.engine.store.tables import Store
from monitor.engine.verdicts.findings import identity


def sweep(space: Resident, cutoff: float, residue_cutoff: float, cut: int) -> int:
    """Steps go only up to the moment `cut`. Returns how many rows it forgot."""
    rows = space.row_count()
    cut = min(cut, next((s.id - 1 for s in space.steps.values() if s.time > cutoff), cut))
    _drop_idle_scans(space)
    signals.SWEEPING.emit(space, cutoff)
    findings = _findings_by_key(space)
    for key in list(space.keys.values()):
        if key.steps[0] <= cut and key.name not in space.archive.last:  # its segments go first
            forget_steps(space, key, cut, residue_cutoff, findings.get(key.name, ()))
    _drop_slots(space, residue_cutoff)
    forget_branches(space, cutoff)
    _drop_sent(space, cutoff)
    if forgotten := rows - space.row_count():
        space.compact()
        space.rewrite()
    return forgotten


def oldest_checkpoint(space: Space) -> int:
    """The earliest moment to which an active branch may go back."""
    since = space.now - space.timing.branch_timeout
    active = (b for b in space.branches.values() if b.state < SURVIVED and b.heard > since)
    return min((each.checkpoint for each in active), default=space.head.moment)


def expire_segments(space: Resident, store: Store, cutoff: float, cut: int) -> int:
    expired = list(takewhile(lambda p: p.time <= cutoff and p.top <= cut, space.archive.segments))
    note_dropped(space, max((each.top for each in expired), default=0))
    drop_segments(space, store, len(expired))
    return len(expired)


def _drop_idle_scans(space: Space) -> None:
    """Those that no rewind can reach."""
    if space.scans:
        waiting = (b.committed_at for b in space.branches.values() if b.state == COMMITTED)
        oldest = min(waiting, default=space.head.moment)
        for scan in list(space.scans.values()):
            if scan.id <= oldest or space.branch(scan.branch).state == LOST:
                space.delete("scans", scan)
                space.filed.pop(identity(scan), None)


def _findings_by_key(space: Space) -> dict[str, list[Finding]]:
    findings: dict[str, list[Finding]] = {}
    for finding in space.findings.values():
        if finding.step:
            findings.setdefault(space.steps[finding.step].key, []).append(finding)
    return findings


def _drop_slots(space: Space, residue_cutoff: float) -> None:
    for slot in [slot for slot in space.slots.values() if slot.time <= residue_cutoff]:
        space.delete("slots", slot)
        del space.logs[slot.key]
        space.log_names = None


def _drop_sent(space: Space, cutoff: float) -> None:
    if not space.sent:
        return
    branches = space.branches
    condemning = {branch.condemned_by for branch in branches.values()}
    for sent in list(space.sent.values()):
        involved = [each for each in (sent.culprit, sent.victim) if each]
        # While both can still act, the same alert could come again.
        could_recur = all(each in branches for each in involved) if involved else sent.time > cutoff
        if not could_recur and sent.id not in condemning:
            space.delete("sent", sent)
            del space.alerted[sent.rule, sent.culprit, sent.victim, sent.muted, sent.key]
