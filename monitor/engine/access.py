"""Reads, scans and writes: what each one saw, and what it teaches."""

from itertools import islice, takewhile

from monitor.engine.event import Event
from monitor.engine.findings import identity
from monitor.engine.rows import (
    ADOPTED,
    COMMITTED,
    LOST,
    OPEN,
    SEEN,
    SURVIVED,
    WRITE,
    Branch,
    Finding,
    Step,
)
from monitor.engine.rules.effects import report_zombie, suspect_irreversible
from monitor.engine.rules.erasures import may_lack_a_write, suspect_exposure
from monitor.engine.rules.gaps import check_unreported, report_gap
from monitor.engine.rules.generations import count_survivors, on_tagged_write
from monitor.engine.rules.leftovers import has_drifted, suspect_drift
from monitor.engine.rules.reads import depend
from monitor.engine.space import Key, Space, within
from monitor.engine.values import (
    LOOK_BACK,
    adopt,
    changed_since,
    checkpoint_of,
    held_at,
    is_doubtful,
    learn,
    open_key,
    put,
    with_digest,
)

FORGOTTEN_CHECKPOINT = "its checkpoint is older than what the monitor still remembers"


def on_write(space: Space, branch: Branch, event: Event) -> None:
    name, before = event.key or "", event.before
    key = space.keys.get(name)
    if key is None:
        key = open_key(space, name, event, before)
    elif before is not None and (held := space.steps[key.held]).digest != before:
        if held.digest is None:
            learn(space, key, held, before)
        else:
            check_unreported(space, key, branch, event, before)
            # After a hole in the history, this may be an older value and no write at all.
            hole = is_doubtful(space, key, held) or space.has_gap(space.branch(held.branch))
            adopt(space, key, event, SEEN if hole else ADOPTED, before)
    write = put(space, key, branch.id, event, WRITE, event.digest)
    if event.generation is not None:
        on_tagged_write(space, branch, write, event.generation)
        if branch.state == SURVIVED:
            count_survivors(space, [branch])
    if not branch.id:
        return
    branch.wrote = True
    space.window_of(branch.id, name).append(write.id)
    for ancestor in branch.ancestors:
        space.window_of(ancestor, name).append(write.id)
    if event.irreversible:
        suspect_irreversible(space, branch, write)
    elif branch.state == LOST:
        write.reported = True
        report_zombie(space, branch, write.id, event)
    if event.journal_key is not None and has_drifted(write):
        suspect_drift(space, branch, write)


def on_read(space: Space, branch: Branch, event: Event) -> None:
    name, digest = event.key, event.digest
    if digest is None:
        note_blind(space, event)
    if name is None:
        _scan(space, branch, event)
        return
    key = space.keys.get(name)
    if key is None:
        if digest is not None and not event.snapshot:
            open_key(space, name, event, digest)
        return
    moment = key.steps[-1]
    saw = space.steps[key.held]
    if event.snapshot and branch.id:
        moment = checkpoint_of(space, branch)
        if moment < space.head.horizon:
            report_gap(space, branch, FORGOTTEN_CHECKPOINT, event)
            return
        saw = _own_value(space, branch, name) or held_at(space, key, moment)
    stale = False
    if digest is not None and saw.digest != digest:
        if saw.digest is None:
            learn(space, key, saw, digest)
        elif twin := _named_by(space, key, digest):
            saw, stale = twin, True
            moment = max(moment, twin.id)
        else:
            check_unreported(space, key, branch, event, digest)
            if moment >= key.steps[-1]:  # an old snapshot says nothing of the key now
                adopt(space, key, event, SEEN, digest)
            return
    if key.scarred or (saw.branch and space.branches[saw.branch].state != SURVIVED):
        observe(space, branch, event, space.next_moment(), saw, moment, stale)


def note_blind(space: Space, event: Event) -> None:
    head, seq = space.head, event.seq
    if seq is not None and (head.blind_seq is None or seq > head.blind_seq):
        head.blind_seq = seq


