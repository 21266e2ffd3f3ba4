"""Spares the engine in the process the runs in which nothing goes wrong, which are nearly all.

Judging is most of an event's cost. The recording and Kafka get every event at once all the same.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from monitor.model.event import Event
from monitor.sdk.core import Core
from monitor.sdk.tree import BranchState, Channel

MOST_EVENTS = 20_000

Reported = tuple[Event, BranchState | None]


@dataclass(slots=True)
class _Run:
    held: list[Reported] | None = field(default_factory=list)  # None once it is being judged
    open: int = 0  # how many of its branches


class Backlog:
    """Holds a run's events until one could lead to an alert. The core's lock covers it."""

    def __init__(self, core: Core, channel: Channel) -> None:
        self._core, self._channel = core, channel
        self._runs: OrderedDict[str, _Run] = OrderedDict()
        self._size = 0  # a run that is being judged counts as one event
        if not core.guarded:
            with core.lock:
                channel.hold = self._hold
                core.companions[self] = self

    def _hold(self, event: Event, branch: BranchState | None) -> Sequence[Reported]:
        if branch is None:
            return [(event, branch)]
        due, name = list(self._before(event)), branch.run.name
        if (run := self._runs.get(name)) is None:
            run = self._runs[name] = _Run()
            self._size += 1
            if self._size > MOST_EVENTS:
                due += self._make_room()
        op = event.op
        run.open += 1 if op == "fork" else -1 if op == "commit" or op == "abort" else 0
        is_plain = op in ("write", "read", "commit") or (op == "fork" and event.retry_of is None)
        if run.held is None or not is_plain or branch.lost or event.gap or self._matters(event):
            return [*due, *self._release(name), (event, branch)]
        run.held.append((event, branch))
        self._size += 1
        if len(run.held) > MOST_EVENTS // 10:
            due += self._release(name)
        elif op == "commit" and not run.open:
            self._settled(name)
        return due

    def _before(self, event: Event) -> Sequence[Reported]:
        """What else must be judged before this event."""
        return ()

    def _matters(self, event: Event) -> bool:
        return False

    def _settled(self, name: str) -> None:
        """Each branch of the run has committed."""

    def _release(self, name: str) -> Sequence[Reported]:
        if (run := self._runs.get(name)) is None or run.held is None:
            return ()
        held, run.held = run.held, None
        self._size -= len(held)
        return held

    def _make_room(self) -> list[Reported]:
        """The oldest runs go. One that is under way is judged from now on."""
        due: list[Reported] = []
        for _ in range(min(len(self._runs) - 1, 8)):
            name = next(iter(self._runs))
            held = self._release(name)
            if self._runs[name].open > 0:
                due += held
                self._runs.move_to_end(name)
            else:
                del self._runs[name]
                self._size -= 1
            if self._size <= MOST_EVENTS:
                break
        return due

    def close(self) -> None:
        """A branch that never ended is worth an alert."""
        with self._core.lock:
            for name in [name for name, run in self._runs.items() if run.open > 0]:
                for event, branch in self._release(name):
                    self._core.judge(self._channel, event, branch)


class EffectsBacklog(Backlog):
    """A finished run is kept, since its deed may be done again."""

    def __init__(self, core: Core, channel: Channel) -> None:
        super().__init__(core, channel)
        # The last run to call for a deed: with that run's name, and with an idempotency key.
        self._calls: OrderedDict[tuple[str | None, ...], str] = OrderedDict()
        self._is_again = False

    def _before(self, event: Event) -> Sequence[Reported]:
        self._is_again = event.op == "write" and event.status is None
        if event.status != "sent":
            return ()
        names: list[tuple[str | None, ...]] = [(event.key, event.run, None)]
        if event.idempotency_key:
            names.append((event.key, None, event.idempotency_key))
        due: list[Reported] = []
        for name in names:
            if (earlier := self._calls.pop(name, None)) is not None:
                self._is_again = True
                due += self._release(earlier)
            self._calls[name] = event.run or ""
            if len(self._calls) > MOST_EVENTS:
                self._calls.popitem(last=False)
        return due

    def _matters(self, event: Event) -> bool:
        return self._is_again


class StoreBacklog(Backlog):
    """Where nothing is declared, only what happens within one run can warn."""

    def __init__(self, core: Core, channel: Channel, is_atomic: Callable[[str], bool]) -> None:
        super().__init__(core, channel)
        self._is_atomic = is_atomic

    def _before(self, event: Event) -> Sequence[Reported]:
        if event.op != "fork" or event.discovered:
            return ()
        self._channel.hold = None  # an explicit branch's rollback can make any key count
        due = [each for name in list(self._runs) for each in self._release(name)]
        return sorted(due, key=lambda each: each[0].seq or 0)

    def _matters(self, event: Event) -> bool:
        return self._channel.hold is None or (event.key is not None and self._is_atomic(event.key))

    def _settled(self, name: str) -> None:
        self._release(name)
        del self._runs[name]
        self._size -= 1
