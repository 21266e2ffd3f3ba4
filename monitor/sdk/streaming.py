"""Carries events to Kafka on a thread of its own, so that the agent never waits for Kafka."""

import atexit
import logging
import sys
import threading
import time
from secrets import token_hex

from monitor.engine.event import Event
from monitor.settings import Settings
from monitor.stream.producer import EventProducer

log = logging.getLogger("rollwatch")

EXIT_WAIT = 5.0
OWN_NAME = "rollwatch-sdk"
_LINGER = 0.02  # lets a record carry several events; far below the worker's reorder wait
_RETRY_PAUSE = 1.0
_ATTEMPT_TIMEOUT = 300.0
_MAX_BATCH = 10_000
_MAX_GAPS = 1000


class Stream:
    """Holds at most `capacity` events, those on their way included, and drops what comes after."""

    def __init__(self, settings: Settings, capacity: int) -> None:
        self._settings = settings
        self._capacity = capacity
        self.dropped = 0
        self.start_afresh()

    def start_afresh(self) -> None:
        """Also for the child of a fork: the parent sends what waits, and keeps its producer."""
        self._changed = threading.Condition(threading.Lock())
        self._waiting: list[Event] = []  # until acknowledged
        self._gaps: dict[str, int] = {}  # the last `seq` that each namespace lost
        self._busy = self._closed = False
        self._thread: threading.Thread | None = None

    def send(self, event: Event) -> None:
        with self._changed:
            if len(self._waiting) < self._capacity:
                self._waiting.append(event)
            else:
                known = event.namespace in self._gaps or len(self._gaps) < _MAX_GAPS
                self._gaps[event.namespace if known else OWN_NAME] = event.seq or 0
                self.dropped += 1
            if not self._busy:
                self._busy, self._closed = True, False
                self._changed.notify_all()
                if self._thread is None:
                    self._start()

    def flush(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._busy, timeout)

    def close(self, timeout: float = EXIT_WAIT) -> bool:
        flushed = self.flush(timeout)
        with self._changed:
            if not flushed:
                log.warning("Kafka has not acknowledged %d events", len(self._waiting))
            self._closed = True
            self._changed.notify_all()
        return flushed

    def _close_at_exit(self) -> None:
        if not self._closed:
            self.close()

    def _start(self) -> None:
        thread = threading.Thread(target=self._carry, name="rollwatch-stream", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:  # out of threads, or the interpreter is shutting down
            log.warning("cannot stream events: %s", error)
            self._busy = False
            return
        self._thread = thread
        atexit.register(self._close_at_exit)
        if multiprocessing := sys.modules.get("multiprocessing.util"):
            # Its children leave through os._exit, which skips atexit.
            multiprocessing.Finalize(None, self._close_at_exit, exitpriority=0)

    def _carry(self) -> None:
        # Only this frame refers to the producer. A forked child, where librdkafka's threads do
        # not exist, therefore never destroys it, which would wait for them for ever.
        producer: EventProducer | None = None
        while self._has_work():
            time.sleep(_LINGER)
            with self._changed:
                batch = self._waiting[:_MAX_BATCH]
                gaps, self._gaps = self._gaps, {}
            if gaps:
                log.warning("the buffer was full: %d events dropped so far", self.dropped)
            markers = [event for gap in gaps.items() for event in _gap_marker(*gap)]
            producer = self._publish(producer, batch + markers)
            with self._changed:
                del self._waiting[: len(batch)]
                self._busy = bool(self._waiting or self._gaps)
                self._changed.notify_all()

    def _has_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._busy or self._closed)
            if not self._busy:
                self._thread = None
                atexit.unregister(self._close_at_exit)
            return self._busy

    def _publish(self, producer: EventProducer | None, events: list[Event]) -> EventProducer:
        """Tries until it works. The monitor drops what it gets twice."""
        told = False
        while True:
            try:
                producer = producer or EventProducer(self._settings, _ATTEMPT_TIMEOUT)
                producer.publish(events)
                return producer
            except Exception as error:
                if not told:
                    log.warning("events are waiting: %s", self._settings.redact(error))
                    told = True
                if producer is not None:
                    producer.close()
                    producer = None
                time.sleep(_RETRY_PAUSE)


def _gap_marker(namespace: str, seq: int) -> list[Event]:
    """A branch whose count is wrong. It shows a loss that no real branch's count would show."""
    branch, labels = f"dropped-events-{token_hex(4)}", {"cause": "the SDK's buffer was full"}
    return [
        Event(namespace, "fork", OWN_NAME, branch, seq, ts=time.time(), labels=labels),
        Event(namespace, "commit", OWN_NAME, branch, seq, count=2, ts=time.time()),
    ]
