"""Copies are for their owner alone, within an age and a size."""

import os
import random
import shlex
import shutil
from pathlib import Path

import pytest

from monitor.workspace import keeping
from monitor.workspace.directory import Directory
from monitor.workspace.journal import FILE_NAME, folder_for
from tests.support.waiting import wait_for
from tests.workspace.support import ROLLWATCH, Checkout


def journal_of(checkout):
    return Path(folder_for(str(checkout.root)), FILE_NAME)


def pack(checkout, **limit):
    assert keeping.pack(str(checkout.root), folder_for(str(checkout.root)), **limit)


def wait_for_packing(checkout):
    def is_packing():
        with Directory(str(checkout.root)).journal() as journal:
            return journal.state.get("packing_until")

    wait_for(lambda: not is_packing(), "the copies had been packed")


def size_of(folder):
    return sum(each.stat().st_size for each in folder.rglob("*") if each.is_file())


def test_only_the_owner_can_read_the_journal(repo, first):
    mask = os.umask(0)
    try:
        first.sh("echo A >> app.py")
    finally:
        os.umask(mask)
    path = journal_of(repo)
    assert [each.stat().st_mode & 0o077 for each in (path, path.parent)] == [0, 0]
    assert not path.is_relative_to(repo.root)


def test_old_copies_and_alerts_go_and_standing_work_stays_watched(repo, first, second, wait):
    with first:
        first.sh("echo an-old-secret >> app.py; echo standing >> lib.py")
    with second:
        second.sh("git checkout app.py")
    wait(keeping.AGE - 7200)
    assert len(repo.alerts()) == 1
    assert b"an-old-secret" in repo.stored()
    wait(14400)
    assert repo.alerts("--all") == []
    assert b"an-old-secret" not in repo.stored()
    second.sh("git stash")
    assert repo.verdicts() == [("orphaned_effect", "B", "A", ["lib.py"])]
    assert repo.recover() == (0, ["restored: lib.py"])


def test_a_turn_is_forgotten_whole(repo, first, wait):
    with first:
        first.sh("echo A >> app.py")
        wait(600)
        first.sh("git checkout .")
    wait(keeping.AGE - 300)
    assert repo.alerts("--all") == []


def test_over_the_size_lost_work_is_the_last_to_go(repo, first, second):
    first.write("precious", "A's work\n" * 10_000)
    second.sh("git clean -f")
    for seed in range(8):
        second.write("churn", random.Random(seed).randbytes(150_000).hex())
    pack(repo, most_bytes=1_000_000)
    assert size_of(journal_of(repo).parent / "copies.git") <= 1_000_000
    assert repo.recover() == (0, ["restored: precious"])


def test_the_journals_of_unused_and_deleted_directories_go(repo, first, tmp_path, wait):
    unused, deleted = (Checkout(tmp_path.resolve() / name) for name in ("unused", "deleted"))
    for each in (unused, deleted):
        each.root.mkdir()
        each.chat("A").write("file", "text")
    shutil.rmtree(deleted.root)
    for seconds, expected in ((7200, [True, False]), (keeping.AGE, [False, False])):
        wait(seconds)
        first.sh("true")
        assert [journal_of(each).parent.exists() for each in (unused, deleted)] == expected


@pytest.mark.parametrize("megabytes", [3, pytest.param(20, marks=pytest.mark.chaos)])
def test_a_growing_log_is_stored_about_once(repo, first, megabytes):
    chance, log, folder = random.Random(0), repo / "run.log", journal_of(repo).parent
    for size in (megabytes * 10**6, *[100_000] * 9):
        end = first.begin(command="./serve")
        with log.open("a") as file:
            file.write(chance.randbytes(size // 2).hex("\n", 40))
        end()
    wait_for_packing(repo)
    assert any(folder.glob("copies.git/objects/pack/*.pack"))
    assert size_of(folder) < log.stat().st_size + keeping._MOST_LOOSE
    whole = log.read_bytes()
    first.sh("rm run.log")
    assert (repo.run("restore", repo.last_change())[0], log.read_bytes() == whole) == (0, True)


@pytest.mark.parametrize(
    "name", [".env.local", "prod.env", "keys/id_rsa", "tls/server.KEY", "conf/secrets.yaml"]
)
def test_a_secret_is_watched_but_never_copied(repo, first, second, name):
    first.sh(f"mkdir -p keys tls conf; echo hunter-2 > {name}; echo shown > .env.example")
    second.sh("git clean -fd")
    code, lines = repo.recover()
    assert (code, b"hunter" in repo.stored(), repo.text(".env.example")) == (1, False, "shown\n")
    assert any(line.startswith(f"failed: {name}: there is no copy") for line in lines)


def test_a_file_that_was_ever_ignored_is_not_copied(repo, first):
    first.sh("mkdir build; echo hunter-2 > build/token; echo hunter-3 > late")
    pack(repo)
    assert b"hunter-3" in repo.stored()
    first.sh("echo late > .gitignore")
    first.sh("rm .gitignore")
    wait_for_packing(repo)
    first.sh("echo more >> build/token; echo more >> late")
    assert b"hunter" not in repo.stored()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_ignore_patterns(repo, first, second, encoding):
    first.sh("echo hunter-1 > early.log")
    patterns = "# ours\r\n*.log \r\n\r\n/data/\r\n"
    (repo / ".rollwatchignore").write_bytes(patterns.encode(encoding))
    repo.sh("git add .rollwatchignore; git commit -m ignore")
    first.sh("mkdir -p data src/data; echo hunter-2 | tee data/a src/b.log; echo A > src/data/c")
    second.sh("git clean -fd")
    assert repo.verdicts() == [("orphaned_effect", "B", "A", ["src/data/c"])]
    assert b"hunter" not in repo.stored()


def test_ignore_patterns_mean_the_same_in_an_ascii_locale(repo, first):
    first.sh("true")
    (repo / ".rollwatchignore").write_bytes("café.txt\n".encode())
    (repo / "café.txt").write_text("hunter\n")
    in_ascii = "LC_ALL=C PYTHONCOERCECLOCALE=0 PYTHONUTF8=0"
    log = repo.sh(f"{in_ascii} {shlex.join(map(str, ROLLWATCH))} workspace log")
    assert (log.splitlines()[1:], b"hunter" in repo.stored()) == (["    A .rollwatchignore"], False)


def test_an_ignore_file_that_cannot_be_read_copies_nothing_and_says_why(repo, first):
    first.sh("true")
    (repo / ".rollwatchignore").write_bytes("*.log\n".encode("utf-16"))
    repo.sh("echo hunter > run.log")
    code, _, said = repo.run("status")
    assert (code, "is not UTF-8" in said, b"hunter" in repo.stored()) == (2, True, False)


def test_forget(repo, first, second):
    first.sh("mkdir d; echo hunter-1 > d/token; echo kept > other")
    pack(repo)
    first.sh("echo hunter-2 >> d/token")
    second.sh("git clean -f other")
    assert repo.run("forget", "d")[0] == 0
    first.sh("echo hunter-3 >> d/token")
    assert b"hunter" not in repo.stored()
    assert repo.recover() == (0, ["restored: other"])
    assert (repo.run("forget")[0], journal_of(repo).parent.exists()) == (0, False)


def test_neither_a_commands_words_nor_a_prompts_secrets_are_kept(repo, first):
    first.send(first.PROMPT, prompt="deploy with TOKEN=hunter and hunter-2 please")
    first.sh("KEY=hunter; touch new; true hunter")
    assert b"hunter" not in repo.stored()
    assert 'chat "deploy with and please"' in repo.run("log")[1]
