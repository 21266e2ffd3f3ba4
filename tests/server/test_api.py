"""`/v1/incidents`. Every answer is checked against the OpenAPI document."""

import re

import pytest
from jsonschema import Draft202012Validator

from monitor.errors import UserError
from monitor.incidents.log import IncidentLog
from monitor.server import api
from monitor.server.openapi import openapi_document
from tests.server.support import SPREAD, TOKEN, client, console, numbered, recorded
from tests.support.waiting import wait_for

DOCUMENT = openapi_document(max_body=2**20)


def conforms(reply):
    reply.read()
    path = re.sub(r"(?<=incidents/)(?!ack$|resolve$)[^/]+", "{id}", reply.url.path)
    described = DOCUMENT["paths"][path][reply.request.method.lower()]["responses"]
    schema = described[str(reply.status_code)]["content"]["application/json"]["schema"]
    Draft202012Validator(schema | {"components": DOCUMENT["components"]}).validate(reply.json())


@pytest.fixture
def log():
    return IncidentLog()


@pytest.fixture
def spread(store):
    return recorded(store, SPREAD)


@pytest.fixture
def path(spread):
    return f"/v1/incidents/{spread[1]}"


@pytest.fixture
def http(store, spread, log):
    with console(store, TOKEN, source=spread[0], log=log) as url, client(url, TOKEN) as http:
        http.event_hooks["response"].append(conforms)
        yield http


def test_an_incident_is_acknowledged_resolved_and_reopened(http, path):
    def listed(**query):
        return [
            each["state"] for each in http.get("/v1/incidents", params=query).json()["incidents"]
        ]

    assert listed() == ["open"]
    assert http.post(f"{path}/ack", json={"by": "on-call"}).json()["state"] == "acknowledged"
    assert listed() == listed(q="PRICE") == ["acknowledged"]
    http.post(f"{path}/resolve", json={"by": "on-call", "note": "mended"})
    assert (listed(), listed(state="all")) == ([], ["resolved"])
    http.post(f"{path}/reopen", json={"by": "on-call"})
    shown = http.get(path).json()
    assert [(each["state"], each["note"]) for each in shown["history"]] == [
        ("acknowledged", ""),
        ("resolved", "mended"),
        ("open", ""),
    ]
    assert [alert["rule"] for alert in shown["alert_list"]] == ["incomplete_undo", "residue_read"]
    assert (shown["root_cause"]["rule"], shown["retry"]) == ("incomplete_undo", "after_repair")


def test_pages_neither_skip_nor_repeat_while_incidents_come_and_are_resolved(http, store):
    for number in range(1, 2 * api.PAGE_SIZE):
        store.add(numbered(number))
    first = http.get("/v1/incidents").json()
    store.add(numbered(999))
    for each in first["incidents"][:3]:
        http.post(f"/v1/incidents/{each['incident']}/resolve", json={"by": "a script"})
    second = http.get(first["next"]).json()
    assert len({each["incident"] for each in first["incidents"] + second["incidents"]}) == 200
    assert (second["total"], second["next"]) == (200, None)


def test_the_trace_is_given_once_it_is_done_and_a_leftover_can_be_accepted(http, path):
    def keys():
        return {each["key"] for each in http.get(f"{path}/trace").json().get("keys", ())}

    wait_for(lambda: keys() == {"price", "quote", "invoice"}, "the trace")
    derived, leftover = ({"namespace": "prices", "key": key} for key in ("quote", "price"))
    assert http.post(f"{path}/resolve", json={"by": "x", "accept": [derived]}).status_code == 400
    assert http.post(f"{path}/ack", json={"by": "x", "accept": [leftover]}).status_code == 400
    assert http.post(f"{path}/resolve", json={"by": "x", "accept": [leftover]}).status_code == 200
    wait_for(lambda: keys() == {"quote", "invoice"}, "the tick")
    assert [each["accepted"] for each in http.get(path).json()["history"]] == [[leftover]]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "truncated"),
        (b"{}", "`by`"),
        (b'{"by": " "}', "the name"),
        (b'{"by": "x", "notes": ""}', "`notes`"),
        (b'{"by": "\xff"}', "UTF-8"),
        (b'{"by": "x", "note": "%s"}' % (b"n" * 2001), "2,000"),
        (b" " * 70_000, "over the limit"),
    ],
    ids=range(7),
)
def test_a_bad_change_is_refused_with_its_cause(http, path, body, cause):
    assert cause in http.post(f"{path}/resolve", content=body).json()["error"]
    assert http.get(path).json()["state"] == "open"


def test_many_are_counted_and_then_changed_as_they_were_counted(http, store):
    for number in range(1, 30):
        store.add(numbered(number, culprit_run=f"job-{number}", namespace="deploy"))
    body = {"matching": "deploy", "by": "a script"}
    look = http.post("/v1/incidents/resolve", json=body).json()
    assert (look["count"], look["retry"], look["changed"]) == (29, "never", False)
    store.add(numbered(30, namespace="deploy"))
    one = {"matching": "job-1", "by": "a script", "yes": True}
    assert http.post("/v1/incidents/ack", json=one).json()["count"] == 1
    body |= {"yes": True, "as_of": look["as_of"]}
    assert [http.post("/v1/incidents/resolve", json=body).json()["count"] for _ in "12"] == [29, 0]
    assert http.get("/v1/incidents?q=deploy").json()["total"] == 1
    for change, status in (
        ({"matching": ' "" '}, 400),
        ({"as_of": "x"}, 400),
        ({"as_of": "x@1.0"}, 409),
    ):
        assert http.post("/v1/incidents/resolve", json=body | change).status_code == status


def test_other_refusals(http, path, log, monkeypatch):
    def fail(*_, **__):
        raise UserError("cannot reach Kafka")

    monkeypatch.setattr(log, "record", fail)
    assert http.post(f"{path}/ack", json={"by": "x"}).status_code == 503
    assert http.post("/v1/incidents/x/ack", json={"by": "x"}).status_code == 404
    assert http.get("/v1/incidents?state=closed").status_code == 400
    assert http.get(path, headers={"Authorization": ""}).status_code == 401
