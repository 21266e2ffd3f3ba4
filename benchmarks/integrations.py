"""What `rollwatch run` adds to a client's call, beside what OpenTelemetry's instrumentation adds.

    deploy/local/with-services python -m benchmarks.integrations [ROUNDS]

One process switches between the bare library and the two wrappers, in short turns, so that all meet
the same load. Times are the CPU time of the whole process, with its threads. Each tool batches and
encodes what it would export, and the bytes are then dropped: OpenTelemetry's spans as OTLP, and
rollwatch's events as Avro.

An effect waits until its `sent` has been taken, and so has a batch to itself. "Batched" is the same
without that guarantee, which OpenTelemetry does not give. Start-up is measured with a real Kafka.
"""

import asyncio
import os
import resource
import smtplib
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack, contextmanager, nullcontext
from importlib import import_module
from itertools import count
from operator import sub
from pathlib import Path
from statistics import median

from benchmarks.frameworks import EncodingProducer, batching, encoding_watch, tracer_provider
from benchmarks.report import print_row, start_table
from monitor.local.kafka_jars import cache_folder
from monitor.sdk.instrument.seen import seen
from tests.support.servers import reserved_port
from tests.support.waiting import wait_for

CALLS_A_RUN, RUNS_A_TURN = 10, 15
OURS = ("rollwatch", "batched")
OPENTELEMETRY = "0.66b2"
INSTRUMENTORS = {
    "httpx": ("httpx", "HTTPXClientInstrumentor"),
    "requests": ("requests", "RequestsInstrumentor"),
    "aiohttp": ("aiohttp_client", "AioHttpClientInstrumentor"),
    "redis": ("redis", "RedisInstrumentor"),
}
POLICY = '[[effect]]\ncall = "* */charges"\n[[atomic]]\nkey = "bench:orders:*"'
SERVERS = """
import sys, aiohttp.web as web
from aiosmtpd.controller import Controller
from aiosmtpd.handlers import Sink
async def answer(request):
    await request.read()
    return web.json_response({})
Controller(Sink(), "127.0.0.1", int(sys.argv[2]), server_hostname="localhost").start()
app = web.Application()
app.router.add_post("/{path}", answer)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=print)
"""
_numbers = count()


