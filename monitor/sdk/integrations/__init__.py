"""The libraries that `rollwatch run` attaches to.

An integration is a file or a folder here that defines `INTEGRATION`. It has the name under which
its library is imported, with `_` for a dot, as `google_adk` has. It is loaded only when the
application imports that library, so there is no list to add it to.
"""

import os
from collections.abc import Callable, Mapping
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

Attach = Callable[[ModuleType], None]


class Integration(NamedTuple):
    name: str  # of the distribution, as pip knows it
    versions: tuple[str, str] | None  # the oldest, and the first too new; None for Python's own
    tells: str  # what it reports, for the table in the docs
    # Each function is called with its module, once the application has imported that.
    on_import: Mapping[str, Attach]


def file_names() -> set[str]:
    """Some of these hold shared code, and no integration."""
    entries = os.listdir(os.path.dirname(__file__))
    return {each.partition(".")[0] for each in entries if each[0] not in "._"}


def load(file_name: str) -> Integration | None:
    return getattr(import_module(f"{__name__}.{file_name}"), "INTEGRATION", None)


def all_integrations() -> list[Integration]:
    """It imports none of their libraries."""
    found = filter(None, map(load, file_names()))
    return sorted(found, key=lambda each: each.name)


def attach_in(file: str) -> Attach:
    """The `attach` of a file under this folder, for one that imports its library at the top."""
    return lambda module: import_module(f"{__name__}.{file}").attach(module)
