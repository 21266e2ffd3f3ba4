"""The libraries that `rollwatch run` attaches to. Each folder here lists its own likewise."""

from typing import NamedTuple


class Integration(NamedTuple):
    name: str  # of the distribution, as pip knows it
    module: str  # whose import attaches it; not a namespace package
    file: str  # beside the list, with a function `attach(module)`
    versions: tuple[str, str] | None  # the oldest, and the first too new; None for Python's own


INTEGRATIONS: tuple[Integration, ...] = ()
