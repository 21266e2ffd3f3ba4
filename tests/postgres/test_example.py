"""The example of docs/postgres.md, from the first command to the alert."""

from pathlib import Path

import pytest

from tests.postgres.support import new_database, unwatched
from tests.run.both_ways import both_ways
from tests.support.processes import run_rollwatch

EXAMPLE = Path(__file__).parents[2] / "examples/postgres"


@pytest.mark.parametrize(("flags", "placed"), [([], 2), (["--fixed"], 1)])
def test_a_retried_node_that_inserts_its_order_twice(server, tmp_path, flags, placed):
    url = new_database(server, (EXAMPLE / "schema.sql").read_text(), watched=())
    done = run_rollwatch("postgres", "install", url, "--table", "orders", "--table", "stock")
    assert done.returncode == 0

    def take_rows():
        rows = unwatched(url, "SELECT * FROM orders JOIN stock USING (sku) ORDER BY id")
        unwatched(url, "TRUNCATE orders RESTART IDENTITY; UPDATE stock SET qty = 10")
        return rows

    env = {"DATABASE_URL": url, "LANGSMITH_TRACING": "false"}
    outcome = both_ways(tmp_path, EXAMPLE / "agent.py", *flags, world=take_rows, env=env)
    print(outcome.said)
    assert outcome.stdout == f"orders placed: {placed}\n"
    if flags:
        assert outcome.verdict() == "clean"
    else:
        assert outcome.rules()[0] == ["incomplete_undo"]
        assert {key for alert in outcome.alerts() for key in alert["keys"]} == {"orders/1"}
        assert "incomplete_undo" in outcome.said
