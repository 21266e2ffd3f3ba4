"""The policy of docs/settings.md, through `rollwatch check` and through a worker."""

import json
import re
from pathlib import Path

import pytest

from tests.support.processes import Worker, run_rollwatch

MANUAL = Path(__file__).parents[2] / "docs/settings.md"
POLICY = (
    re.search(r"### Mutes.*?```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    + """
[[mute]]
namespace = "lapsed"
rules = ["incomplete_undo"]
reason = "It was to be mended by then."
until = 2020-01-01

[[mute]]
namespace = "for-now"
rules = ["incomplete_undo"]
reason = "It will be mended by then."
until = 2999-01-01T00:00:00Z
"""
)


def left_behind(*keys):
    writes = [{"op": "write", "branch": "a", "key": k, "digest": "x", "before": ""} for k in keys]
    return [*writes, {"op": "abort", "branch": "a"}]


def erased(back_to):
    """A loser's undo takes out a survivor's later write."""
    return [
        {"op": "write", "branch": "a", "key": "k", "digest": "x", "before": back_to},
        {"op": "write", "branch": "b", "key": "k", "digest": "y"},
        {"op": "undo", "branch": "a", "key": "k", "digest": back_to},
        {"op": "abort", "branch": "a"},
        {"op": "commit", "branch": "b"},
    ]


SILENT = {"for-now": left_behind("k"), "cache/evicted": erased(back_to="")}
LOUD = {
    "agent-memory": left_behind("lessons/1", "plan"),
    "lapsed": left_behind("k"),
    "cache/stale": erased(back_to="older"),
    "cache/leftover": left_behind("k"),
    "files": erased(back_to=""),
}
EXPECTED = {
    ("agent-memory", "incomplete_undo", "plan"),
    ("lapsed", "incomplete_undo", "k"),
    ("cache/stale", "orphaned_effect", "k"),
    ("cache/leftover", "incomplete_undo", "k"),
    ("files", "orphaned_effect", "k"),
}


@pytest.fixture
def config(tmp_path):
    (path := tmp_path / "rollwatch.toml").write_text(POLICY)
    return path


def lines(histories):
    return "".join(
        json.dumps({"namespace": namespace, "run": "r", "seq": seq} | event) + "\n"
        for namespace, events in histories.items()
        for seq, event in enumerate(events)
    )


def found(result):
    alerts = map(json.loads, result.stdout.splitlines())
    return {(alert["namespace"], alert["rule"], *alert["keys"]) for alert in alerts}


def test_check_holds_back_only_what_the_policy_covers_and_counts_it(config):
    events = lines(SILENT | LOUD)
    result = run_rollwatch("check", "-", "--format", "json", "--config", config, input=events)
    assert (result.returncode, found(result)) == (1, EXPECTED)
    assert "Muted 2 incomplete_undo, 1 orphaned_effect" in result.stderr


def test_what_is_muted_changes_no_exit_code(config):
    assert run_rollwatch("check", "-", input=lines(SILENT)).returncode == 1
    assert run_rollwatch("check", "-", "--config", config, input=lines(SILENT)).returncode == 0


def test_a_worker_agrees(config, pipeline_env):
    with Worker(pipeline_env, "--config", config) as worker:
        sent = run_rollwatch("send", "-", env=pipeline_env, input=lines(SILENT | LOUD))
        assert sent.returncode == 0, sent.stderr
        worker.wait_until(lambda: worker.metric("rollwatch_muted_total") >= 3, "the mutes")
        worker.wait_until(lambda: worker.metric("rollwatch_alerts_total") >= 5, "the alerts")
        options = ("--from-start", "--until-idle", "0.5", "--format", "json")
        assert found(run_rollwatch("alerts", *options, env=pipeline_env)) == EXPECTED
        assert worker.metric("rollwatch_muted_total", rule="incomplete_undo") == 2
