"""Turns what commands did to one Redis database into events, and recognises compensations."""

import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from msgspec import Struct

from monitor.model.event import ABSENT as NOTHING
from monitor.model.policy import atomic_keys
from monitor.sdk.adapters.redis.commands import Words
from monitor.sdk.branches import Branch
from monitor.sdk.instrument.backlog import StoreBacklog
from monitor.sdk.instrument.seen import UndeclaredKey, seen
from monitor.sdk.integrations.redis.names import BYTES, key_text
from monitor.sdk.integrations.redis.operations import PRESENT, Operation, operations_of
from monitor.sdk.report.digests import ABSENT, UNKNOWN, NoValue
from monitor.sdk.watch import Watch

MOST_PARTS = 1000  # of one key that are remembered, and of one reply that are reported
_MOST_KEYS = 2000


class _Change(Struct, eq=False, gc=False):
    """What one branch has done to one cell."""

    old_value_is_unknown: bool  # nothing showed what it wrote over
    sum: int | None = 0  # of its increments; None once it has written in another way
    digest: str | None = None


class _Key(Struct):
    """The cells that hold a change of a branch which has not survived, by part."""

    cells: dict[str | None, dict[Branch, _Change]] = {}
    entries: dict[str, list[str]] = {}  # a list's parts, by element
    prune_at: int = 16

    def prune(self) -> None:
        for part, changes in list(self.cells.items()):
            for branch in [each for each in changes if each.state == "survived"]:
                del changes[branch]
            if not changes or (part is not None and len(self.cells) > MOST_PARTS):
                del self.cells[part]
        known = ((e, [p for p in parts if p in self.cells]) for e, parts in self.entries.items())
        self.entries = {element: parts for element, parts in known if parts}
        self.prune_at = 2 * len(self.cells) + 16

    def latest(self, part: str | None) -> _Change | None:
        return next(reversed(self.cells.get(part, {}).values()), None)

    def own(self, part: str | None, branch: Branch | None) -> _Change | None:
        """The change of that cell by the branch, or by one of its descendants."""
        if branch is None or not (changes := self.cells.get(part)):
            return None
        writers = branch.subtree() if branch.children else [branch]
        return next((changes[each] for each in writers if each in changes), None)

    def change_again(self, part: str | None, branch: Branch, change: _Change) -> None:
        """Note a change of a cell that this branch, or another, has changed before."""
        changes = self.cells[part]
        if (covered := self.latest(part)) and covered is not self.own(part, branch):
            covered.old_value_is_unknown = (
                False  # a delete by its branch would now take out another's write
            )
        if (earlier := changes.pop(branch, None)) is not None:
            change.old_value_is_unknown = earlier.old_value_is_unknown
        for writer in list(islice(changes, 2)):
            if writer.state == "survived" or len(changes) >= MOST_PARTS:
                del changes[writer]
        changes[branch] = change


