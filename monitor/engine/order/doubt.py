"""Which events keep a place that nothing proves. Damage that rests on them is unverified."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Final

from monitor.engine.order.register import FURTHEST, MOST_CHOICES, Register, State
from monitor.engine.order.search import Found
from monitor.engine.order.stretch import Name, Stretch

_STEPS_PER_EVENT: Final = 10
_SPARE_STEPS: Final = 3000


def unproven(register: Register, found: Found) -> Iterator[int]:
    """A change that fits nowhere leaves open which changes it came between. A value that is
    written twice fits in several places, and only the clocks choose one."""
    stamps, reach = register.stamps, register.stretch.reach
    # With nothing shortly before it, a misfit's place is sure, and its `before` is evidence.
    misfits = sorted(
        stamps[at]
        for at in found.misfits
        if at and register.is_change[at] and stamps[at] - stamps[at - 1] < reach
    )
    for at, stamp in enumerate(stamps) if misfits else ():
        if register.is_change[at] and _count_near(misfits, stamp, reach):
            yield at
    if register.repeats() and (found.moved >= register.stretch.skew or misfits):
        # A process that has not been heard may have written any of these values too.
        yield from (at for at, event in enumerate(register.events) if event.clock is not None)
        return
    slack = max(register.stretch.skew, found.moved + 1)
    doubtful = among_equal_values(register)
    if doubtful and has_harmless_order(register, slack, found.order) is not False:
        yield from doubtful


def among_equal_values(register: Register) -> list[int]:
    """The events that race another branch's change, near a write of a value that repeats."""
    stamps, stretch, repeats = register.stamps, register.stretch, register.repeats()
    if not repeats:
        return []
    rewrites = sorted(stamps[at] for digest in repeats for at in register.writers[digest])
    changes: list[float] = []
    by_branch: dict[Name, list[float]] = {}
    for at, name in enumerate(register.names):
        if register.is_change[at]:
            changes.append(stamps[at])
            if name[1] is not None:
                by_branch.setdefault(name, []).append(stamps[at])
    return [
        at
        for at, event in enumerate(register.events)
        if event.clock is not None
        and (register.is_change[at] or event.digest in repeats)
        and _count_near(rewrites, stamps[at], stretch.reach)
        and _count_near(changes, stamps[at], stretch.skew)
        > _count_near(by_branch.get(register.names[at], []), stamps[at], stretch.skew)
    ]


def _count_near(stamps: list[float], stamp: float, distance: float) -> int:
    return bisect_left(stamps, stamp + distance) - bisect_right(stamps, stamp - distance)


def has_harmless_order(register: Register, slack: float, likeliest: list[int]) -> bool | None:
    """Whether in some order survivors read what they would alone, and their last write stays.

    If not, the key is damaged whatever the clocks say. None says that it could not be told.
    The `likeliest` order is tried first, since on a healthy key it is the answer.
    """
    stretch, events = register.stretch, register.events
    undoers = {register.names[at] for at, event in enumerate(events) if event.op == "undo"}
    if any(
        register.is_change[at] and (e.digest is None or e.partial) for at, e in enumerate(events)
    ):
        return None
    if not all(map(stretch.has_fork, undoers)):
        return None  # they may be undoing what came before this stretch
    fates = {name: _survives(stretch, name) for name in set(register.names)}
    fates |= {name: None for name in undoers if fates[name]}
    places = {at: place for place, at in enumerate(likeliest)}
    # Each state has what the register may rightfully hold, had the survivors run alone.
    stack: list[tuple[State, frozenset[str | None]]]
    stack = [(register.start, frozenset([register.start.held]))]
    seen, is_exhaustive = set(stack), len(events) <= FURTHEST
    while stack and len(seen) < _SPARE_STEPS + _STEPS_PER_EVENT * len(events):
        state, rightful = stack.pop()
        if state.first == len(events):
            if state.held in rightful or None in rightful:
                return True
            continue
        if register.stamps[state.first] >= stretch.horizon:
            return None
        choices = register.choices(state, slack)
        is_exhaustive &= len(choices) < MOST_CHOICES
        for at in sorted(choices, key=places.__getitem__, reverse=True):
            event, found, fate = events[at], register.found[at], fates[register.names[at]]
            right = frozenset([found]) if state.held is None else rightful
            if event.op == "write" and fate is not False:
                right = frozenset([event.digest]) if fate else right | {event.digest}
            is_relied_on = event.op == "read" and fate and found is not None and not event.inspect
            is_harmed = is_relied_on and found not in right and None not in right
            following = register.after(state, at), right
            if not is_harmed and register.is_free(state, at) and following not in seen:
                seen.add(following)
                stack.append(following)
    return False if is_exhaustive and not stack else None


def _survives(stretch: Stretch, name: Name) -> bool | None:
    if name[1] is None:
        return True
    line = [name, *stretch.ancestors(name)]
    if not stretch.reused.isdisjoint(line):
        return None
    outcomes = {stretch.outcomes.get(each) for each in line}
    return False if "abort" in outcomes else outcomes == {"commit"} or None
