"""On real LangGraph. The tests named `trap` are the ways in which a naive adapter goes wrong."""

import asyncio
import gc
import operator
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import date
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.runtime import Runtime
from langgraph.store.base import PutOp
from langgraph.store.base.batch import AsyncBatchedBaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, RetryPolicy, interrupt

from monitor import (
    ByzantineRollbackViolation,
    RollbackContaminationError,
    RollbackDivergenceError,
    RollbackError,
)
from tests.sdk.support import Signal
from tests.support.waiting import wait_for

SHOP = ("shop",)
COUNTERS = ["shop/count*"]  # they start out absent, and so look like claims
THREAD = {"configurable": {"thread_id": "chat"}}
RETRY = RetryPolicy(retry_on=ConnectionError, initial_interval=0.001, jitter=False)


class State(TypedDict, total=False):
    seen: Annotated[list, operator.add]


def get(key):
    item = get_store().get(SHOP, key)
    return item and item.value["value"]


def put(key, value):
    get_store().put(SHOP, key, {"value": value})


def build(*steps, saver=None, store=None, **options):
    """Each step is a node, or a list of parallel ones. `options` are add_node's, by node name."""
    graph, before = StateGraph(State), [START]
    for step in steps:
        nodes = step if isinstance(step, list) else [step]
        names = [getattr(node, "__name__", "subgraph") for node in nodes]
        for name, node in zip(names, nodes, strict=True):
            graph.add_node(name, node, **options.get(name, {}))
            graph.add_edge(before if len(before) > 1 else before[0], name)
        before = names
    if store is None:
        store = InMemoryStore()
        store.put(SHOP, "price", {"value": 100})
    return graph.compile(checkpointer=saver, store=store)


def failing(times):
    """A function that raises the first `times` times."""
    calls = []

    def maybe_fail():
        calls.append(None)
        if len(calls) <= times:
            raise ConnectionError

    return maybe_fail


async def _drain(events):
    return [event async for event in events][-1]["data"]["output"]


