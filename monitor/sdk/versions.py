"""An undo that takes out exactly one branch's writes, whoever has written since."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeVar

from monitor.sdk.draft import Draft
from monitor.sdk.errors import refusal
from monitor.sdk.ledger import Channel, Ledger
from monitor.sdk.store import Step, Store

if TYPE_CHECKING:
    from monitor.sdk.branch import Branch

Kept = TypeVar("Kept")


@dataclass(slots=True, eq=False)
class Version(Generic[Kept]):
    writer: "Branch | None"  # None once no rollback can take it out
    digest: str | None
    place: int
    kept: Kept  # what it takes to put this value back


class VersionedStore(Store, Generic[Kept]):
    """Keeps the writes to a key, oldest first, from the last settled one on.

    Keys are in the form that events give them. A branch's notes are the keys that it wrote.
    """

    def __init__(self, ledger: Ledger, channel: Channel) -> None:
        super().__init__(ledger, channel)
        self._versions: dict[str, list[Version[Kept]]] = {}

    def _put_back(self, key: str, version: Version[Kept]) -> str | None:
        """Returns the digest of what the store holds afterwards."""
        raise NotImplementedError

    def _refuse_zombie(self, branch: "Branch", key: str) -> None:
        with self._ledger.lock:
            draft = Draft(self._ledger)
            draft.add(self._channel, branch, "write", key=key)
            alerts = [alert for alert in draft.alerts() if alert.rule == "zombie_write"]
        if alerts:
            raise refusal(f"Refused a write by {branch.name!r}.", alerts)

    def _wrote(
        self,
        branch: "Branch | None",
        key: str,
        old: tuple[str | None, Kept],
        new: tuple[str | None, Kept],
    ) -> None:
        """Report a write, and keep what undoes it. `old` and `new` are a digest and its value."""
        place = self._ledger.emit(
            self._channel, branch, "write", key=key, digest=new[0], before=old[0]
        )
        if branch is None or branch.decided:
            self._versions.pop(key, None)
            return
        branch.stores.setdefault(self, {})[key] = place
        stack = self._versions.get(key)
        if stack is None or stack[-1].digest != old[0]:
            stack = self._versions[key] = [Version(None, old[0], 0, old[1])]
        elif stack[-1].writer is branch:
            stack.pop()
        else:
            stack[-1].kept = old[1]
        stack.append(Version(branch, new[0], place, new[1]))

    def steps(self, losers: Collection["Branch"]) -> Iterator[Step]:
        written = {
            (key, each): place
            for each in losers
            for key, place in each.stores.get(self, {}).items()
        }
        for key in dict.fromkeys(key for key, _ in written):
            stack = self._versions.get(key, [])
            on_top = True
            for height in range(len(stack) - 1, 0, -1):
                version = stack[height]
                if version.writer is None or version.writer not in losers:
                    on_top = False
                    continue
                written.pop((key, version.writer), None)
                # Without a digest, an undo says that the value on top is another's, and stays.
                digest = stack[height - 1].digest if on_top else None
                yield self._step(version.writer, key, version.place, digest, version)
        for (key, branch), place in written.items():  # since covered by a write that is final
            yield self._step(branch, key, place, None, None)

    def _step(
        self,
        branch: "Branch",
        key: str,
        place: int,
        digest: str | None,
        version: Version[Kept] | None,
    ) -> Step:
        apply = partial(self._take_out, branch, key, version)
        return Step(place, self._channel, branch, "undo", {"key": key, "digest": digest}, apply)

    def _take_out(self, branch: "Branch", key: str, version: Version[Kept] | None) -> None:
        with self._ledger.lock:
            stack, digest = self._versions.get(key, []), None
            if version is not None and version in stack:
                if version is stack[-1]:
                    digest = self._put_back(key, stack[-2])
                stack.remove(version)
                if len(stack) == 1:
                    del self._versions[key]
            if not any(each.writer is branch for each in stack):
                branch.stores[self].pop(key, None)
            self._ledger.emit(self._channel, branch, "undo", key=key, digest=digest)

    def release(self, branch: "Branch") -> None:
        for key in branch.stores[self]:
            stack = self._versions.get(key, [])
            for height in range(len(stack) - 1, 0, -1):
                if stack[height].writer is branch:
                    stack[height].writer = None
                    del stack[:height]
                    break
            if len(stack) == 1:
                del self._versions[key]
