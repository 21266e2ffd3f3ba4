"""Who reports to a partition's namespaces, how far, and who has stopped without saying so.

Silence alone proves nothing: Kafka may have been taking no writes. So a source becomes a suspect
only when another record is appended while it is overdue, and it then has `GRACE` to reconnect.
The canary is such a record, where there is no other traffic.
"""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import chain, islice
from math import inf
from typing import Final, NamedTuple

from msgspec import msgpack

from monitor.engine.partition.clocks import Clocks
from monitor.engine.partition.stored import Clock, Source
from monitor.engine.state.stamps import MICROS
from monitor.model.event import Event
from monitor.model.text import quoted

OVERDUE: Final = 25.0  # a source sends a heartbeat every 10 s
GRACE: Final = 25.0
SILENCE: Final = 75.0  # the least that is reported: a minute's stall, and time to reconnect

_OWN_NAMESPACES: Final = "__rollwatch_"
_MOST_AWAITED_BYTES: Final = 16 * 2**20
_MOST_OTHERS: Final = 200
_MOST_VANISHED: Final = 1000
_ROW_BYTES: Final = 600
_MOST_LABELS: Final = 8
_LONGEST_LABEL: Final = 100


_Key = tuple[str, str | None]


class Vanished(NamedTuple):
    time: float
    namespace: str
    source: str
    reason: str


class Listing(NamedTuple):
    now: float
    sources: list[Source]
    clocks: Mapping[str, Clock]


