"""How far the clocks of a recorded history can be trusted, with no broker to measure them by.

Stamps are believed until the values or the branches show that a clock is off. Then the clocks are
moved into step, if enough values tie them together. Otherwise stamps only order the events of
one process, and the values have to prove the rest.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from math import inf
from operator import sub
from typing import Final

from msgspec.structs import replace

from monitor.engine.order.arrange import unordered
from monitor.engine.order.doubt import among_equal_values, has_harmless_order
from monitor.engine.order.offsets import clock_offsets
from monitor.engine.order.precedence import family_order
from monitor.engine.order.register import Register, events_by_key, with_sweeps
from monitor.engine.order.search import search
from monitor.engine.order.stretch import (
    ROLLBACKS,
    Past,
    Stretch,
    by_stamp,
    found_by,
    is_change,
    stamps_of,
)
from monitor.engine.state.stamps import MICROS
from monitor.model.event import Event
from monitor.model.timing import Timing

_FEWEST_STALE_READS: Final = 3  # fewer are taken for what they seem
_FEWEST_HANDOVERS: Final = 5
_MOST_SEARCHED: Final = 500  # a key with more events has enough to compare clocks by
_SAME_SESSION: Final = 60 * MICROS
_Lazy = Callable[[], Stretch]


def in_step(history: list[Event], past: Past, timing: Timing) -> tuple[list[Event], Timing]:
    """The history with its clocks corrected, and the `clock_skew` that is left."""
    unclocked = timing._replace(clock_skew=inf)
    # Most histories need neither.
    loose, clocked = (cache(partial(Stretch, history, past, each)) for each in (unclocked, timing))
    keys, wait = _shared_keys(history), timing.reorder_wait * MICROS
    has_relatives = any(event.parent or event.retry_of for event in history if event.op == "fork")
    is_parted = has_relatives and _parts_relatives(loose())
    if not (is_parted or _parts_values(history, keys, wait, loose, clocked)):
        return _with_doubts_across_sessions(history, keys, loose), timing
    history = _aligned(history, [[history[at] for at in each] for each in keys.values()])
    took, gave, misfits = Counter[str | None](), Counter[str | None](), Counter[str | None]()
    for indexes in _shared_keys(history).values():
        events = [history[at] for at in indexes]
        misfits.update(event.clock for event in _out_of_time(events, wait))
        for giver, taker in pairwise(events):
            is_handed_over = giver.clock != taker.clock and found_by(taker) == giver.digest
            if is_handed_over and (taker.seq or 0) - (giver.seq or 0) < wait:
                took[taker.clock] += 1
                gave[giver.clock] += 1
    clocks = {event.clock for event in history if event.clock is not None}
    if all(min(took[c], gave[c]) >= _FEWEST_HANDOVERS * (1 + misfits[c]) for c in clocks):
        return history, timing._replace(clock_skew=timing.reorder_wait)
    return history, unclocked


def may_hide_damage(judged: list[Event]) -> bool:
    """Whether the verdict on a rollback could change with a clock that has not been placed."""
    has_rollback = any(event.op in (*ROLLBACKS, "abort") for event in judged)
    return has_rollback and any(
        event.unordered
        or (event.op == "read" and event.digest is None)
        or (is_change(event) and None in (event.before, event.digest))
        for event in judged
    )


def _shared_keys(events: list[Event]) -> dict[str, list[int]]:
    return {
        key: each
        for key, each in events_by_key(events, range(len(events))).items()
        if len(each) > 1 and len({events[at].clock for at in each}) > 1
    }


def _parts_relatives(stretch: Stretch) -> bool:
    """Whether, by the stamps, a child begins well before its parent or after its rollback."""
    events, stamps = stretch.events, stretch.stamps
    for first, second in family_order(stretch):
        start = stretch.lives[stretch.names[first]][0]
        is_late = stamps[start] - stamps[second] > stretch.lateness
        if is_late and events[start].op == "fork" and events[start].clock != events[second].clock:
            return True
    return False


def _parts_values(
    events: list[Event], keys: dict[str, list[int]], wait: float, loose: _Lazy, clocked: _Lazy
) -> bool:
    """Whether, by the stamps, values are found out of time, and other clocks would explain it."""
    stale_reads = 0
    sweeps = [at for at, event in enumerate(events) if event.key is None and is_change(event)]
    for key, own in keys.items():
        indexes = with_sweeps(clocked(), key, own, sweeps) if sweeps else own
        history = [events[at] for at in indexes]
        if not (count := len(_out_of_time(history, wait))):
            continue
        if len(history) <= _MOST_SEARCHED:
            register = Register(clocked(), key, indexes, {})
            misfits = search(register).misfits
            if len(search(Register(loose(), key, indexes, {})).misfits) < len(misfits):
                if not all(_may_be_stale(register, at) for at in misfits):
                    return True
                stale_reads += len(misfits)
        elif 2 * len(_out_of_time(_aligned(history, [history]), wait)) < count:
            stale_reads += count
    return stale_reads >= _FEWEST_STALE_READS


def _may_be_stale(register: Register, at: int) -> bool:
    found = register.found[at]
    was_held = register.finders[found][0] < at or register.givers.get(found, [at])[0] < at
    return was_held and not register.is_change[at]


def _out_of_time(events: list[Event], wait: float) -> list[Event]:
    """Those of one key that find a value which nobody had at about that time."""
    met: dict[str | None, list[tuple[int, int]]] = {}
    held, misfits = None, []
    near = 0.75 * wait  # what a round puts right by itself, with some margin
    for at, event in enumerate(events):
        found, seq = found_by(event), event.seq or 0
        if held is not None and found not in (None, held):
            met = met or _meetings(events)
            start = bisect_left(met[found], (seq - near,))
            others = (each for time, each in met[found][start : start + 8] if time < seq + near)
            if not any(each < at or events[each].clock != event.clock for each in others):
                misfits.append(event)
        if is_change(event) or (held is None and found is not None):
            held = event.digest
    return misfits


def _meetings(events: list[Event]) -> dict[str | None, list[tuple[int, int]]]:
    """By digest, the stamp and the index of each event that found it or left it."""
    met: dict[str | None, list[tuple[int, int]]] = {}
    for at, event in enumerate(events):
        for digest in {found_by(event), event.digest}:
            met.setdefault(digest, []).append((event.seq or 0, at))
    return met


def _aligned(history: list[Event], keys: list[list[Event]]) -> list[Event]:
    offsets, moved = clock_offsets(keys, inf, 1), []
    for event in history:
        shift = offsets.get(event.clock, 0)
        can_move = shift and event.seq is not None and abs(event.seq + shift) < 2**63
        moved.append(
            replace(event, seq=(event.seq or 0) + shift, shift=shift) if can_move else event
        )
    return by_stamp(moved)


def _with_doubts_across_sessions(
    events: list[Event], keys: dict[str, list[int]], loose: _Lazy
) -> list[Event]:
    """Nothing compares the clocks of processes that were never at work at about one time.

    So if a harmless order fits too, theirs is not proven by equal values, or beside untold ones.
    """
    stamps = stamps_of(events)
    if max(map(sub, stamps[1:], stamps), default=0) <= _SAME_SESSION:
        return events
    ends = {event.clock: stamps[at] for at, event in enumerate(events)}
    sessions, end = [0], ends[events[0].clock]
    for at in range(1, len(events)):
        sessions.append(sessions[-1] + (stamps[at] - end > _SAME_SESSION))
        end = max(end, ends[events[at].clock])
    marked = events.copy()
    for key, indexes in keys.items():
        if sessions[indexes[0]] != sessions[indexes[-1]]:
            register = Register(loose(), key, indexes, {})
            is_harmless = has_harmless_order(register, inf, list(range(len(indexes))))
            doubtful = among_equal_values(register) if is_harmless else []
            if is_harmless is not False and _has_untold_rollback(register.events):
                doubtful += _at_seams(register, [sessions[at] for at in indexes])
            for index in (indexes[at] for at in doubtful):
                marked[index] = unordered(events[index])
    return marked


def _has_untold_rollback(events: list[Event]) -> bool:
    changes = list(filter(is_change, events))
    return any(event.op in ROLLBACKS for event in changes) and any(
        None in (event.before, event.digest) for event in changes
    )


def _at_seams(register: Register, sessions: list[int]) -> list[int]:
    """The events of the branches that are first or last on the key in their session."""
    seams = (at for at in range(1, len(sessions)) if sessions[at - 1] != sessions[at])
    names = {name for at in seams for name in register.names[at - 1 : at + 1]}
    return [at for at, name in enumerate(register.names) if name in names]
