"""Installed outside the checkout, by each route that users take, the commands work.

The schemas are copied into the package by the build, which an archive can get wrong.
Dependencies come from this environment, so that nothing is downloaded.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from monitor.cli.main import COMMANDS
from tests.support.processes import Process, Worker

ROOT = Path(__file__).parents[2]
PRUNED = ROOT / "tests" / "cases" / "pruned-file.jsonl"
PIP = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "-q"]


def run(*command, cwd, compiler="false"):
    """Compiling takes minutes, and is left to tests/compiled."""
    env = os.environ | {"CC": compiler, "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=cwd, env=env, check=True, stdout=subprocess.PIPE, text=True)
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The work tree as a repository of its own, with whatever is not committed yet."""
    copy = tmp_path_factory.mktemp("repository")
    for name in ("monitor", "schemas", "packaging"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True)
    for name in (
        "pyproject.toml",
        "hatch_build.py",
        "pytest_rollwatch.py",
        "README.md",
        ".gitignore",
    ):
        shutil.copy(ROOT / name, copy)
    assert not [path for path in copy.rglob("*") if path.is_symlink()], "Windows clones have none"
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "All"]):
        run("git", *author, *words, cwd=copy)
    return copy


def build_wheel(source, folder, **options):
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(*PIP, "wheel", *offline, source, cwd=folder, **options)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    return build_wheel(repository, tmp_path_factory.mktemp("wheel"))


def install(wheel, home, dependencies):
    venv.create(home, symlinks=True)
    run(*PIP, "--python", home / "bin" / "python", "install", "--no-deps", wheel, cwd=home)
    # A folder named in a .pth file has its own .pth files ignored, the checkout's among them.
    (packages,) = home.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(str(dependencies))
    where = run(home / "bin" / "python", "-c", "import monitor; print(monitor.__file__)", cwd=home)
    assert where.startswith(str(packages))
    return home / "bin" / "rollwatch"


@pytest.fixture(scope="module")
def rollwatch(wheel, tmp_path_factory):
    return install(wheel, tmp_path_factory.mktemp("whole"), sysconfig.get_path("purelib"))


