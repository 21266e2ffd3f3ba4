"""L loses, and every other branch commits at the end unless its script says otherwise."""

import time

import psycopg
import pytest
from tenacity import Retrying, stop_after_attempt

from monitor.engine.engine import Engine
from monitor.engine.history import judge
from tests.postgres import support
from tests.postgres.support import ROWS, new_branch, play, unwatched, winner


def stock(change, sku="a"):
    return f"UPDATE stock SET {change} WHERE sku = '{sku}'"


SELL, SELL_3, ADD_BACK = stock("qty = qty - 1"), stock("qty = qty - 3"), stock("qty = qty + 1")
PUT_BACK = stock("qty = 10")
ORDER = "INSERT INTO orders (ref, status) VALUES ('r2', 'new')"
CLAIM = f"{ORDER} ON CONFLICT DO NOTHING"
CANCEL = "DELETE FROM orders WHERE ref = 'r2'"
DROP = "DELETE FROM lines WHERE order_id = 1 AND n = 2"
LOSE = "L: abort!"

COMPENSATIONS = {
    "left behind": ([f"L: {ORDER}", LOSE], ["incomplete_undo"]),
    "deleted again": ([f"L: {ORDER}", f"L: {CANCEL}", LOSE], []),
    "put back": ([f"L: {SELL}", f"L: {SELL}", f"L: {PUT_BACK}", LOSE], []),
    "put back but for an ignored column": (
        [f"L: {SELL}", "L: " + stock("qty = 10, updated_at = now()"), LOSE],
        [],
    ),
    "put back in part": (
        ["L: " + stock("qty = 1, note = 'x'"), f"L: {PUT_BACK}", LOSE],
        ["incomplete_undo"],
    ),
    "inserted again": (
        ["L: DELETE FROM lines WHERE n = 2", "L: INSERT INTO lines VALUES (1, 2)", LOSE],
        [],
    ),
    "the cascade forgotten": (
        ["L: DELETE FROM orders", "L: INSERT INTO orders VALUES (1, 'r1', 'a', 'open')", LOSE],
        ["incomplete_undo"],
    ),
    "added back twice": (
        [f"L: {SELL}", f"L: {ADD_BACK}", f"L: {ADD_BACK}", LOSE],
        ["incomplete_undo"],
    ),
    "by the parent": ([f"L/a: {SELL}", "L/a: commit!", f"L: {ADD_BACK}", LOSE], []),
    "by a later step": (
        [f"L/a: {ORDER}", "L/a: commit!", f"L/b: {CANCEL}", "L/b: commit!", LOSE],
        [],
    ),
    "after the loss": ([f"L: {SELL}", f"L: {ADD_BACK}", LOSE, f"L: {ORDER}"], ["zombie_write"]),
    "erases a winner's change": (
        [f"L: {SELL}", f"W: {SELL_3}", "W: commit!", f"L: {PUT_BACK}", LOSE],
        ["orphaned_effect", "unproven_read"],
    ),
    "erases an unwatched change": (
        [f"L: {SELL}", f"psql: {SELL_3}", f"L: {PUT_BACK}", LOSE],
        ["orphaned_effect", "unreported_write"],
    ),
    "an unwatched client sets the loser's value again": (
        [f"L: {SELL}", f"L: {ADD_BACK}", LOSE, f"psql: {SELL}", f"W: {SELL}"],
        [],
    ),
    "adds back on top": ([f"L: {SELL}", f"W: {SELL_3}", f"L: {ADD_BACK}", LOSE], ["unproven_read"]),
    "adds back in a later step": (
        [f"L/a: {SELL}", "L/a: commit!", f"W: {SELL_3}", f"L/b: {ADD_BACK}", LOSE],
        ["covered_write", "unexplained_undo"],
    ),
    "adds back to the value that it found": (
        [f"L: {SELL}", f"W: {SELL}", f"V: {ADD_BACK}", f"L: {ADD_BACK}", LOSE],
        ["unproven_read"],
    ),
    "removes its own item": (
        [
            "L: " + stock("tags = tags || '{l}'"),
            "W: " + stock("tags = tags || '{w}'"),
            "L: " + stock("tags = array_remove(tags, 'l')"),
            LOSE,
        ],
        ["covered_write", "unexplained_undo"],
    ),
    "two losers add back in any order": (
        [
            f"L: {SELL}",
            f"M: {SELL_3}",
            f"L: {ADD_BACK}",
            LOSE,
            "M: " + stock("qty = qty + 3"),
            "M: abort!",
        ],
        [],
    ),
    "a loser adds back what another had erased": (
        [
            f"L: {SELL}",
            f"M: {SELL_3}",
            f"L: {PUT_BACK}",
            LOSE,
            "M: " + stock("qty = qty + 3"),
            "M: abort!",
        ],
        ["unexplained_undo"],
    ),
    "built on two losers whose changes cancel out": (
        [f"L: {SELL}", f"M: {ADD_BACK}", f"W: {SELL_3}", f"M: {SELL}", "M: abort!", LOSE],
        ["covered_write"],
    ),
    "covered and never taken out": ([f"L: {SELL}", f"W: {SELL_3}", LOSE], ["covered_write"]),
    "a winner that sets what it once found": (
        [f"W: {SELL}", f"V: {SELL_3}", "V: commit!", f"W: {PUT_BACK}"],
        ["unexplained_undo"],
    ),
    "adopted": ([f"L: {CLAIM}", f"W: {CLAIM}", "W: commit!", LOSE], []),
    "adopted and then deleted": (
        [f"L: {CLAIM}", f"W: {CLAIM}", "W: commit!", f"L: {CANCEL}", LOSE],
        ["orphaned_effect"],
    ),
    "adopted by another loser": (
        [f"L: {CLAIM}", f"M: {CLAIM}", LOSE, "M: abort!"],
        ["incomplete_undo"],
    ),
    "a delete that a winner wanted too": ([f"L: {DROP}", f"W: {DROP}", LOSE], []),
    "a lock that two winners try for": ([f"W: {CLAIM}", f"V: {CLAIM}", f"W: {CANCEL}"], []),
}


