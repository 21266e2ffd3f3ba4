"""The order that events must keep whatever their keys hold, and sorting by such constraints."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import groupby, pairwise
from math import inf
from operator import itemgetter
from typing import Final

from monitor.engine.order.stretch import ROLLBACKS, Name, Stretch

_MOST_LOWER: Final = 16

Edge = tuple[int, int]
"""The first event must come before the second."""


def topological(order: list[int], edges: Iterable[Edge]) -> tuple[list[int], set[int]]:
    """Changes the order as little as the edges allow, by pulling events forward.

    Also returns the events at which a cycle of edges had to be broken.
    """
    places = {index: place for place, index in enumerate(order)}
    earlier: list[list[int]] = [[] for _ in order]
    waits_for = [0] * len(order)
    for first, second in edges:
        earlier[places[second]].append(places[first])
        waits_for[places[first]] += 1
    # It works from the end, and always takes the latest event that has no successor left.
    ready = [-place for place, count in enumerate(waits_for) if not count]
    heapify(ready)
    result: list[int] = []
    broken: set[int] = set()
    for latest in reversed(range(len(order))):
        while waits_for[latest] >= 0:
            if not ready:
                broken.add(order[latest])
            place = -heappop(ready) if ready else latest
            waits_for[place] = -1
            result.append(order[place])
            for other in earlier[place]:
                waits_for[other] -= 1
                if not waits_for[other]:
                    heappush(ready, -other)
    return result[::-1], broken


def branch_order(stretch: Stretch, is_strict: bool) -> Iterator[Edge]:
    """Unless `is_strict`, a branch's events on single keys may pass each other.

    That changes no verdict, as long as each key keeps its own order.
    """
    events = stretch.events
    yield from pairwise(at for at, e in enumerate(events) if e.clock is None or e.seq is None)
    for life in stretch.lives.values():
        barrier: list[int] = []
        since: list[int] = []
        for index in life:
            if is_strict or events[index].key is None or events[index].op == "advance":
                yield from ((each, index) for each in since or barrier)
                barrier, since = [index], []
            else:
                yield from ((each, index) for each in barrier)
                since.append(index)


def family_order(stretch: Stretch) -> Iterator[Edge]:
    """A child starts after its parent and ends before its rollback, and a retry follows its try."""
    events = stretch.events
    lives = {name: life for name, life in stretch.lives.items() if name not in stretch.reused}
    rollbacks = {
        name: _final_rollback(stretch, life)
        for name, life in lives.items()
        if stretch.outcomes.get(name) == "abort"
    }
    for name, life in lives.items():
        first = events[life[0]]
        tried = (first.run, first.retry_of)
        # One process may well abort an attempt after its retry, which can still clean up.
        if tried != name and tried in rollbacks and events[lives[tried][-1]].clock != first.clock:
            yield lives[tried][-1], life[0]
        for ancestor in stretch.ancestors(name):
            if ancestor in lives and stretch.has_fork(ancestor) and first.op == "fork":
                yield lives[ancestor][0], life[0]
            if (rollback := rollbacks.get(ancestor)) is not None:
                for last in _last_before(stretch, life, rollback, lives[ancestor][-1]):
                    yield last, rollback


def _final_rollback(stretch: Stretch, life: list[int]) -> int:
    """The start of the rollback that a branch's abort completes."""
    ops = [stretch.events[each].op for each in life]
    place = ops.index("abort")
    while place and ops[place - 1] in ROLLBACKS:
        place -= 1
    return life[place]


def _last_before(stretch: Stretch, life: list[int], rollback: int, abort: int) -> list[int]:
    """A descendant's last event, unless it wrote later than its clock can explain: a zombie."""
    events, stamps = stretch.events, stretch.stamps
    if events[life[-1]].clock == events[rollback].clock:
        # One process rolls a family back as one set, in the order of the writes.
        life = [e for e in life if e < rollback or events[e].op not in (*ROLLBACKS, "abort")]
    write = next((each for each in reversed(life) if events[each].op == "write"), -1)
    skew = stretch.skew if events[write].clock != events[abort].clock else 0
    if write > abort and stamps[write] >= stamps[abort] + skew:
        return life[: bisect_left(life, rollback)][-1:]
    return life[-1:]


def counter_order(stretch: Stretch) -> Iterator[Edge]:
    """Each log's positions ascend, and so do the generations."""
    for numbered in _counters(stretch):
        lower: list[int] = []
        for _, group in groupby(sorted(_could_ascend(stretch, numbered)), key=itemgetter(0)):
            equal = [index for _, index in group]
            bound = [index for index in equal if _follows_lower_numbers(stretch, index)]
            yield from ((each, index) for index in bound for each in lower)
            lower = (equal if bound else lower + equal)[-_MOST_LOWER:]


def _follows_lower_numbers(stretch: Stretch, index: int) -> bool:
    """A commit may name an old generation, and the counter may go back with a loser."""
    op = stretch.events[index].op
    return op == "advance" or (
        op != "commit" and stretch.outcomes.get(stretch.names[index]) != "abort"
    )


def _counters(stretch: Stretch) -> list[list[tuple[int, int]]]:
    """For each counter, its numbers and their events. One that was set back counts as new."""
    found: dict[str | int, list[tuple[int, int]]] = {}
    resets = 0
    taken: set[int] = set()  # the generations of writes, and those from before the last restore
    restored_over: set[int] = set()
    for index, event in enumerate(stretch.events):
        if event.position is not None:
            found.setdefault(event.key or "", []).append((event.position, index))
        elif event.generation is None or event.op == "fork":
            continue
        elif event.op == "restore":
            restored_over |= taken
            taken = set()
        else:
            if event.op == "write":
                if event.generation in restored_over:
                    resets, restored_over = resets + 1, set()
                taken.add(event.generation)
            found.setdefault(resets, []).append((event.generation, index))
    return list(found.values())


def _could_ascend(stretch: Stretch, numbered: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Leaves out what goes backwards in any order: within a branch, or by more than the reach."""
    own: dict[Name, int] = {}
    out_of_reach, old = -inf, 0
    for number, index in numbered:
        while stretch.stamps[index] - stretch.stamps[numbered[old][1]] >= stretch.reach:
            out_of_reach = max(out_of_reach, numbered[old][0])
            old += 1
        name = stretch.names[index]
        if number >= max(out_of_reach, own.get(name, number)):
            yield number, index
            if name[1] is not None:
                own[name] = number
