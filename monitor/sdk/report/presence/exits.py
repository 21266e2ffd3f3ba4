"""Gives each stream its last chance, however the process ends: by itself, or by SIGTERM."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Protocol
from weakref import WeakSet

_STUCK_AFTER = 1.0


class Departing(Protocol):
    def at_exit(self) -> None:
        """The process is ending."""

    def before_death(self) -> None:
        """The same, but the caller may have been interrupted anywhere, and be holding any lock."""

    def expect_death(self) -> None:
        """The application has been told to stop, and may do so at any moment without `atexit`."""


class _Sigterm:
    """Stands in front of what was there, and then does what that would have done."""

    def __init__(self, previous: Callable[[int, FrameType | None], object] | None) -> None:
        self.previous = previous  # None is the default, which ends the process

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A later handler may call this one, but would not have called the default. And the
        # kernel keeps the default from ending the first process of a container.
        if self.previous is None and signal.getsignal(number) is self and os.getpid() != 1:
            signal.signal(number, signal.SIG_DFL)  # a second signal does not wait
            _die()
            return
        for stream in list(_streams):
            stream.expect_death()
        if self.previous is not None:
            self.previous(number, frame)


_streams: "WeakSet[Departing]" = WeakSet()
_wakeup_pipe: list[int] = []
_forking = threading.local()
_dying: int | None = None  # the id of this process, once SIGTERM is to end it


def flush_at_exit(stream: Departing) -> None:
    """Call it again in the child of a fork. Only the main thread can see to SIGTERM."""
    _streams.add(stream)
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        _finalize_child(pid := os.getpid())
        # A child drops its finalizers once it has imported the main module.
        multiprocessing.register_after_fork(stream, lambda _: _finalize_child(pid))
    catch_sigterm()


def _at_exit() -> None:
    for stream in list(_streams):
        stream.at_exit()


def _die() -> None:
    global _dying
    _dying = os.getpid()
    try:
        for stream in list(_streams):
            stream.before_death()
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def _finalize_child(pid: int) -> None:
    """The children of `multiprocessing` leave through os._exit, which skips atexit."""
    if pid == os.getpid() and sys.modules["multiprocessing.process"].parent_process():
        sys.modules["multiprocessing.util"].Finalize(None, _at_exit, exitpriority=0)
        catch_sigterm()
        _watch_over_main_thread()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def catch_sigterm() -> None:
    if _dying == os.getpid():  # the signal that it sends itself must meet the default
        return
    previous = signal.getsignal(signal.SIGTERM)
    # On Windows, nothing can catch the end of a process.
    if os.name == "posix" and _is_main_thread() and not isinstance(previous, _Sigterm):
        with suppress(ValueError):  # a subinterpreter
            if callable(previous):
                signal.signal(signal.SIGTERM, _Sigterm(previous))
            elif previous is signal.SIG_DFL:
                signal.signal(signal.SIGTERM, _Sigterm(None))


def _stands_for_default() -> bool:
    handler = signal.getsignal(signal.SIGTERM)
    return isinstance(handler, _Sigterm) and handler.previous is None


def _watch_over_main_thread() -> None:
    """Python runs a handler only once the main thread is back from C code, which may be never.

    A pool waits for its workers without a limit, so there another thread steps in.
    """
    if _wakeup_pipe or not (_is_main_thread() and _stands_for_default()):
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    if (taken := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) != -1:
        signal.set_wakeup_fd(taken)
        os.close(reading)
        os.close(writing)
        return
    _wakeup_pipe[:] = reading, writing
    with suppress(RuntimeError):  # out of threads
        threading.Thread(target=_step_in, args=[reading], name="rollwatch", daemon=True).start()


def _step_in(pipe: int) -> None:
    while numbers := os.read(pipe, 64):
        if signal.SIGTERM in numbers and _stands_for_default():
            time.sleep(_STUCK_AFTER)
            if _stands_for_default():
                import ctypes

                # `signal.signal` is for the main thread only.
                ctypes.pythonapi.PyOS_setsig(int(signal.SIGTERM), None)
                _die()


def _before_fork() -> None:
    """Python drops a signal that it caught in a child which had only just been forked."""
    _forking.mask = None
    if _stands_for_default():
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    """A child that never reports is left as it would be without the SDK."""
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _Sigterm):
        signal.signal(signal.SIGTERM, handler.previous or signal.SIG_DFL)
    if _wakeup_pipe:
        if (taken := signal.set_wakeup_fd(-1)) != _wakeup_pipe[1]:
            signal.set_wakeup_fd(taken)
        while _wakeup_pipe:
            os.close(_wakeup_pipe.pop())
    _after_fork()


atexit.register(_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
