"""`rollwatch worker`"""

import argparse
import asyncio
import gc
import logging
import os
import sys
from contextlib import suppress
from threading import Thread

from monitor.cli.main import report_failure
from monitor.engine import engine
from monitor.errors import UserError
from monitor.settings import Address, Settings, add_options, load_settings
from monitor.transport.endpoints import serve_endpoints
from monitor.worker.worker import Worker

log = logging.getLogger("rollwatch")

_USUAL_ADDRESS = Address("127.0.0.1", 9464)
_CLOSE_TIMEOUT = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(
        parser,
        *("kafka", "topics", "group", "partitions", "replication", "connect_timeout"),
        *("redis", "redis_password", "redis_prefix", "timing", "memory_budget", "redis_budget"),
        *("save_interval", "canary_interval", "publish_hazards", "worker_listen"),
    )


def run(args: argparse.Namespace) -> int:
    settings = load_settings(args)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)
    worker = Worker(settings)
    try:
        address = _serve(settings, worker)
        log.info(
            "watching %s in the group %s; health and metrics are at http://%s",
            settings.events_topic,
            settings.group,
            address,
        )
        if engine.__file__.endswith(".py"):
            log.info("the engine is not compiled, and so is slower; see docs/operations.md")
        # Faust takes most of a second to import, which --help and a bad address need not wait.
        from monitor.worker.app import run_until_stopped

        # The state is large, long-lived and free of cycles: looking through it only stalls alerts.
        # The app collects what its libraries leave, on a timer.
        gc.freeze()
        gc.disable()
        sys.setswitchinterval(0.001)  # the publisher waits this long for the GIL after each call
        asyncio.run(run_until_stopped(worker))
        worker.finish()
        log.info("stopped")
    finally:
        _close(worker)
    return 0


def _serve(settings: Settings, worker: Worker) -> Address:
    def serve(address: Address) -> Address:
        health = worker.health
        server = serve_endpoints(address, worker.metrics.registry, health.alive, health.ready)
        return Address(address.host, server.server_port)

    if settings.worker_listen is not None:
        return serve(settings.worker_listen)
    with suppress(UserError):
        return serve(_USUAL_ADDRESS)
    return serve(_USUAL_ADDRESS._replace(port=0))  # another worker on this host has the usual one


def _close(worker: Worker) -> None:
    """Leaving the group hands the partitions over at once, but blocks while Kafka is down."""
    closing = Thread(target=worker.close, daemon=True)
    closing.start()
    closing.join(_CLOSE_TIMEOUT)
    if closing.is_alive():
        # Python's own exit would wait for Kafka, or free a client that the thread is still inside.
        error = sys.exception()
        os._exit(0 if error is None else report_failure("worker", error))
