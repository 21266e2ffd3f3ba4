"""Work that an attempt hands to a thread or a pool is still that attempt's.

Only the branch travels. The application's own context variables stay behind, as they do unwatched.
"""

import os
import queue
import threading
from collections.abc import Iterator
from concurrent.futures.thread import _WorkItem
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple
from weakref import WeakKeyDictionary

from monitor.sdk.core import Core
from monitor.sdk.effects import Effect, enclosing
from monitor.sdk.instrument.shield import Observation, around
from monitor.sdk.tree import BranchState


class _Origin(NamedTuple):
    """Where a thread was started, or a job was submitted."""

    branch: BranchState | None
    effect: Effect | None
    is_a_job: bool
    process: int


_origin: ContextVar[_Origin | None] = ContextVar("rollwatch origin", default=None)
_waiting: WeakKeyDictionary[object, _Origin] = WeakKeyDictionary()  # by thread or job


def follow_threads(core: Core) -> None:
    core.inherited_caller = _inherited_caller

    def note(work: object, is_a_job: bool) -> None:
        branch, effect = core.caller(), enclosing_effect()
        if branch is not None or effect is not None:
            _waiting[work] = _Origin(branch, effect, is_a_job, os.getpid())

    @around(_WorkItem, "__init__", awaited=False)
    def submit(job: object, *_: object, **__: object) -> Observation:
        note(job, is_a_job=True)
        yield

    @around(_WorkItem, "run", awaited=False)
    def run_job(job: object, *_: object) -> Observation:
        _origin.set(_waiting.pop(job, None))
        try:
            yield
        finally:
            _origin.set(None)

    @around(threading.Thread, "start", awaited=False)
    def start(thread: threading.Thread) -> Observation:
        note(thread, is_a_job=False)
        yield

    @around(threading.Thread, "_bootstrap_inner", awaited=False)
    def run_thread(thread: threading.Thread) -> Observation:
        # From Python 3.14, a thread has a context of its own, which it enters only later.
        if (context := getattr(thread, "_context", None)) is not None:
            context.run(_origin.set, _waiting.pop(thread, None))
        else:
            _origin.set(_waiting.pop(thread, None))
        yield

    @around(queue.Queue, "get", awaited=False)
    def take_work(source: object, *_: object, **__: object) -> Observation:
        """A thread that serves a queue works for others too. A LifoQueue is a pool, not work."""
        origin = _origin.get()
        if origin and not origin.is_a_job and not isinstance(source, queue.LifoQueue):
            _origin.set(None)
        yield


def _current_origin() -> _Origin | None:
    """A forked child serves many runs, and not only the one that happened to start it."""
    origin = _origin.get()
    return origin if origin is not None and origin.process == os.getpid() else None


def _inherited_caller() -> BranchState | None:
    if (origin := _current_origin()) is None or (branch := origin.branch) is None:
        return None
    # A thread that outlives the run is a service, which the first run to need it has started.
    is_over = branch.decided or any(each.is_resting for each in branch.lineage())
    return None if is_over and not origin.is_a_job else branch


def enclosing_effect() -> Effect | None:
    """The `with watch.effect(...)` that reports what is being done here."""
    if (effect := enclosing.get()) is not None or (origin := _current_origin()) is None:
        return effect
    return origin.effect if origin.effect and origin.effect.state == "sent" else None


@contextmanager
def nothing_inherited() -> Iterator[None]:
    token = _origin.set(None)
    try:
        yield
    finally:
        _origin.reset(token)
