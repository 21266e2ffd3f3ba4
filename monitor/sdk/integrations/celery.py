"""Celery's tasks, on its public signals. A retry keeps the task's id, on any worker.

Two public methods are observed as well, since no signal comes before Celery's own writes.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count
from types import ModuleType
from typing import Any

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import (
    Observation,
    around,
    current_branch,
    shielded,
    trace_labels,
)
from monitor.sdk.integrations.frameworks.queues import QueuedAttempt
from monitor.sdk.integrations.frameworks.scopes import TurnScope, options, turns

_FINISHED = ("SUCCESS", "IGNORED")  # a task that replaces itself is ignored

_running: dict[int, TurnScope] = {}  # by request


def connect(signals: ModuleType) -> None:
    signals.task_prerun.connect(begin, weak=False)
    signals.task_postrun.connect(end, weak=False)


def leave_out(owner: type, method: str) -> None:
    around(owner, method)(outside_the_attempt)


def outside_the_attempt(*_: Any, **__: Any) -> Observation:
    """Leave the attempt for a call, since Celery's own writes are meant to outlast a failure."""
    if (branch := current_branch()) is None or not branch.is_discovered:
        return
    from monitor.sdk.instrument.threads import nothing_inherited

    with nothing_inherited(), ExitStack() as stack:
        if current_branch() is branch:
            branch.__exit__()
            stack.callback(branch.__enter__)
        yield


@shielded
def begin(task_id: str, task: Any, **_: Any) -> None:
    request = task.request
    number = (request.retries or 0) + 1
    if request.is_eager and current_branch() is not None:  # it is a part of its caller's work
        stem = f"{task.name[:100]}-{str(task_id)[:50]}/attempt-"
        name, tried = f"{stem}{number}", f"{stem}{number - 1}" if number > 1 else None
        turn = turns().begin(options(), labels=trace_labels(), name=name, retry_of=tried)
        scope = TurnScope("celery", turn)
    else:
        is_redelivery = bool((request.delivery_info or {}).get("redelivered"))
        work = f"celery/{task.name[:150]}/{task_id}"
        scope = QueuedAttempt("celery", work, number, is_redelivery)
    _running[id(request)] = scope
    scope.enter()


@shielded
def end(task: Any, state: str | None = None, retval: object = None, **_: Any) -> None:
    if scope := _running.pop(id(task.request), None):
        scope.leave()
        is_requeued = state == "REJECTED" and getattr(retval, "requeue", False)
        if isinstance(scope, QueuedAttempt) and (state == "RETRY" or is_requeued):
            shielded(scope.will_be_retried)(_delays(task, getattr(retval, "when", None) or 0))
        elif isinstance(scope, QueuedAttempt) and state == "FAILURE" and task.request.errbacks:
            scope.goes_on_elsewhere()
        turns().end(scope.turn, "finished" if state in _FINISHED else "failed")


def _delays(task: Any, when: Any) -> Iterator[float]:
    """`when` is the next retry's countdown or time. The later ones are guessed from the task."""
    delay = when.timestamp() - time.time() if hasattr(when, "timestamp") else float(when)
    yield delay
    most = getattr(task, "retry_kwargs", {}).get("max_retries", task.max_retries)
    backoff = getattr(task, "retry_backoff", False)
    first = task.request.retries + 1
    for retries in count(first) if most is None else range(first, most):
        if backoff:
            delay = min(max(backoff, 1) * 2**retries, getattr(task, "retry_backoff_max", 600))
        yield delay


INTEGRATION = Integration(
    "celery",
    versions=("5.3", "6"),
    tells="Each attempt at a task, with retries and redeliveries, on any worker",
    on_import={
        "celery.signals": connect,
        "celery.app.task": lambda module: leave_out(module.Task, "retry"),
        "celery.backends.base": lambda module: leave_out(module.Backend, "store_result"),
    },
)
