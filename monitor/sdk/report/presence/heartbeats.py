"""Tells each namespace that this process reports to it, and how far it has."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import ref

from monitor.model.event import Event, Status
from monitor.sdk.report.presence.clock import SteadyClock

_PROGRESS = 0.75  # within the worker's reorder wait, so that an idle process delays nobody
_LATELY = 900.0
_MOST_IDLE = 32


@dataclass(slots=True)
class _Visit:
    touched: float  # monotonic
    holder: "ref[Any] | None" = None  # lives for as long as an adapter can report here
    is_announced: bool = False
    partition: int | None = None


class Presence:
    """Not safe for threads: the stream's lock covers it."""

    def __init__(
        self,
        source: str,
        clock: SteadyClock,
        digest_key: str | None,
        labels: dict[str, str] | None,
        heartbeat: float,
    ) -> None:
        self._heartbeat = heartbeat
        self.source = source
        self.clock = clock
        self.acked: int | None = None  # when Kafka acknowledged the last presence
        self.digest_key = digest_key  # a fingerprint of it
        self.labels = labels
        self.describe: Callable[[str], dict[str, str] | None] = lambda namespace: None
        self._visits: dict[str, _Visit] = {}
        self._unannounced: dict[str, None] = {}
        self._beat_at = self._progress_at = 0.0

    def attend(self, namespace: str, holder: object = None) -> None:
        """The process may report here from now on."""
        if (visit := self._visits.get(namespace)) is None:
            visit = self._visits[namespace] = _Visit(0.0)
        visit.touched = time.monotonic()
        if holder is not None:
            visit.holder = ref(holder)
        if not visit.is_announced:
            self._unannounced[namespace] = None

    def forget_announcements(self) -> None:
        """For the child of a fork, which starts only where it goes on to act."""
        self._unannounced.clear()
        for visit in self._visits.values():
            visit.is_announced = False

    @property
    def is_announced(self) -> bool:
        return any(visit.is_announced for visit in self._visits.values())

    @property
    def has_starts(self) -> bool:
        return bool(self._unannounced)

    def due_in(self) -> float:
        """Seconds until there is `news`."""
        if self._unannounced:
            return 0.0
        due = min(self._beat_at, self._progress_at) if self.is_announced else self._beat_at
        return due - time.monotonic()

    def news(self, sent_until: int, partition_of: Callable[[str], int]) -> list[Event]:
        """The starts and the heartbeats that are due. They go ahead of other events.

        Kafka has all events up to `sent_until`. One namespace in each partition is told so.
        """
        now, events = time.monotonic(), []
        if now >= self._beat_at:
            self._beat_at = now + self._heartbeat
            events += self._beat(now, sent_until)
        for name in self._unannounced:
            self._visits[name].is_announced = True
            events.append(self._event(name, "start", sent_until))
        self._unannounced.clear()
        if events or now >= self._progress_at:
            self._progress_at = now + _PROGRESS
            events += self._progress(events, sent_until, partition_of)
        return events

    def _progress(
        self, news: list[Event], sent_until: int, partition_of: Callable[[str], int]
    ) -> list[Event]:
        """For the partitions that the other news leaves out."""
        told = {partition_of(event.namespace) for event in news if event.status != "end"}
        events = []
        for name, visit in self._visits.items():
            if visit.partition is None:
                visit.partition = partition_of(name)
            if visit.is_announced and visit.partition not in told:
                told.add(visit.partition)
                events.append(self._event(name, "alive", sent_until, is_brief=True))
        return events

    def farewells(self) -> list[Event]:
        """They go after all other events. A namespace starts again with its next one."""
        names = [name for name, visit in self._visits.items() if visit.is_announced]
        self.forget_announcements()
        return [self._event(name, "end", self.clock.now()) for name in names]

    def _beat(self, now: float, sent_until: int) -> list[Event]:
        """Leaves where it no longer acts, so that heartbeats and alerts stay few."""
        events = []
        latest_first = sorted(self._visits.items(), key=lambda pair: -pair[1].touched)
        staying = 0
        for name, visit in latest_first:
            idle = now - visit.touched
            is_held = visit.holder is not None and visit.holder() is not None
            stays = idle < self._heartbeat or (is_held and (idle < _LATELY or staying < _MOST_IDLE))
            staying += stays and is_held
            if visit.is_announced:
                events.append(self._event(name, "alive" if stays else "end", sent_until))
            if not stays:
                visit.is_announced = False
                if not is_held and name not in self._unannounced:
                    del self._visits[name]
        return events

    def _event(self, namespace: str, status: Status, seq: int, is_brief: bool = False) -> Event:
        return Event(
            namespace,
            "presence",
            seq=seq,
            source=self.source,
            status=status,
            digest=None if is_brief else self.digest_key,
            labels=None if is_brief else self.describe(namespace) or self.labels,
            ts=time.time() - (self.clock.now() - seq) / 1e6,
            acked=self.acked,
        )
