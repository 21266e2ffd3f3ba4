"""What counts as a rollback, whose it is, and what is lost. Chat A is Claude's, and B Gemini's."""

import os
import time

import pytest

from monitor.workspace import turns

pytestmark = pytest.mark.usefixtures("any_git")

ERASED = [("orphaned_effect", "B", "A", ["app.py"])]
NOBODY = turns.NOBODY


def test_a_stash_that_wipes_finished_work_is_told_at_once_and_recovered(repo, first, second):
    repo.separate = True
    with first:
        first.change("app.py", "line 3\n", "A's work\n")
    with second:
        reply = second.sh("git stash")
        assert repo.verdicts() == ERASED
        second.change("app.py", "line 20\n", "B's work\n")
        second.sh("git commit -am mine")
    [alert] = repo.alerts()
    assert (alert["severity"], alert["retry_safe"]) == ("critical", False)
    for told in (reply["hookSpecificOutput"]["additionalContext"], reply["systemMessage"]):
        assert 'erased work of chat "A" in "app.py"' in told
        assert told.endswith("To put it back: git stash pop")
    assert reply["hookSpecificOutput"]["hookEventName"] == "AfterTool"
    assert list(second.last_word) == ["systemMessage"]
    assert "still missing" in second.last_word["systemMessage"]

    assert repo.recover() == (0, ["merged: app.py"])
    assert {"A's work", "B's work"} < set(repo.text("app.py").splitlines())
    assert (repo.verdicts(), repo.verdicts("--all")) == ([], ERASED)


@pytest.mark.parametrize(
    "command",
    [
        "git reset --hard",
        "git checkout .",
        "git restore app.py",
        "git show HEAD:app.py > app.py",
        "rm app.py && git checkout app.py",
        "git stash && git stash drop",
        "git stash && git switch other",
        "git switch -f other",
        "git reset --hard other",
        "git stash && git merge other && echo more >> lib.py && git commit -am more",
    ],
)
def test_each_way_of_going_back_erases(repo, first, second, command):
    repo.sh("git switch -c other && echo other >> app.py && git commit -am other; git switch main")
    with first:
        first.change("app.py", "line 3\n", "A's work\n")
    with second:
        assert second.sh(command)
    assert repo.verdicts() == ERASED
    assert repo.recover("--here")[0] == 0
    assert "A's work" in repo.text("app.py")


def test_new_files_and_deletions_are_work_too(repo, first, second):
    with first:
        first.sh("mkdir new; echo A > new/file; rm lib.py; chmod +x notes.md")
    with second:
        second.sh("git clean -fd; git checkout .")
    assert repo.verdicts() == [("orphaned_effect", "B", "A", ["lib.py", "new/file", "notes.md"])]
    assert repo.recover()[0] == 0
    assert repo.sh("git status --short") == " D lib.py\n M notes.md\n?? new/\n"


def test_each_party_in_one_file_is_a_victim_but_not_the_eraser(worked, second):
    worked.change("app.py", "line 10\n", "typed\n")
    with second:
        second.change("app.py", "line 20\n", "B's work\n")
    with second:
        told = second.sh("git checkout app.py")["systemMessage"]
    assert 'work of a person and of chat "A"' in told
    assert worked.verdicts() == [("orphaned_effect", "B", None, ["app.py"]), *ERASED]
    worked.recover()
    added = [each for each in worked.sh("git diff").splitlines() if each[0] == "+"]
    assert (added[1:], worked.verdicts()) == (["+A's work", "+typed"], [])


def test_work_from_before_the_first_look_is_a_persons(repo, second):
    repo.change("app.py", "line 3\n", "typed\n")
    with second:
        second.sh("git stash")
    assert repo.verdicts() == [("orphaned_effect", "B", None, ["app.py"])]


def test_taking_back_ones_own_work_is_clean(worked, first):
    with first:
        first.sh("echo more >> app.py; echo new > new; echo more >> lib.py")
        first.sh("git checkout lib.py")
        assert first.sh("git stash -u") == {}
    assert worked.verdicts("--all") == []


def test_own_work_keeps_its_author_through_a_stash(worked, first, second):
    with first:
        first.sh("git stash")
    with second:
        second.sh("git stash pop")
        second.sh("git checkout .")
    assert worked.verdicts() == ERASED


@pytest.mark.parametrize(
    "command",
    [
        "rm new/file",
        "cd new && rm -f -- 'file'",
        "true\nrm -rf new",
        "rm n*/{file,other} 2>/dev/null",
        "git add new; git rm -rf new",
    ],
)
def test_a_file_that_is_removed_by_name_is_unverified(repo, first, second, command):
    with first:
        first.sh("mkdir new; echo A > new/file")
    with second:
        second.sh(command, check=False)
    assert not os.path.exists(repo / "new/file")
    assert repo.verdicts() == [("evidence_gap", NOBODY, None, ["new/file"])]


