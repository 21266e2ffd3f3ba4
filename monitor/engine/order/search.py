"""Looks for an order in which each event finds the value that it reports.

Events are placed in stamped order. Before one is placed, whatever must precede it is pulled
forward: the write whose value it needs, the reads of the value that it is about to replace, the
lower positions of its log. Those pull others in turn. Where the pulls run in a circle, the weakest
is given up. Nothing is ever taken back; an attempt that leaves misfits teaches the next one.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from enum import IntEnum
from itertools import chain, islice, pairwise
from typing import Final, NamedTuple, TypeVar

from monitor.engine.order import precedence
from monitor.engine.order.stretch import Move, Stretch, Value
from monitor.engine.order.trial import Trial
from monitor.engine.state.stamps import covers

_ATTEMPTS: Final = 8
_CHOICES: Final = 8  # of the events that could serve one purpose, the earliest are tried
_RETURN_STEPS: Final = 32
_WORK_PER_EVENT: Final = 64
_K = TypeVar("_K")


class Pull(IntEnum):
    """Why one event goes before another, weakest first."""

    SAME_CLOCK = 0
    LAST_CHANCE = 1
    LESSON = 2
    TRIAL = 3
    FAMILY = 4
    GENERATION = 5
    VALUE = 6
    POSITION = 7
    OWN_ORDER = 8


class Found(NamedTuple):
    order: list[int]
    misfits: list[int]  # placed though their key held another value
    unranked: list[int]  # placed with no regard to their counter, or to anything
    estranged: list[int]  # placed with no regard to their family

    def flaws(self) -> int:
        return len(self.misfits) + len(self.unranked) + len(self.estranged)


def search(stretch: Stretch, trusted_until: float) -> Found:
    """Misfits stamped from `trusted_until` on do not count: what they need may be yet to come."""
    given = _Given(stretch)
    attempts: list[Found] = []
    trial, tried = None, set()
    for number in range(_ATTEMPTS):
        attempt = _Attempt(stretch, given)
        found = attempt.run(trusted_until)
        attempts.append(found)
        if not found.flaws():
            break
        if number < _ATTEMPTS // 2 and given.learn(attempt.lessons):
            continue
        trial = trial or Trial(stretch)
        flawed = {stretch.events[each].key for each in chain(found.misfits, found.estranged)}
        keys = [key for key in stretch.on_key if key in flawed and key not in tried]
        tried.update(keys)
        orders = [order for key in keys if (order := trial.fitting_order(key, stretch.skew))]
        if not orders:
            break
        for order in orders:
            given.adopt(order)
    return min(attempts, key=Found.flaws)


class _Given:
    """What all attempts share."""

    def __init__(self, stretch: Stretch) -> None:
        self.follows: defaultdict[int, dict[int, Pull]] = defaultdict(dict)
        for index, earlier in precedence.family_order(stretch).items():
            self.follows[index] = dict.fromkeys(earlier, Pull.FAMILY)
        self.stretch, self.start = stretch, dict(stretch.start)
        self.own_order = precedence.own_order(stretch)
        self.ladders = precedence.ladders(stretch)
        self.losers = precedence.losers(stretch) if self.ladders else set()

    def learn(self, lessons: set[tuple[int, int]]) -> bool:
        fresh = sorted(pair for pair in lessons if pair[0] not in self.follows[pair[1]])
        for first, second in fresh:
            self.follows[second][first] = Pull.LESSON
        return bool(fresh)

    def adopt(self, order: list[int]) -> None:
        """An order that fits all the events of one key."""
        for first, second in pairwise(order):
            self.follows[second][first] = Pull.TRIAL
        if need := self.stretch.needs.get(order[0]):
            self.start[need[0]] = need[1]


class _Attempt:
    def __init__(self, stretch: Stretch, given: _Given) -> None:
        self._misfits: list[int] = []
        self._unranked: list[int] = []
        self._estranged: list[int] = []
        self.lessons: set[tuple[int, int]] = set()  # the first should have preceded the second
        self._stretch, self._given = stretch, given
        self._events, self._stamps = stretch.events, stretch.stamps
        self._order: list[int] = []
        self._placed = [False] * len(stretch.events)
        self._work = _WORK_PER_EVENT * (len(stretch.events) + 64)

        # Each event on the stack waits for the next, for the reason in `_pulls`.
        self._stack: list[int] = []
        self._pulls: list[Pull] = []
        self._depths: dict[int, int] = {}
        self._waiting: dict[Value, int] = {}
        self._given_up: set[tuple[int, int]] = set()

        self._holds = dict(given.start)
        self._left_by: dict[Value, int] = {}  # the last event that replaced each value
        self._told_at: dict[str, int] = {}  # how many events were placed when a key last showed
        self._swept_at = 0  # the same for the last blind rollback of many keys

        # The events that are not placed yet, in stamped order.
        self._queues: defaultdict[int, list[OrderedDict[int, None]]] = defaultdict(list)
        self._readers: dict[Value, OrderedDict[int, None]] = {}
        self._leavers: dict[Value, OrderedDict[int, None]] = {}
        self._givers: dict[Value, OrderedDict[int, None]] = {}
        self._writers: dict[Value, OrderedDict[int, None]] = {}
        self._blind: dict[str | None, OrderedDict[int, None]] = {}
        self._of_source: dict[str | None, OrderedDict[int, None]] = {}
        self._on_ladder: dict[int, OrderedDict[int, None]] = {}
        self._rungs: dict[int, tuple[int, int]] = {}
        self._follows = {index: list(each.items()) for index, each in given.follows.items()}
        self._fill_queues()

    def _fill_queues(self) -> None:
        stretch = self._stretch
        for index, event in enumerate(self._events):
            self._enqueue(self._of_source, event.clock, index)
            moves = stretch.moves.get(index, ())
            if index in stretch.needs:
                self._enqueue(
                    self._leavers if moves else self._readers, stretch.needs[index], index
                )
            if index in stretch.blind:
                self._enqueue(self._blind, stretch.blind[index], index)
            for key, before, after in moves:
                if before is not None and index not in stretch.needs:
                    self._enqueue(self._leavers, (key, before), index)
                if after is not None:
                    self._enqueue(self._givers, (key, after), index)
                    if event.op == "write":
                        self._enqueue(self._writers, (key, after), index)
        for ladder, rungs in enumerate(self._given.ladders):
            for number, index in rungs:
                self._enqueue(self._on_ladder, ladder, index)
                self._rungs[index] = (ladder, number)

    def _enqueue(self, queues: dict[_K, OrderedDict[int, None]], name: _K, index: int) -> None:
        queue = queues.get(name)
        if queue is None:
            queue = queues[name] = OrderedDict()
        queue[index] = None
        self._queues[index].append(queue)

    def run(self, trusted_until: float) -> Found:
        self._place_all()
        flawed = (
            [each for each in indexes if self._stamps[each] < trusted_until]
            for indexes in (self._misfits, self._unranked, self._estranged)
        )
        return Found(self._order, *flawed)

    def _place_all(self) -> None:
        for oldest in range(len(self._events)):
            if self._placed[oldest]:
                continue
            self._stack, self._depths = [oldest], {oldest: 0}
            limit = self._stamps[oldest] + self._stretch.reach
            while self._stack:
                self._step(self._stack[-1], limit)
                if self._work < 0:
                    rest = [each for each, placed in enumerate(self._placed) if not placed]
                    self._unranked += rest
                    self._order += rest
                    return

    def _step(self, top: int, limit: float) -> None:
        """Pull one event, give up one pull, or place the top of the stack."""
        self._work -= 1
        for pull, other in self._predecessors(top):
            if self._placed[other] or self._stamps[other] >= limit:
                continue
            if (top, other) in self._given_up:
                continue
            if other in self._depths:
                self._break_circle(pull, other)
            else:
                self._push(pull, other)
            return
        if not self._fits(top):
            self._learn_from(top)
            if self._pull_something_else(top):
                return
            self._misfits.append(top)
        self._place(top)

    def _predecessors(self, top: int) -> Iterator[tuple[Pull, int]]:
        stretch, event = self._stretch, self._events[top]
        for other in self._given.own_order.get(top, ()):
            yield Pull.OWN_ORDER, other
        if event.clock != self._events[self._stack[0]].clock:
            # If this one's clock is ahead, so it is for all that its source stamped earlier.
            other = next(iter(self._of_source[event.clock]))
            if other not in self._depths:
                yield Pull.SAME_CLOCK, other
        follows = self._follows.get(top)
        while follows:
            yield follows[-1][1], follows[-1][0]
            follows.pop()
        if top in self._rungs:
            yield from self._lower_rungs(top)
        if top in stretch.needs:
            for other in self._providers(top, stretch.needs[top]):
                yield Pull.VALUE, other
        for move in stretch.moves.get(top, ()):
            for other in self._last_chances(top, move):
                yield Pull.LAST_CHANCE, other

    def _lower_rungs(self, top: int) -> Iterator[tuple[Pull, int]]:
        op, (ladder, number) = self._events[top].op, self._rungs[top]
        if op == "commit" or (op == "write" and self._stretch.names[top] in self._given.losers):
            return
        for other in _earliest(self._on_ladder, ladder):
            if self._rungs[other][1] < number:
                yield Pull.POSITION if op == "advance" else Pull.GENERATION, other

    def _providers(self, top: int, value: Value) -> list[int]:
        """The changes that could give the key this value, the likeliest first."""
        key, digest = value
        held = self._holds[key]
        if held == digest:
            return []
        writers, givers = _earliest(self._writers, value), _earliest(self._givers, value)
        direct = [each for each in givers if self._stretch.needs.get(each) == (key, held)]
        if self._is_unknown(key):
            choices = [] if value in self._left_by else direct + writers
        else:
            near = self._stamps[top] + self._stretch.skew
            blind = (each for each in self._blind_on(key) if self._stamps[each] < near)
            choices = direct + writers + givers if givers else list(blind)
        return sorted((each for each in choices if each != top), key=self._depths.__contains__)

    def _last_chances(self, top: int, move: Move) -> Iterator[int]:
        """What needs the value that this move replaces, and is not likely to get it again."""
        event, key, held = self._events[top], move.key, self._holds[move.key]
        if event.op == "undo" and event.before is None and event.digest not in (None, held):
            read_back = (key, event.digest or "")
            if read_back not in self._left_by:
                yield from _earliest(self._writers, read_back)[:1]
        if held is None or held == move.after or not self._replaces(top, move):
            return
        value = (key, held)
        readers, leavers = _earliest(self._readers, value), _earliest(self._leavers, value)
        if not readers and leavers in ([], [top]):
            return
        back, stamps = self._next_return(top, value), self._stamps
        for other in readers:
            if back is None or (other < back and 2 * stamps[other] <= stamps[top] + stamps[back]):
                yield other
        for other in leavers:
            if (
                other == top
                or other not in self._stretch.needs
                or (back is not None and back < other)
            ):
                continue
            if top not in self._stretch.needs or (
                self._comes_back(other, value) and not self._comes_back(top, value)
            ):
                yield other

    def _replaces(self, index: int, move: Move) -> bool:
        """A restore is known to change only a key that holds its own branch's value."""
        event = self._events[index]
        if index in self._stretch.needs or event.key is None or event.op == "restore":
            return move.before == self._holds[move.key]
        return True

    def _next_return(self, top: int, value: Value) -> int | None:
        forks = self._stretch.forks
        blind = (each for each in self._blind_on(value[0]) if forks.get(each, -1) < top)
        returns = chain(_earliest(self._givers, value), blind)
        return min((each for each in returns if each != top), default=None)

    def _comes_back(self, index: int, value: Value) -> bool:
        """Whether the changes that are left can lead from this one back to the value."""
        key, moves = value[0], self._stretch.moves
        trail = [index]
        for step in islice(trail, _RETURN_STEPS):
            for move in moves[step][:_RETURN_STEPS]:
                if move.key != key:
                    continue
                if move.after is None or move.after == value[1]:
                    return True
                trail += (e for e in _earliest(self._leavers, (key, move.after)) if e not in trail)
        # An undo that does not say what it found can follow anything of its own branch's.
        names, needs = self._stretch.names, self._stretch.needs
        undos = _earliest(self._givers, value)
        return any(each not in needs and names[each] == names[index] for each in undos)

    def _blind_on(self, key: str) -> list[int]:
        if not self._blind:
            return []
        sweeps = (each for each in _earliest(self._blind, None) if covers(self._events[each], key))
        return [*_earliest(self._blind, key), *sweeps]

    def _is_unknown(self, key: str) -> bool:
        return self._holds[key] is None or self._told_at.get(key, 0) < self._swept_at

    def _fits(self, index: int) -> bool:
        need = self._stretch.needs.get(index)
        return need is None or self._holds[need[0]] == need[1] or self._is_unknown(need[0])

    def _push(self, pull: Pull, other: int) -> None:
        if pull == Pull.VALUE:
            value = self._stretch.needs[self._stack[-1]]
            if self._waiting.get(value) not in self._depths:
                self._waiting[value] = self._stack[-1]
        self._depths[other] = len(self._stack)
        self._stack.append(other)
        self._pulls.append(pull)

    def _unwind(self, size: int) -> None:
        for index in self._stack[size:]:
            del self._depths[index]
        del self._stack[size:], self._pulls[max(size - 1, 0) :]

    def _break_circle(self, pull: Pull, other: int) -> None:
        start = self._depths[other]
        circle, pulls = [*self._stack[start:], other], [*self._pulls[start:], pull]
        self._work -= len(pulls)
        for index, reason in zip(circle, pulls, strict=False):
            if reason == Pull.VALUE:
                self._learn_from(index)
        weakest = min(reversed(range(len(pulls))), key=pulls.__getitem__)
        pair = (circle[weakest], circle[weakest + 1])
        if pulls[weakest] in (Pull.GENERATION, Pull.POSITION):
            self._unranked += pair
        elif pulls[weakest] == Pull.FAMILY:
            self._estranged += pair
        self._given_up.add(pair)
        self._unwind(start + weakest + 1)

    def _pull_something_else(self, misfit: int) -> bool:
        """An event that was pulled to make another fit is no use if it does not fit itself."""
        value = self._stretch.needs[misfit]
        if value not in self._left_by and not self._givers.get(value):
            return False  # nobody wrote it, so it fits nowhere
        for depth in reversed(range(len(self._pulls))):
            self._work -= 1
            if self._pulls[depth] in (Pull.FAMILY, Pull.GENERATION, Pull.POSITION):
                break
            if self._pulls[depth] != Pull.OWN_ORDER:
                self._given_up.add((self._stack[depth], self._stack[depth + 1]))
                self._unwind(depth + 1)
                return True
        return False

    def _learn_from(self, index: int) -> None:
        """It needs a value that has gone, so next time it goes before what replaced it."""
        taker = self._left_by.get(self._stretch.needs[index])
        if taker is not None and self._stamps[index] < self._stamps[taker] + self._stretch.reach:
            self.lessons.add((index, taker))

    def _place(self, index: int) -> None:
        self._unwind(len(self._stack) - 1)
        self._placed[index] = True
        self._order.append(index)
        for queue in self._queues.pop(index):
            del queue[index]
        stretch = self._stretch
        if stretch.blind.get(index, "") is None:
            self._swept_at = len(self._order)
        if need := stretch.needs.get(index):
            is_stale = (
                index not in stretch.moves and need in self._left_by and not self._fits(index)
            )
            if not is_stale:
                self._set(index, *need)
        for move in stretch.moves.get(index, ()):
            if index not in stretch.blind or move.before == self._holds[move.key]:
                self._set(index, move.key, move.after)
            elif self._events[index].key is not None:
                self._set(index, move.key, None)

    def _set(self, index: int, key: str, digest: str | None) -> None:
        held, self._holds[key] = self._holds[key], digest
        self._told_at[key] = len(self._order)
        if held is not None and held != digest:
            self._left_by[key, held] = index
        if digest is not None and (waiter := self._waiting.pop((key, digest), -1)) in self._depths:
            self._unwind(self._depths[waiter] + 1)


def _earliest(queues: dict[_K, OrderedDict[int, None]], name: _K) -> list[int]:
    queue: Iterable[int] | None = queues.get(name)
    return list(islice(queue, _CHOICES)) if queue else []
