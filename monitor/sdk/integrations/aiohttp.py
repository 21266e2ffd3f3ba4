"""aiohttp's client, at the methods that send a request and read its response.

Its public `TraceConfig` and middlewares are not used, since they must be added to each session.
A trace also starts and ends one request where aiohttp has sent two, and a middleware would add our
frames to the application's tracebacks.
"""

from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from monitor.sdk.instrument.calls import UNREADABLE, UNREPORTED
from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import Call, Observation, around
from monitor.sdk.integrations.http_calls import (
    carrying_branch,
    end_request,
    start_request,
    wants_baggage,
)


def attach(aiohttp: Any) -> None:
    awaited: WeakKeyDictionary[object, Call] = WeakKeyDictionary()  # by response

    @around(aiohttp.ClientRequest, "send")
    def send(request: Any, connection: object) -> Observation:
        def body() -> object:
            if isinstance(request.body, aiohttp.BytesPayload):
                return request.body._value
            return request.body if isinstance(request.body, bytes) else UNREADABLE

        url, headers = request.url, request.headers
        host, port = url.raw_host, url.port
        call = start_request(request.method, host, port, url.raw_path_qs, headers, body)
        try:
            with carrying_branch(headers) if wants_baggage(host, port) else nullcontext():
                response = yield
        except BaseException:
            call.unanswered()
        else:
            if call is not UNREPORTED:
                awaited[response] = call

    @around(aiohttp.ClientResponse, "start")
    def receive(response: Any, connection: object) -> Observation:
        if (call := awaited.pop(response, None)) is None:
            return
        try:
            yield
        except BaseException:
            call.unanswered()
        else:
            end_request(call, response.status)


INTEGRATION = Integration(
    "aiohttp",
    versions=("3.9", "4"),
    tells="Each request of a client, and one that it sends again on a stale connection",
    on_import={"aiohttp": attach},
)
