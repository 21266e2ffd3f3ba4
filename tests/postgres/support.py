"""A watched process of its own, since the hooks cannot be taken off a library again."""

import asyncio
import multiprocessing
import os
import re
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from secrets import token_hex

import asyncpg
import psycopg

import monitor
from monitor.engine.engine import Engine
from monitor.engine.history import judge
from monitor.model.policy import Policy
from monitor.postgres import scripts
from monitor.sdk.instrument.seen import seen
from monitor.settings import load_settings
from tests.support.servers import reserved_port
from tests.support.waiting import PATIENCE, wait_for

DRIVERS = ("psycopg", "psycopg-async", "psycopg-client-side", "asyncpg")
TABLES = """
CREATE TABLE stock (
    sku text PRIMARY KEY, qty integer NOT NULL, note text, tags text[] DEFAULT '{}',
    updated_at timestamptz DEFAULT now());
CREATE TABLE orders (id serial PRIMARY KEY, ref text UNIQUE, sku text, status text);
CREATE TABLE lines (
    order_id integer REFERENCES orders ON DELETE CASCADE, n integer, PRIMARY KEY (order_id, n));
CREATE TABLE log (line text);
CREATE VIEW low_stock AS SELECT * FROM stock WHERE qty < 100;
CREATE FUNCTION sell(what text, fail boolean) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE stock SET qty = qty - 1 WHERE sku = what;
    IF fail THEN RAISE 'sold out'; END IF;
EXCEPTION WHEN raise_exception THEN
END $$;
"""
ROWS = """
DELETE FROM orders; DELETE FROM stock;
INSERT INTO stock (sku, qty, note) VALUES ('a', 10, 'apple'), ('b', 20, 'pear');
INSERT INTO orders VALUES (1, 'r1', 'a', 'open'); INSERT INTO lines VALUES (1, 1), (1, 2);
ALTER SEQUENCE orders_id_seq RESTART 2;
"""

DIGEST_KEY = "the key of the tests"

events = []
watch = None


def new_database(server, tables=TABLES, watched=("stock", "orders", "lines")):
    url = f"{server}/shop_{token_hex(4)}"
    unwatched(f"{server}/postgres", f"CREATE DATABASE {url.rpartition('/')[2]}")
    ignored = ["updated_at"] if "stock" in watched else []
    unwatched(url, tables + (scripts.install(watched, ignored) if watched else ""))
    return url


@lru_cache(4)
def _plain_connection(url):
    connection = psycopg.pq.PGconn.connect(url.encode())
    connection.notice_handler = lambda notice: None
    return connection


def unwatched(url, sql):
    """Through libpq alone, so that it is unwatched in a watched process too."""
    result = _plain_connection(url).exec_(sql.encode())
    assert not result.error_message, result.error_message.decode()
    rows = [[result.get_value(r, c) for c in range(result.nfields)] for r in range(result.ntuples)]
    return [tuple(None if value is None else value.decode() for value in row) for row in rows]


@dataclass
class Seen:
    result: object
    events: list

    def acts(self, *ops):
        """Such as "L write stock/a", in the order of their reports."""
        chosen = [each for each in self.events if each.op in (ops or ("write", "undo"))]
        return [f"{e.branch or '-'} {e.op} {e.key or e.prefix}" for e in chosen]

    def alerts(self, policy=None):
        engine = Engine(load_settings().timing, policy or Policy())
        return [a for a in judge(self.events, time.time(), engine) if a.event_class != "hazard"]

    def rules(self):
        return sorted({alert.rule for alert in self.alerts()})

    def verdict(self):
        kinds = {alert.event_class for alert in self.alerts()}
        return "damage" if "byzantine_rollback" in kinds else "unverified" if kinds else "clean"


def _instrument(environment):
    global watch
    os.environ.update(environment)
    watch = monitor.instrument(on_event=events.append, digest_key=DIGEST_KEY)


def _observe(function, arguments):
    events.clear()
    seen.faults.clear()
    result = function(*arguments)
    assert not seen.faults, seen.faults
    return Seen(result, list(events))


