"""Who is reporting: the workers write it to a topic, and anyone reads it with Kafka alone.

The topic has a partition for each one of the events topic, and only its last record counts.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from threading import Thread
from typing import Final, Literal
from zlib import crc32

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    KafkaError,
    KafkaException,
    Message,
    Producer,
)
from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from monitor.engine.partition.sources import Listing
from monitor.engine.partition.stored import LATELY, Source
from monitor.errors import UserError
from monitor.model.text import quoted
from monitor.settings import Settings
from monitor.transport.clients import kafka_client, kafka_reason, producer_config
from monitor.transport.topic_reader import NoSuchTopic, TopicReader
from monitor.transport.topics import ensure_topics

log = logging.getLogger("rollwatch")

NOBODY: Final = "no agent is reporting, so nothing is being watched"

_INTERVAL: Final = 5.0
_STALE_AFTER: Final = 30.0
_RETRY_AFTER: Final = 30.0
_MOST_NAMESPACES: Final = 100  # for each partition
_MOST_SOURCES: Final = 100  # for each namespace
_MOST_REPORTERS: Final = 30_000  # for each partition
_WORTH_A_MENTION, _WORTH_A_WARNING = 0.1, 1.0  # seconds by which a clock is off
_LAGGING: Final = 5.0
_MOST_BYTES: Final = 500_000
_AN_HOUR: Final = {"retention.ms": "3600000", "segment.ms": "3600000"}


class SourceEntry(Struct, frozen=True):
    name: str | None  # None stands for all the producers that give no name
    status: Literal["alive", "unannounced", "quiet", "ended", "vanished"]
    last_heard: float  # epoch seconds
    last_event: float | None
    labels: dict[str, str] = {}
    clock_ahead: float | None = None  # seconds, against the broker's; None if it is not measured
    behind: float | None = None  # seconds of its events that are missing; None if it does not say

    @property
    def is_reporting(self) -> bool:
        return self.status in ("alive", "unannounced")

    @property
    def clock(self) -> str | None:
        """Describes the clock's error, if that is large enough to mention."""
        if self.clock_ahead is None or abs(self.clock_ahead) < _WORTH_A_MENTION:
            return None
        return f"clock {_describe_offset(self.clock_ahead)}"


class NamespaceEntry(Struct, frozen=True):
    name: str
    last_event: float | None
    sources: list[SourceEntry]
    warnings: list[str] = []
    unlisted: int = 0  # sources that were left out for room


class Roster(Struct, frozen=True):
    namespaces: list[NamespaceEntry]  # those with warnings first, then by their last event
    unlisted: int = 0  # namespaces that were left out for room
    problem: str | None = None  # why it is unknown, or incomplete
    reporters: list[int] = []  # a short hash of the name of each source that is reporting

    @property
    def reporting(self) -> int:
        """How many sources are reporting, listed or not.

        One that uses several partitions counts once.
        """
        listed = (source for each in self.namespaces for source in each.sources)
        return len({*self.reporters, *(_hash(each.name) for each in listed if each.is_reporting)})

    @property
    def nobody(self) -> bool:
        return self.problem is None and not self.reporting


def roster_topic(settings: Settings) -> str:
    return f"{settings.events_topic}-roster"


def summarise(listing: Listing, today: float) -> Roster:
    """Makes one partition's roster. `today` is the epoch time of the listing's log time."""
    namespaces: dict[str, list[Source]] = {}
    for source in listing.sources:
        namespaces.setdefault(source.namespace, []).append(source)
    entries = [_namespace(sources, listing, today) for sources in namespaces.values()]
    entries.sort(key=_trouble_first)
    shown: list[NamespaceEntry] = []
    room = _MOST_BYTES
    for entry in entries[:_MOST_NAMESPACES]:
        if len(json.encode(entry)) > _MOST_BYTES // 10:
            entry = _with_at_most(entry, 5)
        if (room := room - len(json.encode(entry))) < 0:
            break
        shown.append(entry)
    reporters = {_hash(each.name) for each in listing.sources if each.is_reporting(listing.now)}
    return Roster(shown, len(entries) - len(shown), reporters=sorted(reporters)[:_MOST_REPORTERS])


