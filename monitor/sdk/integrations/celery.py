"""Celery's tasks, on its public signals. A retry keeps the task's id, on any worker.

Two public methods are observed as well, since no signal comes before Celery's own writes.
"""

from contextlib import ExitStack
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
from monitor.sdk.integrations.frameworks.scopes import TurnScope, begin_attempt, options, turns

_FINISHED = ("SUCCESS", "IGNORED")  # a task that replaces itself is ignored

_running: dict[int, TurnScope] = {}  # by request


def connect(signals: ModuleType) -> None:
    signals.task_prerun.connect(begin, weak=False)
    signals.task_postrun.connect(end, weak=False)


def leave_out(owner: type, method: str) -> None:
    around(owner, method)(outside_the_attempt)


def outside_the_attempt(*_: Any, **__: Any) -> Observation:
    """Celery's own writes to its broker and its results are meant to outlast a failed attempt."""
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
    else:
        is_redelivery = bool((request.delivery_info or {}).get("redelivered"))
        turn = begin_attempt(f"celery/{task.name[:150]}/{task_id}", number, is_redelivery)
    _running[id(request)] = scope = TurnScope("celery", turn)
    scope.enter()


@shielded
def end(task: Any, state: str | None = None, **_: Any) -> None:
    if scope := _running.pop(id(task.request), None):
        scope.leave()
        turns().end(scope.turn, "finished" if state in _FINISHED else "failed")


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
