"""The engine inside an agent's process: bounded, and unable to crash the agent."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from monitor.engine.engine import Engine
from monitor.engine.state.tuning import Tuning
from monitor.engine.store.resident import Resident
from monitor.model.alert import Alert, BranchName
from monitor.model.event import Event
from monitor.model.policy import Policy
from monitor.model.timing import Timing
from monitor.settings import Settings

log = logging.getLogger("rollwatch")

_UPKEEP_SECONDS = 1.0
_UPKEEP_EVENTS = 128
_BATCH_EVENTS = 512
_BATCH_SECONDS = 0.25
# Only the worker must keep its saves small. Here, fewer and larger segments cost less.
_TUNING = Tuning(segment_moments=1024)
_FAILED = "the guard's engine failed, and has forgotten this namespace"


class _Engine(Engine):
    """Tells the guard which branches are under suspicion, before it forgets any of them."""

    warn: Callable[[list[BranchName]], None]

    def before_giving_up(self, space: Resident) -> None:
        involved = {each for f in space.findings.values() for each in (f.branch, *f.waits)}
        involved.update(*(space.branch(each).ancestors for each in list(involved)))
        firsts = (space.branch(each).first for each in involved if each)
        self.warn([BranchName(each.run or "", each.branch or "") for each in firsts])


class LocalEngine:
    """The core's lock covers it, and its own timer takes that lock.

    Judging many events in a row costs a third less than judging each as it comes. So if nobody is
    waiting for an event's alerts, it joins a batch. Every question first judges the batch.
    """

    def __init__(
        self,
        settings: Settings,
        memory: int,
        announce: Callable[[Sequence[Alert]], None],
        lock: threading.RLock,
    ) -> None:
        self._lock = lock
        self.is_batching = False
        self.is_mid_batch = False
        self._batch: list[Event] = []
        self.has_timer = False
        self.before_forgetting: Callable[[list[BranchName]], None] = lambda suspects: None
        self.engine = self._new(settings.timing._replace(hears_others=False), settings.policy)
        self._memory = int(memory)  # the compiled engine refuses a float, such as 1e8
        self._announce = announce
        self._now = 0.0
        self._upkeep_at = 0.0
        self._until_upkeep = 0

    def feed(self, event: Event) -> None:
        if not self.is_batching:
            if self.is_mid_batch:  # a callback's event must not overtake the rest
                return self._batch.append(event)
            if self._batch:
                self.judge_batch()
            return self._judge((event,))
        self._batch.append(event)
        if len(self._batch) >= _BATCH_EVENTS or not (self.has_timer or self._start_timer()):
            self.judge_batch()

    def defer(self, event: Event) -> None:
        """For an event that can wait for the next one that is fed, and so needs no timer.

        A batch is judged at the time of its last event. So it must span only a moment, or a wait
        could run out ahead of the event that had ended it.
        """
        batch = self._batch
        if batch and (
            len(batch) >= _BATCH_EVENTS or (event.ts or 0) - (batch[0].ts or 0) > _BATCH_SECONDS
        ):
            self.judge_batch()
        self._batch.append(event)

    def _start_timer(self) -> bool:
        """It judges the batch if the process falls idle."""
        timer = threading.Timer(_BATCH_SECONDS, self._on_timer)
        timer.name, timer.daemon = "rollwatch-judge", True
        with suppress(RuntimeError):  # out of threads, or the interpreter is shutting down
            timer.start()
            self.has_timer = True
        return self.has_timer

    def _on_timer(self) -> None:
        with self._lock:
            self.has_timer = False
            self.judge_batch()

    def judge_batch(self) -> None:
        # The engine may call back with a question when it is half-way through.
        while self._batch and not self.is_mid_batch:
            batch, self._batch, self.is_mid_batch = self._batch, [], True
            try:
                self._judge(batch)
            finally:
                self.is_mid_batch = False

    def _judge(self, events: Sequence[Event]) -> None:
        """All of them at the time of the last."""
        latest, space = events[-1].ts, None
        if latest is not None and latest > self._now:
            self._now = latest
        for event in events:
            try:
                if space is None or space.name != event.namespace:
                    space = self._admit(event.namespace)
                alerts = self.engine.judge(space, event)
            except Exception:
                alerts, space = self._start_again([event.namespace]), None
            if alerts:
                space = None  # a callback may do anything to the engine
                self._announce(alerts)
        self._until_upkeep -= len(events)
        if self._until_upkeep < 0 or self._now >= self._upkeep_at:
            self.upkeep()

    def _admit(self, namespace: str) -> Resident:
        timers = self.engine.timers
        if timers and timers[0][0] <= self._now:
            self._announce(self.engine.tick(self._now))
        return self.engine.admit(namespace, self._now)

    def upkeep(self) -> None:
        self._upkeep_at, self._until_upkeep = self._time() + _UPKEEP_SECONDS, _UPKEEP_EVENTS
        self._run(self.engine.tick)
        self._run(lambda now: self.engine.shrink(self._memory, now))

    def finish(self) -> None:
        self._run(self.engine.finish)

    def end_the_wait_for_effects(self) -> None:
        self.judge_batch()
        if any(space.calls and space.findings for space in self.engine.spaces.values()):
            self._now = self._time() + self.engine.timing.effect_wait
            self._run(self.engine.tick)

    def preview(self, events: Sequence[Event]) -> list[Alert]:
        now = self._time()
        try:
            return self.engine.preview(events, now) if events else []
        except Exception:
            self._announce(self._start_again([event.namespace for event in events]))
            return []

    def undecided_sources(self, namespace: str, name: BranchName) -> list[BranchName]:
        self.judge_batch()
        try:
            return self.engine.undecided_sources(namespace, name.run, name.branch)
        except Exception:
            self._announce(self._start_again([namespace]))
            return []

    def knows_loser(self, namespace: str, name: BranchName) -> bool:
        self.judge_batch()
        try:
            return self.engine.knows_loser(namespace, name.run, name.branch)
        except Exception:
            self._announce(self._start_again([namespace]))
            return False

    def _new(self, timing: Timing, policy: Policy) -> Engine:
        engine = _Engine(timing, policy, _TUNING)
        engine.warn = lambda suspects: self.before_forgetting(suspects)
        return engine

    def _time(self) -> float:
        """The engine's time never falls, so the batch is judged before it moves on."""
        self.judge_batch()
        self._now = max(time.time(), self._now)
        return self._now

    def _run(self, work: Callable[[float], list[Alert]]) -> None:
        try:
            alerts = work(self._time())
        except Exception:
            alerts = self._start_again([] if self.engine.busy else list(self.engine.spaces))
        self._announce(alerts)

    def _start_again(self, namespaces: Sequence[str]) -> list[Alert]:
        """An exception may have left them half changed, so nothing more is judged on them."""
        log.exception("the guard's engine failed")
        broken = self.engine
        suspects = dict.fromkeys([*namespaces, *filter(None, [broken.busy])])
        try:
            return [alert for name in suspects for alert in broken.reset(name, _FAILED, self._now)]
        except Exception:
            fresh = self.engine = self._new(broken.timing, broken.policy)
            names = suspects | dict.fromkeys(broken.records)
            return [alert for name in names for alert in fresh.reset(name, _FAILED, self._now)]
