"""Servers, requests and alerts for the web tests."""

import asyncio
import re
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from threading import Thread

import httpx2
from aiohttp import web
from msgspec.structs import replace

from monitor.codec.jsonl import parse_event
from monitor.engine.history import judge
from monitor.incidents.log import IncidentLog
from monitor.present.html.page import Status
from monitor.server.api import IncidentApi
from monitor.server.console.desk import IncidentDesk
from monitor.server.console.follower import Follower
from monitor.server.console.routes import Console
from monitor.server.console.tracing import RecordedEvents, Traces
from monitor.server.server import build_app
from tests.engine.histories import EXPECTED, history
from tests.support.waiting import PATIENCE

CASES = Path(__file__).parent.parent / "cases"
TOKEN = "a-token-for-the-tests"
SEND_TOKEN = "a-token-for-the-agents"
NOW = float(round(time.time()))  # only recent incidents are followed
HEALTHY = Status("good", "All is well", "")
# A loser's price stays behind. A quotes it, and invoices it in another namespace, where C reads it.
SPREAD = [
    *history(
        """task/L fork; task/L write price wrong before=right; task/L abort
        quote/A fork; quote/A read price wrong; quote/A write quote q; quote/A commit
        mail/B fork; mail/B read quote q; mail/B commit""",
        "prices",
    ),
    *history(
        """quote/A fork; quote/A write invoice i; quote/A commit
        pay/C fork; pay/C read invoice i; pay/C commit""",
        "billing",
        first_seq=20,
    ),
]


def case_names():
    return [name for name, case in EXPECTED.items() if case["alerts"]]


def case_events(name):
    return [parse_event(line) for line in (CASES / f"{name}.jsonl").read_text().splitlines()]


@cache
def case_alerts(name):
    return list(judge(case_events(name), NOW))


def numbered(number, **changes):
    """A real alert, as the `number`th of a series with an incident and a second each."""
    own = {"id": f"a{number}", "incident": f"i{number}", "detected_at": NOW + number}
    return replace(case_alerts("pruned-file")[0], **own | changes)


def client(url, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=PATIENCE)


def url_of(process):
    """The address that a command said it is serving."""
    found = process.wait_until(
        lambda: re.search(r"console is at (http://[\d.:]+)", process.output), "it listened"
    )
    return found[1]


@contextmanager
def running(app, port=0):
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    thread = Thread(target=loop.run_forever)
    thread.start()

    def call(coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, loop).result(PATIENCE)

    try:
        call(runner.setup())
        call(web.TCPSite(runner, "127.0.0.1", port).start())
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        call(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def console(
    store,
    token=None,
    health=lambda: HEALTHY,
    port=0,
    *,
    source=None,
    log=None,
    roster=None,
    **options,
):
    """The console and the API, with no Kafka. `source` has the events to trace."""
    with (
        Traces(source or RecordedEvents()) as traces,
        Follower(desk := IncidentDesk(store, log or IncidentLog(), traces)),
    ):
        pages = Console(desk, health, roster and (lambda: roster), bool(token), **options)
        app = build_app(token, pages, IncidentApi(desk, health), send_token=token and SEND_TOKEN)
        with running(app, port) as url:
            yield url


def recorded(store, events):
    """Judges a history into `store`. Returns its events for tracing, and its first incident."""
    alerts = list(judge(events, NOW))
    for alert in alerts:
        store.add(alert)
    source = RecordedEvents()
    source.events.extend(events)
    return source, alerts[0].incident
