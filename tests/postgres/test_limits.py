"""What is withheld is unverified, and the application's statement always goes on."""

from pathlib import Path
from time import monotonic_ns
from unittest import mock

import psycopg
import pytest

from monitor.sdk.integrations.postgres import clock
from monitor.settings import load_settings
from tests.postgres.support import TABLES, new_database, play, unwatched, winner

SELL = "UPDATE stock SET qty = qty - 1 WHERE sku = 'a'"
GRANT = "GRANT ALL ON ALL TABLES IN SCHEMA public TO clerk"


@pytest.fixture(scope="module", autouse=True)
def _clerk(server):
    unwatched(f"{server}/postgres", "CREATE ROLE clerk")


@pytest.fixture
def url(server):
    return new_database(server)


def fill(rows, note="NULL"):
    return f"INSERT INTO stock SELECT n::text, 1, {note} FROM generate_series(1, {rows}) n"


@pytest.mark.parametrize(
    ("setup", "statement", "reason"),
    [
        ("SELECT 1", fill(10_001), "more of stock than one notice can tell"),
        ("SELECT 1", fill(40, "repeat('x', 1000000)"), "more of stock than one notice can tell"),
        ("SELECT 1", f"{SELL} AND qty IN ({'10,' * 250_000}0)", "too long to follow"),
        (
            "SELECT 1",
            f"{fill(9_000)} UNION SELECT 'a', 1, NULL ON CONFLICT DO NOTHING".replace("NULL", "''"),
            "more of stock than one notice can tell",
        ),
        ("SET log_min_messages = info", SELL, "in the server's log"),
        (
            "GRANT UPDATE ON stock TO clerk; SET ROLE clerk",
            "UPDATE stock SET qty = 1",
            "may not select every row of stock",
        ),
        (
            f"{GRANT}; ALTER TABLE stock ENABLE ROW LEVEL SECURITY; "
            "CREATE POLICY own ON stock USING (sku = 'a'); SET ROLE clerk",
            SELL,
            "may not select every row of stock",
        ),
        (
            "ALTER FUNCTION sell SECURITY DEFINER; SET ROLE clerk",
            "SELECT sell('a', false)",
            "may not select every row of stock",
        ),
        ("DROP FUNCTION rollwatch.may_show", "UPDATE stock SET qty = 1", "SQLSTATE 42883"),
        ("ALTER TABLE stock RENAME sku TO code", "UPDATE stock SET qty = 1", "the key of stock"),
    ],
    ids=lambda text: text[:20],
)
def test_withheld_rows(agent, url, setup, statement, reason):
    seen = agent(play, "psycopg", url, f"L: {setup}\nL: {statement}\nL: abort!")
    assert unwatched(url, "SELECT sum(qty) <> 30 FROM stock") == [("t",)]
    [alert] = seen.alerts()
    assert (seen.acts(), alert.rule) == ([], "evidence_gap")
    assert reason in alert.summary


def test_the_largest_statement_that_is_followed(agent, shop):
    seen = agent(play, "asyncpg", shop, f"L: {fill(10_000)}\nL: abort!")
    [alert] = seen.alerts()
    assert (alert.rule, alert.key_count) == ("incomplete_undo", 10_000)


def test_an_ordinary_role_is_watched(agent, url):
    script = f"L: {GRANT}; SET ROLE clerk\nL: SELECT sell('a', false)\nL: abort!"
    assert agent(play, "psycopg", url, script).rules() == ["incomplete_undo"]


def test_a_transaction_that_outlasts_its_branch(agent, shop):
    script = f"L: BEGIN\nL: {fill(10_001)}\nL: abort!\nL: COMMIT"
    assert agent(play, "psycopg", shop, script).rules() == ["evidence_gap"]


def sell_while_a_clock_jumps(url):
    with psycopg.connect(url, autocommit=True) as connection, winner():
        connection.execute("INSERT INTO stock VALUES ('a', 10)")
        # Only the difference of the two clocks shows, so ours can jump in the server's place.
        with mock.patch.object(clock, "monotonic_ns", lambda: monotonic_ns() + 20 * 10**9):
            connection.execute(SELL)


