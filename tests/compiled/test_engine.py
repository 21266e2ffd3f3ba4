"""The worker's compiled engine is held to the same tests as its source."""

import shutil
import subprocess
import sys
from pathlib import Path

from monitor import compiled

ROOT = Path(__file__).parents[2]
COUNT = "import monitor.engine.partition.partition; from monitor import compiled as c; "
COUNT += "print(c.in_use())"


def run(*arguments, cwd=ROOT):
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def test_the_engines_tests_pass_on_it():
    folders = ("tests/engine", "tests/store", "tests/order", "tests/fleet/test_sources.py")
    own_workers = "--ignore=tests/order/test_real_races.py"  # which are compiled already
    run(
        "-m",
        "pytest",
        "-qx",
        "-pno:cacheprovider",
        "-ptests.compiled.plugin",
        own_workers,
        *folders,
    )


def test_a_module_that_was_edited_runs_from_its_source(tmp_path):
    shutil.copytree(ROOT / "monitor", tmp_path / "monitor")
    count = f"from monitor import compiled; compiled.prefer(); {COUNT}"
    assert int(run("-c", count, cwd=tmp_path)) == len(compiled.MODULES)
    with (tmp_path / "monitor/engine/apply/undos.py").open("a") as source:
        source.write("# edited\n")
    assert int(run("-c", count, cwd=tmp_path)) == len(compiled.MODULES) - 1


def test_the_sdk_runs_from_the_source():
    assert int(run("-c", f"import monitor; monitor.Watch; {COUNT}")) == 0


def test_the_worker_takes_all_that_is_compiled():
    parse = "from monitor.cli.main import parse; parse(['worker'])"
    assert int(run("-c", f"{parse}; {COUNT}")) == len(compiled.MODULES)
