"""The commands that take events in, each run for real in the baseline and in this tree.

    deploy/local/with-services python -m benchmarks.ways_in [ROW ...] [--events N]

Both are compiled as their wheels are. A command's CPU time includes its start-up and all its
threads. The row `incidents` takes another minute, and runs only if it is named. Linux only.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from msgspec.structs import replace

from benchmarks.builds import BASELINE, baseline_tree, compiled_tree
from benchmarks.report import TIMES, print_row, start_table
from benchmarks.rig import process_cpu
from benchmarks.workloads import fleet
from monitor.codec.jsonl import event_to_dict
from monitor.model.event import Event
from monitor.settings import load_settings
from monitor.transport.topics import connect_admin, ensure_topics
from tests.engine.histories import history
from tests.incidents.plans import DIRTY

CLIENTS = 8  # that post at the same time
REQUESTS = {1000: 30, 33: 300, 1: 1000}  # by the number of events in each
INCIDENTS = 20_000
# Each tree stands in for its own worker, since the baseline cannot read our records.
RAISE_ALERTS = """
import os, sys, time
from confluent_kafka import Producer
from monitor.codec.avro import encode_alert
from monitor.codec.files import EventFiles
from monitor.engine.history import judge
alerts = list(judge(EventFiles(print).read(sys.argv[1:]), time.time()))
alerts.sort(key=lambda alert: alert.evidence[-1].seq)
producer = Producer({"bootstrap.servers": os.environ["ROLLWATCH_KAFKA"]})
for alert in alerts:
    producer.produce(os.environ["ROLLWATCH_ALERTS_TOPIC"], encode_alert(alert), alert.incident)
