"""`make compat`: real installs of the light distribution, from the package index."""

import json
import os
import subprocess
import tomllib
import venv
from pathlib import Path

import pytest

from tests.support.processes import Process, Worker

pytestmark = pytest.mark.compat

ROOT = Path(__file__).parents[2]
SDK = ROOT / "packaging" / "sdk"


def run(*command, **variables):
    env = os.environ | variables
    done = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
    return done.stdout


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    venv.create(tmp_path / "venv", with_pip=True)
    python = tmp_path / "venv" / "bin" / "python"

    def install(*wanted):
        run(python, "-m", "pip", "install", "--quiet", "--no-compile", *wanted)
        run(python, "-m", "pip", "check")
        listed = json.loads(run(python, "-m", "pip", "list", "--format=json"))
        print(*(f"{each['name']}=={each['version']}" for each in listed))
        return python

    return install


def stream_the_demo(python, env):
    with Worker(env) as worker, Process("alerts", "--from-start", env=env) as alerts:
        worker.wait_until_ready()
        with Process("demo", env=env, command=[python.with_name("rollwatch")]):
            alerts.wait_for_output("BYZANTINE ROLLBACK")


def test_beside_the_latest_langchain_its_redis_store_and_google_adk(install, pipeline_env):
    python = install(f"{SDK}[langgraph]", "langchain", "langgraph-checkpoint-redis", "google-adk")
    # pip would rather take an old release of a neighbour than fail.
    outdated = json.loads(run(python, "-m", "pip", "list", "--outdated", "--format=json"))
    neighbours = {"langchain", "langgraph-checkpoint-redis", "google-adk"}
    assert not neighbours & {each["name"] for each in outdated}

    modules = "langchain.agents, langgraph.store.redis, google.adk.agents"
    run(python, "-Ic", f"import {modules}; from monitor import Watch")
    assert "contaminated_read" in run(python, "-I", ROOT / "examples" / "langgraph_quote.py")
    stream_the_demo(python, pipeline_env)


def test_on_the_lowest_versions_that_it_allows(install, pipeline_env):
    allowed = tomllib.loads((SDK / "pyproject.toml").read_text())["project"]["dependencies"]
    for_tests = ("pytest", "hypothesis", "avro", "prometheus-client")
    python = install(SDK, *(each.replace(">=", "==") for each in allowed), *for_tests)
    files = ("guard", "mapping", "reporting", "digests", "reconcile")
    run(
        python,
        "-m",
        "pytest",
        "-q",
        "tests/codec",
        *(f"tests/sdk/test_{each}.py" for each in files),
        **{name: pipeline_env[name] for name in ("ROLLWATCH_KAFKA", "ROLLWATCH_REDIS")},
    )
    stream_the_demo(python, pipeline_env)
