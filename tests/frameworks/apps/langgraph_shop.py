import asyncio
import multiprocessing
import operator
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Annotated, TypedDict

import shop
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.config import get_store
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.store.sqlite import AsyncSqliteStore
from langgraph.types import Command, RetryPolicy, interrupt
from shop import cancel_at, charge, failing, hang, variant

RETRY = RetryPolicy(retry_on=Exception, initial_interval=0.001, jitter=False)
ASK = {"messages": [("user", "pay")]}


class Scripted(BaseChatModel):
    """Calls the tool with each of `calls` in turn, and then answers."""

    tool: str
    calls: list = [{}]  # noqa: RUF012
    before_answer: object = None
    _llm_type = "scripted"

    def bind_tools(self, tools, **_):
        return self

    def _generate(self, messages, *_, **__):
        asked = max(place for place, each in enumerate(messages) if each.type == "human")
        step, reply = (len(messages) - asked) // 2, AIMessage("done")
        if step < len(self.calls):
            call = {"name": self.tool, "args": self.calls[step], "id": str(step)}
            reply = AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages, *_, **__):
        result = self._generate(messages)
        if self.before_answer and not result.generations[0].message.tool_calls:
            await self.before_answer()
        return result


class State(TypedDict, total=False):
    log: Annotated[list, operator.add]


def agent(function, name="pay", calls=({},), before_answer=None, **options):
    model = Scripted(tool=name, calls=list(calls), before_answer=before_answer)
    return create_agent(model, [tool(name, description="Pays.")(function)], **options)


def graph(*nodes, retry=None, **options):
    builder, before = StateGraph(State), START
    for number, node in enumerate(nodes):
        builder.add_node(name := f"step{number}", node, retry_policy=retry)
        builder.add_edge(before, name)
        before = name
    return builder.compile(**options)


def doing(*steps):
    def node(state):
        for step in steps:
            step()
        return {"log": ["ran"]}

    return node


def thread():
    return {"configurable": {"thread_id": shop.order}}


def answer(result):
    return [each.content for each in result["messages"]]


def pay():
    return charge()


def approve():
    interrupt("may I?")


def saving(folder):
    return lambda: get_store().put((folder,), shop.order, {"state": "held"})


def before_tools(app):
    history = list(app.get_state_history(thread()))
    return [each for each in history if each.next == ("model",)][-1].config


@variant
def pays_once():
    return answer(agent(pay).invoke(ASK))


@variant
def asked_again_later():
    app = agent(pay, checkpointer=InMemorySaver())
    return [answer(app.invoke(ASK, thread())) for _ in range(2)]


@variant
def model_repeats_itself():
    return answer(agent(pay, calls=[{}, {}]).invoke(ASK))


@variant
def node_retried():
    return graph(doing(charge, failing()), retry=RETRY).invoke({})


@variant
async def node_retried_in_a_stream():
    app = graph(doing(charge, failing()), retry=RETRY)
    return [each["event"] async for each in app.astream_events({}, version="v2")]


@variant
def node_retried_with_key():
    return graph(doing(lambda: charge(key=True), failing()), retry=RETRY).invoke({})


@variant
def node_retried_before_paying():
    return graph(doing(failing(), charge), retry=RETRY).invoke({})


@variant
def node_fails():
    return graph(doing(charge, failing())).invoke({})


@variant
def subgraph_goes_on():
    app = graph(graph(doing(charge), doing(failing())), checkpointer=InMemorySaver())
    with suppress(ConnectionError):
        app.invoke({}, thread())
    return app.invoke(None, thread())


@variant
def subgraph_starts_again():
    return graph(graph(doing(charge), doing(failing())), retry=RETRY).invoke({})


def _with_tool_retry(key):
    fail = failing()

    def pay():
        charge(key=key)
        fail()

    return agent(pay, middleware=[ToolRetryMiddleware(initial_delay=0, jitter=False)])


@variant
def tool_retried():
    return answer(_with_tool_retry(key=False).invoke(ASK))


@variant
async def async_tool_retried():
    return answer(await _with_tool_retry(key=False).ainvoke(ASK))


@variant
def tool_retried_with_key():
    return answer(_with_tool_retry(key=True).invoke(ASK))


@variant
def chain_retried():
    chain = RunnableLambda(doing(charge, failing()))
    return chain.with_retry(wait_exponential_jitter=False).invoke({})


@variant
def bad_arguments():
    def book(seats: int):
        return charge()

    app = agent(book, f"book_{shop.order}", [{"seats": "many"}, {"seats": 2}])
    return len(app.invoke(ASK)["messages"])


@variant
def declared_tool_retried():
    fail = failing()
    app = agent(lambda: charge(), f"book_{shop.order}")
    return graph(doing(lambda: app.invoke(ASK), fail), retry=RETRY, checkpointer=False).invoke({})


def _resumed(*nodes):
    app = graph(*nodes, checkpointer=InMemorySaver())
    app.invoke({}, thread())
    return app.invoke(Command(resume=True), thread())


@variant
def pays_before_interrupt():
    return _resumed(doing(charge, approve))


@variant
def pays_after_interrupt():
    return _resumed(doing(approve, charge))


@variant
def pays_in_earlier_node():
    return _resumed(doing(charge), doing(approve))


@variant
def task_is_not_run_again():
    @entrypoint(checkpointer=InMemorySaver())
    def checkout(_):
        return task(pay)().result(), interrupt("may I?")

    checkout.invoke({}, thread())
    return checkout.invoke(Command(resume=True), thread())


