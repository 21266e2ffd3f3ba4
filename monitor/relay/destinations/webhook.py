"""Any endpoint that follows the Standard Webhooks specification."""

import hmac
import math
import time
from base64 import b64decode, b64encode
from typing import Any

from msgspec import to_builtins

from monitor.config.table import Table
from monitor.present.formats.common import PRODUCT, json_line, rfc3339
from monitor.relay.destinations import transport
from monitor.relay.destinations.base import Pager, Rejected, TryAgain
from monitor.relay.page import Page, leading

MAX_BODY = 20_000
# The specification has every failure retried for days. After that, a page that the endpoint
# still calls malformed must stop holding up the ones behind it.
_GIVE_UP_AFTER = 3 * 86400.0
_ABOUT_THE_BODY = (400, 413, 422)


class Webhook(Pager):
    def __init__(self, table: Table) -> None:
        self._url = transport.secret_url(table)
        self._keys = table.need_secret("secret", _signing_keys)
        self._http = transport.Http(table)

    def send(self, page: Page) -> None:
        body, now = _body(page), int(time.time())
        signed = f"{page.id}.{now}.{body}".encode()
        signatures = (b64encode(hmac.digest(key, signed, "sha256")).decode() for key in self._keys)
        headers = {
            "webhook-id": page.id,
            "webhook-timestamp": str(now),
            "webhook-signature": " ".join(f"v1,{signature}" for signature in signatures),
        }
        response = self._http.request("POST", self._url, content=body, headers=headers)
        if response.is_success:
            return
        if response.status_code == 410:
            raise TryAgain("HTTP 410: the endpoint wants no more; mend it, then restart", math.inf)
        if response.status_code in _ABOUT_THE_BODY and now - page.created_at > _GIVE_UP_AFTER:
            raise Rejected(transport.describe(response))
        raise transport.retry(response)


def _body(page: Page) -> str:
    kind = "test" if page.test else "flood" if page.incident_count > 1 else "incident"
    fields = page.finding.get("unmapped", {})
    data: dict[str, Any] = {
        "summary": page.summary,
        "retry": page.advice,
        "retry_safe": page.retry_safe,
        "runbook": page.runbook,
        "console_url": page.console_url,
        "trace_url": page.trace_url,
        "plan": page.plan,
        "severity": page.severity,
        **page.facts,
        "keys": [],
        "key_count": fields.get("key_count", 0),
        "invalidate": [],
        "invalidate_count": fields.get("invalidate_count", 0),
        "incident_count": page.incident_count,
        "incidents": page.incidents,
        "finding": page.finding,
    }
    lists = {"keys": page.keys, "invalidate": to_builtins(page.invalidate)}
    message = {"type": f"{PRODUCT}.{kind}", "timestamp": rfc3339(page.detected_at), "data": data}
    if len(json_line(message)) > MAX_BODY:
        # Only names that JSON spells at several times their length get here.
        data["plan"] = []
        for name in page.particulars.keys() - lists.keys():
            del data[name]
    for name, items in lists.items():
        data[name] = leading(items, MAX_BODY - len(json_line(message)))
    return json_line(message)


def _signing_keys(value: str) -> list[bytes]:
    """There can be several keys, separated by spaces, while one is being rotated."""
    try:
        keys = [b64decode(each.removeprefix("whsec_"), validate=True) for each in value.split()]
    except ValueError:
        keys = []
    if not keys or not all(24 <= len(key) <= 64 for key in keys):
        raise ValueError("must be whsec_ and the base64 of 24 to 64 bytes")
    return keys
