import asyncio
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing, suppress

import shop
from google.adk import Agent, Context, Runner, Workflow
from google.adk.agents import SequentialAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import RequestInput
from google.adk.models.base_llm import BaseLlm
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import ReflectAndRetryToolPlugin
from google.adk.sessions import BufferedSessionService, InMemorySessionService
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.adk.tools import FunctionTool, ToolContext
from google.adk.workflow import START, RetryConfig, node
from google.genai.types import Content, FunctionCall, FunctionResponse, Part
from shop import cancel_at, charge, failing, hang, variant

RETRY = RetryConfig(max_attempts=2, initial_delay=0, jitter=0)


class Scripted(BaseLlm):
    """Calls the tool with each of `calls` in turn, and then answers."""

    model: str = "scripted"
    calls: list
    before_answer: object = None

    async def generate_content_async(self, llm_request, stream=False):
        parts = [part for each in llm_request.contents for part in each.parts][::-1]
        asked = next(place for place, part in enumerate(parts) if part.text == "pay")
        step, part = sum(bool(each.function_call) for each in parts[:asked]), Part(text="done")
        if step < len(self.calls):
            name = next(iter(llm_request.tools_dict))
            part = Part(function_call=FunctionCall(name=name, args=self.calls[step]))
        elif self.before_answer:
            await self.before_answer()
        yield LlmResponse(content=Content(role="model", parts=[part]))


def agent(tool, calls=({},), before_answer=None):
    model = Scripted(calls=list(calls), before_answer=before_answer)
    return Agent(name="shop", model=model, tools=[tool])


def runner(root, sessions=None, **options):
    given = {"node": root} if isinstance(root, Workflow) else {"agent": root}
    sessions = sessions or InMemorySessionService()
    return Runner(
        app_name="shop", session_service=sessions, auto_create_session=True, **given, **options
    )


def whose():
    return {"user_id": "ann", "session_id": shop.order}


def message(part=None):
    return Content(role="user", parts=[part or Part(text="pay")])


async def events(app, part=None, **options):
    async with aclosing(app.run_async(**whose(), new_message=message(part), **options)) as stream:
        return [each async for each in stream]


async def ask(app, part=None):
    return len(await events(app, part))


def replying(seen, response):
    call = [call for each in seen for call in each.get_function_calls()][-1]
    return Part(function_response=FunctionResponse(id=call.id, name=call.name, response=response))


def pay():
    return charge()


def paying_and_failing(key=False):
    fail = failing()

    def pay():
        charge(key=key)
        fail()
        return "paid"

    return pay


def remembering(key):
    def remember(tool_context: ToolContext):
        tool_context.state[f"{key}/{shop.order}"] = "held"
        return "held"

    return remember


@variant
def pays_once():
    return len(list(runner(agent(pay)).run(**whose(), new_message=message())))


@variant
async def asked_again_later():
    app = runner(agent(pay))
    return [await ask(app) for _ in range(2)]


@variant
async def reader_stops_at_answer():
    async for event in runner(agent(pay)).run_async(**whose(), new_message=message()):
        if event.is_final_response():
            return event.content.parts[0].text


@variant
async def plugin_retries():
    app = runner(agent(paying_and_failing(), [{}, {}]), plugins=[ReflectAndRetryToolPlugin()])
    return await ask(app)


@variant
async def plugin_retries_with_key():
    tool = paying_and_failing(key=True)
    return await ask(runner(agent(tool, [{}, {}]), plugins=[ReflectAndRetryToolPlugin()]))


@variant
async def tool_returns_error():
    answers = iter([{"status": "error"}, {"status": "success"}])

    def pay():
        charge()
        return next(answers)

    return await ask(runner(agent(pay, [{}, {}])))


@variant
async def tool_fails():
    return await ask(runner(agent(paying_and_failing())))


@variant
async def sequence_fails():
    return await ask(runner(SequentialAgent(name="all", sub_agents=[agent(paying_and_failing())])))


@variant
async def bad_arguments():
    def book(seats: int):
        return charge()

    book.__name__ = f"book_{shop.order}"
    return await ask(runner(agent(book, [{}, {"seats": 2}])))


@variant
async def confirmed():
    def book():
        return charge()

    book.__name__ = f"book_{shop.order}"
    app = runner(agent(FunctionTool(book, require_confirmation=True)))
    return await ask(app, replying(await events(app), {"confirmed": True}))


