"""The engine inside an agent's process: bounded, and unable to crash the agent."""

import logging
import time
from collections.abc import Callable, Sequence

from monitor.engine.engine import Engine
from monitor.engine.store.resident import Resident
from monitor.model.alert import Alert, BranchName
from monitor.model.event import Event
from monitor.model.policy import Policy
from monitor.model.timing import Timing
from monitor.settings import Settings

log = logging.getLogger("rollwatch")

_UPKEEP_SECONDS = 1.0
_UPKEEP_EVENTS = 128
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
    """Not safe for threads: the core's lock covers it."""

    def __init__(
        self, settings: Settings, memory: int, announce: Callable[[list[Alert]], None]
    ) -> None:
        self.before_forgetting: Callable[[list[BranchName]], None] = lambda suspects: None
        self.engine = self._new(settings.timing._replace(hears_others=False), settings.policy)
        self._memory = memory
        self._announce = announce
        self._now = 0.0
        self._upkeep_at = 0.0
        self._until_upkeep = 0

    def feed(self, event: Event) -> None:
        now = self._now
        if event.ts is not None and event.ts > now:
            now = self._now = event.ts
        self._until_upkeep -= 1
        try:
            alerts = self.engine.feed(event, now)
        except Exception:
            alerts = self._start_again([event.namespace])
        if alerts:
            self._announce(alerts)
        if self._until_upkeep < 0 or now >= self._upkeep_at:
            self.upkeep()

    def upkeep(self) -> None:
        self._upkeep_at, self._until_upkeep = self._time() + _UPKEEP_SECONDS, _UPKEEP_EVENTS
        self._run(self.engine.tick)
        self._run(lambda now: self.engine.shrink(self._memory, now))

    def finish(self) -> None:
        self._run(self.engine.finish)

    def end_the_wait_for_effects(self) -> None:
        if any(space.calls and space.findings for space in self.engine.spaces.values()):
            self._now = self._time() + self.engine.timing.effect_wait
            self._run(self.engine.tick)

    def preview(self, events: Sequence[Event]) -> list[Alert]:
        try:
            return self.engine.preview(events, self._time()) if events else []
        except Exception:
            self._announce(self._start_again([event.namespace for event in events]))
            return []

    def undecided_sources(self, namespace: str, name: BranchName) -> list[BranchName]:
        try:
            return self.engine.undecided_sources(namespace, name.run, name.branch)
        except Exception:
            self._announce(self._start_again([namespace]))
            return []

    def knows_loser(self, namespace: str, name: BranchName) -> bool:
        try:
            return self.engine.knows_loser(namespace, name.run, name.branch)
        except Exception:
            self._announce(self._start_again([namespace]))
            return False

    def _new(self, timing: Timing, policy: Policy) -> Engine:
        engine = _Engine(timing, policy)
        engine.warn = lambda suspects: self.before_forgetting(suspects)
        return engine

    def _time(self) -> float:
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
