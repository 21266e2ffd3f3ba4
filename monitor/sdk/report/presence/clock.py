"""The clock that stamps this process's events."""

import time


class SteadyClock:
    """Microseconds. It starts at the time of day, and does not follow if that is then stepped.

    The worker measures its offset. A step would look like a stall, or hide inside one.
    """

    def __init__(self) -> None:
        self._start = int(time.time() * 1e6) - time.monotonic_ns() // 1000

    def now(self) -> int:
        return self._start + time.monotonic_ns() // 1000

    def after(self, stamp: int) -> int:
        """It skips ahead if it must, as when a branch comes from a host whose clock is ahead."""
        now = self.now()
        if now > stamp:
            return now
        self._start += stamp - now
        return stamp + 1
