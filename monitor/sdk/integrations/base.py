"""All that an integration needs of rollwatch: docs/run.md."""

from typing import TYPE_CHECKING, cast

from monitor.sdk.instrument import process
from monitor.sdk.instrument.calls import Call, start_call, tool_call
from monitor.sdk.instrument.patterns import key_pattern
from monitor.sdk.instrument.process import settings, the_watch
from monitor.sdk.instrument.seen import seen
from monitor.sdk.instrument.shield import Observation, around, shielded
from monitor.sdk.instrument.tracing import trace_labels

if TYPE_CHECKING:
    from monitor.sdk.branches import Branch

__all__ = [
    "Call",
    "Observation",
    "around",
    "current_branch",
    "saw_run",
    "saw_write",
    "settings",
    "shielded",
    "start_call",
    "the_watch",
    "tool_call",
    "trace_labels",
]


def current_branch() -> "Branch | None":
    """Does not make the `Watch`, so a process that has no runs never pays for one."""
    return None if process.watch is None else cast("Branch | None", process.watch._core.caller())


def saw_run(framework: str) -> None:
    seen.runs[framework] += 1


def saw_write(namespace: str, key: str) -> None:
    """The caller wrote to a store that was only discovered. `key` is as events show it."""
    branch = current_branch()
    if branch is not None and not settings().policy.is_atomic(namespace, key):
        seen.touch(branch, ("atomic", namespace, key_pattern(key)))
