"""Celery's tasks. A retry and a redelivery keep the task's id, on whichever worker they run."""

from contextlib import ExitStack
from types import ModuleType
from typing import Any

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


def attach(module: ModuleType) -> None:
    if module.__name__ == "celery.app.task":
        around(module.Task, "retry")(keep_books)
    elif module.__name__ == "celery.backends.base":
        around(module.Backend, "store_result")(keep_books)
    else:
        module.task_prerun.connect(begin, weak=False)
        module.task_postrun.connect(end, weak=False)


def keep_books(*_: Any, **__: Any) -> Observation:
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
