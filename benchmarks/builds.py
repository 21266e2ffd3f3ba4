"""The builds of rollwatch that benchmarks compare. Each is compiled once, in the user's cache.

Both run in our own environment: put the tree on PYTHONPATH, and run `python -P -m monitor`.
"""

import atexit
import fcntl
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Callable
from functools import cache, partial
from hashlib import sha256
from pathlib import Path

from monitor.local.kafka_jars import cache_folder

BASELINE = "0e2d02c"  # release 0.2.0
TOP = Path(__file__).parents[1]


def baseline_tree() -> Path:
    """The whole tree of the baseline, with what its own build compiles."""

    def build(tree: Path) -> None:
        archive = subprocess.check_output(["git", "archive", BASELINE], cwd=TOP)
        subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
        _compile(tree, tree)

    return _cached(BASELINE, build)


@cache
def compiled_tree() -> Path:
    """A copy of this checkout's package, compiled as a wheel is. It lasts until we exit."""
    tree = Path(tempfile.mkdtemp(prefix="rollwatch-compiled-"))
    atexit.register(shutil.rmtree, tree)
    for name in ("monitor", "schemas"):
        shutil.copytree(TOP / name, tree / name, ignore=shutil.ignore_patterns("*.so"))
    binaries = _cached(_compilers_input(), partial(_compile, TOP))
    shutil.copytree(binaries, tree, dirs_exist_ok=True)
    return tree


def _compilers_input() -> str:
    """A hash of the compiled files, and of those whose types and constants they may use."""
    project = tomllib.loads((TOP / "pyproject.toml").read_text())
    hook = project["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["custom"]
    patterns = (*hook["include"], "monitor/engine/**/*.py", "monitor/model/*.py", "monitor/**/*.c")
    files = sorted({path for pattern in patterns for path in TOP.glob(pattern)})
    return sha256(repr((hook, [path.read_bytes() for path in files])).encode()).hexdigest()[:12]


def _cached(name: str, build: Callable[[Path], None]) -> Path:
    folder = cache_folder() / f"rollwatch-{name}-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            print(f"Compiling into {folder} (once)", file=sys.stderr)
            build(folder)
            (folder / "complete").touch()
    return folder


def _compile(source: Path, target: Path) -> None:
    """Builds the project's wheel, and puts its binaries in their places under `target`."""
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
        subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, source], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            binaries = [name for name in wheel.namelist() if name.endswith(".so")]
            if not any("engine" in name for name in binaries):
                raise RuntimeError(f"the engine did not compile: `pip wheel -v {source}` says why")
            wheel.extractall(target, binaries)


if __name__ == "__main__":  # so that both can be compiled ahead of a measurement
    baseline_tree()
    compiled_tree()
