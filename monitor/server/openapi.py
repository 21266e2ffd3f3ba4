"""The OpenAPI document. msgspec makes the schemas of the bodies from their types."""

from typing import Any, Literal

import msgspec

from monitor.incidents.json_types import TraceJson
from monitor.incidents.state import VERBS
from monitor.model.alert import EventClass
from monitor.server.api import PAGE_SIZE
from monitor.server.api_types import (
    AcceptedJson,
    BatchChange,
    BatchJson,
    IncidentChange,
    IncidentDetailJson,
    IncidentJson,
    IncidentListJson,
    RefusalJson,
    TraceProgressJson,
)
from monitor.server.console.desk import STATE_CHOICES
from monitor.server.event_schemas import Schema, event_schemas, reference
from monitor.version import VERSION

_BODIES = (
    AcceptedJson,
    BatchChange,
    BatchJson,
    IncidentChange,
    IncidentDetailJson,
    IncidentJson,
    IncidentListJson,
    RefusalJson,
    TraceJson,
    TraceProgressJson,
)
_REFUSALS = {
    400: "The request is wrong, and `error` says how.",
    401: "The token is missing or wrong.",
    403: "The token can only send events, or the request came from another web site.",
    404: "The server has not read this incident, or no longer keeps it.",
    409: "The server does not know `as_of`. Ask again without it.",
    413: "The body is too large.",
    503: "Kafka cannot be used just now. Try again.",
}
_EXAMPLE = [
    {"namespace": "prices", "op": "fork", "run": "task-7", "branch": "a", "seq": 1},
    {"namespace": "prices", "op": "write", "run": "task-7", "branch": "a", "seq": 2, "key": "eur"},
    {"namespace": "prices", "op": "commit", "run": "task-7", "branch": "a", "seq": 3},
]


def openapi_document(max_body: int) -> Schema:
    return {
        "openapi": "3.1.0",
        "info": {"title": "rollwatch", "version": VERSION},
        "paths": {"/v1/events": {"post": _post_events(max_body)}} | _incident_paths(),
        "components": {
            "schemas": event_schemas() | _body_schemas(),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}],
    }


def _body_schemas() -> Schema:
    template = reference("{name}")["$ref"]
    _, schemas = msgspec.json.schema_components(_BODIES, ref_template=template)
    # A type's name ends a key, a title or a reference, and is published without `Json`.
    return msgspec.json.decode(msgspec.json.encode(schemas).replace(b'Json"', b'"'), type=Schema)


def _post_events(max_body: int) -> Schema:
    events = {"oneOf": [reference("Event"), {"type": "array", "items": reference("Event")}]}
    lines = {"type": "string", "description": "One Event a line."}
    return {
        "operationId": "postEvents",
        "summary": "Publish events, and wait until Kafka has acknowledged them",
        "description": "Limits on text count bytes of UTF-8. Unknown fields are ignored and named.",
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {"schema": events, "example": _EXAMPLE},
                "application/x-ndjson": {"schema": lines},
            },
        },
        "responses": {
            "200": _reply("Kafka has every event.", AcceptedJson),
            "400": _reply(
                "Nothing was published. `line` counts lines, or an array's items, from 1."
            ),
            "401": _reply("The token is missing or wrong."),
            "403": _reply("The request came from another web site, or names another host."),
            "408": _reply("The body arrived too slowly."),
            "413": _reply(f"The body is over {max_body:,} bytes, once decompressed."),
            "503": _reply("The server is busy, or Kafka may lack some events. Send them again."),
        },
    }


def _incident_paths() -> Schema:
    incident = _parameter("id", str, "An alert's `incident`.") | {"in": "path", "required": True}
    page = _parameter("page", int, f"From 1. A page has up to {PAGE_SIZE}.")
    filters = [
        _parameter("state", Literal[tuple(STATE_CHOICES)], "`unresolved` if it is not given."),
        _parameter("q", str, "Words of a run, branch, key, namespace, label, rule or summary."),
        _parameter("class", EventClass, "Of any of its alerts."),
        _parameter("rule", str, "Of any of its alerts."),
        _parameter("as_of", str, "From `next`. It keeps the pages from shifting."),
        page,
    ]
    listing = _operation(
        "listIncidents", "List incidents, newest first", filters, IncidentListJson, 400
    )
    show = _operation("getIncident", "Show an incident", [incident, page], IncidentDetailJson, 404)
    trace = _operation("traceIncident", "Follow the harm", [incident], TraceJson, 404, 503)
    trace["responses"]["202"] = _reply("It is being traced. Ask again.", TraceProgressJson)
    paths = {"": {"get": listing}, "/{id}": {"get": show}, "/{id}/trace": {"get": trace}}
    for verb, state in VERBS.items():
        name, summary = f"{verb}Incident", f"Mark it {state}"
        change = _operation(name, summary, [incident], IncidentJson, 400, 404, 413, 503)
        paths[f"/{{id}}/{verb}"] = _post(change, IncidentChange)
    for verb in ("ack", "resolve"):
        name, summary = f"{verb}Matching", f"Mark all that match {VERBS[verb]}, or count them"
        change = _operation(name, summary, [], BatchJson, 400, 409, 413, 503)
        paths[f"/{verb}"] = _post(change, BatchChange)
    return {f"/v1/incidents{path}": item for path, item in paths.items()}


def _operation(
    name: str, summary: str, parameters: list[Schema], result: type, *refusals: int
) -> Schema:
    replies = {str(code): _reply(_REFUSALS[code]) for code in sorted((401, 403, *refusals))}
    return {
        "operationId": name,
        "summary": summary,
        "parameters": parameters,
        "responses": {"200": _reply("Done.", result)} | replies,
    }


def _post(operation: Schema, body: type) -> Schema:
    return {"post": operation | {"requestBody": {"required": True, "content": _content(body)}}}


def _parameter(name: str, kind: Any, description: str) -> Schema:
    schema = msgspec.json.schema(kind)
    return {"name": name, "in": "query", "schema": schema, "description": description}


def _reply(description: str, body: type = RefusalJson) -> Schema:
    return {"description": description, "content": _content(body)}


def _content(body: type) -> Schema:
    return {"application/json": {"schema": reference(body.__name__.removesuffix("Json"))}}
