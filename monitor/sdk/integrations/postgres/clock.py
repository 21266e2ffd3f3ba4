"""The database's clock, as a client can know it with no round trip of its own.

Each notice was stamped between the sending of its statement and its own arrival. That bounds the
offset of the server's clock from ours, and the bounds widen as the clocks may drift.
"""

from time import monotonic_ns

_DRIFT = 10_000  # two clocks may part by one microsecond in so many
_STEP = 50_000  # microseconds; a smaller surprise is only a clock being slewed


def now() -> int:
    return monotonic_ns() // 1000


class ServerClock:
    def __init__(self) -> None:
        self._bounds = (-(2**62), 2**62, 0)  # the least and the greatest offset, and as of when

    def learn(self, sent: int, stamp: int, received: int) -> bool:
        """Whether the stamp fits what was known. If not, one of the clocks has been set."""
        least, greatest, then = self._bounds
        drift = abs(received - then) // _DRIFT
        least, greatest = max(least - drift, stamp - received), min(greatest + drift, stamp - sent)
        misfit = least - greatest
        if misfit > 0:
            least, greatest = stamp - received, stamp - sent
        self._bounds = least, greatest, received
        return misfit < _STEP

    def earliest(self, moment: int) -> int:
        least, _, then = self._bounds
        return moment + least - abs(moment - then) // _DRIFT

    def latest(self, moment: int) -> int:
        _, greatest, then = self._bounds
        return moment + greatest + abs(moment - then) // _DRIFT
