"""What stamps prove. A `seq` with a `source` is microseconds on that process's own clock."""

from typing import Final

from monitor.model.event import Event

MICROS: Final = 1_000_000


def apart(first: Event, second: Event) -> float | None:
    """Seconds from one stamp to the other, or None if their order needs no clock."""
    if first.clock is None or second.clock is None or first.seq is None or second.seq is None:
        return None
    if first.branch is not None and (first.run, first.branch) == (second.run, second.branch):
        return None
    return (second.seq - first.seq) / MICROS


def raced(first: Event, second: Event, skew: float) -> bool:
    """Whether two processes stamped these too close together to tell which came first."""
    seconds = apart(first, second)
    return seconds is not None and first.clock != second.clock and abs(seconds) < skew


def follows(later: Event, earlier: Event, margin: float) -> bool:
    """Whether an event that was judged later surely was, even if it came from another thread."""
    seconds = apart(earlier, later)
    return seconds is None or seconds >= margin


def covers(rollback: Event, key: str) -> bool:
    return key.startswith(rollback.prefix or "") if rollback.key is None else key == rollback.key
