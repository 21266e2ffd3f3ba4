"""Lost history. Whatever the cause, it is a `Hole`: history up to a moment is incomplete, and
that matters until a time. A verdict that would rest on a hole becomes an `evidence_gap`.

A namespace's head has a hole for each of three causes:

- `missed`: events were never judged. Any key may have changed unseen up to its moment, and until
  its time, a branch with no fork may be one whose fork was among them.
- `evicted`: history had to go before its `retention` was over, and left tombstones. Until its
  time, an event is compared with them, and only one that needs that history is unverified.
- `dropped`: history went and left nothing. What keys held before its moment is unknown. Expiry
  only raises that moment. If the history should have been kept, the hole also has a time, and
  until then any event may depend on it.

A hole in only one key's history is its original's `missed`, and one in only a branch's is its
`gap`.
"""

from monitor.engine.state.namespace import Key, Space
from monitor.engine.state.rows import OPEN, Branch, Hole, Step
from monitor.engine.state.versions import open_key, original
from monitor.model.event import Event


def union(first: Hole, second: Hole) -> Hole:
    return Hole(
        max(first.moment, second.moment),
        max(first.until, second.until),
        _higher(first.seq, second.seq),
        _higher(first.generation, second.generation),
    )


def _higher(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else max(first, second)


def note_missed_changes(space: Space, event: Event | None = None) -> None:
    """The event's keys, or else any keys, may have changed in a way that was not judged."""
    keys = None if event is None else _keys_of(space, event)
    if keys is None:
        space.head.missed = union(space.head.missed, Hole(space.next_moment()))
        return
    moment = space.next_moment()
    for first in [original(space, key) for key in keys]:
        first.missed = moment
        space.dirty.add(first.id)


def _keys_of(space: Space, event: Event) -> list[Key] | None:
    """None says that they are too many to note one by one, or are not all in memory."""
    if event.key is not None:
        return [space.keys.get(event.key) or open_key(space, event.key, event, None)]
    if not event.prefix or space.has_archived(event.prefix):
        return None
    names = space.keys_under(event.prefix)
    return [space.keys[name] for name in names] if len(names) <= space.tuning.recent else None


def note_missed_branches(space: Space, until: float) -> None:
    """Until then, branches that the engine does not know of may still be at work."""
    space.head.missed = union(space.head.missed, Hole(0, until))


def note_dropped(space: Space, moment: int = 0, until: float = 0.0) -> None:
    space.head.dropped = union(space.head.dropped, Hole(moment, until))


def note_evicted(space: Space, hole: Hole) -> None:
    """Holes whose tombstones expire together are merged, and so are all that have expired."""
    merged: dict[float, Hole] = {}
    for each in (*space.head.evicted, hole):
        until = each.until if each.until > space.now else 0.0
        merged[until] = union(merged.get(until, each), each)
    space.head.evicted = tuple(merged.values())


def with_tombstones(space: Space) -> list[Hole]:
    return [each for each in space.head.evicted if space.now < each.until]


def is_before_an_eviction(space: Space, moment: int) -> bool:
    return any(moment < each.moment for each in space.head.evicted)


def may_have_changed(space: Space, key: Key, value: Step) -> bool:
    """Whether events that were never judged may have changed the key since this value."""
    return value.id <= max(space.head.missed.moment, original(space, key).missed)


def may_lack_branches(space: Space) -> bool:
    return space.now < space.head.missed.until


def is_tracked(branch: Branch) -> bool:
    """Whether each eviction has left tombstones for the keys that changed since its checkpoint."""
    return branch.state == OPEN and branch.checkpoint == branch.id


def lacks_checkpoint(space: Space, branch: Branch) -> bool:
    """Whether any key may have changed since the branch's checkpoint, with no record of it."""
    return branch.checkpoint < space.head.dropped.moment or any(
        branch.checkpoint < each.moment and not (is_tracked(branch) and space.now < each.until)
        for each in space.head.evicted
    )


def lacks_ancestors(space: Space, branch: Branch) -> bool:
    return space.branch((branch.id, *branch.ancestors)[-1]).fork_missed