def test_rm_excuses_only_what_it_names(repo, first, second):
    with first:
        first.sh("echo 1 > one; echo 2 > two; echo 3 > three")
    with second:
        second.sh("mv three moved")
        second.sh("rm one; echo rm two; git clean -f")
    assert repo.verdicts() == [
        ("evidence_gap", NOBODY, None, ["one"]),
        ("orphaned_effect", "B", "A", ["moved", "two"]),
    ]


@pytest.mark.parametrize(
    "meanwhile",
    [
        "true",
        "sed -i 's/line 20/B/' app.py; git commit -am mine",
        "sed -i 's/line 3$/B/' app.py; git commit -am conflicting",
    ],
)
def test_work_that_is_back_by_the_end_of_the_turn_is_clean(worked, second, meanwhile):
    with second:
        second.sh("git stash")
        second.sh(meanwhile)
        second.sh("git stash pop", check=False)
    assert (second.last_word, worked.verdicts("--all")) == ({}, [])
    with second:
        second.sh("git reset --hard")
    assert worked.verdicts() == ERASED


def test_work_that_is_back_a_turn_later_has_been_lost_and_recovered(worked, second):
    for command in ("git stash", "git stash pop"):
        with second:
            second.sh(command)
    assert (worked.verdicts(), worked.verdicts("--all")) == ([], ERASED)


@pytest.mark.parametrize(
    "commands",
    [
        ["git switch -c work", "git commit -am A", "git switch main", "git switch work"],
        ["git switch -c work && git commit -am A && git switch main"],
        ["git commit -am A", "git revert HEAD"],
        ["git commit -am A && git revert HEAD"],
        ["git commit -am A", "git checkout HEAD~1 -- app.py"],
        ["git commit -am A", "git tag keep", "git reset --hard HEAD~1"],
        ["git commit -am A", "git rebase other", "git switch other"],
        ["git commit -am A", "git commit --amend -m again", "git switch other"],
        ["git commit -am A", "git pull --rebase . other"],
        ["git commit -am A", "git pull --no-rebase . other"],
        ["git pull --rebase --autostash . other"],
        ["git switch -c work; git commit -am A", "git switch other; git merge --squash work"],
        ["git commit -am A", "git reset HEAD~1"],
        ["git mv app.py main.py"],
    ],
    ids=" / ".join,
)
def test_work_that_a_branch_or_tag_reaches_is_not_lost(repo, first, second, commands):
    repo.sh("git switch -c other && echo other >> app.py && git commit -am other; git switch main")
    with first:
        first.change("app.py", "line 3\n", "A's work\n")
    for command in commands:
        with second:
            assert second.sh(command) == {}
    assert repo.verdicts("--all") == []


@pytest.mark.parametrize(
    "commands",
    [
        ["git commit -am A", "git reset --hard HEAD~1"],
        ["git commit -am A", "git reset HEAD~1", "git checkout ."],
        ["git commit -am A; git switch --detach HEAD~1", "git switch main", "git reset --hard @~"],
        ["git switch --detach; git commit -am A", "git switch -f main"],
    ],
    ids=" / ".join,
)
def test_a_dropped_commit_is_lost(worked, second, commands):
    with second:
        for command in commands:
            second.sh(command)
    worked.sh("git reflog expire --expire=now --all; git gc --prune=now")
    assert worked.verdicts() == ERASED
    assert worked.recover()[0] == 0
    assert "A's work" in worked.text("app.py")


@pytest.mark.parametrize(("committer", "victims"), [("test", [None]), ("colleague", [])])
def test_a_commit_from_before_the_first_look(repo, second, committer, victims):
    repo.sh(f"echo x >> app.py; git -c user.email={committer}@example.com commit -am x")
    with second:
        second.sh("git reset --hard HEAD~1")
    assert [alert["victim_run"] for alert in repo.alerts()] == victims


def test_between_calls_a_rewind_of_one_chat_is_clean(worked, first):
    with first:
        first.sh("echo more >> lib.py")
    worked.sh("git reset --hard")
    assert worked.verdicts("--all") == []


def test_between_calls_a_rewind_of_several_parties_is_unverified(worked, first, second):
    with second:
        second.change("lib.py", "line 5\n", "B's work\n")
    diff = worked.sh("git diff")
    worked.sh("git reset --hard")
    told = first.send(first.PROMPT)["systemMessage"]
    [alert] = worked.alerts()
    assert (alert["event_class"], alert["keys"]) == ("unverified_rollback", ["app.py", "lib.py"])
    assert "several parties" in alert["summary"] and alert["id"] in told
    assert worked.recover() == (0, ["restored: app.py", "restored: lib.py"])
    assert (worked.sh("git diff"), worked.verdicts()) == (diff, [])