class Sources:
    """Apart from the namespaces' own state, so that heartbeats keep none of it in memory."""

    __slots__ = (
        *("_alive", "_suspects", "_others", "_awaited_bytes", "_changed", "_stored", "next_due"),
        *("clocks", "_attending", "_unvouched", "_watermarks", "_vanished"),
    )

    def __init__(self, rows: Mapping[bytes, bytes], clocks: Clocks) -> None:
        self.clocks = clocks
        # Each is in the order in which its sources fall due, or are dropped for room.
        self._alive: OrderedDict[_Key, Source] = OrderedDict()
        self._suspects: OrderedDict[_Key, Source] = OrderedDict()
        self._others: OrderedDict[_Key, Source] = OrderedDict()  # only shown, never awaited
        self._vanished: OrderedDict[_Key, Source] = OrderedDict()  # apart, so that they stay shown
        # By namespace, the live sources that report their progress, and those that do not.
        self._attending: dict[str, set[str | None]] = {}
        self._unvouched: dict[str, set[str | None]] = {}
        self._watermarks: dict[str, float] = {}  # as last worked out; they seldom fall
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

    def arrive(
        self, group: list[Event], now: float, appended: float | None
    ) -> tuple[list[Event], bool]:
        """Takes what was appended to one namespace at one time, which is `appended` by the broker.

        Returns the events without the presences and with their clocks corrected, and whether all
        came from sources that report their progress.
        """
        ops, farewells = {event.op for event in group}, []
        if "presence" in ops:
            last = _last_of_each_source(group)
            for event in group:
                if event.status == "end" and last[event.source] is event:
                    farewells.append(event)
                elif event.op == "presence":
                    self._announce(event, now, appended)
            group = [event for event in group if event.op != "presence"]
        is_vouched, micros, clocks = True, self._broker_time(appended), self.clocks
        # The last event of each source says nearly all.
        for name, event in _last_of_each_source(group).items():
            if name is None and all(e.source is not None or _is_an_acceptance(e) for e in group):
                continue
            source = self._hear(event, now, appended)
            if not source.has_read and "read" in ops:
                source.has_read = any(e.op == "read" and e.source == name for e in group)
            if not source.has_written and "write" in ops:
                source.has_written = any(e.op == "write" and e.source == name for e in group)
            if name is None:
                is_vouched = False
                continue
            clock = clocks.of(name, now)
            is_vouched &= clock.watermark is not None
            if micros is not None and event.seq is not None and not event.exact:
                if clock.watermark and clock.has_gone_back(event.seq):
                    # All waits until its next heartbeats have shown where the event belongs.
                    stamped = now - (micros - clock.corrected(event.seq, now)) / MICROS
                    clock.watermark = max(min(clock.watermark, stamped), 1.0)
                    self._watermarks.clear()
                clocks.measure(clock, event.seq, micros, now)
            if clock.epochs:
                for each in group:
                    if each.source == name:
                        clock.correct(each, now)
        for event in farewells:
            self._announce(event, now, appended)
        return group, is_vouched

    def watermark(self, namespace: str, enough: float) -> float:
        """The time before which all live sources have reported all that they did here.

        A lower bound may be given, if that is `enough`.
        """
        if (names := self._attending.get(namespace)) is None:
            return inf
        if (lowest := self._watermarks.get(namespace, -inf)) < enough:
            clocks = (self.clocks.known.get(name or "") for name in names)
            watermarks = (each.watermark for each in clocks if each and each.watermark is not None)
            lowest = self._watermarks[namespace] = min(watermarks, default=inf)
        return lowest

    def behind(self, namespace: str, time: float) -> set[str]:
        """The live sources that have yet to report all that they did here before that time."""
        clocks = (self.clocks.known.get(name or "") for name in self._attending.get(namespace, ()))
        return {c.source for c in clocks if c and c.watermark is not None and c.watermark < time}

    def has_unvouched(self, namespace: str) -> bool:
        """Whether a live source says nothing of its progress."""
        return namespace in self._unvouched

    def has_silent_writer(self, namespace: str, since: float, besides: str | None) -> bool:
        """Whether a source that reports no progress may have written, and not been heard since."""
        others = (each for each in self._others.values() if each.namespace == namespace)
        writers = {s.name: s.heard for s in others if s.has_written and s.is_reporting(since)}
        writers |= dict.fromkeys(self._unvouched.get(namespace, ()), -inf)
        writers.pop(besides, None)
        clocks = self.clocks.known
        return any(
            (clocks[name].heard if name is not None and name in clocks else heard) < since
            for name, heard in writers.items()
        )

    def _reports_progress(self, name: str | None) -> bool:
        clock = self.clocks.known.get(name or "")
        return clock is not None and clock.watermark is not None

    def _broker_time(self, appended: float | None) -> int | None:
        return None if appended is None else self.clocks.broker_time(appended)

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
        queues = self._alive, self._suspects, self._others, self._vanished
        sources = chain(*map(OrderedDict.values, queues))
        return Listing(now, [each for each in sources if _is_a_users(each)], self.clocks.known)

    def reporting(self, now: float) -> int:
        """A source counts once for each namespace."""
        others = (each for each in self._others.values() if _is_a_users(each))
        return len(self._alive) + len(self._suspects) + sum(s.is_reporting(now) for s in others)

    @property
    def size(self) -> int:
        """An estimate of the bytes held."""
        shown = len(self._others) + len(self._vanished)
        return self._awaited_bytes + _ROW_BYTES * (shown + len(self.clocks.known))

    def save(self, changes: dict[bytes, bytes | None]) -> None:
        for key, source in self._changed.items():
            if source is None:
                self._stored.discard(key)
            else:
                self._stored.add(key)
            changes[msgpack.encode(key)] = None if source is None else msgpack.encode(source)
        self._changed.clear()

    def _hear(self, event: Event, now: float, appended: float | None) -> Source:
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
        source.heard_at = source.last_event_at = appended
        return source

    def _announce(self, event: Event, now: float, appended: float | None) -> None:
        key = (event.namespace, event.source)
        source = self._take(key)
        if event.seq is not None:
            clock = self.clocks.of(event.source or "", now)
            self.clocks.note_progress(clock, event, self._broker_time(appended), now)
        source.heard, source.heard_at, source.due = now, appended, None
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

    def suspect_the_overdue(self, now: float) -> None:
        """Call it when a record has been appended."""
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
        source = self._others.pop(key, None) or self._vanished.pop(key, None)
        if source is not None:
            return source
        source = self._alive.pop(key, None) or self._suspects.pop(key, None)
        if source is None:
            return Source(*key)
        self._awaited_bytes -= _size(source)
        for index in (self._attending, self._unvouched):
            if source.name in (names := index.get(source.namespace, set())):
                names.remove(source.name)
                if not names:
                    del index[source.namespace]
        if source.namespace not in self._attending:
            self._watermarks.pop(source.namespace, None)
        return source

    def _file(self, key: _Key, source: Source) -> None:
        self._changed[key] = source
        if source.status == "alive":
            (self._alive if source.due is None else self._suspects)[key] = source
            self._awaited_bytes += _size(source)
            index = self._attending if self._reports_progress(source.name) else self._unvouched
            index.setdefault(source.namespace, set()).add(source.name)
            if index is self._attending and source.namespace in self._watermarks:
                own = self.clocks.known[source.name or ""].watermark or 0.0
                self._watermarks[source.namespace] = min(self._watermarks[source.namespace], own)
            return
        is_vanished = source.status == "vanished"
        shown = self._vanished if is_vanished else self._others
        shown[key] = source
        if len(shown) > (_MOST_VANISHED if is_vanished else _MOST_OTHERS):
            oldest, _ = shown.popitem(last=False)
            if oldest in self._stored:
                self._changed[oldest] = None
            else:
                del self._changed[oldest]


def _last_of_each_source(events: list[Event]) -> dict[str | None, Event]:
    return {event.source: event for event in events}


def _is_an_acceptance(event: Event) -> bool:
    """A person has accepted a leftover, which is no sign of an agent."""
    return event.source is None and "accepted_by" in (event.labels or ())


def _is_a_users(source: Source) -> bool:
    return not source.namespace.startswith(_OWN_NAMESPACES)


def _size(source: Source) -> int:
    labels = sum(200 + len(name) + len(text) for name, text in (source.labels or {}).items())
    names = source.namespace, source.name or "", source.digest_key or ""
    return 500 + sum(map(len, names)) + labels
