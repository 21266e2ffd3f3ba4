"""The person is asked just when a command would discard others' work. Running it is the oracle."""

import json
import re

import pytest

from tests.workspace.support import Checkout, to_model

pytestmark = pytest.mark.usefixtures("any_git", "asking")

WORK = {"app.py": "A-tracked", "sub/new": "A-new", "staged": "A-staged", "notes.md": "A-commit"}


@pytest.fixture
def chat(repo):
    return repo.chat("B")


@pytest.fixture
def shared(repo, first, chat):
    repo.sh("git branch other")
    with first:
        first.sh("echo A-commit >> notes.md; git commit -am A")
        first.sh("mkdir sub; echo A-tracked >> app.py; echo A-new > sub/new")
        first.sh("echo A-staged > staged; git add staged")
    chat.sh("echo B-tracked >> lib.py; echo B-new > mine")
    return repo


def missing(repo):
    """The files whose work is in no file and no commit."""
    kept = repo.sh("grep -rh --exclude-dir=.git A- .; git log -p --branches --tags", check=False)
    return {name for name, word in WORK.items() if word not in kept}


@pytest.mark.parametrize(
    "command",
    [
        "git reset --hard",
        "git reset --hard HEAD~1",
        "git checkout .",
        "git checkout HEAD~1 -- '*.py'",
        "git restore -s HEAD staged",
        "git checkout -f other",
        "git restore -SW :/",
        "cd sub && git restore ../app.py",
        "git stash",
        "git stash push -u -m 'for later' -- sub lib.py",
        "git clean -fd",
        "git -C sub clean -f",
        "git add -A; git reset --hard",
        "git commit -qm part app.py && git stash -u",
        "rm -rf s*",
        "git rm -f app.py",
        "git switch -q other -m; git branch -D main",
        "git stash && git stash pop && git reset --hard",
        "git stash -u; git stash apply; git stash drop; git clean -fd",
        'cd sub; cd "$(git rev-parse --show-toplevel)" && git checkout .',
        "git -C `git rev-parse --show-toplevel` clean -fd",
        'cd "$PWD/sub" && rm $(pwd)/new',
        "rm -r $HOME/../project/sub",
        "git show HEAD:app.py > app.py",
        "cd sub; git show HEAD~1:./../app.py >../app.py",
        # These discard none of it.
        "git show HEAD:app.py > old.py",
        "git show HEAD:lib.py > lib.py",
        "git stash && git reset --hard && git stash pop",
        "rm sub || true",
        "git checkout lib.py",
        "git checkout -b new",
        "git checkout other",
        "git restore --staged staged",
        "git restore -- . ':!app.py'",
        "git reset HEAD~1",
        "git clean -f",
        "git clean -nd",
        "git clean -fd -e sub",
        "git stash && true && git stash pop",
        "git stash list",
        "git add -A && git commit -m all && git reset --hard && git clean -fd",
        "git commit -am all; git branch keep; git reset --hard HEAD~2",
        "rm mine notes.md",
        "echo 'git reset --hard'",
    ],
)
def test_the_question_names_just_the_files_that_lose_work(shared, chat, command):
    reply = chat.sh(command)
    named = {name for name in WORK for each in chat.questions if f'"{name}"' in each}
    assert named == missing(shared)
    assert len(chat.questions) == bool(named)
    assert (reply, shared.verdicts("--all")) == ({}, [])


@pytest.mark.parametrize(
    ("command", "narrower"),
    [
        ("git reset --hard", "git restore --staged --worktree --source=HEAD -- lib.py"),
        ("git checkout .", "git restore -- lib.py"),
        ("git stash -u", "git stash push -u -- lib.py mine"),
        ("git clean -fd", "git clean -f -- mine"),
        ("rm -r mine sub", "rm -- mine"),
    ],
)
def test_a_refusal_and_the_narrower_command(shared, chat, command, narrower):
    chat.allows = False
    assert chat.sh(command) is None
    assert chat.before["hookSpecificOutput"]["permissionDecision"] == "ask"
    assert chat.questions[0].startswith('rollwatch: this command would discard work of chat "A" in')
    assert f"`{narrower}`" in chat.questions[0]
    before = shared.sh("git status --short")
    assert (chat.sh(narrower), len(chat.questions), missing(shared)) == ({}, 1, set())
    assert shared.sh("git status --short") != before
    assert (chat.stop(), shared.verdicts("--all")) == ({}, [])


def test_what_was_allowed_pages_nobody_and_can_be_restored(worked, first, chat):
    with chat:
        chat.sh("git reset --hard")
    first.sh("ls")
    assert ("The user allowed that" in to_model(first.before), worked.run("status")[0]) == (True, 0)
    assert 'took out work of chat "A", as allowed' in worked.run("log")[1]
    assert (worked.run("restore", worked.last_change())[0], worked.added()) == (0, ["A's work"])
    chat.sh("git checkout .")
    assert 'work of chat "A"' in chat.questions[1]


