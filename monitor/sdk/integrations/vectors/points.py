"""What a call to a vector store is about."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Points = dict[str, object]
"""The contents of points by id, without their vectors. A content may be ABSENT or UNKNOWN."""


class Write(NamedTuple):
    ids: Sequence[Any] | None  # None if they cannot be told
    filters: Sequence[Any] = ()  # that choose more points
    deletes: bool = False
    merges: bool = False  # it keeps a part of what a point held
    is_prompt: bool = True  # the store has applied it when the call returns
