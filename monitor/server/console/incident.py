"""The page of one incident: the advice, the root cause, the spread, and every alert."""

from collections.abc import Iterator, Mapping
from urllib.parse import quote

from monitor.model.alert import Alert
from monitor.present.evidence import stands_alone
from monitor.present.formats.common import rule_title
from monitor.present.html.card import moment, render_card, subject
from monitor.present.html.markup import Content, Html, icon, name, prose, tag
from monitor.present.html.page import Status, banner
from monitor.present.html.plan import render_advice, render_plan
from monitor.present.links import trace_link
from monitor.present.ranking import in_reading_order, root_cause
from monitor.present.terminal import counted
from monitor.server.console.desk import IncidentView
from monitor.server.console.listing import incident_path, page_number, pager, state_chip
from monitor.server.console.store import StoredAlert

PAGE_SIZE = 10
VICTIMS_PAGE_SIZE = 2000
_CHANGES_SHOWN = 20
_DONE = {"open": "Reopened", "acknowledged": "Acknowledged", "resolved": "Resolved"}


def incident_title(incident: IncidentView) -> str:
    root = root_cause(incident.alerts).alert
    return f"{root.culprit_run or root.namespace}: {rule_title(root.rule)}"


def render_incident(
    incident: IncidentView, query: Mapping[str, str], trace_url: str | None
) -> Content:
    """The alert that `query` names comes first, or else the root cause."""
    ranked = in_reading_order(incident.alerts)
    root = ranked[0].alert
    chosen = {field: query[field] for field in ("alert",) if field in query}
    ordered = sorted(ranked, key=lambda each: each.id != chosen.get("alert"))
    page = min(page_number(query), (len(ordered) - 1) // PAGE_SIZE + 1)
    shown = [each.alert for each in ordered[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]]
    cards = [render_card(alert, incident.plan, _links(alert, trace_url)) for alert in shown]
    return [
        _heading(incident, root),
        loss_warning(incident),
        advice_of(incident, root if len(ranked) > 1 else None),
        _history(incident),
        cards[0],
        tag("section.panel", render_spread(incident), id="spread"),
        _victims(ranked, page_number(query, "victims"), chosen),
        cards[1:],
        pager(page, len(ranked) > page * PAGE_SIZE, "← Previous alerts", "More alerts →", chosen),
    ]


def advice_of(incident: IncidentView, root: Alert | None = None) -> Html:
    note = None
    if incident.spread.problem:
        note = "Its spread cannot be traced just now, so the advice may get worse."
    elif not incident.plan.is_traced:
        note = "Its spread is still being traced, so the advice may get worse."
    elif incident.spread.is_given_up and not incident.plan.repaired:
        note = "It has too many events to be followed, so a worse spread will not page."
    return render_advice(incident.plan, root, lambda a: incident_path(incident.id, a.id), note)


def loss_warning(incident: IncidentView) -> Html | None:
    if incident.dropped is None:
        return None
    lost = "has lost" if incident.dropped.until else "may have lost"
    detail = (
        "They were dropped to stay within console_memory, so the totals, the root cause and the "
        "spread may fall short. Kafka still has them: rollwatch alerts --from-start"
    )
    return banner(Status("warn", f"This incident {lost} older alerts", detail))


def render_spread(incident: IncidentView) -> Content:
    path, spread = incident_path(incident.id), incident.spread
    tools = [
        tag(
            "button.copy",
            icon("copy"),
            tag("span", "Copy"),
            type="button",
            data_copy=f"{path}/checklist.txt",
        ),
        tag("a.button", icon("download"), "List", href=f"{path}/checklist.txt"),
        tag("a.button", icon("download"), "JSON", href=f"{path}/trace.json"),
    ]
    if spread.trace is not None:
        doubt = f"This may be out of date: {spread.problem}." if spread.problem else None
        return render_plan(incident.plan, tools, doubt)
    if spread.problem:
        status = Status("warn", "The spread is unknown", f"It cannot be traced: {spread.problem}.")
        return [tag("h2", "The plan"), banner(status)]
    read, total = spread.progress
    words = f"Tracing: {read:,} of {counted(total, 'record')} read." if total else "Tracing…"
    bar = tag("progress", value=str(read) if total else None, max=str(total or 1), aria_label=words)
    return [tag("h2", "The plan"), bar, tag("p.muted", words)]


def _heading(incident: IncidentView, root: Alert) -> Html:
    path, standing = incident_path(incident.id), incident.standing
    total = ("At least " if incident.dropped else "") + counted(len(incident.alerts), "alert")
    span = tag("span", total, " since ", moment(incident.alerts[0].detected_at))
    is_resolved = standing.state == "resolved"
    verb, words = ("reopen", "Reopen") if is_resolved else ("resolve", "Resolve")
    tools = [
        tag("a.button.primary", "Acknowledge", href=f"{path}/ack")
        if standing.state == "open"
        else None,
        tag("a.button", words, href=f"{path}/{verb}"),
        tag("a.button", icon("download"), "All evidence", href=f"{path}/evidence.jsonl"),
    ]
    title = tag("div", tag("h1", subject(root)), tag("p.kicker", state_chip(standing), span))
    return tag("div.heading", title, tag("div.tools", tools), id="heading")


def _history(incident: IncidentView) -> Html | None:
    rows = [
        tag(
            "li",
            tag(
                "p",
                tag("strong", _DONE[change.state]),
                " by ",
                tag("bdi", prose(change.by)),
                " ",
                tag("span.muted", moment(change.at)),
            ),
            (tag("p", tag("bdi", prose(line))) for line in change.note.splitlines()),
            (
                tag("p.muted", "Accepted ", name(key), " in ", name(space))
                for space, key in change.accepted
            ),
        )
        for change in reversed(incident.changes[-_CHANGES_SHOWN:])
    ]
    if incident.standing.reopened:
        rows.insert(0, tag("li", tag("p", tag("strong", "Reopened"), " by a new alert")))
    return tag("ol.rows.history", rows, id="history", aria_label="History") if rows else None


def _links(alert: Alert, trace_url: str | None) -> Iterator[Html]:
    yield tag("a", icon("info"), "Runbook", href=f"/rules/{quote(alert.rule, safe='')}")
    if address := trace_link(trace_url, alert):
        yield tag("a", icon("fork"), "Application trace", href=address)
    if alert.evidence:
        path = f"/alerts/{quote(alert.id, safe='')}/evidence.jsonl"
        yield tag("a", icon("download"), "Evidence", href=path)
        if not stands_alone(alert):
            yield tag("span.muted", "Caution: these events alone do not show it.")


def _victims(ranked: list[StoredAlert], page: int, query: dict[str, str]) -> Html | None:
    firsts: dict[tuple[str, str], StoredAlert] = {}
    for each in ranked:
        if each.victim:
            firsts.setdefault(each.victim, each)
    end = page * VICTIMS_PAGE_SIZE
    rows = []
    for (run, branch), each in list(firsts.items())[end - VICTIMS_PAGE_SIZE : end]:
        link = tag(
            "a",
            name(branch) if branch else "An outsider",
            href=incident_path(each.incident, each.id),
        )
        who = tag("span", link, [" of run ", name(run)] if run else None)
        rows.append(tag("li", who, tag("span.muted", each.rule, " in ", name(each.namespace))))
    if not firsts:
        return None
    return tag(
        "section.panel",
        tag("h2", counted(len(firsts), "victim")),
        tag("ul.victims.long", rows),
        pager(page, len(firsts) > end, "← Previous victims", "More victims →", query, "victims"),
        id="victims",
    )
