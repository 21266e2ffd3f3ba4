"""Reads a topic without joining a consumer group or committing an offset."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicPartition,
)

from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.clients import (
    Config,
    ConnectionWatch,
    consumer_config,
    kafka_client,
    kafka_reason,
)
from monitor.transport.topics import connect_admin, describe_topic, ensure_topics, wait_for_metadata

Offsets = dict[int, int]  # by partition
UNCOMMITTED: Config = {"isolation.level": "read_uncommitted"}

_BATCH = 500  # reading in batches of 1,000 takes a tenth to a third more CPU time
_PROBE_INTERVAL = 2.0
_PROBE_TIMEOUT = 4.0
_MISSING_FOR = 10.0  # a broker that is starting may not know of a topic yet
_FATAL = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError._UNKNOWN_TOPIC,
)


class NoSuchTopic(UserError):
    """Kafka answered, and has no topic of that name."""


class TopicReader:
    """Reads ranges of offsets. It is for one thread, and every failure is a UserError.

    Making one connects. It sees only records whose transaction committed, unless `config`, which
    adds to the consumer's, is UNCOMMITTED.
    """

    def __init__(self, settings: Settings, topic: str, config: Config | None = None) -> None:
        self._settings, self._topic = settings, topic
        self._watch = ConnectionWatch(settings)
        required = {
            "group.id": f"{settings.group}-reader",  # the client needs one, but never joins it
            "enable.partition.eof": True,
            "error_cb": self._watch,
            **(config or {}),
        }
        self._consumer = kafka_client(Consumer, settings, consumer_config(settings, required))
        try:
            self.partitions = self._list_partitions()
            self._prepare()
        except BaseException:
            self.close()
            raise

    def _list_partitions(self) -> list[int]:
        name = self._topic
        topic = wait_for_metadata(self._consumer, self._settings, self._watch, name).topics[name]
        if topic.error is None:
            return sorted(topic.partitions)
        if topic.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise NoSuchTopic(f"there is no topic {name}")
        raise self._failure(topic.error)

    def _prepare(self) -> None:
        """A subclass asks Kafka its first questions here, so that a failure closes the reader."""

    def offsets(self, when: int, partitions: Iterable[int] | None = None) -> Offsets:
        """`when` is OFFSET_BEGINNING, OFFSET_END or epoch milliseconds.

        For a time, each offset is that of the first record from then on, or negative if none is.
        """
        numbers = self.partitions if partitions is None else partitions
        asked = [TopicPartition(self._topic, number, when) for number in numbers]
        try:
            # AdminClient.list_offsets is avoided, since it can crash the process on a timeout.
            found = self._consumer.offsets_for_times(asked, self._settings.connect_timeout)
        except KafkaException as error:
            raise self._failure(error) from None
        if refusal := next((each.error for each in found if each.error), None):
            raise self._failure(refusal)
        return {each.partition: each.offset for each in found}

    def read(self, starts: Offsets, ends: Offsets) -> Iterator[Message]:
        """Yields each partition's records from its start up to, but not including, its end."""
        left = {number for number, start in starts.items() if start < ends[number]}
        self._assign({number: starts[number] for number in left})
        heard_at = time.monotonic()
        while left:
            if not (messages := self._fetch(0.25)):
                if time.monotonic() - heard_at > 3 * self._settings.connect_timeout:
                    raise self._failure(KafkaError(KafkaError._TIMED_OUT))
                continue
            for message in messages:
                number, error = message.partition() or 0, message.error()
                if error is not None and error.code() != KafkaError._PARTITION_EOF:
                    raise self._failure(error)
                offset = message.offset() or 0
                if number in left and error is None and offset < ends[number]:
                    yield message
                if number in left and offset + (error is None) >= ends[number]:
                    left.remove(number)
                    self._consumer.incremental_unassign([TopicPartition(self._topic, number)])
            heard_at = time.monotonic()

    def _assign(self, starts: Offsets) -> None:
        self._consumer.assign([TopicPartition(self._topic, *each) for each in starts.items()])

    def _fetch(self, timeout: float) -> Sequence[Message]:
        """Waits only for the first message. Each is a record, an error or a partition's end."""
        first = self._consumer.poll(timeout)
        return () if first is None else (first, *self._consumer.consume(_BATCH, 0))

    def _failure(self, cause: str | KafkaError | KafkaException) -> UserError:
        reason = cause if isinstance(cause, str) else kafka_reason(self._settings, cause)
        return UserError(f"cannot read the topic {self._topic}: {reason}")

    def close(self) -> None:
        self._consumer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class TopicTail(TopicReader):
    """Goes on reading a topic as it grows, from its end unless `from_start` is set.

    Making one creates the topic if it is missing. To a consumer, a frozen broker and a replaced
    topic look like a quiet topic, so this also asks about the topic every few seconds.
    """

    def __init__(self, settings: Settings, topic: str, from_start: bool = False) -> None:
        self.problem: str | None = None  # why nothing can be read just now; it clears by itself
        self._from_start = from_start
        self._missing_since: float | None = None
        ensure_topics(settings, topic)
        self._admin, _ = connect_admin(settings)
        super().__init__(settings, topic, {"auto.offset.reset": "earliest"})

    def _prepare(self) -> None:
        try:
            self._id = describe_topic(self._admin, self._topic, self._settings.connect_timeout).id
        except KafkaException as error:
            raise self._watch.unreachable(error) from None
        beginning = dict.fromkeys(self.partitions, OFFSET_BEGINNING)
        self._assign(beginning if self._from_start else self.offsets(OFFSET_END))
        self._behind = set(self.partitions)
        self._probed_at = time.monotonic()

    @property
    def caught_up(self) -> bool:
        """Whether, as of the last poll, Kafka was there and had nothing more."""
        return not self._behind and self.problem is None

    def records(self, timeout: float = 0.5) -> list[Message]:
        """Waits only for the first record, or for a few seconds while Kafka does not answer.

        Raises UserError if the topic is forbidden, gone or changed. Then make a new reader.
        """
        if time.monotonic() - self._probed_at > _PROBE_INTERVAL:
            self.probe()
        return [message for message in self._fetch(timeout) if self._is_record(message)]

    def probe(self, timeout: float = _PROBE_TIMEOUT) -> bool:
        """Whether the topic can be read now. Raises UserError as `records` does."""
        missing_since, self._missing_since = self._missing_since, None
        try:
            now = describe_topic(self._admin, self._topic, timeout)
        except KafkaException as error:
            if error.args[0].code() not in _FATAL:
                self.problem = str(self._watch.unreachable(error))
                return False
            self._missing_since = missing_since or time.monotonic()
            self.problem = str(failure := self._failure(error))
            if time.monotonic() - self._missing_since > _MISSING_FOR:
                raise failure from None
            return False
        finally:
            self._admin.poll(0)  # its errors would pile up otherwise
            self._probed_at = time.monotonic()
        if now.id != self._id:
            raise self._failure("it was deleted and made again")
        if now.partitions != (known := len(self.partitions)):
            raise self._failure(f"it went from {known} to {now.partitions} partitions")
        self._watch.cause = None
        self.problem = None if now.has_leaders else str(self._failure("it has no leader"))
        return self.problem is None

    def _is_record(self, message: Message) -> bool:
        partition = message.partition() or 0
        if (error := message.error()) is None:
            self._behind.add(partition)
        elif error.code() == KafkaError._PARTITION_EOF:
            self._behind.discard(partition)
        elif error.code() in _FATAL or error.fatal():
            raise self._failure(error)
        return error is None


def every_record(settings: Settings, topic: str) -> Iterator[Message]:
    """Yields all that the topic holds now, after creating it if need be. Raises UserError."""
    with TopicTail(settings, topic, from_start=True) as tail:
        while not tail.caught_up:
            yield from tail.records(0.1)
            if tail.problem:
                raise UserError(tail.problem)
