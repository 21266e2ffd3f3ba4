"""tenacity's attempts, at the public methods that begin and end each one.

Its `before` and `after` hooks are not used. A loop has only one of each, which is the
application's, and `after` hears neither of a success nor of an error that is not retried.
"""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import Observation, around, saw_run, shielded, trace_labels
from monitor.sdk.integrations.frameworks.scopes import attempts, is_replayed, turns

if TYPE_CHECKING:
    from monitor.sdk.attempts import Tries, Try


class _Loop:
    def __init__(self, state: Any) -> None:
        name = str(getattr(state.fn, "__name__", "tenacity"))
        self.tries: Tries = attempts().Tries(turns().core, name, trace_labels())
        self.running: Try | None = None
        self.task: Any = None
        if self.tries.parent is None:
            saw_run("tenacity")

    def sleeps(self) -> None:
        """A task that is cancelled in its sleep never comes back to the loop."""
        asyncio = sys.modules.get("asyncio")
        if self.task is None and asyncio and asyncio._get_running_loop():
            self.task = asyncio.current_task()
            if self.task is not None:
                self.task.add_done_callback(self.finish)

    @shielded
    def finish(self, _: object = None) -> None:
        if self.task is not None:
            self.task.remove_done_callback(self.finish)
            self.task = None
        self.tries.abort_failed()


_loops: WeakKeyDictionary[Any, _Loop] = WeakKeyDictionary()


def attach(module: ModuleType) -> None:
    def decide(retrying: Any, retry_state: Any) -> Observation:
        action = None
        try:
            action = yield
        finally:
            if isinstance(action, module.DoAttempt):
                if retry_state.fn is not None:  # else the application's `with` begins it
                    _begin(retry_state)
            elif loop := _loops.get(retry_state):
                loop.sleeps() if isinstance(action, module.DoSleep) else loop.finish()

    for retrying in (module.BaseRetrying, module.AsyncRetrying):
        if "iter" in vars(retrying):
            around(retrying, "iter")(decide)

    def enter(manager: Any) -> Observation:
        yield
        _begin(manager.retry_state)

    for name in ("__enter__", "__aenter__"):
        if hasattr(module.AttemptManager, name):
            around(module.AttemptManager, name)(enter)

    @around(module.RetryCallState, "set_result")
    def returned(state: Any, *_: Any, **__: Any) -> Observation:
        _end(state, has_failed=False)
        yield

    @around(module.RetryCallState, "set_exception")
    def raised(state: Any, *_: Any, **__: Any) -> Observation:
        _end(state, has_failed=True)
        yield


def _begin(state: Any) -> None:
    if (loop := _loops.get(state)) is None:
        if is_replayed():
            return
        loop = _loops[state] = _Loop(state)
    loop.running = loop.tries.start().__enter__()


def _end(state: Any, has_failed: bool) -> None:
    if (loop := _loops.get(state)) and (attempt := loop.running):
        loop.running = None
        attempt.__exit__()
        if has_failed:
            loop.tries.fail(attempt)
        else:
            attempt.succeed()
            loop.finish()


INTEGRATION = Integration(
    "tenacity",
    versions=("8.2", "10"),
    tells="Each pass of a retrying loop",
    on_import={"tenacity": attach},
)
