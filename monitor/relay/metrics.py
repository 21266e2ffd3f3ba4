"""Every metric of the relay."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)


def _counter(name: str, purpose: str, *labels: str) -> Counter:
    return Counter(f"rollwatch_relay_{name}", purpose, ["destination", *labels], registry=REGISTRY)


def _gauge(name: str, purpose: str) -> Gauge:
    return Gauge(f"rollwatch_relay_{name}", purpose, ["destination"], registry=REGISTRY)


_ALERTS = _counter(
    "alerts_total", "Alerts read: delivered, folded into a page, unrouted or rejected", "outcome"
)
_PAGES = _counter("pages_total", "Pages that were accepted, of an incident or a flood", "kind")
_CHANGES = _counter("state_changes_total", "Acknowledgments and resolves that were passed on")
_FAILURES = _counter("failed_attempts_total", "Attempts that will be made again")
_DEAD_LETTERS = _counter("dead_letters_total", "Records put on the dead-letter topic")
_EXPIRED = _counter("expired_total", "Offsets that Kafka deleted before they were read")
_HELD = _gauge("held_incidents", "Incidents that wait for a flood summary")
_WAITING = _gauge("waiting_seconds", "Age of the oldest alert in delivery; 0 with none")
_HEALTHY = _gauge("healthy", "1 if Kafka answers and the last attempt did not fail")
_ACTIVE = _gauge("active", "1 if this relay serves the destination, 0 if it stands by")
_ATTEMPTS = Histogram(
    "rollwatch_relay_attempt_seconds",
    "How long the destination took to answer",
    ["destination"],
    buckets=(0.01, 0.05, 0.25, 1, 5, 20),
    registry=REGISTRY,
)


class Meter:
    """The metrics of one destination.

    Every series starts at zero, since Prometheus's `increase` would otherwise miss its first step.
    """

    def __init__(self, name: str, problem: Callable[[], str | None]) -> None:
        self.waiting_since: float | None = None
        self.delivered, self.rejected, self.folded, self.unrouted = (
            _ALERTS.labels(name, each) for each in ("delivered", "rejected", "folded", "unrouted")
        )
        self.incident_pages = _PAGES.labels(name, "incident")
        self.flood_pages = _PAGES.labels(name, "flood")
        self.changes = _CHANGES.labels(name)
        self.failures = _FAILURES.labels(name)
        self.dead_letters = _DEAD_LETTERS.labels(name)
        self.expired = _EXPIRED.labels(name)
        self.held = _HELD.labels(name)
        self.active = _ACTIVE.labels(name)
        self.attempts = _ATTEMPTS.labels(name)
        _HEALTHY.labels(name).set_function(lambda: problem() is None)
        _WAITING.labels(name).set_function(self._waited)

    def _waited(self) -> float:
        since = self.waiting_since
        return 0.0 if since is None else max(time.time() - since, 0.0)
