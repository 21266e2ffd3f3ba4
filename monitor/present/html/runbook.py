"""A rule's page, drawn from its declaration."""

import re
from collections.abc import Iterator

from monitor.engine.verdicts.catalog import RULES, Rule
from monitor.present.html.card import class_badge
from monitor.present.html.markup import Content, Html, tag

_SPAN = re.compile(
    r"`(?P<code>[^`]+)`|\*\*(?P<bold>.+?)\*\*|\[(?P<link>[^]]+)\]\([^)]*\)|(?P<text>.[^`*[]*)"
)


def render_runbook(rule: Rule) -> Html:
    parts = {
        "What it means": rule.meaning,
        "What to do": rule.remedy,
        "What it cannot see": rule.blind_spot,
    }
    return tag(
        "article.panel",
        tag("p.kicker", class_badge(rule.event_class), tag("code", rule.name)),
        tag("h1", rule.title),
        (tag("p", tag("strong", f"{head}. "), _spans(text)) for head, text in parts.items()),
    )


def _spans(text: str) -> Iterator[Content]:
    for span in _SPAN.finditer(text):
        if span["code"] in RULES:
            yield tag("a", tag("code", span["code"]), href=f"/rules/{span['code']}")
        elif span["code"]:
            yield tag("code", span["code"])
        elif span["bold"]:
            yield tag("strong", _spans(span["bold"]))
        elif span["link"]:  # it leads to a page of the docs, which the console does not have
            yield _spans(span["link"])
        else:
            yield span["text"]