def _hash(name: str | None) -> int:
    return crc32((name or "").encode())


def _trouble_first(entry: NamespaceEntry) -> tuple[bool, bool, bool, float, str]:
    has_lost_one = any(each.startswith(("vanished", "behind")) for each in entry.warnings)
    is_reporting = any(each.is_reporting for each in entry.sources)
    age = -(entry.last_event or 0)
    return not has_lost_one, not entry.warnings, not is_reporting, age, entry.name


def _namespace(sources: list[Source], listing: Listing, today: float) -> NamespaceEntry:
    def rank(each: SourceEntry) -> tuple[bool, bool, bool, float]:
        is_lagging = (each.behind or 0) >= _LAGGING
        is_gone = each.status == "vanished" and today - each.last_heard < LATELY
        return not is_gone, not is_lagging, not each.is_reporting, -(each.last_event or 0)

    entries = sorted((_entry(each, listing, today) for each in sources), key=rank)
    last = max((each.last_event for each in entries if each.last_event), default=None)
    warnings = [*_warnings(sources, listing.now), *_warnings_of_time(entries)]
    return _with_at_most(
        NamespaceEntry(sources[0].namespace, last, entries, warnings), _MOST_SOURCES
    )


def _with_at_most(entry: NamespaceEntry, most: int) -> NamespaceEntry:
    unlisted = entry.unlisted + len(entry.sources[most:])
    return replace(entry, sources=entry.sources[:most], unlisted=unlisted)


def _entry(source: Source, listing: Listing, today: float) -> SourceEntry:
    now, clock = listing.now, listing.clocks.get(source.name or "")
    is_quiet = source.status == "unannounced" and not source.is_reporting(now)
    last_event = None if source.last_event is None else source.last_event - now + today
    watermark = clock.watermark if clock and source.status == "alive" else None
    return SourceEntry(
        source.name,
        "quiet" if is_quiet else source.status,
        source.heard_at or source.heard - now + today,
        source.last_event_at or last_event,
        source.labels or {},
        round(clock.ahead, 3) if clock and clock.is_measured else None,
        None if watermark is None else round(max(now - watermark, 0), 1),
    )


def _describe_offset(seconds: float) -> str:
    size = abs(seconds)
    amount = f"{size:.1f} s" if size < 120 else f"{size / 60:.0f} min"
    return f"{amount} {'ahead' if seconds > 0 else 'behind'}"


def _warnings_of_time(sources: list[SourceEntry]) -> Iterator[str]:
    slowest = max(sources, key=lambda each: each.behind or 0)
    if (slowest.behind or 0) >= _LAGGING:
        yield (
            f"behind: the last {slowest.behind:.0f} s of {quoted(slowest.name or '')} have not "
            "arrived, and verdicts that they could change are waiting"
        )
    furthest = max(sources, key=lambda each: each.is_reporting * abs(each.clock_ahead or 0))
    if furthest.is_reporting and abs(ahead := furthest.clock_ahead or 0) >= _WORTH_A_WARNING:
        yield (
            f"clock: that of {quoted(furthest.name or '')} is {_describe_offset(ahead)}, by the "
            "broker's; this is corrected for"
        )


def _warnings(sources: list[Source], now: float) -> list[str]:
    warnings = []
    recent = [each for each in sources if now - each.heard < LATELY]
    if gone := [each.name or "" for each in recent if each.status == "vanished"]:
        more = f" and {len(gone) - 1} more" if len(gone) > 1 else ""
        warnings.append(f"vanished: {quoted(gone[-1])}{more} stopped without saying so")
    keys = {each.digest_key: each.name or "" for each in recent if each.digest_key}
    if len(keys) > 1:
        one, other, *_ = map(quoted, keys.values())
        warnings.append(
            f"two digest keys: {one} and {other} differ in ROLLWATCH_DIGEST_KEY or hash_keys, "
            "so a dirty read between them cannot be proven"
        )
    if any(each.has_written for each in sources) and not any(each.has_read for each in sources):
        warnings.append("writes but no reads: a dirty read here would not be seen")
    return warnings


