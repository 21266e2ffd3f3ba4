"""An undo that takes out exactly one branch's writes, whoever has written since."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from functools import partial
from operator import itemgetter

from msgspec import Struct

from monitor.sdk.adapters.base import Adapter
from monitor.sdk.adapters.loans import Kept
from monitor.sdk.tree import BranchState, Report, Step

_PLACE = itemgetter(0)


class Version(Struct, eq=False):
    writer: BranchState | None  # None once no rollback can take it out
    kept: Kept


class VersionedAdapter(Adapter):
    """Keeps the writes to a key, oldest first, from the last settled one on.

    A `name` is a key in the form that events give it. A branch's notes are the names it wrote.
    """

    is_atomic = True  # whether a key cannot change between a look at it and a write

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.versions: dict[str, list[Version]] = {}

    def put_back(self, name: str, old: Kept) -> str | None:
        """Returns the digest of what the store holds afterwards."""
        raise NotImplementedError

    def key_lock(self, name: str) -> AbstractContextManager[object]:
        """What keeps this process's writers off a key while it is put back."""
        return self.core.lock

    def wrote(self, branch: BranchState | None, name: str, old: Kept, new: Kept) -> None:
        """Report a write, and keep what undoes it. Call it under the core's lock."""
        if branch is not None and branch.claims is not None:
            branch.claims.compare(self.name, name, old.original(self.digests), new.value)
        before = old.digest if self.is_atomic else None
        place = self.core.emit(
            self.channel, branch, "write", key=name, digest=new.digest, before=before
        )
        if branch is None or branch.decided:
            self.versions.pop(name, None)
            return
        self.enlist(branch)[name] = place
        stack = self.versions.get(name)
        if stack is None or stack[-1].kept.digest != old.digest:
            stack = self.versions[name] = [Version(None, old)]
        elif stack[-1].writer is branch:
            stack.pop()
        else:
            stack[-1].kept = old
        stack.append(Version(branch, new))

    def steps(self, losers: Collection[BranchState]) -> Iterator[Step]:
        """One for each key, which goes straight to the newest value that is not a loser's."""
        writes: list[tuple[int, str, BranchState]] = []
        for branch in losers:
            for name, place in branch.notes.get(self, {}).items():
                writes.append((place, name, branch))
        writes.sort(key=_PLACE, reverse=True)
        writers: dict[str, tuple[int, list[BranchState]]] = {}  # the newest first
        for place, name, branch in writes:
            writers.setdefault(name, (place, []))[1].append(branch)
        for name, (place, branches) in writers.items():
            old = self._uncovered(name, losers)
            events = self._undos(name, branches, old.digest if old else None)
            yield Step(place, self.channel, events, partial(self._take_out, name, branches))

    def _uncovered(self, name: str, losers: Collection[BranchState]) -> Kept | None:
        """None if the value on top is another's, and stays."""
        stack = self.versions.get(name)
        if stack is None or stack[-1].writer not in losers:
            return None
        height = len(stack) - 2
        while stack[height].writer in losers:  # the bottom one has no writer
            height -= 1
        return stack[height].kept

    def _take_out(self, name: str, branches: list[BranchState]) -> None:
        losers = set(branches)
        with self.key_lock(name):
            with self.core.lock:
                old = self._uncovered(name, losers)
            digest = self.put_back(name, old) if old else None
            with self.core.lock:
                undos = self._undos(name, branches, digest)
                stack = [each for each in self.versions.pop(name, ()) if each.writer not in losers]
                if len(stack) > 1:
                    self.versions[name] = stack
                for branch, op, fields in undos:
                    branch.notes.get(self, {}).pop(name, None)
                    self.core.emit(self.channel, branch, op, **fields)

    def _undos(self, name: str, branches: list[BranchState], digest: str | None) -> list[Report]:
        """They are one act, so only the first has a `before`, and only the last a digest.

        Without a digest, an undo says "exactly my writes, and no others".
        """
        undos: list[Report] = []
        for branch in branches:
            undos.append((branch, "undo", {"key": name}))
        if self.is_atomic and (stack := self.versions.get(name)):
            undos[0][2]["before"] = stack[-1].kept.digest
        undos[-1][2]["digest"] = digest
        return undos

    def release(self, branch: BranchState) -> None:
        for name in branch.notes[self]:
            if (stack := self.versions.get(name)) is None:
                continue
            height = len(stack) - 1
            while height and stack[height].writer is not branch:
                height -= 1
            if height == len(stack) - 1:
                del self.versions[name]
            else:
                stack[height].writer = None
                del stack[:height]
