"""Everyday work that must raise no false alarm, and everyday losses that must not be missed."""

import shlex
import sys

import pytest

from tests.workspace.support import LINES, Checkout, to_model

pytestmark = pytest.mark.usefixtures("any_git")

RUFF = shlex.join([sys.executable, "-m", "ruff"])
ERASED = [("orphaned_effect", "B", "A", ["app.py"])]


def classes(repo, *words):
    return [alert["event_class"].partition("_")[0] for alert in repo.alerts(*words)]


def assert_told_only_to_the_person(repo, reply):
    assert classes(repo) == ["unverified"]
    assert ("If that was not meant" in reply["systemMessage"], to_model(reply)) == (True, "")


# False alarms


@pytest.mark.parametrize("first_try", ["breakpoint()\nline 3\n", "almost fixed\n"])
def test_a_line_that_came_and_went_before_a_commit_and_a_rebase(repo, first, second, first_try):
    repo.sh("git clone . ../upstream; git remote add origin ../upstream")
    repo.sh("cd ../upstream; echo upstream >> app.py; git commit -am upstream")
    with first:
        first.change("app.py", "line 3\n", first_try)
        first.change("app.py", "line 9\n", "the fix\n")
        first.change("app.py", first_try, "fixed\n")
        first.sh("git commit -am fix")
    with second:
        assert second.sh("git pull --rebase origin main") == {}
    assert repo.verdicts("--all") == []


def test_a_recovery_brings_back_no_line_that_its_author_had_removed(repo, first, second):
    with first:
        first.change("app.py", "line 3\n", "breakpoint()\nline 3\n")
        first.change("app.py", "line 9\n", "the fix\n")
        first.change("app.py", "breakpoint()\n", "")
    with second:
        second.change("app.py", "line 10\n", "a bad idea\n")
        second.change("app.py", "line 8\n", "")
        second.sh("git checkout app.py")
    assert repo.recover()[0] == 0
    assert repo.text("app.py") == "# app.py\n" + LINES.replace("line 9\n", "the fix\n")


def test_a_linter_removes_anothers_unused_import(repo, first, second):
    repo.sh("echo 'x = 1' > code.py; git add code.py; git commit -m code")
    first.write("code.py", "import os\nx = 1\n")
    first.stop()
    reply = second.sh(f"{RUFF} check --isolated --no-cache --select F401 --fix code.py")
    assert repo.text("code.py") == "x = 1\n"
    assert_told_only_to_the_person(repo, reply)


def test_a_generator_replaces_a_hashed_file(repo, first, second):
    repo.sh("echo 'rm -rf dist; mkdir dist; echo $1 > dist/app.$1.js' > ../build")
    first.sh("sh ../build 3f2a91")
    assert (second.sh("sh ../build 77c0de"), repo.verdicts("--all")) == ({}, [])


def test_a_chat_reverts_its_own_edit_after_another_formatted_it(repo, first, second, asking):
    repo.sh("""echo "old = {'a':1}" > code.py; git add code.py; git commit -m code""")
    call = f"total=compute('first',{','.join(f'argument_{n}' for n in range(12))})\n"
    with first:
        first.write("code.py", repo.text("code.py") + call)
    with second:
        assert second.sh(f"{RUFF} format --isolated --no-cache code.py") == {}
    assert repo.text("code.py").count("\n") > 10
    with first:
        assert first.sh("git checkout code.py") == {}
    assert (first.questions, repo.verdicts("--all")) == ([], [])


def test_formatted_work_is_still_its_authors(repo, first, second):
    first.write("code.py", "x=[1,2]\n")
    second.sh(f"{RUFF} format --isolated --no-cache code.py")
    second.sh("git clean -f")
    assert repo.verdicts() == [("orphaned_effect", "B", "A", ["code.py"])]
    assert (repo.recover()[0], repo.text("code.py")) == (0, "x = [1, 2]\n")


@pytest.mark.parametrize(
    ("command", "expected"), [("sleep 5", []), ("npm test", []), ("./serve", ["unverified"])]
)
def test_a_person_undoes_their_own_edit_during_a_call(repo, second, command, expected):
    repo.change("app.py", "line 3\n", "typed\n")
    end = second.begin(command=command)
    repo.change("app.py", "typed\n", "line 3\n")
    assert (to_model(end()), classes(repo, "--all")) == ("", expected)


