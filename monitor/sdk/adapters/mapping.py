"""A mapping private to this process, whose reads and writes are reported and can be rolled back."""

from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict
from collections.abc import ItemsView, Iterator, MutableMapping, ValuesView
from typing import Any, TypeVar

from monitor.sdk.adapters.key_names import KeyNames
from monitor.sdk.adapters.loans import IMMUTABLE, Kept, Loans
from monitor.sdk.adapters.versions import VersionedAdapter
from monitor.sdk.report.digests import ABSENT, UNKNOWN
from monitor.sdk.tree import BranchState

K = TypeVar("K")
V = TypeVar("V")

_IN_MEMORY = (dict, defaultdict, OrderedDict, Counter, UserDict, ChainMap)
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


class WatchedMapping(VersionedAdapter, MutableMapping[K, V]):
    """Works on the mapping that it was given, in place. Safe for threads."""

    can_be_held = is_private = True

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
            found = dict(self._data)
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
        self.report(branch, "read", key=name, digest=found.digest)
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
        value = self._data.get(key, ABSENT)
        return self._loans.look(name, Kept(key, value, self.digests.of(value)), suspect)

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
                    digest = self._look(stack[-1].kept.key, name).digest
                    if (stack := self.versions.get(name)) and stack[-1].kept.digest != digest:
                        # Written behind our back. It is not ours to undo, nor to claim as a write.
                        del self.versions[name]
                        self.report(None, "read", key=name, digest=digest, inspect=True)

    def put_back(self, name: str, old: Kept) -> str | None:
        if old.value is ABSENT:
            self._data.pop(old.key, None)
        else:
            self._data[old.key] = old.original(self.digests)
        self._loans.cancel(name)
        return self.digests.of(self._data.get(old.key, ABSENT))

    def release(self, branch: BranchState) -> None:
        super().release(branch)
        self._loans.release(branch)

    # The SDK files stores by identity, and a Mapping has no hash.
    __hash__ = object.__hash__
