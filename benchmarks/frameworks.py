"""What `rollwatch run` adds to a framework's run, beside what OpenTelemetry adds.

    python -m benchmarks.frameworks [--rounds N] [FRAMEWORK ...]

A process imports one framework, and forks a child for each way of running it. The children take
short turns, so that all meet the same load. Times are the CPU time of the whole process, with its
threads. Each tool batches and encodes what it would export, and the bytes are then dropped:
OpenTelemetry's spans as OTLP, and rollwatch's events as Avro.

A declared tool waits until its `sent` has been taken, and so has a batch to itself. "Batched" is
the same without that guarantee, which OpenTelemetry does not give.
"""

import argparse
import asyncio
import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from inspect import isawaitable
from statistics import median
from unittest.mock import patch

from benchmarks.report import print_row, start_table
from tests.frameworks.tools import HERE, QUIET, frameworks_python

MODES = ("bare", "rollwatch", "declared", "batched", "OpenTelemetry")
ACKNOWLEDGEMENT = 0.001  # seconds, as from a broker nearby
TOOL_TIME = 0.001  # seconds; a real tool waits, which costs a framework CPU in every mode
FORKS = 2
TURN = 0.05  # seconds of the bare library


def tracer_provider():
    """One that encodes its spans, and sends them nowhere."""
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.trace import TracerProvider, export

    class Encoding(export.SpanExporter):
        def export(self, spans):
            encode_spans(spans).SerializeToString()
            return export.SpanExportResult.SUCCESS

    provider = TracerProvider()
    provider.add_span_processor(export.BatchSpanProcessor(Encoding()))
    return provider


class EncodingProducer:
    """It takes the place of Kafka's producer behind the SDK's own buffer and thread."""

    partitions = 1
    events = 0

    def __init__(self, *_):
        pass

    def publish(self, events):
        from monitor.codec.avro import encode_batches

        EncodingProducer.events += sum(len(batch) for batch, _ in encode_batches(events))
        time.sleep(ACKNOWLEDGEMENT)


def encoding_watch():
    """The process's `Watch`, which encodes its events, and sends them nowhere."""
    import monitor
    from monitor.sdk.report import streaming

    streaming.EventProducer = EncodingProducer
    os.environ.update(ROLLWATCH_KAFKA="127.0.0.1:1", ROLLWATCH_DIGEST_KEY=os.urandom(16).hex())
    return monitor.instrument()


def batching():
    """While this patch is on, an effect goes with the next batch, and nothing waits for it."""
    from monitor.sdk.report.streaming import Stream

    async def ahurry(*_):
        pass

    return patch.multiple(Stream, hurry=lambda *_: None, ahurry=ahurry)


def pay():
    return "paid"


async def apay():
    return "paid"


def pay_remotely():
    time.sleep(TOOL_TIME)
    return "paid"


async def apay_remotely():
    await asyncio.sleep(TOOL_TIME)
    return "paid"


# Each of these imports its framework, and returns what makes the run, traced or not.


def langgraph():
    from langgraph_shop import ASK, agent

    def make(is_traced):
        if is_traced:
            from opentelemetry.instrumentation.genai.langchain import LangChainInstrumentor

            LangChainInstrumentor().instrument()
        app = agent(pay_remotely)
        return lambda: app.invoke(ASK)

    return make


def openai_agents():
    from openai_shop import Runner, agent, answering, calling

    def make(is_traced):
        if is_traced:
            from agents import set_tracing_disabled
            from opentelemetry.instrumentation.genai.openai_agents import OpenAIAgentsInstrumentor

            OpenAIAgentsInstrumentor().instrument(disable_openai_trace_export=True)
            set_tracing_disabled(False)
        app = agent(apay_remotely)

        def run():
            app.model = type(app.model)([calling(), answering()])
            return Runner.run(app, "pay")

        return run

    return make


def pydantic_ai():
    from pydantic_shop import Agent, agent

    def make(is_traced):
        Agent.instrument_all(is_traced)
        app = agent(apay_remotely)
        return lambda: app.run("pay")

    return make


def google_adk():
    from adk_shop import agent, ask, runner, shop

    async def pay():
        return await apay_remotely()

    def make(_):  # it traces itself, once there is a provider
        app = runner(agent(pay))

        async def run():
            shop.order = os.urandom(8).hex()
            await ask(app)
            app.session_service.sessions.clear()

        return run

    return make


def temporal():
    """The worker's chain of interceptors, with no server."""
    from temporalio.contrib.opentelemetry import TracingInterceptor
    from temporalio.testing import ActivityEnvironment
    from temporalio.worker import ExecuteActivityInput
    from temporalio.worker._activity import _ActivityInboundImpl

    def make(is_traced):
        tracing, environment = TracingInterceptor(), ActivityEnvironment()

        async def activity():
            chain = _ActivityInboundImpl(None, None)
            chain = tracing.intercept_activity(chain) if is_traced else chain
            await chain.execute_activity(ExecuteActivityInput(apay, [], None, {}))

        return lambda: environment.run(activity)

    return make


