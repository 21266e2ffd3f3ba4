import asyncio
import json
import os
from contextlib import suppress
from itertools import count

import shop
from agents import (
    Agent,
    GuardrailFunctionOutput,
    Runner,
    RunState,
    SQLiteSession,
    function_tool,
    input_guardrail,
    output_guardrail,
    set_trace_processors,
)
from agents.extensions.memory import RedisSession
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from shop import cancel_at, charge, failing, hang, variant

set_trace_processors([])
call_ids = (f"call_{number:024}" for number in count())


def calling(name="pay", **arguments):
    return [function_call(name, arguments, call_id=next(call_ids))]


def answering():
    return [assistant_message("done", item_id=next(call_ids))]


def agent(function, *steps, tool=None, **options):
    made = function_tool(function, **{"name_override": "pay"} | (tool or {}))
    model = ScriptedModel(steps or [calling(), answering()])
    return Agent(name="shop", model=model, tools=[made], **options)


def pay():
    return charge()


def paying_and_failing(key=False):
    fail = failing()

    def pay():
        charge(key=key)
        fail()

    return pay


def checking(trips, after=None):
    async def check(*_):
        if after:
            await after.wait()
        return GuardrailFunctionOutput(None, trips)

    return check


async def ask(app, given="pay", **options):
    return (await Runner.run(app, given, **options)).final_output


async def stream(app):
    result = Runner.run_streamed(app, "pay")
    async for _ in result.stream_events():
        pass
    return result.final_output


@variant
def pays_once():
    return Runner.run_sync(agent(pay), "pay").final_output


@variant
async def streams():
    return await stream(agent(pay))


@variant
async def asked_again_later():
    session = SQLiteSession(shop.order)
    return [await ask(agent(pay), session=session) for _ in range(2)]


@variant
async def model_retries():
    return await ask(agent(paying_and_failing(), calling(), calling(), answering()))


@variant
async def model_retries_with_key():
    return await ask(agent(paying_and_failing(key=True), calling(), calling(), answering()))


@variant
async def model_gives_up():
    return await ask(agent(paying_and_failing()))


@variant
async def tool_times_out():
    waits = iter([60, 0])

    async def pay():
        charge()
        if wait := next(waits):
            await asyncio.sleep(wait)

    return await ask(agent(pay, calling(), calling(), answering(), tool={"timeout": 0.5}))


@variant
async def bad_arguments():
    def book(seats: int):
        return charge()

    name = f"book_{shop.order}"
    steps = calling(name, seats="many"), calling(name, seats=2), answering()
    return await ask(agent(book, *steps, tool={"name_override": name}))


@variant
async def guardrail_passes():
    return await ask(agent(pay, output_guardrails=[output_guardrail(checking(False))]))


@variant
async def output_guardrail_trips():
    return await ask(agent(pay, output_guardrails=[output_guardrail(checking(True))]))


@variant
async def streamed_output_trips():
    return await stream(agent(pay, output_guardrails=[output_guardrail(checking(True))]))


@variant
async def guardrail_trips_in_time():
    guardrail = input_guardrail(checking(True), run_in_parallel=False)
    return await ask(agent(pay, input_guardrails=[guardrail]))


def _slowly_guarded(hangs):
    paid = asyncio.Event()

    async def pay():
        if hangs:
            await shop.charge_and_hang(paid)
        charge()
        await hang(paid)

    return agent(pay, input_guardrails=[input_guardrail(checking(True, paid))])


@variant
async def input_guardrail_trips():
    return await ask(_slowly_guarded(hangs=False))


@variant
async def streamed_input_trips():
    return await stream(_slowly_guarded(hangs=False))


@variant
async def trips_before_reply():
    return await ask(_slowly_guarded(hangs=True))


@variant
async def cancelled_after_tool():
    reached = asyncio.Event()
    app = agent(pay, calling(), ModelStep.respond(lambda _: hang(reached)))
    return await cancel_at(reached, ask(app))


@variant
async def stream_is_cancelled():
    reached = asyncio.Event()
    app = agent(pay, calling(), ModelStep.respond(lambda _: hang(reached)))
    result = Runner.run_streamed(app, "pay")
    await reached.wait()
    result.cancel()
    async for _ in result.stream_events():
        pass


@variant
async def model_fails():
    return await ask(agent(pay, calling(), ConnectionError("the model is down")))


async def _approved(times):
    steps = calling(), *(answering() for _ in range(times))
    app = agent(pay, *steps, tool={"needs_approval": True})
    saved = json.dumps((await Runner.run(app, "pay")).to_state().to_json())
    for _ in range(times):
        state = await RunState.from_json(app, json.loads(saved))
        state.approve(state.get_interruptions()[0])
        answer = await ask(app, state)
    return answer


@variant
async def approved():
    return await _approved(1)


@variant
async def approval_delivered_twice():
    return await _approved(2)


async def _failing_with_history(folder):
    app = agent(lambda: "looked", calling(), ConnectionError("the model is down"))
    return await ask(app, session=SQLiteSession(f"{folder}/{shop.order}"))


@variant
async def leaves_history():
    return await _failing_with_history("chats")


@variant
async def leaves_atomic_history():
    return await _failing_with_history("orders")


@variant
async def undoes_a_turn_in_redis():
    session = RedisSession.from_url(f"{shop.order}-{os.getpid()}", url=os.environ["REDIS"])
    with suppress(ConnectionError):
        await ask(agent(pay, ConnectionError("the model is down")), session=session)
    await session.pop_item()
    await ask(agent(pay), session=session)
    return len(await session.get_items()), await session.clear_session(), await session.close()


if __name__ == "__main__":
    shop.main()
