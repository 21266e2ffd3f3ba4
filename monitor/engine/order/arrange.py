"""Puts a namespace's events in the order that their values prove, a round at a time.

1. If the values show that clocks are off, the stamps are corrected.
2. The events are sorted by what holds whatever their values: `precedence`.
3. Each key whose values do not fit that order is searched, on its own.
4. The keys' orders are merged, and events whose place is in `doubt` are marked `unordered`.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain, pairwise
from math import inf, isinf
from typing import Final, NamedTuple

from msgspec.structs import replace

from monitor.engine.order.doubt import unproven
from monitor.engine.order.offsets import clock_offsets, count_misfits
from monitor.engine.order.precedence import (
    Edge,
    branch_order,
    counter_order,
    family_order,
    topological,
)
from monitor.engine.order.register import Register, events_by_key, with_sweeps
from monitor.engine.order.screen import is_suspect
from monitor.engine.order.search import search
from monitor.engine.order.stretch import ROLLBACKS, Name, Past, Stretch, stamps_of
from monitor.engine.state.stamps import MICROS
from monitor.model.event import Event
from monitor.model.timing import Timing

# In reorder waits: one to find what belongs earlier, and more to see what that needs.
_LOOK_AHEAD: Final = 1.5
_FEWEST_COMPARISONS: Final = 20


class Round(NamedTuple):
    events: list[Event]
    early: list[Event]  # those among them that were taken from a later round
    is_strained: bool = False  # equal values fit only further from their stamps than `clock_skew`


def next_round(first: float, timing: Timing) -> tuple[float, float]:
    """The last stamp of the round that has this one, and the last that the round looks at.

    Rounds end on whole multiples of the reorder wait, so they are the same wherever they began.
    """
    reach = round(timing.reorder_wait * MICROS)
    if first == -inf or not reach:
        return first, first
    cut = (first // reach + 1) * reach - 1
    return cut, cut + int(_LOOK_AHEAD * reach)


def arranged(history: list[Event], past: Past, timing: Timing) -> Iterator[Event]:
    """One namespace's whole history, given in stamped order. Judge each before taking the next."""
    stamps, start, early = stamps_of(history), 0, set[int]()
    while start < len(history):
        cut, horizon = next_round(stamps[start], timing)
        if horizon > stamps[-1]:
            cut = horizon
        end = bisect_right(stamps, cut)
        own = [event for event in history[start:end] if id(event) not in early]
        later = [e for e in history[end : bisect_right(stamps, horizon)] if id(e) not in early]
        events, pulled, _ = arrange(own + later, len(own), past, timing)
        early.update(map(id, pulled))
        yield from events
        start = end


def arrange(events: list[Event], count: int, past: Past, timing: Timing) -> Round:
    """The first `count` of these stamped events and whatever belongs among them, in order.

    `past` must have all earlier events.
    """
    if not count or not timing.reorder_wait or not is_suspect(events, past):
        return Round(events[:count], [])
    stretch = Stretch(events, past, timing)
    stretch.horizon = stretch.stamps[count - 1] + stretch.reach
    order, doubtful, is_strained = _true_order(stretch)
    del order[1 + max(place for place, at in enumerate(order) if at < count) :]
    marked = [unordered(events[at]) if at in doubtful else events[at] for at in order]
    return Round(marked, [events[at] for at in order if at >= count], is_strained)


def unordered(event: Event) -> Event:
    can_say_so = event.op in ("read", "write", "advance", "undo", "commit")
    return replace(event, unordered=True) if can_say_so else event


def _true_order(stretch: Stretch) -> tuple[list[int], set[int], bool]:
    """The likeliest order, the events whose place in it is not proven, and `is_strained`."""
    events, stamps = stretch.events, stretch.stamps
    relatives = [e for e in family_order(stretch) if stamps[e[0]] - stamps[e[1]] < stretch.reach]
    edges = [*relatives, *counter_order(stretch)]
    order = _correct_clocks(stretch)
    order, doubtful = topological(order, chain(edges, branch_order(stretch, is_strict=True)))
    for later, index in pairwise(reversed(order)):
        stretch.stamps[index] = min(stretch.stamps[index], stretch.stamps[later])

    family: dict[Name, list[Edge]] = {}
    for edge in relatives:
        family.setdefault(stretch.names[edge[0]], []).append(edge)
    sweeps = [at for at in order if events[at].key is None and events[at].op in ROLLBACKS]
    is_strained = False
    for key, indexes in events_by_key(stretch.events, order).items():
        if _is_contested(stretch, indexes):
            register = Register(stretch, key, with_sweeps(stretch, key, indexes, sweeps), family)
            found = search(register)
            is_strained |= found.moved >= stretch.skew and bool(register.repeats())
            doubtful.update(register.indexes[at] for at in unproven(register, found))
            indexes = [register.indexes[at] for at in found.order]
        edges += pairwise(indexes)

    for is_strict in (True, False):
        merged, broken = topological(order, chain(edges, branch_order(stretch, is_strict)))
        if not broken:
            break
    return merged, doubtful | broken, is_strained


def _correct_clocks(stretch: Stretch) -> list[int]:
    """Moves the stamps if the values then fit much better. Returns the events by their stamps."""
    events, order = stretch.events, list(range(len(stretch.events)))
    keys = events_by_key(stretch.events, order).values()
    if isinf(stretch.skew):
        return order
    before = sum(count_misfits(events[at] for at in each) for each in keys)
    if 2 * before < _FEWEST_COMPARISONS:
        return order
    histories = ([events[at] for at in each] for each in keys)
    offsets = clock_offsets(histories, 2 * stretch.skew, _FEWEST_COMPARISONS)
    stamps = [stretch.stamps[at] + offsets.get(events[at].clock, 0) for at in order]
    resorted = (sorted(each, key=stamps.__getitem__) for each in keys)
    if 4 * sum(count_misfits(events[at] for at in each) for each in resorted) < 3 * before:
        stretch.stamps = stamps
        order.sort(key=stamps.__getitem__)
    return order


def _is_contested(stretch: Stretch, indexes: list[int]) -> bool:
    """Whether the key's events might belong in another order than this one."""
    first = stretch.names[indexes[0]]
    if first[1] is not None and all(stretch.names[at] == first for at in indexes):
        return False
    events = [stretch.events[at] for at in indexes]
    if all(event.op == "read" for event in events):
        return False
    return len({event.clock for event in events}) > 1 or count_misfits(events) > 0
