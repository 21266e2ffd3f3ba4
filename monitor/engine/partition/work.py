"""A limit on the processor time that one namespace may take from its neighbours.

This module is not compiled. Compiled code lets other threads run only when it calls Python, and
`Work.start` is called for each run of events.
"""

from collections.abc import Callable
from typing import Final

from msgspec import Struct

SLOW: Final = 0.005  # seconds; only an event that takes longer is charged
_READ_EVERY: Final = 0.02
_MOST_DEBT: Final = 10.0
_FOR_EACH_EVENT: Final = 0.0005
_FOR_EACH_SECOND: Final = 0.1


class _Account(Struct):
    debt: float
    events: int
    time: float


class Work:
    """Time on the wall is cheap to read, and picks the slow events. A worker that was paused or
    had to wait is not at fault, so they are charged at most the processor time that has passed."""

    __slots__ = ("_accounts", "_processor", "_read_again_at", "_read_at", "wall")

    def __init__(self, wall: Callable[[], float], processor: Callable[[], float]) -> None:
        self.wall, self._processor = wall, processor
        self._read_at = self._read_again_at = 0.0
        self._accounts: dict[str, _Account] = {}

    def start(self) -> float:
        if (now := self.wall()) >= self._read_again_at:
            self._read_at, self._read_again_at = self._processor(), now + _READ_EVERY
        return now

    def overdraws(self, namespace: str, seconds: float, events: int, now: float) -> bool:
        """Charges a slow event. `events` is how many the namespace has had in all."""
        before, self._read_at = self._read_at, self._processor()
        account = self._accounts.setdefault(namespace, _Account(0.0, events, now))
        earned = (events - account.events) * _FOR_EACH_EVENT
        earned += (now - account.time) * _FOR_EACH_SECOND
        account.debt = max(account.debt - earned, 0) + min(seconds, self._read_at - before)
        account.events, account.time = events, now
        if account.debt <= _MOST_DEBT:
            return False
        del self._accounts[namespace]
        return True

    def forgive(self, now: float) -> None:
        paid_by = now - _MOST_DEBT / _FOR_EACH_SECOND
        self._accounts = {n: each for n, each in self._accounts.items() if each.time > paid_by}
