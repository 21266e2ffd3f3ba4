"""Turns what commands did to one Redis database into events, and recognises compensations."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from monitor.model.event import ABSENT as NOTHING
from monitor.sdk.branches import Branch
from monitor.sdk.instrument.backlog import StoreBacklog
from monitor.sdk.instrument.seen import seen
from monitor.sdk.integrations.redis.acts import PRESENT, Act
from monitor.sdk.report.digests import ABSENT, UNKNOWN, NoValue
from monitor.sdk.watch import Watch

MOST_PARTS = 1000  # of one key that are remembered, and of one reply that are reported
_MOST_KEYS = 2000


@dataclass(slots=True)
class _Change:
    """What one branch has done to one cell."""

    is_blind: bool  # nothing showed what it wrote over
    sum: int | None = 0  # of its increments; None once it has written in another way
    digest: str | None = None


@dataclass(slots=True)
class _Key:
    """The cells that hold a change of a branch which has not survived, by part."""

    cells: dict[str | None, dict[Branch, _Change]] = field(default_factory=dict)
    entries: dict[str, list[str]] = field(default_factory=dict)  # a list's parts, by element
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
        """A branch answers for its descendants' changes too."""
        if branch is None or not (changes := self.cells.get(part)):
            return None
        writers = branch.subtree() if branch.children else [branch]
        return next((changes[each] for each in writers if each in changes), None)