CALLS = {
    "invoke": lambda graph, *given: graph.invoke(*given),
    "ainvoke": lambda graph, *given: asyncio.run(graph.ainvoke(*given)),
    "events": lambda graph, *given: asyncio.run(_drain(graph.astream_events(*given, version="v2"))),
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


def rules(watch):
    watch.close()
    assert sorted(alert.rule for alert in watch.alerts) == watch.verdicts()
    return watch.verdicts()


def nodes_that(watch, op):
    return [(e.branch or "-").rsplit("-", 1)[0] for e in watch.events if e.op == op]


def count(state):
    put("count", number := (get("count") or 0) + 1)
    return {"seen": [number]}


def discount_race(reader_returns_first, saver=None):
    discounted, seen, back = Signal(), Signal(), Signal()

    def discount(state):
        put("price", 1)
        discounted.set()
        seen.wait()
        raise ValueError

    def put_back(state):
        assert get("price") == 1
        put("price", 100)
        back.set()

    def quote(state):
        discounted.wait()
        price = get("price")
        seen.set()
        if not reader_returns_first:
            back.wait()
        return {"seen": [price * 3]}

    return build([discount, quote], discount={"error_handler": put_back}, saver=saver)


def test_trap_4_a_handlers_compensation_is_an_undo_and_the_quote_is_flagged(observer, call):
    assert call(observer.langgraph(discount_race(False)), {})["seen"] == [3]
    assert nodes_that(observer, "undo") == ["discount"]
    assert [alert.rule for alert in observer.alerts] == rules(observer) == ["contaminated_read"]
    assert observer.alerts[0].keys == ["shop/price"]


@pytest.mark.parametrize("reader_returns_first", [True, False])
def test_trap_11_the_gate_keeps_the_result_out_of_the_checkpoint(watch, call, reader_returns_first):
    graph = watch.langgraph(discount_race(reader_returns_first, InMemorySaver()))
    with pytest.raises(RollbackContaminationError):
        call(graph, {}, THREAD)
    assert graph.get_state(THREAD).values["seen"] == []
    assert "contaminated_read" not in rules(watch)


def test_a_healthy_graph_raises_nothing(watch, call):
    flaky, a_wrote, b_wrote = failing(2), Signal(), Signal()

    def a(state):
        put("a", 1)
        a_wrote.set()
        b_wrote.wait()
        return {"seen": [get("b")]}

    def b(state):
        a_wrote.wait()
        put("b", get("a") + 1)
        b_wrote.set()

    def retried(state):
        put("status", "sent")
        if get("receipt") is None:
            put("receipt", "first try")
        get_store().search(SHOP)
        flaky()

    def approve(state):
        put("asked", True)
        return {"seen": [interrupt("go on?")]}

    def recovers(state):
        put("price", get("price") - 1)
        raise ValueError

    def fall_back(state):
        put("price", 100)
        put("status", "fell back")

    graph = build(
        [a, b], retried, approve, count, recovers, saver=InMemorySaver(),
        retried={"retry_policy": RETRY}, recovers={"error_handler": fall_back},
    )  # fmt: skip
    graph = watch.langgraph(graph)
    call(graph, {}, THREAD)
    assert call(graph, Command(resume="yes"), THREAD)["seen"] == [2, "yes", 1]
    other = {"configurable": {"thread_id": "another chat"}}
    call(graph, {}, other)
    assert call(graph, Command(resume="no"), other)["seen"] == [2, "no", 2]
    assert rules(watch) == []


def test_the_gate_lets_a_result_through_rather_than_wait_for_ever(watch):
    wrote, passed = Signal(), Signal()

    def slow(state):
        put("price", 1)
        wrote.set()
        passed.wait()
        raise ValueError

    def reader(state):
        wrote.wait()
        return {"seen": [get("price")]}

    graph = build([slow, reader], slow={"error_handler": lambda state: put("price", 100)})
    for update in watch.langgraph(graph, wait=0.01).stream({}):
        if "reader" in update:
            passed.set()
    assert rules(watch) == ["contaminated_read"]


class Batched(AsyncBatchedBaseStore):
    """Queues ops for a task of its own, as the Postgres and SQLite stores do."""

    def __init__(self, **options):
        super().__init__()
        self.memory = InMemoryStore(**options)

    async def abatch(self, ops):
        await asyncio.sleep(0)
        # A database gives a date back as text.
        ops = [
            op._replace(value={k: str(v) for k, v in op.value.items()})
            if isinstance(op, PutOp)
            else op
            for op in ops
        ]
        return self.memory.batch(ops)


def test_trap_1_a_batching_store_keeps_each_caller_and_both_writes(watch):
    async def a(state):
        await get_store().aput(SHOP, "k", {"value": "a"})

    async def b(state):
        await get_store().aput(SHOP, "k", {"value": date(2030, 1, 1)})

    async def reads(state):
        await get_store().aget(SHOP, "k")

    async def main():
        await watch.langgraph(build([a, b], reads, store=Batched())).ainvoke({})

    asyncio.run(main())
    assert sorted(nodes_that(watch, "write")) == ["a", "b"]
    _, first, look, second, read = (e for e in watch.events if e.op in ("write", "read"))
    assert (look.digest, read.digest) == (first.digest, second.digest)
    assert rules(watch) == []


def test_trap_2_each_retry_is_a_branch_so_counting_twice_is_seen(observer, call):
    flaky = failing(1)

    def counts(state):
        update = count(state)
        flaky()
        return update

    graph = observer.langgraph(build(counts, counts={"retry_policy": RETRY}))
    assert call(graph, {})["seen"] == [2]
    first, second = (e for e in observer.events if e.op == "fork" and "counts" in e.branch)
    assert second.retry_of == first.branch
    assert rules(observer) == ["unproven_retry"]


def test_what_a_failed_attempt_left_and_no_retry_replaced_is_reported(watch):
    flaky, names = failing(1), iter("xy")

    def remembers(state):
        put(next(names), "a memory")
        flaky()

    watch.langgraph(build(remembers, remembers={"retry_policy": RETRY})).invoke({})
    assert (rules(watch), watch.alerts[0].keys) == (["incomplete_undo"], ["shop/x"])


def test_traps_2_and_3_an_interrupt_is_no_abort_and_its_resumption_is_a_new_branch(watch):
    def approve(state):
        put("asked", True)
        interrupt("go on?")

    graph = watch.langgraph(build(approve, saver=InMemorySaver()))
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume="yes"), THREAD)
    assert len({e.branch for e in watch.events if e.op == "write"}) == 2
    assert (nodes_that(watch, "abort"), rules(watch)) == ([], [])