producer.flush()
print(alerts[len(alerts) // 2].incident)
"""


class Cost(NamedTuple):
    cpu: float
    wall: float
    mebibytes: int
    output: str


def as_typed(fields: dict[str, Any]) -> dict[str, Any]:
    """As a program in another language might write it."""
    moment = datetime.fromtimestamp(fields["ts"], UTC).isoformat()
    return fields | {"ts": moment, "labels": {"team": "búsqueda"}, "host": "agent-7"}


def chain(size: int) -> Iterator[Event]:
    """The harm of one leftover reaches one branch in ten, each through the one before."""
    yield Event("n", "write", "lost", "x", key="link-0", digest="bad", before="good")
    yield Event("n", "abort", "lost", "x")
    for number in range(size // 4):
        who = ("n", f"run-{number}", "main")
        keys = (f"link-{number}", f"link-{number + 10}") if number % 10 == 0 else ("a", "b")
        for op, key in zip(("fork", "read", "write", "commit"), (None, *keys, None), strict=True):
            digest = f"{number:032x}" if op == "write" else None
            yield Event(who[0], op, *who[1:], key=key, digest=digest)


def bad_deploy(incidents: int) -> Iterator[dict[str, Any]]:
    """In each job, a survivor reads a loser's price and stores a quote."""
    for number in range(incidents):
        text = f"{DIRTY}; A write quote-{number} q before=; A commit"
        for event in history(text, f"tenant-{number % 50}", 10 * number):
            yield event_to_dict(replace(event, run=f"job-{number}"))


INPUTS: dict[str, Callable[[int], Iterator[dict[str, Any]]]] = {
    "a fleet in 1,000 namespaces": lambda size: map(event_to_dict, fleet(size, 1000).events),
    "a chain in one namespace": lambda size: map(event_to_dict, chain(size)),
    "a fleet with dates, labels and an unknown field": lambda size: (
        as_typed(event_to_dict(event)) for event in fleet(size // 4, 10).events
    ),
    "one fan-out": lambda size: map(event_to_dict, history(f"{DIRTY}; A commit")),
}


def write_input(name: str, size: int, path: Path) -> int:
    events = bad_deploy(INCIDENTS) if name == "a bad deploy" else INPUTS[name](size)
    lines = [json.dumps(fields) + "\n" for fields in events]
    path.write_text("".join(lines))
    return len(lines)


def elsewhere(work: Callable[..., Any], *arguments: object) -> Any:
    """Linux counts a parent's memory into the peak of its child, so this process stays small."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(work, *arguments).result()


class Bench:
    def __init__(self, folder: Path, size: int) -> None:
        self.folder, self.size = folder, size
        self.trees = baseline_tree(), compiled_tree()
        # Both trees start from bytecode, as an installed one does.
        self.env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder)}
        self._files: dict[str, tuple[Path, int]] = {}

    def file(self, name: str) -> tuple[Path, int]:
        """With the number of its events."""
        if name not in self._files:
            path = self.folder / f"{len(self._files)}.jsonl"
            self._files[name] = path, elsewhere(write_input, name, self.size, path)
        return self._files[name]

    @contextmanager
    def fresh_topics(self) -> Iterator[None]:
        name = f"benchmark-{uuid.uuid4().hex}"
        self.env |= {f"ROLLWATCH_{kind}_TOPIC": f"{name}.{kind}" for kind in ("EVENTS", "ALERTS")}
        settings = load_settings(environ=self.env)
        topics = [settings.events_topic, settings.alerts_topic, settings.page_log_topic]
        ensure_topics(settings, *topics)
        try:
            yield
        finally:
            admin, _ = connect_admin(settings)
            for deletion in admin.delete_topics(topics).values():
                deletion.result()

    def start(self, tree: Path, *words: object, **streams: Any) -> subprocess.Popen[str]:
        """The words are a command of rollwatch's, or `-c` and a script."""
        command = [
            sys.executable,
            *(() if words[0] == "-c" else ("-m", "monitor")),
            *map(str, words),
        ]
        env = self.env | {"PYTHONPATH": str(tree)}
        return subprocess.Popen(command, env=env, cwd=self.folder, text=True, **streams)

    def run(self, tree: Path, *words: object) -> Cost:
        with tempfile.TemporaryFile("w+") as output:
            started = time.monotonic()
            process = self.start(tree, *words, stdout=output, stderr=output)
            _, status, usage = os.wait4(process.pid, 0)
            wall = time.monotonic() - started
            process.returncode = os.waitstatus_to_exitcode(status)
            output.seek(0)
            *_, last = output
        if process.returncode not in (0, 1, 3):
            raise RuntimeError(f"{words} failed in {tree}: {last}")
        return Cost(usage.ru_utime + usage.ru_stime, wall, usage.ru_maxrss >> 10, last.strip())


def on_files(command: str, bench: Bench) -> None:
    columns = ("events", f"a CPU-second at {BASELINE}", "now", "ratio", "peak MiB then", "now")
    start_table(f"`{command}`", "input", *columns)
    for tree in bench.trees:  # so that neither pays for writing its bytecode
        bench.run(tree, command, bench.file("one fan-out")[0])
    for name in INPUTS:
        path, events = bench.file(name)
        then, now = (bench.run(tree, command, path) for tree in bench.trees)
        if then.output != now.output:
            raise RuntimeError(f"the trees disagree: {then.output!r} and {now.output!r}")
        rates = (f"{events / cost.cpu:,.0f}" for cost in (then, now))
        peaks = (str(cost.mebibytes) for cost in (then, now))
        print_row(name, f"{events:,}", *rates, TIMES.format(then.cpu / now.cpu), *peaks)


def send(bench: Bench) -> None:
    with bench.fresh_topics():
        on_files("send", bench)


@contextmanager
def serving(bench: Bench, tree: Path) -> Iterator[tuple[int, str]]:
    with bench.start(tree, "serve", "--listen", "127.0.0.1:0", stderr=subprocess.PIPE) as server:
        try:
            yield server.pid, re.search(r"http\S+/v1/events", server.stderr.readline())[0]
        finally:
            server.terminate()


async def post_all(url: str, bodies: list[bytes]) -> int:
    """Returns how many events the server accepted."""

    async def post_some(session: aiohttp.ClientSession, own: list[bytes]) -> int:
        accepted = 0
        for body in own:
            async with session.post(url, data=body, raise_for_status=True) as reply:
                accepted += (await reply.json())["accepted"]
        return accepted

    async with aiohttp.ClientSession() as session:
        shares = (post_some(session, bodies[number::CLIENTS]) for number in range(CLIENTS))
        return sum(await asyncio.gather(*shares))


def http(bench: Bench) -> None:
    columns = ("events a request", "form", f"a CPU-second at {BASELINE}", "now", "ratio")
    start_table(f"HTTP ingest, from {CLIENTS} clients", *columns)
    lines = bench.file("a fleet in 1,000 namespaces")[0].read_bytes().splitlines()
    forms = {"array": lambda some: b"[%b]" % b",".join(some), "lines": b"\n".join}
    baseline, ours = bench.trees
    with bench.fresh_topics(), serving(bench, baseline) as old, serving(bench, ours) as new:
        for _, url in (old, new):
            asyncio.run(post_all(url, lines[:100]))
        for size, requests in REQUESTS.items():
            for form, join in forms.items():
                starts = range(0, min(size * requests, len(lines)), size)
                bodies, rates = [join(lines[at : at + size]) for at in starts], []
                for pid, url in (old, new):
                    before = process_cpu(pid)
                    rates.append(asyncio.run(post_all(url, bodies)) / (process_cpu(pid) - before))
                shown = (f"{rate:,.0f}" for rate in rates)
                print_row(f"{size:,}", form, *shown, TIMES.format(rates[1] / rates[0]))


def incidents(bench: Bench) -> None:
    path, _ = bench.file("a bad deploy")
    times = defaultdict(list)
    for tree in bench.trees:
        with bench.fresh_topics():
            bench.run(tree, "send", path)
            one = bench.run(tree, "-c", RAISE_ALERTS, path).output
            bench.run(tree, "incidents", "--help")
            for words in (f"ack {one} --by me", "", "--format json --no-trace"):
                cost = bench.run(tree, "incidents", *words.split())
                command = f"incidents {words}".replace(one, "ID").strip()
                times[command].append(f"{cost.wall:.2f} s, with {cost.cpu:.2f} s of CPU")
    start_table(f"With {INCIDENTS:,} incidents", "command", f"at {BASELINE}", "now")
    for command, both in times.items():
        print_row(f"`{command}`", *both)


ROWS = {
    "send": send,
    "check": partial(on_files, "check"),
    "trace": partial(on_files, "trace"),
    "http": http,  # after those that report memory, since it makes this process larger
}
EXTRA_ROWS = {"incidents": incidents}


def main() -> None:
    known = ROWS | EXTRA_ROWS
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ways_in")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(known)}")
    parser.add_argument("--events", type=int, default=200_000, help="in a file (%(default)s)")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(known):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), args.events)
        for name in args.rows or ROWS:
            known[name](bench)


if __name__ == "__main__":
    main()
