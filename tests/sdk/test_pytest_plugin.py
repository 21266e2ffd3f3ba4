"""The plugin, in a pytest of its own, on the examples of docs/python-agents.md and some more."""

import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.waiting import PATIENCE

PAGE = (Path(__file__).parents[2] / "docs/python-agents.md").read_text()
MORE = """
from monitor import RollbackContaminationError

def dirty(watch):
    data, run = watch.mapping("m"), watch.run()
    with run.branch("loser") as loser:
        data["k"] = 1
    with run.branch("reader") as reader:
        data["k"]
    loser.rollback()
    return reader

def test_refused(watch):
    dirty(watch).commit()

def test_caught(watch):
    with pytest.raises(RollbackContaminationError):
        dirty(watch).commit()

def test_fails_anyway(watch):
    dirty(watch).commit(force=True)
    assert 1 == 2

@pytest.mark.rollwatch(expect="zombie_write")
def test_expects_in_vain(watch):
    pass

@pytest.fixture
def harmful(watch):
    yield
    dirty(watch).commit(force=True)

def test_teardown(harmful):
    pass

def test_unverified(watch):
    with watch.run().branch() as branch:
        watch.namespace("n").write("k", 1, before=0)
        watch.namespace("n").read("k", 7)
    branch.commit()

class TestOwnFixture:
    @pytest.fixture
    def watch(self):
        return "wrist"

    def test_own(self, watch):
        assert watch == "wrist"
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    examples = re.findall(r"```python\n(.*?)```", PAGE.partition("Test for it")[2], re.DOTALL)
    (folder / "test_app.py").write_text("\n".join([*examples, MORE]))
    options = ["-p", "pytest_rollwatch", "--strict-markers", "--junitxml=out.xml"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    return {case.get("name"): [each.tag for each in case] for case in cases}, done.stdout


def test_each_test_gets_its_verdict_once(session):
    assert session[0] == {
        "test_a_cancelled_booking_leaves_nothing": ["failure"],
        "test_without_the_guard_a_quote_uses_a_losers_price": [],
        "test_refused": ["failure"],
        "test_caught": [],
        "test_fails_anyway": ["failure"],
        "test_expects_in_vain": ["failure"],
        "test_teardown": ["error"],
        "test_unverified": [],
        "test_own": [],
    }


@pytest.mark.parametrize(
    ("heading", "shown"),
    [
        ("test_a_cancelled_booking_leaves_nothing", r"incomplete_undo.*booking.*12A.*rolled back"),
        ("test_refused", r"RollbackContaminationError.*rollwatch refusal.*loser.*reader"),
        ("test_fails_anyway", r"assert 1 == 2.*contaminated_read: "),
        ("test_expects_in_vain", r"expected zombie_write"),
        ("warnings summary", r"test_unverified.*UnverifiedRollbackWarning.*UNVERIFIED"),
    ],
)
def test_the_report_has_the_timeline(session, heading, shown):
    part = re.search(rf" {heading} [_=]+\n(.*?)\n(_{{3,}}|={{3,}}) ", session[1], re.DOTALL)[1]
    assert re.search(shown, part, re.DOTALL), part