@pytest.mark.parametrize(
    ("command", "is_final"), [("git clean -f", True), ("git stash -u", False), ("rm draft", False)]
)
def test_the_question_says_what_could_not_be_brought_back(repo, chat, command, is_final):
    chat.sh("true")
    repo.sh("echo hunter > .env; echo words > draft")
    chat.sh(command)
    assert ('no copy of ".env", so' in chat.questions[0]) == is_final


def test_an_allowed_stash_that_is_never_popped_is_mentioned(worked, chat):
    with chat:
        chat.sh("git stash")
    assert "is still stashed: git stash pop" in chat.last_word["systemMessage"]
    chat.allows = False
    assert chat.sh("git stash drop") is None


def test_a_refused_command_excuses_no_other(worked, chat):
    chat.allows = False
    chat.sh("git checkout .")
    worked.sh("echo 'git checkout .' > ../tidy")
    chat.sh("sh ../tidy")
    assert [alert["event_class"] for alert in worked.alerts()] == ["unverified_rollback"]


def test_work_that_comes_while_the_person_thinks_was_not_allowed(worked, first, chat):
    end = chat.begin(command="git checkout .")
    first.change("lib.py", "line 3\n", "later\n")
    worked.sh("git checkout .")
    end()
    assert worked.verdicts() == [("orphaned_effect", "B", "A", ["lib.py"])]


def test_an_allowed_command_that_another_chats_hook_sees_first(worked, first, chat):
    chat.change("lib.py", "line 3\n", "B's work\n")
    end_of_other = worked.chat("C").begin(command="./serve")
    end = chat.begin(command="git reset --hard && pytest")
    worked.sh("git reset --hard")
    assert (end_of_other(), end(), chat.stop(), worked.verdicts("--all")) == ({}, {}, {}, [])


def test_a_chat_is_asked_about_a_subagents_work_only_while_it_runs(repo, chat):
    chat.allows, helper = False, chat.subagent("s1")
    helper.change("app.py", "line 3\n", "its work\n")
    assert chat.sh("git checkout .") is None
    helper.stop()
    assert (chat.sh("git checkout ."), len(chat.questions), repo.verdicts()) == ({}, 1, [])


def test_a_worktree_with_anothers_work(repo, chat):
    repo.sh("git worktree add ../tree")
    Checkout(repo.root.parent / "tree").chat("A").write("new", "A's work\n")
    assert chat.sh("git worktree remove --force ../tree") == {}
    assert ('"../tree/new"' in chat.questions[0], repo.verdicts()) == (True, [])
    assert repo.run("restore", repo.last_change())[:2] == (0, "restored: ../tree/new\n")


@pytest.mark.parametrize("agent", ["codex", "gemini"])
def test_an_agent_that_cannot_ask_is_refused_until_the_person_gives_the_code(
    worked, agent, monkeypatch
):
    monkeypatch.setenv("CI", "true")
    chat = worked.chat("B", agent)
    assert chat.sh("git checkout .") is chat.sh("git checkout .") is None
    allowance = re.search(r'"(allow \w+)"', chat.questions[0])[1]
    chat.send(chat.PROMPT, prompt=f"no, do not {allowance}")
    assert chat.sh("git checkout .") is None
    chat.send(chat.PROMPT, prompt=f"Yes, {allowance}.")
    assert chat.sh("git reset --hard") is None
    assert (chat.sh("git checkout ."), worked.added(), worked.verdicts("--all")) == ({}, [], [])


def test_copilot_runs_the_hooks_of_two_files(worked):
    chat = worked.chat("B", "copilot")
    ends = [chat.begin(command="git checkout .") for _ in range(2)]
    assert (len(chat.questions), chat.before["permissionDecision"]) == (2, "ask")
    worked.sh("git checkout .")
    assert ([end() for end in ends], chat.stop(), worked.verdicts("--all")) == ([{}, {}], {}, [])


def test_the_setting_in_a_file(worked, chat, tmp_path, monkeypatch):
    (config := tmp_path / "rollwatch.toml").write_text("workspace_ask = false\n")
    monkeypatch.setenv("ROLLWATCH_CONFIG", str(config))
    monkeypatch.setattr("monitor.workspace.hook.start_sender", lambda _: None)
    assert "erased" in json.dumps(chat.sh("git checkout ."))
    assert chat.questions == []


def test_no_word_of_a_command_is_run_before_it_is_allowed(worked, chat):
    for command in (
        "git reset --hard '--output=ran'",
        "git checkout --output=ran -- $(touch ran) app.py",
        "git -c 'core.fsmonitor=touch ran' clean -f -e --output=ran",
    ):
        chat.begin(command=command)
    assert worked.sh("git status --short") == " M app.py\n"
