import asyncio
import os
import random
import shutil
import subprocess
import threading

import pytest

from monitor import ByzantineRollbackViolation, RollbackContaminationError, RollbackDivergenceError
from monitor.sdk.conformance import Conformance
from tests.sdk.support import Signal, Taped


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "repo"
    (root / "src").mkdir(parents=True)
    (root / "empty").mkdir()
    (root / "src/app.py").write_text("v0")
    (root / "run.sh").write_text("true")
    (root / "run.sh").chmod(0o750)
    (root / "link").symlink_to("src/app.py")
    return root


@pytest.fixture
def workspace(watch, root):
    return watch.directory("repo", root)


def contents(root):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return None if path.is_dir() else (path.read_bytes(), path.stat().st_mode)

    return {str(path.relative_to(root)): describe(path) for path in root.rglob("*")}


def shell(workspace, branch, command, **options):
    with workspace.tool_call(branch, **options):
        subprocess.run(command, shell=True, cwd=workspace.path, check=True)


@pytest.mark.parametrize("way", ["rollback", "restore"])
@pytest.mark.parametrize(
    "command",
    [
        "echo x > new; mkdir -p deep/er; echo y > deep/er/file",
        "printf v1 > src/app.py",
        "chmod -x run.sh; rm link; ln -s /nowhere link",
        "rm -r src empty run.sh",
        "rm -r src; echo now a file > src",
        "rm run.sh; mkdir run.sh; touch run.sh/inside",
        "mv src lib; ln -s lib src",
        "touch \"$(printf 'odd\\377\\nname')\"",
    ],
)
def test_a_rollback_puts_everything_back(watch, workspace, root, b, command, way):
    before = contents(root)
    shell(workspace, b, command)
    assert contents(root) != before
    b.rollback() if way == "rollback" else workspace.restore(b)
    assert (contents(root), b.state, watch.verdicts()) == (before, "lost", [])


def test_changes_belong_to_the_tool_call_and_the_rest_to_outsiders(watch, workspace, root, a, b):
    shell(workspace, a, "touch from-a; mkdir .git; touch .git/index")
    (root / "from-a-person").touch()
    with pytest.raises(subprocess.CalledProcessError):
        shell(workspace, b, "touch from-b; false")
    writes = [(e.branch, e.key) for e in watch.events if e.op == "write"]
    assert writes == [("a", "from-a"), (None, "from-a-person"), ("b", "from-b")]


def test_an_edit_that_keeps_size_and_time_is_seen(watch, workspace, root, b):
    path = root / "src/app.py"
    status = path.stat()
    with workspace.tool_call(b):
        path.write_text("v1")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert watch.events[-1].key == "src/app.py"


@pytest.mark.parametrize("writer", ["committed", "undecided", "outsider"])
def test_a_restore_that_would_erase_anothers_file_is_refused(watch, workspace, root, a, b, writer):
    shell(workspace, b, "touch from-b")
    shell(workspace, None if writer == "outsider" else a, "touch precious")
    if writer == "committed":
        a.commit()
    with watch.refuses(ByzantineRollbackViolation, "orphaned_effect"):
        workspace.restore(b)
    assert (root / "from-b").exists()
    b.rollback()
    a.commit()
    assert ((root / "from-b").exists(), (root / "precious").exists()) == (False, True)
    assert watch.verdicts() == []


def test_an_edit_since_the_last_tool_call_is_noticed_before_a_restore(workspace, root, b):
    shell(workspace, b, "touch from-b")
    (root / "src/app.py").write_text("typed by a person")
    with pytest.raises(ByzantineRollbackViolation):
        workspace.restore(b)
    b.rollback()
    assert (root / "src/app.py").read_text() == "typed by a person"


def test_a_set_is_restored_to_its_earliest_checkpoint(watch, workspace, root, a, b):
    before = contents(root)
    shell(workspace, a, "echo a >> src/app.py")
    shell(workspace, b, "echo b >> src/app.py")
    workspace.restore(b, a)
    assert (contents(root), watch.verdicts()) == (before, [])


def test_a_checkpoint_that_holds_a_losers_file_is_refused(watch, workspace, a, b):
    shell(workspace, a, "touch from-a")
    shell(workspace, b, "touch from-b")
    a.rollback()
    with watch.refuses(RollbackDivergenceError, "contaminated_checkpoint"):
        workspace.restore(b)


@pytest.mark.parametrize("way", ["rollback", "restore"])
def test_what_could_not_be_put_back_is_found_by_reading_back(workspace, root, b, way):
    shell(workspace, b, "rm run.sh; mkdir -p run.sh/.git; touch run.sh/.git/ignored new")
    with pytest.raises(RollbackDivergenceError, match="did not work") as caught:
        b.rollback() if way == "rollback" else workspace.restore(b)
    assert (caught.value.alert.keys, (root / "new").exists()) == (["run.sh"], False)
    shutil.rmtree(root / "run.sh")
    b.rollback() if way == "rollback" else workspace.restore(b)
    assert (root / "run.sh").read_text() == "true"


@pytest.mark.parametrize(
    ("options", "command", "tainted"),
    [
        ({}, "echo more >> src/app.py", True),
        ({"overwrites": True}, "echo new > src/app.py", False),
        ({"reads": ["src"]}, "ls src", True),
        ({"reads": "link"}, "cat link", True),
        ({"reads": ["run.sh"]}, "cat run.sh", False),
    ],
)
def test_reads_are_declared_or_implied_by_an_edit(
    watch, workspace, a, b, options, command, tainted
):
    (workspace.path / "src/app.py").write_text("v0\n")
    shell(workspace, b, "echo b > src/app.py")
    shell(workspace, a, command, **options)
    b.rollback()
    if tainted:
        with watch.refuses(RollbackContaminationError, "contaminated_read"):
            a.commit()
    else:
        a.commit()
        assert watch.verdicts() == []


