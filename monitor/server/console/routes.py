"""The console's pages and downloads."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Iterable
from urllib.parse import urlencode

from aiohttp import web

from monitor.engine.verdicts.catalog import RULES
from monitor.errors import UserError
from monitor.incidents.plan_json import trace_to_dict
from monitor.incidents.state import VERBS
from monitor.present.evidence import evidence_lines
from monitor.present.formats.common import json_line
from monitor.present.html.markup import Content, Html, tag
from monitor.present.html.page import Status, banner, live
from monitor.present.html.runbook import render_runbook
from monitor.present.plan import checklist
from monitor.server.console.batch_form import render_batch_form
from monitor.server.console.change_form import TITLES, render_change_form, ticked_leftovers
from monitor.server.console.desk import (
    STATE_CHOICES,
    HasChanged,
    IncidentDesk,
    Snapshot,
    status_for,
)
from monitor.server.console.incident import incident_title, render_incident
from monitor.server.console.listing import ListQuery, incident_path, render_listing
from monitor.server.console.sources import render_sources
from monitor.server.replies import page, problem, read_form, redirect
from monitor.transport.roster import Roster

_STALE = Status(
    "bad", "This page is out of date", "The console's server does not answer. Trying again…"
)
_JSON_LINES = "application/x-ndjson"


class Console:
    """`health` and `roster` must answer at once. With `signed_in`, there is a session to end."""

    def __init__(
        self,
        desk: IncidentDesk,
        health: Callable[[], Status],
        roster: Callable[[], Roster] | None = None,
        signed_in: bool = False,
        kafka: str | None = None,
        trace_url: str | None = None,
    ) -> None:
        self._kafka = kafka
        self._trace_url = trace_url
        self._desk = desk
        self._health = health
        self._roster = roster
        sign_out = tag("form", tag("button.plain", "Sign out"), method="post", action="/logout")
        self._corner = tag(
            "nav.tools",
            tag("a", "Incidents", href="/"),
            tag("a", "Who is reporting", href="/sources") if roster else None,
            sign_out if signed_in else None,
        )

    def install(self, app: web.Application) -> None:
        change = f"/incidents/{{id}}/{{verb:{'|'.join(VERBS)}}}"
        app.router.add_get("/", _in_a_thread(self._incidents))
        app.router.add_get("/incidents/{id}", _in_a_thread(self._incident))
        app.router.add_get(change, _in_a_thread(self._change_form))
        app.router.add_post(change, self._change)
        app.router.add_get("/matching/{verb:ack|resolve}", _in_a_thread(self._batch_form))
        app.router.add_post("/matching/{verb:ack|resolve}", self._change_all)
        app.router.add_get("/incidents/{id}/evidence.jsonl", self._incident_evidence)
        app.router.add_get("/incidents/{id}/checklist.txt", self._trace_file)
        app.router.add_get("/incidents/{id}/trace.json", self._trace_file)
        app.router.add_get("/alerts/{id}/evidence.jsonl", self._alert_evidence)
        app.router.add_get("/rules/{rule}", self._runbook)
        app.router.add_get("/sources", _in_a_thread(self._sources))

    def _page(self, title: str, health: Status, body: Content, status: int = 200) -> web.Response:
        return page(
            title,
            tag("div", banner(_STALE), id="stale", role="alert"),
            live(f"div.{health.level}", "health", banner(health)),
            body,
            corner=self._corner,
            status=status,
        )

    def _incidents(self, request: web.Request) -> web.Response:
        # Health comes first: "caught up" must not vouch for a list that was drawn before it.
        health = self._health()
        title, listing = render_listing(
            self._desk, ListQuery.read(request.query), health, self._kafka
        )
        return self._page(title, health, listing)

    def _incident(self, request: web.Request) -> web.Response:
        health = self._health()
        incident = self._desk.look_at(request.match_info["id"])
        if incident is None:
            return self._page(
                "Not found", health, live("div.stack", "incident", _unknown("incident")), 404
            )
        body = render_incident(incident, request.query, self._trace_url)
        return self._page(incident_title(incident), health, live("div.stack", "incident", body))

    def _change_form(
        self,
        request: web.Request,
        given: dict[str, str] | None = None,
        ticked: Iterable[str] = (),
        error: Exception | None = None,
    ) -> web.Response:
        incident, verb = self._desk.look_at(request.match_info["id"]), request.match_info["verb"]
        if incident is None:
            return self._not_found("incident")
        form = render_change_form(incident, verb, given or {}, ticked, error)
        title = f"{TITLES[verb]} {incident_title(incident)}"
        return self._page(title, self._health(), form, status_for(error))

    async def _change(self, request: web.Request) -> web.Response:
        form = await read_form(request)
        incident, verb = self._desk.get(request.match_info["id"]), request.match_info["verb"]
        if incident is None:
            return self._not_found("incident")
        given, ticked = _words(form), form.get("accept", [])
        last_seen, last_change = (form.get(f, [None])[0] for f in ("last_seen", "last_change"))
        try:
            await asyncio.to_thread(
                self._desk.change,
                incident,
                VERBS[verb],
                given["by"],
                given["note"],
                ticked_leftovers(incident, ticked),
                last_seen,
                last_change,
            )
        except (ValueError, UserError) as error:
            return await asyncio.to_thread(self._change_form, request, given, ticked, error)
        return redirect(incident_path(incident.id))

    def _batch_form(
        self,
        request: web.Request,
        given: dict[str, str] | None = None,
        error: Exception | None = None,
    ) -> web.Response:
        health, query, verb = (
            self._health(),
            ListQuery.read(request.query),
            request.match_info["verb"],
        )
        asked = (query.wanted, STATE_CHOICES[query.state], VERBS[verb])
        try:
            batch = self._desk.batch(*asked, query.snapshot)
        except HasChanged as changed:
            batch, error = self._desk.batch(*asked, Snapshot()), changed
        form = render_batch_form(batch, query, verb, given or {}, error)
        return self._page(f"{TITLES[verb]} all", health, form, status_for(error))

    async def _change_all(self, request: web.Request) -> web.Response:
        given, query = _words(await read_form(request)), ListQuery.read(request.query)
        asked = (query.wanted, STATE_CHOICES[query.state], VERBS[request.match_info["verb"]])
        try:
            await asyncio.to_thread(
                self._desk.change_all, *asked, query.snapshot, given["by"], given["note"]
            )
        except (ValueError, UserError) as error:
            return await asyncio.to_thread(self._batch_form, request, given, error)
        return redirect("/?" + urlencode(query.fields))

    def _sources(self, request: web.Request) -> web.Response:
        if self._roster is None:
            return self._not_found("page")
        health, text = self._health(), request.query.get("q", "").strip()
        search = tag("label", "Namespace", tag("input", type="search", name="q", value=text))
        body = [
            tag("h1", "Who is reporting"),
            tag("form.filters", search, action="/sources", role="search", autocomplete="off"),
            live("div.stack", "sources", render_sources(self._roster(), text)),
        ]
        return self._page("Who is reporting", health, body)

    async def _runbook(self, request: web.Request) -> web.Response:
        rule = RULES.get(request.match_info["rule"])
        if rule is None:
            missing = tag("div.panel.empty", tag("h1", "This release has no such rule"))
            return page("Not found", missing, corner=self._corner, status=404)
        return page(rule.name, render_runbook(rule), corner=self._corner)

    async def _incident_evidence(self, request: web.Request) -> web.StreamResponse:
        incident = self._desk.get(request.match_info["id"])
        if incident is None:
            return self._not_found("incident")
        lines = evidence_lines(each.alert for each in incident.alerts)
        return await _download(request, f"incident-{incident.id}.jsonl", _JSON_LINES, lines)

    async def _alert_evidence(self, request: web.Request) -> web.StreamResponse:
        stored = self._desk.store.get(request.match_info["id"])
        if stored is None:
            return self._not_found("alert")
        lines = evidence_lines([stored.alert])
        return await _download(request, f"alert-{stored.id}.jsonl", _JSON_LINES, lines)

    async def _trace_file(self, request: web.Request) -> web.StreamResponse:
        incident = self._desk.look_at(request.match_info["id"])
        if incident is None:
            return self._not_found("incident")
        if incident.spread.trace is None:
            reason = incident.spread.problem or "it is still being traced"
            return problem(503, reason, {"Retry-After": "2"})
        if request.path.endswith(".txt"):
            text = await asyncio.to_thread(checklist, incident.plan)
            return await _download(request, f"checklist-{incident.id}.txt", "text/plain", [text])
        text = json_line(await asyncio.to_thread(trace_to_dict, incident.plan)) + "\n"
        return await _download(request, f"trace-{incident.id}.json", "application/json", [text])

    def _not_found(self, kind: str) -> web.Response:
        return page("Not found", _unknown(kind), corner=self._corner, status=404)


def _words(form: dict[str, list[str]]) -> dict[str, str]:
    return {field: form.get(field, [""])[0].replace("\r\n", "\n") for field in ("by", "note")}


def _in_a_thread(
    draw: Callable[[web.Request], web.Response],
) -> Callable[[web.Request], Awaitable[web.Response]]:
    """A large page must not hold up ingest."""

    async def handle(request: web.Request) -> web.Response:
        return await asyncio.to_thread(draw, request)

    return handle


def _unknown(kind: str) -> Html:
    return tag(
        "div.panel.empty",
        tag("h1", f"The console has no such {kind}"),
        tag("p.muted", "It may not have been read yet, or be older than what is kept."),
        tag("p", tag("a", "All incidents", href="/")),
    )


async def _download(
    request: web.Request, filename: str, content_type: str, pieces: Iterable[str]
) -> web.StreamResponse:
    filename = re.sub(r"[^\w.-]", "_", filename, flags=re.ASCII)
    reply = web.StreamResponse(
        headers={
            "Content-Type": f"{content_type}; charset=utf-8",
            "Content-Disposition": f'attachment; filename="{filename}"',
        }
    )
    await reply.prepare(request)
    if request.method != "HEAD":
        for piece in pieces:
            await reply.write(piece.encode())
            await asyncio.sleep(0)  # a large incident must not hold up ingest
    return reply
