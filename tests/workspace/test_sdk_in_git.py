"""`watch.directory` on a real checkout, beside other processes and the hooks."""

import json
import subprocess
import sys
import textwrap

import pytest

from monitor import ByzantineRollbackViolation, RollbackContaminationError, RollbackDivergenceError
from monitor.codec.jsonl import event_to_json
from tests.sdk.support import KEY
from tests.support.waiting import PATIENCE
from tests.workspace.support import ROLLWATCH

_AGENT = """
    import subprocess, sys
    from monitor import Watch
    watch = Watch(record=sys.argv[2], digest_key=sys.argv[3])
    workspace, branch = watch.directory("repo", "."), watch.run(sys.argv[1]).branch("work")
    def sh(command):
        with workspace.tool_call(branch):
            subprocess.run(command, shell=True, check=True, capture_output=True)
    for line in sys.stdin:
        exec(line)
        print([each.rule for each in watch.alerts], flush=True)
"""


@pytest.fixture
def process(repo, tmp_path):
    """Starts an agent, as a function that has it run one line and returns its alerts."""
    started = []

    def start(name):
        record = tmp_path / f"{name}.jsonl"
        command = [sys.executable, "-c", textwrap.dedent(_AGENT), name, record, KEY]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(agent := subprocess.Popen(command, cwd=repo.root, **pipes))

        def run(line):
            print(line, file=agent.stdin, flush=True)
            return agent.stdout.readline().strip()

        run.popen = agent
        return run

    yield start
    for agent in started:
        agent.kill()
        agent.communicate(timeout=PATIENCE)


@pytest.fixture
def workspace(watch, repo):
    return watch.directory("repo", repo.root)


@pytest.fixture
def act(workspace, repo):
    def act(branch, command):
        with workspace.tool_call(branch):
            repo.sh(command)

    return act


def checked(folder):
    """What `check` says of all the processes' recordings."""
    command = [*ROLLWATCH, "check", "--format", "json", *folder.glob("*.jsonl")]
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE)
    assert done.returncode != 2, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_a_stash_in_one_process_erases_the_work_of_another(repo, process, tmp_path):
    one, other = process("A"), process("B")
    one("sh('echo A >> app.py'); branch.commit()")
    assert other("sh('git stash; echo B >> lib.py'); branch.commit()") == "['orphaned_effect']"
    [alert] = checked(tmp_path)
    assert (alert["culprit_run"], alert["victim_run"], alert["keys"]) == ("B", "A", ["app.py"])
    assert [each["id"] for each in repo.alerts()] == [alert["id"]]
    assert repo.run("recover", alert["id"])[:2] == (0, "restored: app.py\n")


def test_two_processes_that_edit_separate_files_are_clean(repo, process, tmp_path):
    one, other = process("A"), process("B")
    for _ in range(2):
        one("sh('echo A >> app.py')"), other("sh('echo B >> lib.py')")
    assert (other("branch.rollback()"), one("sh('true'); branch.commit()")) == ("[]", "[]")
    assert (repo.sh("git status --short"), checked(tmp_path)) == (" M app.py\n", [])
    assert repo.verdicts() == []


def test_a_reset_between_the_calls_of_two_processes_is_unverified(repo, process, tmp_path):
    one, other = process("A"), process("B")
    one("sh('echo A >> app.py'); branch.commit()")
    other("sh('echo B >> lib.py')")
    repo.sh("git reset --hard")
    other("branch.commit()")
    [alert] = checked(tmp_path)
    assert alert["event_class"] == "unverified_rollback"
    assert repo.run("recover", alert["id"])[0] == 0
    assert repo.sh("git status --short") == " M app.py\n M lib.py\n"


def test_a_process_that_resets_and_aborts_names_the_other_as_victim(process, tmp_path):
    one, other = process("A"), process("B")
    other("sh('echo B >> lib.py')")
    one("sh('echo A >> app.py'); branch.commit()")
    assert other("sh('git reset --hard'); branch.abort()") == "['orphaned_effect']"
    [alert] = checked(tmp_path)
    assert (alert["victim_run"], alert["severity"], alert["retry_safe"]) == ("A", "critical", False)


