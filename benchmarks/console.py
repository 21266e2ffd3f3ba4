"""How the console's pages and memory grow from 1,000 alerts to 100,000.

    python benchmarks/console.py

The alerts are copies of the demo fleet's. Pages are fetched over loopback HTTP. No Kafka is needed.
"""

import asyncio
import resource
import time
from statistics import median

from aiohttp import ClientSession
from msgspec.structs import replace

from monitor.codec.avro import decode_alert, encode_alert
from monitor.demo.fleet import run_fleet
from monitor.incidents.log import IncidentLog
from monitor.present.html.page import Status
from monitor.server.console.desk import IncidentDesk
from monitor.server.console.routes import Console
from monitor.server.console.store import AlertStore
from monitor.server.console.tracing import Spread
from monitor.server.server import build_app, serve
from monitor.settings import Address, Settings

SIZES = (1_000, 100_000)
REPEATS = 15
FLOOD_SHARE = 5  # one alert in this many belongs to a single incident
PAGES = {
    "front page": "/",
    "filtered by rule": "/?rule=orphaned_effect",
    "filter that matches nothing": "/?q=nowhere",
    "search for a branch": "/?q=BRANCH-77",
    "page 20": "/?page=20",
    "an incident": "/incidents/i1",
    "an incident with a fifth of all alerts": "/incidents/flood",
}


class NoTraces:
    """Tracing runs beside the pages, and is not what is measured here."""

    def look(self, incident, alerts):
        pass

    def known(self, incident):
        return Spread()


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB


def fill(store, size):
    """Returns the CPU seconds taken to decode and add, as after a restart."""
    samples = [alert for outcome in run_fleet() for alert in outcome.alerts]
    spent = 0.0
    for number in range(size):
        alert = replace(
            samples[number % len(samples)],
            id=f"{number:032x}",
            incident=f"i{number}" if number % FLOOD_SHARE else "flood",
            namespace=f"tenant-{number % 5000}/cache",
            victim=f"branch-{number}",
            detected_at=time.time(),
        )
        record = encode_alert(alert)
        start = time.process_time()
        store.add(decode_alert(record))
        spent += time.process_time() - start
    return spent


async def time_pages(store):
    desk = IncidentDesk(store, IncidentLog(), NoTraces())
    app = build_app(None, Console(desk, lambda: Status("good", "Benchmark", "")))
    async with serve(app, Address("127.0.0.1", 0)) as server, ClientSession() as session:

        async def fetch(path):
            start = time.process_time()
            async with session.get(server.url + path, raise_for_status=True) as reply:
                await reply.read()
            return time.process_time() - start

        return [median([await fetch(path) for _ in range(REPEATS)]) for path in PAGES.values()]


def main():
    results = []
    for size in SIZES:
        store, before = AlertStore(Settings().console_memory), peak_bytes()
        seconds = fill(store, size)
        grown = peak_bytes() - before
        results.append(asyncio.run(time_pages(store)))
    print(f"| median CPU time | {SIZES[0]:,} alerts | {SIZES[1]:,} alerts | ratio |")
    print("|---|---|---|---|")
    for name, small, large in zip(PAGES, *results, strict=True):
        print(f"| {name} | {small * 1e3:.1f} ms | {large * 1e3:.1f} ms | {large / small:.1f} |")
    print(f"\nLoaded {len(store):,} alerts in {seconds:.1f} CPU-seconds; {store.dropped} dropped.")
    print(
        f"The process grew by {grown / 2**20:.0f} MiB; the store counts {store.weight >> 20} MiB."
    )


if __name__ == "__main__":
    main()