def load_opentelemetry():
    """Its instrumentations pin another SDK than the frameworks do, so they live in the cache."""
    home = cache_folder() / f"opentelemetry-otlp-{OPENTELEMETRY}"
    if not (home / "complete").exists():
        names = [name.replace("_", "-") for name, _ in INSTRUMENTORS.values()]
        wanted = [f"opentelemetry-instrumentation-{name}=={OPENTELEMETRY}" for name in names]
        install = [sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--target", home]
        wanted += ["opentelemetry-sdk", "opentelemetry-exporter-otlp-proto-common"]
        subprocess.run([*install, *wanted], check=True)
        (home / "complete").touch()
    sys.path.insert(0, str(home))
    return tracer_provider()


class McpClientTracing:
    """MCP traces itself. Only the client's spans count, as the server shares this process."""

    def __init__(self, tracer):
        self._otel = import_module("mcp.shared._otel")
        self._tracer, self._idle = tracer, self._otel._tracer
        self._otel._tracer = self

    def start_as_current_span(self, name, kind, **options):
        tracer = self._tracer if kind.name == "CLIENT" else self._idle
        return tracer.start_as_current_span(name, kind=kind, **options)

    def uninstrument(self):
        self._otel._tracer = self._idle


class Switch:
    """Puts rollwatch's wrappers, or OpenTelemetry's, on the libraries for a block."""

    def __init__(self, provider):
        import aiohttp
        import httpx
        import mcp
        import redis
        import urllib3

        classes = [httpx.HTTPTransport, urllib3.HTTPConnectionPool, redis.Redis, smtplib.SMTP]
        classes += [aiohttp.ClientRequest, aiohttp.ClientResponse, mcp.ClientSession]
        classes += [redis.client.Pipeline]
        bare = {(kind, name): value for kind in classes for name, value in vars(kind).items()}
        self.watch, self._provider = encoding_watch(), provider
        self._tracer = provider.get_tracer("benchmark")
        self._ours = {
            at: vars(at[0])[at[1]] for at, old in bare.items() if vars(at[0])[at[1]] is not old
        }
        self._bare = {at: bare[at] for at in self._ours}
        self._put(self._bare)

    def _put(self, methods):
        for (kind, name), method in methods.items():
            setattr(kind, name, method)

    @contextmanager
    def to(self, mode, library):
        if mode == "OpenTelemetry" and library == "mcp":
            wrapper = McpClientTracing(self._tracer)
        elif mode == "OpenTelemetry":
            module, name = INSTRUMENTORS[library]
            wrapper = getattr(import_module(f"opentelemetry.instrumentation.{module}"), name)()
            wrapper.instrument(tracer_provider=self._provider)
        self._put(self._ours if mode in OURS else {})
        with batching() if mode == "batched" else nullcontext():
            yield
        if mode == "OpenTelemetry":
            wrapper.uninstrument()
        self._put(self._bare)

    def flush(self, mode):
        if mode != "bare":
            assert self.watch.flush() if mode in OURS else self._provider.force_flush()

    @contextmanager
    def run(self, mode):
        """A branch, or a parent span, as a framework's instrumentation would make."""
        if mode in OURS:
            branch = self.watch.run().branch()
            branch.is_discovered = True
            with branch:
                yield
            branch.commit()
        else:
            with nullcontext() if mode == "bare" else self._tracer.start_as_current_span("run"):
                yield


async def compare(switch, rounds, library, title, connect, is_in_run=True):
    """`connect(stack)` makes the call. Each turn asks, as a wrapper may sit on a client."""
    skipped = {"batched": "effect" not in title, "OpenTelemetry": library == "smtplib"}
    modes = [mode for mode in ("bare", *OURS, "OpenTelemetry") if not skipped.get(mode)]
    times = {mode: [] for mode in modes}
    for _ in range(rounds):
        for mode in modes:
            with switch.to(mode, library):
                async with AsyncExitStack() as stack:
                    call = await connect(stack)
                    for runs in (1, RUNS_A_TURN):  # the first is to warm up
                        start = time.process_time()
                        for _ in range(runs):
                            with switch.run(mode) if is_in_run else nullcontext():
                                for _ in range(CALLS_A_RUN):
                                    if hasattr(reply := call(next(_numbers)), "__await__"):
                                        await reply
                        switch.flush(mode)
                    spent = time.process_time() - start
            times[mode].append(spent / RUNS_A_TURN / CALLS_A_RUN * 1e6)
    added = {mode: median(map(sub, times[mode], times["bare"])) for mode in modes}
    cells = [f"{added[m]:+.0f}" if m in added else "" for m in (*OURS, "OpenTelemetry")]
    theirs = added.get("OpenTelemetry")
    ratios = [f"{added[m] / theirs:.2f}" if theirs and m in added else "" for m in OURS]
    print_row(f"{library}: {title}", f"{median(times['bare']):.0f}", *cells, *ratios)


async def calls(switch, rounds, http_port, smtp_port):
    import aiohttp
    import httpx
    import mcp
    import redis
    import requests
    from mcp.server import MCPServer

    for path, title in (("search", "a POST that is not declared"), ("charges", "an effect")):
        url = f"http://127.0.0.1:{http_port}/{path}"

        async def with_httpx(stack, url=url):
            client = stack.enter_context(httpx.Client(verify=False))
            return lambda number: client.post(url, json={"order": number, "usd": 40})

        async def with_requests(stack, url=url):
            client = stack.enter_context(requests.Session())
            return lambda number: client.post(url, json={"order": number, "usd": 40})

        async def with_aiohttp(stack, url=url):
            client = await stack.enter_async_context(aiohttp.ClientSession())

            async def post(number):
                await (await client.post(url, json={"order": number, "usd": 40})).read()

            return post

        await compare(switch, rounds, "httpx", title, with_httpx)
        await compare(switch, rounds, "requests", title, with_requests)
        await compare(switch, rounds, "aiohttp", title, with_aiohttp)

    db = redis.Redis.from_url(os.environ["ROLLWATCH_REDIS"])
    db.mset({f"bench:{number}": number for number in range(500)})
    db.hset("bench:hash", mapping={number: number for number in range(100)})
    commands = {
        "GET outside a run": lambda number: db.get(f"bench:{number % 500}"),
        "SET of a new key": lambda number: db.set(f"bench:{number}", number),
        "GET": lambda number: db.get(f"bench:{number % 500}"),
        "RPUSH": lambda number: db.rpush("bench:list", number),
        "HGETALL of 100 fields": lambda _: db.hgetall("bench:hash"),
        "SET of an atomic key": lambda number: db.set(f"bench:orders:{number % 500}", number),
        "a pipeline of 10 SETs": lambda number: _pipeline(db, "bench", number),
        "the same, of atomic keys": lambda number: _pipeline(db, "bench:orders", number),
    }
    for title, command in commands.items():

        async def with_redis(stack, command=command):
            return command

        await compare(switch, rounds, "redis", title, with_redis, "outside" not in title)
    db.delete(*db.keys("bench:*"))

    async def with_smtp(stack):
        client = stack.enter_context(smtplib.SMTP("127.0.0.1", smtp_port, "localhost"))
        return lambda n: client.sendmail("a@example.com", "b@example.com", f"Subject: {n}\n\nHi")

    await compare(switch, rounds, "smtplib", "a mail, which is an effect", with_smtp)

    async def charge(order: int) -> int:
        return order

    server = MCPServer("shop", log_level="ERROR")
    server.add_tool(charge, annotations=mcp.types.ToolAnnotations(idempotent_hint=False))

    async def with_mcp(stack):
        # In any other mode, a server in the process is called with no JSON-RPC and no span.
        client = await stack.enter_async_context(mcp.Client(server, mode="legacy"))
        return lambda number: client.call_tool("charge", {"order": number})

    await compare(switch, rounds, "mcp", "an effect, with the server in the process", with_mcp)


def _pipeline(db, prefix, number):
    pipeline = db.pipeline()
    for each in range(10):
        pipeline.set(f"{prefix}:{number}:{each}", number)
    return pipeline.execute()


def start_up(rounds, http_port, folder, kafka):
    """With bytecode, as an installed package has. The first run writes it."""
    compiled = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
    streaming = compiled | {
        "ROLLWATCH_KAFKA": kafka,
        "ROLLWATCH_EVENTS_TOPIC": "rollwatch-start-up-benchmark",
        "ROLLWATCH_DIGEST_KEY": os.urandom(16).hex(),
    }

    def cost(command, env=compiled):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL, env=env)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000

    url = f"http://127.0.0.1:{http_port}/charges"
    programs = {
        "An empty program": "pass",
        "One that imports requests and redis": "import requests, redis",
        "One that also makes its first effect": f"import requests, redis; requests.post({url!r})",
    }
    start_table("Start-up and exit, in ms of CPU", "", "bare", "under `run`", "with Kafka")
    for title, source in programs.items():
        bare = [sys.executable, "-c", source]
        watched = [sys.executable, "-m", "monitor", "run", "--", *bare]
        turns = [(cost(bare), cost(watched), cost(watched, streaming)) for _ in range(1 + rounds)]
        before, *afters = zip(*turns[1:], strict=True)
        added = [f"+{median(map(sub, after, before)):.0f}" for after in afters]
        print_row(title, f"{median(before):.0f}", *added)


def main(rounds=9):
    kafka = os.environ.pop("ROLLWATCH_KAFKA")
    print(f"Measured from a load of {os.getloadavg()[0]:.1f}.")
    ports = reserved_port(), reserved_port()
    serve = [sys.executable, "-u", "-c", SERVERS, *map(str, ports)]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(serve, stdout=subprocess.PIPE) as servers,
    ):
        try:
            wait_for(servers.stdout.readline, "the servers")
            (config := Path(folder, "policy.toml")).write_text(POLICY)
            os.environ["ROLLWATCH_CONFIG"] = str(config)
            start_up(max(rounds // 2, 1), ports[0], folder, kafka)
            switch = Switch(load_opentelemetry())
            columns = "bare", *OURS, "OpenTelemetry", "ratio", "ratio, batched"
            start_table("A call, in µs of CPU", "", *columns)
            asyncio.run(calls(switch, rounds, *ports))
            assert EncodingProducer.events >= seen.events > 0 and not seen.faults
        finally:
            servers.terminate()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
