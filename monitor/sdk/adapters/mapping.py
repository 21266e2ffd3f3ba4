"""A mapping private to this process, whose reads and writes are reported and can be rolled back."""

import copy
import operator
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict
from collections.abc import Callable, ItemsView, Iterator, MutableMapping, ValuesView
from contextlib import suppress
from typing import Any, Self, TypeVar, cast

from monitor.sdk.adapters.key_names import KeyNames
from monitor.sdk.adapters.loans import Kept, Loans
from monitor.sdk.adapters.versions import VersionedAdapter
from monitor.sdk.report.digests import ABSENT, IMMUTABLE, UNKNOWN
from monitor.sdk.tree import BranchState

K = TypeVar("K")
V = TypeVar("V")

_IN_MEMORY = (dict, defaultdict, OrderedDict, Counter, UserDict, ChainMap)
_OWN_COPIES = (defaultdict, OrderedDict, Counter)
_STORAGE_METHODS = ("__getitem__", "__setitem__", "__delitem__", "get", "__missing__")


def is_private(data: object) -> bool:
    """Whether its contents can only be in this process's memory. A subclass may write through."""
    for kind in type(data).__mro__:
        if kind in _IN_MEMORY:
            if isinstance(data, ChainMap):
                return all(map(is_private, data.maps))
            return is_private(data.data) if isinstance(data, UserDict) else True
        if any(name in vars(kind) for name in _STORAGE_METHODS):
            break
    return False


def _on_a_copy(operate: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], ...]:
    """An operator's method, and its reflection."""
    return (
        lambda self, other: operate(self.copy(), other),
        lambda self, other: operate(other, self.copy()),
    )


