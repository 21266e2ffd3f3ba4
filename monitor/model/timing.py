"""How long the engine waits and remembers, in seconds of log time."""

from typing import NamedTuple


class Timing(NamedTuple):
    reorder_wait: float = 1.0
    ancestor_wait: float = 30.0
    branch_timeout: float = 3600.0
    retention: float = 900.0
    residue_retention: float = 7 * 86400.0
    clock_skew: float = 0.1  # how far apart the clocks of two sources may be
    hears_others: bool = True  # false in the guard, which no other process's events reach
    effect_wait: float = 30.0
    effect_retention: float = 86400.0
