"""A value must have one digest, whether a trigger sent it or a driver decoded it."""

import pytest

from monitor.model.parts import UNTOLD, split_parts
from tests.postgres.support import DRIVERS, Client, new_database, unwatched, winner

VALUES = {
    "smallint": ["-7"],
    "bigint": ["9007199254740993"],
    "numeric(30, 4)": ["10.5", "-0.0001", "100", "12345678901234567890.1234"],
    "double precision": ["0.1", "1e22", "-1.5e-9", "3"],
    "boolean": ["false"],
    "text": ["''", "E'é \"q\" \\\\ \\n\\t\\001\\177 \U0001f600 /'", "'{}'", "NULL"],
    "char(4)": ["'ab'"],
    "mood": ["'sad'"],
    "uuid": ["'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'"],
    "date": ["'2027-01-02'"],
    "timestamp": ["'2027-01-02 03:04:00'"],
    "timestamptz": ["'2027-01-02 03:04:05.120+09'", "'2027-01-02 03:04:10+00'"],
    "jsonb": ["""'{"b": [1, 2.50, null], "aa": "é"}'"""],
    "json": ["""'[ {"z":1,  "a":2} ]'"""],
    "text[]": ["""'{a,"b c"}'"""],
    "integer[]": ["'{}'"],
}
OTHERS = {"real": ["0.1"], "bytea": ["'\\x00ff'"], "interval": ["'1 day'"], "point": ["'(1,2)'"]}
CELLS = [(kind, value) for kind, values in (VALUES | OTHERS).items() for value in values]
WIDE = ", ".join(f"c{n:03} integer DEFAULT {n}" for n in range(300))


@pytest.fixture(scope="module")
def url(server):
    columns = ", ".join(f"c{n:02} {kind} DEFAULT {value}" for n, (kind, value) in enumerate(CELLS))
    tables = f"""
        CREATE TYPE mood AS ENUM ('sad');
        CREATE TABLE kinds (id uuid DEFAULT gen_random_uuid(), day date, {columns},
            PRIMARY KEY (day, id));
        CREATE TABLE wide (id serial PRIMARY KEY, {WIDE});
    """
    return new_database(server, tables, watched=("kinds", "wide"))


def write_and_read(driver, url, table, insert):
    unwatched(url, f"DELETE FROM {table}")
    client = Client(driver, url)
    with winner():
        client("SET TimeZone = 'Asia/Kolkata'")
        client(f"INSERT INTO {table} {insert}")
        client("SET TimeZone = 'America/Lima'")
        client(f"SELECT * FROM {table}")
    client.close()


@pytest.mark.parametrize("driver", DRIVERS)
def test_each_type(agent, url, driver):
    seen = agent(write_and_read, driver, url, "kinds", "(day) VALUES ('2027-01-02')")
    write, read = (event for event in seen.events if event.key)
    assert read.key == write.key
    parts = zip(CELLS, split_parts(write.digest), split_parts(read.digest), strict=True)
    for (kind, value), written, found in parts:
        assert found == (UNTOLD if kind in OTHERS else written), (kind, value)


def test_a_very_wide_row(agent, url):
    seen = agent(write_and_read, "psycopg", url, "wide", "DEFAULT VALUES")
    write, read = (event for event in seen.events if event.key)
    assert read.digest == write.digest
    assert len(write.digest) <= 1024
