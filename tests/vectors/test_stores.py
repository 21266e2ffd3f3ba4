"""Chroma on a real server, and Qdrant's client in its local mode and against a mock of the server.

The functions run in an agent.
"""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from uuid import NAMESPACE_URL, uuid5

import pytest

from tests.postgres import support
from tests.postgres.support import Agent
from tests.run.both_ways import both_ways
from tests.support.processes import Process
from tests.support.servers import reserved_port
from tests.vectors.qdrant_stand_in import qdrant_stand_in

QUIET = {"ANONYMIZED_TELEMETRY": "False"}
STORES = ("qdrant", "qdrant-async", "qdrant-rest", "qdrant-rest-async", "chroma", "chroma-async")
VECTOR = [1.0, 0.0]


@pytest.fixture(scope="module")
def agent():
    with Agent(**QUIET) as process:
        yield process


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    port, program = reserved_port(), Path(sys.executable).with_name("chroma")
    words = ["run", "--host", "127.0.0.1", "--port", port, "--path", tmp_path_factory.mktemp("db")]
    with Process(*words, env=QUIET, command=[program]) as server, qdrant_stand_in() as qdrant:
        server.wait_for_output("listening")
        yield {"chroma": port, "qdrant": qdrant}


class Memory:
    """One new collection, behind one blocking interface."""

    def __init__(self, store, ports):
        self._loop, name, is_async = asyncio.new_event_loop(), token_hex(4), "async" in store
        if store.startswith("qdrant"):
            from qdrant_client import AsyncQdrantClient, QdrantClient, models

            place = f"http://127.0.0.1:{ports['qdrant']}" if "rest" in store else ":memory:"
            connect = AsyncQdrantClient if is_async else QdrantClient
            client = connect(place, check_compatibility=False)
            self._await(client.create_collection(name, models.VectorParams(size=2, distance="Dot")))

            def point(key):
                return uuid5(NAMESPACE_URL, key).hex.upper()

            def having(text):
                match = models.FieldCondition(key="text", match=models.MatchValue(value=text))
                return models.Filter(must=[match])

            self.calls = {
                "put": lambda key, text: client.upsert(
                    name, [models.PointStruct(id=point(key), vector=VECTOR, payload={"text": text})]
                ),
                "tag": lambda key, tag: client.set_payload(name, {"tag": tag}, [point(key)]),
                "delete": lambda key: client.delete(name, [point(key)]),
                "forget": lambda text: client.delete(name, having(text)),
                "get": lambda key: client.retrieve(name, [point(key)]),
                "search": lambda: client.query_points(name, VECTOR),
                "ids": lambda: client.query_points(name, VECTOR, with_payload=False),
                "fail": lambda: client.upsert(name, [models.PointStruct(id=1, vector={"x": [1]})]),
            }
            return
        import chromadb

        connect = chromadb.AsyncHttpClient if is_async else chromadb.HttpClient
        client = self._await(connect("127.0.0.1", ports["chroma"]))
        points = self._await(client.create_collection(name, embedding_function=None))
        self.calls = {
            "put": lambda key, text: points.upsert(key, VECTOR, {"text": text}, text),
            "tag": lambda key, tag: points.update(key, metadatas={"tag": tag}),
            "delete": lambda key: points.delete([key]),
            "forget": lambda text: points.delete(where={"text": text}),
            "get": lambda key: points.get(key),
            "search": lambda: points.query([VECTOR]),
            "ids": lambda: points.query([VECTOR], include=[]),
            "fail": lambda: points.add("x", [1.0, 2.0, 3.0]),
        }

    def _await(self, value):
        return self._loop.run_until_complete(value) if asyncio.iscoroutine(value) else value

    def __call__(self, verb, *arguments):
        self._await(self.calls[verb](*arguments))


def play(store, ports, script):
    memory, run, branches = Memory(store, ports), support.watch.run(), {}
    memory("put", "old", "kept")
    for who, verb, *arguments in map(str.split, script.split("; ")):
        branch = branches.get(who) or branches.setdefault(who, run.branch(who))
        if verb == "abort":
            branch.abort()
        else:
            with branch, suppress(Exception if verb == "fail" else ()):
                memory(verb, *arguments)
    for branch in branches.values():
        if branch.is_open:
            branch.commit()