def test_a_compensation_that_would_erase_a_siblings_write_is_refused(watch):
    first, second = Signal(), Signal()

    def discount(state):
        put("price", 1)
        first.set()
        second.wait()
        raise ValueError

    def reprice(state):
        first.wait()
        put("price", 200)
        second.set()

    graph = build([discount, reprice], discount={"error_handler": lambda state: put("price", 100)})
    with pytest.raises(ByzantineRollbackViolation):
        watch.langgraph(graph).invoke({})
    assert (graph.store.get(SHOP, "price").value, rules(watch)) == ({"value": 200}, [])


def before_counting(graph):
    return next(s.config for s in graph.get_state_history(THREAD) if s.next == ("count",))


TRAVELS = {
    "replay": lambda graph, past: (None, past),
    "update_state": lambda graph, past: (None, graph.update_state(past, {"seen": []})),
    "update_state, then the thread": lambda graph, past: (
        graph.update_state(past, {"seen": []}) and None,
        THREAD,
    ),
    "new input": lambda graph, past: ({}, past),
}


def prepare(state):
    put("prepared", True)


@pytest.mark.parametrize("travel", TRAVELS)
def test_traps_5_and_6_every_kind_of_time_travel_finds_the_store_as_it_was(observer, call, travel):
    graph = observer.langgraph(build(prepare, count, saver=InMemorySaver()))
    assert call(graph, {}, THREAD)["seen"] == [1]
    assert call(graph, *TRAVELS[travel](graph, before_counting(graph)))["seen"] == [2]
    assert nodes_that(observer, "abort") == ["count"]
    assert rules(observer) == ["contaminated_read"]


def test_time_travel_over_a_counter_is_refused_if_strict(watch):
    graph = watch.langgraph(build(prepare, count, saver=InMemorySaver()), strict=True)
    graph.invoke({}, THREAD)
    with pytest.raises(RollbackContaminationError):
        graph.invoke(None, before_counting(graph))


def test_replaying_a_node_that_writes_the_same_again_is_harmless(watch):
    graph = watch.langgraph(build(prepare, saver=InMemorySaver()))
    graph.invoke({}, THREAD)
    graph.invoke(None, next(s.config for s in graph.get_state_history(THREAD) if s.next))
    assert (nodes_that(watch, "abort"), rules(watch)) == (["prepare"], [])


def test_naming_the_latest_checkpoint_is_no_time_travel(watch):
    graph = watch.langgraph(build(count, saver=InMemorySaver()))
    graph.invoke({}, THREAD)
    assert graph.invoke({}, graph.get_state(THREAD).config)["seen"] == [1, 2]
    assert rules(watch) == []


def test_past_the_rewind_window_a_turn_is_final(observer):
    graph = observer.langgraph(build(prepare, count, saver=InMemorySaver()), rewind_window=0)
    graph.invoke({}, THREAD)
    graph.invoke(None, before_counting(graph))
    assert (nodes_that(observer, "commit").count("turn"), rules(observer)) == (2, [])


def test_trap_7_a_sibling_that_succeeded_stands_when_the_run_fails(watch):
    flaky, saver = failing(1), InMemorySaver()

    def breaks(state):
        wait_for(lambda: "seen" in repr(saver.writes.copy()), "the sibling's result")
        flaky()

    def reads(state):
        return {"seen": [get("count")]}

    graph = watch.langgraph(build([count, breaks], reads, saver=saver))
    with pytest.raises(ConnectionError):
        graph.invoke({}, THREAD)
    assert graph.invoke(None, THREAD)["seen"] == [1, 1]
    assert rules(watch) == []


@pytest.mark.parametrize("mode", ["watch", "observer"])
def test_trap_8_a_cancelled_synchronous_node_writes_afterwards(request, mode):
    watch, started, raised, errors = request.getfixturevalue(mode), Signal(), Signal(), []

    def stubborn(state):
        started.set()
        raised.wait()
        try:
            put("late", 1)
        except RollbackDivergenceError as error:
            errors.append(error.alert.rule)

    def breaks(state):
        started.wait()
        raise ValueError

    async def main():
        with pytest.raises(ValueError):
            await watch.langgraph(build([stubborn, breaks])).ainvoke({})
        raised.set()

    asyncio.run(main())
    refused = mode == "watch"
    assert (errors, rules(watch)) == (["zombie_write"] * refused, ["zombie_write"] * (not refused))