@pytest.mark.parametrize(
    "ending", ["""sh('sed -i "4s/.*/line 3/" app.py'); branch.abort()""", "branch.rollback()"]
)
def test_a_process_takes_out_only_its_own_hunk(repo, process, tmp_path, ending):
    one, other = process("A"), process("B")
    other("sh('sed -i 4s/.*/B/ app.py')")
    one("sh('echo A >> lib.py'); branch.commit()")
    repo.change("app.py", "line 20\n", "typed\n")
    assert other(ending) == "[]"
    assert repo.sh("git diff -U0 | grep '^+[^+]'") == "+typed\n+A\n"
    assert (checked(tmp_path), repo.verdicts()) == ([], [])


def test_a_losers_commit_is_a_leftover_to_every_process(repo, process, tmp_path):
    other = process("B")
    other("sh('echo B >> app.py; git commit -am B')")
    assert other("branch.rollback(force=True)") == "['incomplete_undo']"
    assert [each["keys"] for each in checked(tmp_path)] == [["HEAD:app.py"]]
    assert repo.verdicts() == [("incomplete_undo", "B", None, ["HEAD:app.py"])]


def test_a_commit_on_another_processs_undecided_edit_is_refused(process, act, a):
    other = process("B")
    other("sh('echo B >> app.py')")
    act(a, "echo A >> app.py")
    with pytest.raises(RollbackContaminationError):
        a.commit()
    other("branch.commit()")
    a.commit()


def test_a_process_killed_in_a_call_is_not_blamed_for_what_follows(repo, process, act, a):
    other = process("B")
    other("sh('echo B >> lib.py'); workspace.tool_call(branch).__enter__()")
    other.popen.kill(), other.popen.wait()
    act(a, "echo A >> app.py")
    a.rollback()
    assert repo.sh("git status --short") == " M lib.py\n"
    assert repo.verdicts() == [("abandoned_branch", "B", None, ["lib.py"])]


def test_a_branch_that_is_handed_over_can_be_rolled_back_there(repo, process, act, b):
    act(b, "echo B >> app.py")
    assert process("B")(f"watch.adopt({b.hand_over()!r}).rollback()") == "[]"
    assert (repo.sh("git status --short"), repo.verdicts()) == ("", [])


def test_a_reset_between_calls_is_unverified(watch, repo, act, a, b):
    act(a, "echo A >> app.py")
    a.commit()
    act(b, "echo B >> lib.py")
    repo.sh("git reset --hard")
    b.commit()
    [alert] = watch.alerts
    assert (alert.event_class, watch.verdicts()) == ("unverified_rollback", [alert.rule])
    assert repo.run("recover", alert.id)[0] == 0
    assert repo.sh("git status --short") == " M app.py\n M lib.py\n"


@pytest.mark.parametrize("file", ["app.py", "lib.py"])
def test_a_reset_in_a_call_and_an_abort_pages_with_the_victim(watch, act, a, b, file):
    act(b, f"echo B >> {file}")
    act(None, "echo typed >> notes.md; git commit -m typed notes.md")
    act(a, "sed -i 's/line 3$/A/' app.py")
    a.commit(force=True)
    act(b, "git reset --hard")
    b.abort()
    [alert] = [each for each in watch.alerts if each.rule != "contaminated_read"]
    assert (alert.rule, alert.culprit, alert.victim) == ("orphaned_effect", "b", "a")
    assert (alert.severity, alert.retry_safe) == ("critical", False)


def test_a_rollback_brings_back_what_the_loser_erased(watch, repo, act, a, b):
    act(a, "echo A >> app.py; echo A > new")
    a.commit()
    repo.change("app.py", "line 3\n", "typed\n")
    diff = repo.sh("git diff; cat new")
    act(b, "git stash -u; echo B >> lib.py")
    act(b, "sed -i 's/line 9/B/' app.py")
    b.rollback()
    assert (repo.sh("git diff; cat new"), watch.verdicts()) == (diff, [])


def test_a_victim_that_is_still_open_cannot_commit(watch, repo, act, a, b):
    act(a, "echo A >> app.py")
    act(b, "git stash")
    b.commit()
    with watch.refuses(ByzantineRollbackViolation, "orphaned_effect"):
        a.commit()
    repo.sh("git stash pop")
    a.commit()
    assert watch.verdicts() == []


