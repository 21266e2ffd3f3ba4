"""The console's front page: incidents, newest first.

The rows are those of a snapshot, so they stay put while they are read. What has come since is
counted on a control, which takes a new snapshot.
"""

import re
import time
from collections.abc import Mapping
from typing import NamedTuple, Self
from urllib.parse import quote, urlencode

from monitor.engine.verdicts.catalog import CLASS_TITLES, RULES
from monitor.incidents.state import Standing
from monitor.present.formats.common import rule_title
from monitor.present.html.card import action_of, class_badge, moment, retry_chip
from monitor.present.html.markup import Content, Html, as_typed, name, tag
from monitor.present.html.page import Status, live
from monitor.present.plan import summary_under, what_is_left
from monitor.present.ranking import root_cause
from monitor.present.terminal import counted
from monitor.server.console.desk import STATE_CHOICES, IncidentDesk, IncidentView, Matches, Snapshot
from monitor.server.console.search import Filter

PAGE_SIZE = 30
_AGES = (("day", 86400), ("hour", 3600), ("minute", 60))


class ListQuery(NamedTuple):
    wanted: Filter
    state: str
    page: int
    snapshot: Snapshot

    @classmethod
    def read(cls, query: Mapping[str, str]) -> Self:
        wanted = Filter(*(query.get(field, "").strip() for field in ("class", "rule", "q")))
        state = query.get("state", "")
        given = re.fullmatch(r"(.+)@([0-9]{1,12}\.[0-9]{1,9})", query.get("as_of", ""))
        snapshot = Snapshot(given[1], float(given[2])) if given else Snapshot()
        state = state if state in STATE_CHOICES else "unresolved"
        return cls(wanted, state, page_number(query), snapshot)

    @property
    def fields(self) -> dict[str, str]:
        """The query's fields, without the page and the snapshot."""
        fields = dict(zip(("class", "rule", "q"), self.wanted, strict=True))
        fields["state"] = "" if self.state == "unresolved" else self.state
        return {field: value for field, value in fields.items() if value}


def page_number(query: Mapping[str, str], field: str = "page") -> int:
    given = query.get(field, "")
    return int(given) if re.fullmatch(r"[1-9][0-9]{0,8}", given) else 1


def as_of(snapshot: Snapshot) -> str:
    return f"{snapshot.alert}@{snapshot.at:.6f}"


def incident_path(incident: str, alert: str | None = None) -> str:
    path = f"/incidents/{quote(incident, safe='')}"
    return path if alert is None else f"{path}?{urlencode({'alert': alert})}"


def pager(
    page: int, more: bool, back: str, on: str, query: dict[str, str], field: str = "page"
) -> Html:
    def link(label: str, to: int) -> Html:
        anchor = "" if field == "page" else f"#{field}"
        return tag("a.button", label, href=f"?{urlencode(query | {field: str(to)})}{anchor}")

    return tag(
        "nav.pager",
        link(back, page - 1) if page > 1 else None,
        link(on, page + 1) if more else None,
    )


def state_chip(standing: Standing) -> Html:
    return tag(
        f"span.chip.state.{standing.state}",
        "Reopened" if standing.reopened else standing.state.title(),
    )


def render_listing(
    desk: IncidentDesk, query: ListQuery, health: Status, kafka: str | None
) -> tuple[str, Content]:
    """The tab's title, and the page. `kafka` is where agents should report, if anywhere."""
    found = desk.search(query.wanted, STATE_CHOICES[query.state], query.snapshot)
    end = query.page * PAGE_SIZE
    incidents = filter(None, map(desk.get, found.listed[end - PAGE_SIZE : end]))
    rows = [row for each in incidents if (row := _row(each, found))]
    pinned = query.fields | {"as_of": as_of(found.snapshot)}
    title = f"Incidents matching {query.wanted.text}" if query.wanted.text else "Incidents"
    filtered = bool(query.fields or found.in_other_states) or query.page > 1
    return f"({found.new:,} new) {title}" if found.new else title, [
        tag("div.heading", tag("h1", "Incidents"), live("p.muted", "totals", _totals(desk))),
        _filters(query),
        live(
            "div.stack",
            "incidents",
            tag(
                "div.heading",
                tag("p.muted", _count(query, found), id="count", role="status"),
                _for_all(query, found, pinned),
            ),
            tag("ol.rows", rows, id="rows") if rows else _nothing(filtered, health),
            _first_steps(kafka) if kafka and not desk.store.latest else None,
            pager(query.page, len(found.listed) > end, "← Newer", "Older →", pinned),
            _news(query, found),
            source="/?" + urlencode(pinned | {"page": str(query.page)}),
        ),
    ]


def _totals(desk: IncidentDesk) -> str:
    store = desk.store
    totals = f"{counted(store.incident_count, 'incident')}, {counted(len(store), 'alert')}"
    if store.dropped:
        totals += f"; {counted(store.dropped, 'older alert')} dropped to save memory"
    return totals


