"""How far each source's clock is off, as the values show it.

A busy counter holds each value several times, and then no single event proves its place. But all
that meet a short-lived value were there at about one time, so their stamps compare their clocks.
"""

from collections import defaultdict
from statistics import fmean
from typing import Final

from monitor.engine.order.stretch import Stretch, Value, found_by

_FEWEST_SIGHTINGS: Final = 20
_PASSES: Final = 8

_Sighting = tuple[str | None, float]


def corrected_stamps(stretch: Stretch) -> list[float] | None:
    """None unless they fit the values much better than the stamps as they are."""
    if not (misfits := _misfits(stretch, stretch.stamps)):
        return None
    offsets = _offsets(_meetings(stretch))
    stamps, last = [], dict[object, float]()
    for event, name, stamp in zip(stretch.events, stretch.names, stretch.stamps, strict=True):
        stamp -= offsets.get(event.clock, 0)
        if event.branch is not None:  # it may have moved between sources, and keeps its order
            stamp = last[name] = max(stamp, last.get(name, stamp))
        stamps.append(stamp)
    return stamps if offsets and 4 * _misfits(stretch, stamps) < 3 * misfits else None


def _meetings(stretch: Stretch) -> list[list[_Sighting]]:
    """For each value that several sources met within the clocks' skew, who met it and when."""
    by_value: defaultdict[Value, list[_Sighting]] = defaultdict(list)
    start = max(stretch.stamps[0], 0)
    for key, indexes in stretch.on_key.items():
        for index in indexes:
            event = stretch.events[index]
            for digest in dict.fromkeys((found_by(event), event.digest)):
                if digest is not None and event.clock is not None:
                    by_value[key, digest].append((event.clock, stretch.stamps[index] - start))
    return [
        seen
        for seen in by_value.values()
        if seen[-1][1] - seen[0][1] < 2 * stretch.skew and len(dict(seen)) > 1
    ]


def _offsets(meetings: list[list[_Sighting]]) -> dict[str | None, float]:
    """Least squares, by turns: the time of each meeting, and then the offset of each source."""
    offsets: dict[str | None, float] = {}
    for _ in range(_PASSES):
        errors: defaultdict[str | None, list[float]] = defaultdict(list)
        for seen in meetings:
            time = sum(stamp - offsets.get(source, 0) for source, stamp in seen) / len(seen)
            for source, stamp in seen:
                errors[source].append(stamp - time)
        offsets = {s: fmean(each) for s, each in errors.items() if len(each) >= _FEWEST_SIGHTINGS}
    return offsets


def _misfits(stretch: Stretch, stamps: list[float]) -> int:
    count = 0
    for indexes in stretch.on_key.values():
        held = None
        for index in sorted(indexes, key=stamps.__getitem__):
            event = stretch.events[index]
            count += held is not None and found_by(event) not in (None, held)
            held = event.digest
    return count
