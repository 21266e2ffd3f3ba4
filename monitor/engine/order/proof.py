"""What the order of an alert's evidence is worth."""

from itertools import combinations

from monitor.engine.order.stretch import MICROS, found_by
from monitor.engine.state.stamps import covers
from monitor.model.event import Event


def hangs_on_order(evidence: list[Event], effect: Event | None, clock_skew: float) -> bool:
    """Whether these events, in the order in which they were judged, might have come in another.

    A read that shows a loser's digest proves the damage, however it came about. A read of another
    digest makes up for a missing `before`, but not for an order that the values leave open.
    """
    if effect is not None and effect.op == "read" and effect.digest is not None:
        return effect.unordered
    if any(event.unordered for event in evidence):
        return True
    reads = [event for event in evidence if event.op == "read"]
    return not (reads and reads[-1].digest is not None) and any(
        _only_clocks_order(first, second, clock_skew * MICROS)
        for first, second in combinations(evidence, 2)
    )


def _only_clocks_order(first: Event, second: Event, skew: float) -> bool:
    if first.clock == second.clock or first.seq is None or second.seq is None:
        return False
    if second.seq - first.seq >= skew:
        return False
    if first.branch is not None and (first.run, first.branch) == (second.run, second.branch):
        return False
    if first.op not in ("write", "undo") or second.op not in ("read", "write", "undo"):
        return False
    found = found_by(second)
    shares_a_key = covers(first, second.key or second.prefix or "") or covers(
        second, first.key or first.prefix or ""
    )
    return found is None and shares_a_key
