"""Reads, writes and advances of one key: what each saw, and which digests it reveals."""

from msgspec.structs import replace

from monitor.engine import signals
from monitor.engine.apply.looks import check_rollback, take_before
from monitor.engine.apply.races import race_restores
from monitor.engine.apply.row_reads import adopts, read_rows
from monitor.engine.apply.scans import scan
from monitor.engine.apply.sight import (
    FORGOTTEN_CHECKPOINT,
    note_blind,
    note_read,
    own_value,
    report_gap,
)
from monitor.engine.state.holes import is_before_an_eviction, lacks_checkpoint
from monitor.engine.state.namespace import Space
from monitor.engine.state.overlay import look_up
from monitor.engine.state.rows import (
    SEEN,
    SURVIVED,
    WRITE,
    Branch,
    LogPosition,
)
from monitor.engine.state.versions import (
    adopt,
    checkpoint_of,
    held_at,
    learn,
    open_key,
    put,
    with_digest,
)
from monitor.model.event import Event


def on_write(space: Space, branch: Branch, event: Event) -> None:
    name, before = event.key or "", event.before
    key, was_restored = look_up(space.keys, name), space.head.restores and space.was_restored(name)
    if key is None:
        key = open_key(space, name, event, before)
    elif before is not None and (
        space.steps[key.held].digest != before or key.held != key.steps[-1] or was_restored
    ):
        take_before(space, key, branch, event, before)
    write = put(space, key, branch.id, event, WRITE, event.digest)
    if branch.id:
        branch.wrote = True
        space.window_of(branch.id, name).append(write.id)
    for listener in signals.WROTE.listeners:
        listener(space, branch, write)
    if was_restored:
        race_restores(space, key, branch, event)


def on_advance(space: Space, branch: Branch, event: Event) -> None:
    name, moment = event.key or "", space.next_moment()
    last = space.slots.get(space.logs.get(name, 0))
    if last is not None:
        space.delete("slots", last)
    elif space.log_names is not None:
        space.log_names.add(name)
    taken = space.slots[moment] = LogPosition(moment, name, branch.id, event, space.now)
    space.logs[name] = moment
    signals.ADVANCED.emit(space, taken, last)


def on_read(space: Space, branch: Branch, event: Event) -> None:
    name, digest = event.key, event.digest
    if digest is None:
        note_blind(space, event)
    if event.since is not None:
        if adopts(space, event):
            on_write(space, branch, replace(event, op="write", before=digest, expected=None))
        else:
            read_rows(space, branch, event)
        return
    if name is None:
        scan(space, branch, event)
        return
    key = look_up(space.keys, name)
    if key is None:
        if digest is not None and not event.snapshot and digest != space.digest_of(name):
            open_key(space, name, event, digest)
        return
    pinned, reported = event.snapshot and branch.id, False
    follows_a_rollback = key.held != key.steps[-1] or (
        space.head.restores and space.was_restored(name)
    )
    if digest is not None and follows_a_rollback and not pinned:
        reported = check_rollback(space, key, branch, event, digest)
    moment = key.steps[-1]
    saw = space.steps[key.held]
    if pinned:
        moment = checkpoint_of(space, branch)
        if lacks_checkpoint(space, branch):
            report_gap(space, branch, FORGOTTEN_CHECKPOINT, event)
            return
        saw = own_value(space, branch, name) or held_at(space, key, moment)
    stale = False
    if digest is not None and saw.digest != digest:
        if saw.digest is None:
            learn(space, key, saw, digest)
        elif twin := next(with_digest(space, key, digest), None):
            saw, stale = twin, True
            moment = max(moment, twin.id)
        else:
            # What a snapshot shows may be a value whose write has been evicted.
            if not reported and not (pinned and is_before_an_eviction(space, moment)):
                signals.SAW_UNREPORTED.emit(space, signals.Look(branch, event, key, digest))
            if moment >= key.steps[-1]:  # an old snapshot says nothing of the key now
                adopt(space, key, event, SEEN, digest)
            return
    if space.witness is not None:
        space.witness(branch, event, saw, moment)
    is_anothers = saw.branch != 0 and saw.branch != branch.id
    if key.has_erasure or (is_anothers and space.branches[saw.branch].state != SURVIVED):
        note_read(space, signals.Read(branch, event, space.next_moment(), saw, moment, stale))
