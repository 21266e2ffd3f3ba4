"""What the applications share: the bank, and the running of their variants.

A variant's name is its order's, so the ledger and the alerts both tell whose they are.
"""

import asyncio
import inspect
import logging
import os
import subprocess
import sys
import traceback
import warnings
from contextlib import contextmanager

import httpx

VARIANTS = []
order = None

logging.disable()  # logs hold times and ids
warnings.simplefilter("ignore")


def variant(function):
    VARIANTS.append(function)
    return function


def _request(fault, key, name):
    name = name or order
    headers = {"X-Fault": fault, "Idempotency-Key": key and name}
    return {
        "url": f"{os.environ['BANK']}/v1/charges/{name}",
        "json": {"order": name, "usd": 40},
        "headers": {header: value for header, value in headers.items() if value},
    }


def charge(fault=None, key=False, name=None):
    with httpx.Client(verify=False, trust_env=False, timeout=None) as client:
        client.post(**_request(fault, key, name)).raise_for_status()
    return "paid"


async def charge_and_hang(sent):
    """Sets `sent` once the bank has the request. The reply never comes."""

    async def trace(step, _):
        if step.endswith("receive_response_headers.started"):
            sent.set()

    async with httpx.AsyncClient(verify=False, trust_env=False, timeout=None) as client:
        await client.post(**_request("hang", False, None), extensions={"trace": trace})


def failing(times=1, error=ConnectionError):
    """A function that raises the first `times` times."""
    calls = []

    def maybe_fail():
        calls.append(None)
        if len(calls) <= times:
            raise error("the receipt could not be saved")

    return maybe_fail


async def hang(reached):
    reached.set()
    await asyncio.Event().wait()


async def cancel_at(reached, work):
    task = asyncio.ensure_future(work)
    await reached.wait()
    task.cancel()
    await asyncio.wait([task])
    return "cancelled" if task.cancelled() else task.result()


@contextmanager
def celery_worker(app, children, tasks_for_each):
    """A real prefork worker, which is shut down after the block."""
    alone = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    pool = [
        "--pool=prefork",
        f"--concurrency={children}",
        f"--max-tasks-per-child={tasks_for_each}",
    ]
    command = [sys.executable, "-m", "celery", "-A", app, "worker", *alone, *pool]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=os.path.dirname(__file__), **quiet) as worker:
        try:
            yield worker
        finally:
            worker.terminate()


def main():
    """A traceback is printed too, since it must be the same when watched."""
    global order
    for function in VARIANTS:
        if sys.argv[1:] and function.__name__ not in sys.argv[1:]:
            continue
        order = function.__name__
        try:
            result = (
                asyncio.run(function()) if inspect.iscoroutinefunction(function) else function()
            )
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            result = f"raised {type(error).__name__} in {' '.join(each.name for each in frames)}"
            if "DEBUG" in os.environ:
                traceback.print_exc()
        print(f"{order}: {result}", flush=True)
