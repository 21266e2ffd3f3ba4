"""What one hook costs in a checkout of 20,000 files, next to Python's start-up and `git status`."""

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from subprocess import DEVNULL, check_output
from tempfile import TemporaryDirectory

from benchmarks.report import Results, Target, print_row, start_table
from benchmarks.workloads import WrongAlerts

FILES = 20_000
ALLOWANCE = 0.1  # seconds, on top of Python's start-up and three times `git status`
_TARGET = Target("Slowest kind of hook, over its budget", 1.0, 0.7, "{:.2f}")
_PYTHON, _STATUS = "Python's start-up", "`git status`"


class _Checkout:
    def __init__(self, home: Path) -> None:
        self.root = home / "project"
        self.times: dict[str, list[float]] = defaultdict(list)
        self._environment = {"PATH": os.environ["PATH"], "HOME": str(home)}
        self._environment["PYTHONPATH"] = str(Path(__file__).parents[1])
        (home / ".gitconfig").write_text("[user]\nname=B\nemail=b@example.com\n[gc]\nauto=0\n")
        for path in map(self.file, range(FILES)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"# {path}\n" + "value = 1\n" * 100)
        time.sleep(1)  # git reads a file again and again if it is as young as the index
        self.run("git init && git add -A && git commit -m first")
        self.run([sys.executable, "-m", "monitor", "workspace", "install", "claude"])
        settings = json.loads((self.root / ".claude/settings.local.json").read_text())
        self._hook = settings["hooks"]["PreToolUse"][0]["hooks"][0]["command"]

    def file(self, number: int) -> Path:
        return self.root / f"package{number // 1000}/part{number // 25}/module{number}.py"

    def run(self, command: str | list[str], row: str = "", given: str = "") -> str:
        options = {"cwd": self.root, "env": self._environment, "shell": isinstance(command, str)}
        started = time.perf_counter()
        output = check_output(command, input=given, text=True, stderr=DEVNULL, **options)
        if row:
            self.times[row].append(time.perf_counter() - started)
        return output

    def hook(self, row: str, chat: str, event: str, command: str = "make", says: str = "") -> None:
        call = {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": "1"}
        payload = {"session_id": chat, "cwd": str(self.root), "hook_event_name": event}
        reply = self.run(
            self._hook, row, json.dumps(payload | call if "Tool" in event else payload)
        )
        if not (says in reply if says else json.loads(reply) == {}):
            raise WrongAlerts(f"the hook for {event} answered {reply}")

    def call(self, row: str, chat: str, command: str, says: str = "") -> None:
        self.hook("Before a call", chat, "PreToolUse")
        self.run(command)
        self.hook(row, chat, "PostToolUse", says=says)


def _appending(checkout: _Checkout, numbers: range) -> str:
    return "; ".join(f"echo {time.time_ns()} >> '{checkout.file(each)}'" for each in numbers)


def _measure(checkout: _Checkout, turns: int) -> Iterator[tuple[str, float]]:
    for _ in range(turns):
        checkout.run([sys.executable, "-c", "pass"], _PYTHON)
        checkout.call("After a call that edits 20 files", "A", _appending(checkout, range(20)))
        checkout.call("After a call that edits one", "A", _appending(checkout, range(1)))
        checkout.call("After a call that changes nothing", "A", "true")
        checkout.hook("At the end of a turn", "A", "Stop")
        checkout.run(["git", "status"], _STATUS)
        reset = "git reset --hard"
        checkout.hook("Before a reset, asking about 20 files", "C", "PreToolUse", reset, "discard")
        checkout.hook("At the end of a turn", "C", "Stop")
        checkout.call("After a stash that erases 20 files", "B", "git stash", says="erased")
        checkout.call("After the stash is popped", "B", "git stash pop")
        checkout.call("After a commit", "B", "git commit -am more")
        checkout.hook("At the end of a turn", "B", "Stop")
    return ((row, median(times)) for row, times in checkout.times.items())


def hook(events: int, rounds: int) -> Results:
    with TemporaryDirectory() as home:
        medians = dict(_measure(_Checkout(Path(home).resolve()), 5 * rounds))
    python, status = medians.pop(_PYTHON), medians.pop(_STATUS)
    budget = python + ALLOWANCE + 3 * status
    start_table(f"A hook on {FILES:,} files", "", "median, ms", "of the budget")
    for row, took in {_PYTHON: python, _STATUS: status, "The budget": budget, **medians}.items():
        print_row(row, f"{took * 1000:.0f}", f"{took / budget:.2f}")
    yield _TARGET.row([max(medians.values()) / budget])
