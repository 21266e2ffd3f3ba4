"""One partition of the log: events as they arrive go in, alerts and changed rows come out."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from traceback import format_exc
from typing import Final

from msgspec import Struct, msgpack

from monitor.engine.engine import Engine
from monitor.engine.forgetting.budget import make_room
from monitor.engine.order.live import Orderer
from monitor.engine.partition.dedup import FORGOTTEN, LATE, REPEAT
from monitor.engine.partition.reorder import Loss, Reorderer
from monitor.engine.partition.sources import Sources
from monitor.engine.partition.work import SLOW, Work
from monitor.engine.state.registry import EVERY_NAMESPACE, Losses
from monitor.engine.store.encoding import FINGERPRINT
from monitor.engine.store.resident import Resident
from monitor.engine.store.tables import Changes, Reader, Rows, StoreFailed, encode
from monitor.engine.timers import run_next_timer
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.model.policy import Policy
from monitor.model.timing import Timing

_REST_EVERY: Final = 2.0
_HELD_SHARE: Final = 0.5
_TOO_OLD: Final = "events came that are too old to be put in order, or to be told from repeats"
_TOO_SLOW: Final = "its events took more than their share of the monitor's time"

_Judge = Callable[[Resident, Event], Sequence[Alert] | None]


class _Clock(Struct, array_like=True):
    now: float = 0.0
    released: int = 0
    amnesia_until: float = 0.0
    rest_due: float = 0.0
    losses: int = 0


class Partition:
    """Verdicts depend on the events and their arrival times, not on how calls are batched."""

    __slots__ = (
        *("_engine", "stats", "_reorderer", "_orderer", "sources", "_alerts", "_faults", "now"),
        *("_rest_due", "_timing", "_work"),
    )

    def __init__(
        self, timing: Timing, policy: Policy, rows: Rows, read: Reader, memory: float, work: Work
    ) -> None:
        """`rows` hold the tables that are loaded at once, and `read` gives any other row.

        No namespace may take more than `memory`. Any call that judges can raise StoreFailed.
        """
        stored = rows.get("clock", {}).get(b"clock")
        clock = msgpack.decode(stored, type=_Clock) if stored else _Clock()
        self.now, self._rest_due = clock.now, clock.rest_due
        self._timing, self._work = timing, work
        self._engine = engine = Engine(timing, policy)
        engine.attach(rows, read)
        engine.room, engine.losses = memory, Losses(clock.losses, clock.amnesia_until)
        self.stats = engine.stats
        self._reorderer = Reorderer(rows.get("held", {}), clock.released)
        self._orderer = Orderer(rows.get("order", {}), timing, engine.find, self._reorderer.held)
        self.sources = Sources(rows.get("sources", {}))
        self._alerts: list[Alert] = []
        self._faults: list[str] = []

    def prefetch_with(self, prefetch: Callable[[list[Event]], None]) -> None:
        self._reorderer.stragglers.prefetch = prefetch

    def arrive(self, groups: list[list[Event]], now: float) -> int:
        """Take what was appended at one time, `by_namespace`. Returns how many are to be judged."""
        if now > self.now:
            self.advance(now)
        if groups := self.sources.arrive(groups, self.now):
            due = self.now + self._timing.reorder_wait
            self._reorderer.hold(groups, due)
            self._orderer.screen(groups, self.now, due)
        return sum(map(len, groups))

    def advance(self, now: float) -> None:
        if now > self.now:
            self.now = now
        self._release(self.now)
        self._tick(self.now)

    def lose_events(self, reason: str, now: float, namespace: str | None = None) -> None:
        """Events will never be judged: those of one namespace, or those of any."""
        self.advance(now)
        if namespace is not None:
            self._reorderer.hold_loss(Loss(namespace, reason), self.now + self._timing.reorder_wait)
            return
        engine = self._engine
        self._release(inf)
        self._alerts += engine.lose_any_events(reason, self.now)
        self._alerts += engine.lose_events(EVERY_NAMESPACE, reason, self.now, always=True)

    @property
    def held(self) -> int:
        return self._reorderer.count + self._orderer.count

    @property
    def next_due(self) -> float | None:
        queue, timers = self._reorderer.queue, self._engine.timers
        due = min(queue[0].due if queue else inf, timers[0][0] if timers else inf)
        due = min(due, self.sources.next_due)
        return None if due == inf else due

    @property
    def weight(self) -> int:
        """An estimate of the bytes in memory."""
        return self._engine.weight + self._waiting_size + self.sources.size

    @property
    def stored(self) -> int:
        """An estimate of the bytes in the tables."""
        return self._engine.stored + self._reorderer.size + self.sources.size // 3

    @property
    def namespaces(self) -> tuple[int, int]:
        """How many are in memory, and how many are asleep."""
        awake = len(self._engine.spaces)
        return awake, len(self._engine.records) - awake

    @property
    def _waiting_size(self) -> int:
        reorderer = self._reorderer
        return reorderer.size + reorderer.copies_size + self._orderer.size(reorderer.count)

    def drop_copies(self) -> None:
        """Held events are also kept unpacked, which only saves time."""
        self._reorderer.drop_copies()

    def make_room(self, memory: float, store: float) -> Iterator[None]:
        """Gets within both limits, a little at a time. Any other call can come in between."""
        reorderer, engine = self._reorderer, self._engine
        if self.weight > memory:
            reorderer.drop_copies()
        while reorderer.queue and (
            self._waiting_size > memory * _HELD_SHARE or reorderer.size > store * _HELD_SHARE
        ):
            # What arrives out of order after this is reported as late.
            self._release(reorderer.queue[0].due)
            yield
        memory = max(memory - self.weight + engine.weight, memory / 4)
        store = max(store - self.stored + engine.stored, store / 4)
        try:
            for alerts in make_room(engine, memory, store, self.now):
                self._alerts += alerts
                yield
        except Exception as error:
            self._fail(error, engine.busy, self.now)

    def take_alerts(self) -> list[Alert]:
        alerts, self._alerts = self._alerts, []
        return alerts

    def take_faults(self) -> list[str]:
        faults, self._faults = self._faults, []
        return faults

    def take_changes(self) -> Changes:
        changes, losses = self._engine.take_changes(), self._engine.losses
        released = self._reorderer.released
        clock = _Clock(self.now, released, losses.amnesia_until, self._rest_due, losses.count)
        changes["clock"] = {b"clock": encode(clock)}
        self._reorderer.save(changes.setdefault("held", {}))
        self._orderer.save(changes.setdefault("order", {}))
        self.sources.save(changes.setdefault("sources", {}))
        return changes

    def _release(self, until: float) -> None:
        """Judge the events due by then, each at the time that it was due."""
        queue, orderer = self._reorderer.queue, self._orderer
        while queue and (due := queue[0].due) <= until:
            now = min(due, self.now)
            self._tick(now)
            released = self._reorderer.release()
            if isinstance(released, Loss):
                name = released.namespace
                self._flush(name, now)
                self._alerts += self._engine.lose_events(name, released.reason, now, True)
            else:
                for events, fingerprints in released:
                    self._judge(events, fingerprints, now)
            if due >= orderer.next_review and not (queue and queue[0].due == due):
                for name in orderer.overdue(due):
                    self._flush(name, now, due)

    def _judge(self, events: list[Event], fingerprints: bytes, now: float) -> None:
        """One namespace's events: those that are new in runs, and the others one by one."""
        name, start = events[0].namespace, 0
        judge = self._contest if name in self._orderer.contested else self._engine.judge
        while start < len(events):
            space = self._admit(name, now)
            end = space.ledger.note_newest(events, fingerprints, start, now)
            self._time(judge, space, events[start:end])
            if end < len(events):
                own = fingerprints[end * FINGERPRINT.size : (end + 1) * FINGERPRINT.size]
                doubtful = partial(self._judge_doubtful, own)
                self._time(doubtful, self._admit(name, now), [events[end]])
            start = end + 1

    def _admit(self, name: str, now: float) -> Resident:
        self._engine.find(name)  # waking sets its timers again
        self._run_timers(now)
        return self._engine.admit(name, now)

    def _time(self, judge: _Judge, space: Resident, events: list[Event]) -> None:
        """This is the hot loop."""
        name, now = space.name, space.now
        wall, began = self._work.wall, self._work.start()
        for event in events:
            try:
                if alerts := judge(space, event):
                    self._alerts += alerts
            except Exception as error:
                self._fail(error, self._engine.busy or name, now)
                space = self._admit(name, now)
            if (ended := wall()) - began > SLOW:
                self._charge(name, ended - began, now)
                space = self._admit(name, now)
            began = ended

    def _contest(self, space: Resident, event: Event) -> None:
        self._feed(self._orderer.put(event, space.now), space.now)

    def _charge(self, name: str, seconds: float, now: float) -> None:
        """Work grows with what a namespace remembers, so one that takes too much starts again."""
        if self._work.overdraws(name, seconds, self._engine.enter(name, now).head.events, now):
            self.stats.overruns += 1
            self._alerts += self._engine.reset(name, _TOO_SLOW, now)

    def _flush(self, name: str, now: float, due: float | None = None) -> None:
        try:
            self._feed(self._orderer.flush(name, due), now)
        except Exception as error:
            self._fail(error, name, now)

    def _feed(self, events: list[Event], now: float) -> None:
        for event in events:
            try:
                self._alerts += self._engine.feed(event, now)
            except Exception as error:
                self._fail(error, self._engine.busy or event.namespace, now)

    def _judge_doubtful(self, fingerprint: bytes, space: Resident, event: Event) -> None:
        now = space.now
        standing = space.ledger.classify(event.seq or 0, fingerprint, now)
        if standing == REPEAT:
            self.stats.repeats += 1
            return
        if standing != FORGOTTEN and self._orderer.has_place_for(event):
            self._contest(space, event)
            return
        self.stats.late += standing in (LATE, FORGOTTEN)
        if standing == FORGOTTEN:
            self._alerts += self._engine.set_aside(event, _TOO_OLD, now)
        else:
            self._alerts += self._engine.feed(event, now, standing == LATE)

    def _tick(self, now: float) -> None:
        if self.sources.next_due <= now:
            for time, name, source, reason in self.sources.vanished(now):
                self._run_timers(time)
                self._flush(name, time)
                self._alerts += self._engine.lose_source(name, source, reason, time)
        self._run_timers(now)
        if self._rest_due <= now:
            self._rest_due = now + _REST_EVERY
            self._engine.rest(now)
            self._work.forgive(now)

    def _run_timers(self, now: float) -> None:
        timers = self._engine.timers
        while timers and timers[0][0] <= now:
            try:
                self._alerts += run_next_timer(self._engine)
            except Exception as error:
                self._fail(error, self._engine.busy, now)

    def _fail(self, error: Exception, name: str | None, now: float) -> None:
        """State that was half changed proves nothing, so the namespace starts again."""
        if name is None or isinstance(error, StoreFailed):
            raise error
        self.stats.faults += 1
        self._faults = [*self._faults[-9:], format_exc()]
        self._alerts += self._engine.reset(name, "the monitor failed on its events", now)
