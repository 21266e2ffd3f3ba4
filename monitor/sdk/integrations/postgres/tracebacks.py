"""A driver's errors must look as they do unwatched."""

import os
from types import TracebackType

_FOLDER = os.path.dirname(__file__)


def hide_our_frames(error: BaseException) -> None:
    """Call it just before a bare `raise`, which adds no frame again."""
    kept = []
    entry = error.__traceback__
    while entry is not None:
        if os.path.dirname(entry.tb_frame.f_code.co_filename) != _FOLDER:
            kept.append(entry)
        entry = entry.tb_next
    rest: TracebackType | None = None
    for entry in reversed(kept):
        rest = TracebackType(rest, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = rest
