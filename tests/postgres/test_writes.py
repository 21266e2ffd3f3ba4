"""Writes are reported when their transaction commits, and never otherwise."""

import pytest

from tests.postgres.support import DRIVERS, play

SELL_A, SELL_B = (f"UPDATE stock SET qty = qty - 1 WHERE sku = '{sku}'" for sku in "ab")
CASES = {
    "one row": (["UPDATE stock SET qty = %s WHERE sku = %s <- 3, 'a'"], ["stock/a"]),
    "bulk": (["UPDATE stock SET qty = 0"], ["stock/a", "stock/b"]),
    "no row": (["UPDATE stock SET qty = 0 WHERE false"], []),
    "unwatched table": (["INSERT INTO log VALUES ('x')"], []),
    "upsert": (
        ["INSERT INTO stock VALUES ('a', 1), ('c', 1) ON CONFLICT (sku) DO UPDATE SET qty = 5"],
        ["stock/a", "stock/c"],
    ),
    "CTE": (
        [f"WITH sold AS ({SELL_A} RETURNING sku) INSERT INTO orders (sku) SELECT sku FROM sold"],
        ["orders/2", "stock/a"],
    ),
    "merge": (
        ["MERGE INTO stock USING (SELECT 'b' k) s ON sku = k WHEN MATCHED THEN DELETE"],
        ["stock/b"],
    ),
    "cascade": (["DELETE FROM orders"], ["lines/1/1", "lines/1/2", "orders/1"]),
    "truncate": (["TRUNCATE orders CASCADE"], ["lines/1/1", "lines/1/2", "orders/1"]),
    "new key": (["UPDATE stock SET sku = 'x/%' WHERE sku = 'a'"], ["stock/a", "stock/x%2F%25"]),
    "through a view": (["UPDATE low_stock SET qty = 1 WHERE sku = 'a'"], ["stock/a"]),
    "trailing comment": ([f"{SELL_A}; -- it's sold"], ["stock/a"]),
    "quiet client": (["SET client_min_messages = error", "DISCARD TEMP", SELL_A], ["stock/a"]),
    "after a reset": (["SELECT 1", "RESET ALL", SELL_A], ["stock/a"]),
    "commit": (["BEGIN", SELL_A, SELL_A, SELL_B, "COMMIT"], ["stock/a", "stock/b"]),
    "rollback": (["BEGIN", SELL_A, "ROLLBACK", SELL_B], ["stock/b"]),
    "never committed": (["BEGIN", SELL_A], []),
    "chain": (["BEGIN", SELL_A, "COMMIT AND CHAIN", SELL_B, "ROLLBACK"], ["stock/a"]),
    "commit after a failure": (["BEGIN", SELL_A, "? SELECT 1 / 0", "COMMIT"], []),
    "commit after bad syntax": (["BEGIN", SELL_A, "? SELECT FROM FROM", "COMMIT"], []),
    "failed statement": ([f"? WITH x AS ({SELL_A}) INSERT INTO lines VALUES (9, 1)"], []),
    "savepoint": (
        ["BEGIN", SELL_A, 'SAVEPOINT "S"', SELL_B, "? SELECT 1 / 0", 'ROLLBACK TO "S"', "END"],
        ["stock/a"],
    ),
    "savepoints of one name": (
        [
            *("BEGIN", "SAVEPOINT s", SELL_A, "SAVEPOINT s", SELL_B, "RELEASE s"),
            *("ROLLBACK TO SAVEPOINT S", "DELETE FROM lines WHERE n = 1", "COMMIT"),
        ],
        ["lines/1/1"],
    ),
    "in one call": ([f"BEGIN; {SELL_A}; {SELL_B}; COMMIT"], ["stock/a", "stock/b"]),
    "rolled back in one call": ([f"BEGIN; {SELL_A}; ROLLBACK"], []),
    "failed in one call": ([f"? {SELL_A}; SELECT 1 / 0"], []),
    "no net change": (["BEGIN", SELL_A, "UPDATE stock SET qty = 10 WHERE sku = 'a'", "END"], []),
    "function": (["SELECT sell('a', false)"], ["stock/a"]),
    "function that catches its error": (["SELECT sell('a', true)"], []),
    "functions in turn": (["SELECT sell('a', true), sell('b', false)"], ["stock/b"]),
    "functions in a transaction": (
        ["BEGIN", "SELECT sell('a', false)", "SELECT sell('b', true)", "COMMIT"],
        ["stock/a"],
    ),
    "block that commits and rolls back": (
        [f"DO $$ BEGIN {SELL_A}; COMMIT; {SELL_B}; ROLLBACK; END $$"],
        ["stock/a"],
    ),
}


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("case", CASES)
def test_what_is_reported(agent, shop, driver, case):
    statements, keys = CASES[case]
    seen = agent(play, driver, shop, "\n".join(f"A: {each}" for each in statements))
    assert sorted(seen.acts()) == [f"A write {key}" for key in keys]
    assert seen.rules() == []


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_call_that_cannot_be_followed_is_unverified(agent, shop, driver):
    seen = agent(play, driver, shop, f"A: BEGIN; {SELL_A}; ROLLBACK; {SELL_B}")
    assert seen.acts() == []
    assert seen.rules() == ["evidence_gap"]


def test_the_database_gives_the_order_and_values_stay_out(agent, shop):
    script = """
        A: BEGIN
        A: UPDATE stock SET note = 'secret one' WHERE sku = 'a'
        B: UPDATE stock SET note = 'secret two' WHERE sku = 'b'
        A: COMMIT
        B: UPDATE stock SET note = 'secret two' WHERE sku = 'a'
    """
    seen = agent(play, "psycopg", shop, script)
    assert seen.acts() == ["B write stock/b", "A write stock/a", "B write stock/a"]
    writes = [event for event in seen.events if event.op == "write"]
    assert writes[0].seq < writes[1].seq < writes[2].seq
    assert writes[2].before == writes[1].digest
    assert all(event.exact and event.source for event in seen.events)
    assert "secret" not in repr(seen.events)
    assert len({event.namespace for event in seen.events}) == 1