def test_a_branch_may_test_on_a_stash_and_pop_it(watch, workspace, repo, act, a, b):
    act(a, "echo A >> app.py")
    a.commit()
    act(b, "git stash")
    with workspace.tool_call(b, reads=[".", "app.py"]):
        repo.change("app.py", "line 3\n", "B\n")
    act(b, "git commit -am B; git stash pop")
    b.commit()
    assert watch.verdicts() == []


def test_a_chats_later_turn_may_take_back_an_earlier_one(watch, act):
    chat = watch.run("chat")
    for command in ("echo 1 >> app.py", "git checkout ."):
        act(turn := chat.branch(), command)
        turn.commit()
    assert watch.verdicts() == []


@pytest.mark.parametrize("where", ["between calls", "in a call", "in restoring"])
@pytest.mark.parametrize("is_edited", [False, True])
def test_a_tool_that_restores_its_own_edit_aborts_clean(
    watch, workspace, repo, act, b, where, is_edited
):
    act(b, "sed -i 's/line 3$/B/' app.py; touch new")
    if is_edited:
        repo.change("app.py", "line 20\n", "typed\n")
    command = "sed -i 's/^B$/line 3/' app.py; rm new"
    if where == "between calls":
        repo.sh(command)
    else:
        with workspace.restoring(b) if where == "in restoring" else workspace.tool_call(b):
            repo.sh(command)
    b.abort()
    assert (watch.verdicts(), list(watch.alerts)) == ([], [])


def test_restoring_is_a_rollback_whatever_it_leaves(watch, workspace, repo, act, b):
    repo.change("app.py", "line 20\n", "typed\n")
    act(b, "echo B >> app.py")
    with workspace.restoring(b):
        (repo / "app.py").write_text("from a checkpoint that nobody saw\n")
    b.abort()
    assert "orphaned_effect" in watch.verdicts()
    assert repo.run("recover", repo.alerts()[0]["id"])[0] == 1
    assert "typed" in repo.text("app.py.rollwatch-lost")


def test_a_rollback_merges_its_hunk_out_of_a_file_that_others_edited(watch, repo, act, a, b):
    act(b, "sed -i 's/line 3$/B/' app.py")
    repo.change("app.py", "line 20\n", "typed\n")
    act(a, "sed -i 's/line 10/A/' app.py")
    b.rollback()
    assert repo.sh("git diff -U0 | grep '^+[^+]'") == "+A\n+typed\n"
    a.rollback()
    assert (repo.sh("git diff -U0 | grep '^+[^+]'"), watch.verdicts()) == ("+typed\n", [])


def test_a_rollback_that_cannot_be_merged_is_refused(watch, repo, act, b):
    act(b, r"sed -i 's/line 3$/first of B\nsecond of B/' app.py; touch new")
    repo.change("app.py", "second of B", "typed")
    before = repo.sh("git diff; ls")
    with pytest.raises(RollbackDivergenceError) as caught:
        b.rollback()
    assert (caught.value.alert.keys, repo.sh("git diff; ls")) == (["app.py"], before)
    b.abort()
    assert [(each.rule, each.keys) for each in watch.alerts] == [
        ("incomplete_undo", ["app.py", "new"])
    ]


def test_an_abort_does_not_hide_a_hunk_under_anothers_edit(watch, repo, act, b):
    act(b, "sed -i 's/line 3$/B/' app.py")
    repo.change("app.py", "line 20\n", "typed\n")
    b.abort()
    assert watch.verdicts() == ["incomplete_undo"]


@pytest.mark.parametrize("remedy", ["git reset HEAD~1", "git revert HEAD", None])
def test_a_losers_commit_must_be_out_of_head(watch, repo, act, b, remedy):
    act(b, "echo B >> app.py; git commit -am B")
    with watch.refuses(RollbackDivergenceError, "incomplete_undo") as caught:
        b.rollback()
    assert caught.value.alert.keys == ["HEAD:app.py"]
    act(b, remedy or "true")
    b.rollback(force=remedy is None)
    assert "B" not in repo.text("app.py")
    assert watch.verdicts() == ([] if remedy else ["incomplete_undo"])


def test_a_rollback_spares_a_file_that_was_only_ignored_before(watch, repo, act, b):
    repo.sh("mkdir build; echo precious > build/key")
    act(b, "rm .gitignore")
    b.rollback()
    assert (repo.text("build/key"), repo.sh("git status --short")) == ("precious\n", "")


