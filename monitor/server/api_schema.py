"""The part of the OpenAPI document that describes `/v1/incidents`."""

from typing import Any, get_args

from monitor.incidents.state import MAX_NAME, MAX_NOTE, VERBS, State
from monitor.model.alert import EventClass, Retry
from monitor.server.api import PAGE_SIZE
from monitor.server.console.desk import STATE_CHOICES

Schema = dict[str, Any]

_TEXT, _COUNT, _FLAG = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
_TIME = {"type": "number", "description": "Epoch seconds."}
_STATE = {"enum": list(get_args(State))}
_NEXT = {"type": ["string", "null"], "description": "The path of the next page."}
_REFUSALS = {
    "400": "The request is wrong, and `error` says how.",
    "401": "The token is missing or wrong.",
    "403": "The token can only send events, or the request came from another web site.",
    "404": "The server has not read this incident, or no longer keeps it.",
    "409": "The server does not know `as_of`. Ask again without it.",
    "413": "The body is too large.",
    "503": "Kafka cannot be used just now. Try again.",
}


def incident_paths() -> Schema:
    incident = _parameter("id", _TEXT, "An alert's `incident`.") | {"in": "path", "required": True}
    page = _parameter("page", _COUNT, f"From 1. A page has up to {PAGE_SIZE}.")
    filters = [
        _parameter("state", {"enum": list(STATE_CHOICES)}, "`unresolved` if it is not given."),
        _parameter("q", _TEXT, "Words of a run, branch, key, namespace, label, rule or summary."),
        _parameter("class", {"enum": list(get_args(EventClass))}, "Of any of its alerts."),
        _parameter("rule", _TEXT, "Of any of its alerts."),
        _parameter("as_of", _TEXT, "From `next`. It keeps the pages from shifting."),
        page,
    ]
    trace = _operation("traceIncident", "Follow the harm", [incident], "Trace", "404", "503")
    trace["responses"]["202"] = _reply("It is being traced. Ask again.", "TraceProgress")
    paths = {
        "": {
            "get": _operation(
                "listIncidents", "List incidents, newest first", filters, "IncidentList", "400"
            )
        },
        "/{id}": {
            "get": _operation(
                "getIncident", "Show an incident", [incident, page], "IncidentDetail", "404"
            )
        },
        "/{id}/trace": {"get": trace},
    }
    body = {"required": True, "content": {"application/json": {"schema": _ref("IncidentChange")}}}
    for verb, state in VERBS.items():
        change = _operation(
            f"{verb}Incident",
            f"Mark it {state}",
            [incident],
            "Incident",
            "400",
            "404",
            "413",
            "503",
        )
        paths[f"/{{id}}/{verb}"] = {"post": change | {"requestBody": body}}
    body = {"required": True, "content": {"application/json": {"schema": _ref("BatchChange")}}}
    for verb in ("ack", "resolve"):
        summary = f"Mark all that match {VERBS[verb]}, or count them"
        change = _operation(f"{verb}Matching", summary, [], "Batch", "400", "409", "413", "503")
        paths[f"/{verb}"] = {"post": change | {"requestBody": body}}
    return {f"/v1/incidents{path}": item for path, item in paths.items()}


def incident_schemas() -> Schema:
    key = _object(namespace=_TEXT, key=_TEXT)
    branches = _array(_object(run=_TEXT, branch=_TEXT, hops=_COUNT))
    change = {
        "by": _TEXT | {"minLength": 1, "maxLength": MAX_NAME},
        "note": _TEXT | {"maxLength": MAX_NOTE},
        "accept": _array(key) | {"description": "Only to resolve: leftovers that may stay."},
    }
    batch_change: dict[str, Schema] = {
        "matching": _TEXT | {"description": "As `q`. It must have a word."},
        "by": change["by"],
        "note": change["note"],
        "yes": _FLAG | {"description": "Without it, nothing is changed."},
        "as_of": _TEXT | {"description": "Of an earlier answer, to change only what that counted."},
    }
    advice: dict[str, Schema] = {
        "retry": {"enum": list(get_args(Retry)), "description": "The advice of its plan."},
        "repaired": _FLAG | {"description": "Nothing is left to do."},
        "traced": _FLAG | {"description": "Until it is, `retry` is not `safe`, and may get worse."},
    }
    keys, runs = _array(key), _array(_object(run=_TEXT, branch=_TEXT))
    steps = {"compensate": keys, "repair": keys, "discard": runs, "run_again": runs}
    detail = _object(
        plan=_ref("Plan"),
        history=_array(_object(state=_STATE, at=_TIME, by=_TEXT, note=_TEXT, accepted=_array(key))),
        alert_list=_array(_object(id=_TEXT, rule=_TEXT, summary=_TEXT))
        | {"description": "As `--format json` prints them, the root cause first."},
        next=_NEXT,
    )
    return {
        "Incident": _object(
            incident=_TEXT,
            state=_STATE,
            reopened=_FLAG | {"description": "By an alert, since the last change."},
            at=_nullable(_TIME),
            by=_nullable(_TEXT),
            note=_nullable(_TEXT),
            **advice,
            to_do=_object(**dict.fromkeys(steps, _COUNT)),
            alerts=_COUNT,
            lost_alerts=_FLAG
            | {"description": "Older ones went, to stay within `console_memory`."},
            first_detected_at=_TIME,
            last_detected_at=_TIME,
            root_cause=_object(
                id=_TEXT, rule=_TEXT, namespace=_TEXT, culprit_run=_nullable(_TEXT), summary=_TEXT
            ),
        ),
        "IncidentDetail": {"allOf": [_ref("Incident"), detail]},
        "IncidentList": _object(
            incidents=_array(_ref("Incident")),
            total=_COUNT,
            next=_NEXT,
            health=_object(level={"enum": ["good", "warn", "bad"]}, headline=_TEXT, detail=_TEXT)
            | {"description": "An empty list is an all-clear only if `level` is `good`."},
        ),
        "IncidentChange": _object(**change) | {"required": ["by"], "additionalProperties": False},
        "BatchChange": _object(**batch_change)
        | {"required": ["matching", "by"], "additionalProperties": False},
        "Batch": _object(
            count=_COUNT,
            retry={"enum": [*get_args(Retry), None], "description": "The worst advice."},
            repaired=_COUNT,
            state=_STATE,
            changed=_FLAG,
            as_of=_TEXT,
        ),
        "Plan": _object(**advice, **steps) | {"description": "Take the four steps in this order."},
        "Trace": _object(
            incident=_TEXT,
            plan=_ref("Plan"),
            branches=branches,
            keys=_array(key),
            complete=_FLAG,
            missing=_array(_TEXT),
        )
        | {"description": "As `rollwatch trace --format json` prints it."},
        "TraceProgress": _object(read=_COUNT, total=_COUNT),
    }


def _operation(
    name: str, summary: str, parameters: list[Schema], result: str, *refusals: str
) -> Schema:
    replies = {
        code: _reply(_REFUSALS[code], "Refusal") for code in sorted(("401", "403", *refusals))
    }
    responses = {"200": _reply("Done.", result)} | replies
    return {
        "operationId": name,
        "summary": summary,
        "parameters": parameters,
        "responses": responses,
    }


def _parameter(name: str, schema: Schema, description: str) -> Schema:
    return {"name": name, "in": "query", "schema": schema, "description": description}


def _reply(description: str, schema: str) -> Schema:
    return {"description": description, "content": {"application/json": {"schema": _ref(schema)}}}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "required": list(properties), "properties": properties}


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _nullable(schema: Schema) -> Schema:
    return schema | {"type": [schema["type"], "null"]}
