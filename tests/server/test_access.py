import time
from unittest import mock

import pytest

from monitor.errors import UserError
from monitor.server import access
from monitor.server.console.store import AlertStore
from monitor.settings import Address
from tests.server.support import SEND_TOKEN, TOKEN, client, console, numbered

PAGES = [
    "/",
    "/incidents/i1",
    "/incidents/i1/evidence.jsonl",
    "/alerts/a1/evidence.jsonl",
    "/incidents/i1/resolve",
    "/rules/undo_order",
]


def serving(token):
    store = AlertStore(2**20)
    store.add(numbered(1))
    return console(store, token)


@pytest.fixture
def guarded():
    with serving(TOKEN) as url, client(url) as http:
        yield http


@pytest.fixture
def open_to_loopback():
    with serving(None) as url, client(url) as http:
        yield http


def statuses(http, **headers):
    return {http.get(path, headers=headers).status_code for path in PAGES}


def test_every_page_needs_the_token(guarded):
    assert statuses(guarded) == {401}
    assert statuses(guarded, Authorization=f"Bearer {TOKEN}x") == {401}
    assert statuses(guarded, Authorization="Bearer é".encode()) == {401}
    assert statuses(guarded, Authorization=f"bearer {TOKEN}") == {200}
    assert guarded.get("/", params={"token": TOKEN}).status_code == 401
    assert guarded.get("/healthz").status_code == 200


def test_a_session_opens_the_console_but_not_ingest(guarded):
    assert guarded.post("/login", data={"token": "wrong"}).status_code == 401
    cookie = guarded.post("/login", data={"token": f" {TOKEN}\n"}).headers["Set-Cookie"]
    assert "HttpOnly" in cookie
    assert TOKEN not in cookie
    assert statuses(guarded) == {200}
    assert guarded.post("/v1/events").status_code == 401
    guarded.post("/logout")
    assert statuses(guarded) == {401}


def test_the_send_token_neither_reads_nor_closes_incidents(guarded):
    agent = {"Authorization": f"Bearer {SEND_TOKEN}"}
    assert statuses(guarded, **agent) == {403}
    assert guarded.get("/v1/incidents", headers=agent).status_code == 403
    assert guarded.post("/v1/incidents/i1/ack", json={"by": "x"}, headers=agent).status_code == 403
    assert guarded.post("/incidents/i1/ack", data={"by": "x"}, headers=agent).status_code == 403
    assert guarded.post("/login", data={"token": SEND_TOKEN}).status_code == 401


def test_a_session_changes_an_incident_only_from_the_consoles_own_pages(guarded):
    assert guarded.post("/incidents/i1/ack", data={"by": "x"}).status_code == 401
    guarded.post("/login", data={"token": TOKEN})
    for headers, status in (
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "navigate"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Sec-Fetch-Site": "same-origin"}, 303),
    ):
        assert (
            guarded.post("/incidents/i1/ack", data={"by": "x"}, headers=headers).status_code
            == status
        )
    assert guarded.post("/v1/incidents/i1/ack", json={"by": "x"}).status_code == 401


def test_a_session_outlives_the_server_but_not_the_token_or_its_expiry(guarded):
    def cookie():
        return guarded.post("/login", data={"token": TOKEN}).headers["Set-Cookie"].split(";")[0]

    good = cookie()
    for token, status in ((TOKEN, 200), (TOKEN + "-rotated", 401)):
        with serving(token) as url, client(url) as http:
            assert statuses(http, Cookie=good) == {status}
    long_ago = time.time() - access.SESSION_SECONDS - 10
    with mock.patch("time.time", return_value=long_ago):
        expired = cookie()
    assert statuses(guarded, Cookie=expired) == {401}
    assert statuses(guarded, Cookie=expired.replace("=", "=9")) == {401}


def test_the_cookie_is_secure_behind_a_tls_proxy(guarded):
    headers = {"Origin": "https://console.example", "Sec-Fetch-Site": "same-origin"}
    reply = guarded.post("/login", data={"token": TOKEN}, headers=headers)
    assert "Secure" in reply.headers["Set-Cookie"]


@pytest.mark.parametrize(
    "target", ["//other.example", "/\\other.example", "https://other.example", "/\t/x", "/\r\nX: y"]
)
def test_signing_in_leads_only_to_this_server(guarded, target):
    reply = guarded.post("/login", data={"token": TOKEN, "next": target})
    assert reply.headers["Location"] == "/"


def test_an_unreadable_form_is_refused(guarded):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert guarded.post("/login", content=b"token=\xff", headers=form).status_code == 400
    assert guarded.post("/login", json={"token": TOKEN}).status_code == 415


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "cors"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, 200),
    ],
)
def test_without_a_token_only_this_host_and_site_are_served(open_to_loopback, headers, status):
    assert statuses(open_to_loopback, **headers) == {status}


@pytest.mark.parametrize(
    ("host", "token", "complaint"),
    [
        ("0.0.0.0", None, "without a token"),
        ("::", None, "without a token"),
        ("127.0.0.1", "short", "16 or more"),
        ("127.0.0.1", "with spaces it fits no header", "without spaces"),
    ],
)
def test_unsafe_settings_are_refused(host, token, complaint):
    with pytest.raises(UserError, match=complaint):
        access.check_exposure(Address(host, 1), token)


@pytest.mark.parametrize(
    ("token", "send_token", "complaint"),
    [
        (None, SEND_TOKEN, "only if"),
        (TOKEN, TOKEN, "another value"),
        (TOKEN, "x", "send token needs"),
    ],
)
def test_a_send_token_that_would_keep_nobody_out_is_refused(token, send_token, complaint):
    with pytest.raises(UserError, match=complaint):
        access.check_exposure(Address("127.0.0.1", 1), token, send_token)
