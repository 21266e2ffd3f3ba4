"""`rollwatch serve`: take events over HTTP, and show the console."""

import argparse
import asyncio
import logging

from aiohttp import web

from monitor.cli.terminal import say
from monitor.incidents.log import KafkaIncidentLog
from monitor.server.access import check_exposure
from monitor.server.api import IncidentApi
from monitor.server.console.desk import IncidentDesk
from monitor.server.console.feed import AlertFeed, HealthWatch
from monitor.server.console.follower import Follower
from monitor.server.console.routes import Console
from monitor.server.console.store import AlertStore
from monitor.server.console.tracing import KafkaEvents, Traces
from monitor.server.ingest import Ingest
from monitor.server.server import build_app, serve
from monitor.settings import Address, add_options, load_settings
from monitor.transport.producer import EventProducer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    own = ("serve_listen", "token", "send_token", "max_body", "console_memory", "trace_url")
    topics = ("events_topic", "alerts_topic", "partitions", "replication")
    add_options(parser, *own, "kafka", *topics, "group", "connect_timeout", "policy")


def run(args: argparse.Namespace) -> int:
    settings = load_settings(args)
    check_exposure(settings.serve_listen, settings.token, settings.send_token)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    store = AlertStore(settings.console_memory)
    with (
        EventProducer(settings) as producer,
        AlertFeed(settings, store) as feed,
        KafkaIncidentLog(settings) as log,
        Traces(KafkaEvents(settings)) as traces,
        HealthWatch(settings, feed, log, traces) as health,
        Follower(desk := IncidentDesk(store, log, traces), health.is_caught_up),
    ):
        signed_in = settings.token is not None
        app = build_app(
            settings.token,
            Ingest(producer, settings.max_body),
            IncidentApi(desk, health.status),
            Console(
                desk, health.status, health.roster, signed_in, settings.kafka, settings.trace_url
            ),
            feed,
            send_token=settings.send_token,
        )
        asyncio.run(_listen(app, settings.serve_listen))
    return 0


async def _listen(app: web.Application, address: Address) -> None:
    async with serve(app, address) as server:
        say(f"The console is at {server.url}/ and events go to {server.url}/v1/events")
        await server.stop.wait()
