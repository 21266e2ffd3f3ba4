"""urllib3, at the private method that each try of its `Retry` goes through.

It has no hooks, and its public `urlopen` gives only the outcome of the last try.
"""

from typing import Any
from urllib.parse import urlsplit

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import Observation, around
from monitor.sdk.integrations.http_calls import await_reply, start_request, wants_baggage


def attach(urllib3: Any) -> None:
    never_sent = (urllib3.exceptions.ConnectTimeoutError, urllib3.exceptions.ProxyError)

    @around(urllib3.HTTPConnectionPool, "_make_request")
    def send(pool: Any, connection: object, method: str, url: str, **options: Any) -> Observation:
        host, port, headers = pool.host, pool.port, options.get("headers")
        if not url.startswith("/") and (whole := urlsplit(url)).hostname:  # it goes to a proxy
            host, port, url = whole.hostname, whole.port, f"{whole.path}?{whole.query}"
        call = start_request(method, host, port, url, headers or {}, lambda: options.get("body"))
        # The pool's own headers are shared by its threads.
        carrier = headers if wants_baggage(host, port) and headers is not pool.headers else None
        return await_reply(call, carrier, never_sent, "status")


INTEGRATION = Integration(
    "urllib3",
    versions=("1.26", "3"),
    tells="Each request, and each try of a `Retry`",
    on_import={"urllib3": attach},
)
