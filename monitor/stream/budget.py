"""Shares a worker's memory budget among its partitions."""

from collections.abc import Iterable


def fair_limit(weights: Iterable[int], budget: int) -> int:
    """The highest limit on each that brings the sum within budget: the heaviest give way first."""
    remaining = sorted(weights, reverse=True)
    while len(remaining) > 1 and remaining[-1] * len(remaining) <= budget:
        budget -= remaining.pop()
    return budget // len(remaining)
