"""Runs every destination's lane until the process is told to stop."""

import logging
import signal
import time
from collections.abc import Sequence
from threading import Event, Thread

from monitor.relay.config import Destination
from monitor.relay.destinations.base import Pager
from monitor.relay.feed_lane import FeedLane
from monitor.relay.lane import RelayLane, ensure_relay_topics
from monitor.relay.metrics import REGISTRY
from monitor.relay.pager_lane import PagerLane
from monitor.settings import Settings
from monitor.transport.endpoints import serve_endpoints

log = logging.getLogger(__name__)

_GRACE = 25.0  # for deliveries in flight; Kubernetes kills after 30 s


def run_relay(settings: Settings, destinations: Sequence[Destination]) -> None:
    """Raises UserError if Kafka or the port cannot be had at the start. Later, it waits."""
    ensure_relay_topics(settings)
    stop = Event()
    lanes = [_lane(settings, destination, stop) for destination in destinations]

    def ready() -> tuple[bool, object]:
        states = {lane.name: lane.problem() or "ok" for lane in lanes}
        return set(states.values()) == {"ok"}, states

    # /healthz stays well during an outage, since a restart would not end one.
    server = serve_endpoints(settings.relay_listen, REGISTRY, lambda: (True, "ok"), ready)
    address = settings.relay_listen._replace(port=server.server_port)
    log.info("health and metrics are at http://%s", address)
    threads = [Thread(target=lane.run, name=lane.name, daemon=True) for lane in lanes]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for thread in threads:
            thread.start()
        stop.wait()
    except KeyboardInterrupt:
        log.info("stopping")
    stop.set()
    deadline = time.monotonic() + _GRACE
    for thread in filter(Thread.is_alive, threads):
        thread.join(max(deadline - time.monotonic(), 0))


def _lane(settings: Settings, destination: Destination, stop: Event) -> RelayLane:
    if isinstance(destination.receiver, Pager):
        return PagerLane(settings, destination, stop, destination.receiver)
    return FeedLane(settings, destination, stop, destination.receiver)