def test_ordinary_edits_to_anothers_lines_raise_nothing(repo, first, second):
    with first:
        first.write("new.py", "def f():\n    check()\n    log()\n    return 1\n")
        first.change("app.py", "line 3\n", "limit = 10\n")
    with second:
        assert second.change("new.py", "    log()\n", "") == {}
        assert second.change("app.py", "limit = 10", "limit = 20") == {}
        assert second.sh("cat new.py >> lib.py; rm new.py") == {}
    assert repo.verdicts("--all") == []
    second.sh("git checkout .")
    assert repo.verdicts() == [("orphaned_effect", "B", "A", ["app.py", "lib.py"])]


@pytest.mark.parametrize("who_pops", ["the subagent", "the chat"])
@pytest.mark.parametrize("does_stop_list_tasks", [True, False])
def test_a_background_subagent_stashes_across_its_chats_stop(
    worked, who_pops, does_stop_list_tasks
):
    chat = worked.chat("B")
    helper = chat.subagent("s1")
    helper.sh("git stash")
    tasks = {"background_tasks": [{"id": "s1", "type": "subagent", "status": "running"}]}
    assert chat.stop(**tasks if does_stop_list_tasks else {}) == {}
    if who_pops == "the subagent":
        helper.sh("git stash pop")
    helper.stop()
    if who_pops == "the subagent":
        chat.send(chat.PROMPT, prompt="<task-notification>")
    chat.sh("git stash pop" if who_pops == "the chat" else "true")
    assert (chat.stop(background_tasks=[]), worked.verdicts("--all")) == ({}, [])


def test_the_advice_after_a_stash_is_the_pop(worked, second):
    second.write("mine", "B's work\n")
    assert to_model(second.sh("git stash -u")).endswith("To put it back: git stash pop")
    assert "To put it back: git stash pop\n" in worked.run("status")[1]
    code, _, said = worked.run("recover", worked.alerts()[0]["id"])
    assert (code, said.endswith("git stash pop\n"), worked.added()) == (1, True, [])
    second.sh("git stash pop")
    assert (worked.text("mine"), worked.added()) == ("B's work\n", ["A's work"])
    assert (second.stop(), worked.verdicts("--all")) == ({}, [])


def test_work_that_a_conflict_left_out_is_not_back(worked, second):
    second.sh("git checkout .")
    worked.change("app.py", "line 3\n", "typed\n")
    assert worked.recover()[0] == 1
    second.sh("git clean -f")
    assert (worked.verdicts(), worked.recover()[0]) == (ERASED, 1)
    assert "A's work" in worked.text("app.py.rollwatch-lost")


def test_work_that_was_discarded_on_purpose_stays_out(worked, first, second):
    second.sh("git stash")
    [alert] = worked.alerts()
    second.sh("git stash pop")
    first.sh("git checkout .")
    first.change("lib.py", "line 3\n", "wanted\n")
    second.sh("git checkout .")
    assert (worked.run("recover", alert["id"])[0], worked.added()) == (0, ["wanted"])


def test_recover_does_not_write_onto_another_branch(worked, second):
    worked.sh("git branch other")
    assert "git switch main && " in to_model(second.sh("git switch -f other"))
    code, _, said = worked.run("recover", worked.alerts()[0]["id"])
    assert (code, "That was on main" in said, worked.added()) == (1, True, [])
    assert (worked.recover("--here")[0], worked.added()) == (0, ["A's work"])


def test_recover_says_when_it_deletes(repo, first, second):
    first.sh("rm lib.py")
    second.sh("git checkout .")
    assert repo.recover() == (0, ["deleted: lib.py"])


# Losses


def test_a_subagent_resets_a_siblings_work(repo, first):
    one, other = first.subagent("s1"), first.subagent("s2")
    one.change("app.py", "line 3\n", "one's work\n")
    assert "general-purpose subagent s1 of" in to_model(other.sh("git reset --hard"))
    assert repo.verdicts() == [("orphaned_effect", "A/s2", "A/s1", ["app.py"])]


@pytest.mark.parametrize(
    ("command", "seconds", "expected"),
    [
        ("python -m pytest -q app.py 2>&1 | tail", 0, "unverified"),
        ("./train", 60, "unverified"),
        ("sleep 5", 0, "byzantine"),
    ],
)
def test_a_person_saves_during_a_call_that_is_followed_by_a_checkout(
    repo, second, wait, command, seconds, expected
):
    end = second.begin(command=command)
    repo.change("app.py", "line 3\n", "typed\n")
    wait(seconds)
    end()
    second.sh("git checkout .")
    assert (classes(repo), repo.recover()[0], repo.added()) == ([expected], 0, ["typed"])