def test_trap_9_a_plain_pool_is_an_outsider_unless_wrapped(watch):
    def fans_out(state):
        store = get_store()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(store.put, SHOP, "plain", {})
            pool.submit(watch.current.wrap(store.put), SHOP, "wrapped", {})

    watch.langgraph(build(fans_out)).invoke({})
    assert nodes_that(watch, "write") == ["", "fans_out"]


def test_trap_9_changing_a_returned_value_is_a_write(observer):
    def mutates(state):
        get_store().get(SHOP, "price").value["value"] = 1
        raise ValueError

    with pytest.raises(ValueError):
        observer.langgraph(build(mutates)).invoke({})
    assert rules(observer) == ["incomplete_undo"]


def test_trap_9_changing_a_returned_value_and_putting_it_is_healthy(watch):
    def raises_price(state):
        value = get_store().get(SHOP, "price").value
        value["value"] += 1
        get_store().put(SHOP, "price", value)

    graph = watch.langgraph(build(raises_price, saver=InMemorySaver()))
    for _ in range(2):
        graph.invoke({}, THREAD)
    assert rules(watch) == []


@pytest.mark.parametrize("durability", ["exit", "async", "sync"])
def test_trap_10_verdicts_do_not_wait_for_the_checkpointer(observer, durability):
    graph = observer.langgraph(build(prepare, count, saver=InMemorySaver()))
    graph.invoke({}, THREAD, durability=durability)
    after_one = graph.get_state(THREAD).config
    assert graph.invoke({}, THREAD, durability=durability)["seen"] == [1, 2]
    assert graph.invoke({}, after_one, durability=durability)["seen"] == [1, 3]
    assert sorted(nodes_that(observer, "abort")) == ["count", "prepare"]
    assert rules(observer) == ["contaminated_read"]


def test_the_nodes_of_a_subgraph_are_watched(observer, call):
    call(observer.langgraph(build(prepare, discount_race(False))), {})
    assert rules(observer) == ["contaminated_read"]


@pytest.mark.parametrize("saved", [True, False])
@pytest.mark.parametrize("as_node", [True, False])
def test_a_retried_subgraph_that_counts_twice_is_flagged(observer, saved, as_node):
    flaky = failing(1)

    def breaks(state):
        flaky()

    inner = observer.langgraph(build(count, breaks))

    def subgraph(state):
        return inner.invoke(state)

    node, saver = inner if as_node else subgraph, InMemorySaver() if saved else None
    graph = observer.langgraph(build(node, subgraph={"retry_policy": RETRY}, saver=saver))
    assert graph.invoke({}, THREAD)["seen"] == [2]
    assert rules(observer) == ["unproven_retry"]


def test_a_subgraph_that_is_resumed_keeps_its_finished_nodes(watch):
    flaky = failing(1)

    def breaks(state):
        flaky()

    graph = watch.langgraph(build(build(count, breaks), saver=InMemorySaver()))
    with pytest.raises(ConnectionError):
        graph.invoke({}, THREAD)
    assert (graph.invoke(None, THREAD)["seen"], rules(watch)) == ([1], [])


def test_a_subgraph_may_read_the_node_that_calls_it(watch):
    inner = watch.langgraph(build(count))

    def outer(state):
        put("count", 10)
        return inner.invoke(state)

    assert watch.langgraph(build(outer), wait=1e6).invoke({})["seen"] == [11]
    assert rules(watch) == []


@pytest.mark.parametrize(
    ("search", "tainted"), [({}, True), ({"filter": {"value": "unrelated"}}, False)]
)
def test_a_listing_depends_on_a_deletion_and_a_filtered_search_does_not(observer, search, tainted):
    deleted, searched = Signal(), Signal()

    def deletes(state):
        get_store().delete(SHOP, "price")
        deleted.set()
        searched.wait()
        raise ValueError

    def searches(state):
        deleted.wait()
        get_store().search(SHOP, **search)
        searched.set()

    graph = build([deletes, searches], deletes={"error_handler": lambda state: put("price", 100)})
    observer.langgraph(graph).invoke({})
    assert rules(observer) == ["contaminated_read"] * tainted


