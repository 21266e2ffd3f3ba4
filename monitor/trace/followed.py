"""The events of the namespaces that damage has reached, read from Kafka and kept in memory."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from confluent_kafka import Message

from monitor.codec.avro import BadRecord, decode_events
from monitor.model.event import Event
from monitor.trace.event_log import EventLog
from monitor.trace.flows import Flow
from monitor.transport.topic_reader import Offsets
from monitor.transport.topics import partition_for

Period = tuple[float, float]
Read = Callable[[Offsets, Offsets], Iterator[Message]]


@dataclass
class Followed:
    """One namespace, from `since` to the end of its partition, unless it `is_cut`."""

    since: float
    offset: int  # the next to read
    events: list[Event] = field(default_factory=list)
    lives: dict[tuple[str | None, str | None], Period] = field(default_factory=dict)  # by branch
    earliest: float = math.inf
    flow: Flow | None = None  # None if events have come since it was judged
    has_holes: bool = False
    is_cut: bool = False


class FollowedNamespaces:
    """A namespace is cut at `max_events`, or when all together have `max_total`."""

    def __init__(self, max_events: int, max_total: int) -> None:
        self.by_name: dict[str, Followed] = {}
        self.version = 0  # goes up with each change
        self._max_events, self._max_total = max_events, max_total
        self._count = 0

    def follow(self, log: EventLog, wanted: Mapping[str, float], read: Read) -> None:
        """`wanted` says from when each namespace is needed. Others are left as they are."""
        for name, since in wanted.items():
            known = self.by_name.get(name)
            if known is None or since < known.since:
                self.drop(name)
                number = partition_for(name, len(log.partitions))
                self.by_name[name] = Followed(since, log.offsets_at(since)[number])
        self._catch_up(log, read)

    def drop(self, name: str) -> None:
        self.version += 1
        if followed := self.by_name.pop(name, None):
            self._count -= len(followed.events)

    def _catch_up(self, log: EventLog, read: Read) -> None:
        numbers = {
            name: partition_for(name, len(log.partitions))
            for name, followed in self.by_name.items()
            if not followed.is_cut
        }
        starts: Offsets = {}
        for name, number in numbers.items():
            followed = self.by_name[name]
            if followed.offset < log.first[number]:
                followed.offset, followed.has_holes = log.first[number], True
                self.version += 1
            starts[number] = min(starts.get(number, followed.offset), followed.offset)
        by_key = {name.encode(): self.by_name[name] for name in numbers}
        for message in read(starts, log.end):
            if (key := message.key()) is None or key in by_key:
                if cut := self._keep(message, by_key.get(key or b""), numbers):
                    del by_key[cut.encode()]
                if not by_key:
                    break
        for name, number in numbers.items():
            self.by_name[name].offset = log.end[number]

    def _keep(
        self, message: Message, keyed: Followed | None, numbers: dict[str, int]
    ) -> str | None:
        """Returns the name of the namespace, if it had to be cut."""
        offset, at = message.offset() or 0, message.timestamp()[1] / 1000
        if keyed is not None and offset < keyed.offset:
            return None
        try:
            events = decode_events(message.value())
        except BadRecord:
            if keyed is not None:
                keyed.has_holes = True
                self.version += 1
            return None
        if not events or numbers.get(name := events[0].namespace) != message.partition():
            return None
        followed = self.by_name[name]
        if offset < followed.offset or followed.is_cut:
            return None
        self.version += 1
        followed.events += events
        followed.offset, followed.flow = offset + 1, None
        followed.earliest = min(followed.earliest, at)
        self._count += len(events)
        for branch in {(event.run, event.branch) for event in events}:
            followed.lives[branch] = hull(followed.lives.get(branch), (at, at))
        followed.is_cut = len(followed.events) >= self._max_events or self._count >= self._max_total
        return name if followed.is_cut else None


def hull(one: Period | None, other: Period) -> Period:
    return other if one is None else (min(one[0], other[0]), max(one[1], other[1]))
