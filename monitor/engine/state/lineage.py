"""A branch's ancestors, nearest first. Deep branches share the far part of their lists."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Final

Ancestors = Sequence[int]

_PART: Final = 32
_OVERHEAD: Final = 12  # places, for the object that joins the parts


class _Shared(Sequence[int]):
    __slots__ = ("depth", "far", "near")

    def __init__(self, near: tuple[int, ...], far: tuple[Sequence[int], ...], depth: int) -> None:
        self.near, self.far, self.depth = near, far, depth

    def __len__(self) -> int:
        return self.depth

    def __iter__(self) -> Iterator[int]:
        return chain(self.near, *self.far)

    def __contains__(self, branch_id: object) -> bool:
        return branch_id in self.near or any(branch_id in part for part in self.far)

    def __getitem__(self, place: Any) -> Any:
        return self.near[0] if place == 0 else tuple(self)[place]


def descend(parent_id: int, above: Ancestors) -> Ancestors:
    """Those of a child, from its parent's."""
    if isinstance(above, tuple):
        if len(above) < _PART:
            return (parent_id, *above)
        return _Shared((parent_id,), (above,), len(above) + 1)
    assert isinstance(above, _Shared)
    if len(above.near) < _PART:
        return _Shared((parent_id, *above.near), above.far, above.depth + 1)
    return _Shared((parent_id,), (above.near, *above.far), above.depth + 1)


def own_length(ancestors: Ancestors) -> int:
    """How many places the list takes, apart from what it shares."""
    if isinstance(ancestors, _Shared):
        return _OVERHEAD + len(ancestors.near)
    return len(ancestors)
