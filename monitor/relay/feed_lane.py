"""The lane of a destination that takes every alert, and every change of state."""

import time
from collections.abc import Sequence
from sys import intern
from threading import Event
from typing import NamedTuple

from confluent_kafka import Message
from msgspec.structs import asdict
from prometheus_client import Counter

from monitor.incidents.plan import make_plan
from monitor.incidents.state import Change
from monitor.model.alert import Alert, Severity
from monitor.present.formats.common import FindingChange, Report
from monitor.present.plan import under_plan
from monitor.relay.config import Destination
from monitor.relay.destinations.base import Feed
from monitor.relay.lane import Intake, RelayLane
from monitor.relay.records import Stopping
from monitor.settings import Settings
from monitor.transport.alert_reader import every_alert

_BATCH = 200
_REMEMBERED_FOR = 86400.0


class _RoutedAlert(NamedTuple):
    """What is remembered of each alert that the route takes."""

    detected_at: float
    event_class: str
    rule: str
    severity: Severity


class FeedLane(RelayLane):
    def __init__(
        self, settings: Settings, destination: Destination, stop: Event, feed: Feed
    ) -> None:
        super().__init__(settings, destination, stop)
        self._feed = feed

    def _begin(self) -> None:
        self._routed: dict[str, dict[str, _RoutedAlert]] | None = None  # by incident and alert
        self._routed_read_at = 0.0
        super()._begin()

    def _deliver(self, intake: Intake) -> bool:
        self.meter.unrouted.inc(len(intake.unrouted))
        # A record goes out before the spread is known, so it cannot call a retry safe.
        alerts = [(under_plan(make_plan([a], None), a), message) for a, message in intake.routed]
        self._send(alerts, self.meter.delivered)
        if time.monotonic() - self._routed_read_at > _REMEMBERED_FOR:
            self._routed = None  # so that what Kafka has deleted is forgotten too
        if self._routed is not None:
            for alert, _ in intake.routed:
                _remember(self._routed, alert)
        reports = [
            (r, message) for change, message in intake.changes for r in self._reports_of(change)
        ]
        for start in range(0, len(reports), _BATCH):
            self._send(reports[start : start + _BATCH], self.meter.changes)
        return True

    def _send(self, reports: Sequence[tuple[Report, Message]], accepted: Counter) -> None:
        messages = {report.id: message for report, message in reports}
        for report, reason in self._courier.feed(self._feed, [r for r, _ in reports], accepted):
            self._reject(messages[report.id], reason)

    def _reports_of(self, change: Change) -> list[Change]:
        """Leaves out unrouted incidents, so that one team's notes never reach another's SIEM."""
        route = self._destination.route
        if not self._feed.closes_findings:
            takes_all = route.by_default and route.takes_every_place
            return [change] if takes_all or self._alerts_of(change.incident) else []
        seen, fields = set(change.alert_ids), asdict(change)
        del fields["id"], fields["alert_ids"]
        return [
            FindingChange(
                **fields,
                id=f"{change.id}-{alert_id}",
                alert_ids=[alert_id],
                alert_id=alert_id,
                event_class=each.event_class,
                rule=each.rule,
                severity=each.severity,
            )
            for alert_id, each in self._alerts_of(change.incident).items()
            if alert_id in seen or each.detected_at <= change.since
        ]

    def _alerts_of(self, incident: str) -> dict[str, _RoutedAlert]:
        if self._routed is None:
            found: dict[str, dict[str, _RoutedAlert]] = {}
            for alert in every_alert(self._settings):
                if self._stop.is_set():
                    raise Stopping
                if self._destination.route.takes(alert):
                    _remember(found, alert)
            self._routed, self._routed_read_at = found, time.monotonic()
        return self._routed.get(incident, {})


def _remember(routed: dict[str, dict[str, _RoutedAlert]], alert: Alert) -> None:
    facts = _RoutedAlert(alert.detected_at, alert.event_class, intern(alert.rule), alert.severity)
    routed.setdefault(alert.incident, {})[alert.id] = facts
