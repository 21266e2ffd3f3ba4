"""Attempts, retries and waiting, for every framework: CONTRIBUTING.md."""

from monitor.sdk.attempts.attempt import PATIENCE, Attempt, Options, Task
from monitor.sdk.attempts.inner import ToolCall, ToolCalls, Tries, Try, declared_caller
from monitor.sdk.attempts.lifecycle import Abandoned
from monitor.sdk.attempts.turn import Thread, Turn
from monitor.sdk.attempts.turns import Ending, Turns

__all__ = [
    "PATIENCE",
    "Abandoned",
    "Attempt",
    "Ending",
    "Options",
    "Task",
    "Thread",
    "ToolCall",
    "ToolCalls",
    "Tries",
    "Try",
    "Turn",
    "Turns",
    "declared_caller",
]