def _count(query: ListQuery, found: Matches) -> Content:
    total, others = found.in_these_states, found.in_other_states
    kind = "incident" if query.state == "all" else f"{query.state} incident"
    words = counted(total, kind)
    if any(query.wanted):
        words += " matches" if total == 1 else " match"
    if not others:
        return words
    rest = "resolved" if query.state == "unresolved" else "in other states"
    everything = "/?" + urlencode(query.fields | {"state": "all"})
    return [words, " · ", tag("a", f"{others:,} {rest}", href=everything)]


def _for_all(query: ListQuery, found: Matches, pinned: dict[str, str]) -> Html | None:
    if len(found.listed) < 2 or query.state == "resolved":
        return None
    links = (
        tag("a", words, href=f"/matching/{verb}?{urlencode(pinned)}")
        for verb, words in (("ack", "Acknowledge all…"), ("resolve", "Resolve all…"))
    )
    return tag("nav.tools", links, aria_label="All that are listed")


def _first_steps(kafka: str) -> Html:
    def command(text: str) -> Html:
        return tag("pre", f"ROLLWATCH_KAFKA={kafka} {text}")

    return tag(
        "section.panel",
        tag("h2", "Next steps"),
        tag(
            "p", "To see some incidents, send the demo fleet here. Its alerts page like any others."
        ),
        command("rollwatch demo"),
        tag("p", "To watch your own agents, start them with the same variable."),
        command("python your_agent.py"),
        tag("p", tag("a", "Who is reporting", href="/sources"), " then shows them within seconds."),
        id="next-steps",
    )


def _news(query: ListQuery, found: Matches) -> Html:
    parts = [
        counted(found.new, "new incident") if found.new else "",
        f"{found.updated:,} with new alerts" if found.updated else "",
    ]
    words = ", ".join(filter(None, parts))
    link = tag("a.button.primary", f"↑ {words}", href="/?" + urlencode(query.fields))
    return tag("div", link if words else None, id="news", role="status")


def _nothing(filtered: bool, health: Status) -> Html:
    headline = "No incidents match" if filtered else "No incidents"
    if health.level == "good":
        return tag("div.panel.empty", tag("h2", headline))
    caveat = "That is no all-clear until the monitor is healthy and caught up."
    return tag("div.panel.empty", tag("h2", f"{headline} so far"), tag("p.muted", caveat))


def _filters(query: ListQuery) -> Html:
    def choice(field: str, chosen: str, options: dict[str, str]) -> Html:
        options.setdefault(chosen, chosen)  # such as a rule of a later release
        listed = (
            tag("option", label, value=value, selected=value == chosen)
            for value, label in options.items()
        )
        return tag("label", field.title(), tag("select", listed, name=field))

    search = tag(
        "input",
        type="search",
        name="q",
        value=as_typed(query.wanted.text),
        placeholder="Run, branch, key or any word",
        autocapitalize="none",
    )
    return tag(
        "form.filters",
        tag("label.wide", "Search", search),
        choice("state", query.state, {state: state.title() for state in STATE_CHOICES}),
        choice("class", query.wanted.event_class, {"": "All", **CLASS_TITLES}),  # type: ignore[dict-item]
        choice("rule", query.wanted.rule, {"": "All"} | {rule: rule for rule in sorted(RULES)}),
        tag("button", "Filter"),
        action="/",
        role="search",
        # Otherwise the Back button would restore choices that the list does not have.
        autocomplete="off",
    )


def _row(incident: IncidentView, found: Matches) -> Html | None:
    """The state and the plan are current.

    The rest is from the snapshot, so the row keeps its size.
    """
    alerts = [each for each in incident.alerts if each.arrival <= found.arrival]
    if not (matching := found.select(alerts)):
        return None
    root, match = root_cause(alerts), root_cause(matching)
    shown, latest = match.alert, matching[-1].detected_at
    victims = len({each.victim for each in alerts if each.victim})
    others = len({each.namespace for each in alerts}) - 1
    at_least = "at least " if incident.dropped else ""
    facts = [
        what_is_left(incident.plan) or action_of(shown, incident.plan),
        at_least + counted(len(alerts), "alert") if len(alerts) > 1 or at_least else None,
        at_least + counted(victims, "victim") if victims else None,
    ]
    where = ["run ", name(shown.culprit_run), " "] if shown.culprit_run else None
    link = incident_path(incident.id, None if match is root else match.id)
    return tag(
        "li.incident",
        tag(
            "p.kicker",
            state_chip(incident.standing),
            class_badge(root.event_class),
            retry_chip(incident.plan),
            tag("span.when", _age(latest), moment(latest)),
        ),
        None if match is root else tag("p.root", "Root cause: ", rule_title(root.rule)),
        tag("h2", tag("a", rule_title(shown.rule), href=link, id=f"open-{incident.id}")),
        tag(
            "p.muted",
            where,
            "in ",
            name(shown.namespace),
            f" and {others:,} more" if others else None,
        ),
        tag("p.summary", summary_under(incident.plan, shown)),
        tag("p.muted", " · ".join(filter(None, facts))),
        id=f"row-{incident.id}",
    )


def _age(then: float) -> str:
    seconds = time.time() - then
    for unit, length in _AGES:
        if seconds >= length:
            return f"{counted(int(seconds // length), unit)} ago · "
    return "just now · "