@variant
def failure_is_resumed():
    app = graph(doing(charge), doing(failing()), checkpointer=InMemorySaver())
    with suppress(ConnectionError):
        app.invoke({}, thread())
    return app.invoke(None, thread())


@variant
def failed_node_is_resumed():
    app = graph(doing(charge, failing()), checkpointer=InMemorySaver())
    with suppress(ConnectionError):
        app.invoke({}, thread())
    return app.invoke(None, thread())


async def _cancelled(**options):
    reached = asyncio.Event()
    app = agent(pay, before_answer=lambda: hang(reached), **options)
    return await cancel_at(reached, app.ainvoke(ASK, thread()))


@variant
async def cancelled_after_tool():
    return await _cancelled()


@variant
async def cancelled_thread():
    return await _cancelled(checkpointer=InMemorySaver())


@variant
async def cancelled_in_call():
    sent = asyncio.Event()

    async def pay():
        await shop.charge_and_hang(sent)

    return await cancel_at(sent, agent(pay).ainvoke(ASK))


@variant
async def reader_stops_at_answer():
    async for update in agent(pay).astream(ASK, stream_mode="updates"):
        if "model" in update and (text := update["model"]["messages"][0].content):
            return text


@variant
def regenerated():
    app = agent(pay, checkpointer=InMemorySaver())
    app.invoke(ASK, thread())
    return answer(app.invoke(None, before_tools(app)))


@variant
def regenerated_with_key():
    app = agent(lambda: charge(key=True), checkpointer=InMemorySaver())
    app.invoke(ASK, thread())
    return answer(app.invoke(None, before_tools(app)))


@variant
def only_answer_regenerated():
    app = agent(pay, checkpointer=InMemorySaver())
    app.invoke(ASK, thread())
    return answer(app.invoke(None, list(app.get_state_history(thread()))[1].config))


@variant
def namesake_thread_regenerated():
    ours, theirs = (agent(each, checkpointer=InMemorySaver()) for each in (lambda: "", pay))
    ours.invoke(ASK, thread())
    theirs.invoke(ASK, thread())
    return answer(ours.invoke(None, before_tools(ours)))


@variant
async def edited():
    app = agent(pay, checkpointer=InMemorySaver())
    await app.ainvoke(ASK, thread())
    await app.aupdate_state(before_tools(app), {"messages": [AIMessage("never mind")]}, "model")
    return answer(await app.ainvoke(None, thread()))


def on_replica(order, database, work):
    shop.order = order
    with SqliteSaver.from_conn_string(database) as saver:
        return work(saver, database)


def on_two_replicas(first, second):
    with tempfile.TemporaryDirectory() as folder:
        on_replica(shop.order, f"{folder}/db", first)
        return replica.submit(on_replica, shop.order, f"{folder}/db", second).result()


def _ask(saver, _):
    return answer(agent(pay, checkpointer=saver).invoke(ASK, thread()))


def _regenerate(saver, _):
    app = agent(pay, checkpointer=saver)
    return answer(app.invoke(None, before_tools(app)))


def _regenerate_without_paying(saver, database):
    async def regenerate():
        async with AsyncSqliteSaver.from_conn_string(database) as async_saver:
            return answer(await agent(pay, calls=[], checkpointer=async_saver).ainvoke(None, place))

    place = before_tools(agent(pay, checkpointer=saver))
    return asyncio.run(regenerate())


def _start(saver, _):
    graph(doing(charge, approve), checkpointer=saver).invoke({}, thread())


def _resume(saver, _):
    return graph(doing(charge, approve), checkpointer=saver).invoke(Command(resume=1), thread())


def _ask_nested(saver, _):
    graph(graph(doing(charge)), checkpointer=saver).invoke({}, thread())


def _rewind_nested(saver, _):
    app = graph(graph(doing()), checkpointer=saver)
    return app.invoke(None, list(app.get_state_history(thread()))[-1].config)


@variant
def asked_again_elsewhere():
    return on_two_replicas(_ask, _ask)


@variant
def resumed_elsewhere():
    return on_two_replicas(_start, _resume)


@variant
def regenerated_elsewhere():
    return on_two_replicas(_ask, _regenerate)


@variant
def rewound_elsewhere():
    return on_two_replicas(_ask, _regenerate_without_paying)


@variant
def subgraph_rewound_elsewhere():
    return on_two_replicas(_ask_nested, _rewind_nested)


@variant
def leaves_a_log():
    return graph(doing(saving("notes"), failing()), store=InMemoryStore()).invoke({})


@variant
def leaves_an_order():
    return graph(doing(saving("orders"), failing()), store=InMemoryStore()).invoke({})


@variant
async def leaves_a_row():
    async with AsyncSqliteStore.from_conn_string(":memory:") as store:
        await store.setup()
        return await graph(doing(saving("orders"), failing()), store=store).ainvoke({})


@variant
def retry_replaces_order():
    app = graph(doing(saving("orders"), failing()), retry=RETRY, store=InMemoryStore())
    return app.invoke({})


@variant
def order_waits_for_resume():
    options = {"store": InMemoryStore(), "checkpointer": InMemorySaver()}
    return graph(doing(saving("orders")), doing(failing()), **options).invoke({}, thread())


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as replica:
        replica.submit(int).result()  # it starts before this process has run anything
        shop.main()
