"""A namespace that can be changed and thrown away, at the cost of the rows that are touched."""

from collections.abc import Callable, Iterator, MutableMapping
from copy import copy
from typing import Any, TypeVar

from msgspec.structs import astuple

from monitor.engine.state.namespace import Group, Key, Run, Space, Stats

K = TypeVar("K")
V = TypeVar("V")


class Overlay(MutableMapping[K, V]):
    """A dict on top of another, which copies each value when it is first fetched."""

    def __init__(self, base: dict[K, V], clone: Callable[[V], V]) -> None:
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
        yield from (name for name in self._base if name not in self._deleted)
        yield from list(self._added)

    def __reversed__(self) -> Iterator[K]:
        yield from reversed(list(self._added))
        yield from (name for name in reversed(self._base) if name not in self._deleted)


def _clone_key(key: Key) -> Key:
    return Key(key.name, key.held, key.steps.copy(), key.intact.copy(), key.has_erasure)


def _clone_run(run: Run) -> Run:
    return Run(*map(copy, astuple(run)))


def _clone_window(window: dict[str, list[int]]) -> Any:
    return Overlay(window, list.copy)


_CLONERS: dict[str, Callable[[Any], Any]] = {
    "keys": _clone_key,
    "runs": _clone_run,
    "windows": _clone_window,
    "unsettled": lambda group: Group(copy(group.names), group.changed),
}


def sandbox(space: Space) -> Space:
    twin = copy(space)
    for name in (*Space.__slots__, *type(space).__slots__):
        if isinstance(value := getattr(space, name), dict):
            setattr(twin, name, Overlay(value, _CLONERS.get(name, copy)))
    for name in ("head", "key_names", "log_names", "tagged"):
        setattr(twin, name, copy(getattr(space, name)))
    twin.timers, twin.verdicts, twin.gone, twin.dirty, twin.stats = [], [], {}, set(), Stats()
    twin.visits, twin.step_ids, twin.retracted = {}, [], {}
    return twin