CASES = {
    "a winner recalls a loser's memory": (
        "L put m guess; W search; L delete m; L abort",
        ["contaminated_read"],
    ),
    "or only its id": ("L put m guess; W ids; L delete m; L abort", ["contaminated_read"]),
    "stored under one id and removed under another": (
        "L put chunk-1 text; L delete chunk-2; L abort; W search",
        ["incomplete_undo", "residue_read"],
    ),
    "removed in time": ("L put m guess; L delete m; L abort; W search", []),
    "removed by a filter": ("L put m guess; L forget guess; L abort; W search", []),
    "a filter that takes too much": ("L put m kept; L forget kept; L abort", ["incomplete_undo"]),
    "put back": ("L put old guess; L put old kept; L abort; W get old", []),
    "stored again as it was": ("L put old kept; L abort; W search", []),
    "deleted though it was there before": (
        "L put old kept; L delete old; L abort",
        ["incomplete_undo"],
    ),
    "found missing": (
        "L delete old; W get old; L put old kept; L abort",
        ["contaminated_read"],
    ),
    "erases a winner's": ("L put m guess; W put m fact; L delete m; L abort", ["orphaned_effect"]),
    "built on": ("L put old guess; W tag old seen; L abort", ["covered_write"]),
    "a call that fails": ("L fail; L abort", []),
}


@pytest.mark.parametrize("store", STORES)
@pytest.mark.parametrize("case", CASES)
def test_verdict(agent, ports, store, case):
    script, rules = CASES[case]
    seen = agent(play, store, ports, script)
    if store.startswith("chroma") and case == "erases a winner's":
        rules = [*rules, "unproven_read"]  # its upsert keeps the metadata that it does not name
    assert seen.rules() == rules
    assert "guess" not in repr(seen.events)


def other_calls():
    from qdrant_client import QdrantClient, models

    client = QdrantClient(":memory:")
    client.create_collection("c", models.VectorParams(size=2, distance="Dot"))
    points = [models.PointStruct(id=n, vector=VECTOR, payload={"n": n}) for n in range(1, 5)]
    removal = models.DeleteOperation(delete=models.PointIdsList(points=[2]))
    with support.winner():
        client.upsert("c", models.Batch(ids=[1], vectors=[VECTOR], payloads=[{"n": 1}]))
        client.upload_points("c", points[1:3])
        client.batch_update_points("c", [removal])
        client.scroll("c", limit=1)
        client.query_points_groups("c", group_by="n", query=VECTOR)
        client.query_batch_points("c", [models.QueryRequest(query=VECTOR, offset=2)])
    with support.winner("B"):
        client.upload_points("c", iter(points[3:]))
    return client.count("c").count


def test_qdrants_other_calls(agent):
    seen = agent(other_calls)
    assert seen.acts() == ["A write 1", "A write 2", "A write 3", "A undo 2"]
    assert sorted(seen.acts("read")) == ["A read 1", "A read 1", "A read 3"]
    assert seen.result == 3
    assert [(alert.rule, alert.culprit) for alert in seen.alerts()] == [("evidence_gap", "B")]


RETRIED = """
from qdrant_client import QdrantClient, models
from tenacity import retry, stop_after_attempt

memory, guesses = QdrantClient(":memory:"), iter(["wrong", "right"])
memory.create_collection("memory", models.VectorParams(size=2, distance="Dot"))

@retry(stop=stop_after_attempt(2))
def research():
    print([hit.payload for hit in memory.query_points("memory", [1, 0]).points])
    point = models.PointStruct(id=memory.count("memory").count, vector=[1, 0], payload={})
    point.payload["fact"] = next(guesses)
    memory.upsert("memory", [point])
    assert point.payload["fact"] == "right"

research()
"""


def test_an_unmodified_agent_pages_once_its_memory_is_declared(tmp_path):
    undeclared = both_ways(tmp_path, RETRIED)
    assert undeclared.verdict() != "damage"
    assert 'namespace = "qdrant/memory/' in undeclared.said
    declared = both_ways(tmp_path, RETRIED, policy='[[atomic]]\nnamespace = "qdrant/memory/*"')
    assert "incomplete_undo" in declared.rules()[0]
    assert len(declared.rules()[0]) == 2


INGESTED = """
from qdrant_client import QdrantClient, models
from tenacity import retry, stop_after_attempt

memory, chunks = QdrantClient(":memory:"), iter([[1], [1, 2]])
memory.create_collection("memory", models.VectorParams(size=2, distance="Dot"))

@retry(stop=stop_after_attempt(2))
def ingest():
    for n in next(chunks):
        if not memory.retrieve("memory", [n]):
            memory.upsert("memory", [models.PointStruct(id=n, vector=[1, 0], payload={"n": n})])
    assert n == 2

ingest()
print(len(memory.query_points("memory", [1, 0]).points))
"""


RESUMED = INGESTED.replace(
    """    for n in next(chunks):
        if not memory.retrieve("memory", [n]):""",
    """    done = [point.id for point in memory.scroll("memory")[0]]
    for n in next(chunks):
        if n not in done:""",
)


@pytest.mark.parametrize("agent", [INGESTED, RESUMED], ids=["one by one", "from a list"])
def test_a_retry_keeps_the_points_that_it_finds(tmp_path, agent):
    declared = both_ways(tmp_path, agent, policy='[[atomic]]\nnamespace = "qdrant/memory/*"')
    assert declared.rules() == ([], ["kept_row"])
