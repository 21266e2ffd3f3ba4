"""What watching PostgreSQL adds to a statement, next to the bare driver on the same server.

    python -m benchmarks.postgres [--compiled] [--no-fsync] [--one-core] [--rounds N]

It starts a PostgreSQL of its own with the default settings, on loopback, where a round trip is
cheapest and the ratio worst. Three processes take turns: one on a table with no triggers, and an
unwatched and a watched one on tables that have them. The watched one runs the light build, unless
--compiled is given. With ROLLWATCH_KAFKA set, it streams its events too.

Clients have one core and their server processes another. Left to the scheduler, a pair that came
to share a core would have half the round trip of a pair that did not.

A driver's call is one prepared statement in autocommit mode. SQLAlchemy's is a whole transaction of
its ORM on psycopg, which loads the row even to update it. A turn's calls are one branch.

Latency is the median call's, plus its share of the branch's commit, which judges the events. CPU is
all that the client's threads and its server process spend on a turn, divided among the calls.
"""

import argparse
import asyncio
import multiprocessing
import os
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from statistics import median
from time import perf_counter, process_time
from typing import NamedTuple

import asyncpg
import psycopg
from sqlalchemy import StaticPool, create_engine
from sqlalchemy.ext.automap import automap_base
from sqlalchemy.orm import Session

import monitor
from benchmarks.builds import compiled_tree
from benchmarks.report import print_row, start_table
from monitor.sdk.instrument.seen import seen
from tests.postgres.support import DIGEST_KEY, new_database, unwatched
from tests.sdk.postgres import postgres

TABLE = """
CREATE TABLE orders (
    id integer PRIMARY KEY, customer text, status text, total numeric(10, 2), qty integer,
    created timestamptz DEFAULT now());
INSERT INTO orders SELECT n, md5(n::text), 'open', n / 7.0, 0 FROM generate_series(1, 1000) n;
ANALYZE orders;
"""
# By name: the statement, the calls in each turn, and the rows that each call is about.
STATEMENTS = {
    "read one row": ("SELECT * FROM orders WHERE id = $1", 100, 1),
    "update one row": ("UPDATE orders SET qty = qty + 1 WHERE id = $1", 100, 1),
    "insert one row": ("INSERT INTO orders VALUES ($1 + 1000, 'someone', 'open', 1, 1)", 100, 1),
    "update 1,000 rows": ("UPDATE orders SET qty = qty + $1 WHERE id <= 1000", 2, 1000),
    "copy in 1,000 rows": ("COPY orders (id, customer, qty) FROM STDIN", 1, 1000),
}
CASES = [
    *((driver, name) for driver in ("psycopg", "asyncpg") for name in STATEMENTS),
    ("SQLAlchemy", "read one row"),
    ("SQLAlchemy", "update one row"),
]
COPIED = "".join(f"{number}\tsomeone\t1\n" for number in range(1001, 2001)).encode()
SIDES = ("bare", "unwatched", "watched")
_state = {}


class Cost(NamedTuple):
    """Of one call, in microseconds."""

    latency: float
    client_cpu: float
    server_cpu: float

    @property
    def cpu(self):
        return self.client_cpu + self.server_cpu


def start(url, is_watched, client_core, server_core):
    # Until a process has freed a large block, glibc maps asyncio's buffer anew for each reply.
    # That would slow down only the sides that have not loaded our engine.
    bytearray(2**22)
    os.sched_setaffinity(0, {client_core})
    _state["watch"] = monitor.instrument(digest_key=DIGEST_KEY) if is_watched else None
    _state["loop"] = loop = asyncio.new_event_loop()
    _state["asyncpg"] = loop.run_until_complete(asyncpg.connect(url))
    _state["psycopg"] = psycopg.connect(url, autocommit=True)
    _state["SQLAlchemy"] = connection = psycopg.connect(url)
    engine = create_engine(
        "postgresql+psycopg://", creator=lambda: connection, poolclass=StaticPool
    )
    models = automap_base()
    models.prepare(autoload_with=engine)
    _state.update(url=url, engine=engine, order=models.classes.orders)
    for driver, _ in CASES:
        os.sched_setaffinity(_server_pid(driver), {server_core})


def _server_pid(driver):
    connection = _state[driver]
    return connection.get_server_pid() if driver == "asyncpg" else connection.info.backend_pid


