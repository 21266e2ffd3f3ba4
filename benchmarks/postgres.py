"""What watching PostgreSQL adds to a statement, next to the bare driver on the same server.

    python -m benchmarks.postgres [--no-fsync] [--rounds N]

It starts a PostgreSQL of its own, on loopback, where a round trip is cheapest and the ratio worst.
Three processes take turns: one on a table with no triggers, and an unwatched and a watched one on
tables that have them. With ROLLWATCH_KAFKA set, the watched one streams its events too.

Latency is the median call's. CPU is all that the client's threads and its server process spend on
a turn, with the branch's commit and the flush of its events, divided among the calls.
"""

import argparse
import asyncio
import multiprocessing
import os
import platform
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from statistics import median
from time import perf_counter, process_time

import asyncpg
import psycopg

import monitor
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
COPIED = "".join(f"{number}\tsomeone\t1\n" for number in range(1001, 2001)).encode()
SIDES = ("bare", "unwatched", "watched")
_state = {}


def start(url, is_watched):
    _state["watch"] = monitor.instrument(digest_key=DIGEST_KEY) if is_watched else None
    _state["loop"] = loop = asyncio.new_event_loop()
    _state["asyncpg"] = loop.run_until_complete(asyncpg.connect(url))
    _state["psycopg"] = psycopg.connect(url, autocommit=True)
    _state["url"] = url


async def _copy(driver, sql):
    if driver == "asyncpg":
        source, columns = memoryview(COPIED), ("id", "customer", "qty")
        await _state[driver].copy_to_table("orders", source=source, columns=columns)
    else:
        with _state[driver].cursor().copy(sql) as copy:
            copy.write(COPIED)


async def _time(driver, sql, calls):
    connection, times = _state[driver], []
    for number in range(1, calls + 1):
        began = perf_counter()
        if sql.startswith("COPY"):
            await _copy(driver, sql)
        elif driver == "asyncpg":
            await connection.fetch(sql, number)
        elif (cursor := connection.execute(sql, (number,))).pgresult.nfields:
            cursor.fetchall()
        times.append(perf_counter() - began)
    return median(times) * 1e6


def _cpu_seconds(driver):
    connection = _state[driver]
    backend = connection.get_server_pid() if driver == "asyncpg" else connection.info.backend_pid
    return process_time() + int(Path(f"/proc/{backend}/schedstat").read_text().split()[0]) / 1e9


def take_turn(driver, name):
    """Returns the latency and the CPU time of a call, in microseconds."""
    sql, calls, rows = STATEMENTS[name]
    sql = sql if driver == "asyncpg" else sql.replace("$1", "%s")
    watch, before, began = _state["watch"], seen.events, _cpu_seconds(driver)
    branch = watch and watch.run().branch()
    with branch or nullcontext():
        latency = _state["loop"].run_until_complete(_time(driver, sql, calls))
    if branch:
        branch.commit()
        watch.flush(60)
    cpu = (_cpu_seconds(driver) - began) / calls * 1e6
    if branch and (seen.faults or seen.events - before < calls * rows):
        raise SystemExit("events are missing, so these times would mean nothing")
    unwatched(_state["url"], "DELETE FROM orders WHERE id > 1000")
    unwatched(_state["url"], "VACUUM orders")
    return latency, cpu


def take_round(processes, number, driver, name):
    """Each side goes first in turn."""
    order = [(number + step) % len(processes) for step in range(len(processes))]
    turns = {side: processes[side].submit(take_turn, driver, name).result() for side in order}
    return [turns[side] for side in range(len(processes))]


def cells(rounds, measure):
    times = [[turn[measure] for turn in each] for each in rounds]
    ratios = (median(each[side] / each[0] for each in times) for side in (1, 2))
    yield f"{median(each[0] for each in times):,.0f} µs"
    yield from (f"{ratio:.2f}\N{MULTIPLICATION SIGN}" for ratio in ratios)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.postgres")
    parser.add_argument("--no-fsync", action="store_true", help="so that no write waits for a disk")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with postgres(fsync=not args.no_fsync) as server, ExitStack() as stack:
        processes = []
        for side in SIDES:
            url = new_database(server, TABLE, watched=() if side == "bare" else ("orders",))
            process = ProcessPoolExecutor(1, context, start, (url, side == "watched"))
            processes.append(stack.enter_context(process))
        [(version,)] = unwatched(url, "SHOW server_version")
        print(f"PostgreSQL {version}, Python {platform.python_version()}, {os.cpu_count()} cores")
        print(f"at a load of {os.getloadavg()[0]:.1f}. Each ratio is the median of the rounds'.")
        columns = ("bare latency", *SIDES[1:], "bare CPU", *SIDES[1:])
        start_table("PostgreSQL", "driver", "statement", *columns)
        for driver in ("psycopg", "asyncpg"):
            for name in STATEMENTS:
                rounds = [take_round(processes, n, driver, name) for n in range(args.rounds)]
                print_row(driver, name, *cells(rounds, 0), *cells(rounds, 1))


if __name__ == "__main__":
    main()
