"""A prepared transaction's writes count once this process commits it."""

import psycopg
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from tests.postgres.support import DRIVERS, ROWS, new_branch, play, unwatched

SELL = "UPDATE stock SET qty = qty - 1 WHERE sku = 'a'"
PREPARE = ["L: BEGIN", f"L: {SELL}", "L: PREPARE TRANSACTION 'sale'"]
COMMIT = "COMMIT PREPARED 'sale'"


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize(
    ("script", "qty", "rules"),
    [
        ([*PREPARE, f"L: {COMMIT}", "L: commit!"], 9, []),
        ([*PREPARE, f"-: {COMMIT}", "L: abort!"], 9, ["incomplete_undo"]),
        ([*PREPARE, "L: ROLLBACK PREPARED 'sale'", "L: abort!"], 10, []),
        (
            [
                *PREPARE,
                "W: SELECT * FROM stock",
                f"L: {COMMIT}",
                "L: UPDATE stock SET qty = 10 WHERE sku = 'a'",
                "L: abort!",
            ],
            10,
            [],
        ),
        ([*PREPARE, f"psql: {COMMIT}", "L: abort!"], 9, ["evidence_gap"]),
        ([*PREPARE, "L: abort!", "-: ROLLBACK PREPARED 'sale'"], 10, ["evidence_gap"]),
        (
            [
                "L: BEGIN",
                "L: SELECT sell('a', false), sell('a', true)",
                PREPARE[2],
                f"L: {COMMIT}",
                "L: abort!",
            ],
            9,
            ["incomplete_undo"],
        ),
    ],
)
def test_prepared_transactions(agent, shop, driver, script, qty, rules):
    seen = agent(play, driver, shop, "\n".join(script))
    assert unwatched(shop, "SELECT qty FROM stock WHERE sku = 'a'") == [(str(qty),)]
    assert seen.rules() == rules


def through_psycopg(url):
    with psycopg.connect(url) as connection:
        connection.tpc_begin(connection.xid(1, "sale", "shop"))
        connection.execute(SELL)
        connection.tpc_prepare()
        connection.tpc_commit()


def through_sqlalchemy(url):
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with Session(engine, twophase=True) as session, session.begin():
        session.execute(text(SELL))
    engine.dispose()


def lose(url, work):
    unwatched(url, ROWS)
    with new_branch("L") as branch:
        work(url)
    branch.abort()


@pytest.mark.parametrize("work", [through_psycopg, through_sqlalchemy])
def test_the_libraries_own_interfaces(agent, shop, work):
    seen = agent(lose, shop, work)
    assert (seen.acts(), seen.rules()) == (["L write stock/a"], ["incomplete_undo"])
