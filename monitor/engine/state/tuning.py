"""Where the engine switches from one way of working to another."""

from typing import NamedTuple


class Tuning(NamedTuple):
    recent: int = 64  # a checkpoint is old after this many moments
    few_branches: int = 16  # the writes of a larger subtree are found by key, and not by branch
    segment_moments: int = 24  # a namespace is archived after at least this many moments
    moments_for_a_row: int = 4  # and after this many more for each row that was left last time
    wait_for_a_run: int = 64  # the moments that archiving waits for a run to end
    least_memory: int = 2**18  # nothing is evicted from a namespace for taking this many bytes
    least_stored: int = 2**16  # the same in the store
    most_rows_to_read: int = 200_000  # from segments, for one event, which holds up all the others
