"""One destination's place among alerts and changes of state: a consumer group of its own."""

import time
from collections.abc import Callable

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
from monitor.incidents.log import CHANGE_KEY
from monitor.settings import Settings
from monitor.transport.clients import ConnectionWatch, consumer_config, kafka_client, kafka_reason
from monitor.transport.topics import TopicShape, connect_admin, describe_topic

_BATCH_RECORDS = 200
_BATCH_BYTES = 2**20
_PROBE_INTERVAL = 5.0


_Place = tuple[str, int]  # topic and partition


class TopicReplaced(UserError):
    """The topic was deleted, so none of its successor's records has been delivered yet."""


def group_name(settings: Settings, destination: str) -> str:
    return f"{settings.group}.relay.{destination}"


class GroupPosition:
    """Of several relays, the one that is given partition 0 reads every partition, and the others
    stand by: an incident's alerts must meet in one place to become one page. For one thread.

    Any method but `commit` can raise KafkaException or UserError, after which it is only good for
    closing.
    """

    def __init__(
        self, settings: Settings, name: str, backfill: float, on_expired: Callable[[int], None]
    ) -> None:
        self.term = 0  # goes up when whatever was read and not committed is to be read again
        self.active = False
        self.problem: str | None = "joining its consumer group"
        self._settings = settings
        self._backfill = backfill
        self._on_expired = on_expired
        self._uncommitted: dict[_Place, int] = {}
        self._behind: set[_Place] = set()
        self._changes: list[Message] = []
        self._page_log = (settings.page_log_topic, 0)
        self._page_log_offset: int | None = None
        self._admin, _ = connect_admin(settings)
        topics = [settings.alerts_topic, settings.page_log_topic]
        self._topic_ids = {name: self._describe(name).id for name in topics}
        self._probed_at = time.monotonic()
        self._watch = ConnectionWatch(settings)
        config = consumer_config(
            settings,
            {
                "group.id": group_name(settings, name),
                "group.protocol": "classic",
                "partition.assignment.strategy": "range",
                # How soon another relay, or this one restarted, takes over after a kill.
                "session.timeout.ms": settings.kafka_options.get("session.timeout.ms", 10_000),
                # Nothing is polled while a destination is down.
                "max.poll.interval.ms": 86_400_000,
                "queued.max.messages.kbytes": 8192,
                "enable.partition.eof": True,
                "error_cb": self._watch,
            },
        )
        self._consumer = kafka_client(Consumer, settings, config)
        self._consumer.subscribe(topics, on_assign=self._assigned, on_revoke=self._revoked)

    def read(self) -> list[Message]:
        """Waits a moment for the first record, and for no other."""
        term, size = self.term, 0
        messages: list[Message] = []
        while len(messages) < _BATCH_RECORDS and size < _BATCH_BYTES:
            message = self._consumer.poll(0 if messages else 0.25)
            if self.term != term:
                term, size, messages = self.term, 0, []
            if message is None:
                break
            if self._take(message):
                messages.append(message)
                size += len(message)
        # A change waits for the alerts before it, or it could resolve what is yet to be paged.
        if not self._behind and self._page_log_offset is not None:
            self._uncommitted[self._page_log] = self._page_log_offset
            messages += self._changes
            self._changes, self._page_log_offset = [], None
        if time.monotonic() - self._probed_at > _PROBE_INTERVAL:
            self._probe()
        return messages

    def _take(self, message: Message) -> bool:
        """Returns whether it is an alert."""
        if (error := message.error()) is not None and error.code() != KafkaError._PARTITION_EOF:
            self._probe()  # The probe may raise an error with a better reason.
            raise KafkaException(error)
        place = (message.topic() or "", message.partition() or 0)
        # The end is past the canaries' aborted records, which would otherwise look like lag.
        following = (message.offset() or 0) + (error is None)
        if place == self._page_log:
            self._page_log_offset = following
            if error is None and message.key() == CHANGE_KEY:
                self._changes.append(message)
            return False
        self._uncommitted[place] = following
        (self._behind.add if error is None else self._behind.discard)(place)
        return error is None

    def commit(self) -> None:
        """Call it once all that was read has been dealt with.

        A failed commit is made again later.
        """
        if not self._uncommitted:
            return
        try:
            self._commit(self._uncommitted)
        except KafkaException as error:
            self.problem = f"cannot commit: {kafka_reason(self._settings, error)}"
        else:
            self._uncommitted = {}

    def close(self) -> None:
        self._consumer.close()

    def _commit(self, offsets: dict[_Place, int]) -> None:
        """Commits each offset with its topic's id, since an offset can outlive its topic."""
        ids = self._topic_ids
        places = [
            TopicPartition(*place, offset, ids[place[0]]) for place, offset in offsets.items()
        ]
        self._consumer.commit(offsets=places, asynchronous=False)

    def _probe(self) -> None:
        """Asks about the topics, since `poll` cannot tell a dead broker or a new topic from
        silence.
        """
        self._probed_at = time.monotonic()
        for name, known in self._topic_ids.items():
            try:
                topic = self._describe(name)
            except KafkaException as error:
                if error.args[0].code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
                    raise TopicReplaced(f"the topic {name} is gone") from None
                self.problem = str(self._watch.unreachable(error))
                return
            if topic.id != known:
                raise TopicReplaced(f"the topic {name} was deleted and made again")
            if not topic.has_leaders:
                self.problem = f"the topic {name} has no leader"
                return
        if self.term:
            self.problem = None

    def _describe(self, name: str) -> TopicShape:
        self._admin.poll(0)  # Its errors would pile up otherwise.
        return describe_topic(self._admin, name, self._settings.connect_timeout)

    def _revoked(self, _consumer: Consumer, _partitions: list[TopicPartition]) -> None:
        self.term += 1
        self.active = False
        self._uncommitted, self._changes, self._page_log_offset = {}, [], None

    def _assigned(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self.term += 1
        # Otherwise a failure below would leave the client to choose the offsets.
        consumer.assign([])
        if (self._settings.alerts_topic, 0) in _offsets(partitions):
            starts = self._starts()
            consumer.assign(_listed(starts))
            self._behind = starts.keys() - {self._page_log}
            self.active = True
        self.problem = None

    def _starts(self) -> dict[_Place, int]:
        topic, timeout = self._settings.alerts_topic, self._settings.connect_timeout
        found = self._consumer.list_topics(topic, timeout).topics[topic]
        if found.error is not None:
            raise KafkaException(found.error)
        places = [*((topic, number) for number in found.partitions), self._page_log]

        def offsets_at(when: int) -> dict[_Place, int]:
            asked = _listed(dict.fromkeys(places, when))
            return _offsets(self._consumer.offsets_for_times(asked, timeout))

        first, end = offsets_at(OFFSET_BEGINNING), offsets_at(OFFSET_END)
        starts = {}
        for stored in self._consumer.committed(_listed(dict.fromkeys(places, 0)), timeout):
            place, offset = (stored.topic, stored.partition), stored.offset
            if stored.metadata and stored.metadata != self._topic_ids[stored.topic]:
                starts[place] = first[place]
            elif offset >= 0:
                if offset < first[place] and place != self._page_log:
                    self._on_expired(first[place] - offset)
                starts[place] = offset if first[place] <= offset <= end[place] else first[place]
        if len(starts) < len(places):
            since = round(max(time.time() - self._backfill, 0) * 1000)
            recent = {p: end[p] if at < 0 else at for p, at in offsets_at(since).items()}
            starts = recent | starts
        # They are committed at once, so that a new destination's start does not move with each
        # restart.
        self._commit(starts)
        return starts


def _listed(offsets: dict[_Place, int]) -> list[TopicPartition]:
    return [TopicPartition(*place, offset) for place, offset in offsets.items()]


def _offsets(listed: list[TopicPartition]) -> dict[_Place, int]:
    return {(each.topic, each.partition): each.offset for each in listed}
