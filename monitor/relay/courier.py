"""Gets pages or alerts accepted by one destination, however long that takes."""

import logging
import math
import random
from collections.abc import Callable, Iterator, Sequence
from threading import Event
from typing import TypeVar

from prometheus_client import Counter

from monitor.present.formats.common import Report
from monitor.relay.config import Destination
from monitor.relay.destinations.base import BatchResult, Feed, Pager, Rejected, TryAgain
from monitor.relay.metrics import Meter
from monitor.relay.page import Page
from monitor.relay.records import Stopping

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_LONGEST_WAIT = 60.0


def backoff(failures: int, asked: float, first_wait: float = 1.0) -> float:
    """The seconds to wait. They double with each failure, and are never fewer than were `asked`."""
    ceiling = min(first_wait * 2.0 ** min(failures - 1, 16), _LONGEST_WAIT)
    return max(asked, random.uniform(ceiling / 2, ceiling))


class Courier:
    """Each method that waits raises Stopping when the relay is told to stop."""

    def __init__(
        self, destination: Destination, meter: Meter, stop: Event, first_wait: float = 1.0
    ) -> None:
        self.problem: str | None = None
        self._destination = destination
        self._meter = meter
        self._stop = stop
        self._first_wait = first_wait
        self._failures = 0

    def page(self, send: Callable[[], None]) -> str | None:
        """Sends a page, or its follow-up. Returns the reason if it was rejected."""
        while True:
            try:
                self._attempt(send)
            except TryAgain as retry:
                self._wait(retry)
            except Rejected as reason:
                # Until a page gets through, there is no sign that one can.
                self.problem = f"the last page was rejected: {self._destination.redact(reason)}"
                return self._destination.redact(reason)
            else:
                self._recovered()
                return None

    def feed(
        self, feed: Feed, reports: Sequence[Report], accepted: Counter
    ) -> Iterator[tuple[Report, str]]:
        """Counts those that were accepted, and yields the rejected ones, with the reason."""
        while reports:
            try:
                result = self._attempt(lambda: feed.send(reports))  # noqa: B023
            except TryAgain as retry:
                result = BatchResult(unsent=reports, retry=retry)
            accepted.inc(len(reports) - len(result.unsent) - len(result.rejected))
            for report, reason in result.rejected:
                yield report, self._destination.redact(reason)
            if len(result.unsent) < len(reports):
                self._recovered()
            if result.retry is not None:
                self._wait(result.retry)
            reports = result.unsent

    def keep_alive(self, pager: Pager, pages: Sequence[tuple[Page, float]]) -> None:
        """Makes only one attempt, since the next round of renewals serves as the retry."""
        try:
            self._attempt(lambda: pager.keep_alive(pages))
        except (TryAgain, Rejected) as error:
            self._meter.failures.inc()
            reason = self._destination.redact(error)
            log.warning("%s: cannot renew the pages that fire: %s", self._destination.name, reason)

    def _attempt(self, send: Callable[[], _T]) -> _T:
        if self._stop.is_set():
            raise Stopping
        with self._meter.attempts.time():
            return send()

    def _wait(self, retry: TryAgain) -> None:
        self._failures += 1
        self._meter.failures.inc()
        self.problem = self._destination.redact(retry)
        seconds = backoff(self._failures, retry.after, self._first_wait)
        forever = math.isinf(seconds)
        plan = "no more attempts" if forever else f"next attempt in {seconds:.0f} s"
        log.warning("%s: %s; %s", self._destination.name, self.problem, plan)
        if self._stop.wait(None if forever else seconds):
            raise Stopping

    def _recovered(self) -> None:
        if self.problem is not None:
            log.info("%s: accepting again", self._destination.name)
        self.problem, self._failures = None, 0
