"""Order from values in a worker, between the ledger and the engine.

Events are screened as they arrive. Only a namespace that looks suspect is contested: its events
wait in a window once they are released, until it has been calm for a while or has no more held.
"""

from collections.abc import Callable, Iterable, Mapping
from heapq import heappop, heappush
from math import inf
from typing import Final

from msgspec import Struct, msgpack

from monitor.engine.order.arrange import Window
from monitor.engine.order.past import Find, Judged
from monitor.engine.order.screen import Screen
from monitor.model.event import Event
from monitor.model.timing import Timing

_PATIENCE: Final = 3  # reorder waits with no round, which means that `seq` is not in microseconds
_NOTE_BYTES: Final = 150
_EVENT_BYTES: Final = 800
_ROW_EVENTS: Final = 256
_encode = msgpack.Encoder().encode

Held = Callable[[], Iterable[tuple[list[list[Event]], float]]]
"""The arrivals that wait to be released, by namespace, each with the time when it is due."""


class _Contest(Struct, array_like=True):
    """Stored as a row without the window's events, and then rows of those."""

    window: Window
    calm_at: float
    last_round: float


class Orderer:
    __slots__ = (
        *("contested", "next_review", "_wait", "_screens", "_reviews", "_last_due", "_forget_at"),
        *("_unsaved", "_rows", "_saved", "_timing", "_find", "_held"),
    )

    def __init__(self, rows: Mapping[bytes, bytes], timing: Timing, find: Find, held: Held) -> None:
        self.contested: dict[str, _Contest] = {}
        self.next_review = inf
        self._timing, self._find, self._held = timing, find, held
        self._wait = timing.reorder_wait
        self._screens: dict[str, Screen] | None = None  # until an event has a source
        self._reviews: list[tuple[float, str]] = []
        self._last_due = self._forget_at = 0.0
        self._unsaved: set[str] = set()
        self._rows: dict[str, int] = {}  # how many rows of events each has in storage
        self._saved: dict[str, int] = {}  # and how many of its present events they hold
        for row in sorted(rows):
            self._load(row[:-9].decode(), int.from_bytes(row[-8:]), rows[row])
        if self.contested or any(_has_source(groups) for groups, _ in held()):
            self._start_screening()

    def _load(self, name: str, number: int, row: bytes) -> None:
        if not number:
            self.contested[name] = msgpack.decode(row, type=_Contest)
            heappush(self._reviews, (0.0, name))
        else:
            events = msgpack.decode(row, type=list[Event])
            self.contested[name].window.events += events
        self._rows[name], self._saved[name] = number, len(self.contested[name].window.events)

    @property
    def count(self) -> int:
        return sum(len(contest.window.events) for contest in self.contested.values())

    def size(self, held: int) -> int:
        """Estimated bytes, while that many events wait to be released."""
        return self.count * _EVENT_BYTES + (held * _NOTE_BYTES if self._screens else 0)

    def screen(self, groups: list[list[Event]], now: float, due: float) -> None:
        """Take an arrival that has just been held."""
        screens = self._screens
        if screens is None:
            if self._wait and _has_source(groups):
                self._start_screening()
            return
        self._last_due = due
        if not screens:
            self.next_review, self._forget_at = min(self.next_review, due), due
        for own in groups:
            name = own[0].namespace
            screen = screens.get(name)
            if screen is None:
                screen = screens[name] = Screen(Judged(self._find, name))
            if screen.suspects(own, now, due):
                self._contest(name, due)

    def _start_screening(self) -> None:
        self._screens, self.next_review = {}, 0.0
        for groups, due in self._held():
            if groups:
                self.screen(groups, due - self._wait, due)

    def _contest(self, name: str, due: float) -> None:
        contest = self.contested.get(name)
        if contest is None:
            contest = self.contested[name] = _Contest(Window([]), due, due)
            heappush(self._reviews, (due, name))
            self.next_review = min(self.next_review, due)
        contest.calm_at = max(contest.calm_at, due + self._wait)
        self._unsaved.add(name)

    def has_place_for(self, late: Event) -> bool:
        """Whether it comes in time after all, because its successors are still in the window."""
        contest = self.contested.get(late.namespace)
        return contest is not None and contest.window.floor <= (late.seq or 0)

    def put(self, event: Event, now: float) -> list[Event]:
        """Take a released event of a contested namespace. Judge the result before the next."""
        name = event.namespace
        contest = self.contested[name]
        self._unsaved.add(name)
        if not contest.window.add(event):
            return []
        contest.last_round = max(contest.last_round, now)
        self._saved.pop(name, None)
        return contest.window.round(Judged(self._find, name), self._timing)

    def overdue(self, due: float) -> list[str]:
        """Once all that was due by then is released: the namespaces to `flush`."""
        names, reviews = [], self._reviews
        while reviews and reviews[0][0] <= due:
            name = heappop(reviews)[1]
            contest = self.contested[name]
            deadline = min(self._end(name), contest.last_round + _PATIENCE * self._wait)
            if deadline > due:
                heappush(reviews, (deadline, name))
                continue
            names.append(name)
        for name in names:
            if self._end(name) > due:
                heappush(reviews, (due, name))
        if self._screens and self._forget_at <= due:
            self._screens = {n: each for n, each in self._screens.items() if each.last_due > due}
            for screen in self._screens.values():
                screen.forget(due)
            self._forget_at = self._last_due
        self.next_review = min(
            reviews[0][0] if reviews else inf, self._forget_at if self._screens else inf
        )
        return sorted(names)

    def _end(self, name: str) -> float:
        screen = (self._screens or {}).get(name)
        return min(self.contested[name].calm_at, screen.last_due if screen else 0.0)

    def flush(self, name: str, due: float | None = None) -> list[Event]:
        """All of a window's events. Given the time of `overdue`, a finished contest is closed."""
        contest = self.contested.get(name)
        if contest is None:
            return []
        self._unsaved.add(name)
        if due is not None:
            contest.last_round = due
            if self._end(name) <= due:
                del self.contested[name]
        self._saved.pop(name, None)
        return contest.window.empty(Judged(self._find, name), self._timing)

    def save(self, changes: dict[bytes, bytes | None]) -> None:
        """Between rounds a window only grows, so only its new events are written."""
        for name in self._unsaved:
            stored, saved = self._rows.pop(name, -1), self._saved.pop(name, 0)
            last = -1
            if contest := self.contested.get(name):
                window, last = contest.window, stored if saved else 0
                head = Window([], window.next_round, window.floor)
                changes[_row(name, 0)] = _encode(
                    _Contest(head, contest.calm_at, contest.last_round)
                )
                for start in range(saved, len(window.events), _ROW_EVENTS):
                    last += 1
                    changes[_row(name, last)] = _encode(window.events[start : start + _ROW_EVENTS])
                self._rows[name], self._saved[name] = last, len(window.events)
            changes.update(dict.fromkeys(_row(name, each) for each in range(last + 1, stored + 1)))
        self._unsaved.clear()


def _has_source(groups: list[list[Event]]) -> bool:
    return any(event.clock is not None for group in groups for event in group)


def _row(namespace: str, number: int) -> bytes:
    return namespace.encode() + b"\0" + number.to_bytes(8)
