"""The events of one namespace that wait to be judged, in the order of their stamps.

When an arrival's turn comes, its events go, and with them all that have a lower stamp, however
late those came. If the screen suspects the order, they go in rounds, in the order of their values.
If they show a value that no known source has left, they wait for its writer to turn up.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from math import inf
from operator import attrgetter
from typing import Final

from msgspec import Raw, msgpack
from msgspec.structs import replace

from monitor.engine.order.arrange import arrange, next_round
from monitor.engine.order.screen import Screen
from monitor.engine.order.strangers import shows_a_stranger
from monitor.engine.order.stretch import Past, by_stamp, stamps_of
from monitor.engine.partition.stored import LATELY, Arrival, Clock, Cursor, Loss, Row, Stamp
from monitor.engine.store.encoding import encode_with_fingerprints, fingerprint
from monitor.engine.store.tables import encode, row_name
from monitor.model.event import Event
from monitor.model.timing import Timing

_PATIENCE: Final = 3  # reorder waits with no round, which means that `seq` is not in microseconds
_ROW_BYTES: Final = 40_000
_ARRIVAL_BYTES: Final = 200
_NO_STAMP: Final = -(2**63)
_SEQ, _SOURCE = attrgetter("seq"), attrgetter("source")
_unpack = msgpack.Decoder(list[Event]).decode


class Turn:
    """Events that leave the buffer together."""

    def __init__(self, stamped: list[Event], fingerprints: bytes) -> None:
        self.stamped = stamped  # in the order of their stamps, for the ledger
        self.fingerprints = fingerprints
        self.arranged: list[Event] | None = None  # what to judge, if that is not just those


@dataclass(slots=True)
class Totals:
    """Of all buffers."""

    count: int = 0
    packed: int = 0  # bytes
    unpacked: int = 0  # events


class Buffer:
    def __init__(self, past: Past, timing: Timing, totals: Totals) -> None:
        self.name, self._past, self._timing, self._totals = past.namespace, past, timing, totals
        self.arrivals: deque[Arrival] = deque()
        self.cursor = Cursor()
        self.count = self.size = 0
        self.sources: set[str | None] = set()  # whose events it has held
        self.deaths: list[str] = []  # the vanished sources among its losses
        # The arrivals below this number have been looked ahead at, without those sources.
        self.foreseen = 0, frozenset[str]()
        self.rows: deque[tuple[int, int]] = deque()  # each with the number after its last arrival
        self._saved = self._unpacked_at = 0  # numbers of arrivals
        self._top: Stamp = -inf  # the highest stamp of the arrivals that are ripe
        self._highest: Stamp = -inf
        self._events: list[Event] = []
        self._stamps: list[Stamp] = []
        self._fingerprints: list[bytes] = []
        self._is_packed = False  # those three lists were dropped for room
        self._screen: Screen | None = None  # until an event has a clock
        self._forget_at = -inf
        self._stranger_after = 0  # while it waits for a stranger, how many sources it knew

    def load(self, rows: dict[int, Row]) -> None:
        self.cursor = rows[max(rows)].cursor
        for number, row in sorted(rows.items()):
            self._saved = row.first + len(row.arrivals)
            self.rows.append((number, self._saved))
            for arrival in row.arrivals[max(self.cursor.first - row.first, 0) :]:
                self._keep(arrival)
        self._top = max(
            (each.top for each in islice(self.arrivals, self.cursor.ripe)), default=-inf
        )
        self._unpack()
        self._count(len(self._events))
        self.sources.update(map(_SOURCE, self._events))
        self._screen = Screen(self._past)
        self._screen_again(self._screen, len(self.arrivals))

    @property
    def next_due(self) -> float:
        """Of the first arrival that has not had its turn."""
        return self.arrivals[self.cursor.ripe].due if self.cursor.ripe < len(self.arrivals) else inf

    @property
    def first_due(self) -> float:
        """Of the first arrival that has not been judged, though it may have had its turn."""
        return self.arrivals[0].due if self.arrivals else inf

    def awaits_a_stranger(self, patient_after: float) -> bool:
        return self._stranger_after == len(self.sources) > 0 and self.next_due > patient_after

    def add(self, events: list[Event], now: float, due: float, loss: Loss | None = None) -> None:
        self.sources.update(map(_SOURCE, events))
        base = self._highest
        seqs = stamps = list(map(_SEQ, events))
        if None in stamps:
            base = max(base, _NO_STAMP + self.cursor.first + len(self.arrivals))
            events = by_stamp(events, base)
            seqs, stamps = [event.seq or 0 for event in events], stamps_of(events, base)
        elif any(seqs[at - 1] > seqs[at] for at in range(1, len(seqs))):
            events = sorted(events, key=_SEQ)
            seqs = stamps = list(map(_SEQ, events))
        top = stamps[-1] if stamps else -inf
        encoded, fingerprints = encode_with_fingerprints(events, seqs)
        self._keep(Arrival(now, due, Raw(encoded), top, base, loss))
        self._count(len(events))
        if events and not self._is_packed:
            self._merge(events, stamps, fingerprints)
        if self._screen is not None:
            self._look_at(self._screen, events, due)
        elif any(event.source is not None and not event.exact for event in events):
            self._screen, self._forget_at = Screen(self._past), -inf
            self._screen_again(self._screen, len(self.arrivals) - 1)
            self._look_at(self._screen, events, due)

    def release(self, cut: float, patient_after: float) -> Iterator[Turn | Loss]:
        """What was due by `cut`. Judge each turn before taking the next.

        What was due after `patient_after` can still wait for a stranger.
        """
        arrivals, cursor = self.arrivals, self.cursor
        if self._stranger_after == len(self.sources) and (space := self._past.space()):
            space.head.strained_until = cursor.cut + LATELY  # none came
        self._stranger_after = 0
        while cursor.ripe < len(arrivals) and (arrival := arrivals[cursor.ripe]).due <= cut:
            if self._is_packed:
                self._unpack()
            cursor.ripe += 1
            cursor.cut, can_wait = arrival.due, arrival.due > patient_after
            if arrival.top > self._top:
                self._top = arrival.top
            if arrival.loss is not None:
                yield from self._rounds(True, False)
                yield arrival.loss
                if arrival.loss.source is not None:
                    del self.deaths[0]
            elif cursor.ripe < len(arrivals) and arrivals[cursor.ripe].due == arrival.due:
                continue
            elif cursor.early or arrivals[0].due <= cursor.calm_at:
                is_last = cursor.ripe == len(arrivals) or cursor.cut >= cursor.calm_at
                is_overdue = cursor.cut >= arrivals[0].due + _PATIENCE * self._timing.reorder_wait
                yield from self._rounds(is_last or is_overdue, can_wait)
            elif can_wait and shows_a_stranger(self._events[: self._end(self._top)], self._past):
                yield from self._rounds(True, True)  # it may only be a repeat, or late
            else:
                yield self._take(self._top)
            if self._stranger_after:
                cursor.ripe -= 1
                return
        if self._screen is not None and arrivals and cursor.cut >= self._forget_at:
            self._screen.forget(cursor.cut)
            self._forget_at = arrivals[-1].due

    def _rounds(self, is_last: bool, can_wait: bool) -> Iterator[Turn]:
        """A round looks beyond its own events, so it waits until those have had their turn too."""
        judged, stamps, early = self._past.highest(), self._stamps, self.cursor.early
        if stamps and stamps[0] <= judged:
            yield self._take(min(judged, self._top))  # repeats, and what came too late
        while stamps and stamps[0] <= self._top:
            cut, horizon = next_round(stamps[0], self._timing)
            if horizon > self._top:
                if not is_last:
                    break
                cut = horizon = self._top
            places = self._unjudged(range(self._end(horizon)))
            events, own = [self._events[at] for at in places], bisect_left(places, self._end(cut))
            arranged, pulled, is_strained = arrange(events, own, self._past, self._timing)
            if is_strained and (space := self._past.space()):
                is_strained = self.cursor.cut >= space.head.strained_until
            if can_wait and (is_strained or shows_a_stranger(arranged, self._past)):
                self._stranger_after = len(self.sources)
                return
            turn = self._take(cut)
            turn.arranged = arranged
            if early:
                early.difference_update(map(_identity, turn.stamped))
            early.update(map(_identity, pulled))
            yield turn
        if self.cursor.ripe and (not stamps or stamps[0] > self._top):
            self._take(self._top)  # which lets go of the arrivals that have no events left

    def _end(self, stamp: Stamp) -> int:
        return bisect_right(self._stamps, stamp)

    def _unjudged(self, places: Sequence[int]) -> Sequence[int]:
        """Without repeats, and without the events that a round has taken early."""
        seen = set(self.cursor.early)
        if not seen and len({self._stamps[at] for at in places}) == len(places):
            return places
        kept = []
        for at in places:
            if (identity := _identity(self._events[at])) not in seen:
                kept.append(at)
                if self._events[at].seq is not None:
                    seen.add(identity)
        return kept

    def look_ahead(self, now: float, most: int, unheard: frozenset[str]) -> list[Event]:
        """Up to `most` events that are due and have to wait for a source, if there is any news."""
        due = [arrival for arrival in self.arrivals if arrival.due <= now]
        end, (seen, without) = self.cursor.first + len(due), self.foreseen
        if self._is_packed or not due or (seen == end and without <= unheard):
            return []
        self.foreseen = end, unheard
        places: Sequence[int]
        places = range(self._end(self._past.highest()), self._end(max(each.top for each in due)))
        if len(places) > most:
            news = due[max(seen - self.cursor.first, 0) :] if without <= unheard else due
            runs = self._runs_with_news(news, most)
            places = [at for at in places if self._events[at].run in runs]
        events = [self._events[at] for at in self._unjudged(places)]
        return arrange(events, len(events), self._past, self._timing).events

    def _runs_with_news(self, news: list[Arrival], most: int) -> set[str | None]:
        """As many whole runs as fit in `most` events: those with effects first, then the latest."""
        fresh = [event for arrival in reversed(news) for event in _unpack(arrival.events)]
        fresh.sort(key=lambda event: not event.irreversible)
        sizes, runs = Counter(event.run for event in self._events), set[str | None]()
        for event in fresh:
            if event.run not in runs and sizes[event.run] <= most:
                runs.add(event.run)
                most -= sizes[event.run]
        return runs

    def correct(self, clock: Clock) -> None:
        """After the clock's offset has been revised."""
        held = list(self._held())
        self._clear()
        self._count(-self.count)
        self._grow(-self.size)
        self.cursor.first = self._saved = self.cursor.first + len(self.arrivals)
        self.arrivals.clear()
        self.cursor.gone, self._screen, self._is_packed = [], None, False
        self._highest, self.deaths = -inf, []
        for arrival, events in held:
            for event in events:
                if event.source == clock.source:
                    clock.correct(event, arrival.time)
            self.add(events, arrival.time, arrival.due, arrival.loss)
        self._top = max(
            (each.top for each in islice(self.arrivals, self.cursor.ripe)), default=-inf
        )
        self.rows = deque((number, 0) for number, _ in self.rows)

    def pack(self, is_last_resort: bool = False) -> None:
        """Saves memory but costs time, so only a last resort does it twice to the same events."""
        if is_last_resort or self.cursor.first >= self._unpacked_at:
            self._clear()
            self._is_packed = True

    def save(self, changes: dict[bytes, bytes | None]) -> None:
        """Only new arrivals are written. A row goes when all of its arrivals have."""
        rows, end = self.rows, self.cursor.first + len(self.arrivals)
        number, first = rows[-1][0] + 1 if rows else 0, max(self._saved, self.cursor.first)
        while rows and rows[0][1] <= self.cursor.first:
            changes[row_name(self.name, rows.popleft()[0])] = None
        if len(rows) > 1 and rows[-1][1] == rows[-2][1]:  # it held only the cursor
            changes[row_name(self.name, rows.pop()[0])] = None
        unsaved = list(islice(reversed(self.arrivals), end - first))[::-1]
        per_row = max(_ROW_BYTES * len(self.arrivals) // self.size, 1)
        for start in range(0, len(unsaved) or 1, per_row):
            row = Row(first + start, unsaved[start : start + per_row], self.cursor)
            changes[row_name(self.name, number)] = encode(row)
            rows.append((number, row.first + len(row.arrivals)))
            number += 1
        self._saved = end

    def _keep(self, arrival: Arrival) -> None:
        self.arrivals.append(arrival)
        self._grow(_ARRIVAL_BYTES + len(arrival.events))
        if arrival.top > self._highest:
            self._highest = arrival.top
        if (
            arrival.loss
            and arrival.loss.source is not None
            and len(self.arrivals) > self.cursor.ripe
        ):
            self.deaths.append(arrival.loss.source)

    def _merge(self, events: list[Event], stamps: list[Stamp], fingerprints: list[bytes]) -> None:
        """It costs only the span in which the new events overlap the old."""
        self._totals.unpacked += len(events)
        held = self._stamps
        if not held or stamps[0] >= held[-1]:
            self._events += events
            self._fingerprints += fingerprints
            held += stamps
            return
        start, end = bisect_right(held, stamps[0]), bisect_right(held, stamps[-1])
        events, stamps = self._events[start:end] + events, held[start:end] + stamps
        order = sorted(range(len(stamps)), key=stamps.__getitem__)
        self._events[start:end] = [events[at] for at in order]
        fingerprints = self._fingerprints[start:end] + fingerprints
        self._fingerprints[start:end] = [fingerprints[at] for at in order]
        held[start:end] = [stamps[at] for at in order]

    def _take(self, stamp: Stamp) -> Turn:
        end, gone, totals = self._end(stamp), self.cursor.gone, self._totals
        turn = Turn(self._events[:end], b"".join(self._fingerprints[:end]))
        del self._events[:end], self._stamps[:end], self._fingerprints[:end]
        self.count -= end
        totals.count, totals.unpacked = totals.count - end, totals.unpacked - end
        while gone and gone[-1][1] <= stamp:
            gone.pop()
        gone.append((self.cursor.first + len(self.arrivals), stamp))
        self._drop_gone()
        return turn

    def _drop_gone(self) -> None:
        arrivals, cursor, gone = self.arrivals, self.cursor, self.cursor.gone
        while cursor.ripe and gone and arrivals[0].top <= gone[0][1] and cursor.first < gone[0][0]:
            self._grow(-_ARRIVAL_BYTES - len(arrivals.popleft().events))
            cursor.first, cursor.ripe = cursor.first + 1, cursor.ripe - 1
            while gone and gone[0][0] <= cursor.first:
                del gone[0]
        if not cursor.ripe:
            self._top = -inf

    def _held(self) -> Iterator[tuple[Arrival, list[Event]]]:
        """Each arrival, with a copy of its events that have not gone."""
        gone = self.cursor.gone
        for number, arrival in enumerate(self.arrivals, self.cursor.first):
            events = _unpack(arrival.events)
            if (at := bisect_left(gone, (number + 1,))) < len(gone):
                events = events[bisect_right(stamps_of(events, arrival.base), gone[at][1]) :]
            yield arrival, events

    def _unpack(self) -> None:
        self._is_packed, self._unpacked_at = False, self.cursor.first + len(self.arrivals)
        for arrival, events in self._held():
            if events:
                self._merge(events, stamps_of(events, arrival.base), list(map(fingerprint, events)))

    def _clear(self) -> None:
        self._totals.unpacked -= len(self._events)
        self._events.clear()
        self._stamps.clear()
        self._fingerprints.clear()

    def _screen_again(self, screen: Screen, end: int) -> None:
        for arrival in islice(self.arrivals, self.cursor.ripe, end):
            self._look_at(screen, _unpack(arrival.events), arrival.due)

    def _look_at(self, screen: Screen, events: list[Event], due: float) -> None:
        wait, cursor = self._timing.reorder_wait, self.cursor
        if wait and screen.suspects(events, cursor.cut, due):
            cursor.calm_at = max(cursor.calm_at, due + wait)

    def _count(self, more: int) -> None:
        self.count += more
        self._totals.count += more

    def _grow(self, more: int) -> None:
        self.size += more
        self._totals.packed += more


def _identity(event: Event) -> bytes:
    """It stays the same if the event's clock is corrected again."""
    if event.shift:
        event = replace(event, seq=(event.seq or 0) - event.shift, shift=0)
    return fingerprint(event)
