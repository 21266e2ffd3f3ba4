import psycopg
import pytest

from tests.postgres.support import TABLES, new_database, unwatched
from tests.support.processes import run_rollwatch

ODD = """
CREATE SCHEMA "Bill ing";
CREATE TABLE "Bill ing"."it's; \\ $$ ""é" (id integer PRIMARY KEY, "Up dated" date);
CREATE TABLE events (id integer PRIMARY KEY) PARTITION BY RANGE (id);
CREATE TABLE early PARTITION OF events DEFAULT;
"""
ODD_NAME = "Bill ing.it's; \\ $$ \"é"


@pytest.fixture
def url(server):
    return new_database(server, TABLES + ODD, watched=())


def watched(url):
    sql = "SELECT DISTINCT relname FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid"
    return sorted(name for (name,) in unwatched(url, f"{sql} WHERE tgname ~ 'rollwatch'"))


def test_install_again_and_uninstall(url):
    tables = ["--table", "stock", "--table", ODD_NAME, "--table", "events"]
    for _ in range(2):
        done = run_rollwatch("postgres", "install", url, *tables, "--ignore-column", "Up dated")
        assert (done.returncode, done.stderr) == (0, "")
    assert f" in postgres/{url.rpartition('/')[2]}/" in done.stdout
    assert watched(url) == ["early", "events", ODD_NAME.partition(".")[2], "stock"]
    assert run_rollwatch("postgres", "uninstall", url, *tables[2:]).returncode == 0
    assert watched(url) == ["stock"]
    assert run_rollwatch("postgres", "uninstall", url).returncode == 0
    assert watched(url) == []
    assert unwatched(url, "SELECT to_regnamespace('rollwatch')") == [(None,)]


def test_print_gives_a_migration_with_no_database(url):
    unwatched(url, run_rollwatch("postgres", "install", "--print", "--table", "Orders").stdout)
    assert watched(url) == ["orders"]
    unwatched(url, run_rollwatch("postgres", "uninstall", "--print").stdout)
    assert watched(url) == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--table", "log"], "log has no primary key"),
        (["--table", "no such'table"], 'there is no table "no such\'table"'),
        (["--table", "low_stock"], "low_stock is not a table"),
        (["--table", "early"], "early is a partition: choose events"),
        (["--ignore-column", "stock.sku"], "sku is in the primary key of stock"),
        (["--ignore-column", "update_at"], "none of these tables has a column update_at"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(url, words, cause):
    done = run_rollwatch("postgres", "install", url, "--table", "stock", *words)
    assert done.returncode == 2
    assert cause in done.stderr
    assert done.stderr.count("\n") == 1
    assert unwatched(url, "SELECT to_regnamespace('rollwatch')") == [(None,)]


@pytest.mark.parametrize(
    "template",
    [
        "postgresql://nobody:hunter2@{address}/postgres",
        "postgresql+asyncpg://test:hunter2@{address}/missing",
        "postgresql://test:x@hunter2@{address}/postgres",
        "postgresql://test:hunter2/x@{address}/postgres",
        "postgresql://test:hunter2%zz@{address}/postgres",
        "mysql://test:hunter2@{address}/postgres",
        "password=hunter2 hunter2",
    ],
)
def test_a_password_never_shows(server, template):
    given = template.format(address=server.partition("@")[2])
    done = run_rollwatch("postgres", "install", given, "--table", "stock")
    assert done.returncode == 2
    assert "hunter2" not in done.stdout + done.stderr


def test_it_does_not_queue_behind_a_long_transaction(url):
    with psycopg.connect(url) as holder:
        holder.execute("UPDATE stock SET qty = 1")
        done = run_rollwatch("postgres", "install", url, "--table", "stock")
    assert done.returncode == 2
    assert "a transaction holds one of the tables" in done.stderr
