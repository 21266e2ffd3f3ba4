"""Each source's clock, measured against the broker's, and how far the source has reported.

Nothing is appended before it is stamped, and nothing is acknowledged before it is appended. So a
stamp bounds the clock's offset from above, and an acknowledgement from below. The offset starts
at zero and moves only when a bound pushes it, so a slow link is not taken for a slow clock.
"""

from collections import OrderedDict
from collections.abc import Mapping
from math import inf
from typing import Final

from msgspec import msgpack

from monitor.engine.partition.stored import (
    HIGHEST,
    LEAST_GUESS,
    LOWEST,
    Clock,
    Epoch,
)
from monitor.engine.state.stamps import MICROS
from monitor.model.event import Event

_STEADY: Final = 50_000  # two delays this close are the same
_MOST_GUESS: Final = 86400 * MICROS  # further off, a `seq` is taken for no time of day at all
_GUESS_AFTER: Final = 0.5  # seconds
_BREAK: Final = 2.0  # seconds with no progress; it is also the time allowed for others to reconnect
_SET_BACK: Final = 2 * MICROS
_FORGET_AFTER: Final = 900.0
_MOST_CLOCKS: Final = 10_000
_MOST_EPOCHS: Final = 8
_YOUNG: Final = 0.9  # of the reorder wait
_INSTANT: Final = 1e-6
_BROKER_ROW: Final = b""


class Clocks:
    __slots__ = ("_appended", "_changed", "_set_back", "_wait", "known", "revised")

    def __init__(self, rows: Mapping[bytes, bytes], reorder_wait: float) -> None:
        self._wait = reorder_wait
        stored = [msgpack.decode(row, type=Clock) for name, row in rows.items() if name]
        stored.sort(key=lambda clock: clock.heard)
        self.known = OrderedDict((clock.source, clock) for clock in stored)
        broker = rows.get(_BROKER_ROW)
        self._appended, self._set_back = (
            msgpack.decode(broker, type=tuple[int, int]) if broker else (0, 0)
        )
        self._changed: dict[str, Clock | None] = {}
        self.revised: list[Clock] = []  # their events that are still held need correcting again

    def broker_time(self, appended: float) -> int:
        """It goes on from where it was if the broker's clock is set back."""
        micros = round(appended * MICROS)
        if micros < self._appended - _SET_BACK:
            self._set_back += self._appended - micros
        self._appended = micros
        return micros + self._set_back

    def of(self, source: str, now: float) -> Clock:
        known = self.known
        clock = known.get(source)
        if clock is None:
            while known and (
                len(known) >= _MOST_CLOCKS or next(iter(known.values())).heard < now - _FORGET_AFTER
            ):
                self._changed[known.popitem(last=False)[0]] = None
            clock = known[source] = Clock(source, now)
        else:
            known.move_to_end(source)
        clock.heard, self._changed[source] = now, clock
        return clock

    def measure(self, clock: Clock, seq: int, appended: int, now: float) -> None:
        """Takes the latest stamp in a record."""
        delay = appended - seq
        if abs(delay) > (_MOST_GUESS if clock.watermark is None else HIGHEST // 2):
            return
        if delay < clock.offset - clock.tolerance:
            self._lower(clock, delay, appended, now)
        if delay < clock.offset + _STEADY:
            clock.agreed, clock.steady = (now, appended), None
        elif clock.watermark is None and delay > clock.offset + LEAST_GUESS:
            self._guess(clock, delay, now)
        if seq > clock.highest:
            clock.highest = seq

    def note_progress(self, clock: Clock, beat: Event, appended: int | None, now: float) -> None:
        """Takes a presence that has a `seq`. A source sends one to several namespaces at once."""
        seq, last, lag = beat.seq or 0, clock.beat, 0.0
        if clock.watermark is None:
            clock.watermark, clock.beat_at = 0.0, now
        if appended is not None:
            if last is not None and last[0] != seq and last[0] <= (beat.acked or LOWEST):
                least = min(last[1] - (beat.acked or 0), appended - seq)
                if clock.offset + clock.tolerance < least < HIGHEST // 2:
                    self._raise(clock, least, now)
            self.measure(clock, seq, appended, now)
            lag = max(appended - clock.corrected(seq, now), 0) / MICROS
            clock.beat = None if beat.status == "end" else (seq, appended)
        if beat.ts is not None and abs(stepped := beat.ts * MICROS - seq) < HIGHEST // 2:
            clock.stepped = round(stepped)
        # After a break, a thread may have yet to report what it did before, and a process that
        # began during an outage may have yet to connect.
        if now - clock.beat_at > _BREAK and clock.resumed_at is None:
            clock.resumed_at = now
        if clock.resumed_at is None or now >= clock.resumed_at + _BREAK:
            clock.watermark = max(clock.watermark, now - lag)
            if 0 < now - clock.beat_at <= _BREAK:
                clock.resumed_at = None
        clock.beat_at = now

    def _guess(self, clock: Clock, delay: int, now: float) -> None:
        """With no acknowledgements to go by, a delay that stays the same is a slow clock."""
        usual, since, count = clock.steady or (delay, now, 0)
        if abs(delay - usual) < _STEADY:
            clock.steady = (min(delay, usual), since, count + 1)
            if count >= 2 and now >= since + _GUESS_AFTER:
                self._raise(clock, min(delay, usual), now)
        elif delay < usual or now >= since + _BREAK:
            clock.steady = (delay, now, 1)

    def _lower(self, clock: Clock, offset: int, appended: int, now: float) -> None:
        """The clock is further ahead than was thought, or has been stepped forward."""
        if now < clock.known_since + self._wait * _YOUNG:  # none of its events has been released
            clock.offset, clock.epochs = offset, (Epoch(-inf, LOWEST, offset, LOWEST),)
            self.revised.append(clock)
        else:
            last = max(appended - clock.offset, clock.highest)
            self._begin(clock, Epoch(now, last + 1, offset, last + clock.offset))

    def _raise(self, clock: Clock, offset: int, now: float) -> None:
        """The clock has been behind since it last agreed, or is now known a little better."""
        if clock.agreed is not None and offset < clock.offset + _STEADY:
            self._begin(clock, Epoch(now, clock.highest + 1, offset, LOWEST))
            return
        clock.highest = LOWEST
        if clock.agreed is None:
            self._begin(clock, Epoch(-inf, LOWEST, offset, LOWEST))
        else:
            since, appended = clock.agreed
            self._begin(clock, Epoch(since + _INSTANT, appended - offset, offset, LOWEST))
        self.revised.append(clock)

    def _begin(self, clock: Clock, epoch: Epoch) -> None:
        clock.epochs = (*clock.epochs[1 - _MOST_EPOCHS :], epoch)
        clock.offset, clock.steady = epoch.offset, None

    def save(self, changes: dict[bytes, bytes | None]) -> None:
        for source, clock in self._changed.items():
            changes[msgpack.encode(source)] = None if clock is None else msgpack.encode(clock)
        if self._changed:
            changes[_BROKER_ROW] = msgpack.encode((self._appended, self._set_back))
        self._changed.clear()
