import os
import subprocess
import time
from functools import cache

import pytest

from monitor.workspace.agents import AGENTS
from tests.sdk.conftest import _nothing_swallowed, a, b, watch  # noqa: F401
from tests.workspace.support import LINES, Checkout

OLD_GIT, NEW_GIT = "2.34.1", "2.56.0"


@pytest.fixture(autouse=True)
def _own_home(tmp_path, monkeypatch):
    """No setting of the machine's is read or changed, be it git's, an agent's or ours."""
    homes = {agent.home_variable for agent in AGENTS.values()}
    for name in list(os.environ):
        is_agents = name.endswith("_PROJECT_DIR") or name in homes
        if is_agents or name.startswith(("GIT_", "XDG_", "ROLLWATCH_")):
            monkeypatch.delenv(name)
    (home := tmp_path / "home").mkdir()
    (home / ".gitconfig").write_text(
        "[user]\nname = Test\nemail = test@example.com\n[init]\ndefaultBranch = main\n"
        "[gc]\nauto = 0\n[maintenance]\nauto = false\n"
    )
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_EDITOR", "true")
    monkeypatch.setenv("ROLLWATCH_WORKSPACE_ASK", "false")  # unless a test is `asking`


@pytest.fixture
def asking(monkeypatch):
    monkeypatch.delenv("ROLLWATCH_WORKSPACE_ASK")


@pytest.fixture(scope="session")
def _git_folder(tmp_path_factory):
    @cache
    def install(version):
        folder = tmp_path_factory.mktemp("git") / version
        words = ["create", "-q", "-y", "-p", folder, "-c", "conda-forge", f"git={version}"]
        subprocess.run(["micromamba", *words], check=True, env=environment)
        return folder / "bin"

    environment = dict(os.environ)
    return install


@pytest.fixture(
    params=[
        "system",
        *(
            pytest.param(each, marks=pytest.mark.chaos)
            for each in (OLD_GIT, NEW_GIT, f"{NEW_GIT}-reftable")
        ),
    ]
)
def any_git(request, _own_home, _git_folder, monkeypatch):
    """This machine's git, and an old and a new one from conda-forge."""
    version, _, refs = request.param.partition("-")
    if version != "system":
        monkeypatch.setenv("PATH", f"{_git_folder(version)}{os.pathsep}{os.environ['PATH']}")
        assert version in subprocess.check_output(["git", "--version"], text=True)
    if refs:
        monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", refs)


@pytest.fixture
def wait(monkeypatch):
    def wait(seconds):
        now = time.time_ns
        monkeypatch.setattr(time, "time_ns", lambda: now() + seconds * 10**9)
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)

    return wait


@pytest.fixture
def plain(tmp_path):
    (root := tmp_path.resolve() / "project").mkdir()
    for name in ("app.py", "lib.py", "notes.md"):
        (root / name).write_text(f"# {name}\n{LINES}")
    return Checkout(root)


@pytest.fixture
def repo(plain):
    plain.sh("git init && echo build/ > .gitignore && git add -A && git commit -m first")
    return plain


@pytest.fixture
def first(plain):
    return plain.chat("A")


@pytest.fixture
def worked(repo, first):
    with first:
        first.change("app.py", "line 3\n", "A's work\n")
    return repo


@pytest.fixture
def second(plain):
    return plain.chat("B", "gemini")
