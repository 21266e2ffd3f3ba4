"""One partition of the log: events as they arrive go in, alerts and changed rows come out."""

from collections.abc import Iterator
from heapq import heappop, heappush
from math import inf
from traceback import format_exc
from typing import Final

from msgspec import msgpack

from monitor.engine.engine import Engine
from monitor.engine.eviction.budget import make_room
from monitor.engine.partition.buffer import Buffer, Turn
from monitor.engine.partition.clocks import Clocks
from monitor.engine.partition.dedup import FORGOTTEN, LATE, REPEAT
from monitor.engine.partition.reorder import Reorderer
from monitor.engine.partition.sources import SILENCE, Sources
from monitor.engine.partition.stored import LATELY, Loss, Progress
from monitor.engine.partition.work import SLOW, Work
from monitor.engine.state.namespace import Timer
from monitor.engine.state.registry import EVERY_NAMESPACE
from monitor.engine.state.rows import UNTIL_FURTHER_NOTICE
from monitor.engine.state.tuning import Tuning
from monitor.engine.store.encoding import FINGERPRINT
from monitor.engine.store.resident import Resident
from monitor.engine.store.tables import Changes, Reader, Rows, StoreFailed, encode
from monitor.engine.timers import run_next_timer
from monitor.engine.verdicts.foresight import paused_repeats, uncovered_write
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.model.policy import Policy
from monitor.model.timing import Timing

LONGEST_HOLD: Final = 120.0  # for a source that stays alive and does not catch up
_REVIEW_EVERY: Final = 0.25
_FORESIGHT: Final = 2000.0  # events a second that may be looked at ahead of their turn
_MOST_FORESIGHT: Final = 10_000.0
_REST_EVERY: Final = 2.0
_HELD_SHARE: Final = 0.5
_TOMBSTONES_SHARE: Final = 0.75
_SLACK_SHARE: Final = 0.2
_TOO_OLD: Final = "events came that are too old to be put in order, or to be told from repeats"
_TOO_SLOW: Final = "its events took more than their share of the monitor's time"


