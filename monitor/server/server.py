"""The HTTP server that ingest and the console are installed in."""

import asyncio
import logging
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple, Protocol

from aiohttp import web
from aiohttp.http import HttpProcessingError

from monitor.errors import UserError
from monitor.present.html.page import CONSOLE_POLICY
from monitor.server.access import AccessControl
from monitor.settings import Address

_HEADERS = {
    "Content-Security-Policy": CONSOLE_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Server": "rollwatch",
}
_SHUTDOWN_SECONDS = 5.0  # aiohttp waits twice for this long


class Routes(Protocol):
    def install(self, app: web.Application) -> None: ...


class Server(NamedTuple):
    url: str
    stop: asyncio.Event  # set by SIGINT or SIGTERM


def build_app(token: str | None, *parts: Routes, send_token: str | None = None) -> web.Application:
    app = web.Application(
        client_max_size=64 * 1024,  # ingest has a limit of its own
        # aiohttp would take a gzip stream that was cut short for a whole one.
        handler_args={"auto_decompress": False},
    )
    app.on_response_prepare.append(_harden)
    app.router.add_get("/healthz", _alive)
    for part in (AccessControl(token, send_token), *parts):
        part.install(app)
    return app


async def _harden(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)


async def _alive(request: web.Request) -> web.Response:
    return web.Response(text="ok\n")


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request with its offending line, which can hold the token."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError | ConnectionError)


@asynccontextmanager
async def serve(
    app: web.Application, address: Address, idle_seconds: float = 75
) -> AsyncIterator[Server]:
    """Leaving the block lets the requests in progress finish.

    A request's line and headers must arrive within `idle_seconds`. The default outlasts the 60 s
    after which proxies close an idle connection.
    """
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        try:
            loop.add_signal_handler(number, stop.set)
        except NotImplementedError:  # on Windows
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS, keepalive_timeout=idle_seconds
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address.host, address.port).start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise UserError(f"cannot listen on {address}: {cause}; try --listen") from None
        yield Server(f"http://{address._replace(port=runner.addresses[0][1])}", stop)
    finally:
        await runner.cleanup()
