"""Debian 12 has no pgvector, so this gets it, and a PostgreSQL to match, from conda-forge."""

import os
import subprocess
import tempfile
from contextlib import closing
from shutil import which

import pytest

from tests.postgres.support import Client, new_branch, new_database, unwatched, winner
from tests.sdk.postgres import postgres

pytestmark = pytest.mark.chaos

TABLE = """
CREATE EXTENSION vector;
CREATE TABLE memories (id integer PRIMARY KEY, fact text, embedding vector(2));
CREATE INDEX ON memories USING hnsw (embedding vector_l2_ops);
"""
ROWS = "DELETE FROM memories; INSERT INTO memories VALUES (1, 'old', '[0, 1]')"
NEAR, FAR = [1.0, 0.0], [0.0, 1.0]
STORE, FORGET = "INSERT INTO memories VALUES (2, 'guess', %s)", "DELETE FROM memories WHERE id = 2"
MOVE, MOVE_BACK = (f"UPDATE memories SET embedding = {to} WHERE id = 1" for to in ("%s", "'[0,1]'"))


@pytest.fixture(scope="module")
def memories():
    assert which("micromamba"), "needs micromamba, to get pgvector"
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        os.chmod(folder, 0o755)  # the server may run as another user
        create = ["micromamba", "create", "-qy", "-p", f"{folder}/env", "-c", "conda-forge"]
        subprocess.run([*create, "postgresql", "pgvector"], check=True)
        patch.setenv("PATH", f"{folder}/env/bin", prepend=os.pathsep)
        with postgres() as server:
            yield new_database(server, TABLE, ["memories"])


def recall(driver, url, change, undo, query):
    unwatched(url, ROWS)
    vector = "%s::text::vector"  # neither driver needs a codec for that
    with closing(Client(driver, url)) as client:
        with new_branch("L") as loser:
            client(change.replace("%s", vector), str(NEAR))
        with winner("W"):
            search = f"SELECT id, fact FROM memories ORDER BY embedding <-> {vector} LIMIT 1"
            hits = client(search, str(query))
        if undo:
            with loser:
                client(undo)
        loser.abort()
    return hits


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.parametrize(
    ("change", "undo", "query", "hit", "rules"),
    [
        (STORE, FORGET, NEAR, (2, "guess"), ["contaminated_read"]),
        (STORE, FORGET, FAR, (1, "old"), []),
        (STORE, None, FAR, (1, "old"), ["incomplete_undo"]),
        (MOVE, MOVE_BACK, NEAR, (1, "old"), ["unproven_read"]),
    ],
)
def test_a_search_is_a_read_of_its_hits(agent, memories, driver, change, undo, query, hit, rules):
    seen = agent(recall, driver, memories, change, undo, query)
    assert seen.result == [hit]
    assert seen.rules() == rules