class Database:
    """A field, a member or an entry is a cell of its own, named `key#digest`."""

    def __init__(self, watch: Watch, name: str) -> None:
        self._core = watch._core
        self._channel = watch.namespace(name).channel
        self._digests = self._core.digests
        self._keys: OrderedDict[str, _Key] = OrderedDict()
        self._is_atomic = lru_cache(_MOST_KEYS)(partial(self._core.settings.policy.is_atomic, name))
        StoreBacklog(self._core, self._channel, self._is_atomic)

    def report(self, branch: Branch | None, act: Act, key: str) -> None:
        # A retry that finds its change made has taken that over from the attempt that failed.
        if act.is_idle and not _is_retry(branch):
            return
        key = self._digests.key(key)
        with self._core.lock:
            if act.kind in ("read", "list"):
                known = self._keys.get(key)
            else:
                known = self._known(key)
                if branch is not None and not self._is_atomic(key):
                    # The address in a namespace's name differs from one deployment to the next.
                    seen.touch(branch, ("atomic", "redis/*", key))
            getattr(self, f"_{act.kind}")(branch, act, key, known)

    def _known(self, key: str) -> _Key:
        if (known := self._keys.get(key)) is None:
            known = self._keys[key] = _Key()
            if len(self._keys) > _MOST_KEYS:
                self._keys.popitem(last=False)
        self._keys.move_to_end(key)
        if len(known.cells) >= known.prune_at:
            known.prune()
        return known

    def _read(self, branch: Branch | None, act: Act, key: str, known: _Key | None) -> None:
        self._emit(branch, "read", key, self._part(act.part), digest=self._digest(act.value))

    def _list(self, branch: Branch | None, act: Act, key: str, known: _Key | None) -> None:
        """Of an undeclared key, only the cells that this process has a doubt about are reported."""
        is_atomic = self._is_atomic(key)
        if known is not None:
            known.prune()
        if not (is_atomic or (known and known.cells)):
            return
        for shown, value in islice(act.value, MOST_PARTS):
            part = self._part(shown) or ""
            if value is None:  # an element of a list, which has no name but what it holds
                for entry in known.entries.get(part, ()) if known else ():
                    if known and (change := known.latest(entry)) and change.digest:
                        self._emit(branch, "read", key, entry, digest=change.digest)
            elif is_atomic or (known and part in known.cells):
                self._emit(branch, "read", key, part, digest=self._digest(value))

    def _write(self, branch: Branch | None, act: Act, key: str, known: _Key) -> None:
        self._put(branch, key, known, self._part(act.part), act.value, act.before)

    def _add(self, branch: Branch | None, act: Act, key: str, known: _Key) -> None:
        part = self._part(act.part)
        digest, before = self._digest(act.value), self._digest(act.before)
        own = known.cells.get(part, {}).get(branch) if branch else None
        if branch and own and own.sum is not None and own.sum + act.amount == 0:
            del known.cells[part][branch]
            return self._emit(branch, "undo", key, part, digest=digest, before=before, partial=True)
        # Others seldom use the sum that they are told, but a retry counts its work twice.
        if not own and _is_retry(branch):
            self._emit(branch, "read", key, part, digest=before)
        total = act.amount if own is None else None if own.sum is None else own.sum + act.amount
        self._put(branch, key, known, part, act.value, act.before, total)

    def _push(self, branch: Branch | None, act: Act, key: str, known: _Key) -> None:
        entries = known.entries.setdefault(element := self._part(act.part) or "", [])
        taken = (e for e in entries if (own := known.own(e, branch)) and own.digest == NOTHING)
        if (entry := next(taken, None)) is None:  # else it puts back what it took
            entry = self._new_entry(element)
        self._put(branch, key, known, entry, PRESENT, ABSENT, entries=entries)

    def _pop(self, branch: Branch | None, act: Act, key: str, known: _Key) -> None:
        entries = known.entries.setdefault(element := self._part(act.part) or "", [])
        there = [each for each in entries if (last := known.latest(each)) and last.digest]
        entry = next((e for e in there if known.own(e, branch)), there[0] if there else None)
        entry = entry or self._new_entry(element)
        self._put(branch, key, known, entry, ABSENT, PRESENT, entries=entries)

    def _delete(self, branch: Branch | None, act: Act, key: str, known: _Key) -> None:
        """Nothing says what else a collection held, so a branch that filled it has only tidied."""
        known.prune()
        parts = [part for part in known.cells if part is not None]
        is_its_own = any(known.own(part, branch) for part in parts)
        for part in parts:
            if (last := known.latest(part)) and last.digest != NOTHING:
                self._put(branch, key, known, part, act.value, UNKNOWN)
        if not is_its_own:
            self._put(branch, key, known, None, act.value, UNKNOWN)

    def _touch(self, branch: Branch | None, act: Act, key: str, known: _Key) -> None:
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
        digest, old = self._digest(value), self._digest(before)
        own = known.own(part, branch) if value is ABSENT else None
        if own is not None and own.is_blind and own.digest:
            own.is_blind = False
            self._emit(branch, "undo", key, part, digest=digest, before=old)
        else:
            self._emit(branch, "write", key, part, digest=digest, before=old, discovered=True)
        if branch is None:
            known.cells.pop(part, None)
            return
        if (covered := known.latest(part)) and covered is not known.own(part, branch):
            covered.is_blind = False  # a delete by its branch would now take out another's write
        changes = known.cells.setdefault(part, {})
        change = changes[branch] = (
            changes.pop(branch) if branch in changes else _Change(old is None)
        )
        change.sum, change.digest = total, digest
        for writer in list(islice(changes, 2)) if len(changes) > 1 else ():
            if writer is not branch and (writer.state == "survived" or len(changes) > MOST_PARTS):
                del changes[writer]
        if entries is not None and part is not None and part not in entries:
            entries[:] = [*entries[-15:], part]

    def _emit(
        self, branch: Branch | None, op: Any, key: str, part: str | None, **fields: Any
    ) -> None:
        cell = key if part is None else f"{key[:900]}#{part}"
        self._core.emit(self._channel, branch, op, key=cell, **fields)

    def _new_entry(self, element: str) -> str:
        """Equal elements are told apart by when they came."""
        return f"{element}-{time.time_ns():x}"

    def _part(self, part: object) -> str | None:
        return None if part is None else (self._digests.of(_bytes(part)) or "")[:16]

    def _digest(self, value: object) -> str | None:
        if type(value) is NoValue:
            return NOTHING if value is ABSENT else None
        data = _bytes(value)
        # A counter that was made and taken back holds 0, which Redis's commands take for nothing.
        return NOTHING if data == b"0" else self._digests.of(data)


def _is_retry(branch: Branch | None) -> bool:
    return branch is not None and any(each.retry_of for each in branch.lineage())


def _bytes(value: object) -> bytes:
    """As redis-py would send it."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    return (value if isinstance(value, str) else repr(value)).encode(errors="surrogateescape")
