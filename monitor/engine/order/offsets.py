"""How far each source's clock is off, as the values show it.

All that meet a short-lived value were there at about one time, so their stamps compare their
clocks. That places the events of a busy counter, of which none proves its place alone.
"""

from collections.abc import Iterable
from statistics import median_low
from typing import Final

from monitor.engine.order.stretch import found_by
from monitor.model.event import Event

_MOST_PARTNERS: Final = 8
_PASSES: Final = 3


def clock_offsets(keys: Iterable[list[Event]], span: float, fewest: int) -> dict[str | None, int]:
    """What to add to each clock, given each key's events in stamped order.

    A value counts if all met it within `span`, and a clock if it has `fewest` comparisons.
    """
    # By clock: another that met the same value, and how much later by the two stamps.
    comparisons: dict[str | None, list[tuple[str | None, int]]] = {}
    for events in keys:
        meetings: dict[str | None, list[tuple[str | None, int]]] = {}
        for event in events:
            for digest in (found_by(event), event.digest):
                if digest is not None and event.clock is not None and event.seq is not None:
                    meetings.setdefault(digest, []).append((event.clock, event.seq))
        for met in meetings.values():
            firsts = list(dict(reversed(met)).items()) if met[-1][1] - met[0][1] < span else []
            for place, (clock, seq) in enumerate(firsts):
                for other, then in firsts[max(place - _MOST_PARTNERS, 0) : place]:
                    comparisons.setdefault(clock, []).append((other, then - seq))
                    comparisons.setdefault(other, []).append((clock, seq - then))
    # The busiest clock stays as it is. Each of the others follows those that it has met.
    offsets: dict[str | None, int] = {}
    for root in sorted(comparisons, key=lambda clock: -len(comparisons[clock])):
        if root in offsets or len(comparisons[root]) < fewest:
            continue
        offsets[root], group = 0, [root]
        for clock in group:
            for other, _ in comparisons[clock]:
                if other not in offsets and len(comparisons[other]) >= fewest:
                    offsets[other] = _median_offset(comparisons[other], offsets)
                    group.append(other)
        for clock in group[1:] * _PASSES:
            offsets[clock] = _median_offset(comparisons[clock], offsets)
    return offsets


def _median_offset(own: list[tuple[str | None, int]], offsets: dict[str | None, int]) -> int:
    return median_low(offsets[other] + later for other, later in own if other in offsets)


def count_misfits(events: Iterable[Event]) -> int:
    """How many of one key's events, in this order, find another value than the last one left."""
    count, held = 0, None
    for event in events:
        found = found_by(event)
        count += held is not None and found is not None and found != held
        if found is not None or event.op != "read":
            held = event.digest
    return count