class Database:
    """A field, a member or an entry is a cell of its own, named `key#digest`."""

    def __init__(self, watch: Watch, name: str) -> None:
        self._core = watch._core
        self._channel = channel = watch.namespace(name).channel
        self._digests = self._core.digests
        self._keys: OrderedDict[str, _Key] = OrderedDict()
        self._is_atomic = atomic_keys(self._core.settings.policy.atomic, name)
        StoreBacklog(self._core, channel, self._is_atomic)

    def report(
        self, branch: Branch | None, sent: Sequence[Words], replies: Iterable[object] | None
    ) -> None:
        """`replies` is None if none came."""
        with self._core.lock:
            for words, reply in zip(sent, replies or [UNKNOWN] * len(sent), strict=True):
                if not isinstance(reply, Exception):
                    for operation in operations_of(words, reply):
                        self._report(branch, operation)

    def _report(self, branch: Branch | None, operation: Operation) -> None:
        # A retry that finds its change made has taken that over from the attempt that failed.
        if operation.changed_nothing and not _is_retry(branch):
            return
        key = self._digests.key(key_text(operation.key))
        if branch is None and not self._is_atomic(key):
            return
        if operation.kind == "read":
            return self._read(branch, operation, key)
        if operation.kind == "list":
            return self._list(branch, operation, key, self._keys.get(key))
        if branch is not None and not self._is_atomic(key):
            # The address in a namespace's name differs from one deployment to the next.
            seen.touch(branch, UndeclaredKey("redis/*", key))
        _CHANGES[operation.kind](self, branch, operation, key, self._known(key))

    def _known(self, key: str) -> _Key:
        if (known := self._keys.get(key)) is None:
            known = self._keys[key] = _Key()
            if len(self._keys) > _MOST_KEYS:
                self._keys.popitem(last=False)
        else:
            self._keys.move_to_end(key)
            if len(known.cells) >= known.prune_at:
                known.prune()
        return known

    def _read(self, branch: Branch | None, operation: Operation, key: str) -> None:
        self._core.emit(
            self._channel,
            branch,
            "read",
            key=_cell(key, self._part(operation.part)),
            digest=self._digest(operation.value),
        )

    def _list(
        self, branch: Branch | None, operation: Operation, key: str, known: _Key | None
    ) -> None:
        """Of an undeclared key, only the cells that may hold a loser's write are reported."""
        is_atomic = self._is_atomic(key)
        if known is not None:
            known.prune()
        if not (is_atomic or (known and known.cells)):
            return
        for shown, value in islice(operation.items, MOST_PARTS):
            part = self._part(shown) or ""
            if value is None:  # an element of a list, which has no name but what it holds
                for entry in known.entries.get(part, ()) if known else ():
                    if known and (change := known.latest(entry)) and change.digest:
                        self._core.emit(
                            self._channel,
                            branch,
                            "read",
                            key=_cell(key, entry),
                            digest=change.digest,
                        )
            elif is_atomic or (known and part in known.cells):
                self._core.emit(
                    self._channel, branch, "read", key=_cell(key, part), digest=self._digest(value)
                )

    def _write(self, branch: Branch | None, operation: Operation, key: str, known: _Key) -> None:
        self._put(branch, key, known, self._part(operation.part), operation.value, operation.before)

    def _add(self, branch: Branch | None, operation: Operation, key: str, known: _Key) -> None:
        part = self._part(operation.part)
        digest, before = self._digest(operation.value), self._digest(operation.before)
        own = known.cells.get(part, {}).get(branch) if branch else None
        if branch and own and own.sum is not None and own.sum + operation.amount == 0:
            del known.cells[part][branch]
            self._core.emit(
                self._channel,
                branch,
                "undo",
                key=_cell(key, part),
                digest=digest,
                before=before,
                partial=True,
            )
            return
        # Others seldom use the sum that they are told, but a retry counts its work twice.
        if not own and _is_retry(branch):
            self._core.emit(self._channel, branch, "read", key=_cell(key, part), digest=before)
        total = (
            operation.amount
            if own is None
            else None
            if own.sum is None
            else own.sum + operation.amount
        )
        self._put(branch, key, known, part, operation.value, operation.before, total)

    def _push(self, branch: Branch | None, operation: Operation, key: str, known: _Key) -> None:
        entries = known.entries.setdefault(element := self._part(operation.part) or "", [])
        taken = (e for e in entries if (own := known.own(e, branch)) and own.digest == NOTHING)
        if (entry := next(taken, None)) is None:  # else it puts back what it took
            entry = self._new_entry(element)
        self._put(branch, key, known, entry, PRESENT, ABSENT, entries=entries)

    def _pop(self, branch: Branch | None, operation: Operation, key: str, known: _Key) -> None:
        entries = known.entries.setdefault(element := self._part(operation.part) or "", [])
        there = [each for each in entries if (last := known.latest(each)) and last.digest]
        entry = next((e for e in there if known.own(e, branch)), there[0] if there else None)
        entry = entry or self._new_entry(element)
        self._put(branch, key, known, entry, ABSENT, PRESENT, entries=entries)

    def _delete(self, branch: Branch | None, operation: Operation, key: str, known: _Key) -> None:
        """If the branch had filled the key, deleting it counts as taking its own entries back."""
        known.prune()
        parts = [part for part in known.cells if part is not None]
        is_its_own = any(known.own(part, branch) for part in parts)
        for part in parts:
            if (last := known.latest(part)) and last.digest != NOTHING:
                self._put(branch, key, known, part, operation.value, UNKNOWN)
        if not is_its_own:
            self._put(branch, key, known, None, operation.value, UNKNOWN)

    def _change_unknown(
        self, branch: Branch | None, operation: Operation, key: str, known: _Key
    ) -> None:
        """It may have changed anything in the key, or have put back what the branch changed."""
        for part in [part for part in known.cells if known.own(part, branch)] or [None]:
            self._put(branch, key, known, part, UNKNOWN, UNKNOWN)

    def _put(
        self,
        branch: Branch | None,
        key: str,
        known: _Key,
        part: str | None,
        value: object,
        before: object,
        total: int | None = None,
        entries: list[str] | None = None,
    ) -> None:
        if part is not None and (whole := known.own(None, branch)) and not whole.digest:
            # It fills a key that it had deleted, perhaps with just what was there.
            value = before = UNKNOWN
            if whole.digest is not None:
                self._put(branch, key, known, None, UNKNOWN, UNKNOWN)
        digest, old = self._digest(value), None if before is UNKNOWN else self._digest(before)
        own = known.own(part, branch) if value is ABSENT else None
        if own is not None and own.old_value_is_unknown and own.digest:
            own.old_value_is_unknown = False
            self._core.emit(
                self._channel, branch, "undo", key=_cell(key, part), digest=digest, before=old
            )
        else:
            self._core.emit(
                self._channel,
                branch,
                "write",
                key=_cell(key, part),
                digest=digest,
                before=old,
                discovered=True,
            )
        if branch is None:
            known.cells.pop(part, None)
            return
        if part in known.cells:
            known.change_again(part, branch, _Change(old is None, total, digest))
        else:
            known.cells[part] = {branch: _Change(old is None, total, digest)}
        if entries is not None and part is not None and part not in entries:
            entries[:] = [*entries[-15:], part]

    def _new_entry(self, element: str) -> str:
        """Name a list's entry. The time tells equal elements apart."""
        return f"{element}-{time.time_ns():x}"

    def _part(self, part: object) -> str | None:
        return None if part is None else (self._digests.of(_bytes(part)) or "")[:16]

    def _digest(self, value: object) -> str | None:
        if type(value) is NoValue:
            return NOTHING if value is ABSENT else None
        data = _bytes(value)
        # A counter that was made and taken back holds 0, which Redis's commands take for nothing.
        return NOTHING if data == b"0" else self._digests.of(data)


_CHANGES: dict[str, Callable[[Database, Branch | None, Operation, str, _Key], None]] = {
    "write": Database._write,
    "add": Database._add,
    "push": Database._push,
    "pop": Database._pop,
    "delete": Database._delete,
    "unknown": Database._change_unknown,
}


def _cell(key: str, part: str | None) -> str:
    return key if part is None else f"{key[:900]}#{part}"


def _is_retry(branch: Branch | None) -> bool:
    return branch is not None and any(each.retry_of for each in branch.lineage())


def _bytes(value: object) -> bytes:
    """The bytes that redis-py sends for the value."""
    if isinstance(value, BYTES):
        return bytes(value)
    return (value if isinstance(value, str) else repr(value)).encode("utf-8", "surrogateescape")
