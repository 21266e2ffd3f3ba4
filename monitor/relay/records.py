"""What the relay keeps in Kafka besides its positions: the page log, and dead letters.

The page log is not in Redis because the workers repeat alerts exactly when Redis was lost.
"""

import logging
from collections.abc import Iterable, Iterator
from threading import Event

import msgspec
from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, KafkaError, KafkaException, Producer

from monitor.codec.avro import DeadLetter, encode_dead_letter
from monitor.relay.page_log import LogEntry
from monitor.relay.position import group_name
from monitor.settings import Settings
from monitor.transport.clients import kafka_client, producer_config
from monitor.transport.topic_reader import TopicReader

log = logging.getLogger(__name__)

_decode_entry = msgspec.json.Decoder(LogEntry).decode


class Stopping(Exception):
    """The relay was told to stop while it waited."""


class Records:
    """The records of one destination. A write blocks until Kafka has it.

    Any method can raise KafkaException, UserError or Stopping.
    """

    def __init__(self, settings: Settings, name: str, stop: Event) -> None:
        self.problem: str | None = None
        self._settings = settings
        self._group = group_name(settings, name)
        self._stop = stop
        # Giving up on "this page was delivered" would mean sending the page again.
        config = producer_config(settings, {"message.timeout.ms": 0})
        self._producer = kafka_client(Producer, settings, config)

    def log_pages(self, entries: Iterable[LogEntry]) -> None:
        records = [(self._group.encode(), msgspec.json.encode(entry)) for entry in entries]
        self._write(self._settings.page_log_topic, records, partition=0)

    def dead_letter(self, letter: DeadLetter) -> None:
        self._write(self._settings.dead_letter_topic, [(letter.key, encode_dead_letter(letter))])

    def read_page_log(self) -> Iterator[LogEntry]:
        key = self._group.encode()
        with TopicReader(self._settings, self._settings.page_log_topic) as reader:
            for message in reader.read({0: OFFSET_BEGINNING}, reader.offsets(OFFSET_END, [0])):
                if self._stop.is_set():
                    raise Stopping
                if message.key() == key:
                    try:
                        yield _decode_entry(message.value() or b"")
                    except msgspec.DecodeError:
                        log.warning("offset %s of the page log is unreadable", message.offset())

    def _write(
        self, topic: str, records: Iterable[tuple[bytes | None, bytes]], partition: int = -1
    ) -> None:
        errors: list[KafkaError | None] = []
        for key, value in records:
            self._producer.produce(
                topic, value, key, partition, on_delivery=lambda error, _: errors.append(error)
            )
        while self._producer.flush(self._settings.connect_timeout):
            if self._stop.is_set():
                raise Stopping
            self.problem = f"Kafka is not taking writes to {topic}"
        self.problem = None
        if error := next(filter(None, errors), None):
            raise KafkaException(error)