def test_a_clock_that_is_set(agent, url):
    [alert] = agent(sell_while_a_clock_jumps, url).alerts()
    assert alert.rule == "evidence_gap"
    assert "clock was set" in alert.summary


def test_a_new_column_between_a_write_and_its_compensation(agent, url):
    script = f"""
        L: {SELL}
        psql: ALTER TABLE stock ADD colour text
        W: SELECT * FROM stock WHERE sku = 'b'
        L: UPDATE stock SET qty = 10 WHERE sku = 'a'
        L: abort!
    """
    assert agent(play, "psycopg", url, script).verdict() != "damage"


def test_partitions_and_the_applications_own_triggers(agent, server):
    tables = """
        CREATE TABLE events (id integer PRIMARY KEY, seen integer) PARTITION BY RANGE (id);
        CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10);
        CREATE TABLE late (seen integer, id integer PRIMARY KEY);
        ALTER TABLE events ATTACH PARTITION late DEFAULT;
        CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN UPDATE events SET seen = 1 WHERE id = NEW.id; RETURN NULL; END';
        CREATE TRIGGER see AFTER INSERT ON events FOR EACH ROW EXECUTE FUNCTION see();
    """
    url = new_database(server, TABLES + tables, watched=("stock", "events"))
    script = """
        L: INSERT INTO events VALUES (1), (11)
        L: INSERT INTO late (id) VALUES (12)
        L: DELETE FROM early
        L: TRUNCATE events
        L: abort!
    """
    seen = agent(play, "psycopg", url, script)
    assert seen.acts() == [f"L {op} events/{n}" for op in ("write", "undo") for n in (1, 11, 12)]
    assert seen.rules() == []


def test_a_namesake_in_another_schema_never_pages(agent, server):
    url = new_database(
        server, TABLES + "CREATE SCHEMA other CREATE TABLE stock (LIKE public.stock);"
    )
    script = """
        L: DELETE FROM public.stock WHERE sku = 'a'
        W: SET search_path = other
        W: SELECT * FROM stock WHERE sku = 'a'
        L: INSERT INTO public.stock VALUES ('a', 10, 'apple')
        L: abort!
    """
    assert agent(play, "psycopg", url, script).rules() == ["unproven_read"]


def test_a_copy_of_a_database_has_a_namespace_of_its_own(agent, server, url):
    name = url.rpartition("/")[2]
    unwatched(url, f"CREATE DATABASE {name}_copy TEMPLATE {name}")
    first, second = (agent(play, "psycopg", each, f"A: {SELL}") for each in (url, f"{url}_copy"))
    assert first.events[0].namespace != second.events[0].namespace


@pytest.mark.parametrize(
    ("ending", "rules"),
    [
        (["L: UPDATE stock SET qty = qty + 1 WHERE sku = 'a'"], []),
        ([f"W: {SELL}", "L: UPDATE stock SET qty = qty + 1 WHERE sku = 'a'"], []),
        ([], ["incomplete_undo"]),
        ([f"W: {SELL}"], ["covered_write"]),
        ([f"W: {SELL}", "L: UPDATE stock SET qty = 10 WHERE sku = 'a'"], ["orphaned_effect"]),
    ],
)
def test_the_recipe_for_sagas(agent, shop, tmp_path, ending, rules):
    page = (Path(__file__).parents[2] / "docs/integrations.md").read_text()
    recipe = page.partition("## PostgreSQL")[2].partition("```toml\n")[2].partition("```")[0]
    config = tmp_path / "rollwatch.toml"
    config.write_text(recipe.replace("/shop/", f"/{shop.rpartition('/')[2]}/"))
    looks = ["W: SELECT qty FROM stock WHERE sku = 'a'", "W: SELECT sum(qty) FROM stock"]
    seen = agent(play, "psycopg", shop, "\n".join([f"L: {SELL}", *looks, *ending, "L: abort!"]))
    assert "contaminated_read" in seen.rules()
    policy = load_settings(environ={"ROLLWATCH_CONFIG": str(config)}).policy
    assert sorted(alert.rule for alert in seen.alerts(policy)) == rules
