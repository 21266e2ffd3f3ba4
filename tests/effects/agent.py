"""One attempt at an order, in a process of its own, against the payment server."""

import json
import os
import signal
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple

from monitor import Watch
from monitor.settings import Settings

DIGEST_KEY = "the same in every process"


class Plan(NamedTuple):
    order: str
    number: int
    faults: tuple[str, ...]  # one call for each; any but the last is a hidden retry's
    idempotency_key: str | None
    in_child: bool
    refunds: bool
    end: str  # "commit", "abort", or when it is killed: "before", "in the call" or "after"
    is_hedged: bool  # the next attempt starts while this one runs


def post(address, path, body, headers, timeout=60.0):
    """Returns the reply's status."""
    connection = HTTPConnection(address, timeout=timeout)
    try:
        connection.request("POST", path, json.dumps(body).encode(), headers)
        return connection.getresponse().status
    finally:
        connection.close()


def attempt(plan: Plan, address, record, settings: Settings):
    watch = Watch(
        settings=settings, record=record, digest_key=DIGEST_KEY, on_alert=id, observe=True
    )
    earlier = f"attempt-{plan.number - 1}" if plan.number > 1 else None
    branch = watch.run(plan.order).branch(f"attempt-{plan.number}", retry_of=earlier)
    if plan.end == "before":
        os.kill(os.getpid(), signal.SIGKILL)
    caller = branch.branch(f"tool-{plan.number}") if plan.in_child else branch
    with caller:
        effects = [_charge(watch, plan, address, fault) for fault in plan.faults]
    if plan.end == "after":
        os.kill(os.getpid(), signal.SIGKILL)
    caller.commit() if plan.in_child else None
    getattr(branch, plan.end)()
    if plan.refunds and effects and effects[-1].state == "done":
        post(address, "/v1/refunds", {"order": plan.order}, {})
        effects[-1].compensated()
    assert watch.close(60)


def _charge(watch, plan, address, fault):
    body, key = {"order": plan.order, "usd": 40}, plan.idempotency_key
    headers = {"X-Fault": fault, "X-Attempt": str(plan.number)}
    headers |= {"Idempotency-Key": key} if key else {}
    gives_up = fault in ("hang", "stall") and plan.end != "in the call"
    effect = watch.effect(f"charge/{plan.order}", body, key)
    with suppress(OSError, HTTPException), effect:
        status = post(address, "/v1/charges", body, headers, 0.05 if gives_up else 60.0)
        if status == 402:
            effect.failed()
        elif status != 200:
            raise HTTPException(status)
    return effect