def while_sold(query, change=SELL, undo=ADD_BACK):
    return [f"L: {change}", f"W: {query}", f"L: {undo}", LOSE]


def while_ordered(query):
    return while_sold(query, ORDER, CANCEL)


DIRTY, MAYBE = ["contaminated_read"], ["unproven_read"]
GONE = ("DELETE FROM stock WHERE sku = 'a'", "INSERT INTO stock VALUES ('a', 10, 'apple')")
READS = {
    "whole row": (while_sold("SELECT * FROM stock WHERE sku = %s <- 'a'"), DIRTY),
    "by key, without it": (while_sold("SELECT qty FROM stock WHERE sku = %s <- 'a'"), DIRTY),
    "all rows": (while_sold('SELECT s.sku, s."qty" AS q FROM public.stock s'), DIRTY),
    "joined": (
        while_sold("SELECT o.id, s.* FROM orders o LEFT JOIN stock AS s ON s.sku = o.sku"),
        DIRTY,
    ),
    "a new row's key": (while_ordered("SELECT id FROM orders"), DIRTY),
    "a deleted row": (while_sold("SELECT note FROM stock WHERE sku = 'a'", *GONE), DIRTY),
    "another row": (while_sold("SELECT * FROM stock WHERE sku = 'b'"), []),
    "another column": (while_sold("SELECT sku, note FROM stock"), []),
    "another table": (while_sold("SELECT count(*) FROM orders"), []),
    "a filter that a new row fails": (while_ordered("SELECT * FROM orders WHERE ref = 'r1'"), []),
    "aggregate": (while_sold("SELECT sum(qty) FROM stock"), MAYBE),
    "aggregate of one row": (while_sold("SELECT sum(qty) FROM stock WHERE sku = 'a'"), MAYBE),
    "no key": (while_sold("SELECT qty FROM stock"), MAYBE),
    "expression": (while_sold("SELECT sku, qty * 2 FROM stock"), MAYBE),
    "whole row in an expression": (while_sold("SELECT sku, to_json(s) FROM stock s"), MAYBE),
    "filter that passes": (while_sold("SELECT sku FROM stock WHERE qty = 9"), MAYBE),
    "filter that hides": (while_sold("SELECT * FROM stock WHERE qty = 10"), MAYBE),
    "a deleted row among many": (while_sold("SELECT * FROM stock", *GONE), MAYBE),
    "subquery": (while_sold("SELECT id, (SELECT min(qty) FROM stock) FROM orders"), MAYBE),
    "a new row that hides another": (
        while_sold(
            "SELECT s.sku, o.id FROM stock s LEFT JOIN orders o USING (sku) WHERE o.id IS NULL",
            "INSERT INTO orders VALUES (2, 'r2', 'b')",
            CANCEL,
        ),
        MAYBE,
    ),
    "view": (while_sold("SELECT * FROM low_stock"), MAYBE),
    "copied": (while_sold("INSERT INTO log SELECT qty FROM stock"), MAYBE),
    "an update that it hid from": (while_sold(f"{stock('qty = 0')} AND qty = 10"), MAYBE),
    "a conflict": (while_ordered(f"? {ORDER}"), MAYBE),
    "before": (["W: SELECT * FROM stock", f"L: {SELL}", f"L: {ADD_BACK}", LOSE], []),
    "after": ([f"L: {SELL}", f"L: {ADD_BACK}", LOSE, "W: SELECT sum(qty) FROM stock"], []),
    "not yet committed": (
        ["L: BEGIN", f"L: {SELL}", "W: SELECT * FROM stock", "L: ROLLBACK", LOSE],
        [],
    ),
    "compensated and not yet committed": (
        [f"L: {SELL}", "L: BEGIN", f"L: {ADD_BACK}", "W: SELECT * FROM stock", "L: COMMIT", LOSE],
        DIRTY,
    ),
    "an old snapshot": (
        [
            f"L: {SELL}",
            "W: BEGIN ISOLATION LEVEL REPEATABLE READ",
            "W: SELECT 1",
            f"L: {ADD_BACK}",
            LOSE,
            "W: SELECT * FROM stock",
            "W: COMMIT",
        ],
        DIRTY,
    ),
    "a loser's value that equals a winner's outdated one": (
        [
            f"L: {SELL}",
            f"V: {SELL}",
            f"M: {SELL}",
            f"L: {ADD_BACK}",
            LOSE,
            "V: commit!",
            "W: SELECT * FROM stock WHERE sku = 'a'",
            f"M: {ADD_BACK}",
            "M: abort!",
        ],
        MAYBE,
    ),
    "a leftover": (
        [f"L: {SELL}", LOSE, "-: SELECT * FROM stock"],
        ["incomplete_undo", "residue_read"],
    ),
    "a leftover that was repaired by hand": (
        [f"L: {SELL}", LOSE, f"psql: {PUT_BACK}", "W: SELECT * FROM stock"],
        ["incomplete_undo"],
    ),
}
CASES = COMPENSATIONS | READS


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.parametrize("case", CASES)
def test_verdict(agent, shop, driver, case):
    lines, rules = CASES[case]
    seen = agent(play, driver, shop, "\n".join(lines))
    assert seen.rules() == rules
    if case in READS and rules in (DIRTY, MAYBE):
        assert "W" in [alert.victim for alert in seen.alerts()]
    for alert in seen.alerts():
        if alert.event_class == "byzantine_rollback":
            assert alert.rule in [a.rule for a in judge(alert.evidence, time.time(), Engine())]


