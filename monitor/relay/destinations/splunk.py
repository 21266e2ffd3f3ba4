"""Splunk, through its HTTP Event Collector, as OCSF."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from monitor.config import values
from monitor.config.table import Table
from monitor.present.formats.common import PRODUCT, Report, json_line, time_of
from monitor.present.formats.ocsf import finding_within
from monitor.relay.destinations import transport
from monitor.relay.destinations.base import BatchResult, Feed, TryAgain, split_batch

MAX_EVENT = 10_000  # where Splunk cuts an event by default, which would break its JSON

_ACCEPTED = (0, 24, 25)
_WRONG_INDEX = 7
_BAD_DATA = (5, 6, _WRONG_INDEX, 12, 13, 15)
_INDEXING_PATIENCE = 300.0


class Splunk(Feed):
    closes_findings = True

    def __init__(self, table: Table) -> None:
        base = table.need("url", transport.public_url).partition("/services/collector")[0]
        self._collector = base.rstrip("/") + "/services/collector"
        headers = {
            "Authorization": "Splunk " + table.need_secret("token", transport.header_value),
            # Tokens with indexer acknowledgment need a channel, and the others ignore it.
            "X-Splunk-Request-Channel": str(uuid.uuid4()),
        }
        self._http = transport.Http(table, headers)
        # Only keys that the collector knows are sent. Another can make it drop the rest of a batch,
        # and still answer 200.
        self._envelope = {
            "source": table.get("source", values.text, PRODUCT),
            "sourcetype": table.get("sourcetype", values.text, "_json"),
        }
        if index := table.get("index", values.text):
            self._envelope["index"] = index

    def send(self, reports: Sequence[Report]) -> BatchResult:
        body = "\n".join(json_line(self._event(report)) for report in reports)
        response = self._http.request("POST", f"{self._collector}/event", content=body)
        answer, reason = transport.json_object(response), transport.describe(response)
        code = answer.get("code")
        if response.status_code == 200 and code in _ACCEPTED:
            if "ackId" in answer:
                self._wait_until_indexed(answer["ackId"])
            return BatchResult()
        if response.status_code == 413:
            return split_batch(self, reports, reason)
        if response.status_code != 400 or code not in _BAD_DATA:
            raise transport.retry(response)
        culprit = answer.get("invalid-event-number")
        if isinstance(culprit, int) and code == _WRONG_INDEX:
            culprit = max(culprit - 1, 0)  # this one error counts from 1
        if not isinstance(culprit, int) or not 0 <= culprit < len(reports):
            return split_batch(self, reports, reason)
        # The events before the culprit were indexed, and those after it were never read.
        return BatchResult(rejected=[(reports[culprit], reason)], unsent=reports[culprit + 1 :])

    def _event(self, report: Report) -> dict[str, Any]:
        event = finding_within(report, MAX_EVENT)
        return {"time": round(time_of(report), 3), **self._envelope, "event": event}

    def _wait_until_indexed(self, ack_id: object) -> None:
        deadline, pause = time.monotonic() + _INDEXING_PATIENCE, 0.25
        while time.monotonic() < deadline:
            response = self._http.post_json(f"{self._collector}/ack", {"acks": [ack_id]})
            if not isinstance(acks := transport.json_object(response).get("acks"), dict):
                raise transport.retry(response)
            if acks.get(str(ack_id)):
                return
            time.sleep(pause := min(pause * 2, 10.0))
        raise TryAgain("Splunk took the events but never confirmed that it had indexed them")