def test_nothing_is_written_through_a_link_that_leads_outside(workspace, root, tmp_path, a, b):
    outside = tmp_path / "outside"
    outside.mkdir()
    shell(workspace, b, "rm src/app.py")
    shell(workspace, a, "rmdir src; ln -s ../outside src")
    with pytest.raises(RollbackDivergenceError):
        b.rollback()
    assert list(outside.iterdir()) == []
    with pytest.raises(ValueError, match="outside"):
        workspace.read_text("src/anything")


def test_reconcile_runs_a_tool_again(watch, workspace, root, a, b):
    shell(workspace, b, "printf b >> src/app.py")
    shell(workspace, a, "printf a >> src/app.py")
    a.run.reconcile(a, reexecute=lambda retry: shell(workspace, retry, "printf a >> src/app.py"))
    assert (workspace.read_text("src/app.py"), watch.verdicts()) == ("v0a", [])


def test_any_rollback_or_restore_that_is_allowed_leaves_the_others_files(tmp_path):
    chance, restored = random.Random(0), 0
    for number in range(25):
        (root := tmp_path / str(number)).mkdir()
        watch = Taped()
        workspace, run, history = watch.directory("d", root), watch.run(), []
        for _ in range(20):
            live, roll = run.open_branches(), chance.random()
            if roll < 0.2 or not live:
                run.branch(parent=chance.choice([None, None, *live]))
            elif roll < 0.7:
                name, text = chance.choice("xyz"), str(len(history))
                with workspace.tool_call(branch := chance.choice(live), overwrites=True):
                    (root / name).write_text(text)
                history.append((branch, name, text))
            elif roll < 0.78:
                chance.choice(live).commit()
            elif roll < 0.86:
                chance.choice(live).rollback()
            else:
                try:
                    workspace.restore(*set(chance.choices(live, k=2)))
                    restored += 1
                except (ByzantineRollbackViolation, RollbackDivergenceError):
                    pass
            expected = {name: text for branch, name, text in history if not branch.lost}
            assert {path.name: path.read_text() for path in root.iterdir()} == expected
        run.rollback(*run.open_branches())
        assert watch.verdicts() == []
    assert restored


def test_overlapping_calls_do_not_wait_and_own_only_what_they_name(watch, workspace, root, a, b):
    async def tool(branch, both_inside):
        async with workspace.tool_call(branch, edits=branch.name):
            await both_inside.wait()
            (root / branch.name).touch()
            (root / f"scratch-{branch.name}").touch()
            await both_inside.wait()

    async def main():
        both_inside = asyncio.Barrier(2)
        await asyncio.gather(tool(a, both_inside), tool(b, both_inside))

    asyncio.run(main())
    writes = {(e.branch, e.key) for e in watch.events if e.op == "write"}
    assert writes == {("a", "a"), ("b", "b"), (None, "scratch-a"), (None, "scratch-b")}
    a.commit()
    b.rollback()
    assert [(root / name).exists() for name in ("a", "b", "scratch-b")] == [True, False, True]
    assert [(each.rule, each.keys) for each in watch.alerts] == [
        ("evidence_gap", ["scratch-a", "scratch-b"])
    ]


def test_the_innermost_call_is_the_one_that_acts(watch, workspace, root, a, b):
    with workspace.tool_call(a):
        shell(workspace, b, "touch inner")
        (root / "outer").touch()
    assert [(e.branch, e.key) for e in watch.events if e.op == "write"] == [
        ("b", "inner"),
        ("a", "outer"),
    ]


def test_a_rollback_waits_for_the_losers_own_call_in_another_thread(watch, workspace, root, b):
    inside, rolling_back = Signal(), Signal()

    def tool():
        with workspace.tool_call(b):
            inside.set()
            rolling_back.wait()
            subprocess.run("touch late", shell=True, cwd=root, check=True)

    (thread := threading.Thread(target=tool)).start()
    inside.wait()
    rolling_back.set()
    b.rollback()
    thread.join()
    assert ((root / "late").exists(), watch.verdicts()) == (False, [])


def test_a_hidden_path_stays_hidden_in_events_and_refusals(root):
    watch = Taped(hash_keys=True, labels={"team": "x"})
    workspace, loser = watch.directory("repo", root), watch.run().branch()
    shell(workspace, loser, "touch src/mine", reads="src")
    (root / "src/theirs").touch()
    with pytest.raises(ByzantineRollbackViolation) as caught:
        workspace.restore(loser)
    assert caught.value.alert.keys == [watch.key("src/theirs")]
    assert "src" not in repr(watch.events)
    assert watch.events[-1].labels == {"team": "x"}


def test_with_no_home_the_journal_is_the_watchs_own(watch, root, b, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    workspace = watch.directory("repo", root)
    shell(workspace, b, "rm run.sh")
    b.rollback()
    assert (root / "run.sh").read_text() == "true"


class Files:
    def __init__(self, workspace):
        self.workspace, self.root = workspace, workspace.path

    def put(self, key, text):
        with self.workspace.tool_call(edits=key, overwrites=True):
            (self.root / key).write_text(text)

    def get(self, key):
        return self.workspace.read_text(key)

    def delete(self, key):
        with self.workspace.tool_call(command=f"rm {key}"):
            (self.root / key).unlink()

    def peek(self, key):
        return (self.root / key).read_text() if (self.root / key).exists() else None


class TestConformance(Conformance):
    asks_first = False

    @pytest.fixture(params=["plain", "repo"])
    def store(self, watch, request):
        return Files(watch.directory("repo", request.getfixturevalue(request.param).root))
