"""For an application with a module that is named like a standard one, such as `statistics`.

Our late imports would run that module, and our early ones would hide it from the application.
"""

import os
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_STANDARD = os.path.dirname(os.__file__)
_LOADED_LATE = (".outlets", ".deeds", "...present.terminal", "importlib.metadata")


def start_beside(folders: Iterable[str], preloaded: set[str]) -> None:
    """`folders` may join the path. `preloaded` are the modules that Python had without us."""
    ahead = sys.path[: sys.path.index(_STANDARD)] if _STANDARD in sys.path else []
    shadowed = {name for folder in {*folders, *ahead} for name in _shadowed_in(folder)}
    if shadowed := shadowed - preloaded:
        path = list(sys.path)
        sys.path[:] = [*path[len(ahead) :], *ahead]
        try:
            streaming = ["..report.streaming"] if os.environ.get("ROLLWATCH_KAFKA") else []
            for name in (*_LOADED_LATE, *streaming):
                import_module(name, __package__)
        finally:
            sys.path[:] = path
            sys.meta_path.insert(0, _SetAside(shadowed))
    import_module(".process", __package__).start()


def _shadowed_in(folder: str) -> list[str]:
    try:
        names = {entry.removesuffix(".py") for entry in os.listdir(folder or ".")}
    except OSError:
        return []
    return [
        name
        for name in names & sys.stdlib_module_names
        if any(os.path.isfile(os.path.join(folder, name + end)) for end in (".py", "/__init__.py"))
    ]


class _SetAside:
    """Keeps the standard modules out of sight, until an import turns out to mean one of them."""

    def __init__(self, names: set[str]) -> None:
        specs = (getattr(sys.modules.get(name), "__spec__", None) for name in names)
        self._files = {spec.name: spec.origin for spec in specs if spec and spec.has_location}
        ours = [name for name in sys.modules if name.partition(".")[0] in self._files]
        self._modules = {name: sys.modules.pop(name) for name in ours}

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self._files:
            return None
        found = PathFinder.find_spec(name)
        if found is None or found.origin != self._files[name]:
            return None
        # A second copy would have a state of its own, such as other loggers.
        found.loader = self  # type: ignore[assignment]
        return found

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        del self._files[module.__name__]
        for name, kept in self._modules.items():
            if name.partition(".")[0] == module.__name__:
                sys.modules[name] = kept