class RosterPublisher:
    """Never blocks, and never stops a worker: the roster is only shown, and judges nothing."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        config = producer_config(settings, {"message.timeout.ms": 10_000})
        self._producer = kafka_client(Producer, settings, config)
        self._sent_at: dict[int, float] = {}
        self._has_topic = self._has_complained = False
        self._maker: Thread | None = None
        self._retry_at = 0.0

    def is_due(self, partition: int) -> bool:
        now = time.monotonic()
        if self._has_topic:
            return now - self._sent_at.get(partition, -_INTERVAL) >= _INTERVAL
        if now >= self._retry_at and not (self._maker and self._maker.is_alive()):
            self._retry_at = now + _RETRY_AFTER
            self._maker = Thread(target=self._make_topic, name="roster", daemon=True)
            self._maker.start()
        return False

    def send(self, partition: int, listing: Listing) -> None:
        self._sent_at[partition] = time.monotonic()
        record = json.encode(summarise(listing, time.time()))
        topic = roster_topic(self._settings)
        try:
            self._producer.poll(0)
            self._producer.produce(topic, record, partition=partition, on_delivery=self._delivered)
        except (KafkaException, BufferError) as error:
            self._fail(kafka_reason(self._settings, error))

    def close(self) -> None:
        with suppress(KafkaException):
            self._has_complained = True
            self._producer.purge(blocking=False)
            self._producer.poll(0)

    def _make_topic(self) -> None:
        settings = self._settings
        try:
            partitions = ensure_topics(settings, settings.events_topic)[settings.events_topic]
            ensure_topics(settings, roster_topic(settings), partitions=partitions, config=_AN_HOUR)
        except UserError as error:
            self._fail(str(error))
        else:
            self._has_topic = True

    def _delivered(self, error: KafkaError | None, _message: Message) -> None:
        if error is None:
            self._has_complained = False
        elif error.code() != KafkaError._MSG_TIMED_OUT:  # the worker reports an outage itself
            self._fail(kafka_reason(self._settings, error))

    def _fail(self, reason: str) -> None:
        self._has_topic = False
        if not self._has_complained:
            log.warning("cannot publish who is reporting: %s", reason)
        self._has_complained = True


def read_roster(settings: Settings) -> Roster:
    """Blocks. A failure becomes the roster's `problem`."""
    try:
        records = _last_records(settings)
    except UserError as error:
        return Roster([], problem=f"cannot tell who is reporting: {error}")
    parts = [part for part in map(_fresh_part, records) if part is not None]
    namespaces = [entry for part in parts for entry in part.namespaces]
    namespaces.sort(key=_trouble_first)
    reporters, problem = sorted({each for part in parts for each in part.reporters}), None
    if missing := len(records) - len(parts):
        problem = f"no worker says who is reporting to {missing} of {len(records)} partitions"
    return Roster(namespaces, sum(part.unlisted for part in parts), problem, reporters)


def _fresh_part(record: Message | None) -> Roster | None:
    if record is None or time.time() - record.timestamp()[1] / 1000 > _STALE_AFTER:
        return None
    try:
        return json.decode(record.value() or b"", type=Roster)
    except DecodeError:
        return None


def _last_records(settings: Settings) -> list[Message | None]:
    """The last record of each partition, or None where there is none."""
    topic = roster_topic(settings)
    try:
        with TopicReader(settings, topic, {"fetch.wait.max.ms": 10}) as reader:
            first, ends = reader.offsets(OFFSET_BEGINNING), reader.offsets(OFFSET_END)
            starts = {number: max(first[number], end - 1) for number, end in ends.items()}
            last = {record.partition(): record for record in reader.read(starts, ends)}
    except NoSuchTopic:
        raise UserError(f"no worker has made the topic {topic}") from None
    return [last.get(number) for number in ends]
