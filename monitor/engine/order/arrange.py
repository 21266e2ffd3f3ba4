"""Puts a namespace's events in the order that their values prove, a round at a time."""

from bisect import bisect_right
from collections.abc import Iterator
from math import inf

from msgspec.structs import replace

from monitor.engine.order.clocks import corrected_stamps
from monitor.engine.order.doubt import unproven
from monitor.engine.order.screen import is_suspect
from monitor.engine.order.search import search
from monitor.engine.order.stretch import MICROS, Past, Stretch, stamps_of
from monitor.model.event import Event
from monitor.model.timing import Timing

_LOOK_AHEAD = 1.5  # reorder waits: one to find what belongs earlier, and more to see what it needs


def next_round(first: float, timing: Timing) -> tuple[float, float]:
    """The last stamp of the round that has this one, and the last that the round looks at.

    Rounds end on whole multiples of the reorder wait, so they are the same wherever they began.
    """
    reach = round(timing.reorder_wait * MICROS)
    if first == -inf or not reach:
        return first, first
    cut = (first // reach + 1) * reach - 1
    return cut, cut + int(_LOOK_AHEAD * reach)


def arrange(
    events: list[Event], count: int, past: Past, timing: Timing
) -> tuple[list[Event], list[Event]]:
    """The first `count` of these stamped events and whatever belongs among them, in order.

    Also returns those that were taken from beyond `count`. `past` must have all earlier events.
    """
    if not count or not is_suspect(events, past):
        return events[:count], []
    stamps = stamps_of(events)
    stretch, places = Stretch(events, stamps, past, timing), list(range(len(events)))
    if better := corrected_stamps(stretch):
        places.sort(key=better.__getitem__)
        stretch = Stretch([events[at] for at in places], sorted(better), past, timing)
    found = search(stretch, stamps[count - 1] + stretch.reach)
    marked = events.copy()
    for at in {places[index] for index in unproven(stretch, found)}:
        if events[at].op in ("read", "write", "advance", "undo", "commit"):
            marked[at] = replace(events[at], unordered=True)
    order = [places[index] for index in found.order]
    del order[1 + max(place for place, at in enumerate(order) if at < count) :]
    return [marked[at] for at in order], [events[at] for at in order if at >= count]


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
        events, pulled = arrange(own + later, len(own), past, timing)
        early.update(map(id, pulled))
        yield from events
        start = end
