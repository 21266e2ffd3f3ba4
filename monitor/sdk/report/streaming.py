"""Carries events to Kafka on a thread of its own, so that the agent never waits for Kafka."""

import asyncio
import dataclasses
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from secrets import token_hex

from msgspec.structs import replace

from monitor.model.event import Event
from monitor.sdk.report.presence.exits import flush_at_exit
from monitor.sdk.report.presence.heartbeats import Presence
from monitor.sdk.report.waits import Waits
from monitor.settings import Settings
from monitor.transport.producer import EventProducer
from monitor.transport.topics import partition_for

log = logging.getLogger("rollwatch")

OWN_NAME = "rollwatch-sdk"
_SHUTDOWN = 60.0  # a process that outlives its SIGTERM by this much is taken to stay
_WIND_UP_WAIT = 0.5
_LINGER = 0.02  # lets a record carry several events; far below the worker's reorder wait
_RETRY_PAUSE = 1.0
_ATTEMPT_TIMEOUT = 300.0
_MAX_BATCH = 10_000
_MAX_GAPS = 1000


class Stream:
    """Holds at most `capacity` events, those on their way included, and drops what comes after."""

    def __init__(self, settings: Settings, capacity: int, presence: Presence, waits: Waits) -> None:
        self.waits = waits
        # The stream makes its own batches, so the client's linger would only delay an effect.
        options = {"linger.ms": "0", **settings.kafka_options}
        self._settings = dataclasses.replace(settings, kafka_options=options)
        self._capacity = capacity
        self._presence = presence
        self.dropped = 0
        self.before_exit: Callable[[], Callable[[], None] | None] = lambda: None  # a weak reference
        self.start_afresh(presence.source)
        self._wake()  # connects now, or the first events might miss the worker's reorder wait

    def start_afresh(self, source: str) -> None:
        """Also for the child of a fork: the parent sends what waits, and keeps its producer."""
        self._lock = threading.RLock()  # reentrant, which the handler of SIGTERM needs
        self._changed = threading.Condition(self._lock)
        self._waiting: list[Event] = []  # until acknowledged
        self._notices: set[str | None] = set()  # the kinds of presence that are on their way
        self._gaps: dict[str, Event] = {}  # the last event that each namespace lost
        self._is_running = self._is_retired = self._is_failing = self._has_sent = False
        self._is_dying = False
        self._carried = self._urgent = 0  # how many events Kafka has taken, and must take at once
        self._overdue = 0  # until it has taken this many, nobody waits for it
        # The futures of the tasks in `ahurry`, with how many events Kafka must have taken for each.
        self._hurrying: dict[asyncio.Future[None], int] = {}
        self._leaving_until = 0.0  # monotonic; till then, each batch may be the last
        self._sent_until = 0  # on the presence's clock: Kafka has all that came before
        self._milestones: deque[tuple[int, int]] = deque()  # how many events had come, and by when
        self._presence.source, self._presence.acked = source, None
        self._presence.forget_announcements()

    def attend(self, namespace: str, holder: object) -> None:
        """Start now, ahead of any event, and send heartbeats for as long as `holder` lives."""
        with self._lock:
            self._presence.attend(namespace, holder)
            if self._presence.has_starts:
                self._wake()

    def send(self, event: Event) -> None:
        if self._is_dying:
            # Unwatched, this thread would be dead. It must start no call, and not delay the end.
            time.sleep(min(self.waits.exit + 1, threading.TIMEOUT_MAX))
        with self._lock:
            waiting = len(self._waiting)
            if not waiting:
                self._sent_until = self._presence.clock.now()
            elif waiting >= self._capacity:
                known = event.namespace in self._gaps or len(self._gaps) < _MAX_GAPS
                self._gaps[event.namespace if known else OWN_NAME] = event
                self.dropped += 1
                return
            self._waiting.append(event)
            if not waiting or self._is_retired or not self._is_running:
                self._wake()
            if not self._has_sent:
                self._has_sent = True
                flush_at_exit(self)  # the application may have set its handler since

    def describe_with(self, describe: Callable[[str], dict[str, str] | None]) -> None:
        """It may give other labels for a namespace's presence, each time that one is sent."""
        self._presence.describe = describe

    def hurry(self, timeout: float) -> None:
        """Wait for Kafka to take what has been sent so far, unless it is known to be in trouble."""
        with self._lock:
            self._urgent = wanted = self._carried + len(self._waiting)
            self._changed.notify_all()
            if timeout > 0 and not self._changed.wait_for(partial(self._is_over, wanted), timeout):
                self._overdue = max(self._overdue, wanted)

    async def ahurry(self, timeout: float) -> None:
        """As `hurry`, but the event loop goes on. It needs none of the loop's threads."""
        loop = asyncio.get_running_loop()
        with self._lock:
            self.hurry(0)
            if timeout <= 0 or self._is_over(wanted := self._urgent):
                return
            self._hurrying[woken := loop.create_future()] = wanted
        alarm = loop.call_later(timeout, _resolve, woken)
        try:
            await woken
        finally:
            alarm.cancel()
            with self._lock:
                # If the task was cancelled, Kafka is not known to be slow.
                if self._hurrying.pop(woken, None) is not None and not woken.cancelled():
                    self._overdue = max(self._overdue, wanted)

    def _is_over(self, wanted: int) -> bool:
        """Whether Kafka has taken that many events, or is failing, or is already overdue."""
        return self._carried >= wanted or self._is_failing or self._carried < self._overdue

    def _notify_waiters(self) -> None:
        self._changed.notify_all()
        for woken, wanted in list(self._hurrying.items()):
            if self._is_over(wanted):
                del self._hurrying[woken]
                with suppress(RuntimeError):  # its loop has been closed
                    woken.get_loop().call_soon_threadsafe(_resolve, woken)

    def flush(self, timeout: float) -> bool:
        def is_flushed() -> bool:
            is_starting = self._presence.has_starts or "start" in self._notices
            return not self._waiting and (self._is_failing or self._is_leaving or not is_starting)

        with self._lock:
            self._changed.wait_for(is_flushed, timeout)
            return not self._waiting

    def close(self, timeout: float) -> bool:
        """Flush, and say that this source has ended. A later event starts it again."""
        self.retire()
        return self._wait_to_leave(timeout)

    def retire(self) -> None:
        """Let the thread say goodbye and end, once the buffer is empty."""
        with self._lock:
            self._is_retired = True
            self._changed.notify_all()

    def at_exit(self) -> None:
        if not self._is_retired:  # or it has been waited for once
            if self._has_sent and (wind_up := self.before_exit()):
                wind_up()
            self._leave(inf, self.waits.exit)

    def before_death(self) -> None:
        if self._has_sent and (wind_up := self.before_exit()):
            # Not on this thread, which may be half-way through an event.
            with suppress(RuntimeError):
                helper = threading.Thread(target=wind_up, daemon=True)
                helper.start()
                helper.join(_WIND_UP_WAIT)
        self._is_dying = True
        self._leave(inf, self.waits.exit)

    def expect_death(self) -> None:
        if not self._is_leaving:
            self._leave(time.monotonic() + _SHUTDOWN, 0 if self._is_failing else self.waits.sigterm)

    @property
    def _is_leaving(self) -> bool:
        return self._is_retired or time.monotonic() < self._leaving_until

    def _leave(self, until: float, timeout: float) -> None:
        with self._lock:
            self._leaving_until = until
            self._changed.notify_all()
        self._wait_to_leave(timeout)

    def _wait_to_leave(self, timeout: float) -> bool:
        def has_left() -> bool:
            return not (self._waiting or self._notices or self._presence.is_announced)

        with self._lock:
            self._changed.wait_for(has_left, timeout)
            unsent = len(self._waiting)
        if unsent:
            log.warning("Kafka has not acknowledged %d events", unsent)
        return not unsent

    def _wake(self) -> None:
        with self._lock:
            self._is_retired = False
            self._changed.notify_all()
            if self._is_running:
                return
            self._is_running = True
            try:
                threading.Thread(target=self._carry, name="rollwatch-stream", daemon=True).start()
            except RuntimeError as error:  # out of threads, or the interpreter is shutting down
                if len(self._waiting) <= 1:
                    log.warning("cannot stream events: %s", error)
                self._is_running = False
            else:
                flush_at_exit(self)

    def _carry(self) -> None:
        # Only this frame refers to the producer. A forked child, where librdkafka's threads do
        # not exist, therefore never destroys it, which would wait for them for ever.
        producer: EventProducer | None = None
        batch: list[Event] = []
        taken = 0
        while batch or self._has_work(connected=producer is not None):
            try:
                producer = producer or EventProducer(self._settings, _ATTEMPT_TIMEOUT)
                if not batch:
                    self._linger()
                    batch, taken = self._next_batch(producer.partitions)
                producer.publish(batch)
            except Exception as error:  # the batch goes again: the monitor drops what it gets twice
                if not self._is_failing:
                    log.warning("events will wait: %s", self._settings.redact(error))
                if producer is not None:
                    producer.close()
                with self._lock:
                    producer, self._is_failing = None, True
                    self._notify_waiters()
                time.sleep(_RETRY_PAUSE)
            else:
                batch = []
                self._acknowledged(taken)

    def _linger(self) -> None:
        with self._lock:
            self._changed.wait_for(
                lambda: self._is_leaving or self._urgent > self._carried, _LINGER
            )

    def _has_work(self, connected: bool) -> bool:
        with self._lock:
            while not self._waiting:
                if not self._is_leaving:
                    pause = self._presence.due_in()
                elif self._presence.is_announced:
                    break
                elif self._is_retired:
                    self._presence.forget_announcements()
                    self._is_running = False
                    return False
                else:
                    pause = 1.0
                if pause <= 0 or not connected:
                    break
                self._changed.wait(pause)
            return True

    def _next_batch(self, partitions: int) -> tuple[list[Event], int]:
        """Returns a batch, and how many waiting events it holds. Heartbeats go to its front."""
        with self._lock:
            presence, events = self._presence, self._waiting[:_MAX_BATCH]
            for namespace in {event.namespace for event in self._waiting}:
                presence.attend(namespace)
            now = presence.clock.now()
            self._milestones.append((self._carried + len(self._waiting), now))
            if self._is_leaving and not events:
                news = presence.farewells()
            else:
                partition_of = partial(partition_for, partitions=partitions)
                news = presence.news(self._sent_until if events else now, partition_of)
            self._notices = {notice.status for notice in news}
            return [*news, *events], len(events)

    def _acknowledged(self, number: int) -> None:
        with self._lock:
            del self._waiting[:number]
            self._carried += number
            while self._milestones and self._milestones[0][0] <= self._carried:
                self._sent_until = max(self._sent_until, self._milestones.popleft()[1])
            if self._notices:
                self._presence.acked = self._presence.clock.now()
            self._notices, self._is_failing = set(), False
            gaps, self._gaps = self._gaps, {}
            for gap in gaps.items():
                self._waiting += _gap_events(*gap)
            self._notify_waiters()
        if gaps:
            log.warning("the buffer was full: %d events dropped so far", self.dropped)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def _gap_events(namespace: str, last: Event) -> list[Event]:
    """A made-up branch with a gap, since no real branch may be there to report the drop."""
    who = OWN_NAME, f"dropped-events-{token_hex(4)}"
    fork = Event(
        namespace, "fork", *who, last.seq, source=last.source, exact=last.exact, ts=last.ts
    )
    return [fork, replace(fork, op="commit", gap="the SDK's buffer was full, and dropped events")]