def test_a_rollback_during_two_calls_is_blamed_on_neither(worked, first, second):
    ends = [first.begin(command="make"), second.begin(command="make")]
    worked.sh("git checkout .")
    for end in ends:
        end()
    assert worked.verdicts() == [("evidence_gap", NOBODY, None, ["app.py"])]
    assert worked.recover() == (0, ["restored: app.py"])


def test_work_from_two_calls_is_neithers(repo, first, second):
    ends = [first.begin(command="make"), second.begin(command="make")]
    repo.sh("echo 1 > one; echo 2 > two")
    for end in ends:
        end()
    second.sh("git clean -f one")
    repo.chat("C").sh("git clean -f two")
    assert sorted(repo.verdicts()) == [
        ("evidence_gap", NOBODY, None, ["one"]),
        ("orphaned_effect", "C", None, ["two"]),
    ]


def test_an_edit_tool_owns_its_file_and_no_other(repo, first, second):
    end_of_make = second.begin(command="make")
    end_of_edit = first.begin("Write", file_path=str(repo / "app.py"))
    repo.sh("echo A >> app.py; echo B >> lib.py")
    end_of_edit(), end_of_make()
    second.sh("git checkout .")
    assert repo.verdicts() == ERASED


def test_a_call_is_told_what_another_chats_hook_saw_first(worked, first, second):
    end = second.begin(command="git stash")
    worked.sh("git stash")
    assert first.send(first.PROMPT) == {}
    assert "erased" in end()["systemMessage"]


@pytest.mark.parametrize("is_seen_early", [False, True])
def test_a_call_that_never_ends_is_not_blamed(worked, first, second, is_seen_early):
    with second:
        second.begin(command="refused by the person")
        worked.sh("git checkout .")
        if is_seen_early:
            first.send(first.PROMPT)
    assert [alert["event_class"] for alert in worked.alerts()] == ["unverified_rollback"]
    assert worked.recover() == (0, ["restored: app.py"])


def test_a_rewind_after_an_interrupt_is_clean(worked, first):
    first.begin(command="sleep 600")
    worked.sh("git checkout .")
    first.send(first.PROMPT)
    assert worked.verdicts("--all") == []


def test_the_wait_for_permission_is_not_part_of_the_call(repo, first, monkeypatch):
    end = first.begin(command="ls")
    repo.change("app.py", "line 3\n", "typed\n")
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    end(duration_ms=20)
    first.sh("git checkout .")
    assert repo.verdicts() == [("orphaned_effect", "A", None, ["app.py"])]


def test_ignored_files_are_neither_watched_nor_copied(repo, first, second):
    with first:
        first.sh("mkdir build; echo a-secret-token > build/key")
    with second:
        second.sh("git clean -fdx")
    assert repo.verdicts("--all") == []
    assert b"a-secret-token" not in repo.stored()


def test_a_plain_directory(plain, first, second):
    plain.sh("cp -r . ../backup")
    with first:
        first.change("app.py", "line 3\n", "A's work\n")
    with second:
        second.sh("cp ../backup/* .")
    assert plain.verdicts() == [("evidence_gap", NOBODY, None, ["app.py"])]
    assert plain.recover() == (0, ["restored: app.py"])


def test_a_plain_directory_that_becomes_a_checkout(plain, first, second):
    with first:
        first.sh("git init; git add -A")
        first.sh("git commit -m first")
        first.change("app.py", "line 3\n", "A's work\n")
    with second:
        second.sh("git stash")
    assert plain.verdicts() == ERASED


def test_a_worktree_has_a_journal_of_its_own(worked, first, second, monkeypatch):
    worked.sh("git worktree add inner")
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(top := worked.root))
    worked.root = top / "inner"
    with first:
        first.change("lib.py", "line 3\n", "A's work\n")
    with second:
        second.sh("git reset --hard")
    assert worked.verdicts() == [("orphaned_effect", "B", "A", ["lib.py"])]
    worked.root = top
    assert worked.verdicts("--all") == []


def test_line_endings_that_git_converts(repo, first, second):
    repo.sh("git config core.autocrlf true; rm *.py; git checkout .")
    with first:
        first.sh("sed -i 's/line 3/A/' app.py lib.py")
    with second:
        second.sh("git switch -c work; git commit -m A lib.py; git switch main")
        second.sh("git checkout .; git status")
        second.sh("sed -i 's/line 20/B/' app.py")
    assert repo.verdicts() == ERASED
    assert repo.recover() == (0, ["merged: app.py"])
    data = (repo / "app.py").read_bytes()
    assert b"\r\nA\r\n" in data and b"\r\nB\r\n" in data and data.count(b"\r") == 31
