"""Apps that work unwatched must work watched: on real PostgreSQL and SQLite stores."""

import asyncio
import os
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path
from secrets import token_hex

import psycopg
import pytest
from langchain_core.embeddings import Embeddings
from langgraph.config import get_store
from langgraph.store.base import PutOp

from monitor import RollbackContaminationError
from monitor.sdk.conformance import Conformance
from monitor.transport.alert_reader import AlertReader
from tests.sdk.agents import NOTES, agent, ask, async_store, blocking_store, chat
from tests.sdk.postgres import postgres
from tests.sdk.support import KEY, Taped, verdicts
from tests.sdk.test_conformance import through_a_graph
from tests.sdk.test_langgraph import RETRY, SHOP, Batched, build, failing, get, put, rules
from tests.support.pipeline import settings_from
from tests.support.processes import Worker, run_rollwatch


@pytest.fixture(scope="module")
def server():
    with postgres() as url:
        yield url


@pytest.fixture(params=["postgres", "sqlite"])
def address(request, tmp_path):
    address = str(tmp_path / "store.db")
    if request.param == "postgres":
        url, name = request.getfixturevalue("server"), f"test_{token_hex(4)}"
        with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        address = f"{url}/{name}"
    with blocking_store(address) as store:
        store.setup()
    return address


@pytest.fixture
def database(address):
    with blocking_store(address) as store:
        yield store


class TestOnADatabase(Conformance):
    @pytest.fixture
    def store(self, watch, database):
        return through_a_graph(watch, database)


async def a_tool_times_out(graph):
    with pytest.raises(TimeoutError):
        await ask(graph, "first", "save times out")


async def the_client_disconnects(graph):
    async with aclosing(
        graph.astream(*chat("first", "save hangs"), stream_mode="custom")
    ) as chunks:
        await anext(chunks)


async def the_user_regenerates(graph):
    await ask(graph, "first", "save a draft")
    *_, start = [each async for each in graph.aget_state_history(chat("first", "")[1])]
    await graph.ainvoke(chat("first", "recall")[0], start.config)


@pytest.mark.parametrize("mode", ["default", "undo", "strict"])
@pytest.mark.parametrize("mishap", [a_tool_times_out, the_client_disconnects, the_user_regenerates])
def test_later_chats_go_on_after_a_note_was_left_behind(watch, address, mishap, mode):
    async def main():
        async with async_store(address) as store:
            graph = watch.langgraph(agent(store), undo=mode == "undo", strict=mode == "strict")
            await ask(graph, "earlier", "save kept")
            await mishap(graph)
            return await ask(graph, "later", "recall")

    if mode == "strict":
        with pytest.raises(RollbackContaminationError):
            asyncio.run(main())
    elif mode == "undo":
        assert (asyncio.run(main()), rules(watch)) == ("kept", [])
    else:
        assert len(asyncio.run(main()).split(",")) == 2
        assert {"incomplete_undo", "residue_read"} <= set(rules(watch))


@pytest.mark.parametrize("undo", [False, True])
def test_get_merge_put_and_a_rate_limit_is_clean_on_the_retry(watch, database, undo):
    rate_limited = failing(2)
    database.put(SHOP, "facts", {"value": ["old"]})

    def remembers(state):
        put("facts", sorted({*get("facts"), "new"}))
        rate_limited()

    graph = build(remembers, store=database, remembers={"retry_policy": RETRY})
    watch.langgraph(graph, undo=undo).invoke({})
    assert (database.get(SHOP, "facts").value, rules(watch)) == ({"value": ["new", "old"]}, [])


async def saves_100(state):
    await asyncio.gather(*(get_store().aput(NOTES, str(n), {"text": str(n)}) for n in range(100)))


def test_concurrent_puts_share_one_embedding_call(watch):
    calls = []

    class Counting(Embeddings):
        def embed_documents(self, texts):
            calls.append(len(texts))
            return [[1.0, 0.0]] * len(texts)

        def embed_query(self, text):
            return [1.0, 0.0]

    async def main():
        store = Batched(index={"dims": 2, "embed": Counting()})
        await watch.langgraph(build(saves_100, store=store)).ainvoke({})

    asyncio.run(main())
    assert (calls, rules(watch)) == ([100], [])


@pytest.mark.parametrize("undo", [False, True])
def test_concurrent_puts_reach_a_database_as_one_batch(watch, address, undo):
    """It embeds once for each batch. Its index needs an extension, so this one has none."""
    batches = []

    async def main():
        async with async_store(address) as store:
            run = store.abatch
            store.abatch = lambda ops: batches.append(ops) or run(ops)
            await watch.langgraph(build(saves_100, store=store), undo=undo).ainvoke({})

    asyncio.run(main())
    puts = [len(ops) for ops in batches if any(isinstance(op, PutOp) for op in ops)]
    assert (puts, rules(watch)) == ([100], [])


@pytest.mark.parametrize("theirs", ["another value", "the same value"])
def test_undo_spares_what_another_process_wrote_meanwhile(watch, server, theirs):
    other = Taped()

    def fails(state):
        put(theirs, "the same value")
        other.langgraph(build(lambda state: None, store=store)).store.put(
            SHOP, theirs, {"value": theirs}
        )
        raise ValueError

    with blocking_store(f"{server}/postgres") as store:
        store.setup()
        with pytest.raises(ValueError):
            watch.langgraph(build(fails, store=store), undo=True).invoke({})
        assert store.get(SHOP, theirs).value == {"value": theirs}
    assert (watch.alerts, verdicts([*watch.events, *other.events])) == ([], [])


def run_two_replicas(address, record, env=None):
    command = [sys.executable, "-m", "tests.sdk.agents", address, record]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    pipes["env"] = os.environ | (env or {})
    root = Path(__file__).parents[2]
    with (
        subprocess.Popen([*command, "one", "50"], cwd=root, **pipes) as one,
        subprocess.Popen([*command, "two", "50"], cwd=root, **pipes) as two,
    ):
        assert [each.stdout.readline() for each in (one, two)] == ["ready\n"] * 2
        for each in (one, two):
            each.stdin.close()
        assert [each.stdout.read() for each in (one, two)] == ["[]\n"] * 2
    assert record.read_text().count('"op":"write"') == 100


def test_two_replicas_on_one_store_raise_nothing(address, tmp_path):
    run_two_replicas(address, record := tmp_path / "events.jsonl")
    checked = run_rollwatch("check", str(record))
    assert checked.returncode == 0, checked.stdout


@pytest.mark.chaos
def test_nor_does_a_worker(address, tmp_path, pipeline_env):
    env = pipeline_env | {"ROLLWATCH_DIGEST_KEY": KEY, "ROLLWATCH_REORDER_WAIT": "1"}
    settings, alerts = settings_from(env), []
    with Worker(env) as worker, AlertReader(settings, from_start=True) as reader:
        worker.wait_until_ready()
        run_two_replicas(address, tmp_path / "events.jsonl", env)
        with Taped(settings=settings) as watch, watch.run().branch("last") as last:
            watch.namespace("langgraph-store").write("left behind", 1, before=0)
            last.abort()
        worker.wait_until(
            lambda: alerts.extend(reader.poll()) or any(a.culprit == "last" for a in alerts),
            "the last alert",
        )
    assert [alert.summary for alert in alerts if alert.culprit != "last"] == []