@pytest.fixture(scope="module")
def light_wheel(repository, tmp_path_factory):
    return build_wheel(repository / "packaging" / "sdk", tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def light(light_wheel, tmp_path_factory):
    """`rollwatch`, where only what the light build asks for can be imported."""
    dependencies = tmp_path_factory.mktemp("dependencies")
    for wanted in project(ROOT / "packaging" / "sdk")["dependencies"]:
        installed = distribution(Requirement(wanted).name)
        for top in {file.parts[0] for file in installed.files} - {".."}:
            (dependencies / top).symlink_to(installed.locate_file(top))
    return install(light_wheel, tmp_path_factory.mktemp("light"), dependencies)


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {
            name: archive.read(name)
            for name in archive.namelist()
            if name.startswith("monitor") and not name.endswith(".so")
        }


def test_the_wheel_holds_every_file_of_the_package(wheel, repository):
    expected = {
        str(target / path.relative_to(repository / source)): path.read_bytes()
        for source, target in (("monitor", Path("monitor")), ("schemas", Path("monitor/schemas")))
        for path in (repository / source).rglob("*")
        if path.is_file() and path.suffix not in (".pyc", ".so")
    }
    assert "monitor/schemas/events.avsc" in expected
    assert contents(wheel) == expected


def is_compiled(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return any(name.endswith(".so") for name in archive.namelist())


def test_no_compiler_is_needed(wheel, repository, tmp_path):
    plain = build_wheel(repository, tmp_path, compiler="no-such-compiler")
    for each in (plain, wheel):  # the other's compiler failed
        assert each.name.endswith("-none-any.whl")
        assert not is_compiled(each)
    assert contents(plain) == contents(wheel)


def test_an_editable_install_calls_no_compiler(repository, tmp_path):
    (compiler := tmp_path / "cc").write_text(f"#!/bin/sh\ntouch {tmp_path / 'called'}\nexit 1")
    compiler.chmod(0o755)
    for kind, is_called in (("editable", False), ("wheel", True)):
        build = f"import hatchling.build as backend; backend.build_{kind}({str(tmp_path)!r})"
        run(sys.executable, "-c", build, cwd=repository, compiler=str(compiler))
        assert (tmp_path / "called").exists() == is_called


def test_the_light_wheel_differs_only_in_what_it_asks_for(wheel, light_wheel):
    assert contents(light_wheel) == contents(wheel)
    assert light_wheel.name == f"rollwatch-{wheel.name.split('-')[1]}+sdk-py3-none-any.whl"
    assert not is_compiled(light_wheel)
    whole, light = project(ROOT), project(ROOT / "packaging" / "sdk")
    for same in ("requires-python", "scripts", "entry-points"):
        assert light.get(same) == whole.get(same)
    assert light["optional-dependencies"].items() < whole["optional-dependencies"].items()


@pytest.mark.parametrize("folder", [".", "packaging/sdk"])
def test_an_sdist_gives_the_same_wheel(wheel, repository, folder, tmp_path):
    source = repository / folder
    run(sys.executable, "-m", "build", "--sdist", "-n", "-o", tmp_path, source, cwd=tmp_path)
    (sdist,) = tmp_path.glob("*.tar.gz")
    assert contents(build_wheel(sdist, tmp_path)) == contents(wheel)


@pytest.mark.parametrize("part", ["", "#subdirectory=packaging/sdk"])
def test_a_git_url_gives_the_same_wheel(wheel, repository, part, tmp_path):
    assert contents(build_wheel(f"git+{repository.as_uri()}{part}", tmp_path)) == contents(wheel)


@pytest.mark.parametrize("whole_first", [True, False])
def test_one_build_replaces_the_other_so_no_uninstall_leaves_half(
    wheel, light_wheel, whole_first, tmp_path
):
    first, second = (wheel, light_wheel) if whole_first else (light_wheel, wheel)
    command = install(first, tmp_path, sysconfig.get_path("purelib"))
    pip = [*PIP, "--python", command.with_name("python")]
    run(*pip, "install", "--no-deps", second, cwd=tmp_path)
    run(*pip, "uninstall", "--yes", "rollwatch-sdk", cwd=tmp_path)
    assert len(list(tmp_path.glob("lib/python*/site-packages/*.dist-info"))) == 1
    assert run(command, "--version", cwd=tmp_path).startswith("rollwatch ")


@pytest.mark.parametrize("pytest_", [["-m", "pytest"], ["-Pm", "pytest"]])
@pytest.mark.parametrize("own", ["monitor.py", "monitor/__init__.py"])
def test_pytest_still_runs_in_a_project_with_a_monitor_of_its_own(
    rollwatch, pytest_, own, tmp_path
):
    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).write_text("MINE = True")
    (tmp_path / "test_it.py").write_text(
        "import monitor\ndef test_mine(): assert monitor.MINE\ndef test_ours(watch): pass"
    )
    command = [rollwatch.with_name("python"), *pytest_, "-q"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 passed, 1 error" in said
    assert "this project's own `monitor` hides rollwatch's package" in said


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_loads(rollwatch, command, tmp_path):
    assert run(rollwatch, command, "--help", cwd=tmp_path).startswith(f"usage: rollwatch {command}")


def test_check_with_its_report(light, tmp_path):
    with Process("check", PRUNED, "--html", tmp_path / "out.html", command=[light]) as check:
        assert check.wait() == 1
        assert "1 Byzantine rollback" in check.output
    assert "orphaned_effect" in (tmp_path / "out.html").read_text("utf-8")


def test_the_light_sdk_guards(light, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    example = ROOT / "examples" / "pruned_restore.py"
    assert "refused: orphaned_effect" in run(light.with_name("python"), example, cwd=tmp_path)


@pytest.mark.parametrize("command", ["worker", "relay", "serve", "up"])
def test_the_light_sdk_says_what_needs_the_whole(light, command, tmp_path):
    with Process(command, command=[light], env={"XDG_DATA_HOME": str(tmp_path)}) as refused:
        assert refused.wait() == 2
        assert refused.output.endswith("this needs the whole of rollwatch, not its SDK\n")


def test_the_light_sdk_streams_the_demo_to_an_installed_worker(rollwatch, light, pipeline_env):
    installed = {"env": pipeline_env, "command": [rollwatch]}
    with Worker(**installed) as worker, Process("alerts", "--from-start", **installed) as alerts:
        worker.wait_until_ready()
        assert "the engine is not compiled" in worker.output
        with Process("demo", env=pipeline_env, command=[light]):
            alerts.wait_for_output("BYZANTINE ROLLBACK")
