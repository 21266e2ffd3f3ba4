"""The hook never blocks or breaks the agent, and what it missed is unverified."""

import io
import json
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from monitor.workspace import hook
from monitor.workspace.journal import FILE_NAME, folder_for
from tests.support.waiting import PATIENCE, wait_for
from tests.workspace.support import killed_at


def assert_unverified(repo, cause):
    [alert] = repo.alerts()
    assert (alert["event_class"], cause in alert["summary"]) == ("unverified_rollback", True)
    return alert


@pytest.mark.parametrize(
    "given",
    [b"", b"\xff{", b"[]", b'{"hook_event_name": "Stop"}', b"[" * 100_000],
    ids=["empty", "bytes", "list", "partial", "deep"],
)
def test_a_bad_payload(repo, first, given):
    first.sh("true")
    code, out, err = repo.run("hook", given=given)
    assert (code, err, list(json.loads(out))) == (0, "", ["systemMessage"])
    alert = assert_unverified(repo, "a hook failed")
    assert repo.run("recover", alert["id"])[0] == 2
    assert (repo.run("dismiss", alert["id"])[0], repo.alerts()) == (0, [])


def test_events_and_tools_that_change_nothing_are_passed_over(repo, first):
    assert first.send("SomethingNew") == first.begin("Read", file_path="app.py")() == {}
    assert repo.run("status")[0] == 2


def test_a_failed_call_is_watched_too(repo, first):
    repo.change("app.py", "line 3\n", "typed\n")
    call = {"tool_name": "Bash", "tool_input": {"command": "git stash; false"}, "tool_use_id": "1"}
    first.send("PreToolUse", **call)
    repo.sh("git stash")
    told = first.send("PostToolUseFailure", **call, error="Exit code 1")["hookSpecificOutput"]
    assert told["hookEventName"] == "PostToolUseFailure"
    assert "work of a person" in told["additionalContext"]


def test_a_git_that_fails(repo, first):
    first.sh("true")
    repo.sh("mv .git/index ../index; echo broken > .git/index")
    code, out, _ = repo.run("hook", given=first.payload(first.STOP))
    assert (code, "git status failed" in out) == (0, True)
    repo.sh("mv ../index .git/index")
    assert_unverified(repo, "git status failed")


def test_a_journal_that_another_holds_is_not_waited_for_long(repo, first, monkeypatch):
    first.sh("true")
    other = sqlite3.connect(f"{folder_for(str(repo.root))}/{FILE_NAME}")
    other.execute("BEGIN IMMEDIATE")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(first.payload(first.STOP))))
    assert hook.main(patience=0.05) == 0
    other.close()
    assert_unverified(repo, "locked")


def test_a_damaged_journal_says_what_to_do(repo, first):
    first.sh("true")
    repo.sh(f"yes | head -c 5000 > {folder_for(str(repo.root))}/{FILE_NAME}")
    code, out, _ = repo.run("hook", given=first.payload(first.STOP))
    assert (code, "is damaged" in out) == (0, True)
    code, _, said = repo.run("status")
    assert (code, "delete it" in said) == (2, True)


def test_a_hook_that_is_killed_as_it_writes_loses_nothing(repo, first, second):
    first.change("app.py", "line 3\n", "A's work\n")
    first.stop()
    second.begin(command="git stash")
    repo.sh("git stash")
    payload = second.payload(
        second.AFTER, tool_name=second.SHELL, tool_input={"command": "git stash"}
    )
    killed_at("monitor.workspace.journal.Journal.save_state", repo, "hook", given=payload)
    second.stop()
    alerts = repo.alerts()
    assert {alert["event_class"] for alert in alerts} == {"unverified_rollback"}
    assert any("ended before it had finished" in alert["summary"] for alert in alerts)
    [erasure] = [alert for alert in alerts if alert["keys"]]
    assert repo.run("recover", erasure["id"])[:2] == (0, "restored: app.py\n")


def test_a_look_that_takes_too_long_goes_on_in_the_background(repo, first):
    first.sh("true")
    repo.change("app.py", "line 3\n", "typed\n")
    code = """
import time
from monitor.workspace import chats, hook
hook._LONGEST_VISIT, chats.look = 0.2, lambda *_, **__: time.sleep(600)
hook.main()
"""
    options = {"input": first.payload(first.STOP), "cwd": repo.root, "timeout": PATIENCE}
    assert b"took too long" in subprocess.check_output([sys.executable, "-c", code], **options)
    copies = Path(folder_for(str(repo.root)), "copies.git/objects")
    wait_for(lambda: any(copies.glob("??/*")), "the edit had been copied")
    assert_unverified(repo, "a hook failed")


def test_chats_at_the_same_time_each_own_their_edits(repo):
    def work(name):
        with repo.chat(name) as chat:
            chat.write(name, name)

    repo.separate = True
    with ThreadPoolExecutor() as pool:
        list(pool.map(work, "ABC"))
    repo.separate = False
    repo.chat("C").sh("git clean -f")
    assert sorted(repo.verdicts()) == [("orphaned_effect", "C", each, [each]) for each in "AB"]


def test_the_hook_imports_nothing_heavy_and_the_rest_nothing_of_unix():
    code = """
import sys
sys.modules.update(dict.fromkeys(["pwd", "grp", "resource", "termios"]))
import monitor.workspace.hook
assert not {"msgspec", "monitor.engine", "monitor.settings"} & sys.modules.keys()
sys.modules["fcntl"] = None
import monitor.cli.workspace, monitor.sdk.adapters.directory
"""
    subprocess.run([sys.executable, "-c", code], check=True)
