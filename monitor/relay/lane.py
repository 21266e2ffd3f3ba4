"""One destination's thread: read, route, deliver, and only then commit."""

import logging
import math
import time
import traceback
from abc import ABC, abstractmethod
from contextlib import closing, suppress
from threading import Event
from typing import NamedTuple

from confluent_kafka import KafkaException, Message

from monitor.codec.avro import BadRecord, DeadLetter, decode_alert
from monitor.errors import UserError
from monitor.incidents.log import change_in
from monitor.incidents.state import Change
from monitor.model.alert import Alert
from monitor.relay.config import Destination
from monitor.relay.courier import Courier
from monitor.relay.metrics import Meter
from monitor.relay.position import GroupPosition, TopicReplaced
from monitor.relay.records import Records, Stopping
from monitor.settings import Settings
from monitor.transport.clients import kafka_reason
from monitor.transport.topics import ensure_topics

log = logging.getLogger(__name__)

_RESTART_PAUSE = 5.0


class Intake(NamedTuple):
    """One read of Kafka. Each alert and change comes with its record, for a dead letter."""

    routed: list[tuple[Alert, Message]]
    unrouted: list[Alert]
    changes: list[tuple[Change, Message]]


def ensure_relay_topics(settings: Settings) -> None:
    topics = (settings.alerts_topic, settings.dead_letter_topic, settings.page_log_topic)
    ensure_topics(settings, *topics)


class RelayLane(ABC):
    def __init__(self, settings: Settings, destination: Destination, stop: Event) -> None:
        self.name = destination.name
        self.meter = Meter(self.name, self.problem)
        self._settings = settings
        self._destination = destination
        self._stop = stop
        self._courier = Courier(destination, self.meter, stop)
        self._records = Records(settings, self.name, stop)
        self._position: GroupPosition | None = None
        self._fault: str | None = "starting"
        self._topic_replaced = False

    def problem(self) -> str | None:
        position = self._position
        of_kafka = self._records.problem or (position.problem if position else None)
        return self._fault or of_kafka or self._courier.problem

    def run(self) -> None:
        """Runs until it is told to stop. After any fault, it starts again from what Kafka holds."""
        while not self._stop.is_set():
            try:
                self._serve()
            except Stopping:
                return
            except (KafkaException, UserError) as error:
                self._topic_replaced |= isinstance(error, TopicReplaced)
                self._fault = f"Kafka: {kafka_reason(self._settings, error)}"
                log.error("%s: %s", self.name, self._fault)
            except Exception as error:
                # One destination's fault must not silence the others.
                self._fault = self._destination.redact(f"{type(error).__name__}: {error}")
                frames = "".join(traceback.format_tb(error.__traceback__))
                log.error("%s: %s\n%s", self.name, self._fault, frames)
            self.meter.active.set(0)
            if not self._stop.wait(_RESTART_PAUSE):
                with suppress(UserError):
                    ensure_relay_topics(self._settings)

    def _serve(self) -> None:
        backfill = math.inf if self._topic_replaced else self._destination.backfill
        # The clients are made anew, since one that knew a deleted topic may never accept its
        # successor.
        self._records = Records(self._settings, self.name, self._stop)
        self._position = position = GroupPosition(
            self._settings, self.name, backfill, self._expired
        )
        term = 0
        with closing(position):
            while not self._stop.is_set():
                messages = position.read()
                self.meter.active.set(position.active)
                if messages:
                    self.meter.waiting_since = min(m.timestamp()[1] for m in messages) / 1000
                if position.term != term:
                    term = position.term
                    self.meter.held.set(0)
                    if position.active:
                        self._begin()
                if term:
                    self._fault = None
                if position.active and self._deliver(self._route(messages)):
                    position.commit()
                self.meter.waiting_since = None

    def _route(self, messages: list[Message]) -> Intake:
        intake = Intake([], [], [])
        for message in messages:
            if message.topic() == self._settings.page_log_topic:
                if change := change_in(message):
                    intake.changes.append((change, message))
                continue
            try:
                alert = decode_alert(message.value())
            except BadRecord as reason:
                self._reject(message, str(reason))
                continue
            if self._destination.route.takes(alert):
                intake.routed.append((alert, message))
            else:
                intake.unrouted.append(alert)
        return intake

    def _reject(self, message: Message, reason: str) -> None:
        self.meter.rejected.inc()
        place = (message.topic() or "", message.partition() or 0, message.offset() or 0)
        self._dead_letter(reason, place, message.key(), message.value())

    def _dead_letter(
        self, reason: str, place: tuple[str, int, int], key: bytes | None, value: bytes | None
    ) -> None:
        topic, partition, offset = place
        letter = DeadLetter(
            reason=reason,
            source=self.name,
            topic=topic,
            partition=partition,
            offset=offset,
            key=key,
            value=value,
            failed_at=time.time(),
        )
        self._records.dead_letter(letter)
        self.meter.dead_letters.inc()
        log.error("%s: put on the dead-letter topic: %s", self.name, reason)

    def _expired(self, count: int) -> None:
        self.meter.expired.inc(count)
        log.error("%s: Kafka deleted up to %d alerts before they were delivered", self.name, count)

    def _begin(self) -> None:
        """Is called when this relay becomes the one that serves the destination."""
        log.info("%s: delivering", self.name)

    @abstractmethod
    def _deliver(self, intake: Intake) -> bool:
        """Is called even for an empty intake.

        Returns whether all that was read has been dealt with.
        """
