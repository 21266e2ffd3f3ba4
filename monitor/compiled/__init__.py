"""The engine's busiest modules, compiled from their own source where the build had a compiler.

Each is named by a checksum of that source, so a module that has been edited since runs as Python.
The build reads this file too, before anything is installed, so it needs nothing installed.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from zlib import crc32

FOLDER = Path(__file__).parent

# Compiled code lets go of the GIL only when it calls Python. So partition/work.py, which is called
# for each run of events, is not among them.
_IN_THE_ENGINE = {
    "": ("engine", "signals", "timers"),
    "apply.": ("branches", "read_write", "rollbacks", "undos"),
    "order.": ("screen",),
    "partition.": ("buffer", "clocks", "dedup", "partition", "reorder", "sources"),
    "rules.": ("effects", "generations", "leftovers", "logs", "namesakes", "unheard"),
    "state.": ("indexes", "lineage", "namespace", "registry", "versions"),
    "store.": ("archive", "marks", "needs", "packing", "resident", "tables"),
}
MODULES = [f"monitor.engine.{at}{name}" for at, names in _IN_THE_ENGINE.items() for name in names]


def source_of(module: str) -> Path:
    return FOLDER.parents[1].joinpath(*module.split(".")).with_suffix(".py")


def binary_of(module: str) -> Path:
    return FOLDER / f"{module}.{crc32(source_of(module).read_bytes()):08x}{EXTENSION_SUFFIXES[0]}"


class _Finder:
    @staticmethod
    def find_spec(
        module: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if module in MODULES and (binary := binary_of(module)).exists():
            return spec_from_file_location(module, binary)
        return None


def prefer() -> None:
    """Call it before the engine is imported. The SDK never does: its process is someone else's."""
    sys.meta_path.insert(0, _Finder)


def in_use() -> int:
    """How many of `MODULES` run compiled."""
    files = (getattr(sys.modules.get(module), "__file__", "") for module in MODULES)
    return sum(file.endswith(EXTENSION_SUFFIXES[0]) for file in files)
