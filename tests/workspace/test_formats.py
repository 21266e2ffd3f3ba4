"""A journal that an earlier release wrote opens whole."""

import json
import shutil
import tarfile
import time
from pathlib import Path

import pytest

from monitor.workspace.journal import folder_for, make_folder
from tests.workspace.support import Checkout, killed_at


@pytest.fixture
def old(tmp_path, wait):
    with tarfile.open(Path(__file__).with_name("golden") / "format-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    checkout = Checkout(tmp_path.resolve() / "project")
    make_folder(folder := folder_for(str(checkout.root)))
    shutil.copytree(tmp_path / "journal", folder, dirs_exist_ok=True)
    checkout.then = json.loads((tmp_path / "alerts.json").read_text())
    wait(int(checkout.then[-1]["detected_at"] - time.time()) + 60)
    return checkout


def test_its_alerts_dismissals_and_copies(old):
    dismissed, standing = (alert["id"] for alert in old.then)
    assert [alert["id"] for alert in old.alerts("--all")] == [dismissed, standing]
    assert [alert["id"] for alert in old.alerts()] == [standing]
    assert 'Taken out by chat "B"' in old.run("status")[1]
    assert old.recover() == (0, ["restored: app.py"])
    assert old.run("recover", dismissed)[:2] == (0, "restored: notes.md\n")
    assert {"A's lost work", "A's dismissed work"} < set(old.added())


def test_its_authors_and_its_changes(old, asking):
    lines = old.run("log", "lib.py")[1].splitlines()
    assert [each.split("  ")[2] for each in lines[::2]] == ['chat "B"', "a person", 'chat "A"']
    assert old.run("restore", lines[2].split()[0], "--dry-run")[1].count("-typed") == 1
    chat = old.chat("B", "claude")
    chat.begin(command="git checkout lib.py")
    assert all(each in chat.questions[0] for each in ('chat "A"', "a person"))
    assert 'chat "B"' not in chat.questions[0]


def test_its_copy_of_a_secret_goes(old):
    assert b"hunter" in Path(folder_for(str(old.root)), "journal.sqlite").read_bytes()
    old.run("status")
    assert b"hunter" not in old.stored()


def test_a_kill_while_it_is_upgraded(old):
    killed_at("monitor.workspace.migration._credit", old, "status")
    assert old.recover() == (0, ["restored: app.py"])
