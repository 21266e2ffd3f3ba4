"""Unmodified applications under `rollwatch run`, such as the example of docs/integrations.md."""

from pathlib import Path

import pytest

from monitor.postgres import scripts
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
    assert outcome.stdout == f"orders placed: {placed}\n"
    if flags:
        assert outcome.verdict() == "clean"
    else:
        assert outcome.rules()[0] == ["incomplete_undo"]
        assert {key for alert in outcome.alerts() for key in alert["keys"]} == {"orders/1"}
        assert "incomplete_undo" in outcome.said


CRASHES = """
import asyncio, sys, traceback
import asyncpg, psycopg

async def main(url):
    plain, other = psycopg.connect(url), await asyncpg.connect(url)
    for fail in (
        lambda: other.fetch("INSERT INTO stock VALUES ($1, NULL)", "x"),
        lambda: other.execute("SELECT 1 / 0"),
        lambda: plain.execute("CREATE TEMP TABLE t (n int UNIQUE INITIALLY DEFERRED)"
                              "; INSERT INTO t VALUES (1), (1)").connection.commit(),
    ):
        try:
            await fail()
        except Exception:
            traceback.print_exc()
    await other.close()
    plain.close()

asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.parametrize(
    ("watched", "said"), [(("stock",), "(watching stock)"), ((), "(watching no table")]
)
def test_errors_look_the_same_and_the_summary_names_the_tables(server, tmp_path, watched, said):
    url = new_database(server, (EXAMPLE / "schema.sql").read_text(), watched=())
    unwatched(url, scripts.install(watched, []))
    outcome = both_ways(tmp_path, CRASHES, url)
    assert outcome.stderr.count("Traceback") == 3
    assert f"database {url.rpartition('/')[2]} {said}" in outcome.said
