"""Holds each event for the reorder wait, then releases it with the lower ones of its namespace."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, islice
from operator import attrgetter
from typing import Final

from msgspec import Raw, Struct, msgpack

from monitor.engine.partition.stragglers import Checked, Stragglers
from monitor.engine.store.encoding import FINGERPRINT, encode_with_fingerprints
from monitor.engine.store.tables import encode
from monitor.model.event import Event


class Loss(Struct):
    """A record that could not be read. It keeps its place among those that could."""

    namespace: str
    reason: str


class Arrival(Struct, array_like=True, gc=False):
    """Events that came together. They wait packed, and ready to be saved."""

    due: float
    events: Raw
    note: set[int] | Loss | None  # a set has the places of the stragglers among the events


_ROW_BYTES: Final = 40_000
_ARRIVAL_BYTES: Final = 300
_EVENT_BYTES: Final = 500  # besides its text
_STRAGGLER_BYTES: Final = 800
_EARLY_ROW: Final = b"early"
_PLACES: Final = 1 << 24  # more events than can come together
_SIZE: Final = FINGERPRINT.size
_NAMESPACE, _SEQ = attrgetter("namespace"), attrgetter("seq")
_decode_row = msgpack.Decoder(list[Arrival]).decode
_unpack = msgpack.Decoder(list[Event]).decode


class Reorderer:
    """Arrivals are numbered, and a stored row is named by the number of its first. An event's
    ticket is its arrival's number and its place there, in one number."""

    __slots__ = (
        *("queue", "count", "size", "_fingerprints", "_copies", "copies_size", "_arrived"),
        *("_saved", "_tops", "_rows", "_saved_early", "stragglers"),
    )

    def __init__(self, rows: Mapping[bytes, bytes], released: int) -> None:
        self.queue: deque[Arrival] = deque()
        self.count = 0
        self.size = 0  # estimated bytes
        self._fingerprints: deque[bytes] = deque()  # of each arrival's events
        self._copies: dict[int, list[list[Event]]] = {}  # by arrival, while there is room
        self.copies_size = 0
        self._arrived = self._saved = released
        self._tops: dict[str, int] = {}
        self._rows: deque[tuple[bytes, int]] = deque()  # with the number after its last arrival
        self._saved_early = _EARLY_ROW in rows
        gone = msgpack.decode(rows[_EARLY_ROW], type=set[int]) if self._saved_early else set()
        self.stragglers = Stragglers(sorted(gone))
        for name in sorted(rows.keys() - {_EARLY_ROW}):
            number, arrivals = int.from_bytes(name), _decode_row(rows[name])
            self._saved = number + len(arrivals)
            self._rows.append((name, self._saved))
            for arrival in arrivals[max(released - number, 0) :]:
                events = _unpack(arrival.events)
                self._find_stragglers(events)
                first = self._arrived * _PLACES
                places = arrival.note if isinstance(arrival.note, set) else ()
                streaks = [range(at, at + 1) for at in places if first + at not in gone]
                self._enqueue(arrival, events, encode_with_fingerprints(events)[1], streaks)

    @property
    def released(self) -> int:
        return self._arrived - len(self.queue)

    def hold(self, groups: list[list[Event]], due: float) -> None:
        """Takes what `by_namespace` gives, and sorts each group."""
        events: list[Event] = []
        streaks: list[range] = []
        for group in groups:
            streaks += self._sort(group, len(events))
            events += group
        packed, fingerprints = encode_with_fingerprints(events)
        self._copies[self._arrived] = groups
        self.copies_size += len(packed) + _EVENT_BYTES * len(events)
        arrival = Arrival(due, Raw(packed), set().union(*streaks) if streaks else None)
        self._enqueue(arrival, events, fingerprints, streaks)

    def drop_copies(self) -> None:
        self._copies, self.copies_size = {}, 0

    def hold_loss(self, loss: Loss, due: float) -> None:
        self._enqueue(Arrival(due, Raw(encode([])), loss), [], b"", ())

    def held(self) -> Iterator[tuple[list[list[Event]], float]]:
        return ((by_namespace(_unpack(arrival.events)), arrival.due) for arrival in self.queue)

    def release(self) -> Iterator[Checked] | Loss:
        """The oldest arrival, each event after those of its namespace with a lower `seq`."""
        groups, arrival = self._copies.pop(self.released, None), self.queue.popleft()
        fingerprints, note = self._fingerprints.popleft(), arrival.note
        self.count -= (count := len(fingerprints) // _SIZE)
        self.size -= _size(arrival)
        if isinstance(note, Loss):
            return note
        if groups:
            self.copies_size -= len(arrival.events) + _EVENT_BYTES * count
        else:
            groups = [list(group) for _, group in groupby(_unpack(arrival.events), _NAMESPACE)]
        return self._in_turn(
            groups, fingerprints, sorted(note or ()), (self.released - 1) * _PLACES
        )

    def _in_turn(
        self, groups: list[list[Event]], fingerprints: bytes, places: list[int], first: int
    ) -> Iterator[Checked]:
        start, stragglers = 0, self.stragglers
        for group in groups:
            stragglers.prefetch(group)
            end = start + len(group)
            checked = group, fingerprints[start * _SIZE : end * _SIZE]
            own = places and places[bisect_left(places, start) : bisect_left(places, end)]
            if own or group[0].namespace in stragglers.heaps:
                checked = stragglers.merge(*checked, first + start, {at - start for at in own})
            if checked[0]:
                yield checked
            start = end

    def save(self, changes: dict[bytes, bytes | None]) -> None:
        released = self.released
        if (early := self.stragglers.early(released * _PLACES)) or self._saved_early:
            changes[_EARLY_ROW] = encode(early) if early else None
            self._saved_early = bool(early)
        while self._rows and self._rows[0][1] <= released:
            changes[self._rows.popleft()[0]] = None
        first = max(self._saved, released)
        unsaved = list(islice(reversed(self.queue), self._arrived - first))[::-1]
        per_row = max(_ROW_BYTES * len(self.queue) // (self.size or 1), 1)
        for start in range(0, len(unsaved), per_row):
            arrivals, name = unsaved[start : start + per_row], (first + start).to_bytes(8)
            changes[name] = encode(arrivals)
            self._rows.append((name, first + start + len(arrivals)))
        self._saved = self._arrived
        if len(self._tops) > 2 * self.count:
            held = {event.namespace for each in self.queue for event in _unpack(each.events)}
            self._tops = {name: top for name, top in self._tops.items() if name in held}

    def _sort(self, group: list[Event], start: int) -> list[range]:
        """As it would be released. Returns the places of its stragglers, counted from `start`."""
        if None in [event.seq for event in group]:
            return [range(start + at, start + at + 1) for at in self._find_stragglers(group)]
        group.sort(key=_SEQ)
        name, lowest, highest = group[0].namespace, _SEQ(group[0]), _SEQ(group[-1])
        top = self._tops.get(name, lowest)
        self._tops[name] = max(top, highest)
        return [range(start, start + bisect_left(group, top, key=_SEQ))] if lowest < top else []

    def _find_stragglers(self, events: list[Event]) -> set[int]:
        tops, places = self._tops, set()
        for place, event in enumerate(events):
            seq = event.seq
            if seq is not None:
                if seq < tops.get(event.namespace, seq):
                    places.add(place)
                else:
                    tops[event.namespace] = seq
        return places

    def _enqueue(
        self, arrival: Arrival, events: list[Event], fingerprints: bytes, streaks: Iterable[range]
    ) -> None:
        self._fingerprints.append(fingerprints)
        for places in streaks:
            self.stragglers.add(events, fingerprints, places, self._arrived * _PLACES)
        self.queue.append(arrival)
        self._arrived += 1
        self.count += len(events)
        self.size += _size(arrival)


def by_namespace(events: Iterable[Event]) -> list[list[Event]]:
    """Namespaces are judged apart, and a run of one's events costs less than the same singly."""
    groups: defaultdict[str, list[Event]] = defaultdict(list)
    for event in events:
        groups[event.namespace].append(event)
    return list(groups.values())


def _size(arrival: Arrival) -> int:
    stragglers = len(arrival.note) if isinstance(arrival.note, set) else 0
    return _ARRIVAL_BYTES + len(arrival.events) + stragglers * _STRAGGLER_BYTES
