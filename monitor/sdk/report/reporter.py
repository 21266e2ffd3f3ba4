"""Stamps this process's events, and hands each to every outlet. The core's lock covers it."""

import logging
import os
import socket
import time
from collections.abc import Callable
from os import PathLike
from secrets import token_hex
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakMethod, finalize

from msgspec.structs import replace

from monitor.codec.jsonl import event_to_json
from monitor.model.event import Event, Op
from monitor.sdk.report.presence.clock import SteadyClock
from monitor.sdk.report.presence.heartbeats import Presence
from monitor.sdk.report.waits import Waits
from monitor.sdk.tree import BranchState, Channel
from monitor.settings import Settings

if TYPE_CHECKING:
    from monitor.sdk.report.streaming import Stream

log = logging.getLogger("rollwatch")
_T = TypeVar("_T")
DROPPED = "the SDK's buffer was full during its life, and dropped events"


class Reporter:
    def __init__(self, settings: Settings) -> None:
        self.clock = 0  # microseconds, and never the same twice
        self._steady = SteadyClock()
        self.source = _new_source()
        self.stream: Stream | None = None
        self.outlets: list[Callable[[Event], object]] = []
        self._settings = settings

    def stream_to_kafka(
        self,
        buffer: int,
        waits: Waits,
        before_exit: Callable[[], None],
        digest_sample: str | None,
        labels: dict[str, str] | None,
    ) -> None:
        from monitor.sdk.report.streaming import Stream

        presence = Presence(self.source, self._steady, digest_sample, labels, waits.heartbeat)
        self.stream = Stream(self._settings, buffer, presence, waits)
        self.stream.before_exit = WeakMethod(before_exit)
        finalize(self, self.stream.retire).atexit = False

    def start_afresh(self) -> None:
        """In the child of a fork."""
        self.source = _new_source()
        if self.stream is not None:
            self.stream.start_afresh(self.source)

    def attend(self, channel: Channel) -> None:
        """Announce this process early, so that a crash before its first event is still noticed."""
        if self.stream is not None:
            self.stream.attend(channel.name, channel)

    @property
    def dropped(self) -> int:
        """How many events have not fitted in the buffer."""
        return self.stream.dropped if self.stream else 0

    def report(
        self, channel: Channel, branch: BranchState | None, op: Op, fields: dict[str, Any]
    ) -> Event:
        now, latest = time.time(), self.clock if self.clock > channel.last_seq else channel.last_seq
        seq = self.clock = channel.last_seq = self._steady.after(latest)
        if channel.stamp is not None:
            channel.stamp(branch, op, fields)
            if "seq" in fields:
                seq, fields["exact"] = fields.pop("seq"), True
        run, name = (None, None) if branch is None else (branch.run.name, branch.name)
        event = Event(channel.name, op, run, name, seq, ts=now, source=self.source, **fields)
        is_outcome = "count" in fields
        self.send(
            event, is_outcome and branch is not None and branch.dropped_at_birth != self.dropped
        )
        return event

    def send(self, event: Event, in_doubt: bool = False) -> None:
        """An event with no source was ordered by its store, and gets this process as its source.

        An outcome `in_doubt` streams with a gap, since its verdict may rest on what was dropped.
        """
        if event.source is None:
            event = replace(event, source=self.source, exact=True)
        if self.stream is not None:
            self.stream.send(replace(event, gap=event.gap or DROPPED) if in_doubt else event)
        for outlet in self.outlets:
            call_back(outlet, event)


def _new_source() -> str:
    """Containers share host names and process ids, so a random part tells them apart."""
    return f"{socket.gethostname()[:63]}:{os.getpid()}:{token_hex(3)}"


class Recording:
    """One unbuffered append for each event: processes can share a file, and a crash loses none."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self._failed = False
        finalize(self, self._file.close).atexit = False

    def __call__(self, event: Event) -> None:
        try:
            self._file.write(f"{event_to_json(event)}\n".encode())
        except OSError as error:
            if not self._failed:
                log.warning("cannot record events to %s: %s", self._file.name, error)
            self._failed = True


def call_back(callback: Callable[[_T], object], argument: _T) -> None:
    try:
        callback(argument)
    except Exception:
        log.exception("an on_event or on_alert callback raised")
