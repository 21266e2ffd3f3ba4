"""Chooses what to evict from a namespace that takes too much room.

Settled history goes first, oldest first. What an open branch, a leftover or a deed needs goes last.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import reduce
from math import ceil, inf
from typing import Final

from monitor.engine.eviction import tombstones
from monitor.engine.eviction.branches import forget_branches
from monitor.engine.eviction.sweep import sweep
from monitor.engine.eviction.undecided import discard, give_up
from monitor.engine.state import holes
from monitor.engine.state.deeds import forget_deeds
from monitor.engine.state.registry import Registry
from monitor.engine.state.rows import LOST, SURVIVED, Branch, Hole
from monitor.engine.store.archiving import archive_settled, drop_segments
from monitor.engine.store.loading import OutOfReach, load_keys, read_segments
from monitor.engine.store.resident import Resident
from monitor.engine.store.stored import SegmentOutline, StepOutline, Summary
from monitor.engine.verdicts.alerting import publish
from monitor.model.alert import Alert

_NO_ROOM: Final = "the monitor ran out of room, and had to forget part of it"
_ROWS_AT_A_TIME: Final = 20_000
_FEWEST_KEYS_TO_KEEP: Final = 32
_ROWS_FOR_A_KEPT_KEY: Final = 32  # so that evicting frees much more than it keeps
_RETENTIONS_OF_A_NEW_DEED: Final = 2
_RESENT_WITHIN: Final = 30.0  # seconds

Measure = Callable[[Resident], int]


def evict_settled(engine: Registry, space: Resident, measure: Measure, goal: float) -> bool:
    """Evicts only what nothing in progress needs. Returns whether that reached the goal."""
    archive_settled(space, engine.store, spare_checkpoints=False)
    # Deeds cannot be archived. A day's worth of them would leave no memory for anything else.
    old = space.now - _RETENTIONS_OF_A_NEW_DEED * space.timing.retention
    _evict_deeds(space, Resident.weigh_deeds, goal, old)
    if _evict_segments(engine, space, measure, goal, keeps_needed=True):
        return True
    _evict_branches(space)
    return measure(space) <= goal


def evict_the_rest(engine: Registry, space: Resident, measure: Measure, goal: float) -> list[Alert]:
    """Deeds go first, since they leave tombstones, and raise no alert unless they are repeated."""
    alerts: list[Alert] = []
    space.stats.forced_evictions += 1
    for share in (0.0, 0.3, 0.5, 1.0, 1.0, 1.0):
        if share:
            alerts += _evict_unsettled(engine, space, share)
            archive_settled(space, engine.store, spare_checkpoints=False)
        _evict_deeds(space, measure, goal, inf)
        if _evict_segments(engine, space, measure, goal, keeps_needed=False):
            break
        _evict_branches(space)
        if measure(space) > goal and _sweep_early(space, -inf):
            holes.note_dropped(space, until=space.head.heard + space.timing.retention)
        if measure(space) <= goal:
            break
    space.note_past()
    return alerts


def _evict_deeds(space: Resident, measure: Measure, goal: float, newest: float) -> None:
    while space.calls and (size := measure(space)) > goal:
        times = sorted(call.time for call in space.calls.values())
        cutoff = min(times[ceil((1 - goal / size) * len(times)) - 1], newest)
        if not (gone := [call.event for call in forget_deeds(space, cutoff)]):
            return
        lifetime = space.timing.effect_retention
        hole = Hole(0, cutoff + lifetime)
        tombstones.leave(space, tombstones.of_deeds(space, gone), hole, lifetime)
        space.stats.evictions += len(gone)
        space.rewrite()


def _evict_segments(
    engine: Registry, space: Resident, measure: Measure, goal: float, keeps_needed: bool
) -> bool:
    """Evicts the oldest, and as much of the ledger. Returns whether that reached the goal.

    If it `keeps_needed`, what open branches need is copied into a new segment, and the ledger
    keeps the events that a producer may still send again.
    """
    ledger, record, end = space.ledger, space.record, space.record.segments_to
    newest = space.now - _RESENT_WITHIN if keeps_needed else inf
    while (size := measure(space)) > goal:
        share, left = 1 - goal / size, end - record.segments_from
        old = sum(chunk.closed <= newest for chunk in ledger.chunks[:-1])
        if not left and not old:
            return False
        ledger.forget_oldest(min(ceil(share * len(ledger.chunks)), old))
        going, has_kept = space.archive.segments[: ceil(share * left)], False
        for batch in _in_batches(going):
            has_kept |= _compact(engine, space, batch, keeps_needed)
        drop_segments(space, engine.store, len(going))
        space.notes.goes_back = False  # there is no room to keep checkpoints in memory
        if has_kept:
            archive_settled(space, engine.store, spare_checkpoints=False)
    return True


def _in_batches(segments: list[Summary]) -> Iterator[list[Summary]]:
    start = rows = 0
    for end, each in enumerate(segments, 1):
        rows += each.rows
        if rows >= _ROWS_AT_A_TIME or end == len(segments):
            yield segments[start:end]
            start, rows = end, 0


def _compact(engine: Registry, space: Resident, batch: list[Summary], keeps_needed: bool) -> bool:
    """Leaves the tombstones of these segments. Returns whether it loaded any keys, to keep them."""
    chains: dict[str, list[StepOutline]] = {}
    numbers = range(batch[0].number, batch[-1].number + 1)
    for segment in read_segments(space, engine.store, numbers, SegmentOutline):
        for step in segment.steps:
            chains.setdefault(step.key, []).append(step)
    losers = {loser for each in batch for loser in each.losers}
    changes = tombstones.last_changes(space, chains, losers)
    retention, rows = space.timing.retention, sum(each.rows for each in batch)
    parts = (Hole(each.top, each.time + retention, each.seq, each.generation) for each in batch)
    hole = _with_close_forks(space, reduce(holes.union, parts))
    most = max(rows // _ROWS_FOR_A_KEPT_KEY, _FEWEST_KEYS_TO_KEEP)
    kept = _near_open_branches(space, changes, hole.moment)[:most] if keeps_needed else []
    if kept and not _load(engine, space, kept, batch[0].number):
        kept = []
    for name in kept:
        del chains[name], changes[name]
    runs = b"".join(
        each.signatures if each.tombstones is None else each.tombstones for each in batch
    )
    tombstones.leave(space, runs + tombstones.of_values(space, chains, losers), hole, retention)
    if changes:
        tombstones.leave_changes(space, changes, hole)
    space.stats.evictions += rows
    return bool(kept)


def _with_close_forks(space: Resident, hole: Hole) -> Hole:
    """A fork that is stamped just after the hole may really lie in it, and is tracked as if so."""
    close = (hole.seq or 0) + 2e6 * space.timing.clock_skew
    tracked = filter(holes.is_tracked, space.branches.values())
    forks = [each.id + 1 for each in tracked if each.first.clock and (each.first.seq or 0) <= close]
    return hole._replace(moment=max([hole.moment, *forks]))


def _near_open_branches(space: Resident, changes: Collection[str], moment: int) -> list[str]:
    """Those of the changed keys that a branch from before the moment is likely to restore.

    They share a directory with a key that it wrote. Those of the quietest directories come first.
    """
    near: set[str] = set()
    for branch_id, window in space.windows.items() if changes else ():
        branch = space.branch(branch_id)
        if branch.state < SURVIVED and min((branch_id, *branch.ancestors)) < moment:
            for name in window:
                near.update(tombstones.directories(name) or [""])
    homes: dict[str, str] = {}
    for name in changes if near else ():
        for directory in filter(near.__contains__, tombstones.directories(name) or [""]):
            homes[name] = directory
    sizes = Counter(homes.values())
    return sorted(homes, key=lambda name: sizes[homes[name]])


def _load(engine: Registry, space: Resident, names: list[str], oldest: int) -> bool:
    wanted = {name: oldest for name in names if space.segment_below(name) >= oldest}
    try:
        load_keys(space, engine.store, wanted, engine.room)
    except OutOfReach:
        return False
    return True


def _evict_branches(space: Resident) -> None:
    """Evicts the settled branches of runs that go on."""
    if gone := forget_branches(space, space.now, _winners(space)):
        retention = space.timing.retention
        hole = Hole(0, max(each.heard for each in gone) + retention)
        signatures = tombstones.of_branches(space, gone, are_whole_runs=False)
        tombstones.leave(space, signatures, hole, retention)
        space.stats.evictions += len(gone)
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


def _evict_unsettled(engine: Registry, space: Resident, share: float) -> list[Alert]:
    """Evicts that share of the undecided branches or of the leftovers, whichever are more."""
    undecided = [each.heard for each in space.branches.values() if each.state < SURVIVED]
    lasts = [space.steps[key.steps[-1]] for key in space.keys.values()]
    residue = [s.time for s in lasts if space.branch(space.steps[s.holds].branch).state == LOST]
    residue += (slot.time for slot in space.slots.values())
    times = sorted(residue if len(residue) > len(undecided) else undecided)
    if not times:
        return []
    cutoff = times[ceil(share * len(times)) - 1]
    if len(residue) > len(undecided):
        if _sweep_early(space, cutoff):
            holes.note_dropped(space, until=cutoff + space.timing.residue_retention)
        return []
    engine.before_giving_up(space)
    doomed = give_up(space, cutoff, _NO_ROOM)
    alerts = publish(space, engine.policy)
    discard(space, doomed)
    space.stats.evictions += len(doomed)
    space.rewrite()
    return alerts


def _sweep_early(space: Resident, residue_cutoff: float) -> int:
    forgotten = sweep(space, space.now, residue_cutoff, space.head.moment)
    space.stats.evictions += forgotten
    return forgotten
