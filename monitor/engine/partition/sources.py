"""Who reports to a partition's namespaces, and who has stopped without saying so.

Silence alone proves nothing: Kafka may have been taking no writes. So a source becomes a suspect
only when another record is appended while it is overdue, and it then has `GRACE` to reconnect.
The canary is such a record, where there is no other traffic.
"""

from collections import OrderedDict
from collections.abc import Container, Iterable, Mapping
from itertools import chain, islice
from math import inf
from operator import attrgetter
from typing import Final, Literal, NamedTuple

from msgspec import Struct, msgpack

from monitor.engine.state.rows import often_changed
from monitor.model.event import Event
from monitor.model.text import quoted

OVERDUE: Final = 25.0  # a source sends a heartbeat every 10 s
GRACE: Final = 25.0
SILENCE: Final = 60.0  # the least that is reported, however busy the partition
LATELY: Final = 900.0  # how long an event stands for a producer that sends no heartbeats

_OWN_NAMESPACES: Final = "__rollwatch_"
_MOST_AWAITED_BYTES: Final = 16 * 2**20
_MOST_OTHERS: Final = 200
_MOST_LABELS: Final = 8
_LONGEST_LABEL: Final = 100

_KIND = attrgetter("source", "op")

Status = Literal["alive", "unannounced", "ended", "vanished"]
_Key = tuple[str, str | None]


@often_changed
class Source(Struct, array_like=True, gc=False):
    """A stored row: one process, in one namespace. Times are log time."""

    namespace: str
    name: str | None  # None stands for all the producers that give no name
    status: Status = "unannounced"
    heard: float = 0.0
    last_event: float | None = None
    has_read: bool = False
    has_written: bool = False
    digest_key: str | None = None  # a fingerprint of it
    labels: dict[str, str] | None = None
    due: float | None = None  # when a suspect is given up

    def is_reporting(self, now: float) -> bool:
        return self.status == "alive" or (
            self.status == "unannounced" and now - self.heard < LATELY
        )


class Vanished(NamedTuple):
    time: float
    namespace: str
    source: str
    reason: str


class Listing(NamedTuple):
    now: float
    sources: list[Source]


