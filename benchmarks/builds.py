"""The builds of rollwatch that benchmarks compare. Each is made once, in the user's cache."""

import fcntl
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from monitor.local.kafka_jars import cache_folder

BASELINE = "0e2d02c"  # release 0.2.0
TOP = Path(__file__).parents[1]


def baseline_tree() -> Path:
    """The whole tree of the baseline, with what its own build compiles.

    It runs in our environment: put it on PYTHONPATH, and start in a folder other than ours.
    """
    tree = cache_folder() / f"rollwatch-{BASELINE}-{sys.implementation.cache_tag}"
    tree.mkdir(parents=True, exist_ok=True)
    with (tree / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (tree / "complete").exists():
            archive = subprocess.check_output(["git", "archive", BASELINE], cwd=TOP)
            subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
            _build_in_place(tree)
            (tree / "complete").touch()
    return tree


def _build_in_place(tree: Path) -> None:
    print(f"Building {tree} (once)", file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "-q", "--disable-pip-version-check"]
        subprocess.run([*pip, "wheel", "--no-deps", "-w", folder, tree], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            binaries = [name for name in wheel.namelist() if name.endswith(".so")]
            if not binaries:
                raise RuntimeError("nothing was compiled: the benchmarks need a C compiler")
            wheel.extractall(tree, binaries)