def test_the_functional_api_is_one_node(watch):
    @task
    def step():
        put("k", 1)

    @entrypoint(store=InMemoryStore())
    def flow(given):
        step().result()
        return get("k")

    assert watch.langgraph(flow).invoke(0) == 1
    assert (nodes_that(watch, "write"), rules(watch)) == (["flow"], [])


def test_a_graph_called_inside_a_branch_falls_with_it(observer):
    with observer.run().branch("speculation") as branch:
        observer.langgraph(build(prepare)).invoke({})
    branch.rollback()
    assert rules(observer) == ["incomplete_undo"]


def test_the_original_is_untouched_and_copies_stay_watched(watch):
    original = build(count, saver=InMemorySaver())
    graph = watch.langgraph(original).with_config(THREAD)
    original.invoke({}, THREAD)
    assert watch.events == []
    assert graph.invoke({})["seen"] == [1, 2]
    assert {e.run for e in watch.events} == {"chat"}
    assert graph.get_graph().nodes.keys() == original.get_graph().nodes.keys()
    assert "rollwatch" not in repr(graph.get_state(THREAD))
    with pytest.raises(ValueError, match="thread_id"):
        watch.langgraph(original).invoke({})


def test_graphs_share_a_namespace_exactly_when_they_share_an_in_memory_store(watch):
    store = InMemoryStore()
    for graph in (build(count, store=store), build(count, store=store), build(count)):
        watch.langgraph(graph).invoke({})
    first, second, third = (e.namespace for e in watch.events if e.op == "write")
    assert first == second != third


def test_time_travel_is_seen_when_each_request_builds_its_own_graph(observer):
    saver, store = InMemorySaver(), InMemoryStore()

    def request():
        return observer.langgraph(build(prepare, count, saver=saver, store=store))

    request().invoke({}, THREAD)
    gc.collect()
    request().invoke(None, before_counting(request()))
    assert rules(observer) == ["contaminated_read"]


def test_a_finished_turn_does_not_hold_up_a_branch_that_reads_it(watch):
    graph = watch.langgraph(build(count, saver=InMemorySaver()))
    graph.invoke({}, THREAD)
    with watch.run().branch() as reader:
        graph.store.get(SHOP, "count")
    reader.commit()
    assert rules(watch) == []


def test_many_healthy_threads_over_one_key_raise_nothing(watch):
    def lists(state):
        get_store().search(SHOP)

    def reprices(state):
        item = get_store().get(SHOP, "price")
        get_store().put(SHOP, "price", {"value": item.value["value"] + 1})

    graph = watch.langgraph(build([count, lists], [reprices, prepare], saver=InMemorySaver()))
    graph.batch([{}] * 40, [{"configurable": {"thread_id": number % 20}} for number in range(40)])
    assert rules(watch) == []


def test_the_default_retry_policy_retries_contamination_and_no_other_refusal():
    retried = [
        kind for kind in RollbackError.__subclasses__() if RetryPolicy().retry_on(kind("", [None]))
    ]
    assert retried == [RollbackContaminationError]


@pytest.mark.parametrize("travel", TRAVELS)
def test_undo_takes_back_what_time_travel_went_past(watch, call, travel):
    graph = watch.langgraph(build(prepare, count, saver=InMemorySaver()), undo=COUNTERS)
    call(graph, {}, THREAD)
    assert call(graph, *TRAVELS[travel](graph, before_counting(graph)))["seen"] == [1]
    assert (graph.store.get(SHOP, "prepared").value, rules(watch)) == ({"value": True}, [])


def test_undo_lets_a_retry_count_once_and_puts_back_a_change_in_place(watch, call):
    flaky = failing(2)

    def counts(state):
        get_store().get(SHOP, "price").value["value"] += 1
        update = count(state)
        flaky()
        return update

    graph = watch.langgraph(build(counts, counts={"retry_policy": RETRY}), undo=COUNTERS)
    assert call(graph, {})["seen"] == [1]
    assert (graph.store.get(SHOP, "price").value, rules(watch)) == ({"value": 101}, [])


def test_a_retry_that_only_uses_its_failed_write_is_reported_and_goes_on(watch):
    def quotes(state):
        if (price := get("price")) == 100:
            put("price", 1)
            raise ConnectionError
        return {"seen": [price]}

    graph = watch.langgraph(build(quotes, quotes={"retry_policy": RETRY}))
    assert graph.invoke({})["seen"] == [1]
    assert rules(watch) == ["contaminated_read", "incomplete_undo"]


