"""Which keys a restore or a snapshot scan has to look at.

Those that changed since the checkpoint will do, but for an old checkpoint they are many, and the
same ones each time. So a visit leaves a note, and the next looks only at what can differ from it.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Final

from monitor.engine.state.namespace import Space, Visit
from monitor.engine.state.rows import Branch, Step
from monitor.engine.state.windows import keys_of

_MOST_VISITS: Final = 256  # the memory budget does not count them


def changed_since(space: Space, checkpoint: int, prefix: str) -> list[str]:
    """Finds the changed keys by their prefix or from the recent steps, whichever are fewer."""
    recent = space.head.moment - checkpoint
    if recent > space.tuning.recent and space.key_index().count(prefix) < recent:
        return _changed(space, space.keys_under(prefix), checkpoint, prefix)
    steps = takewhile(checkpoint.__lt__, reversed(space.steps))
    return _changed(space, {space.steps[each].key for each in steps}, checkpoint, prefix)


def to_visit(space: Space, op: str, branch: Branch, checkpoint: int, prefix: str) -> list[str]:
    """`changed_since`, less the keys that an earlier visit shows to need nothing."""
    visits, best = space.visits, None
    cost = space.head.moment - checkpoint
    if cost > space.tuning.recent and visits:
        cost = min(cost, space.key_index().count(prefix))
        for visit in (visits.get((op, prefix, branch.id)), visits.get((op, prefix, 0))):
            if visit is None or visit.checkpoint < space.head.dropped.moment:
                continue
            # A restore also takes back the branch's own writes, whatever the key now holds.
            own = list(islice(keys_of(space, branch, visit.branch), cost))
            between = _span(space, *sorted((visit.checkpoint, checkpoint)))
            since = _span(space, visit.ended, space.head.moment)
            if (size := len(between) + len(since) + len(own) + len(visit.unsettled)) < cost:
                cost, best = size, ((between, since), (own, visit.unsettled))
    if best is None:
        return changed_since(space, checkpoint, prefix)
    spans, known = best
    steps = (space.steps.get(space.step_ids[place]) for span in spans for place in span)
    names = {step.key for step in steps if step is not None}.union(*known)
    return _changed(space, filter(space.keys.__contains__, names), checkpoint, prefix)


def note_visit(
    space: Space, op: str, branch: Branch, checkpoint: int, prefix: str, unsettled: Sequence[str]
) -> None:
    """`unsettled` are the keys to look at again, even if nothing more happens to them."""
    if space.head.moment - checkpoint <= space.tuning.recent:
        return
    visits, visit = space.visits, Visit(branch.id, checkpoint, space.head.moment, unsettled)
    for name in ((op, prefix, branch.id), (op, prefix, 0)):
        if visits.pop(name, None) is None and len(visits) >= _MOST_VISITS:
            del visits[next(iter(visits))]
        visits[name] = visit


def _changed(space: Space, names: Iterable[str], checkpoint: int, prefix: str) -> list[str]:
    keys = space.keys
    return sorted(n for n in names if keys[n].steps[-1] > checkpoint and n.startswith(prefix))


def _span(space: Space, after: int, until: int) -> range:
    """The places in `step_ids` of the steps between two moments."""
    ids = space.step_ids
    ids += reversed(list(takewhile((ids[-1] if ids else 0).__lt__, reversed(space.steps))))
    return range(bisect_right(ids, after), bisect_right(ids, until))


def steps_from(space: Space, moment: int, way: int) -> Iterator[Step]:
    """The steps of all keys, outward from that moment: the later ones, or with -1 the earlier."""
    later = _span(space, moment, space.head.moment)
    places = later if way > 0 else range(later.start - 1, -1, -1)
    return filter(None, (space.steps.get(space.step_ids[place]) for place in places))