class Sources:
    """Apart from the namespaces' own state, so that heartbeats keep none of it in memory."""

    __slots__ = (
        *("_alive", "_suspects", "_others", "_awaited_bytes", "_changed", "_stored", "next_due"),
    )

    def __init__(self, rows: Mapping[bytes, bytes]) -> None:
        # Each is in the order in which its sources fall due, or are dropped for room.
        self._alive: OrderedDict[_Key, Source] = OrderedDict()
        self._suspects: OrderedDict[_Key, Source] = OrderedDict()
        self._others: OrderedDict[_Key, Source] = OrderedDict()  # only shown, never awaited
        self._awaited_bytes = 0
        self._changed: dict[_Key, Source | None] = {}
        self._stored: set[_Key] = set()
        self.next_due = inf
        sources = [msgpack.decode(row, type=Source) for row in rows.values()]
        for source in sorted(sources, key=lambda each: (each.due or 0, each.heard)):
            self._stored.add(key := (source.namespace, source.name))
            self._file(key, source)
        self._changed.clear()
        self._plan()

    def arrive(self, groups: list[list[Event]], now: float) -> list[list[Event]]:
        """Takes what was appended at one time, by namespace, and drops the presences."""
        kept = []
        for group in groups:
            ops, names = {each.op for each in group}, {each.source for each in group}
            if "presence" in ops:
                self._follow(group, now)
                group = [each for each in group if each.op != "presence"]
            elif len(names) > 1 or _is_an_acceptance(group[0]):
                # One event of each source and op says it all.
                self._follow(dict(zip(map(_KIND, group), group, strict=True)).values(), now)
            else:
                self._hear(group[0], ops, now)
            if group:
                kept.append(group)
        if groups:
            self._suspect_the_overdue(now)
        return kept

    def _follow(self, events: Iterable[Event], now: float) -> None:
        for event in events:
            if event.op == "presence":
                self._announce(event, now)
            elif not _is_an_acceptance(event):
                self._hear(event, (event.op,), now)

    def vanished(self, now: float) -> list[Vanished]:
        """Each once, with the time at which it was due."""
        found = []
        while self.next_due <= now:
            key = next(iter(self._suspects))
            source = self._take(key)
            name = source.name or ""
            reason = (
                f"the process {quoted(name)} stopped reporting without saying that it had ended, "
                "and its last events may be lost"
            )
            found.append(Vanished(self.next_due, source.namespace, name, reason))
            source.status, source.due = "vanished", None
            self._file(key, source)
            self._plan()
        return sorted(found)

    def listing(self, now: float) -> Listing:
        sources = chain(self._alive.values(), self._suspects.values(), self._others.values())
        return Listing(now, [each for each in sources if _is_a_users(each)])

    def reporting(self, now: float) -> int:
        """A source counts once for each namespace."""
        others = (each for each in self._others.values() if _is_a_users(each))
        return len(self._alive) + len(self._suspects) + sum(s.is_reporting(now) for s in others)

    @property
    def size(self) -> int:
        """An estimate of the bytes held."""
        return self._awaited_bytes + 600 * len(self._others)

    def save(self, changes: dict[bytes, bytes | None]) -> None:
        for key, source in self._changed.items():
            if source is None:
                self._stored.discard(key)
            else:
                self._stored.add(key)
            changes[msgpack.encode(key)] = None if source is None else msgpack.encode(source)
        self._changed.clear()

    def _hear(self, event: Event, ops: Container[str], now: float) -> None:
        """Any event is a sign of life."""
        key = (event.namespace, event.source)
        if (source := self._alive.get(key)) is not None:
            self._alive.move_to_end(key)
            self._changed[key] = source
        elif (source := self._others.get(key)) is not None:
            self._others.move_to_end(key)
            self._changed[key], source.status = source, "unannounced"
        else:
            source = self._take(key)
            source.due = None
            if source.status != "alive":
                source.status = "unannounced"
            self._file(key, source)
        source.heard = source.last_event = now
        source.has_read |= "read" in ops
        source.has_written |= "write" in ops

    def _announce(self, event: Event, now: float) -> None:
        key = (event.namespace, event.source)
        source = self._take(key)
        source.heard, source.due = now, None
        source.digest_key = event.digest or source.digest_key
        if event.labels:
            labels = islice(event.labels.items(), _MOST_LABELS)
            source.labels = {name[:_LONGEST_LABEL]: text[:_LONGEST_LABEL] for name, text in labels}
        if event.status == "end":
            source.status = "ended"
        else:
            has_room = self._awaited_bytes < _MOST_AWAITED_BYTES
            source.status = "alive" if has_room else "unannounced"
        self._file(key, source)

    def _suspect_the_overdue(self, now: float) -> None:
        alive = self._alive
        while alive and next(iter(alive.values())).heard + OVERDUE <= now:
            key, source = alive.popitem(last=False)
            source.due = max(now + GRACE, source.heard + SILENCE)
            self._suspects[key] = self._changed[key] = source
        if self._suspects or self.next_due != inf:
            self._plan()

    def _plan(self) -> None:
        first = next(iter(self._suspects.values()), None)
        self.next_due = inf if first is None or first.due is None else first.due

    def _take(self, key: _Key) -> Source:
        """Out of its queue, to be changed and filed again."""
        source = self._others.pop(key, None)
        if source is not None:
            return source
        source = self._alive.pop(key, None) or self._suspects.pop(key, None)
        if source is None:
            return Source(*key)
        self._awaited_bytes -= _size(source)
        return source

    def _file(self, key: _Key, source: Source) -> None:
        self._changed[key] = source
        if source.status == "alive":
            (self._alive if source.due is None else self._suspects)[key] = source
            self._awaited_bytes += _size(source)
            return
        self._others[key] = source
        if len(self._others) > _MOST_OTHERS:
            oldest, _ = self._others.popitem(last=False)
            if oldest in self._stored:
                self._changed[oldest] = None
            else:
                del self._changed[oldest]


def _is_an_acceptance(event: Event) -> bool:
    """A person has accepted a leftover, which is no sign of an agent."""
    return event.source is None and "accepted_by" in (event.labels or ())


def _is_a_users(source: Source) -> bool:
    return not source.namespace.startswith(_OWN_NAMESPACES)


def _size(source: Source) -> int:
    labels = sum(200 + len(name) + len(text) for name, text in (source.labels or {}).items())
    names = source.namespace, source.name or "", source.digest_key or ""
    return 500 + sum(map(len, names)) + labels