async def _copy(driver, sql):
    if driver == "asyncpg":
        source, columns = memoryview(COPIED), ("id", "customer", "qty")
        await _state[driver].copy_to_table("orders", source=source, columns=columns)
    else:
        with _state[driver].cursor().copy(sql) as copy:
            copy.write(COPIED)


def _use_the_orm(number, updates):
    with Session(_state["engine"]) as session, session.begin():
        order = session.get(_state["order"], number)
        if updates:
            order.qty += 1


async def _time(driver, sql, calls):
    connection, times = _state[driver], []
    for number in range(1, calls + 1):
        began = perf_counter()
        if sql.startswith("COPY"):
            await _copy(driver, sql)
        elif driver == "asyncpg":
            await connection.fetch(sql, number)
        elif driver == "SQLAlchemy":
            _use_the_orm(number, sql.startswith("UPDATE"))
        elif (cursor := connection.execute(sql, (number,))).pgresult.nfields:
            cursor.fetchall()
        times.append(perf_counter() - began)
    return median(times)


def _server_cpu(driver):
    return int(Path(f"/proc/{_server_pid(driver)}/schedstat").read_text().split()[0]) / 1e9


def take_turn(driver, name):
    sql, calls, rows = STATEMENTS[name]
    sql = sql if driver == "asyncpg" else sql.replace("$1", "%s")
    watch, events, server, client = (
        _state["watch"],
        seen.events,
        _server_cpu(driver),
        process_time(),
    )
    branch = watch and watch.run().branch()
    with branch or nullcontext():
        latency = _state["loop"].run_until_complete(_time(driver, sql, calls))
    if branch:
        began = perf_counter()
        branch.commit()
        latency += (perf_counter() - began) / calls
        watch.flush(60)
    client, server = process_time() - client, _server_cpu(driver) - server
    if branch and (seen.faults or seen.events - events < calls * rows):
        raise SystemExit("events are missing, so these times would mean nothing")
    unwatched(_state["url"], "DELETE FROM orders WHERE id > 1000")
    unwatched(_state["url"], "VACUUM orders")
    return Cost(latency * 1e6, client / calls * 1e6, server / calls * 1e6)


def take_round(processes, number, driver, name):
    """Each side goes first in turn."""
    order = [(number + step) % len(processes) for step in range(len(processes))]
    turns = {side: processes[side].submit(take_turn, driver, name).result() for side in order}
    return [turns[side] for side in range(len(processes))]


def cells(rounds):
    for measure in ("latency", "cpu"):
        times = [[getattr(turn, measure) for turn in each] for each in rounds]
        ratios = (median(each[side] / each[0] for each in times) for side in (1, 2))
        yield f"{median(each[0] for each in times):,.0f} µs"
        yield from (f"{ratio:.2f}\N{MULTIPLICATION SIGN}" for ratio in ratios)
    for measure in ("client_cpu", "server_cpu"):
        added = (getattr(watched, measure) - getattr(bare, measure) for bare, _, watched in rounds)
        yield f"{median(added):,.0f} µs"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.postgres")
    parser.add_argument("--compiled", action="store_true", help="as the full build is")
    parser.add_argument("--no-fsync", action="store_true", help="so that no write waits for a disk")
    parser.add_argument("--one-core", action="store_true", help="for clients and server together")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    if args.compiled:
        sys.path.insert(0, str(compiled_tree()))  # a spawned process is given this path
    cores = sorted(os.sched_getaffinity(0))
    places = cores[0], cores[0 if args.one_core else -1]
    context = multiprocessing.get_context("spawn")
    with postgres(fsync=not args.no_fsync) as server, ExitStack() as stack:
        processes = []
        for side in SIDES:
            url = new_database(server, TABLE, watched=() if side == "bare" else ("orders",))
            process = ProcessPoolExecutor(1, context, start, (url, side == "watched", *places))
            processes.append(stack.enter_context(process))
        [(version,)] = unwatched(url, "SHOW server_version")
        print(f"PostgreSQL {version}, Python {platform.python_version()}, {os.cpu_count()} cores")
        print(f"at a load of {os.getloadavg()[0]:.1f}. Each ratio is the median of the rounds'.")
        columns = ("bare latency", *SIDES[1:], "bare CPU", *SIDES[1:])
        added = ("added in the client", "added in the server")
        start_table("PostgreSQL", "driver", "statement", *columns, *added)
        for driver, name in CASES:
            rounds = [take_round(processes, n, driver, name) for n in range(args.rounds)]
            print_row(driver, name, *cells(rounds))


if __name__ == "__main__":
    main()
