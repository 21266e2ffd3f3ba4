"""Slack, through an incoming webhook. Users' text is never in an object that Slack parses."""

import html
import math
import re
import time
from typing import Any

from monitor.config.table import Table
from monitor.present.formats.common import fit
from monitor.relay.destinations import transport
from monitor.relay.destinations.base import Pager, Rejected
from monitor.relay.page import Page

_MESSAGE_GAP = 1.0  # Slack takes one message a second


class Slack(Pager):
    def __init__(self, table: Table) -> None:
        self._url = transport.secret_url(table)
        self._http = transport.Http(table)
        self._last_sent = -math.inf

    def send(self, page: Page) -> None:
        time.sleep(max(0.0, self._last_sent + _MESSAGE_GAP - time.monotonic()))
        response = self._http.post_json(self._url, _message(page))
        self._last_sent = time.monotonic()
        if response.status_code in (400, 403, 404, 410):
            raise Rejected(transport.describe(response))
        if response.status_code != 200:
            raise transport.retry(response)


def _message(page: Page) -> dict[str, Any]:
    facts = [_plain(f"{name}: {value}", 2000) for name, value in page.facts.items()]
    unlinked = f"Runbook: {_escape(page.runbook)}"
    links = [_link(page.runbook_url, "Runbook") if page.runbook_url else unlinked]
    if page.console_url:
        links.append(_link(page.console_url, "Open in the console"))
    if page.trace_url:
        links.append(_link(page.trace_url, "Application trace"))
    ours = f"*{page.retry_advice}*  {'  ·  '.join(links)}"
    blocks: list[dict[str, Any]] = [
        {"type": "section", "text": _plain(page.summary, 3000)},
        {"type": "section", "text": {"type": "mrkdwn", "text": ours, "verbatim": True}},
    ]
    if page.plan:
        blocks.append({"type": "section", "text": _plain("\n".join(page.plan), 3000)})
    if page.incidents:
        blocks.append({"type": "section", "text": _plain("\n".join(page.incidents), 3000)})
    else:
        blocks.append({"type": "section", "fields": facts[:-2]})
        blocks.append({"type": "context", "elements": facts[-2:]})
    return {
        # This is what a phone's notification shows. It cannot be a plain_text object.
        "text": _escape(f"{_unlinked(page.summary)} {page.retry_advice}"),
        "mrkdwn": False,
        "parse": "none",
        "unfurl_links": False,
        "unfurl_media": False,
        "blocks": blocks,
    }


def _plain(text: str, limit: int) -> dict[str, Any]:
    return {"type": "plain_text", "text": fit(text, limit, _escape), "emoji": False}


def _link(url: str, words: str) -> str:
    return f"<{_escape(url).replace('|', '%7C')}|{words}>"


def _escape(text: str) -> str:
    return html.escape(text, quote=False)


def _unlinked(text: str) -> str:
    """Puts an invisible break after each character that could make a URL, a domain or a mention."""
    return re.sub(r"([:.@#])(?=\S)", "\\1\N{WORD JOINER}", text)
