"""A scratch checkout, and chats that speak to the hook as the agents do."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from itertools import count
from pathlib import Path
from unittest import mock

from monitor.cli.main import main
from monitor.workspace.journal import folder_for
from tests.support.waiting import PATIENCE

LINES = "".join(f"line {number}\n" for number in range(1, 31))
ROLLWATCH = [sys.executable, "-P", "-m", "monitor"]


class Checkout:
    """Commands run in this process, or with `separate`, each in one of its own."""

    def __init__(self, root, separate=False):
        self.root, self.separate = root, separate

    def __truediv__(self, name):
        return self.root / name

    def sh(self, command, check=True):
        done = subprocess.run(["bash", "-c", command], cwd=self.root, capture_output=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.decode(errors="replace")

    def text(self, name):
        return (self / name).read_text()

    def change(self, name, old, new):
        text = self.text(name)
        assert old in text
        (self / name).write_text(text.replace(old, new, 1))

    def run(self, *words, given=b""):
        """The exit code, stdout and stderr of `rollwatch workspace WORDS`."""
        if self.separate:
            done = subprocess.run(
                [*ROLLWATCH, "workspace", *words],
                input=given,
                cwd=self.root,
                capture_output=True,
                timeout=PATIENCE,
            )
            return done.returncode, done.stdout.decode(), done.stderr.decode()
        out, err, here = io.StringIO(), io.StringIO(), os.getcwd()
        os.chdir(self.root)
        try:
            with (
                mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(given))),
                redirect_stdout(out),
                redirect_stderr(err),
            ):
                return main(["workspace", *words]), out.getvalue(), err.getvalue()
        finally:
            os.chdir(here)

    def alerts(self, *words):
        code, out, err = self.run("status", "--format", "json", *words)
        alerts = [json.loads(line) for line in out.splitlines()]
        classes = {alert["event_class"] for alert in alerts}
        expected = 1 if "byzantine_rollback" in classes else 3 * ("unverified_rollback" in classes)
        assert code == expected, err
        return alerts

    def verdicts(self, *words):
        """Each alert as its rule, the two runs, and its files."""
        alerts = self.alerts(*words)
        return [(a["rule"], a["culprit_run"], a["victim_run"], a["keys"]) for a in alerts]

    def recover(self, *words):
        code, out, _ = self.run("recover", self.alerts()[0]["id"], *words)
        return code, out.splitlines()

    def added(self):
        """The lines that the files have beyond HEAD."""
        lines = self.sh("git diff HEAD -U0").splitlines()
        return [each[1:] for each in lines if each[0] == "+" and each[:3] != "+++"]

    def last_change(self):
        return self.run("log", "-n", "1")[1].split()[0]

    def stored(self):
        """All that the journal's folder holds, with the copies unpacked."""
        folder = Path(folder_for(str(self.root)))
        unpack = ["git", "-C", folder / "copies.git", "cat-file", "--batch", "--batch-all-objects"]
        files = [each.read_bytes() for each in folder.rglob("*") if each.is_file()]
        return b"".join([subprocess.check_output(unpack), *files])

    def chat(self, name, agent="claude"):
        kinds = {"claude": Claude, "codex": Codex, "copilot": Copilot, "gemini": Gemini}
        return kinds[agent](self, name)


def to_model(reply):
    return reply.get("hookSpecificOutput", {}).get("additionalContext", "")


def question_in(reply):
    details = reply.get("hookSpecificOutput", {})
    return details.get("permissionDecisionReason") or reply.get("reason")


class Claude:
    PROMPT, BEFORE, AFTER, STOP = "UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop"
    SHELL, EDIT = "Bash", "Edit"
    MARK = ()
    _numbers = count()

    def __init__(self, checkout, name, **fields):
        self.checkout, self.name, self.fields = checkout, name, fields
        self.questions, self.allows = [], True

    def __enter__(self):
        self.send(self.PROMPT, prompt="")
        return self

    def __exit__(self, kind, *_):
        if kind is None:
            self.last_word = self.stop()

    def stop(self, **fields):
        event = "SubagentStop" if "agent_id" in self.fields else self.STOP
        return self.send(event, stop_hook_active=False, **fields)

    def subagent(self, name):
        return type(self)(self.checkout, self.name, agent_id=name, agent_type="general-purpose")

    def payload(self, event, **fields):
        common = {"session_id": self.name, "transcript_path": "", "cwd": str(self.checkout.root)}
        fields = {**common, **dict(self.MARK), **self.fields, "hook_event_name": event, **fields}
        return json.dumps(fields).encode()

    def send(self, event, **fields):
        code, out, err = self.checkout.run("hook", given=self.payload(event, **fields))
        assert (code, err) == (0, "")
        assert "hook failed," not in out, out
        return json.loads(out)

    def identify(self):
        return {"tool_use_id": f"toolu_{next(self._numbers)}"}

    def begin(self, tool=None, **given):
        """Returns the function that ends the call, with the hook's reply."""
        call = {"tool_name": tool or self.SHELL, "tool_input": given, **self.identify()}
        self.before = self.send(self.BEFORE, **call)
        self.questions += filter(None, [question_in(self.before)])
        return lambda **more: self.send(self.AFTER, **call, **{"tool_response": {}, **more})

    def sh(self, command, check=True):
        """If the person is asked and refuses, it is not run, and no hook says so."""
        end = self.begin(command=command)
        if question_in(self.before) and (not self.allows or '"deny"' in json.dumps(self.before)):
            return None
        self.checkout.sh(command, check)
        return end()

    def write(self, name, text, tool=None):
        end = self.begin(tool or self.EDIT, **self.naming(str(self.checkout / name)))
        (self.checkout / name).write_text(text)
        return end()

    def naming(self, path):
        return {"file_path": path}

    def change(self, name, old, new):
        text = self.checkout.text(name)
        assert old in text
        return self.write(name, text.replace(old, new, 1))


class Codex(Claude):
    EDIT, MARK = "apply_patch", (("turn_id", "1"),)

    def naming(self, path):
        return {"command": f"*** Begin Patch\n*** Update File: {path}\n+rm -rf .\n*** End Patch\n"}


class Copilot(Claude):
    MARK = (("timestamp", "2027-01-01T00:00:00Z"),)

    def identify(self):
        return {}

    def naming(self, path):
        return {"path": path}


class Gemini(Claude):
    PROMPT, BEFORE, AFTER, STOP = "BeforeAgent", "BeforeTool", "AfterTool", "AfterAgent"
    SHELL, EDIT = "run_shell_command", "replace"

    def identify(self):
        return {}


_KILLED = """
import os, signal, sys
from unittest import mock
from monitor.cli.main import main
with mock.patch(sys.argv[1], lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
    main(["workspace", *sys.argv[2:]])
"""


def killed_at(function, checkout, *words, given=b""):
    """Run a command in a process that gets SIGKILL when it comes to that function."""
    command = [sys.executable, "-c", _KILLED, function, *words]
    assert subprocess.run(command, input=given, cwd=checkout.root).returncode == -9
