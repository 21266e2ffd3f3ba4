"""All that an integration needs of rollwatch: docs/run.md."""

from typing import TYPE_CHECKING

from monitor.sdk.instrument.calls import Call, start_call, tool_call
from monitor.sdk.instrument.patterns import key_pattern, literal
from monitor.sdk.instrument.process import current_branch, settings, the_watch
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
    "reject",
    "saw_run",
    "saw_write",
    "settings",
    "shielded",
    "start_call",
    "the_watch",
    "tool_call",
    "trace_labels",
]


def reject(branch: "Branch") -> None:
    """A guardrail tripped, or the run was rewound. Aborts it, and its effects are then damage."""
    from monitor.sdk.instrument.contests import reject

    reject([branch])


def saw_run(framework: str) -> None:
    seen.runs[framework] += 1


def saw_write(namespace: str, key: str) -> None:
    """The caller wrote to a store that was only discovered. `key` is as events show it."""
    branch = current_branch()
    if branch is not None and not settings().policy.is_atomic(namespace, key):
        seen.touch(branch, ("atomic", literal(namespace), key_pattern(key)))
