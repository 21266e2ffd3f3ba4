"""Events that arrive after later ones were judged."""

from monitor.engine import signals
from monitor.engine.apply.sight import note_read, report_gap
from monitor.engine.state.deeds import is_about_a_call
from monitor.engine.state.holes import note_missed_changes
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import LOST, SURVIVED, Branch, LogPosition, Step
from monitor.engine.state.versions import held_at, moment_of, newest_first
from monitor.model.event import Event

TOO_LATE = "an event came too late to be put in order"


def belongs_to(space: Space, branch: Branch, event: Event) -> bool:
    """Whether a late fork is this ended branch's own, and not the reuse of its name."""
    return _after(space.branch(branch.lost_with).abort or branch.commit, event)


def admit(space: Space, branch: Branch, event: Event) -> bool:
    """Whether the event can be judged as if on time. Where order could matter, it is a gap."""
    of_a_namesake = branch.first.op == "fork" and _after(branch.first, event)
    if event.op in ("commit", "abort", "replay") and not of_a_namesake:
        return True
    if event.op == "fork":
        if branch.sent > 1:
            report_gap(space, branch, TOO_LATE, event)
        return True
    if not of_a_namesake and is_about_a_call(space, event):
        return True  # a repeated call is a repeat in either order
    overtaken = of_a_namesake or (branch.state == LOST and belongs_to(space, branch, event))
    if event.op == "advance":
        return _admit_advance(space, branch, event, overtaken)
    key = space.keys.get(event.key) if event.key is not None else None
    if event.key is None:
        last = next(newest_first(space), None)
    else:
        last = space.steps[key.steps[-1]] if key else None
    passed = last is not None and _after(last, event)

    if event.op == "read":
        return _admit_read(space, branch, event, passed, overtaken)
    blind_seq = space.head.blind_seq
    if passed or overtaken or (blind_seq is not None and blind_seq > (event.seq or 0)):
        report_gap(space, branch, TOO_LATE, event)
        note_missed_changes(space, event)
    return not passed and not overtaken


def _admit_read(space: Space, reader: Branch, read: Event, passed: bool, overtaken: bool) -> bool:
    """A read changes nothing, so it can often still be judged at its own moment."""
    if read.inspect or reader.state == LOST:
        return False
    if not passed and not overtaken:
        return True
    if read.key is not None and not overtaken and not read.snapshot:
        moment = moment_of(space, read.seq or 0)
        saw = held_at(space, space.keys[read.key], moment)
        writer = space.branch(saw.branch)
        lost_since = writer.state == LOST and belongs_to(space, writer, read)
        if (
            moment >= space.head.dropped.moment
            and read.digest in (None, saw.digest)
            and not lost_since
        ):
            note_read(space, signals.Read(reader, read, space.next_moment(), saw, moment))
            return False
    report_gap(space, reader, TOO_LATE, read)
    return False


def _admit_advance(space: Space, branch: Branch, event: Event, overtaken: bool) -> bool:
    last = space.slots.get(space.logs.get(event.key or "", 0))
    if not overtaken and (last is None or not _after(last.event, event)):
        return True
    if last is not None and last.event.position == event.position and last.branch != branch.id:
        return True  # the position was taken twice, whichever came first
    if overtaken or last is None or (event.position or 0) >= (last.event.position or 0):
        report_gap(space, branch, TOO_LATE, event)
    elif branch.state < SURVIVED:
        taken = LogPosition(space.next_moment(), last.key, branch.id, event, space.now)
        signals.ADVANCED.emit(space, taken, None)
    return False


def _after(judged: Event | Step | None, late: Event) -> bool:
    return judged is not None and judged.seq is not None and judged.seq > (late.seq or 0)
