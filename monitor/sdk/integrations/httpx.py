"""httpx, at the public method of its transports.

That is below redirects and any wrapper that retries. Its `event_hooks` are not used: they are a
list of each client, which the application sees, and they hear of no timeout or other error.
"""

from typing import Any

from monitor.sdk.instrument.calls import UNREADABLE
from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import Observation, around
from monitor.sdk.integrations.http_calls import await_reply, start_request, wants_baggage


def attach(httpx: Any) -> None:
    never_sent = (
        httpx.ConnectError,
        httpx.ConnectTimeout,
        httpx.PoolTimeout,
        httpx.ProxyError,
        httpx.UnsupportedProtocol,
    )

    @around(httpx.HTTPTransport, "handle_request")
    @around(httpx.AsyncHTTPTransport, "handle_async_request")
    @around(httpx.MockTransport, "handle_request")
    @around(httpx.MockTransport, "handle_async_request")
    def send(transport: object, request: Any) -> Observation:
        def body() -> object:
            is_whole = isinstance(request.stream, httpx.ByteStream)
            return b"".join(request.stream) if is_whole else UNREADABLE

        url, headers = request.url, request.headers
        host, port = url.raw_host.decode(), url.port
        call = start_request(request.method, host, port, url.raw_path.decode(), headers, body)
        carrier = headers if wants_baggage(host, port) else None
        return await_reply(call, carrier, never_sent, "status_code")


INTEGRATION = Integration(
    "httpx",
    versions=("0.24", "0.30"),
    tells="Each request that reaches a transport",
    on_import={"httpx": attach},
)
