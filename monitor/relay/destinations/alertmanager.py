"""Prometheus Alertmanager, through its v2 API."""

import logging
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from monitor.config import values
from monitor.config.table import Table
from monitor.config.values import list_of, table_of
from monitor.incidents.state import Change
from monitor.present.formats.common import rfc3339
from monitor.relay.destinations import transport
from monitor.relay.destinations.base import Pager, Rejected, TryAgain
from monitor.relay.page import Page

log = logging.getLogger(__name__)

_Body = dict[str, Any]

# An alert that ends before Alertmanager next flushes its group gets a 200 and pages nobody.
_SHORTEST_FIRING = 900.0


class Alertmanager(Pager):
    def __init__(self, table: Table) -> None:
        self._urls = [
            url.rstrip("/").removesuffix("/api/v2/alerts") + "/api/v2/alerts"
            for url in table.need("url", list_of(transport.public_url))
        ]
        self._http = transport.Http(table, transport.basic_auth(table))
        self._extra_labels = table.get("add_labels", _labels, {})
        self.fire_for = table.get("fire_for", values.duration, 3600.0)
        if self.fire_for < _SHORTEST_FIRING:
            raise ValueError("fire_for must be at least 15m, or a page can end before it is sent")

    def send(self, page: Page) -> None:
        self._to_replicas(self._send_to, self._alert(page, time.time() + self.fire_for))

    def follow_up(self, page: Page, change: Change) -> None:
        if change.state == "resolved":
            self._to_replicas(self._post, self._alert(page, time.time()))

    def _to_replicas(self, send: Callable[[str, _Body], None], alert: _Body) -> None:
        """It is enough that one replica accepts, since `keep_alive` reaches the others later."""
        with ThreadPoolExecutor(len(self._urls)) as pool:
            attempts = [pool.submit(send, url, alert) for url in self._urls]
        failures = [failure for attempt in attempts if (failure := attempt.exception())]
        if len(failures) == len(attempts):
            raise min(failures, key=lambda failure: isinstance(failure, Rejected))
        if failures:
            log.warning("%d of %d Alertmanagers missed a page", len(failures), len(attempts))

    def keep_alive(self, pages: Sequence[tuple[Page, float]]) -> None:
        """Alertmanager forgets its alerts when it restarts, and remembers whom it notified."""
        alerts = [self._alert(page, ends_at) for page, ends_at in pages]
        with ThreadPoolExecutor(len(self._urls)) as pool:
            list(pool.map(lambda url: self._post(url, *alerts), self._urls))

    def _send_to(self, url: str, alert: _Body) -> None:
        self._post(url, alert)
        # Over --alerts.per-alertname-limit, the answer is still 200, so look for the alert.
        matcher = f'page="{alert["labels"]["page"]}"'
        stored = self._http.request("GET", url, params={"filter": matcher})
        if stored.status_code == 200 and stored.text.strip() == "[]":
            raise TryAgain(
                "Alertmanager answered 200 but did not keep the alert; is it at a limit?"
            )

    def _post(self, url: str, *alerts: _Body) -> None:
        response = self._http.post_json(url, alerts)
        if response.status_code in (400, 422):
            raise Rejected(transport.describe(response))
        if response.status_code != 200:
            raise transport.retry(response)

    def _alert(self, page: Page, ends_at: float) -> _Body:
        labels = {
            "alertname": "RollbackFlood" if page.incident_count > 1 else "RollbackIncident",
            "severity": page.severity,
            "event_class": page.event_class,
            "rule": page.rule,
            "action": page.action,
            # On Kubernetes, routes take `namespace` for the pod's.
            "state_namespace": page.namespace,
            "incident": page.incident,
            "page": page.id,
            **({"test": "true"} if page.test else {}),
        }
        annotations = {
            "summary": page.summary,
            "description": "\n".join(
                [page.summary, page.retry_advice, *page.plan, *page.incidents]
            ),
            "title": page.title,
            "retry": page.advice,
            "retry_safe": str(page.retry_safe).lower(),
            "runbook_url" if page.runbook_url else "runbook": page.runbook,
            "id": page.alert_id,
            **({"trace_url": page.trace_url} if page.trace_url else {}),
            **page.particulars,
        }
        return {
            "labels": self._extra_labels | labels,
            "annotations": annotations,
            "startsAt": rfc3339(page.created_at),
            "endsAt": rfc3339(max(ends_at, page.created_at)),
            **({"generatorURL": page.console_url} if page.console_url else {}),
        }


def _labels(value: object) -> dict[str, str]:
    labels = table_of(values.text)(value)
    if not all(re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", name) for name in labels):
        raise ValueError("must have names of letters, digits and underscores only")
    return labels