@pytest.mark.parametrize("folder", ["src", "build", "untracked"])
def test_a_folder_inside_a_checkout(watch, repo, b, folder):
    repo.sh("mkdir src; echo old > src/f; git add src; git commit -m src")
    repo.sh("cp -r src build; cp -r src untracked")
    with watch.directory("part", repo / folder).tool_call(b):
        repo.sh(f"echo new > {folder}/f; touch {folder}/g outside")
    b.rollback()
    assert repo.sh(f"cat {folder}/*; ls {folder} outside") == f"old\noutside\n\n{folder}:\nf\n"


def test_a_chat_and_the_sdk_share_the_journal(watch, repo, act, first, b):
    with first:
        first.change("app.py", "line 3\n", "A's work\n")
    act(b, "git stash")
    b.commit()
    assert [(each.rule, each.victim_run) for each in watch.alerts] == [("orphaned_effect", "A")]
    assert watch.verdicts() == ["orphaned_effect"]
    assert "A's work" not in "".join(map(event_to_json, watch.events))


@pytest.fixture(params=["no git", "untracked", "ignored"])
def with_secret(request, plain):
    if request.param != "no git":
        ignored = ".env*" if request.param == "ignored" else "build/"
        plain.sh(f"git init && echo '{ignored}' > .gitignore && git add -A && git commit -m first")
    plain.sh("echo hunter-1 > .env; chmod 600 .env")
    plain.chat("A").sh("true")  # so that the program is not the first to read it
    return plain


@pytest.mark.parametrize("command", ["rm .env", "echo hunter-2 >> .env", "mv .env .env.old"])
@pytest.mark.parametrize("is_whole", [False, True])
def test_a_rollback_brings_back_a_secret(with_secret, watch, a, command, is_whole):
    workspace = watch.directory("repo", with_secret.root)
    for each in (command, "echo more >> app.py"):
        with workspace.tool_call(a, command=each):
            with_secret.sh(each)
    workspace.restore(a) if is_whole else a.rollback()
    assert with_secret.sh("cat .env*; stat -c %a .env") == "hunter-1\n600\n"
    assert (b"hunter" in with_secret.stored(), watch.alerts) == (False, [])


@pytest.mark.parametrize("mishap", ["is too large to hold", "has been changed since"])
def test_a_rollback_that_cannot_bring_back_a_secret_is_refused(with_secret, watch, a, mishap):
    if mishap == "is too large to hold":
        with_secret.sh("seq 200000 > .env")
    with watch.directory("repo", with_secret.root).tool_call(a, edits=".env"):
        with_secret.sh("echo hunter-2 > .env")
    if mishap == "has been changed since":
        with_secret.sh("echo hunter-3 >> .env")
    before = with_secret.text(".env")
    with pytest.raises(RollbackDivergenceError, match=r'"\.env"'):
        a.rollback()
    assert with_secret.text(".env") == before


def test_other_ignored_secrets_are_brought_back_only_if_deleted(repo, watch, a):
    repo.sh("printf '*.tfstate\\n*.key\\n' > .git/info/exclude; echo old | tee a.tfstate a.key")
    with watch.directory("repo", repo.root).tool_call(a):
        repo.sh("rm a.key; echo new | tee a.tfstate b.key")
    a.rollback()
    assert (repo.sh("cat a.key a.tfstate b.key"), watch.alerts) == ("old\nnew\nnew\n", [])


def test_an_ignored_secret_is_nobodys_work_to_the_hooks(repo, watch, first, asking):
    repo.sh("echo '.env*' > .git/info/exclude; echo hunter | tee .env .env.local")
    watch.directory("repo", repo.root)
    with first:
        first.sh("rm .env; git clean -fdx")
    assert (first.questions, repo.verdicts("--all")) == ([], [])


def test_a_checkpoint_is_not_put_over_anothers_ignored_secret(repo, watch, a):
    repo.sh("echo .env > .git/info/exclude; echo hunter-1 > .env")
    workspace = watch.directory("repo", repo.root)
    with workspace.tool_call(a):
        repo.sh("echo more >> app.py")
    repo.sh("echo hunter-2 > .env")
    workspace.restore(a)
    assert (repo.text(".env"), repo.added(), watch.alerts) == ("hunter-2\n", [], [])
