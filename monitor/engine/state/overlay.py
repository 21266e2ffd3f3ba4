"""A dict that can be changed and thrown away, at the cost of the values that are touched."""

from collections.abc import Callable, Iterator, MutableMapping
from itertools import chain, filterfalse
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Overlay(MutableMapping[K, V]):
    """A dict on top of another, which copies each value when it is first fetched."""

    def __init__(self, base: "Table[K, V]", clone: Callable[[V], V]) -> None:
        self._base = base
        self._clone = clone
        self._copies: dict[K, V] = {}
        self._added: dict[K, V] = {}
        self._deleted: set[K] = set()

    def __getitem__(self, name: K) -> V:
        if name in self._added:
            return self._added[name]
        if name in self._deleted:
            raise KeyError(name)
        if name not in self._copies:
            self._copies[name] = self._clone(self._base[name])
        return self._copies[name]

    def __contains__(self, name: object) -> bool:
        return name in self._added or (name in self._base and name not in self._deleted)

    def __setitem__(self, name: K, value: V) -> None:
        inherited = name in self._base and name not in self._deleted
        (self._copies if inherited else self._added)[name] = value

    def __delitem__(self, name: K) -> None:
        if name in self._added:
            del self._added[name]
        else:
            self._deleted.add(name)

    def __len__(self) -> int:
        return len(self._base) - len(self._deleted) + len(self._added)

    def __iter__(self) -> Iterator[K]:
        return chain(filterfalse(self._deleted.__contains__, self._base), list(self._added))

    def __reversed__(self) -> Iterator[K]:
        inherited = filterfalse(self._deleted.__contains__, reversed(self._base))
        return chain(reversed(list(self._added)), inherited)

    def copy(self) -> dict[K, V]:
        return dict(self)


Table = dict[K, V] | Overlay[K, V]
"""Compiled code bypasses the methods of a subclass of `dict`, so an overlay cannot be one."""


def look_up(table: Table[K, V], name: K) -> V | None:
    """For the hottest paths. mypyc finds a union's `get` by name, but calls a dict's directly."""
    if isinstance(table, dict):
        return table.get(name)
    return table.get(name)
