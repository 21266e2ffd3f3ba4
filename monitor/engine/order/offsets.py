"""Clocks that are seconds or hours off, as the values of a whole recorded history show it.

A source that finds a value which nobody had at about that time is out of step. Offsets are taken
only if they explain most such misfits, and they are good to about one reorder wait. A clock that
few values tie to the others stays loose, wherever it is put.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice, pairwise
from operator import itemgetter
from statistics import median_low
from typing import Final, NamedTuple

from msgspec.structs import replace

from monitor.engine.order.stretch import by_stamp, found_by
from monitor.model.event import Event

_MOST_CHOICES: Final = 8
_FEWEST_PASSES: Final = 5
_FEWEST_TRIES, _SPARE_WORK = 4, 100_000

_Offsets = dict[str, int]


class _Sight(NamedTuple):
    seq: int
    clock: str
    found: str | None
    left: str | None
    is_read: bool


class _Misfit(NamedTuple):
    sight: _Sight
    was_held: bool  # the key had held that value earlier


class Placement(NamedTuple):
    history: list[Event]
    is_moved: bool
    loose: set[str]  # the clocks that may be off by any amount


def in_step(history: list[Event], reach: int) -> Placement | None:
    """A namespace's stamped history with its clocks corrected, or None if none is shown wrong."""
    keys, lives = _on_shared_keys(history), _lives(history)
    misfits = [*_misfits(keys, {}, reach)]
    is_astray = any(_is_astray(life, reach) for life in lives)
    if not is_astray and len(misfits) < 3 and all(map(_may_be_stale, misfits)):
        return None
    meetings, before = _meetings(both := keys + lives), _count(both, {}, reach)
    after, offsets = min(
        (_improve(both, meetings, start, reach) for start in ({}, _aligned(meetings))),
        key=lambda found: found[0],
    )
    is_better = after < before and any(abs(each) >= reach // 2 for each in offsets.values())
    if not (is_better or is_astray):
        return None
    is_moved = is_better and 2 * after <= before
    if is_moved:
        history = by_stamp([_shifted(e, offsets.get(e.clock or "", 0)) for e in history])
    clocks = {clock for event in history if (clock := event.clock)}
    loose = clocks - _held_fast(keys, offsets if is_moved else {}, reach)
    return Placement(history, is_moved, loose)


def _may_be_stale(misfit: _Misfit) -> bool:
    return misfit.was_held and misfit.sight.is_read


def _is_astray(life: list[_Sight], reach: int) -> bool:
    """Whether, by the stamps, another process began a child of a branch that had lost by then."""
    lost = next((sight for sight in life if sight.left == "lost"), None)
    return lost is not None and any(
        each.is_read and each.clock != lost.clock and each.seq > lost.seq + reach for each in life
    )


def _held_fast(keys: list[list[_Sight]], offsets: _Offsets, reach: int) -> set[str]:
    """The clocks that often took a value over from another in time, and passed one on as well."""
    took, gave = Counter[str](), Counter[str]()
    for sights in keys:
        for (then, giver), (time, taker) in pairwise(_timed(sights, offsets)):
            is_passed = taker.found is not None and taker.found == giver.left
            if is_passed and giver.clock != taker.clock and time - then < reach:
                took[taker.clock] += 1
                gave[giver.clock] += 1
    misfits = Counter(each.sight.clock for each in _misfits(keys, offsets, reach))
    return {c for c, count in (took & gave).items() if count >= _FEWEST_PASSES * (1 + misfits[c])}


def _timed(sights: list[_Sight], offsets: _Offsets) -> list[tuple[int, _Sight]]:
    return sorted(((s.seq + offsets.get(s.clock, 0), s) for s in sights), key=itemgetter(0))


def _shifted(event: Event, offset: int) -> Event:
    if not offset or event.seq is None or abs(event.seq + offset) >= 2**63:
        return event
    return replace(event, seq=event.seq + offset, shift=offset)


def _on_shared_keys(history: list[Event]) -> list[list[_Sight]]:
    keys: defaultdict[str, list[_Sight]] = defaultdict(list)
    # The last rollback of each prefix. Any value may follow one, and is no sign of a wrong clock.
    sweeps: dict[str, _Sight] = {}
    lengths: set[int] = set()
    for event in history:
        if event.seq is None or event.snapshot or not (clock := event.clock):
            continue
        is_read, is_rollback = event.op == "read", event.op in ("undo", "restore")
        if event.key is None:
            if is_rollback:
                sweeps[event.prefix or ""] = _Sight(event.seq, clock, None, None, False)
                lengths.add(len(event.prefix or ""))
        elif is_rollback or event.op == "write" or (is_read and event.digest is not None):
            own = keys[event.key]
            if own and sweeps:
                covering = filter(None, (sweeps.get(event.key[:length]) for length in lengths))
                own += [sweep for sweep in covering if sweep.seq >= own[-1].seq]
            own.append(_Sight(event.seq, clock, found_by(event), event.digest, is_read))
    return [each for each in keys.values() if len({sight.clock for sight in each}) > 1]


def _lives(history: list[Event]) -> list[list[_Sight]]:
    """A branch is like a key, which its children find open."""
    lives: defaultdict[object, list[_Sight]] = defaultdict(list)
    for event in history:
        if event.seq is None or not (clock := event.clock):
            continue
        own = lives[event.run, event.branch]
        if event.op == "fork":
            own.append(_Sight(event.seq, clock, "unborn", "open", False))
            if event.parent is not None:
                lives[event.run, event.parent].append(
                    _Sight(event.seq, clock, "open", "open", True)
                )
        elif event.op in ("commit", "abort"):
            is_lost = event.op == "abort"
            own.append(_Sight(event.seq, clock, "open", "lost" if is_lost else "ended", False))
    return [each for each in lives.values() if len({sight.clock for sight in each}) > 1]


def _misfits(keys: list[list[_Sight]], offsets: _Offsets, reach: int) -> Iterator[_Misfit]:
    """Values found out of time."""
    near = reach * 3 // 4  # what the search puts right by itself, with some margin
    for sights in keys:
        timed = _timed(sights, offsets)
        met: defaultdict[str | None, list[tuple[int, str]]] = defaultdict(list)
        for time, sight in timed:
            for digest in {sight.found, sight.left}:
                met[digest].append((time, sight.clock))
        held = None
        for time, sight in timed:
            _, clock, found, left, is_read = sight
            if found not in (None, held):
                start = bisect_left(met[found], (time - near,))
                others = met[found][start : start + _MOST_CHOICES]
                fits = any(t < time or (t < time + near and by != clock) for t, by in others)
                if not fits and held is not None:
                    yield _Misfit(sight, start > 0)
                if is_read and (fits or start > 0):
                    continue
            held = left


def _count(keys: list[list[_Sight]], offsets: _Offsets, reach: int) -> int:
    return sum(1 for _ in _misfits(keys, offsets, reach))


def _meetings(keys: list[list[_Sight]]) -> dict[str, list[dict[str, int]]]:
    """By clock, each value that it met along with others: when each first did. Rarest first."""
    found: defaultdict[str, list[dict[str, int]]] = defaultdict(list)
    for sights in keys:
        firsts: defaultdict[str | None, dict[str, int]] = defaultdict(dict)
        for sight in sights:
            for digest in (sight.found, sight.left):
                firsts[digest].setdefault(sight.clock, sight.seq)
        firsts.pop(None, None)
        for meeting in firsts.values():
            for clock in meeting if len(meeting) > 1 else ():
                found[clock].append(meeting)
    return {clock: sorted(own, key=len) for clock, own in found.items()}


def _choices(clock: str, own: list[dict[str, int]], offsets: _Offsets) -> Iterator[int]:
    """The offsets that would have it meet a value just when one of these other clocks did."""
    for meeting in own:
        for other in islice(filter(offsets.__contains__, meeting), _MOST_CHOICES):
            if other != clock:
                yield meeting[other] + offsets[other] - meeting[clock]


def _aligned(meetings: dict[str, list[dict[str, int]]]) -> _Offsets:
    """Each clock by those that it has met, beginning with the busiest."""
    offsets: _Offsets = {}
    for root in sorted(meetings, key=lambda clock: -len(meetings[clock])):
        line, lined = [root], {root}
        for clock in line if root not in offsets else ():
            offsets[clock] = median_low([*_choices(clock, meetings[clock], offsets)] or [0])
            others = (other for meeting in meetings[clock] for other in islice(meeting, 64))
            line += (fresh := [each for each in dict.fromkeys(others) if each not in lined])
            lined.update(fresh)
    return offsets


def _improve(
    keys: list[list[_Sight]], meetings: dict[str, list[dict[str, int]]], start: _Offsets, reach: int
) -> tuple[int, _Offsets]:
    """Moves one clock at a time while that leaves fewer misfits, within a budget."""
    offsets, size = dict.fromkeys(meetings, 0) | start, sum(map(len, keys))
    fewest, tries = _count(keys, offsets, reach), _FEWEST_TRIES + _SPARE_WORK // size
    grain = reach // 8 or 1
    for clock in [*meetings] * 2:
        steps = Counter(each // grain for each in _choices(clock, meetings[clock], offsets))
        for step, _ in steps.most_common(_MOST_CHOICES):
            if not fewest or (tries := tries - 1) < 0:
                return fewest, offsets
            trial = offsets | {clock: step * grain}
            if (count := _count(keys, trial, reach)) < fewest:
                fewest, offsets = count, trial
    return fewest, offsets