@pytest.mark.parametrize(
    ("given", "response"),
    [
        ({"command": "sleep 9; git stash", "run_in_background": True}, {"backgroundTaskId": "t"}),
        ({"command": "(sleep 9; git stash) &"}, {}),
    ],
)
def test_a_backgrounded_stash(worked, given, response):
    chat = worked.chat("B")
    chat.begin(**given)(tool_response=response)
    chat.stop(background_tasks=[{"id": "t", "type": "shell", "status": "running"}])
    worked.change("lib.py", "line 3\n", "typed\n")
    assert worked.verdicts() == []
    worked.sh("git stash")
    assert "erased work" in to_model(chat.begin(command="ls") and chat.before)
    assert worked.verdicts() == [*ERASED, ("orphaned_effect", "B", None, ["lib.py"])]


def test_a_persons_reset_in_mid_turn(repo, first):
    first.change("app.py", "line 3\n", "A's work\n")
    repo.sh("git reset --hard")
    first.sh("ls")
    assert 'your changes to "app.py" are gone, after a change by a person' in to_model(first.before)
    assert (classes(repo), repo.recover()[0], repo.added()) == (["unverified"], 0, ["A's work"])


def test_rm_of_anothers_new_folder(repo, first, second):
    first.sh("mkdir -p new/deep; echo 1 > new/a; echo 2 > new/deep/b")
    assert_told_only_to_the_person(repo, second.sh("rm -rf new"))
    assert repo.recover() == (0, ["restored: new/a", "restored: new/deep/b"])


@pytest.mark.parametrize("place", ["../tree", "inner"])
@pytest.mark.parametrize(
    ("command", "expected"),
    [("git worktree remove --force", "byzantine"), ("rm -rf", "unverified")],
)
def test_a_worktree_is_removed(repo, second, place, command, expected):
    repo.sh(f"git worktree add {place}")
    with Checkout((repo / place).resolve()).chat("A") as chat:
        chat.change("app.py", "line 3\n", "A's work\n")
    assert 'work of chat "A"' in second.sh(f"{command} {place}")["systemMessage"]
    assert classes(repo) == [expected]
    assert repo.recover() == (0, [f"restored: {place}/app.py"])
    assert ("A's work" in repo.text(f"{place}/app.py"), repo.verdicts()) == (True, [])


def test_a_worktree_whose_work_has_been_taken_over_may_go(repo, second, asking):
    repo.sh("git worktree add ../tree")
    Checkout(repo.root.parent / "tree").chat("A").change("app.py", "line 3\n", "A's work\n")
    second.sh("git -C ../tree diff | git apply")
    assert second.sh("git worktree remove --force ../tree") == {}
    assert repo.verdicts("--all") == []


def test_a_reset_in_another_worktree_is_seen_there(repo, second):
    repo.sh("git worktree add ../tree")
    tree = Checkout(repo.root.parent / "tree")
    tree.chat("A").change("app.py", "line 3\n", "A's work\n")
    assert "erased" in to_model(second.sh("git -C ../tree reset --hard"))
    assert ("still missing" in second.stop()["systemMessage"], tree.verdicts()) == (True, ERASED)


@pytest.mark.parametrize("way", ["checkout", "pop"])
def test_one_hunk_of_three(repo, first, second, way):
    with first:
        first.sh("sed -i 's/line 3$/one/; s/line 15/two/; s/line 28/three/' app.py")
    whole = repo.text("app.py")
    if way == "checkout":
        second.sh("printf 'n\\ny\\nn\\n' | git checkout -p")
    else:
        second.sh("git stash")
        second.sh("git stash pop; sed -i 's/two/line 15/' app.py")
    assert (repo.added(), repo.verdicts()) == (["one", "three"], ERASED)
    assert (repo.recover()[0], repo.text("app.py")) == (0, whole)


def test_a_revert_by_an_edit_tool(worked, second):
    second.change("app.py", "line 20\n", "B's work\n")
    assert_told_only_to_the_person(worked, second.change("app.py", "A's work\n", "line 3\n"))
    assert (worked.recover()[0], worked.added()) == (0, ["A's work", "B's work"])