class Partition:
    """Verdicts depend on the events and their arrival times, not on how calls are batched."""

    __slots__ = (
        *("_engine", "stats", "_reorderer", "sources", "_alerts", "_faults", "now"),
        *("_rest_due", "_timing", "_work", "_behind", "_deferred", "_review_due"),
        *("_foresight", "_lead"),
    )

    def __init__(
        self,
        timing: Timing,
        policy: Policy,
        rows: Rows,
        read: Reader,
        memory: float,
        work: Work,
        tuning: Tuning | None = None,
    ) -> None:
        """`rows` hold the tables that are loaded at once, and `read` gives any other row.

        No namespace may take more than `memory`. Any call that judges can raise StoreFailed.
        """
        stored = rows.get("clock", {}).get(b"clock")
        clock = msgpack.decode(stored, type=Progress) if stored else Progress()
        self.now, self._rest_due = clock.now, clock.rest_due
        self._timing, self._work = timing, work
        self._engine = engine = Engine(timing, policy, tuning)
        engine.attach(rows, read)
        engine.room, engine.missed_until = memory, clock.missed_until
        self.stats = engine.stats
        self._reorderer = Reorderer(rows.get("held", {}), timing, engine.find)
        # How long before an arrival is due a source must have been heard, to be past it.
        self._lead = timing.reorder_wait - timing.clock_skew - self._reorderer.tick
        clocks = Clocks(rows.get("clocks", {}), timing.reorder_wait)
        self.sources = Sources(rows.get("sources", {}), clocks)
        self._behind: dict[str, None] = {}  # namespaces with events that are due, and wait
        # By namespace, timers that wait in the same way, and until when at least.
        self._deferred: dict[str, tuple[list[Timer], float]] = {}
        self._review_due, self._foresight = inf, _MOST_FORESIGHT
        self._alerts: list[Alert] = []
        self._faults: list[str] = []

    def arrive(self, groups: list[list[Event]], now: float, appended: float | None = None) -> int:
        """Take what was appended at one time, `by_namespace`. Returns how many are to be judged.

        `appended` is that time by the broker's clock, without which no clock is measured.
        """
        if now > self.now:
            self.advance(now)
        total, sources, reorderer = 0, self.sources, self._reorderer
        for group in groups:
            events, is_vouched = sources.arrive(group, self.now, appended)
            if events:
                total += len(events)
                buffer = reorderer.hold(events[0].namespace, events, self.now)
                if not is_vouched:
                    buffer.cursor.is_unvouched = True
        while sources.clocks.revised:
            reorderer.correct(sources.clocks.revised.pop())
        if groups:
            sources.suspect_the_overdue(self.now)
        return total

    def advance(self, now: float) -> None:
        """Whatever falls due happens at its own time, so that a backlog is judged as if live."""
        self.now = now = max(now, self.now)
        queue, sources = self._reorderer.queue, self.sources
        while (
            due := min(queue[0][0] if queue else inf, self._review_due, sources.next_due)
        ) <= now:
            self._tick(due)
            if due == sources.next_due:
                for _, name, source, reason in sources.vanished(due):
                    self._reorderer.hold(name, [], due, Loss(reason, source))
            elif due == self._review_due:
                self._review(due)
            else:
                names = set()
                while queue and queue[0][0] == due:
                    names.add(queue.popleft()[1])
                for name in sorted(names):
                    if name not in self._behind:
                        self._release_what_is_heard(name, due)
        self._tick(now)
        if self._review_due <= now:
            self.advance(now)

    def lose_events(self, reason: str, now: float, namespace: str | None = None) -> None:
        """Events will never be judged: those of one namespace, or those of any."""
        self.advance(now)
        if namespace is not None:
            self._reorderer.hold(namespace, [], self.now, Loss(reason))
            return
        engine = self._engine
        for buffer in list(self._reorderer.buffers.values()):
            self._force(buffer, inf, self.now)
        self._alerts += engine.lose_any_events(reason, self.now)
        self._alerts += engine.lose_events(EVERY_NAMESPACE, reason, self.now, always=True)

    @property
    def held(self) -> int:
        return self._reorderer.totals.count

    @property
    def behind(self) -> int:
        """How many namespaces wait for a source."""
        return len(self._behind)

    @property
    def next_due(self) -> float | None:
        queue, timers = self._reorderer.queue, self._engine.timers
        due = min(queue[0][0] if queue else inf, timers[0][0] if timers else inf)
        due = min(due, self.sources.next_due, self._review_due)
        return None if due == inf else due

    @property
    def weight(self) -> int:
        """An estimate of the bytes in memory."""
        return self._engine.weight + self._reorderer.weight + self.sources.size

    @property
    def stored(self) -> int:
        """An estimate of the bytes in the tables."""
        return self._engine.stored + self._reorderer.totals.packed + self.sources.size // 3

    @property
    def namespaces(self) -> tuple[int, int]:
        """How many are in memory, and how many are only in the store."""
        loaded = len(self._engine.spaces)
        return loaded, len(self._engine.records) - loaded

    def drop_copies(self, is_last_resort: bool = False) -> None:
        """Held events are also kept unpacked, which only saves time."""
        for buffer in self._reorderer.buffers.values():
            buffer.pack(is_last_resort)

    def make_room(self, memory: float, store: float) -> Iterator[None]:
        """Gets within both limits, a little at a time. Any other call can come in between."""
        reorderer, engine = self._reorderer, self._engine
        if self.weight > memory:
            self.drop_copies()
        # Those that wait for a source go first. What arrives out of order after this is late.
        names = sorted(reorderer.buffers, key=lambda name: -reorderer.buffers[name].size)
        for name in [*filter(self._behind.__contains__, names), *names]:
            if max(reorderer.weight / memory, reorderer.totals.packed / store) <= _HELD_SHARE:
                break
            if buffer := reorderer.buffers.get(name):
                self._force(buffer, self.now if buffer.next_due <= self.now else inf, self.now)
                yield
        engine.tombstones.room = min(memory, store) * _TOMBSTONES_SHARE
        # Held events leave within seconds, so a burst of them must not cost an open branch.
        slack = min(reorderer.weight, memory * _SLACK_SHARE)
        for_engine = max(memory - self.weight + engine.weight, memory / 4)
        store = max(store - self.stored + engine.stored, store / 4)
        try:
            for alerts in make_room(engine, for_engine, store, self.now, slack):
                self._alerts += alerts
                yield
        except Exception as error:
            self._fail(error, engine.busy, self.now)
        if self.weight > memory:
            self.drop_copies(is_last_resort=True)

    def take_alerts(self) -> list[Alert]:
        alerts, self._alerts = self._alerts, []
        return alerts

    def take_faults(self) -> list[str]:
        faults, self._faults = self._faults, []
        return faults

    def take_changes(self) -> Changes:
        changes = self._engine.take_changes()
        clock = Progress(self.now, 0, self._engine.missed_until, self._rest_due)
        changes["clock"] = {b"clock": encode(clock)}
        self._reorderer.save(changes.setdefault("held", {}))
        self.sources.save(changes.setdefault("sources", {}))
        self.sources.clocks.save(changes.setdefault("clocks", {}))
        return changes

    def _heard_until(self, name: str, due: float) -> float:
        """Of what was due by then, until when every live source has been heard past it."""
        return min(self.sources.watermark(name, due - self._lead) + self._lead, due)

    def _release_what_is_heard(self, name: str, now: float) -> None:
        if (buffer := self._reorderer.buffers.get(name)) is None:
            return
        self._release(buffer, self._heard_until(name, now), now, bool(buffer.deaths))
        if buffer.next_due <= now:
            self._behind[name] = None
            self._plan_review(now)

    def _plan_review(self, now: float) -> None:
        self._review_due = min(self._review_due, (now // _REVIEW_EVERY + 1) * _REVIEW_EVERY)

    def _review(self, now: float) -> None:
        """Looks again at all that waits for a source."""
        waiting, self._behind, self._review_due = self._behind, {}, inf
        self._foresight = min(self._foresight + _FORESIGHT * _REVIEW_EVERY, _MOST_FORESIGHT)
        for name in waiting:
            self._release_what_is_heard(name, now)
        for name in list(self._behind):
            buffer = self._reorderer.buffers[name]
            if buffer.next_due <= now - LONGEST_HOLD:
                self._force(buffer, now, now)
            elif self._foresight >= min(buffer.count, _MOST_FORESIGHT):
                self._foretell(buffer, now)
        for name, (timers, until) in list(self._deferred.items()):
            if self._has_yet_to_hear(timers[0], now):  # and what comes last has its wait too
                self._deferred[name] = timers, now + self._timing.reorder_wait
            elif until < now:
                del self._deferred[name]
                if name in self._engine.records:
                    self._engine.enter(name, now)  # so that its alerts bear this time
                for timer in timers:
                    heappush(self._engine.timers, timer)
        if self._deferred:
            self._plan_review(now)
        self._run_timers(now)

    def _foretell(self, buffer: Buffer, now: float) -> None:
        """Each look goes over all that waits, so they share a budget and take turns."""
        unheard = frozenset((*self.sources.behind(buffer.name, now - self._lead), *buffer.deaths))
        try:
            if events := buffer.look_ahead(now, int(_MOST_FORESIGHT), unheard):
                self._foresight -= len(events)
                self._behind[buffer.name] = self._behind.pop(buffer.name)
                self._alerts += self._engine.foretell(events, now, unheard)
        except Exception as error:
            self._fail(error, buffer.name, now)

    def _force(self, buffer: Buffer, cut: float, now: float) -> None:
        """It cannot wait any longer, whether or not a source is behind."""
        self._release(buffer, self._heard_until(buffer.name, now), now, bool(buffer.deaths))
        self._behind.pop(buffer.name, None)
        if buffer.arrivals:
            self._release(buffer, cut, now, buffer.next_due <= now or bool(buffer.deaths))

    def _release(self, buffer: Buffer, cut: float, now: float, is_unheard: bool) -> None:
        """`is_unheard` says that events which belong among these may be missing."""
        name, engine = buffer.name, self._engine
        if buffer.next_due > cut or (not is_unheard and buffer.awaits_a_stranger(now - SILENCE)):
            return
        head = self._admit(name, now).head
        if buffer.cursor.is_unvouched or self.sources.has_unvouched(name):
            head.unvouched_until = now + LATELY
        if is_unheard:
            head.unheard, head.unheard_source = (
                UNTIL_FURTHER_NOTICE,
                next(iter(buffer.deaths), None),
            )
        can_wait = not is_unheard and now >= head.unvouched_until
        for turn in buffer.release(cut, now - SILENCE if can_wait else inf):
            if isinstance(turn, Turn):
                self._judge(turn, now)
            elif turn.source is None:
                self._alerts += engine.lose_events(name, turn.reason, now, always=True)
            else:
                self._alerts += engine.lose_source(name, turn.source, turn.reason, now)
                if len(buffer.deaths) > 1:
                    head.unheard, head.unheard_source = UNTIL_FURTHER_NOTICE, buffer.deaths[1]
        if is_unheard:
            head = self._admit(name, now).head
            head.unheard = min(head.unheard, head.moment)
        if head.foretold and not buffer.arrivals and not paused_repeats(self._admit(name, now)):
            head.foretold = ()
        self._reorderer.note_release(buffer)

    def _judge(self, turn: Turn, now: float) -> None:
        """One namespace's events: those that are new in runs, and the others one by one.

        If they have been arranged, they only go into the ledger, and that order is judged.
        """
        events, fingerprints, arranged, start = turn.stamped, turn.fingerprints, turn.arranged, 0
        while start < len(events):
            space = self._admit(events[0].namespace, now)
            end = space.ledger.note_newest(events, fingerprints, start, now)
            if arranged is None:
                self._time(space, events[start:end])
            if end < len(events):
                own = fingerprints[end * FINGERPRINT.size : (end + 1) * FINGERPRINT.size]
                standing = space.ledger.classify(events[end].seq or 0, own, now)
                if standing == REPEAT:
                    self.stats.repeats += 1
                elif arranged is None:
                    self._time(self._admit(space.name, now), [events[end]], standing)
            start = end + 1
        if arranged:
            self._time(self._admit(arranged[0].namespace, now), arranged)

    def _admit(self, name: str, now: float) -> Resident:
        engine = self._engine
        engine.find(name)  # loading sets its timers again
        if engine.timers and engine.timers[0][0] <= now:
            self._run_timers(now)
        return engine.admit(name, now)

    def _time(self, space: Resident, events: list[Event], standing: int | None = None) -> None:
        """This is the hot loop. Events that were not the newest have a `standing` in the ledger."""
        name, now = space.name, space.now
        wall, began = self._work.wall, self._work.start()
        for event in events:
            try:
                if standing is not None:
                    self._alerts += self._judge_doubtful(standing, space, event)
                elif alerts := self._engine.judge(space, event):
                    self._alerts += alerts
            except Exception as error:
                self._fail(error, self._engine.busy or name, now)
                space = self._admit(name, now)
            if (ended := wall()) - began > SLOW:
                self._charge(name, ended - began, now)
                space = self._admit(name, now)
            began = ended

    def _charge(self, name: str, seconds: float, now: float) -> None:
        """Work grows with what a namespace remembers, so one that takes too much starts again."""
        if self._work.overdraws(name, seconds, self._engine.enter(name, now).head.events, now):
            self.stats.overruns += 1
            self._alerts += self._engine.reset(name, _TOO_SLOW, now)

    def _judge_doubtful(self, standing: int, space: Resident, event: Event) -> list[Alert]:
        self.stats.late += standing in (LATE, FORGOTTEN)
        if standing == FORGOTTEN:
            return self._engine.set_aside(event, _TOO_OLD, space.now)
        return self._engine.feed(event, space.now, standing == LATE)

    def _tick(self, now: float) -> None:
        self._run_timers(now)
        if self._rest_due <= now:
            self._rest_due = now + _REST_EVERY
            self._engine.rest(now)
            self._work.forgive(now)

    def _run_timers(self, now: float) -> None:
        timers = self._engine.timers
        while timers and timers[0][0] <= now:
            if (name := timers[0][1]) in self._deferred or self._has_yet_to_hear(timers[0], now):
                until = now + self._timing.reorder_wait
                self._deferred.setdefault(name, ([], until))[0].append(heappop(timers))
                self._plan_review(now)
                continue
            try:
                self._alerts += run_next_timer(self._engine)
            except Exception as error:
                self._fail(error, self._engine.busy, now)

    def _has_yet_to_hear(self, timer: Timer, now: float) -> bool:
        """A wait is not over while the events that could end it are on their way."""
        due, name, row = timer
        if due <= now - LONGEST_HOLD:
            return False
        buffer = self._reorderer.buffers.get(name)
        if self._heard_until(name, due) < due or (buffer is not None and buffer.first_due < due):
            return True
        # A sender that reports no progress may have replaced a leftover before the abort.
        space = self._engine.spaces.get(name)  # loading one sets its timers again
        write = uncovered_write(space, row) if now < due + SILENCE else None
        since = due - self._timing.reorder_wait
        return write is not None and self.sources.has_silent_writer(name, since, write.source)

    def _fail(self, error: Exception, name: str | None, now: float) -> None:
        """State that was half changed proves nothing, so the namespace starts again."""
        if name is None or isinstance(error, StoreFailed):
            raise error
        self.stats.faults += 1
        self._faults = [*self._faults[-9:], format_exc()]
        self._alerts += self._engine.reset(name, "the monitor failed on its events", now)
