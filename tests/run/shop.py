"""What the test applications share: a payment through each client, and a plain retry loop."""

import asyncio
import os
from contextlib import contextmanager

URL = os.environ.get("BANK", "") + "/v1/charges?token=SECRET-QUERY"


def pay(client, order="SECRET-ORDER", url=URL, timeout=30, **headers):
    """Returns the status, or the name of the error."""
    try:
        return CLIENTS[client](url, {"order": order}, headers, timeout)
    except Exception as error:
        return type(error).__name__


def _sync(name):
    def post(url, body, headers, timeout):
        return __import__(name).post(url, json=body, headers=headers, timeout=timeout).status_code

    return post


async def _async_httpx(url, body, headers, timeout):
    import httpx

    async with httpx.AsyncClient(timeout=timeout, verify=False) as client:
        return (await client.post(url, json=body, headers=headers)).status_code


async def _aiohttp(url, body, headers, timeout):
    import aiohttp

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session:
        return (await session.post(url, json=body, headers=headers)).status


CLIENTS = {
    "httpx": _sync("httpx"),
    "httpx2": _sync("httpx2"),
    "requests": _sync("requests"),
    "async httpx": lambda *args: asyncio.run(_async_httpx(*args)),
    "aiohttp": lambda *args: asyncio.run(_aiohttp(*args)),
}


@contextmanager
def attempt(run, retry_of=None, fails=True):
    """A branch as a framework's integration makes it. Unwatched, it is nothing."""
    if "_ROLLWATCH_FAMILY" not in os.environ:
        yield None
        return
    import monitor
    from monitor.sdk.guard.outcomes import abort

    watch = monitor.instrument()
    branch = (retry_of.run if retry_of else watch.run(run)).branch(retry_of=retry_of)
    branch.is_discovered = True
    with branch:
        yield branch
    abort(watch._core, [branch]) if fails else branch.commit()


def attempts(name, *works):
    """Each is a retry of the one before, which failed."""
    tried = None
    for number, work in enumerate(works, 1):
        with attempt(name, tried, fails=number < len(works)) as tried:
            print(name, work())
