"""What happens because time has passed: waits end, branches fall silent, history is forgotten."""

from heapq import heapify, heappop

from monitor.engine.apply.branches import fall_silent
from monitor.engine.eviction.sweep import expire_segments, oldest_checkpoint, sweep
from monitor.engine.eviction.undecided import discard, give_up
from monitor.engine.state.registry import LOAD, Registry, plan_sweep
from monitor.engine.state.rows import OPEN
from monitor.engine.store.resident import SWEEP, Resident
from monitor.engine.verdicts.alerting import publish
from monitor.engine.verdicts.findings import review
from monitor.model.alert import Alert


def run_next_timer(engine: Registry) -> list[Alert]:
    timers, alerts = engine.timers, []
    due, name, _ = timers[0]
    space = engine.spaces.get(name)
    engine.busy = name
    ripe = set()
    while timers and timers[0][:2] == (due, name):
        ripe.add(heappop(timers)[2])
    if space is not None:
        space.now, space.late = max(due, space.now), False
        space.notes.rung = max(due, space.notes.rung)
        for row_id in sorted(ripe):
            _ring(engine, space, row_id, due)
        alerts = publish(space, engine.policy)
        if SWEEP in ripe and space.head.sweep_due == due:
            alerts += _sweep(engine, space)
        engine.unload_if_idle(space, due)
    elif LOAD in ripe and _is_wanted(engine, due, name, LOAD):
        engine.find(name)  # which sets its own timers again
    engine.busy = None
    return alerts


def drop_idle_timers(engine: Registry) -> None:
    """Most branches end long before their timeout."""
    engine.timers[:] = {timer for timer in engine.timers if _is_wanted(engine, *timer)}
    heapify(engine.timers)


def _is_wanted(engine: Registry, due: float, name: str, row_id: int) -> bool:
    space = engine.spaces.get(name)
    if space is None:
        return row_id == LOAD and name in engine.records and due == engine.records[name].due
    if row_id == SWEEP:
        return due == space.head.sweep_due
    return space.branch(row_id).state == OPEN or row_id in space.findings


def _ring(engine: Registry, space: Resident, row_id: int, due: float) -> None:
    branch, finding = space.branches.get(row_id), space.findings.get(row_id)
    if finding is not None and finding.due == due:
        engine.touch(space, space.now)
        review(space, finding)
    elif branch is not None and branch.state == OPEN and not branch.silent:
        timeout = branch.heard + engine.timing.branch_timeout
        if timeout > due:
            space.remind(timeout, row_id)
        else:
            engine.touch(space, space.now)
            fall_silent(space, branch)


def _sweep(engine: Registry, space: Resident) -> list[Alert]:
    now, timing = space.now, engine.timing
    engine.touch(space, now)
    long_ago = now - max(timing.residue_retention, timing.branch_timeout, timing.retention)
    doomed = give_up(space, long_ago, "it was undecided for longer than the monitor remembers")
    alerts = publish(space, engine.policy)
    discard(space, doomed)
    cutoff, cut = now - timing.retention, oldest_checkpoint(space)
    forgotten = expire_segments(space, engine.store, cutoff, cut) + sweep(
        space, cutoff, long_ago, cut
    )
    space.ledger.expire(cutoff)
    space.note_past()
    heard, is_empty = space.head.heard, space.is_empty()
    if is_empty and heard <= long_ago and not space.has_past:
        engine.close_space(space)
    elif is_empty and heard > long_ago and len(space.ledger.chunks) <= 1:
        plan_sweep(space, heard + (now - long_ago))  # only its head is left
    else:
        # A namespace that has gone quiet is looked at less and less often.
        plan_sweep(space, now + max(timing.retention / 2, 0 if forgotten else now - heard))
    return alerts
