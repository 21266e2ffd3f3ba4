"""Loads rollwatch under another name, for an application that has a `monitor` of its own.

This file is run by its path, and imports nothing of the package.
"""

import builtins
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from types import ModuleType
from typing import Any

USUAL, RENAMED = "monitor", "_rollwatch"
_PACKAGE = os.path.abspath(os.path.join(__file__, "..", "..", ".."))


def load_renamed() -> str:
    sys.meta_path.insert(0, _Finder())
    return RENAMED


def _renamed(name: str) -> str:
    return RENAMED + name[len(USUAL) :] if name.partition(".")[0] == USUAL else name


def _import(
    name: str, scope: Any = None, inner: Any = None, names: Any = (), level: int = 0
) -> Any:
    return builtins.__import__(name if level else _renamed(name), scope, inner, names, level)


class _Renaming(SourceFileLoader):
    """In a module that this loads, `import monitor` gives rollwatch."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        super().exec_module(module)


class _SameModule:
    """The application imports rollwatch after all, and must get the one that is at work."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_renamed(module.__name__))


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if top == USUAL and self._means_rollwatch():
            return ModuleSpec(name, _SameModule())  # type: ignore[arg-type]
        if top != RENAMED:
            return None
        if name == RENAMED:
            spec = spec_from_file_location(name, os.path.join(_PACKAGE, "__init__.py"))
        else:
            spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin and type(spec.loader) is SourceFileLoader:
            spec.loader = _Renaming(name, spec.origin)
        return spec

    def _means_rollwatch(self) -> bool:
        if USUAL in sys.modules:
            return sys.modules[USUAL] is sys.modules.get(RENAMED)
        found = PathFinder.find_spec(USUAL)
        origin = found.origin if found else None
        return origin is not None and os.path.samefile(os.path.dirname(origin), _PACKAGE)