class Agent(ProcessPoolExecutor):
    def __init__(self, processes=1, **environment):
        context = multiprocessing.get_context("spawn")
        super().__init__(processes, context, _instrument, (environment,))

    def start(self, function, *arguments):
        return self.submit(_observe, function, arguments)

    def __call__(self, function, *arguments):
        return self.start(function, *arguments).result(4 * PATIENCE)


def flush():
    return watch.flush(PATIENCE)


def new_branch(name="A"):
    return watch.run().branch(name)


@contextmanager
def winner(name="A"):
    with new_branch(name) as branch:
        yield branch
    branch.commit()


class Client:
    """One connection in autocommit mode, behind one blocking interface. It takes `%s`."""

    def __init__(self, driver, url):
        self.driver, self._loop = driver, asyncio.new_event_loop()
        options = {"autocommit": True, "prepare_threshold": None if "pooled" in url else 2}
        if driver == "asyncpg":
            size = 0 if "pooled" in url else 100
            self._connection = self._await(asyncpg.connect(url, statement_cache_size=size))
        elif driver == "psycopg-async":
            self._connection = self._await(psycopg.AsyncConnection.connect(url, **options))
        else:
            factory = psycopg.ClientCursor if "client" in driver else psycopg.Cursor
            self._connection = psycopg.connect(url, cursor_factory=factory, **options)

    def _await(self, value):
        return self._loop.run_until_complete(value) if asyncio.iscoroutine(value) else value

    def __call__(self, sql, *parameters):
        if self.driver == "asyncpg":
            numbers = iter(range(1, 100))
            sql = re.sub("%s", lambda _: f"${next(numbers)}", sql)
            if not parameters and not re.match(r"(?i)(select|with)\b[^;]*$", sql):
                return self._await(self._connection.execute(sql)) and None
            return [tuple(row) for row in self._await(self._connection.fetch(sql, *parameters))]
        cursor = self._await(self._connection.execute(sql, parameters or None))
        return self._await(cursor.fetchall()) if cursor.description else None

    def close(self):
        self._await(self._connection.close())
        self._loop.close()


def play(driver, url, script):
    """Each line is `WHO: SQL`, `WHO: commit!` or `WHO: abort!`, with a connection for each WHO.

    `-` is a watched outsider, `psql` is unwatched, and `P/c` is a child of P. A `?` before the SQL
    says that it fails. Parameters follow ` <- `.
    """
    unwatched(url, ROWS)
    run, branches, clients = watch.run(), {}, {}

    def branch(path):
        parent, _, name = path.rpartition("/")
        if path not in branches:
            branches[path] = run.branch(name, parent=branch(parent) if parent else None)
        return branches[path]

    for line in script.strip().splitlines():
        who, sql = line.strip().split(": ", 1)
        sql, _, parameters = sql.partition(" <- ")
        if who == "psql":
            unwatched(url, sql)
        elif sql.endswith("!"):
            getattr(branch(who), sql[:-1])()
        else:
            client = clients.get(who) or clients.setdefault(who, Client(driver, url))
            with nullcontext() if who == "-" else branch(who):
                try:
                    client(sql.removeprefix("? "), *eval(f"[{parameters}]"))
                except (psycopg.Error, asyncpg.PostgresError):
                    assert sql.startswith("? "), sql
                else:
                    assert not sql.startswith("? "), sql
    for client in clients.values():
        client.close()
    for each in reversed(branches.values()):
        if each.is_open:
            each.commit()


@contextmanager
def pgbouncer(url):
    """A real one in transaction mode, with two server connections. Gives the URL through it."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "pgbouncer is missing: run tests/install-system-packages"
    target = psycopg.conninfo.conninfo_to_dict(url)
    user = "postgres" if os.getuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        port = reserved_port()
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\npooled = host=127.0.0.1 port={target['port']} "
            f"dbname={target['dbname']} user=test\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
            "default_pool_size = 2\nserver_round_robin = 1\n"
        )
        os.chmod(folder, 0o755)
        command = [program, "pgbouncer.ini"]
        process = subprocess.Popen(command, cwd=folder, user=user, stderr=subprocess.DEVNULL)
        pooled = f"postgresql://test@127.0.0.1:{port}/pooled"
        try:
            wait_for(lambda: psycopg.pq.PGconn.ping(pooled.encode()) == 0, "PgBouncer")
            yield pooled
        finally:
            process.terminate()
            process.wait()