def test_a_compensation_is_an_undo(agent, shop):
    lines = [f"L: {SELL}", f"L: {ORDER}", f"L: {CANCEL}", f"L: {PUT_BACK}", LOSE]
    seen = agent(play, "psycopg", shop, "\n".join(lines))
    assert seen.acts() == [
        *("L write stock/a", "L write orders/2"),
        *("L undo orders/2", "L undo stock/a"),
    ]


def test_undoing_a_delete_that_a_winner_adopted(agent, shop):
    lines = [f"L: {DROP}", f"W: {DROP}", "L: INSERT INTO lines VALUES (1, 2)", LOSE]
    # The winner's statement has no stamp of its own, so it may be placed after the insert.
    rules = agent(play, "psycopg", shop, "\n".join(lines)).rules()
    assert rules in (["orphaned_effect"], ["contaminated_read"])


def fail_once(url, statements):
    unwatched(url, ROWS)
    with psycopg.connect(url, autocommit=True) as connection:
        for attempt in Retrying(stop=stop_after_attempt(2)):
            with attempt:
                for sql in statements:
                    connection.execute(sql)
                assert attempt.retry_state.attempt_number == 2


LOOK = "SELECT * FROM stock WHERE sku = 'a'"


@pytest.mark.parametrize(
    ("statements", "rules"),
    [
        ([CLAIM], []),
        ([f"{ORDER} ON CONFLICT (ref) DO UPDATE SET status = 'new'"], []),
        ([LOOK, stock("note = 'sold', updated_at = now()")], []),
        ([LOOK, SELL], ["covered_write", "unproven_retry"]),
        (["INSERT INTO orders (status) VALUES ('new')"], ["incomplete_undo"]),
    ],
)
def test_a_retry_with_no_compensation(agent, shop, statements, rules):
    assert agent(fail_once, shop, statements).rules() == rules


def start_a_saga(url):
    unwatched(url, ROWS)
    with psycopg.connect(url, autocommit=True) as connection:
        with new_branch("L") as loser:
            connection.execute(SELL)
        with winner("W"):
            connection.execute(SELL_3)
    return loser.hand_over()


def end_the_saga(url, token, sql):
    with psycopg.connect(url, autocommit=True) as connection, support.watch.adopt(token) as loser:
        connection.execute(sql)
    loser.abort()


@pytest.mark.parametrize(
    ("sql", "verdict"), [(ADD_BACK, "unverified"), (stock("qty = 0", "b"), "damage")]
)
def test_a_compensation_in_another_process(agent, shop, sql, verdict):
    first = agent(start_a_saga, shop)
    with support.Agent() as other:
        first.events += other(end_the_saga, shop, first.result, sql).events
    assert first.verdict() == verdict, first.alerts()
    assert "evidence_gap" not in first.rules()