@variant
async def pays_before_confirmation():
    def pay(tool_context: ToolContext):
        charge()
        if not tool_context.tool_confirmation:
            tool_context.request_confirmation(hint="May I?")
            tool_context.actions.skip_summarization = True
        return "paid"

    app = runner(agent(pay))
    return await ask(app, replying(await events(app), {"confirmed": True}))


@variant
async def cancelled_after_tool():
    reached = asyncio.Event()
    return await cancel_at(reached, ask(runner(agent(pay, before_answer=lambda: hang(reached)))))


@variant
async def aborted_after_tool():
    signal = asyncio.Event()
    await events(runner(agent(pay, before_answer=lambda: hang(signal))), abort_signal=signal)


async def _failing_resumably(is_resumed):
    fail = failing()

    async def answer():
        fail()

    resumable = ResumabilityConfig(is_resumable=True)
    root = agent(pay, before_answer=answer)
    app = Runner(
        app=App(name="shop", root_agent=root, resumability_config=resumable),
        session_service=BufferedSessionService(InMemorySessionService()),
        auto_create_session=True,
    )
    with suppress(ConnectionError):
        await ask(app)
    failed = (await app.session_service.get_session(app_name="shop", **whose())).events[0]
    if is_resumed:
        return len([e async for e in app.run_async(**whose(), invocation_id=failed.invocation_id)])


@variant
async def failure_is_resumed():
    return await _failing_resumably(is_resumed=True)


@variant
async def never_resumed():
    return await _failing_resumably(is_resumed=False)


@variant
async def rewind_behind_a_buffer():
    return await _rewound(
        remembering("user:orders"), BufferedSessionService(InMemorySessionService())
    )


@variant
async def node_retried():
    step = node(paying_and_failing(), retry_config=RETRY)
    return await ask(runner(Workflow(name="checkout", edges=[(START, step)])))


@variant
async def node_retried_with_key():
    step = node(paying_and_failing(key=True), retry_config=RETRY)
    return await ask(runner(Workflow(name="checkout", edges=[(START, step)])))


async def _resumed(*steps):
    app = runner(Workflow(name="checkout", edges=[(START, *steps)]))
    return await ask(app, replying(await events(app), {"result": "yes"}))


def approve(ctx: Context):
    return "approved" if ctx.resume_inputs else RequestInput(interrupt_id="may-i")


@variant
async def node_runs_again_at_resume():
    def pay_and_ask(ctx: Context):
        charge()
        return approve(ctx)

    return await _resumed(node(pay_and_ask, rerun_on_resume=True))


@variant
async def earlier_node_stands():
    return await _resumed(pay, node(approve, rerun_on_resume=True))


async def _rewound(tool, sessions=None):
    app = runner(agent(tool), sessions)
    invocation = (await events(app))[0].invocation_id
    await app.rewind_async(**whose(), rewind_before_invocation_id=invocation)
    return (await app.session_service.get_session(app_name="shop", **whose())).state


@variant
async def rewound():
    return await _rewound(pay)


@variant
async def later_turn_rewound():
    sessions = InMemorySessionService()
    await ask(runner(agent(pay), sessions))
    return await _rewound(remembering("notes"), sessions)


@variant
async def rewind_restores_state():
    return await _rewound(remembering("orders"))


@variant
async def rewind_leaves_a_note():
    return await _rewound(remembering("user:notes"))


@variant
async def rewind_leaves_an_order():
    return await _rewound(remembering("user:orders"))


def on_replica(order, database, invocation, asks_again):
    async def rewind():
        app = runner(agent(pay), SqliteSessionService(database))
        await app.rewind_async(**whose(), rewind_before_invocation_id=invocation)
        return asks_again and await ask(app)

    shop.order = order
    return asyncio.run(rewind())


async def _rewound_elsewhere(tool, asks_again=False):
    with tempfile.TemporaryDirectory() as folder:
        app = runner(agent(tool), SqliteSessionService(f"{folder}/db"))
        invocation = (await events(app))[0].invocation_id
        return replica.submit(
            on_replica, shop.order, f"{folder}/db", invocation, asks_again
        ).result()


@variant
async def rewound_elsewhere():
    return await _rewound_elsewhere(pay)


@variant
async def regenerated_elsewhere():
    return await _rewound_elsewhere(pay, asks_again=True)


@variant
async def state_restored_elsewhere():
    return await _rewound_elsewhere(remembering("orders"))


@variant
async def order_left_elsewhere():
    return await _rewound_elsewhere(remembering("user:orders"))


if __name__ == "__main__":
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as replica:
        replica.submit(int).result()  # it starts before this process has run anything
        shop.main()
