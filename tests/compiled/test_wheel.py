"""The compiled wheel is held to the same tests as its source.

Compiled code checks annotations as it runs, so a wrong one shows here and nowhere else.
"""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import Process, Worker

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCES = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["hooks"]["custom"]["include"]
SUITES = {
    "the codec": ["tests/codec", "-m", "not chaos"],
    # test_growth.py counts the lines that the interpreter runs.
    "the engine": ["tests/engine", "tests/store", "--ignore=tests/engine/test_growth.py"],
    "ordering": [f"tests/order/test_{name}.py" for name in ("partition", "skewed_oracle")],
    "effects": [f"tests/effects/test_{name}.py" for name in ("noise", "verdicts", "waiting")],
    "its other users": ["tests/sdk/test_guard.py", "tests/trace", "-k", "not test_kafka"],
}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    """A folder with the wheel's package in the place of the checkout's."""
    folder = tmp_path_factory.mktemp("compiled")
    build = ["wheel", "-q", "--no-deps", "--no-index", "--no-build-isolation", "-w", folder, ROOT]
    unoptimised = os.environ | {"MYPYC_OPT_LEVEL": "0"}  # in a fifth of the time
    subprocess.run([sys.executable, "-m", "pip", *build], env=unoptimised, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if ".dist-info" not in name])
    for name in ("tests", "benchmarks", "docs", "examples", "schemas"):
        shutil.copytree(ROOT / name, folder / name)
    shutil.copy(ROOT / "pyproject.toml", folder)
    return folder


@pytest.mark.parametrize("source", SOURCES)
def test_no_compiled_module_declares_a_struct(source):
    """mypyc would drop its options and its types, and so change what is stored."""
    nodes = ast.walk(ast.parse((ROOT / source).read_text()))
    bases = [ast.unparse(b) for node in nodes if isinstance(node, ast.ClassDef) for b in node.bases]
    assert not {"Struct", "msgspec.Struct", "Row"} & set(bases), "move it to a stored.py"


def test_all_that_is_listed_is_compiled(unpacked):
    for source in (*SOURCES, "monitor/codec/_native.c"):
        path = unpacked / source
        assert list(path.parent.glob(f"{path.stem}.*.so")), f"`pip wheel -v .` says why {source}"


@pytest.mark.parametrize("suite", SUITES)
def test_the_tests_pass_on_it(unpacked, suite):
    command = [sys.executable, "-m", "pytest", "-qx", "-pno:cacheprovider", *SUITES[suite]]
    env = os.environ | {"PYTHONPATH": str(unpacked)}
    done = subprocess.run(command, cwd=unpacked, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-3000:]


def test_a_compiled_worker_judges_the_demo(unpacked, pipeline_env):
    env = pipeline_env | {"PYTHONPATH": str(unpacked), "PYTHONSAFEPATH": "1"}
    with Worker(env) as worker, Process("alerts", "--from-start", env=env) as alerts:
        worker.wait_until_ready()
        with Process("demo", env=env):
            alerts.wait_for_output("BYZANTINE ROLLBACK")
        assert "not compiled" not in worker.output
        assert worker.metric("rollwatch_engine_faults_total") == 0
