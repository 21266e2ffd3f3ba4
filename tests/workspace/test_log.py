"""`log`, `restore`, dry runs, and what `status` says."""

import subprocess

from tests.workspace.support import LINES


def test_the_log_names_each_change_newest_first(repo, first):
    first.send(first.PROMPT, prompt="Fix the login bug")
    first.change("app.py", "line 3\n", "A's work\n")
    repo.sh("mkdir d; echo typed > d/new")
    first.sh("cd d && rm ../lib.py")
    lines = repo.run("log")[1].splitlines()
    chat = 'chat "Fix the login bug" (Claude Code, A)'
    assert [line.split("  ", 2)[2].strip() for line in lines] == [
        *(f"{chat}  rm  on main", "D lib.py"),
        *("a person  on main", "A d/new"),
        *(f"{chat}  Edit  on main", "M app.py"),
    ]
    assert repo.run("log", "-C", "d", ".")[1].splitlines() == lines[2:4]
    assert "+A's work" in repo.run("log", "-p", "app.py")[1]
    assert "No change to these paths" in repo.run("log", "notes.md")[2]


def test_ones_own_discarded_work_is_restored_by_path_and_that_is_undone(repo, first):
    first.sh("echo A >> app.py; echo A >> lib.py")
    first.sh("git checkout .")
    change = repo.last_change()
    repo.change("app.py", "line 3\n", "typed\n")
    code, out, said = repo.run("restore", change, "app.py")
    assert (code, out, repo.added()) == (0, "merged: app.py\n", ["typed", "A"])
    assert repo.run("restore", change, "app.py")[1] == "unchanged: app.py\n"
    assert (repo.run(*said.split()[-2:])[0], repo.added()) == (0, ["typed"])
    assert repo.verdicts("--all") == []


def test_what_a_change_wrote_can_be_brought_back_too(repo, first):
    first.write("new", "first try\n")
    change = repo.last_change()
    assert repo.run("restore", change)[1] == "deleted: new\n"
    assert repo.run("restore", change, "--after")[1] == "restored: new\n"
    assert repo.text("new") == "first try\n"


def test_a_change_or_a_path_that_is_not_in_the_log(worked):
    for words in (["99"], ["-1"], [str(10**30)], [worked.last_change(), "lib.py"]):
        assert worked.run("restore", "--", *words)[0] == 2


def test_a_dry_run_shows_the_diff_and_a_recovery_can_be_undone(worked, first, second):
    first.sh("sed -i '/line 5$/d; /line 25/a more' app.py")
    whole = worked.text("app.py")
    second.sh("git checkout .")
    log = worked.run("log")[1]
    for words in (["recover", worked.alerts()[0]["id"]], ["restore", worked.last_change()]):
        code, out, _ = worked.run(*words, "--dry-run")
        assert (code, out.partition("\n")[0]) == (0, "would be restored: app.py")
        assert (worked.added(), worked.run("log")[1]) == ([], log)
        subprocess.run(["git", "apply", "--check"], input=out.encode(), cwd=worked.root, check=True)
    said = worked.run("recover", worked.alerts()[0]["id"])[2]
    assert worked.text("app.py") == whole
    assert worked.run(*said.split()[-2:])[0] == 0
    assert worked.text("app.py") == f"# app.py\n{LINES}"


def test_status_says_whose_work_which_lines_and_what_to_do(repo):
    one, other = (repo.chat(f"{each * 8}-e410-4ee2-86f6-e66e75aa{each * 4}") for each in "12")
    one.send(one.PROMPT, prompt="Fix the login bug")
    one.change("app.py", "line 3\n", "A's work\n")
    other.sh("git reset --hard")
    code, out, _ = repo.run("status")
    lines = out.splitlines()
    assert (code, lines[0]) == (
        1,
        'Lost: work of chat "Fix the login bug" (Claude Code, 1111) in "app.py"',
    )
    assert lines[1].startswith('  Taken out by chat "75aa2222" with `git reset` at ')
    assert lines[2:6] == ["    +++ b/app.py", "    @@ -4,1 +4,1 @@", "    -line 3", "    +A's work"]
    assert lines[6].endswith(f"rollwatch workspace recover {repo.alerts()[0]['id']}")
    assert not any(word in out.lower() for word in ("byzantine", "invalidate", "e410"))


def test_without_git_a_plain_directory_is_still_copied_and_merged(plain, first, monkeypatch):
    first.sh("true")
    monkeypatch.setenv("PATH", "")
    first.change("app.py", "line 3\n", "A's work\n")
    change = plain.last_change()
    plain.change("app.py", "line 4\n", "typed\n")
    assert plain.run("restore", change)[:2] == (0, "merged: app.py\n")
    assert "line 3\ntyped\n" in plain.text("app.py")
