"""What the attempts at a node wrote to a Store, for their retry or error handler to go on from."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from monitor.sdk.attempts import Attempt


class Wrote(NamedTuple):
    before: str | None  # what the key held before the attempt's first write
    digest: str | None  # of its last
    if_absent: bool  # it had looked, and found nothing


class Retries:
    """The core's lock covers it."""

    def __init__(self) -> None:
        self._wrote: WeakKeyDictionary[Attempt, dict[str, Wrote]] = WeakKeyDictionary()
        self._absent: WeakKeyDictionary[Attempt, set[str]] = WeakKeyDictionary()

    def found_absent(self, attempt: Attempt, key: str) -> None:
        self._absent.setdefault(attempt, set()).add(key)

    def wrote(self, attempt: Attempt, key: str, before: str | None, digest: str | None) -> None:
        writes = self._wrote.setdefault(attempt, {})
        first = writes.get(key) or Wrote(before, digest, key in self._absent.get(attempt, ()))
        writes[key] = first._replace(digest=digest)

    def undone(self, attempt: Attempt, key: str) -> None:
        self._wrote.get(attempt, {}).pop(key, None)

    def inherited(self, attempt: Attempt, key: str, digest: str | None) -> Wrote | None:
        """The write of an earlier attempt that this one has just found."""
        earlier = self._earlier(attempt, key)
        return earlier[-1][1] if earlier and earlier[-1][1].digest == digest else None

    def compensated(self, handler: Attempt, key: str, digest: str | None) -> Attempt | None:
        """The failed attempt whose write this error handler undoes by putting that value."""
        earlier = self._earlier(handler, key) if handler.task.handles_error else []
        is_old_value = earlier and digest is not None and earlier[0][1].before == digest
        return earlier[-1][0] if is_old_value else None

    def _earlier(self, attempt: Attempt, key: str) -> list[tuple[Attempt, Wrote]]:
        """Earlier attempts' writes no longer count once this attempt has written the key itself."""
        if key in self._wrote.get(attempt, ()):
            return []
        writes = ((each, self._wrote.get(each, {}).get(key)) for each in attempt.earlier)
        return [(each, wrote) for each, wrote in writes if wrote]
