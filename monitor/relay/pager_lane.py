"""The lane of a destination that tells people."""

import logging
import time
from functools import partial
from threading import Event

import msgspec
from confluent_kafka import Message

from monitor.incidents.state import Change
from monitor.model.text import printable
from monitor.relay.config import Destination
from monitor.relay.destinations.base import Pager
from monitor.relay.lane import Intake, RelayLane
from monitor.relay.page import Links, Page
from monitor.relay.page_log import Closed, LogEntry
from monitor.relay.paging import Paging
from monitor.relay.quick_trace import quick_trace
from monitor.settings import Settings

log = logging.getLogger(__name__)

_KEEP_ALIVE_INTERVAL = 60.0


class PagerLane(RelayLane):
    def __init__(
        self, settings: Settings, destination: Destination, stop: Event, pager: Pager
    ) -> None:
        super().__init__(settings, destination, stop)
        self._pager = pager

    def _begin(self) -> None:
        self._fault = "reading the page log"
        settings = self._settings
        links = Links(settings.console_url, settings.runbook_url, settings.trace_url)
        trace = partial(quick_trace, settings)
        self._paging = Paging(self._destination.limits, links, trace, self._pager.fire_for)
        self._keep_alive_at = 0.0
        for entry in self._records.read_page_log():
            self._paging.apply(entry)
        super()._begin()

    def _deliver(self, intake: Intake) -> bool:
        paging = self._paging
        if paging.open_page is not None:
            self._send(paging.open_page)
        now, route = time.time(), self._destination.route
        paging.offer((alert for alert, _ in intake.routed), now)
        for alert in intake.unrouted:
            if not (route.overhears(alert) and paging.overhear(alert, now)):
                self.meter.unrouted.inc()
        self._send_what_is_due()
        # All entries go in one write, since thousands can be resolved at once. A kill before it
        # only makes the follow-ups go again.
        self._records.log_pages([e for each in intake.changes for e in self._follow_up(*each)])
        self.meter.held.set(paging.held_count)
        self.meter.folded.inc(paging.folded)
        paging.folded = 0
        if (now := time.time()) >= self._keep_alive_at:
            self._keep_alive_at = now + _KEEP_ALIVE_INTERVAL
            paging.forget(now)
            if firing := paging.firing(now):
                self._courier.keep_alive(self._pager, firing)
        if paging.held_count:
            return False
        self._log(paging.take_unlogged(now))
        return True

    def _send_what_is_due(self) -> None:
        while entries := self._paging.open_next(time.time()):
            self._log(entries)
            self.meter.held.set(self._paging.held_count)
            assert self._paging.open_page is not None
            self._send(self._paging.open_page)

    def _follow_up(self, change: Change, message: Message) -> list[LogEntry]:
        """Returns what is yet to be written to the page log."""
        pages, entries = self._paging.answer(change, time.time())
        for page in pages:
            if reason := self._courier.page(partial(self._pager.follow_up, page, change)):
                self._reject(message, reason)
        for entry in entries:
            self._paging.apply(entry)
        if pages:
            self.meter.changes.inc()
            log.info("%s: %s was %s", self.name, printable(change.incident), change.state)
        return entries

    def _send(self, page: Page) -> None:
        self.meter.waiting_since = min(self.meter.waiting_since or page.created_at, page.created_at)
        reason = self._courier.page(partial(self._pager.send, page))
        if reason is not None:
            place = (self._settings.page_log_topic, 0, -1)
            self._dead_letter(reason, place, page.id.encode(), msgspec.json.encode(page))
        self._log([Closed(page.id, reason is None, time.time())])
        if reason is not None:
            self.meter.rejected.inc(page.incident_count)
            return
        self.meter.delivered.inc(page.incident_count)
        (self.meter.flood_pages if page.incident_count > 1 else self.meter.incident_pages).inc()
        log.info("%s: paged %s: %s", self.name, page.id, page.summary)

    def _log(self, entries: list[LogEntry]) -> None:
        self._records.log_pages(entries)
        for entry in entries:
            self._paging.apply(entry)
