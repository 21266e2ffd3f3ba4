"""Where the engine switches from one way of working to another. None of these changes a verdict."""

from typing import NamedTuple


class Tuning(NamedTuple):
    recent: int = 64  # a checkpoint is old after this many moments
    few_branches: int = 16  # the writes of a larger subtree are found by key, and not by branch
