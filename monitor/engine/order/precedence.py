"""The order that a stretch must keep whatever its keys hold: branches, families and counters."""

from bisect import bisect_left
from itertools import pairwise
from math import inf

from monitor.engine.order.stretch import ROLLBACKS, Name, Stretch, ancestors

Rung = tuple[int, int]
"""A position or a generation, and the event that has it."""


def own_order(stretch: Stretch) -> dict[int, list[int]]:
    """What each event follows for certain: the last of its branch, its chain, or exact `seq`s."""
    follows = {later: [earlier] for each in stretch.chains for earlier, later in pairwise(each)}
    last: dict[Name | None, int] = {}
    for index, (event, name) in enumerate(zip(stretch.events, stretch.names, strict=True)):
        chains: list[Name | None] = [name] if event.branch is not None else []
        if event.clock is None or event.seq is None:
            chains.append(None)
        for chain in chains:
            if chain in last:
                follows.setdefault(index, []).append(last[chain])
            last[chain] = index
    return follows


def family_order(stretch: Stretch) -> dict[int, list[int]]:
    """A child starts after its parent and ends before its rollback, and a retry follows its try."""
    events, names = stretch.events, stretch.names
    lives: dict[Name, list[int]] = {}
    for index, name in enumerate(names):
        if name[1] is not None:
            lives.setdefault(name, []).append(index)
    # Where several branches have had one name, only the stamps tell which is meant.
    lives = {
        name: life
        for name, life in lives.items()
        if not any(events[each].op == "fork" for each in life[1:])
    }
    rollbacks = {name: _final_rollback(stretch, life) for name, life in lives.items()}
    follows: dict[int, list[int]] = {}
    for name, life in lives.items():
        first = events[life[0]]
        tried = (first.run, first.retry_of)
        is_rolled_back = tried != name and rollbacks.get(tried) is not None
        # One process may well abort an attempt after its retry, which can still clean up.
        if is_rolled_back and events[lives[tried][-1]].clock != first.clock:
            follows.setdefault(life[0], []).append(lives[tried][-1])
        for ancestor in ancestors(name, stretch.parents, stretch.past):
            if ancestor in lives and events[lives[ancestor][0]].op == first.op == "fork":
                follows.setdefault(life[0], []).append(lives[ancestor][0])
            if (rollback := rollbacks.get(ancestor)) is not None:
                last = _last_before(stretch, life, rollback, lives[ancestor][-1])
                follows.setdefault(rollback, []).extend(last)
    return follows


def _final_rollback(stretch: Stretch, life: list[int]) -> int | None:
    """The start of the rollback that a branch's abort completes."""
    ops = [stretch.events[each].op for each in life]
    if "abort" not in ops:
        return None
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
        if not life:
            return []
    write = next((each for each in reversed(life) if events[each].op == "write"), -1)
    skew = stretch.skew if events[write].clock != events[abort].clock else 0
    if write > abort and stamps[write] >= stamps[abort] + skew:
        return life[: bisect_left(life, rollback)][-1:]
    return life[-1:]


def ladders(stretch: Stretch) -> list[list[Rung]]:
    """Each log's positions, and the generations, ascending.

    Left out is what goes backwards in any order: within a branch, or by more than the reach.
    """
    found: dict[str | int, list[Rung]] = {}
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
                if event.generation in restored_over:  # so the counter was really set back
                    resets, restored_over = resets + 1, set()
                taken.add(event.generation)
            found.setdefault(resets, []).append((event.generation, index))
    return [sorted(_could_ascend(stretch, rungs)) for rungs in found.values()]


def _could_ascend(stretch: Stretch, rungs: list[Rung]) -> list[Rung]:
    stamps, kept = stretch.stamps, []
    own: dict[Name, int] = {}
    out_of_reach, old = -inf, 0
    for number, index in rungs:
        while stamps[rungs[old][1]] + stretch.reach <= stamps[index]:
            out_of_reach = max(out_of_reach, rungs[old][0])
            old += 1
        name = stretch.names[index]
        if number >= max(out_of_reach, own.get(name, number)):
            kept.append((number, index))
            if name[1] is not None:
                own[name] = number
    return kept


def losers(stretch: Stretch) -> set[Name]:
    """Branches seen to roll back. The counter may go back with them, so lower may follow higher."""
    lost = set()
    for event, name in zip(stretch.events, stretch.names, strict=True):
        if event.op == "commit":
            lost.discard(name)
        elif event.op == "abort" or event.op in ROLLBACKS:
            lost.add(name)
    return lost
