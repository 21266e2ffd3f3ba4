"""What a namespace gives up when it has to pay, and the signatures that this leaves."""

from collections.abc import Callable, Iterator
from math import ceil, inf
from typing import Final

from monitor.engine.forgetting.branches import forget_branches
from monitor.engine.forgetting.sweep import sweep
from monitor.engine.forgetting.undecided import discard, give_up
from monitor.engine.state.deeds import forget_deeds
from monitor.engine.state.registry import Registry
from monitor.engine.state.rows import LOST, SURVIVED, Branch
from monitor.engine.store.marks import checksum, subject
from monitor.engine.store.packing import archive_settled, drop_segments
from monitor.engine.store.resident import Resident
from monitor.engine.verdicts.alerting import publish
from monitor.model.alert import Alert

_NO_ROOM: Final = "the monitor ran out of room, and had to forget part of it"

Measure = Callable[[Resident], int]


def evict(
    engine: Registry, space: Resident, measure: Measure, goal: float, now: float
) -> list[Alert]:
    """Forgets the least that it must, and of that the least precious first."""
    engine.busy, alerts = space.name, []
    engine.touch(space, max(now, space.now))
    for share in (0.0, 0.3, 0.5, 1.0, 1.0, 1.0):
        # Measuring can save a row, and so tip it over the goal again while segments are left to go.
        if share and not space.archive.segments:
            alerts += _forget_precious(engine, space, share)
        _forget_deeds(engine, space, measure, goal)
        _evict_segments(engine, space, measure, goal)
        _forget_deeds(engine, space, measure, goal)  # and those that outlasted no segment
        if measure(space) > goal:
            _forget_names(engine, space)
        if measure(space) > goal and _sweep_early(engine, space, -inf):
            go_blind(space, space.head.heard + engine.timing.retention)
        if measure(space) <= goal:
            break
    engine.busy = None
    return alerts


def go_blind(space: Resident, until: float) -> None:
    """Something went without a trace, so until then any event may depend on it."""
    space.notes.blind_until = max(space.notes.blind_until, until)
    space.note_past()


def _leave_traces(
    engine: Registry, space: Resident, signatures: bytes, time: float, retention: float = 0.0
) -> None:
    retention = retention or engine.timing.retention
    if (until := time + retention) > space.now:
        space.notes.traced_until = max(space.notes.traced_until, until)
        if not engine.traces.add(signatures, until, retention / 2):
            go_blind(space, until)
        space.note_past()


def _forget_deeds(engine: Registry, space: Resident, measure: Measure, goal: float) -> None:
    """The oldest, once they have outlasted the segments. A signature tells of a repeat."""
    packed_since = min((each.time for each in space.archive.segments), default=inf)
    while space.calls and (size := measure(space)) > goal:
        times = sorted(call.time for call in space.calls.values())
        cutoff = min(times[ceil((1 - goal / size) * len(times)) - 1], packed_since)
        if not (gone := [call.event for call in forget_deeds(space, cutoff)]):
            return
        signatures = b"".join(subject(space.name, "deed", e.run) + checksum(e.key) for e in gone)
        _leave_traces(engine, space, signatures, cutoff, engine.timing.effect_retention)
        engine.stats.evictions += len(gone)
        space.rewrite()


def _evict_segments(engine: Registry, space: Resident, measure: Measure, goal: float) -> None:
    """The oldest segments, and as much of the ledger."""
    notes, ledger = space.notes, space.ledger
    archive_settled(space, engine.store, spare_checkpoints=False)
    while (size := measure(space)) > goal and (space.archive.segments or len(ledger.chunks) > 1):
        share, segments = 1 - goal / size, space.archive.segments
        ledger.forget_oldest(min(ceil(share * len(ledger.chunks)), len(ledger.chunks) - 1))
        for each in (going := segments[: ceil(share * len(segments))]):
            engine.stats.evictions += each.rows
            notes.traced_seq = _higher(notes.traced_seq, each.seq)
            notes.traced_generation = _higher(notes.traced_generation, each.generation)
            _leave_traces(engine, space, each.signatures, each.time)
        drop_segments(space, engine.store, len(going))


def _forget_names(engine: Registry, space: Resident) -> None:
    """The settled branches of runs that go on."""
    if gone := forget_branches(space, space.now, _winners(space)):
        firsts = [each.first for each in gone]
        signatures = [
            subject(space.name, "run", each.run) + checksum(each.branch) for each in firsts
        ]
        _leave_traces(engine, space, b"".join(signatures), max(each.heard for each in gone))
        engine.stats.evictions += len(gone)
        space.compact()
        space.rewrite()


def _winners(space: Resident) -> Iterator[int]:
    """The commits that a verdict on a loser of the same run may have to name."""
    for run in space.runs.values():
        members = map(space.branches.__getitem__, run.names.values())
        at_risk = (b.id for b in members if b.state < SURVIVED or _left_steps(space, b))
        since = min(at_risk, default=inf)
        yield from (each for each in run.commits if space.branches[each].committed_at > since)
        yield from run.commits[-1:] if since < inf else ()


def _left_steps(space: Resident, branch: Branch) -> bool:
    return branch.state == LOST and branch.id in space.windows


def _forget_precious(engine: Registry, space: Resident, share: float) -> list[Alert]:
    """That share of the undecided branches or of the residue, whichever are more."""
    undecided = [each.heard for each in space.branches.values() if each.state < SURVIVED]
    lasts = [space.steps[key.steps[-1]] for key in space.keys.values()]
    residue = [s.time for s in lasts if space.branch(space.steps[s.holds].branch).state == LOST]
    residue += (slot.time for slot in space.slots.values())
    times = sorted(residue if len(residue) > len(undecided) else undecided)
    if not times:
        return []
    cutoff = times[ceil(share * len(times)) - 1]
    if len(residue) > len(undecided):
        if _sweep_early(engine, space, cutoff):
            go_blind(space, cutoff + engine.timing.residue_retention)
        return []
    engine.before_giving_up(space)
    doomed = give_up(space, cutoff, _NO_ROOM)
    alerts = publish(space, engine.policy)
    discard(space, doomed)
    engine.stats.evictions += len(doomed)
    space.rewrite()
    return alerts


def _sweep_early(engine: Registry, space: Resident, residue_cutoff: float) -> int:
    forgotten = sweep(space, space.now, residue_cutoff, space.head.moment)
    engine.stats.evictions += forgotten
    return forgotten


def _higher(first: int | None, second: int | None) -> int | None:
    return max((each for each in (first, second) if each is not None), default=None)