@pytest.mark.parametrize("saved", [True, False])
def test_undo_takes_back_a_subgraph_that_runs_again(watch, call, saved):
    flaky = failing(1)
    inner = build(count, lambda state: flaky())
    graph = build(inner, subgraph={"retry_policy": RETRY}, saver=InMemorySaver() if saved else None)
    assert call(watch.langgraph(graph, undo=COUNTERS), {}, THREAD)["seen"] == [1]
    assert rules(watch) == []


def test_undo_and_a_retry_mend_a_dirty_read(watch, call):
    discounted, seen = Signal(), Signal()

    def discount(state):
        put("price", 1)
        discounted.set()
        seen.wait()
        raise ValueError

    def quote(state):
        discounted.wait()
        price = get("price")
        seen.set()
        return {"seen": [price * 3]}

    graph = build(
        [discount, quote],
        discount={"error_handler": lambda state: None},
        quote={"retry_policy": RetryPolicy(initial_interval=0.01, max_attempts=10)},
    )
    assert (call(watch.langgraph(graph, undo=True), {})["seen"], rules(watch)) == ([300], [])


@pytest.mark.parametrize("strict", [False, True])
def test_one_chat_waits_for_another_chats_node_only_if_strict(watch, strict):
    wrote, go_on, store = Signal(), Signal(), InMemoryStore()

    def slow(state):
        put("note", 1)
        wrote.set()
        go_on.wait()

    def searches(state):
        return {"seen": [len(get_store().search(SHOP))]}

    first, second = (
        watch.langgraph(build(node, store=store), wait=1e6, strict=strict)
        for node in (slow, searches)
    )
    with ThreadPoolExecutor(2) as pool:
        pool.submit(first.invoke, {})
        wrote.wait()
        answer = pool.submit(second.invoke, {})
        if strict:
            wait_for(lambda: "searches" in nodes_that(watch, "read"), "the search")
            assert wait([answer], 0.2).not_done
        else:
            wait_for(answer.done, "the second chat")
        go_on.set()
    assert (answer.result()["seen"], rules(watch)) == ([1], [])


@pytest.mark.parametrize("route", ["copy", "attribute", "config"])
def test_a_store_that_a_server_puts_in_is_watched(watch, call, route):
    builder = StateGraph(State).add_node(count).add_edge(START, "count")
    graph, store, config = (
        watch.langgraph(builder.compile(), undo=COUNTERS),
        InMemoryStore(),
        THREAD,
    )
    if route == "copy":
        graph = graph.copy(update={"store": store, "checkpointer": InMemorySaver()})
    elif route == "attribute":
        graph.store, graph.checkpointer = store, InMemorySaver()
    else:
        graph.checkpointer = InMemorySaver()
        graph = graph.with_config(configurable={"__pregel_runtime": Runtime(store=store)})
    call(graph, {}, config)
    assert call(graph, None, before_counting(graph))["seen"] == [1]
    assert (nodes_that(watch, "write"), rules(watch)) == (["count", "count"], [])


def test_an_idle_process_ends_its_turns(watch):
    watch.langgraph(build(count, saver=InMemorySaver()), rewind_window=0.05).invoke({}, THREAD)
    wait_for(lambda: "turn" in nodes_that(watch, "commit"), "the turn's commit")


def test_a_put_that_lands_after_its_node_is_cancelled_is_taken_back(watch):
    class Slow(InMemoryStore):
        async def abatch(self, ops):
            results = self.batch(ops)
            if isinstance(ops[0], PutOp):
                landed.set()
                await asyncio.sleep(0.05)
            return results

    async def saves(state):
        await get_store().aput(SHOP, "note", {})

    async def main():
        chat = asyncio.create_task(
            watch.langgraph(build(saves, store=store), undo=True).ainvoke({})
        )
        await landed.wait()
        chat.cancel()
        await asyncio.wait([chat])

    store, landed = Slow(), asyncio.Event()
    asyncio.run(main())
    assert (store.get(SHOP, "note"), nodes_that(watch, "undo"), rules(watch)) == (
        None,
        ["saves"],
        [],
    )
