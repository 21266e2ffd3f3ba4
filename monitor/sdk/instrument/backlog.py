"""Keeps healthy runs, which are nearly all, from being judged by the engine in this process.

Judging is most of an event's cost. The recording and Kafka get every event at once all the same.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from monitor.model.event import Event
from monitor.sdk.core import Core
from monitor.sdk.tree import BranchState, Channel

Reported = tuple[Event, BranchState | None]

_PLAIN = frozenset(["fork", "read", "write", "commit"])


class _Run(Struct, eq=False):
    held: list[Reported] | None = []  # None once it is being judged
    open: int = 0  # how many of its branches
    is_dropped: bool = False  # it has committed, and the engine will never hear of it


class Backlog:
    """Holds a run's events until one could lead to an alert. The core's lock covers it.

    It holds at most `capacity` events. A run that is being judged counts as one.
    """

    def __init__(self, core: Core, channel: Channel, capacity: int = 20_000) -> None:
        self._core, self._channel, self._capacity = core, channel, capacity
        self._runs: OrderedDict[str, _Run] = OrderedDict()
        self._size = 0
        if not core.guarded:
            with core.lock:
                channel.hold = self._hold
                core.companions[self] = self

    def _hold(self, event: Event, branch: BranchState | None) -> Sequence[Reported]:
        """Returns the events that must be judged now."""
        if branch is None:
            return self._from_outside(event)
        name, op = branch.run.name, event.op
        if (run := self._runs.get(name)) is None:
            run = self._runs[name] = _Run()
            self._size += 1
        if op == "fork":
            # A later fork only links the branch to its piece of work.
            run.open += branch.counts[self._channel] <= 1
        elif op == "commit" or op == "abort":
            run.open -= 1
        earlier, held = self._meets(event, run), run.held
        due: Sequence[Reported] = ()
        is_plain = op in _PLAIN and not event.gap and branch.state != "lost"
        if earlier is not None or held is None or not is_plain:
            due = [*(earlier or ()), *self._release(run), (event, branch)]
        else:
            held.append((event, branch))
            self._size += 1
            if op == "commit" and not run.open:
                self._committed(name, run)
            elif len(held) * 10 > self._capacity:
                due = self._release(run)
        return due if self._size <= self._capacity else [*due, *self._make_room()]

    def _meets(self, event: Event, run: _Run) -> Sequence[Reported] | None:
        """If the event bears on earlier ones, those of them that the engine has yet to hear of."""
        return None

    def _from_outside(self, event: Event) -> Sequence[Reported]:
        return [(event, None)]

    def _committed(self, name: str, run: _Run) -> None:
        """Each branch of the run has committed, and none has been judged."""

    def _release(self, run: _Run | None) -> Sequence[Reported]:
        if run is None or run.held is None:
            return ()
        held, run.held = run.held, None
        self._size -= len(held)
        return held

    def _make_room(self) -> list[Reported]:
        """Drop the oldest finished runs. An old one that is under way is judged from now on."""
        due: list[Reported] = []
        for _ in range(min(len(self._runs) - 1, 8)):
            name, run = next(iter(self._runs.items()))
            held = self._release(run)
            if run.open > 0:
                due += held
                self._runs.move_to_end(name)
            else:
                del self._runs[name]
                self._size -= 1
            if self._size <= self._capacity:
                break
        return due

    def close(self) -> None:
        """Judge the runs that are still open, since a branch that never ended gets an alert."""
        with self._core.lock:
            for run in [run for run in self._runs.values() if run.open > 0]:
                for event, branch in self._release(run):
                    self._core.judge(self._channel, event, branch)


class EffectsBacklog(Backlog):
    """A finished run is kept, since its deed may be done again."""

    def __init__(self, core: Core, channel: Channel, capacity: int = 20_000) -> None:
        super().__init__(core, channel, capacity)
        # The last run to call for a deed: with that run's name, and with an idempotency key.
        self._calls: OrderedDict[tuple[str | None, ...], str] = OrderedDict()

    def _meets(self, event: Event, run: _Run) -> Sequence[Reported] | None:
        if event.status != "sent":
            return () if event.op == "write" and event.status is None else None
        names: list[tuple[str | None, ...]] = [(event.key, event.run, None)]
        if event.idempotency_key:
            names.append((event.key, None, event.idempotency_key))
        due: list[Reported] | None = None
        for name in names:
            if (earlier := self._calls.pop(name, None)) is not None:
                due = [*(due or ()), *self._release(self._runs.get(earlier))]
            self._calls[name] = event.run or ""
            if len(self._calls) > self._capacity:
                self._calls.popitem(last=False)
        return due


class StoreBacklog(Backlog):
    """Runs bear on each other only through keys that can page, and only if one of them loses.

    So two runs are judged once they meet on such a key, unless the first had committed by then.
    Of that one, the second needs only the value that it left.
    """

    def __init__(
        self, core: Core, channel: Channel, is_atomic: Callable[[str], bool], capacity: int = 20_000
    ) -> None:
        super().__init__(core, channel, capacity)
        self._can_page = is_atomic
        self._has_explicit_branches = False
        self._latest: dict[str, tuple[Event, _Run]] = {}  # the last event of each such key

    def _meets(self, event: Event, run: _Run) -> Sequence[Reported] | None:
        if (key := event.key) is None:
            is_explicit = event.op == "fork" and not event.discovered
            return self._let_any_key_page() if is_explicit else None
        if not self._can_page(key):
            return None
        latest = self._latest.get(key)
        self._latest[key] = event, run
        if latest is None:
            if len(self._latest) > self._capacity:
                self._forget_keys()
            return None
        last, other = latest
        if other is run:
            return None
        if not other.is_dropped:
            return self._release(other)
        if run.is_dropped:
            return None
        value = replace(last, op="write", run=None, branch=None, before=None, discovered=True)
        if run.held is None:
            return [(value, None)]
        run.held.append((value, None))
        self._size += 1
        return None

    def _from_outside(self, event: Event) -> Sequence[Reported]:
        """It is like a run of one event, which commits at once."""
        run = _Run(None, is_dropped=True)
        if (earlier := self._meets(event, run)) is None and event.op in ("read", "write"):
            return ()
        run.is_dropped = False
        return [*(earlier or ()), (event, None)]

    def _committed(self, name: str, run: _Run) -> None:
        self._release(run)
        run.is_dropped = True
        del self._runs[name]
        self._size -= 1

    def _let_any_key_page(self) -> Sequence[Reported] | None:
        """An explicit branch promises to leave nothing anywhere."""
        if self._has_explicit_branches:
            return None
        self._has_explicit_branches, self._can_page = True, lambda key: True
        held = [(each, run) for run in self._runs.values() for each in self._release(run)]
        held.sort(key=lambda each: each[0][0].seq or 0)
        self._latest |= {event.key: (event, run) for (event, _), run in held if event.key}
        return [each for each, _ in held]

    def _forget_keys(self) -> None:
        """Half may stay. Those that matter most are the keys that may hold a loser's write."""
        kept = sorted(self._latest.items(), key=lambda each: not each[1][1].is_dropped)
        self._latest = dict(kept[-self._capacity // 2 :])
