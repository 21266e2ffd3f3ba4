import asyncio

import shop
from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests, ModelRetry, RunContext, Tool
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from shop import cancel_at, charge, failing, hang, variant


def agent(function, calls=({},), name="pay", before_answer=None, **options):
    """Its model calls the tool with each of `calls` in turn, and then answers."""

    def step(messages):
        kinds = [part.part_kind for each in messages for part in each.parts]
        return kinds[::-1][: kinds[::-1].index("user-prompt")].count("tool-call")

    async def reply(messages, _):
        if step(messages) < len(calls):
            return ModelResponse([ToolCallPart(name, calls[step(messages)])])
        if before_answer:
            await before_answer()
        return ModelResponse([TextPart("done")])

    async def stream(messages, _):
        yield {0: DeltaToolCall(name, "{}")} if step(messages) < len(calls) else "done"

    model = FunctionModel(reply, stream_function=stream)
    return Agent(model, tools=[Tool(function, name=name)], **options)


def pay():
    return charge()


def paying_and_retrying(key=False):
    fail = failing(error=ModelRetry)

    def pay():
        charge(key=key)
        fail()

    return pay


@variant
def pays_once():
    return agent(pay).run_sync("pay").output


@variant
async def streams():
    async with agent(pay).run_stream("pay") as result:
        return await result.get_output()


@variant
async def iterates():
    async with agent(pay).iter("pay") as run:
        return [type(node).__name__ async for node in run]


@variant
async def asked_again_later():
    first = await agent(pay).run("pay")
    return (await agent(pay).run("pay", message_history=first.all_messages())).output


@variant
async def model_retries():
    return (await agent(paying_and_retrying(), [{}, {}]).run("pay")).output


@variant
async def stream_retries():
    async with agent(paying_and_retrying(), [{}, {}]).run_stream("pay") as result:
        return await result.get_output()


@variant
async def model_retries_with_key():
    return (await agent(paying_and_retrying(key=True), [{}, {}]).run("pay")).output


@variant
async def declined_then_retried():
    faults = iter(["decline", None])

    def pay():
        try:
            return charge(next(faults))
        except Exception:
            raise ModelRetry("declined") from None

    return (await agent(pay, [{}, {}]).run("pay")).output


@variant
async def lost_reply_then_retried():
    faults = iter(["lose_reply", None])

    def pay():
        try:
            return charge(next(faults))
        except Exception:
            raise ModelRetry("no reply") from None

    return (await agent(pay, [{}, {}]).run("pay")).output


@variant
async def bad_arguments():
    def book(seats: int):
        return charge()

    app = agent(book, [{"seats": "many"}, {"seats": 2}], f"book_{shop.order}")
    return (await app.run("pay")).output


@variant
async def tool_fails():
    def pay():
        charge()
        failing()()

    return await agent(pay).run("pay")


@variant
async def cancelled_after_tool():
    reached = asyncio.Event()
    return await cancel_at(reached, agent(pay, before_answer=lambda: hang(reached)).run("pay"))


@variant
async def hedge_is_cancelled():
    sent = asyncio.Event()

    async def pay_slowly():
        await shop.charge_and_hang(sent)

    await cancel_at(sent, agent(pay_slowly).run("pay"))
    return (await agent(pay).run("pay")).output


async def _approved(pays_first, name="pay"):
    def pay(ctx: RunContext):
        if pays_first or ctx.tool_call_approved:
            charge()
        if not ctx.tool_call_approved:
            raise ApprovalRequired

    app = agent(pay, name=name, output_type=[str, DeferredToolRequests])
    paused = await app.run("pay")
    approvals = paused.output.build_results(approve_all=True)
    resumed = await app.run(message_history=paused.all_messages(), deferred_tool_results=approvals)
    return resumed.output


@variant
async def pays_after_approval():
    return await _approved(pays_first=False, name=f"book_{shop.order}")


@variant
async def pays_before_approval():
    return await _approved(pays_first=True)


if __name__ == "__main__":
    shop.main()