def observe(
    space: Space, reader: Branch, event: Event, at: int, saw: Step, moment: int, stale: bool
) -> None:
    if event.inspect or reader.state == LOST:
        return
    if space.branch(saw.branch).state != SURVIVED:
        depend(space, reader, event, at, saw, moment, stale)
    if space.keys[saw.key].scarred:
        suspect_exposure(space, reader, event, at, saw, moment)


def _named_by(space: Space, key: Key, digest: str) -> Step | None:
    twins = list(islice(with_digest(space, key, digest), LOOK_BACK))
    survivors = (twin for twin in twins if space.branch(twin.branch).state == SURVIVED)
    return next(survivors, twins[0] if twins else None)


def _own_value(space: Space, branch: Branch, name: str) -> Step | None:
    for write_id in reversed((space.windows.get(branch.id) or {}).get(name, ())):
        write = space.steps[write_id]
        if not write.retracted_by and space.branches[write.branch].state != LOST:
            return write
    return None


def _scan(space: Space, branch: Branch, event: Event) -> None:
    """Only keys that hold an open or a lost write are visited: see `rescan` for the rest."""
    if event.inspect or branch.state == LOST:
        return
    prefix, pinned = event.prefix or "", event.snapshot and branch.id
    moment = checkpoint_of(space, branch) if pinned else space.head.moment
    if moment < space.head.horizon:
        report_gap(space, branch, FORGOTTEN_CHECKPOINT, event)
        return
    names = _unsettled_under(space, prefix)
    if pinned:
        names = {*names, *changed_since(space, moment, prefix)}
    at = space.next_moment()
    for name in sorted(names):
        key = space.keys[name]
        if pinned and _own_value(space, branch, name):
            continue
        saw = held_at(space, key, moment)
        if key.scarred or space.branch(saw.branch).state in (OPEN, LOST):
            observe(space, branch, event, at, saw, moment, False)
    if space.committed:
        since = moment if pinned else next(reversed(space.steps), 0)
        scan = Finding(at, "scan", branch.id, 0, since, at, event)
        if space.filed.setdefault(identity(scan), at) == at:
            space.scans[at] = scan


def _unsettled_under(space: Space, prefix: str) -> set[str]:
    if space.unsettled is None:
        space.unsettled = set(space.keys)
    if len(space.unsettled) > LOOK_BACK and space.key_index().count(prefix) < len(space.unsettled):
        names = [name for name in space.key_index().under(prefix) if name in space.unsettled]
    else:
        names = [name for name in space.unsettled if name.startswith(prefix)]
    found = set()
    for name in names:
        key = space.keys[name]
        held = space.steps[key.held]
        if space.branch(held.branch).state in (OPEN, LOST) or (
            key.scarred and may_lack_a_write(space, key, held, space.head.moment)
        ):
            found.add(name)
        else:
            space.unsettled.discard(name)
    if len(names) - len(found) > max(len(space.unsettled), LOOK_BACK):
        space.unsettled = set(iter(space.unsettled))  # a set that empties stays slow to walk
    return found


def rescan(space: Space, root: Branch, losers: list[Branch]) -> None:
    """Committed branches are about to lose, so find the scans that saw their writes.

    Doing it now, not at each scan, keeps a chat's scans from costing all its earlier turns.
    """
    since = min((each.committed_at for each in losers if each.state == COMMITTED), default=None)
    if since is None:
        return
    scans = [space.scans[i] for i in takewhile(lambda i: i > since, reversed(space.scans))]
    names = sorted(space.windows.get(root.id) or ())
    for scan in reversed(scans):
        reader, event = space.branch(scan.branch), scan.event
        if event is None or reader.state == LOST or within(reader, root.id):
            continue
        if scan.moment < space.head.horizon:
            report_gap(space, root, "a scan of its writes is older than the monitor remembers")
            continue
        for name in names:
            if name.startswith(event.prefix or ""):
                saw = held_at(space, space.keys[name], scan.moment)
                writer = space.branch(saw.branch)
                own = _own_value(space, reader, name) if event.snapshot else None
                if own and own.id < scan.id:
                    continue
                if writer.state == COMMITTED and within(writer, root.id):
                    depend(space, reader, event, scan.id, saw, scan.moment, False)
