"""The page of who is reporting."""

from monitor.present.html.card import moment
from monitor.present.html.markup import Content, Html, icon, name, tag
from monitor.present.html.page import Status, banner
from monitor.present.terminal import counted
from monitor.transport.roster import NamespaceEntry, Roster, SourceEntry

MAX_NAMESPACES = 200
_MAX_SOURCES = 20
_STATUSES = {
    "alive": ("good", "Alive"),
    "unannounced": ("hazard", "No heartbeats"),
    "quiet": ("plain", "Quiet"),
    "ended": ("plain", "Ended"),
    "vanished": ("bad", "Vanished"),
}


def render_sources(roster: Roster, search: str) -> Content:
    found = [each for each in roster.namespaces if search.casefold() in each.name.casefold()]
    unlisted = roster.unlisted + max(len(found) - MAX_NAMESPACES, 0)
    totals = f"{counted(roster.reporting, 'source')} reporting; {counted(len(found), 'namespace')}"
    if unlisted:
        totals += f", and {unlisted:,} left out for room"
    return [
        banner(Status("warn", "This list may fall short:", f"{roster.problem}."))
        if roster.problem
        else None,
        tag("p.muted", totals, id="count", role="status"),
        tag("ul.rows", map(_namespace, found[:MAX_NAMESPACES]), id="rows") if found else None,
    ]


def _namespace(entry: NamespaceEntry) -> Html:
    last = ["last event ", moment(entry.last_event)] if entry.last_event else "no event yet"
    rest = entry.unlisted + len(entry.sources[_MAX_SOURCES:])
    return tag(
        "li.namespace",
        tag("div.heading", tag("h2", name(entry.name)), tag("span.muted", last)),
        (
            tag("p.warning.warn", icon("unknown"), tag("span", each[:1].upper(), each[1:]))
            for each in entry.warnings
        ),
        map(_source, entry.sources[:_MAX_SOURCES]),
        tag("p.muted", f"And {counted(rest, 'more source')}.") if rest > 0 else None,
        id=f"namespace-{entry.name}",
    )


def _source(source: SourceEntry) -> Content:
    """`rollwatch run` sends the policy that it suggests in labels."""
    policy = "\n".join(text for label, text in source.labels.items() if _is_policy(label))
    hint = "Failed or repeated attempts touched these, which cannot page until they are declared:"
    suggestion = [tag("p.muted", hint), tag("pre", ([e, Html("\n")] for e in policy.split("\n")))]
    return [_kicker(source), suggestion if policy else None]


def _is_policy(label: str) -> bool:
    return label.startswith("undeclared.")


def _kicker(source: SourceEntry) -> Html:
    tone, words = _STATUSES[source.status]
    return tag(
        "p.kicker",
        tag(f"span.badge.{tone}", words),
        name(source.name) if source.name else tag("span", "Unnamed producers"),
        (name(f"{label}={text}") for label, text in source.labels.items() if not _is_policy(label)),
        tag("span.muted", source.clock) if source.clock else None,
        tag("span.when", "heard ", moment(source.last_heard)),
    )
