"""What a branch and its descendants have changed.

Each branch's window lists only its own steps, so that a write costs the same at any depth.
"""

from bisect import bisect_right
from collections.abc import Iterator
from heapq import merge
from itertools import islice
from math import inf

from monitor.engine.state.namespace import Key, Space, within
from monitor.engine.state.rows import ROLLBACK, Branch, Step


def writes_on(
    space: Space, root: Branch, key: Key, after: int = 0, until: float = inf
) -> Iterator[Step]:
    """The subtree's writes between two moments that no undo has taken out, newest first."""
    windows, name, few = space.windows, key.name, space.tuning.few_branches
    family = list(islice(space.subtree(root), few + 1))
    if len(family) > few:
        return _by_key(space, root, key, max(after, root.eldest or root.id), until)
    lists = (windows[each.id].get(name) for each in family if each.id in windows)
    spans = [_newest_first(ids, after, until) for ids in lists if ids]
    ids = spans[0] if len(spans) == 1 else merge(*spans, reverse=True)
    return map(space.steps.__getitem__, ids)


def _newest_first(ids: list[int], after: int, until: float) -> Iterator[int]:
    return map(ids.__getitem__, reversed(range(bisect_right(ids, after), bisect_right(ids, until))))


def _by_key(space: Space, root: Branch, key: Key, after: int, until: float) -> Iterator[Step]:
    if key.owned is None:
        key.owned = key.steps.copy()
    ids = key.owned
    for place in reversed(range(bisect_right(ids, after), bisect_right(ids, until))):
        step = space.steps.get(ids[place])
        if not step or not step.branch or step.kind == ROLLBACK or is_undone(step):
            del ids[place]
        elif within(space.branches[step.branch], root.id):
            yield step


def is_undone(write: Step) -> bool:
    return write.undone and write.retracted_by != 0


def keys_of(space: Space, root: Branch, skip: int = 0) -> Iterator[str]:
    """The keys that the subtree changed, less the subtree `skip`. One may come more than once."""
    for branch in space.subtree(root, skip):
        yield from space.windows.get(branch.id, ())
