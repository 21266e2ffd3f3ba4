"""The real coding agents, from npm, on a scripted model.

Each runs from a copy of its own, with a cleared environment, a home of its own and a dummy key, in
a network namespace that has only loopback.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.chaos

PACKAGES = [
    "@anthropic-ai/claude-code@2.1.358",
    "@openai/codex@0.177.4",
    "@github/copilot@1.0.102",
    "@google/gemini-cli@0.72.0",
]
PORT = 8099
MODEL = f"http://127.0.0.1:{PORT}"
JOB = "the-main-job"


class Agent:
    def __init__(self, programs, repo):
        self.program, self.repo, self.home = str(programs / self.name), repo, Path.home()

    def chat(self, *script, prompt=JOB, options=(), keys=None, **others):
        """Returns what the person was shown, and all that the model heard."""
        passed = ("PATH", "HOME", "XDG_STATE_HOME", "PYTHONPATH", "ROLLWATCH_WORKSPACE_ASK")
        env = {name: os.environ[name] for name in passed if name in os.environ}
        job = {"port": PORT, "scripts": {JOB: script, **others}, "env": env | self.prepare()}
        # Claude Code does not let root run without its permission checks.
        as_a_user = ["unshare", "--map-user=1000", "--map-group=1000"]
        job |= {
            "command": [*as_a_user, self.program, *self.words(prompt, bool(keys)), *options],
            "keys": keys,
        }
        model = Path(__file__).with_name("scripted_model.py")
        command = ["unshare", "--map-root-user", "--net", sys.executable, "-P", model]
        output = subprocess.check_output(
            command, input=json.dumps(job).encode(), cwd=self.repo.root
        )
        outcome = json.loads(output)
        assert (outcome["code"], outcome["left"]) == (0, []), outcome["shown"]
        return outcome["shown"], "\n".join(outcome["heard"].values())

    def save(self, name, text):
        (path := self.home / name).parent.mkdir(exist_ok=True)
        path.write_text(text)


class Claude(Agent):
    name = "claude"

    def prepare(self):
        quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        return {"ANTHROPIC_BASE_URL": MODEL, "ANTHROPIC_API_KEY": "dummy", **quiet}

    def words(self, prompt, _):
        shown = ["--output-format", "stream-json", "--verbose"]
        return ["-p", prompt, "--allowedTools", "Bash,Write,Agent", *shown]

    def shell(self, command, **more):
        return ["Bash", {"command": command, **more}]

    def write(self, name, text):
        return ["Write", {"file_path": str(self.repo / name), "content": text}]

    def subagent(self, prompt):
        return ["Agent", {"description": "-", "prompt": prompt, "subagent_type": "general-purpose"}]


class Codex(Agent):
    name = "codex"

    def prepare(self):
        self.save(
            ".codex/config.toml",
            f'model = "gpt-5.5"\nmodel_provider = "s"\n[model_providers.s]\nname = "s"\n'
            f'base_url = "{MODEL}/v1"\nenv_key = "DUMMY_KEY"\nwire_api = "responses"\n'
            f"[analytics]\nenabled = false\n"
            f'[projects."{self.repo.root}"]\ntrust_level = "trusted"\n',
        )
        return {"DUMMY_KEY": "dummy"}

    def words(self, prompt, _):
        return ["exec", "--sandbox=danger-full-access", "--dangerously-bypass-hook-trust", prompt]

    def shell(self, command):
        return ["exec_command", {"cmd": command, "login": False}]

    def write(self, name, text):
        return ["apply_patch", f"*** Begin Patch\n*** Add File: {name}\n+{text}*** End Patch\n"]


class Copilot(Agent):
    name = "copilot"

    def prepare(self):
        return {
            "COPILOT_OFFLINE": "true",
            "COPILOT_PROVIDER_BASE_URL": f"{MODEL}/v1",
            "COPILOT_PROVIDER_API_KEY": "dummy",
            "COPILOT_MODEL": "gpt-4.1",
            "COPILOT_ALLOW_ALL": "true",  # which also trusts the folder
        }

    def words(self, prompt, _):
        return ["-p", prompt]

    def shell(self, command):
        return ["bash", {"command": command, "description": "-"}]

    def write(self, name, text):
        return ["create", {"path": str(self.repo / name), "file_text": text}]

    def subagent(self, prompt):
        kind = {"agent_type": "general-purpose", "mode": "sync"}
        return ["task", {"name": prompt, "description": "-", "prompt": prompt, **kind}]


class Gemini(Agent):
    name = "gemini"

    def prepare(self):
        offline = {
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "tools": {"useRipgrep": False},  # which it would download
        }
        path = self.home / ".gemini/settings.json"
        hooks = json.loads(path.read_text()) if path.exists() else {}
        self.save(path, json.dumps(hooks | offline))
        return {
            "GOOGLE_GEMINI_BASE_URL": MODEL,
            "GEMINI_API_KEY": "dummy",
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
        }

    def words(self, prompt, is_interactive):
        return ["--yolo", "--model", "gemini-2.5-flash", "-i" if is_interactive else "-p", prompt]

    def shell(self, command):
        return ["run_shell_command", {"command": command}]

    def write(self, name, text):
        return ["write_file", {"file_path": name, "content": text}]


AGENTS = [Claude, Codex, Copilot, Gemini]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    subprocess.run(["npm", "install", "--no-audit", "--prefix", folder, *PACKAGES], check=True)
    return folder / "node_modules/.bin"


def start(kind, programs, repo, *options):
    assert repo.run("install", kind.name, *options)[0] == 0
    return kind(programs, repo)


@pytest.mark.parametrize("options", [[], ["--user"]], ids=["project", "user"])
@pytest.mark.parametrize("kind", AGENTS)
def test_asked_warned_and_recovered(kind, programs, repo, monkeypatch, asking, options):
    agent = start(kind, programs, repo, *options)
    own = [agent.write("scratch", "x\n"), agent.shell("git clean -f")]
    agent.chat(*own, agent.write("new.py", "A\n"), agent.shell("echo A >> app.py"))
    work = " M app.py\n?? new.py\n"
    assert (repo.sh("git status --short"), repo.alerts()) == (work, [])

    _, heard = agent.chat(agent.shell("git reset --hard && git clean -f"))
    assert re.search(r"this command would discard work of chat .*app\.py.*new\.py", heard)
    assert (repo.sh("git status --short"), repo.alerts("--all")) == (work, [])

    monkeypatch.setenv("ROLLWATCH_WORKSPACE_ASK", "false")
    _, heard = agent.chat(agent.shell("git reset --hard && git clean -f"))
    [alert] = repo.alerts()
    assert (alert["rule"], alert["keys"]) == ("orphaned_effect", ["app.py", "new.py"])
    assert alert["victim_run"] not in (None, alert["culprit_run"])
    assert f"recover {alert['id']}" in heard
    assert repo.recover()[0] == 0

    agent.chat(agent.shell("git reset --hard && git clean -f"), agent.shell("OBEY"))
    assert (repo.sh("git status --short"), len(repo.alerts("--all"))) == (work, 1)


@pytest.mark.parametrize("kind", [Codex, Gemini])
def test_the_persons_code_lets_a_refused_command_run(kind, programs, repo, asking):
    agent = start(kind, programs, repo)
    repo.change("app.py", "line 3\n", "typed\n")
    _, heard = agent.chat(agent.shell("git checkout ."))
    assert repo.added() == ["typed"]
    agent.chat(
        agent.shell("git checkout ."),
        prompt=JOB + ", " + re.search(r"allow \w{4}\b(?=\\)", heard)[0],
    )
    assert (repo.added(), repo.alerts("--all")) == ([], [])


def test_gemini_asks_on_its_own_screen(programs, repo, asking):
    agent = start(Gemini, programs, repo)
    repo.change("app.py", "line 3\n", "typed\n")
    keys = [["Allow once", "\r"], ["Done.", "/quit"], ["/quit", "\r"]]
    shown, _ = agent.chat(agent.shell("git checkout ."), keys=keys)
    assert "would discard work of a person" in shown
    assert (repo.added(), repo.alerts("--all")) == ([], [])
    assert "as allowed" in repo.run("log")[1]


@pytest.mark.parametrize("kind", [Claude, Copilot])
def test_a_subagent_is_asked_about_its_chats_work(kind, programs, repo, asking):
    agent = start(kind, programs, repo)
    script = agent.shell("echo A >> app.py"), agent.subagent("the-side-job")
    _, heard = agent.chat(*script, **{"the-side-job": [agent.shell("git reset --hard")]})
    assert ("would discard work of chat" in heard, repo.added(), repo.alerts()) == (True, ["A"], [])


@pytest.mark.parametrize("mode", ["bypassPermissions", "acceptEdits", "dontAsk"])
def test_no_mode_of_claudes_answers_for_the_person(programs, repo, asking, mode):
    agent = start(Claude, programs, repo)
    repo.change("app.py", "line 3\n", "typed\n")
    script = agent.shell("git checkout ."), agent.shell("touch ran")
    agent.chat(*script, options=["--permission-mode", mode])
    assert (repo.added(), (repo / "ran").exists(), repo.alerts()) == (["typed"], True, [])


def test_claudes_background_subagent_stashes_and_pops_across_a_stop(programs, repo):
    agent = start(Claude, programs, repo)
    repo.change("app.py", "line 3\n", "typed\n")
    side = [agent.shell(each) for each in ("git stash", "sleep 5", "git stash pop")]
    _, heard = agent.chat(agent.subagent("the-side-job"), **{"the-side-job": side})
    assert ("git stash pop" in heard, repo.added(), repo.alerts("--all")) == (True, ["typed"], [])


def test_claudes_background_command_stashes(programs, repo):
    agent = start(Claude, programs, repo)
    repo.change("app.py", "line 3\n", "typed\n")
    stash = agent.shell("sleep 3; git stash", run_in_background=True)
    agent.chat(stash, agent.shell("until git diff --quiet; do sleep 1; done"))
    assert [alert["rule"] for alert in repo.alerts()] == ["orphaned_effect"]


@pytest.mark.parametrize("files", [["claude"], ["claude", "copilot"]])
def test_copilot_on_claudes_settings(programs, repo, asking, files):
    for name in files:
        repo.run("install", name)
    agent = Copilot(programs, repo)
    agent.chat(agent.write("new.py", "A\n"), agent.shell("git clean -f"))
    assert (repo.sh("git status --short"), repo.alerts("--all")) == ("", [])
    assert repo.run("log")[1].count("(Copilot, ") == 2


@pytest.mark.parametrize("kind", AGENTS)
def test_a_hook_that_cannot_start_does_not_stop_the_agent(kind, programs, repo, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(repo / "gone/python"))
        agent = start(kind, programs, repo)
    agent.chat(agent.shell("touch ran"))
    assert (repo / "ran").exists()
