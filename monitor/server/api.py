"""Incidents as JSON, under `/v1/incidents`. openapi.py describes it."""

import asyncio
from collections.abc import Callable
from typing import TypeVar, cast

import msgspec
from aiohttp import web

from monitor.codec.jsonl import alert_to_dict
from monitor.errors import UserError
from monitor.incidents.plan_json import batch_to_dict, incident_to_dict, plan_to_dict, trace_to_dict
from monitor.incidents.state import VERBS
from monitor.present.html.page import Status
from monitor.present.plan import under_plan
from monitor.present.ranking import in_reading_order, root_cause
from monitor.server.api_types import (
    BatchChange,
    BatchJson,
    IncidentChange,
    IncidentDetailJson,
    IncidentJson,
    IncidentListJson,
    ListedAlertJson,
    PastChangeJson,
    TraceProgressJson,
)
from monitor.server.console.desk import STATE_CHOICES, IncidentDesk, IncidentView, status_for
from monitor.server.console.listing import ListQuery, as_of, page_number
from monitor.server.console.search import check_matching
from monitor.server.replies import problem, refusal

PAGE_SIZE = 100
_Asked = TypeVar("_Asked")


class IncidentApi:
    def __init__(self, desk: IncidentDesk, health: Callable[[], Status]) -> None:
        self._desk = desk
        self._health = health

    def install(self, app: web.Application) -> None:
        app.router.add_get("/v1/incidents", self._list)
        app.router.add_post("/v1/incidents/{verb:ack|resolve}", self._change_all)
        app.router.add_get("/v1/incidents/{id}", self._show)
        app.router.add_get("/v1/incidents/{id}/trace", self._trace)
        app.router.add_post(f"/v1/incidents/{{id}}/{{verb:{'|'.join(VERBS)}}}", self._change)

    async def _list(self, request: web.Request) -> web.Response:
        if request.query.get("state", "all") not in STATE_CHOICES:
            return problem(400, f"state must be one of: {', '.join(STATE_CHOICES)}")
        return web.json_response(await asyncio.to_thread(self._listing, request))

    def _listing(self, request: web.Request) -> IncidentListJson:
        health, query = self._health(), ListQuery.read(request.query)
        found = self._desk.search(query.wanted, STATE_CHOICES[query.state], query.snapshot)
        end = query.page * PAGE_SIZE
        incidents = filter(None, map(self._desk.get, found.listed[end - PAGE_SIZE : end]))
        following = query.fields | {"as_of": as_of(found.snapshot), "page": str(query.page + 1)}
        return {
            "incidents": list(map(_summary, incidents)),
            "total": len(found.listed),
            "next": str(request.rel_url.with_query(following)) if len(found.listed) > end else None,
            "health": {"level": health.level, "headline": health.headline, "detail": health.detail},
        }

    async def _show(self, request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(self._details, request))

    def _details(self, request: web.Request) -> IncidentDetailJson:
        incident, page = self._incident(request), page_number(request.query)
        self._desk.traces.look(incident.id, incident.alerts)
        end = page * PAGE_SIZE
        alerts = in_reading_order(incident.alerts)[end - PAGE_SIZE : end]
        history: list[PastChangeJson] = [
            {
                "state": each.state,
                "at": each.at,
                "by": each.by,
                "note": each.note,
                "accepted": [{"namespace": space, "key": key} for space, key in each.accepted],
            }
            for each in incident.changes
        ]
        listed = [alert_to_dict(under_plan(incident.plan, each.alert)) for each in alerts]
        more = len(incident.alerts) > end
        return {
            **_summary(incident),
            "plan": plan_to_dict(incident.plan),
            "history": history,
            "alert_list": cast(list[ListedAlertJson], listed),
            "next": str(request.rel_url.with_query(page=page + 1)) if more else None,
        }

    async def _trace(self, request: web.Request) -> web.Response:
        incident = self._incident(request)
        self._desk.traces.look(incident.id, incident.alerts)
        if incident.spread.problem:
            return problem(503, incident.spread.problem, {"Retry-After": "3"})
        if incident.spread.trace is None:
            read, total = incident.spread.progress
            progress = TraceProgressJson(read=read, total=total)
            return web.json_response(progress, status=202, headers={"Retry-After": "1"})
        return web.json_response(await asyncio.to_thread(trace_to_dict, incident.plan))

    async def _change(self, request: web.Request) -> web.Response:
        def change(asked: IncidentChange) -> IncidentJson:
            keys = [(each.namespace, each.key) for each in asked.accept]
            incident, state = self._incident(request), VERBS[request.match_info["verb"]]
            self._desk.change(incident, state, asked.by, asked.note, keys)
            return _summary(self._incident(request))

        return await _act(request, IncidentChange, change)

    async def _change_all(self, request: web.Request) -> web.Response:
        def change_all(asked: BatchChange) -> BatchJson:
            query = ListQuery.read({"q": check_matching(asked.matching), "as_of": asked.as_of})
            if asked.as_of and not query.snapshot.alert:
                raise ValueError("as_of must be that of an earlier answer")
            state = VERBS[request.match_info["verb"]]
            search = (query.wanted, STATE_CHOICES["unresolved"], state, query.snapshot)
            if asked.yes:
                batch = self._desk.change_all(*search, asked.by, asked.note)
            else:
                batch = self._desk.batch(*search)
            plans = [each.plan for each in batch.incidents]
            return {**batch_to_dict(plans, state, asked.yes), "as_of": as_of(batch.snapshot)}

        return await _act(request, BatchChange, change_all)

    def _incident(self, request: web.Request) -> IncidentView:
        incident = self._desk.get(request.match_info["id"])
        if incident is None:
            raise refusal(
                web.HTTPNotFound, "no such incident has been read, or it is no longer kept"
            )
        return incident


async def _act(
    request: web.Request, shape: type[_Asked], act: Callable[[_Asked], object]
) -> web.Response:
    """`act` may block."""
    try:
        asked = msgspec.json.decode(await request.read(), type=shape)
        return web.json_response(await asyncio.to_thread(act, asked))
    except (ValueError, web.RequestPayloadError) as error:
        return problem(status_for(error), str(error))
    except web.HTTPRequestEntityTooLarge:
        return problem(413, f"the body is over the limit of {request.client_max_size:,} bytes")
    except UserError as error:
        return problem(503, str(error), {"Retry-After": "3"})


def _summary(incident: IncidentView) -> IncidentJson:
    root = under_plan(incident.plan, root_cause(incident.alerts).alert)
    return {
        **incident_to_dict(incident.id, incident.changes, incident.alerts, incident.plan),
        "lost_alerts": incident.dropped is not None,
        "root_cause": {
            "id": root.id,
            "rule": root.rule,
            "namespace": root.namespace,
            "culprit_run": root.culprit_run,
            "summary": root.summary,
        },
    }
