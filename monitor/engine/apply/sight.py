"""What a read or a scan saw, and what the monitor itself did not see."""

from itertools import chain

from monitor.engine import signals
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import COMMITTED, LOST, SURVIVED, Branch, Step
from monitor.engine.state.windows import writes_on
from monitor.model.event import Event

FORGOTTEN_CHECKPOINT = "its checkpoint is older than what the monitor still remembers"


def report_gap(space: Space, branch: Branch, reason: str, event: Event | None = None) -> None:
    """From now on, nothing that the branch failed to do is called damage."""
    if branch.id:
        branch.gap = True
        space.dirty.add(branch.id)
    moment = space.next_moment()
    shown_by = None if event is None else (moment, event)
    signals.FOUND_GAP.emit(space, signals.Gap(branch, reason, shown_by))


def note_blind(space: Space, event: Event) -> None:
    """Notes the `seq` of an event that made no step, so a late change before it is a gap."""
    head, seq = space.head, event.seq
    if seq is not None and (head.blind_seq is None or seq > head.blind_seq):
        head.blind_seq = seq


def note_read(space: Space, read: signals.Read) -> None:
    if read.event.inspect or read.reader.state == LOST:
        return
    if space.branch(read.value.branch).state != SURVIVED:
        signals.DIRTY_READ.emit(space, read)
    if space.keys[read.value.key].has_erasure:
        signals.READ_AFTER_ERASURE.emit(space, read)


def own_value(space: Space, branch: Branch, name: str) -> Step | None:
    """The latest write of the branch, or of a descendant that has committed into it."""
    key = space.keys[name]
    low, high = space.retracted.get((branch.id, name), (0, 0))
    for write in chain(writes_on(space, branch, key, high), writes_on(space, branch, key, 0, low)):
        merged = space.branches[write.branch].state in (COMMITTED, SURVIVED)
        if not write.retracted_by and (write.branch == branch.id or merged):
            return write
    return None