class WatchedMapping(VersionedAdapter, MutableMapping[K, V]):
    """Works on the mapping that it was given, in place. Safe for threads."""

    can_be_held = is_private = True

    def __new__(cls, name: str, data: MutableMapping[K, V]) -> "WatchedMapping[K, V]":
        kind: type[WatchedMapping[Any, Any]] = cls
        if isinstance(data, Counter):
            kind = _WatchedCounter
        elif isinstance(data, OrderedDict):
            kind = _WatchedOrderedDict
        return object.__new__(kind)

    def __init__(self, name: str, data: MutableMapping[K, V]) -> None:
        super().__init__(name)
        self._data = data
        self._loans = Loans(self.wrote)

    @property
    def identity(self) -> int:
        return id(self._data)

    def open(self) -> None:
        self._name_of = KeyNames(self.digests, self._is_in_use).of

    def _is_in_use(self, key: Any, name: str) -> bool:
        return key in self._data or name in self.versions

    def __repr__(self) -> str:
        return f"<WatchedMapping {self.name!r}>"

    def __getitem__(self, key: K) -> V:
        with self.core.lock:
            value = self._read(self._admit(), key)
            if value is not ABSENT:
                return value  # type: ignore[no-any-return]
            if not hasattr(self._data, "__missing__"):
                raise KeyError(key)
            made = self._data[key]  # a defaultdict stores what it makes up
            if key in self._data:
                del self._data[key]
                self[key] = made
            return made

    def __contains__(self, key: object) -> bool:
        with self.core.lock:
            return self._read(self._admit(), key) is not ABSENT

    def get(self, key: K, default: Any = None) -> Any:
        with self.core.lock:
            value = self._read(self._admit(), key)
        return default if value is ABSENT else value

    def __setitem__(self, key: K, value: V) -> None:
        with self.core.lock:
            self._write(self._admit(), key, value)

    def __delitem__(self, key: K) -> None:
        with self.core.lock:
            branch = self._admit()
            if key not in self._data:
                self._read(branch, key)
                raise KeyError(key)
            self._write(branch, key, ABSENT)

    def setdefault(self, key: K, default: Any = None) -> Any:
        with self.core.lock:
            if key not in self:
                self[key] = default
            return self._data[key]

    def pop(self, key: K, default: Any = UNKNOWN) -> Any:
        with self.core.lock:
            branch = self._admit()
            if (value := self._read(branch, key)) is not ABSENT:
                self._write(branch, key, ABSENT)
            elif (value := default) is UNKNOWN:
                raise KeyError(key)
            return value

    def popitem(self) -> tuple[K, V]:
        """The newest, if it wraps a dict."""
        return self._pop_end(last=isinstance(self._data, dict))

    def _pop_end(self, last: bool) -> tuple[K, V]:
        with self.core.lock:
            self._scan()
            if not self._data:
                raise KeyError("popitem(): the mapping is empty")
            key = next(reversed(cast("dict[K, V]", self._data)) if last else iter(self._data))
            return key, self.pop(key)

    __or__, __ror__ = _on_a_copy(operator.or_)

    def __ior__(self, other: Any) -> Self:  # type: ignore[misc]
        self.update(other)
        return self

    def __reversed__(self) -> Iterator[K]:
        return reversed(list(iter(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is of the contents, and is not watched."""
        return copy.copy, (self.copy(),)

    def clear(self) -> None:
        with self.core.lock:
            branch = self._admit()
            for key in list(self._data):
                self._write(branch, key, ABSENT)

    def __iter__(self) -> Iterator[K]:
        with self.core.lock:
            self._scan()
            return iter(list(self._data))

    def __len__(self) -> int:
        with self.core.lock:
            self._scan()
            return len(self._data)

    def copy(self) -> dict[K, V]:
        """All of it at one moment, which `dict(mapping)` is not."""
        with self.core.lock:
            self._admit()
            for name, key in self._loans.lent():
                self._look(key, name)
            branch = self._scan()
            data: Any = self._data
            found: dict[K, V] = data.copy() if type(data) in _OWN_COPIES else dict(data)
            for key, value in found.items():
                if type(value) not in IMMUTABLE and branch is not None:
                    name = self._name_of(key)
                    self._lend(branch, name, self._look(key, name))
            return found

    def items(self) -> ItemsView[K, V]:
        return self.copy().items()

    def values(self) -> ValuesView[V]:
        return self.copy().values()

    def _admit(self) -> BranchState | None:
        """The caller, once no rollback or reconcile of another's is under way."""
        branch = self.core.caller()
        if self.core.holds.active:
            self.core.holds.admit(self, branch)
        return branch

    def _scan(self) -> BranchState | None:
        branch = self._admit()
        self.report(branch, "read", prefix="")
        return branch

    def _read(self, branch: BranchState | None, key: Any) -> Any:
        found = self._look(key, name := self._name_of(key))
        self.core.emit(self.channel, branch, "read", key=name, digest=found.digest)
        self._lend(branch, name, found)
        return found.value

    def _write(self, branch: BranchState | None, key: K, value: Any) -> None:
        self.refuse_zombie(branch, name := self._name_of(key))
        old = self._look(key, name, branch)
        if value is ABSENT:
            del self._data[key]
        else:
            self._data[key] = value
        self._loans.cancel(name)
        new = Kept(key, value, self.digests.of(value))
        self.wrote(branch, name, old.frozen() if branch else old, new)
        self._lend(branch, name, new)

    def _look(self, key: Any, name: str, suspect: BranchState | None = None) -> Kept:
        """What the key holds, after reporting any change that was made to it in place."""
        value, lent = self._data.get(key, ABSENT), self._loans.kept(name)
        if lent is not None and lent.describes(value):
            return lent
        found = Kept(key, value, self.digests.of(value))
        return found if lent is None else self._loans.look(name, found, suspect)

    def _lend(self, branch: BranchState | None, name: str, found: Kept) -> None:
        if type(found.value) not in IMMUTABLE:
            self._loans.lend(branch, name, found)
            if branch is not None and not branch.decided:
                self.enlist(branch)

    def leave(self, branch: BranchState) -> None:
        # Only now can a change to a value that several hold be told from the others'.
        if self._loans.contested:
            with self.core.lock:
                for name, key in self._loans.lent(branch, only_contested=True):
                    self._look(key, name, branch)

    def catch_up(self, branch: BranchState) -> None:
        with self.core.lock:
            for name, key in self._loans.lent(branch):
                self._look(key, name)
            for name in list(branch.notes.get(self, ())):
                if stack := self.versions.get(name):
                    self._check_top(name, stack[-1].kept)

    def _check_top(self, name: str, top: Kept) -> None:
        """A write behind the wrapper's back is not the branch's to undo, nor to be blamed for."""
        if top.describes(self._data.get(top.key, ABSENT)):
            return
        digest = self._look(top.key, name).digest
        if (stack := self.versions.get(name)) and stack[-1].kept.digest != digest:
            del self.versions[name]
            self.report(None, "read", key=name, digest=digest, inspect=True)

    def put_back(self, name: str, old: Kept) -> str | None:
        if old.value is ABSENT:
            self._data.pop(old.key, None)
        else:
            self._data[old.key] = old.original(self.digests)
        self._loans.cancel(name)
        held = self._data.get(old.key, ABSENT)
        return old.digest if old.describes(held) else self.digests.of(held)

    def release(self, branch: BranchState) -> None:
        super().release(branch)
        self._loans.release(branch)

    # The SDK files stores by identity, and a Mapping has no hash.
    __hash__ = object.__hash__


class _WatchedOrderedDict(WatchedMapping[K, V]):
    _data: OrderedDict[K, V]

    def popitem(self, last: bool = True) -> tuple[K, V]:
        return self._pop_end(last)

    def move_to_end(self, key: K, last: bool = True) -> None:
        """The order of the keys is neither reported nor rolled back."""
        with self.core.lock:
            self._admit()
            self._data.move_to_end(key, last)


def _in_place(operate: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: "_WatchedCounter[Any]", other: Any) -> Any:
        with self.core.lock:
            before = self.copy()
            after = operate(before.copy(), other)
            for key in before.keys() - after.keys():
                del self[key]
            for key, count in after.items():
                if before.get(key) != count:
                    self[key] = count
        return self

    return method


class _WatchedCounter(WatchedMapping[K, int]):
    def update(self, counts: Any = None, /, **more: int) -> None:
        self._add(Counter(counts, **more), 1)

    def subtract(self, counts: Any = None, /, **more: int) -> None:
        self._add(Counter(counts, **more), -1)

    def _add(self, counts: Counter[Any], sign: int) -> None:
        with self.core.lock:
            for key, count in counts.items():
                self[key] += sign * count

    def __delitem__(self, key: K) -> None:
        with suppress(KeyError):
            super().__delitem__(key)

    def most_common(self, n: int | None = None) -> list[tuple[K, int]]:
        return Counter(self.copy()).most_common(n)

    def elements(self) -> Iterator[K]:
        return Counter(self.copy()).elements()

    def total(self) -> int:
        return sum(self.values())

    __add__, __radd__ = _on_a_copy(operator.add)
    __sub__, __rsub__ = _on_a_copy(operator.sub)
    __and__, __rand__ = _on_a_copy(operator.and_)
    __iadd__, __isub__ = _in_place(operator.iadd), _in_place(operator.isub)
    __iand__, __ior__ = _in_place(operator.iand), _in_place(operator.ior)
