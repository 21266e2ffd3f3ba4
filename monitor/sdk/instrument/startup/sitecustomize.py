"""Python loads this first, in each process that has this folder on its PYTHONPATH.

That may be any Python, however old, and with or without rollwatch.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _has_another_monitor() -> bool:
    """Python adds the application's own folder to the path only after this has run."""
    script = os.path.realpath(sys.argv[0]) if getattr(sys, "argv", None) else ""
    for folder in [os.path.dirname(script), os.getcwd(), *sys.path]:
        place = os.path.join(folder, "monitor")
        if os.path.isfile(place + ".py"):
            return True
        if os.path.isfile(os.path.join(place, "__init__.py")):
            return not os.path.isdir(os.path.join(place, "sdk", "instrument"))
    return False


def _watch() -> None:
    try:
        if _has_another_monitor():
            raise ImportError("the application has a module of its own named monitor")
        from monitor.sdk.instrument.process import start

        start()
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
