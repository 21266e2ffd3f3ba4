"""`recover` and `status`, with odd files, later edits and kills."""

import json
import os
import random

import pytest

from monitor.workspace import files
from tests.workspace.support import killed_at

ODD_NAMES = [
    b"with space",
    b"-rf",
    b"new\nline",
    b"not utf-8 \xff",
    b":(glob)*[a]",
    b'"quoted\\',
    b"\x1b[31m<script>$(id)",
    "é日本".encode(),
    b"x" * 255,
]


@pytest.fixture
def erased(repo, first, second):
    with first:
        first.change("app.py", "line 3\n", "A's work\n")
    with second:
        second.sh("git stash")
    return repo


def contents(root):
    def describe(path):
        return os.readlink(path) if path.is_symlink() else (path.read_bytes(), path.stat().st_mode)

    return {p.name: describe(p) for p in root.iterdir() if p.is_symlink() or p.is_file()}


@pytest.mark.parametrize("is_committed", [False, True])
def test_odd_files_come_back_as_they_were(repo, first, second, tmp_path, is_committed):
    with first:
        end = first.begin(command="make")
        for name in ODD_NAMES:
            (repo / os.fsdecode(name)).write_bytes(name)
        (repo / "binary").write_bytes(random.Random(0).randbytes(3_000_000))
        repo.sh("touch empty; ln -s /nowhere dangling; ln -s .. up; ln -sf lib.py app.py")
        repo.sh("echo key > private; chmod 600 private; mkfifo pipe")
        end()
        first.sh("git add -A; git commit -m odd" if is_committed else "true")
    before = contents(repo.root)
    with second:
        command = "git reset --hard HEAD~1" if is_committed else "git stash -u"
        told = second.sh(command)["systemMessage"]
    assert len(contents(repo.root)) == 4
    _, shown, _ = repo.run("status", "--html", str(report := tmp_path / "report.html"))
    assert "\x1b" not in told + shown
    assert "<script>$" not in report.read_text() and "orphaned_effect" in report.read_text()
    code, lines = repo.recover()
    assert (code, len(lines), contents(repo.root)) == (0, len(ODD_NAMES) + 6, before)


@pytest.mark.parametrize("format_name", ["ocsf", "ecs", "cef"])
def test_status_has_the_formats_of_check(erased, format_name):
    code, out, _ = erased.run("status", "--format", format_name)
    assert (code, len(out.splitlines()), erased.alerts()[0]["id"] in out) == (1, 1, True)


def test_a_conflict_leaves_the_file_and_writes_the_lost_version_beside_it(erased):
    erased.change("app.py", "line 3\n", "typed\n")
    (erased / "app.py.rollwatch-lost").write_text("somebody's")
    before = contents(erased.root)
    code, [line] = erased.recover()
    assert (code, line.endswith("the lost version is in app.py.rollwatch-lost-2")) == (1, True)
    assert "A's work" in erased.text("app.py.rollwatch-lost-2")
    assert before.items() < contents(erased.root).items()


@pytest.mark.parametrize(
    "later",
    [
        "rm app.py; mkdir app.py; echo x > app.py/inside",
        "ln -sf ../outside app.py",
        r"printf '\0binary' > app.py",
        "rm app.py; mkfifo app.py",
    ],
)
def test_whatever_has_taken_the_files_place_is_left_alone(erased, later):
    look = "stat -c '%F %s %i' app.py; cat ../outside app.py/inside"
    erased.sh(f"echo outside > ../outside; {later}")
    before = erased.sh(look, check=False)
    assert (erased.recover()[0], erased.sh(look, check=False)) == (1, before)
    assert "A's work" in erased.text("app.py.rollwatch-lost")


def test_a_new_file_that_is_ignored_by_now_is_not_overwritten(repo, first, second):
    first.write("local", "A's work\n")
    second.sh("git clean -f")
    repo.sh("echo local >> .gitignore; echo typed > local")
    assert (repo.recover()[0], repo.text("local")) == (1, "typed\n")


def test_recovering_twice_changes_nothing_more(erased):
    [alert] = erased.alerts()
    erased.run("recover", alert["id"])
    erased.change("app.py", "A's work\n", "improved\n")
    assert erased.run("recover", alert["id"])[:2] == (0, "")
    assert "improved" in erased.text("app.py")
    assert erased.run("recover", "rw-unknown")[0] == 2


def test_the_agent_may_recover_in_the_same_turn(repo, first, second):
    with first:
        first.change("app.py", "line 3\n", "A's work\n")
    with second:
        alert_id = second.sh("git checkout .")["systemMessage"].split()[-1]
        end = second.begin(command="rollwatch workspace recover")
        assert repo.run("recover", alert_id)[0] == 0
        assert end() == {}
    assert (second.last_word, repo.verdicts("--all")) == ({}, [])
    second.sh("git stash")
    assert repo.verdicts() == [("orphaned_effect", "B", "A", ["app.py"])]


@pytest.mark.parametrize("function", ["os.replace", "monitor.workspace.recovery.report_back"])
def test_a_kill_in_the_middle_of_recovering_loses_nothing(erased, function):
    erased.change("app.py", "line 20\n", "typed\n")
    [alert] = erased.alerts()
    killed_at(function, erased, "recover", alert["id"])
    assert "typed" in erased.text("app.py")
    assert erased.run("recover", alert["id"])[0] == 0
    assert erased.sh("git diff -U0 | grep '^+[^+]'") == "+A's work\n+typed\n"
    assert (erased.sh("git status --short"), erased.alerts()) == (" M app.py\n", [])


def test_a_file_too_large_to_copy_is_reported_and_never_overwritten(repo, first, second):
    size = files.LARGEST_COPY + 1
    with first:
        first.sh(f"truncate -s {size} huge; echo A >> app.py")
    with second:
        second.sh("git clean -f; git checkout .")
    repo.sh(f"truncate -s {size} app.py")
    code, lines = repo.recover()
    assert (code, [line.split(": ")[:2] for line in lines]) == (
        1,
        [["conflict", "app.py"], ["failed", "huge"]],
    )
    assert (repo / "app.py").stat().st_size == size
    assert "huge" in json.dumps(repo.alerts())