def celery():
    """The worker's tracer and its signals, with no broker."""
    from celery import Celery

    task = Celery(broker="memory://").task(pay)
    task.apply()

    def make(is_traced):
        if is_traced:
            from opentelemetry.instrumentation.celery import CeleryInstrumentor

            CeleryInstrumentor().instrument()
        return task.apply

    return make


def tenacity():
    from tenacity import retry

    return lambda _: retry(pay)


FRAMEWORKS = {
    each.__name__: each
    for each in (langgraph, openai_agents, pydantic_ai, google_adk, temporal, celery, tenacity)
}
HAS_TOOLS = (langgraph, openai_agents, pydantic_ai, google_adk)


def take_turns(make, mode, pipe):
    """Answers each number of runs with the microseconds that one took."""
    flush = bool
    if mode == "OpenTelemetry":
        from opentelemetry.trace import set_tracer_provider

        set_tracer_provider(provider := tracer_provider())
        flush = provider.force_flush
    if mode == "batched":
        batching().start()
    is_declared = mode in ("declared", "batched")
    if is_watched := is_declared or mode == "rollwatch":
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as policy:
            print('[[effect]]\ncall = "tool pay"' * is_declared, file=policy, flush=True)
            os.environ["ROLLWATCH_CONFIG"] = policy.name
            flush = encoding_watch().flush
    run = make(mode == "OpenTelemetry")

    async def serve():
        while runs := pipe.recv():
            start = time.process_time()
            for _ in range(runs):
                if isawaitable(result := run()):
                    await result
            flush()
            pipe.send((time.process_time() - start) / runs * 1e6)

    asyncio.run(serve())
    if is_watched:
        from monitor.sdk.instrument.seen import seen

        is_whole = seen.runs and not (seen.faults or seen.alerts)
        assert is_whole and bool(seen.events) == is_declared, "it was not watched whole"
        assert EncodingProducer.events >= seen.events, "its events were not encoded"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the summary


def compare(name, rounds):
    """A process is a little faster or slower than its twin, so each mode gets several in turn."""
    framework = FRAMEWORKS[name]
    make = framework()
    gc.freeze()
    skipped = dict.fromkeys(("declared", "batched"), framework not in HAS_TOOLS)
    skipped["OpenTelemetry"] = framework is tenacity
    modes = [each for each in MODES if not skipped.get(each)]
    times = [each for _ in range(FORKS) for each in measure(make, modes, rounds)]
    added = {mode: median(each[mode] - each["bare"] for each in times) for mode in modes}
    cells = [f"{added[mode]:+,.0f}" if mode in added else "" for mode in MODES[1:]]
    theirs = added.get("OpenTelemetry")
    ratios = [f"{added[m] / theirs:.2f}" if theirs and m in added else "" for m in MODES[1:4]]
    print_row(name, f"{median(each['bare'] for each in times):,.0f}", *cells, *ratios)


def measure(make, modes, rounds):
    """For each round, the microseconds of one run in each mode."""
    forking, pipes, children = multiprocessing.get_context("fork"), {}, []
    for mode in modes:
        pipes[mode], theirs = forking.Pipe()
        children.append(forking.Process(target=take_turns, args=(make, mode, theirs), daemon=True))
        children[-1].start()
        theirs.close()

    def turn(runs):
        return {mode: pipe.send(runs) or pipe.recv() for mode, pipe in pipes.items()}

    turn(5)
    runs = max(1, round(TURN * 1e6 / turn(10)["bare"]))
    times = [turn(runs) for _ in range(rounds)]
    for pipe, child in zip(pipes.values(), children, strict=True):
        pipe.send(0)
        child.join()
        assert child.exitcode == 0
    return times


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.frameworks")
    parser.add_argument("names", nargs="*", metavar="FRAMEWORK", help=", ".join(FRAMEWORKS))
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(FRAMEWORKS):
        parser.error(f"no such framework: {', '.join(sorted(unknown))}")
    if args.inside:
        sys.path.append(str(HERE / "apps"))
        return compare(args.names[0], args.rounds)
    command = [frameworks_python(), "-m", "benchmarks.frameworks", "--inside"]
    env = {name: text for name, text in os.environ.items() if not name.startswith("ROLLWATCH_")}
    ratios = "ratio", "ratio, declared", "ratio, batched"
    start_table("Microseconds for one run", "", *MODES, *ratios)
    for name in args.names or FRAMEWORKS:
        subprocess.run([*command, f"--rounds={args.rounds}", name], env=env | QUIET, check=True)


if __name__ == "__main__":
    main()
