"""Runs each example as a user would, and reads what it prints."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.waiting import PATIENCE

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def sections(request, tmp_path):
    """The output of the example that the test is named after, split at its headings."""
    script = EXAMPLES / f"{request.node.name.removeprefix('test_')}.py"
    done = subprocess.run(
        [sys.executable, script],
        env={**os.environ, "XDG_STATE_HOME": str(tmp_path)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, done.stderr) == (0, "")
    found = re.split(r"^== .*\n", done.stdout, flags=re.MULTILINE)[1:]
    assert found[-1].endswith("alerts: 0\n")
    return found


def figures(text):
    return {name: int(number) for name, number in re.findall(r"^(.+): (\d+)", text, re.MULTILINE)}


def test_every_example_has_a_test():
    assert all(f"test_{path.stem}" in globals() for path in EXAMPLES.glob("*.py"))


def test_pruned_restore(sections):
    harm, alert, guarded, fixed = sections
    assert "files: app.py\n" in harm
    assert "orphaned_effect" in alert
    assert "refused: orphaned_effect, retry_safe=False\nfiles: app.py, parser.py\n" in guarded
    assert "files: app.py, parser.py\n" in fixed


def test_rechunked_cache(sections):
    harm, alerts, fixed = map(figures, sections)
    assert 0 < harm["wrong answers"] < 40
    assert alerts["residue_read"] == harm["wrong answers"]
    assert (alerts["journal_key_drift"], alerts["incidents"]) == (1, 1)
    assert fixed["wrong answers"] == 0


def test_skipped_index(sections):
    harm, alert, fixed = sections
    assert "indexes: none" in harm
    assert "contaminated_read" in alert
    assert "columns: id, customer, region\nindexes: orders_by_customer" in fixed


def test_shared_log(sections):
    shared, isolated = figures(sections[0]), figures(sections[2])
    behind, passed, diverged, flagged = shared.values()
    assert passed == 50
    assert 0 < flagged == diverged <= behind
    assert "replay_divergence" in sections[1]
    assert list(isolated.values()) == [0, 50, 0, 0, 0]


def test_langgraph_quote(sections):
    harm, alert, fixed = sections
    assert "quote: 3\nprice in the Store: 100\n" in harm
    assert "contaminated_read" in alert
    assert "quote: 300\n" in fixed