@pytest.mark.parametrize("name", ["app.py", "new.py"])
def test_a_stale_whole_file_write(repo, first, name):
    first.write("new.py", "def one():\n    start()\n    return None\n\n\ndef end():\n    pass\n")
    stale = repo.text(name)
    lines = stale.splitlines(keepends=True)
    ours = "".join([*lines[:5], "def two():\n    more()\n    return None\n\n\n", *lines[5:]])
    first.write(name, ours)
    first.stop()
    assert_told_only_to_the_person(repo, repo.chat("B").write(name, f"# B\n{stale}", "Write"))
    assert (repo.recover()[0], repo.text(name)) == (0, f"# B\n{ours}")


def test_a_forced_checkout(worked, second):
    second.sh("git switch -c other; git stash; echo x >> app.py; git commit -am x; git switch -")
    second.sh("git stash pop")
    second.sh("git checkout -f other")
    assert worked.verdicts() == ERASED


@pytest.mark.parametrize("has_modes", [True, False])
def test_a_stash_and_an_edit_in_one_call(repo, first, second, has_modes):
    if not has_modes:
        repo.sh("git config core.fileMode false; chmod +x *")
    first.change("app.py", "line 3\n", "A's work\n")
    repo.sh("echo 'git stash; echo B >> app.py' > ../script")
    second.sh("sh ../script")
    assert (repo.verdicts(), repo.recover()[0], repo.added()) == (ERASED, 0, ["A's work", "B"])


def test_the_victim_is_told_once_at_its_next_call(worked, first, second):
    with second:
        second.sh("git checkout .")
    with first:
        first.sh("ls")
        told = to_model(first.before)
        assert first.sh("ls") == first.before == {}
    assert (
        'your changes to "app.py" are gone, after a change by chat "B" with `git checkout`' in told
    )
    assert told.endswith(f"recover {worked.alerts()[0]['id']}")


@pytest.mark.parametrize("agent", ["codex", "copilot"])
def test_the_other_agents_edits_are_their_own(repo, agent):
    chat, other = repo.chat("A", agent), repo.chat("B")
    end = other.begin(command="./serve")
    chat.change("app.py", "line 3\n", "A's work\n")
    end()
    assert chat.sh("git checkout .") == {}
    assert repo.verdicts("--all") == []


# Who made a change


@pytest.mark.parametrize(
    "command",
    [
        'top=$PWD; cd /; cd "$top" && echo B >> app.py',
        "ln -s app.py ../link -r; echo B >> ../link",
        "ls # it's\necho B >> app.py",
    ],
)
def test_what_a_command_writes_in_a_roundabout_way_is_still_its_own(repo, second, command):
    second.sh(command)
    assert (repo.added(), second.sh("git checkout ."), repo.verdicts("--all")) == (["B"], {}, [])


def test_a_test_runs_reports_are_its_own_and_a_new_source_file_may_not_be(repo, second, asking):
    end = second.begin(command="pytest")
    repo.sh("echo 1 > report.xml; echo typed > idea.py")
    end()
    second.sh("git clean -f")
    [question] = second.questions
    assert 'work of a person or chat "B" in "idea.py".' in question


def test_what_a_background_generator_may_have_written_is_no_damage(repo):
    chat = repo.chat("B")
    chat.begin(command="./watch", run_in_background=True)()
    repo.change("app.py", "line 3\n", "generated\n")
    chat.sh("git checkout .")
    assert classes(repo) == ["unverified"]


def test_a_stash_in_another_worktree_makes_no_edit_a_rollback(worked, second):
    worked.sh("git worktree add ../tree; echo other >> ../tree/app.py")
    end = second.begin(command="./edit")
    worked.sh("git -C ../tree stash")
    worked.change("app.py", "A's work", "something else")
    assert (end(), worked.verdicts("--all")) == ({}, [])


@pytest.mark.parametrize(
    "command",
    ["git checkout -- ../outside", "git restore ':(bad)x'", "rm \0 \ud800", "rm " + "x" * 5000],
    ids=["outside", "magic", "bytes", "long"],
)
def test_a_command_that_cannot_work_does_not_break_the_hook(worked, second, asking, command):
    assert (second.begin(command=command)(), second.before, worked.verdicts()) == ({}, {}, [])
