"""Which alerts a search means. The list, the API and `rollwatch incidents` all ask here."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from monitor.server.console.store import StoredAlert, folded

Select = Callable[[list[StoredAlert]], list[StoredAlert]]

# A phone's keyboard makes curly quotes.
_TERM = re.compile(r'["“„]([^"“”„]+)["“”]|([^\s"“”„]+)')


class Filter(NamedTuple):
    """An empty field matches all. One alert must match every field, and every term of `text`."""

    event_class: str = ""
    rule: str = ""
    text: str = ""

    def among(self, everything: list[StoredAlert]) -> Select:
        """Gives each term its narrowest reading that some alert matches.

        So `job-1` does not find `job-10`, unless there is no `job-1`, as while it is being typed.
        """
        terms = dict.fromkeys(_TERM.findall(folded(self.text)))
        readings = [_narrowest(quoted, bare, everything) for quoted, bare in terms]

        def select(alerts: list[StoredAlert]) -> list[StoredAlert]:
            if self.event_class:
                alerts = [alert for alert in alerts if alert.event_class == self.event_class]
            if self.rule:
                alerts = [alert for alert in alerts if alert.rule == self.rule]
            for reading in readings:
                alerts = list(reading(alerts))
            return alerts

        return select


def check_matching(text: str) -> str:
    """Refuses an empty search, so that a script's empty variable cannot close every incident."""
    if not _TERM.search(folded(text)):
        raise ValueError("the text to match has no words")
    return text


_Reading = Callable[[list[StoredAlert]], Iterator[StoredAlert]]


def _narrowest(quoted: str, bare: str, everything: list[StoredAlert]) -> _Reading:
    """A quoted term is a whole name, or else whole words. A bare one is whole words, or else any
    part of them."""
    term = quoted or bare
    words = partial(_with_words, term)
    narrow, wide = (
        (partial(_with, f"\n{term}\n"), words) if quoted else (words, partial(_with, term))
    )
    return narrow if any(narrow(everything)) else wide


def _with(text: str, alerts: list[StoredAlert]) -> Iterator[StoredAlert]:
    return (alert for alert in alerts if text in alert.names)


def _with_words(text: str, alerts: list[StoredAlert]) -> Iterator[StoredAlert]:
    # The text comes first in the pattern, which lets the search skip ahead to it.
    start = rf"(?<![^\W_].{{{len(text)}}})" if text[0].isalnum() else ""
    end = r"(?![^\W_])" if text[-1].isalnum() else ""
    search = re.compile(re.escape(text) + start + end, re.DOTALL).search
    return (alert for alert in alerts if text in alert.names and search(alert.names))
