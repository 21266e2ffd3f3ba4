"""PagerDuty, through Events API v2."""

import re
from typing import Any

from monitor.config.table import Table
from monitor.incidents.state import Change
from monitor.present.formats.common import PRODUCT, rfc3339
from monitor.relay.destinations import transport
from monitor.relay.destinations.base import Pager, Rejected, TryAgain
from monitor.relay.page import Page

EVENTS_URL = "https://events.pagerduty.com/v2/enqueue"
_SHORTEST_WAIT = 30.0  # what PagerDuty asks for between attempts


class PagerDuty(Pager):
    def __init__(self, table: Table) -> None:
        self._url = table.get("url", transport.public_url, EVENTS_URL)
        self._routing_key = table.need_secret("routing_key", _routing_key)
        self._http = transport.Http(table)

    def send(self, page: Page) -> None:
        self._enqueue(page, "trigger", _details(page))

    def follow_up(self, page: Page, change: Change) -> None:
        self._enqueue(page, "resolve" if change.state == "resolved" else "acknowledge", {})

    def _enqueue(self, page: Page, action: str, details: dict[str, Any]) -> None:
        # The key is not the incident's id, since PagerDuty tells nobody of a trigger for an open
        # key.
        key = f"{PRODUCT}-{page.id}"
        event = {"routing_key": self._routing_key, "event_action": action, "dedup_key": key}
        try:
            response = self._http.post_json(self._url, event | details)
        except TryAgain as error:
            raise TryAgain(str(error), _SHORTEST_WAIT) from None
        if response.status_code == 400:
            raise Rejected(transport.describe(response))
        if response.status_code != 202:
            raise transport.retry(response, _SHORTEST_WAIT)


def _details(page: Page) -> dict[str, Any]:
    links = {"Runbook": page.runbook_url, "Console": page.console_url, "Trace": page.trace_url}
    return {
        "client": PRODUCT,
        "links": [{"href": url, "text": text} for text, url in links.items() if url],
        "payload": {
            "summary": f"{page.summary} {page.retry_advice}",
            "source": page.namespace,
            "severity": page.severity,
            "timestamp": rfc3339(page.detected_at),
            "component": page.rule,
            "class": page.event_class,
            "custom_details": {
                **page.facts,
                "retry": page.advice,
                "retry_safe": page.retry_safe,
                "runbook": page.runbook,
                **({"incidents": page.incidents} if page.incidents else {}),
                **({"plan": page.plan} if page.plan else {}),
                "finding": page.finding,
            },
        },
    }


def _routing_key(value: str) -> str:
    if not re.fullmatch(r"[!-~]{32}", value):
        raise ValueError("must be the 32 characters of an Events API v2 integration key")
    return value
