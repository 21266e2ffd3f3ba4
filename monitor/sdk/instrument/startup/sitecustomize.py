"""Python loads this first, in each process that has this folder on its PYTHONPATH.

That may be any Python, however old, and with or without rollwatch.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_MOST_FOLDERS = 200


def _likely_folders() -> "list[str]":
    """Python adds the application's folder to the path later, and the application may add more."""
    script = os.path.dirname(os.path.realpath(sys.argv[0]))
    return [script, ".", *(word.rpartition("=")[2] for word in sys.argv[1:_MOST_FOLDERS])]


def _has_another_monitor() -> bool:
    script, _, *named = _likely_folders()
    for folder in {*sys.path, *named, *_with_subfolders(script), *_with_subfolders(".")}:
        place = os.path.join(folder, "monitor")
        if os.path.isfile(place + ".py"):
            return True
        is_package = os.path.isfile(os.path.join(place, "__init__.py"))
        if is_package and not os.path.isdir(os.path.join(place, "sdk", "instrument")):
            return True
    return False


def _with_subfolders(folder: str) -> "list[str]":
    try:
        with os.scandir(folder) as entries:
            first = zip(range(_MOST_FOLDERS), entries)  # noqa: B905
            return [folder, *(entry.path for _, entry in first if entry.is_dir())]
    except OSError:
        return [folder]


def _watch() -> None:
    preloaded = set(sys.modules)
    try:
        from importlib import import_module
        from importlib.machinery import PathFinder

        if sys.version_info < (3, 11) or not PathFinder.find_spec("msgspec"):
            raise ImportError("rollwatch is not installed for " + sys.executable)
        package = "monitor"
        if _has_another_monitor():
            from importlib.util import module_from_spec

            spec = PathFinder.find_spec("renamed", [os.path.dirname(_HERE)])
            assert spec and spec.loader
            renamed = module_from_spec(spec)
            spec.loader.exec_module(renamed)
            package = renamed.load_renamed()
        shadowing = import_module(package + ".sdk.instrument.shadowing")
        shadowing.start_beside(_likely_folders(), preloaded)
    except Exception as error:
        if "_ROLLWATCH_FAMILY" not in os.environ:  # a parent may be reading a child's stderr
            os.write(2, ("rollwatch: this process is not watched: " + str(error) + "\n").encode())


def _load_the_usual_one() -> None:
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
try:
    _load_the_usual_one()
finally:
    _watch()
