"""All that an integration needs of rollwatch: CONTRIBUTING.md."""

from monitor.sdk.instrument.calls import Call, start_call
from monitor.sdk.instrument.patterns import literal
from monitor.sdk.instrument.process import current_branch, settings, the_watch
from monitor.sdk.instrument.seen import UndeclaredKey, seen
from monitor.sdk.instrument.shield import Observation, around, shielded
from monitor.sdk.instrument.tracing import trace_labels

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
    "trace_labels",
]


def saw_run(framework: str) -> None:
    seen.runs[framework] += 1


def saw_write(namespace: str, key: str, pattern: str | None = None) -> None:
    """The caller wrote to a store that was only discovered. `key` is as events show it.

    `pattern` stands for the namespace in the summary, if its name changes from run to run.
    """
    branch = current_branch()
    if branch is not None and not settings().policy.is_atomic(namespace, key):
        seen.touch(branch, UndeclaredKey(pattern or literal(namespace), key))
