"""Attempts, retries and waiting, for every framework: docs/adapters.md."""

from monitor.sdk.attempts.attempt import PATIENCE, Attempt, Options, Task
from monitor.sdk.attempts.turn import Thread, Turn
from monitor.sdk.attempts.turns import Turns

__all__ = ["PATIENCE", "Attempt", "Options", "Task", "Thread", "Turn", "Turns"]
