"""Which events keep a place that nothing proves. Damage that rests on them is unverified."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, pairwise

from monitor.engine.order.search import Found
from monitor.engine.order.stretch import Name, Stretch
from monitor.engine.order.trial import Trial


def unproven(stretch: Stretch, found: Found) -> Iterator[int]:
    yield from found.unranked
    yield from found.estranged
    misfits = set(found.misfits)
    places = {index: place for place, index in enumerate(found.order)}
    trial = Trial(stretch)
    for key, indexes in stretch.on_key.items():
        if misfits:
            yield from _around_misfits(stretch, indexes, misfits)
        if doubtful := list(_among_equal_values(stretch, key)):
            stamps = [stretch.stamps[each] for each in sorted(indexes, key=places.__getitem__)]
            moved = max(top - own for top, own in zip(accumulate(stamps, max), stamps, strict=True))
            if trial.may_be_harmless(key, max(stretch.skew, moved + 1)):
                yield from doubtful


def _around_misfits(stretch: Stretch, indexes: list[int], misfits: set[int]) -> Iterator[int]:
    """A change that fits nowhere leaves open which changes it came between.

    With nothing shortly before it on its key, its place is sure, and its `before` is evidence.
    """
    stamps, reach = stretch.stamps, stretch.reach
    centres = [
        stamps[index]
        for earlier, index in pairwise(indexes)
        if index in misfits
        and stretch.events[index].op != "read"
        and stamps[index] - stamps[earlier] < reach
    ]
    for index in indexes if centres else ():
        if stretch.events[index].op != "read" and _count_near(centres, stamps[index], reach):
            yield index


def _among_equal_values(stretch: Stretch, key: str) -> Iterator[int]:
    """A value that is written twice fits in several places, and only the clocks choose one."""
    events, stamps, indexes = stretch.events, stretch.stamps, stretch.on_key[key]
    written = Counter(events[each].digest for each in indexes if events[each].op == "write")
    written[stretch.start[key]] += 1
    twice = {digest for digest, count in written.items() if count > 1 and digest is not None}
    if not twice:
        return
    rewrites = [stamps[e] for e in indexes if events[e].op == "write" and events[e].digest in twice]
    changes: list[float] = []
    by_branch: dict[Name, list[float]] = {}
    for index in indexes:
        if events[index].op != "read":
            changes.append(stamps[index])
            if events[index].branch is not None:
                by_branch.setdefault(stretch.names[index], []).append(stamps[index])
    for index in indexes:
        event, stamp = events[index], stamps[index]
        own = _count_near(by_branch.get(stretch.names[index], []), stamp, stretch.skew)
        if (
            event.clock is not None
            and (event.op != "read" or event.digest in twice)
            and _count_near(changes, stamp, stretch.skew) > own
            and _count_near(rewrites, stamp, stretch.reach)
        ):
            yield index


def _count_near(stamps: list[float], stamp: float, distance: float) -> int:
    return bisect_left(stamps, stamp + distance) - bisect_right(stamps, stamp - distance)
