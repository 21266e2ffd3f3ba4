"""What the test applications share: a payment through each client, and a plain retry loop."""

import asyncio
import os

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


def attempts(name, *works):
    """Runs each as a framework would: a retry of the one before, which failed."""
    import monitor
    from monitor.sdk.guard.outcomes import abort

    watch, tried = monitor.instrument(), None
    run = watch.run(name)
    for work in works:
        branch = run.branch(retry_of=tried)
        branch.is_discovered = True
        with branch:
            print(name, work())
        if work is works[-1]:
            branch.commit()
        else:
            abort(watch._core, [branch])
        tried = branch
