"""Looks for the order of one key's events in which each finds the value that it reports.

It is a beam search. Each step places one more event, in each way that fits, and keeps the few
best partial orders: those with the fewest flaws, and among them the nearest to the stamps.
"""

from heapq import heappop, heappush
from itertools import accumulate, count
from operator import itemgetter
from typing import Final, NamedTuple

from monitor.engine.order.register import MOST_CHOICES, Register, State

_MISFIT: Final = 3  # flaws; a step that only looks wrong is one
_SPLIT: Final = 8  # how much more it counts to part a branch's events than to move them together
_NARROW: Final = 3
_WIDE: Final = 8
_SPARE_STEPS: Final = 5000  # a short history gets a wider beam


class Path(NamedTuple):
    """A partial order, as a linked list from its last event. The better one compares as less."""

    flaws: int
    distance: float
    left: int  # how many events it has yet to place
    age: int  # which settles a tie
    state: State
    last: int
    is_misfit: bool
    before: "Path | None"


class Found(NamedTuple):
    order: list[int]
    misfits: list[int]  # placed though the register held another value
    moved: float  # the furthest that an event was pulled forward


def search(register: Register) -> Found:
    skew, reach = register.stretch.skew, register.stretch.reach
    if register.fits():
        return Found(list(range(len(register.events))), [], 0.0)
    # Where each write brings a new value, few orders fit, and a narrow beam has them all.
    is_telling = not register.repeats() and None not in register.givers
    best = _best_path(register, _NARROW if is_telling else _WIDE, min(skew, reach))
    if best.flaws:
        widest = max(_SPARE_STEPS // len(register.events), _WIDE) if best.flaws >= _MISFIT else 1
        best = min(best, _best_path(register, widest, reach), key=itemgetter(0, 1))
    steps = _steps_of(best)
    order = [step.last for step in steps]
    order += [at for at in range(best.state.first, len(register.events)) if not best.state.has(at)]
    stamps = [register.stamps[at] for at in order]
    passed = zip(accumulate(stamps, max), stamps, strict=True)
    moved = max((top - own for top, own in passed if top < register.stretch.horizon), default=0.0)
    return Found(order, [step.last for step in steps if step.is_misfit], moved)


def _steps_of(path: Path) -> list[Path]:
    steps = []
    while path.before is not None:
        steps.append(path)
        path = path.before
    return steps[::-1]


def _best_path(register: Register, width: int, slack: float) -> Path:
    """Extends the best path first, so one with a flaw costs nothing unless the others fail.

    It ends at the stretch's horizon.
    """
    size, stamps, horizon = len(register.events), register.stamps, register.stretch.horizon
    paths, ages = [Path(0, 0.0, size, 0, register.start, -1, False, None)], count(1)
    beams: list[set[State]] = [set() for _ in range(size + 1)]
    while True:
        flaws, distance, left, _, state, last, _, _ = path = heappop(paths)
        if not left or stamps[state.first] >= horizon:
            return path
        if len(beams[left]) == width or state in beams[left]:
            continue
        beams[left].add(state)
        for at, is_misfit in _next_events(register, state, last, slack):
            after = register.after(state, at)
            if after not in beams[left - 1]:
                more = flaws + (_MISFIT if is_misfit else _flaws(register, state, last, at, after))
                further = distance + _distance(register, state, last, at)
                longer = Path(more, further, left - 1, next(ages), after, at, is_misfit, path)
                heappush(paths, longer)


def _next_events(
    register: Register, state: State, last: int, slack: float
) -> list[tuple[int, bool]]:
    """The events that can go next, each with whether it is a misfit there."""
    steps: list[tuple[int, bool]] = []
    wanted = register.found[state.first]
    if state.held is not None and wanted is not None and wanted != state.held:
        steps.append((state.first, True))
        if not _givers(register, state, wanted):
            return steps
    elif state.held is not None and not register.is_change[state.first]:
        return [(state.first, False), *_going_on(register, state, last, slack)]
    # If the oldest event finds what is there, only others that do so have a reason to pass it.
    is_wanted = wanted is not None and wanted == state.held
    rivals = register.unplaced(register.finders[wanted], state, slack) if is_wanted else None
    for at in rivals or register.choices(state, slack):
        if register.is_free(state, at):
            steps.append((at, False))
            if state.held is not None and not register.is_change[at]:
                break  # nothing is gained by passing a read that fits
    return steps


def _going_on(register: Register, state: State, last: int, slack: float) -> list[tuple[int, bool]]:
    """The last event's branch may pass a read that fits, since the value may come again."""
    own = register.next_of_branch.get(last)
    if own is None or register.found[own] != state.held or not register.is_free(state, own):
        return []
    return [(at, False) for at in register.unplaced([own], state, slack) if at != state.first]


def _givers(register: Register, state: State, digest: str) -> list[int]:
    """The changes that could yet give the register this value."""
    givers, stretch = register.givers, register.stretch
    untold = register.unplaced(givers.get(None), state, stretch.skew)
    return register.unplaced(givers.get(digest), state, stretch.reach) + untold


def _flaws(register: Register, state: State, last: int, at: int, following: State) -> int:
    """Signs that a step which fits is wrong. They keep the beam from filling with dead ends."""
    event, held, found, flaws = register.events[at], state.held, register.found[at], 0
    # After a rollback that read nothing back, it finds another value than that should have left.
    if held is None and found is not None:
        flaws += register.expected.get(last, found) != found
    # It shows a value ahead of the write that first brings it.
    is_read_back = event.op == "undo" and event.key is not None and found is None
    shown = event.digest if is_read_back else found
    if shown is not None and shown not in (held, register.original):
        writes = register.writers.get(shown, [at])
        flaws += writes[0] != at and not any(map(state.has, writes[:MOST_CHOICES]))
    # It replaces a value that others have yet to find, and that only they could bring back.
    if held is not None and held != following.held and following.first < len(register.events):
        finders = register.unplaced(register.finders.get(held), following, register.stretch.reach)
        if finders:
            names = register.names
            first = {names[each]: each for each in reversed(finders) if names[each][1] is not None}
            givers = _givers(register, following, held)
            flaws += all(first.get(names[each], each) < each for each in givers)
    return flaws


def _distance(register: Register, state: State, last: int, at: int) -> float:
    """How far the event is pulled forward, and how far that parts the last one from its branch.

    A clock that is off moves a branch as a whole, so an order that splits one is less likely.
    """
    stamps = register.stamps
    distance = stamps[at] - stamps[state.first] if at != state.first else 0.0
    own = register.next_of_branch.get(last, at)
    return distance + _SPLIT * (stamps[at] - stamps[own]) if own < at else distance
