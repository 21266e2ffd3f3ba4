"""The attempts that an integration discovers inside whatever is running: tools, and tries.

Each is lost if its caller is. A failed one is aborted late, since its retry may yet clean up.
"""

import os
import time
from collections.abc import Callable

from monitor.sdk.attempts.lifecycle import commit_attempt, register
from monitor.sdk.branches import Branch, Run
from monitor.sdk.core import Core
from monitor.sdk.guard.outcomes import abort
from monitor.sdk.tree import BranchState

LONGEST_TRY = 900.0  # seconds; a try that lasts longer is a service that reconnects
MAX_FAILED = 1000  # that wait for their aborts, in one turn or one loop
MAX_SILENT = 1000  # finished children that a branch keeps, if they sent no event


class InnerAttempt(Branch):
    is_discovered = True

    def succeed(self) -> None:
        commit_attempt(self)
        parent = self.parent
        if parent and len(parent.children) > MAX_SILENT and not (self.counts or self.children):
            with self.run.core.lock:
                if self.state == "committed":
                    self.state = "survived"
                    del parent.children[self], self.run.undecided[self.name]


class Try(InnerAttempt):
    """One pass of a retrying library's loop."""

    @property
    def is_service(self) -> bool:
        """Whether it has run for so long that it is a service, whose restart is no retry."""
        return self.parent is None and time.time() - self.born > LONGEST_TRY


def enclosing(core: Core) -> Branch | None:
    """The branch that new work belongs to."""
    caller = core.caller()
    if not isinstance(caller, Branch):
        return None
    if isinstance(caller, Try) and caller.is_open and caller.is_service:
        caller.succeed()
    return None if caller.state == "survived" else caller


def declared_caller(core: Core) -> BranchState | None:
    """The caller, as it would be if no integration had put tools and tries inside it."""
    caller = declared = core.caller()
    while isinstance(declared, InnerAttempt):
        declared = declared.parent
    return caller if declared is None or declared.is_discovered else declared


def _run_of(core: Core, parent: Branch | None, stem: str) -> Run:
    return parent.run if parent else Run.named(core, f"{stem}-{os.urandom(6).hex()}")


class Tries:
    """The attempts of one retrying loop. `labels` are for a loop that is outside any branch."""

    def __init__(self, core: Core, name: str, labels: dict[str, str]) -> None:
        self.parent = enclosing(core)
        self._core, self._name = core, name[:200]
        self._labels = self.parent.labels if self.parent else (core.labels or {}) | labels or None
        self._run = _run_of(core, self.parent, self._name)
        self._stem = f"{self._name}-{os.urandom(4).hex()}/" if self.parent else ""
        self._count = 0
        self._latest: Try | None = None
        self._failed: list[Try] = []

    def start(self) -> Try:
        if self._latest is not None and self._latest.is_service:
            self._run, self._count, self._latest = _run_of(self._core, None, self._name), 0, None
        self._count += 1
        name = f"{self._stem}attempt-{self._count}"
        attempt = Try(self._run, name, self.parent, None, self._labels)
        with self._core.lock:
            register(attempt, self._latest)
        self._latest = attempt
        return attempt

    def fail(self, attempt: Try) -> None:
        if attempt.is_service:
            return attempt.succeed()
        self._failed.append(attempt)
        if len(self._failed) > MAX_FAILED:
            abort(self._core, [self._failed.pop(0)])

    def abort_failed(self) -> None:
        """Abort the failed attempts, now that no retry is to come."""
        if self._failed:
            failed, self._failed = self._failed, []
            abort(self._core, failed)


class ToolCall(InnerAttempt):
    tool: str
    arguments: Callable[[], object]
    call_id = ""  # if a resumption in any process can tell the call by it

    def work(self) -> str | None:
        """The name by which a resumption links to it. Timelines show it after "a retry of"."""
        digest = self.call_id and self.run.core.digests.of(self.call_id)
        return f"any earlier {self.tool} call with id {digest[:16]}" if digest else None


class ToolCalls:
    """The tool calls of one turn. Once a tool has failed, its next call is a retry."""

    def __init__(self) -> None:
        self._failed: list[ToolCall] = []
        self._unretried: dict[str, list[ToolCall]] = {}
        self._is_over = False

    def start(
        self, core: Core, tool: str, arguments: Callable[[], object], call_id: str = ""
    ) -> ToolCall:
        parent, tool = enclosing(core), tool[:200]
        with core.lock:
            run, name = _run_of(core, parent, tool), f"{tool}-{os.urandom(4).hex()}"
            call = ToolCall(run, name, parent, None, parent.labels if parent else run.labels)
            call.tool, call.arguments, call.call_id = tool, arguments, call_id
            register(call, self._retried(call))
            return call

    def succeed(self, call: ToolCall) -> None:
        del call.arguments
        call.succeed()

    def fail(self, call: ToolCall) -> None:
        core = call.run.core
        with core.lock:
            if not self._is_over and len(self._failed) < MAX_FAILED:
                self._failed.append(call)
                self._unretried.setdefault(call.tool, []).append(call)
                return
        del call.arguments
        abort(core, [call])

    def abort_failed(self) -> None:
        """Abort the failed attempts, now that no retry is to come."""
        self._is_over, failed, self._failed = True, self._failed, []
        self._unretried.clear()
        for call in failed:
            del call.arguments
        if failed:
            abort(failed[0].run.core, failed)

    def _retried(self, call: ToolCall) -> ToolCall | None:
        """The failed call with the same arguments, or else the latest, which the model mended."""
        if not (failed := self._unretried.get(call.tool)):
            return None
        digest = call.run.core.digests.of
        wanted = digest(call.arguments())
        for place, each in enumerate(failed):
            if digest(each.arguments()) == wanted:
                return failed.pop(place)
        return failed[-1]
