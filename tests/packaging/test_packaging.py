"""Installed outside the checkout, by each route that users take, the commands work.

The schemas and the runbook reach the package through links, which an archive can get wrong.
Dependencies come from this environment, so that nothing is downloaded.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from monitor.cli.main import COMMANDS
from tests.support.processes import Process, Worker

ROOT = Path(__file__).parents[2]
PRUNED = ROOT / "tests" / "cases" / "pruned-file.jsonl"
PIP = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "-q"]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as a repository of its own, with whatever is not committed yet."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("monitor", "schemas", "docs"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "All"]):
        run("git", *author, *words, cwd=copy)
    return copy


def build_wheel(source, folder):
    run(*PIP, "wheel", "--no-deps", "--no-index", "--no-build-isolation", source, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    return build_wheel(repository, tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def rollwatch(wheel, tmp_path_factory):
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    run(*PIP, "--python", home / "bin" / "python", "install", "--no-deps", wheel, cwd=home)
    # A folder named in a .pth file has its own .pth files ignored, the checkout's among them.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = run(home / "bin" / "python", "-c", "import monitor; print(monitor.__file__)", cwd=home)
    assert where.startswith(str(packages))
    return home / "bin" / "rollwatch"


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {
            name: archive.read(name) for name in archive.namelist() if name.startswith("monitor")
        }


def test_the_wheel_holds_every_file_of_the_package(wheel, repository):
    expected = {
        str(Path(folder, name).relative_to(repository)): Path(folder, name).read_bytes()
        for folder, _, names in os.walk(repository / "monitor", followlinks=True)
        for name in names
        if "__pycache__" not in folder
    }
    assert "monitor/schemas/events.avsc" in expected
    assert contents(wheel) == expected


def test_an_sdist_gives_the_same_wheel(wheel, repository, tmp_path):
    run(sys.executable, "-m", "build", "--sdist", "-n", "-o", tmp_path, repository, cwd=tmp_path)
    (sdist,) = tmp_path.glob("*.tar.gz")
    assert contents(build_wheel(sdist, tmp_path)) == contents(wheel)


def test_a_git_url_gives_the_same_wheel(wheel, repository, tmp_path):
    assert contents(build_wheel(f"git+{repository.as_uri()}", tmp_path)) == contents(wheel)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_loads(rollwatch, command, tmp_path):
    assert run(rollwatch, command, "--help", cwd=tmp_path).startswith(f"usage: rollwatch {command}")


def test_check_with_its_report(rollwatch, tmp_path):
    with Process("check", PRUNED, "--html", tmp_path / "out.html", command=[rollwatch]) as check:
        assert check.wait() == 1
        assert "1 Byzantine rollback" in check.output
    assert "orphaned_effect" in (tmp_path / "out.html").read_text("utf-8")


def test_the_demo_through_the_pipeline(rollwatch, pipeline_env):
    installed = {"env": pipeline_env, "command": [rollwatch]}
    with Worker(**installed) as worker, Process("alerts", "--from-start", **installed) as alerts:
        worker.wait_until_ready()
        with Process("demo", **installed):
            alerts.wait_for_output("BYZANTINE ROLLBACK")
