import json
import subprocess
import sys
from pathlib import Path

import pytest

from monitor.workspace.agents import AGENTS
from monitor.workspace.directory import has_journal
from monitor.workspace.installed import settings_file
from tests.workspace.support import Checkout

THEIRS = {"matcher": "Bash", "hooks": [{"type": "command", "command": "echo é"}]}
SETTINGS = {"version": 1, "model": "x", "hooks": {"PreToolUse": [THEIRS], "BeforeTool": [THEIRS]}}


@pytest.fixture(params=AGENTS)
def agent(request):
    return request.param


@pytest.fixture
def path(repo, agent):
    return repo / AGENTS[agent].settings


def save(path, data):
    path.parent.mkdir(parents=True)
    path.write_bytes(data)


def run_as_the_agent_would(repo, path, chat):
    [command] = {
        group.get("bash") or group["hooks"][0]["command"]
        for groups in json.loads(path.read_text())["hooks"].values()
        for group in groups
    }
    payload = chat.payload(chat.BEFORE, tool_name=chat.SHELL, tool_input={"command": "ls"})
    return subprocess.run(command, shell=True, cwd=repo.root, input=payload, capture_output=True)


def test_the_installed_command_works_and_leaves_no_trace_when_undone(repo, agent, path):
    repo.sh("mkdir monitor; echo 'raise SystemExit(2)' > monitor/__init__.py; git add monitor")
    before = repo.sh("ls -A; git status --short; cat .git/info/exclude")
    assert repo.run("install", agent)[0] == 0
    assert repo.run("status")[0] == 3  # nothing has shown yet that the hooks run
    repo.sh("git clean -fd")
    done = run_as_the_agent_would(repo, path, repo.chat("A", agent))
    assert (done.returncode, done.stdout.strip(), repo.run("status")[0]) == (0, b"{}", 0)
    assert repo.run("uninstall", agent)[0] == 0
    assert repo.sh("ls -A; git status --short; cat .git/info/exclude") == before


def test_a_hook_whose_python_is_gone_blocks_nothing_and_is_unverified(
    repo, agent, path, first, monkeypatch
):
    first.sh("true")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(repo / "no such venv/python"))
        repo.run("install", agent)
    assert run_as_the_agent_would(repo, path, first).returncode == 0
    code, _, said = repo.run("status")
    assert (code, "no such venv/python is gone" in said) == (3, True)
    repo.run("install", agent)
    assert repo.run("status")[0] == 0


@pytest.mark.parametrize(
    ("indent", "newline", "encoding"), [(2, "\n", "utf-8"), ("\t", "\r\n", "utf-8-sig")]
)
def test_what_is_there_is_kept(repo, agent, path, indent, newline, encoding):
    text = json.dumps(SETTINGS, indent=indent, ensure_ascii=False).replace("\n", newline)
    save(path, text.encode(encoding))
    path.chmod(0o600)
    repo.run("install", agent)
    once = path.read_bytes()
    repo.run("install", agent)
    assert path.read_bytes() == once
    hooks = json.loads(once)["hooks"]
    assert hooks["PreToolUse"][0] == hooks["BeforeTool"][0] == THEIRS
    assert all("workspace hook" in str(hooks[event][-1]) for event in AGENTS[agent].moments)
    repo.run("uninstall", agent)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (text.encode(), 0o600)


@pytest.mark.parametrize(
    "data", [b'{"a": 1,}', b"// why\n{}", b"[]", b'{"hooks": {"SessionEnd": 1}}', b'{"a": "\xe9"}']
)
def test_settings_that_cannot_be_kept_whole_are_left_alone(repo, agent, path, data):
    save(path, data)
    code, _, said = repo.run("install", agent)
    assert (code, path.read_bytes(), f"{path} is left as it is" in said) == (2, data, True)
    assert set(json.loads(repo.run("install", agent, "--print")[1])) - {"version"} == {"hooks"}


def test_a_home_directory_is_no_project(repo, agent, tmp_path):
    assert repo.run("install", agent, "-C", str(tmp_path / "home"))[0] == 2
    assert [each.name for each in (tmp_path / "home").iterdir()] == [".gitconfig"]


def test_status_where_nothing_is_watched_says_what_to_do(repo):
    code, _, said = repo.run("status")
    assert (code, "workspace install" in said) == (2, True)


def test_hooks_that_git_clean_has_deleted_are_noticed(repo, agent, path, first):
    repo.run("install", agent)
    assert "have been deleted" in first.sh("git clean -fdx")["systemMessage"]
    code, _, said = repo.run("status")
    assert (code, f"the hooks in {path} are gone" in said, first.sh("true")) == (3, True, {})
    repo.run("install", agent, "--user")
    repo.sh("git clean -fdx")
    assert repo.run("status")[0] == 0
    repo.run("uninstall", agent, "--user")
    assert repo.run("status")[0] == 0


def test_status_does_not_ask_for_the_hooks_that_the_user_has_just_installed(repo, agent):
    assert "install AGENT" in repo.run("status")[2]
    repo.run("install", agent, "--user")
    code, _, said = repo.run("status")
    repo.run("uninstall", agent, "--user")
    assert (code, "no agent has reported" in said, "install AGENT" in said) == (2, True, False)


def test_a_users_hooks_watch_every_checkout_and_no_other_folder(repo, agent, tmp_path):
    home, path = Checkout(Path.home().resolve()), Path(settings_file(AGENTS[agent], None))
    assert (home.run("install", agent, "--user")[0], path.is_relative_to(home.root)) == (0, True)
    home.sh("git init; mkdir downloads")
    for place in (repo, home, Checkout(home / "downloads")):
        assert run_as_the_agent_would(place, path, place.chat("A", agent)).stdout.strip() == b"{}"
        assert has_journal(str(place.root)) == (place is repo)
    assert (home.run("uninstall", agent, "--user")[0], path.exists()) == (0, False)
