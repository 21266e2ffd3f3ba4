"""Notices a change in place: whoever holds a store's mutable value can write without telling."""

import pickle
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from monitor.sdk.report.digests import IMMUTABLE, Digests
from monitor.sdk.tree import BranchState


class Kept(Struct, frozen=True):
    """A value as it was, under the store's own key."""

    key: Any
    value: Any
    digest: str | None
    copy: bytes | None = None  # pickled, in case `value` is changed in place

    def frozen(self) -> "Kept":
        if type(self.value) in IMMUTABLE or self.copy is not None:
            return self
        return Kept(self.key, self.value, self.digest, _pickled(self.value))

    def with_value(self, value: Any) -> "Kept":
        """The same state, in an object that may be another."""
        return self if value is self.value else Kept(self.key, value, self.digest, self.copy)

    def describes(self, value: Any) -> bool:
        """Whether `value` is the very object, unchanged. That is quicker to tell than its digest.

        False may only mean that this cannot tell.
        """
        if value is not self.value:
            return False
        return type(value) in IMMUTABLE or (self.copy is not None and _pickled(value) == self.copy)

    def original(self, digests: Digests) -> Any:
        """The very object, unless it has changed since."""
        if self.copy is None or self.describes(self.value) or digests.of(self.value) == self.digest:
            return self.value
        return pickle.loads(self.copy)


def _pickled(value: object) -> bytes | None:
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:  # the value's own methods run here, and may raise anything
        return None


class _Loan(Struct):
    kept: Kept
    borrowers: dict[BranchState | None, None]  # the latest last


class Loans:
    """The mutable values that branches have in their hands. The core's lock covers it."""

    def __init__(self, wrote: Callable[[BranchState | None, str, Kept, Kept], None]) -> None:
        self._wrote = wrote
        self._loans: dict[str, _Loan] = {}
        self._borrowed: dict[BranchState, set[str]] = {}
        self.contested: set[str] = set()  # lent to more than one

    def lend(self, branch: BranchState | None, name: str, found: Kept) -> None:
        if branch is not None and branch.decided:
            branch = None
        if (loan := self._loans.get(name)) is None:
            if branch is None or found.digest is None:
                return
            loan = self._loans[name] = _Loan(found.frozen(), {})
        else:
            loan.kept = loan.kept.with_value(found.value)  # the store may hand out copies
        loan.borrowers.pop(branch, None)
        loan.borrowers[branch] = None
        if len(loan.borrowers) > 1:
            self.contested.add(name)
        if branch is not None:
            self._borrowed.setdefault(branch, set()).add(name)

    def look(self, name: str, found: Kept, suspect: BranchState | None = None) -> Kept:
        """Report any change in place that `found` shows. Returns it, with a copy if one is kept."""
        if (loan := self._loans.get(name)) is None:
            return found
        if loan.kept.digest != found.digest:
            if loan.kept.value is not found.value or found.digest is None:
                del self._loans[name]
                return found
            known = suspect is not None and suspect in loan.borrowers
            old, loan.kept = loan.kept, found.frozen()
            self._wrote(suspect if known else next(reversed(loan.borrowers)), name, old, loan.kept)
        return loan.kept.with_value(found.value)

    def kept(self, name: str) -> Kept | None:
        """The value as it was last seen, if a branch holds it."""
        loan = self._loans.get(name)
        return None if loan is None else loan.kept

    def lent(
        self, branch: BranchState | None = None, only_contested: bool = False
    ) -> list[tuple[str, Any]]:
        """The name and the key of what `branch` holds, or of what anyone does."""
        if branch is None:
            return [(name, loan.kept.key) for name, loan in self._loans.items()]
        if not (names := self._borrowed.get(branch)):
            return []
        found = []
        for name in names & self.contested if only_contested else names:
            if (loan := self._loans.get(name)) is not None and branch in loan.borrowers:
                found.append((name, loan.kept.key))
        return found

    def cancel(self, name: str) -> None:
        """The key holds another object now."""
        self._loans.pop(name, None)

    def release(self, branch: BranchState) -> None:
        for name in self._borrowed.pop(branch, ()):
            if (loan := self._loans.get(name)) is not None:
                loan.borrowers.pop(branch, None)
                if not any(loan.borrowers):
                    del self._loans[name]
            if loan is None or len(loan.borrowers) < 2:
                self.contested.discard(name)
