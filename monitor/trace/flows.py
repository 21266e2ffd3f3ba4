"""Who saw which value in a namespace, as the engine judged it, with every fate known."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, pairwise
from operator import attrgetter
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from monitor.engine.engine import Engine
from monitor.engine.history import judge
from monitor.engine.rules.deeds import to_compensate
from monitor.engine.state.deeds import calls_of, was_made
from monitor.engine.state.namespace import Key, Space
from monitor.engine.state.rows import (
    LOST,
    OPEN,
    OUTSIDER,
    ROLLBACK,
    WRITE,
    WRONG,
    Branch,
    Call,
    Step,
)
from monitor.engine.state.stamps import MICROS
from monitor.engine.state.versions import (
    LOOK_BACK,
    below,
    candidates,
    checkpoint_of,
    counts_at,
    held_at,
)
from monitor.engine.store.resident import Resident
from monitor.model.alert import Alert
from monitor.model.event import ABSENT, INCREMENT, Event
from monitor.model.policy import Policy
from monitor.model.timing import Timing
from monitor.trace.result import ACCEPTED_BY, DISCARDED_BRANCH, DISCARDED_BY, DISCARDED_RUN

_MOMENT = attrgetter("moment")
_Name = tuple[str | None, str | None]  # run and branch


class TracedRead(Struct, frozen=True, gc=False):
    """A read or a scan."""

    reader: Branch
    event: Event
    number: int  # its place among the namespace's events
    at: int  # whatever has a higher id came after it
    moment: int  # whose state it saw


class _KeyRead(TracedRead, frozen=True, gc=False):
    saw: Step


class _Look(Struct, frozen=True, gc=False):
    event: Event
    at: int


class Value(Struct, frozen=True, gc=False):
    """What a reader can meet: a write that has not lost, a loser's, or an erased one's lack."""

    how: Literal["derived", "leftover", "erased"]  # "derived" is bad only if its writer was harmed
    step: int
    culprit: int  # who wrote or erased it


class Exposure(Struct, gc=False):
    reads: list[TracedRead] = []
    spans: list[tuple[int, int]] = []  # from and until which moment a scan would have met it


class Flow:
    """One namespace. Each key is worked out when it is first asked about."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.alerts: list[Alert] = []
        self.events = 0
        self.discarded_by: dict[int, str] = {}  # by branch
        self._reads: defaultdict[str, list[_KeyRead]] = defaultdict(list)
        self._scans: dict[str, list[TracedRead]] = {}
        self._prefix_lengths: list[int] = []
        self._exposures: dict[str, dict[Value, Exposure]] = {}
        self._at_end: dict[str, set[Value]] = {}
        self._looks: defaultdict[str, list[_Look]] = defaultdict(list)  # by key
        self._looks_by_branch: dict[str, dict[_Name, list[int]]] = {}
        self.outside_readers: dict[str, set[str]] = {}  # by key: sources, since its last write
        self._outside_updates: set[int] = set()
        self._increments: set[int] = set()
        self._folded_in: dict[str, set[int]] = {}
        self._summed: dict[str, dict[int, Step]] = {}

    def note_read(self, reader: Branch, event: Event, saw: Step, moment: int) -> None:
        if not event.inspect:
            head = self.space.head
            self._reads[saw.key].append(
                _KeyRead(reader, event, head.events, head.moment, moment, saw)
            )

    def note_look(self, event: Event, key: str) -> None:
        """`note_read` is not told of a key that nobody has written yet."""
        if event.branch is not None:
            self._looks[key].append(_Look(event, self.space.head.moment))
        elif event.source is not None:
            self.outside_readers.setdefault(key, set()).add(event.source)

    def note_write(self, event: Event, key: str) -> None:
        """An outsider has no name, but its source ties its write to its read."""
        readers = self.outside_readers.pop(key, ())
        is_outside_update = event.branch is None and event.source in readers
        is_increment = event.labels is not None and INCREMENT in event.labels
        if not (is_outside_update or is_increment) or key not in self.space.keys:
            return
        write = self.space.steps[self.space.keys[key].steps[-1]]
        if write.kind != WRITE or write.event is not event:
            return
        # With no `before`, an outsider's increment only restates the sum, after a rollback.
        may_repair = not write.branch and (is_outside_update or event.before is not None)
        if may_repair and self._takes_back(write):
            return
        if may_repair and is_increment and self._restores_the_sum(write):
            return
        if may_repair:
            self._outside_updates.add(write.id)
        if is_increment:
            self._increments.add(write.id)

    def _restores_the_sum(self, write: Step) -> bool:
        """Whether it makes up for the losers' increments that came just before it."""
        last = next(islice(self.owed(write.key), 1, None), None)
        return last is not None and last.digest == write.digest != write.event.before

    def _takes_back(self, write: Step) -> bool:
        """Whether it gives the key the value that it had before its last writer's changes."""
        earlier = islice(self.owed(write.key), 1, LOOK_BACK)
        last = next(earlier, None)
        if last is None or not last.branch or write.digest is None:
            return False
        return next((s.digest for s in earlier if s.branch != last.branch), None) == write.digest

    def note_discard(self, labels: dict[str, str]) -> None:
        if branch := self.space.named(labels.get(DISCARDED_RUN), labels.get(DISCARDED_BRANCH)):
            self.discarded_by[branch.id] = labels[DISCARDED_BY]

    def note_scan(self, event: Event) -> None:
        space = self.space
        reader, at = space.named(event.run, event.branch) or OUTSIDER, space.head.moment
        moment = checkpoint_of(space, reader) if event.snapshot and reader.id else at
        read = TracedRead(reader, event, space.head.events, at, moment)
        self._scans.setdefault(event.prefix or "", []).append(read)

    def close(self) -> None:
        self.space.witness = None  # a cycle would keep both in memory
        for scans in self._scans.values():
            scans[:] = sorted((each for each in scans if each.reader.state != LOST), key=_MOMENT)
        self._prefix_lengths = sorted(set(map(len, self._scans)))

    def branches_of(self, run: str | None) -> list[Branch]:
        """Oldest first."""
        if (members := self.space.runs.get(run)) is None:
            return []
        ids = list(members.names.values())
        if members.size > len(ids):
            ids += self._renamed.get(run, ())
        return [self.space.branches[each] for each in sorted(ids)]

    @cached_property
    def _renamed(self) -> dict[str | None, list[int]]:
        """By run, the branches whose names later ones have taken."""
        found: dict[str | None, list[int]] = {}
        for branch in filter(attrgetter("renamed"), self.space.branches.values()):
            found.setdefault(branch.first.run, []).append(branch.id)
        return found

    @cached_property
    def writes(self) -> dict[int, list[Step]]:
        """By branch, oldest first. Outsiders' are under 0."""
        found: dict[int, list[Step]] = {}
        for step in self.space.steps.values():
            if step.kind == WRITE:
                found.setdefault(step.branch, []).append(step)
        return found

    @cached_property
    def _set_by_hand(self) -> dict[str, int]:
        return {write.key: write.id for write in self.writes.get(OUTSIDER.id, ())}

    @cached_property
    def _calls(self) -> dict[int, Call]:
        """By the write that has the last word on each."""
        return {call.at: call for call in self.space.calls.values() if was_made(call)}

    def damage(self) -> Iterator[Value]:
        """Every loser's value and every erasure that a reader could have met."""
        space = self.space
        losers = {each.id for each in space.branches.values() if each.state == LOST}
        lost = {step.key for step in space.steps.values() if step.branch in losers}
        for key in space.keys.values():
            if key.has_erasure or key.name in lost:
                yield from (value for value in self._exposed(key) if value.how != "derived")

    def reads_of(
        self, value: Value, passed: dict[tuple[str, str, int], int]
    ) -> Iterator[TracedRead]:
        """By readers that have not lost. `passed` remembers scans, so that each is given once."""
        name = self.space.steps[value.step].key
        if (exposure := self._exposed(self.space.keys[name]).get(value)) is None:
            return
        yield from (read for read in exposure.reads if self._depends(read, value))
        prefixes = (name[:length] for length in self._prefix_lengths if length <= len(name))
        for prefix in filter(self._scans.__contains__, prefixes):
            scans, group = self._scans[prefix], (self.space.name, prefix)
            for start, end in exposure.spans:
                place = _unpassed(passed, group, bisect_left(scans, start, key=_MOMENT))
                while place < len(scans) and (scan := scans[place]).moment < end:
                    if self._depends(scan, value) and not self._saw_its_own(scan, name):
                        passed[*group, place] = place + 1
                        yield scan
                    place = _unpassed(passed, group, place + 1)

    def at_end(self, name: str) -> set[Value]:
        """What the key holds, and what it will if the branches that are still open lose."""
        if name not in self._at_end:
            space, key = self.space, self.space.keys[name]
            step, moment = space.steps[key.held], space.head.moment
            found = self._at_end[name] = set(self._values(key, step, moment))
            while step.kind == WRITE and space.branch(step.branch).state == OPEN:
                step, moment = below(space, key, step), step.id - 1
                found.update(self._values(key, step, moment))
            rightful = self.rightful(key, space.head.moment)
            found.add(Value("derived", rightful.id, rightful.branch))
            found -= {each for each in found if each.how == "erased" and each.step != rightful.id}
        return self._at_end[name]

    def remains(self, value: Value, is_repeat: bool = False) -> bool:
        """Whether it is still to be repaired. Putting a key back does not take back a payment."""
        step = self.space.steps[value.step]
        if value.how == "erased" or not step.event.irreversible:
            is_in_the_sum = value.how != "erased" and step.id in self.summed(step.key)
            return is_in_the_sum or value in self.at_end(step.key)
        if not self.took_place(step) or self.is_compensated(step):
            return False
        if self.set_by_hand_at(step.key) > step.id:
            return False
        # A retry can have taken the effect over, by using its idempotency key.
        is_judged = is_repeat or self._has_lost(step)
        return not is_judged or self._calls[step.id] in to_compensate(
            self.space, step.event.run, step.key
        )

    def set_by_hand_at(self, name: str) -> int:
        """When an outsider last wrote the key, or 0."""
        return self._set_by_hand.get(name, 0)

    def took_place(self, effect: Step) -> bool:
        """Or may have. A call that reports `sent` and then `done` counts once."""
        return effect.id in self._calls

    def is_compensated(self, effect: Step) -> bool:
        return self._calls[effect.id].undo is not None

    def calls(self, run: str | None, key: str) -> list[Call]:
        return calls_of(self.space, Event(self.space.name, "write", run, key=key))

    def unwanted_effects(self, run: str | None, key: str) -> list[Step]:
        """The writes of a deed that are to be compensated, or have been."""
        calls = filter(was_made, self.calls(run, key))
        unwanted = [*to_compensate(self.space, run, key), *(each for each in calls if each.undo)]
        return [self.space.steps[call.at] for call in unwanted]

    def would_be_repeated(self, write: Step) -> bool:
        """Whether running its branch again would add to it, rather than do the same over it."""
        if write.event.irreversible:
            return write.event.idempotency_key is None
        return not write.retracted_by and self.is_update(write)

    def is_update(self, write: Step) -> bool:
        """Whether its writer read the key or added to it, so the new value holds the old one."""
        if write.id in self._outside_updates or write.id in self._increments:
            return True
        if (looks := self._looks_by_branch.get(write.key)) is None:
            looks = self._looks_by_branch[write.key] = {}
            for look in self._looks.get(write.key, ()):
                looks.setdefault((look.event.run, look.event.branch), []).append(look.at)
        first = self.space.branch(write.branch).first
        moments = looks.get((first.run, first.branch), ())
        # Earlier ones were by another branch of its name.
        return bisect_left(moments, write.branch) < bisect_left(moments, write.id)

    def summed(self, name: str) -> dict[int, Step]:
        """If the key ends in an increment, the writes that make up its sum, newest first."""
        if name not in self._summed:
            found = self._summed[name] = {}
            for step in map(self.space.steps.__getitem__, reversed(self.space.keys[name].steps)):
                if step.kind != ROLLBACK and not step.retracted_by:
                    if found or step.id in self._increments:
                        found[step.id] = step
                    if step.id not in self._increments:
                        break
        return self._summed[name]

    def is_updated_outside(self, name: str) -> bool:
        return not self._outside_updates.isdisjoint(self.folded_in(name))

    def folded_in(self, name: str) -> set[int]:
        """The writes that are part of what the key ought to hold: the last, and through each
        update the one before it."""
        if name not in self._folded_in:
            found = self._folded_in[name] = set()
            for write in self.owed(name):
                found.add(write.id)
                if not self.is_update(write):
                    break
        return self._folded_in[name]

    def owed(self, name: str) -> Iterator[Step]:
        """The key's values, newest first, but for those that lost or were taken back."""
        for step in map(self.space.steps.__getitem__, reversed(self.space.keys[name].steps)):
            if step.kind not in (ROLLBACK, WRONG) and not (
                step.retracted_by or self._has_lost(step)
            ):
                yield step

    def rightful(self, key: Key, moment: int) -> Step:
        """The newest write of a branch that has committed, or of an outsider."""
        space = self.space
        owed = (each for each in candidates(space, key, moment) if not self._is_open(each))
        return next(owed, space.steps[key.steps[0]])

    def _exposed(self, key: Key) -> dict[Value, Exposure]:
        if key.name not in self._exposures:
            found = self._exposures[key.name] = defaultdict(Exposure)
            for start, end in pairwise([*key.steps, self.space.head.moment + 1]):
                for value in self._values(key, held_at(self.space, key, start), start):
                    found[value].spans.append((start, end))
            for read in self._reads.get(key.name, ()):
                for value in self._values(key, read.saw, read.moment):
                    found[value].reads.append(read)
        return self._exposures[key.name]

    def _values(self, key: Key, saw: Step, moment: int) -> Iterator[Value]:
        space = self.space
        if not self._has_lost(saw):
            yield Value("derived", saw.id, saw.branch)
            if not key.has_erasure:
                return
        rightful = self.rightful(key, moment)
        if saw.digest is not None and saw.digest == rightful.digest:
            if saw.id != rightful.id:
                yield Value("derived", rightful.id, rightful.branch)
            return
        if self._has_lost(saw) and not self._is_excused(key, saw):
            yield Value("leftover", saw.id, saw.branch)
        erasers = [each for each in rightful.erasers if each <= moment]
        if erasers and max(saw.age, held_at(space, key, moment).age) < rightful.age:
            yield Value("erased", rightful.id, space.steps[erasers[-1]].branch)

    def _is_excused(self, key: Key, value: Step) -> bool:
        """What stands after a compensation is whatever the other side says."""
        return value.kind == WRONG and below(self.space, key, value).event.irreversible

    def _depends(self, read: TracedRead, value: Value) -> bool:
        if read.reader.state == LOST:
            return False
        # An ancestor may look at its candidates until they lose.
        writer = self.space.branch(value.culprit)
        judging = value.how == "leftover" and read.reader.id in writer.ancestors
        return not judging or self.space.branch(writer.lost_with).aborted_at <= read.at

    def _saw_its_own(self, scan: TracedRead, name: str) -> bool:
        if not scan.event.snapshot:
            return False
        own = islice(reversed(self.space.keys[name].steps), LOOK_BACK)
        return any(
            (step.kind, step.branch) == (WRITE, scan.reader.id) and counts_at(step, scan.at)
            for step in (self.space.steps[each] for each in own if scan.moment < each <= scan.at)
        )

    def is_only_absent(self, value: Value) -> bool:
        """Whether all that a reader meets is a missing entry."""
        step = self.space.steps[value.step]
        if value.how == "leftover":
            return step.digest == ABSENT
        left = self.space.steps[self.space.steps[step.erasers[-1]].holds]
        return ABSENT in (step.digest, left.digest) or (left.digest is None and not left.covered)

    def _has_lost(self, step: Step) -> bool:
        return self.space.branch(step.branch).state == LOST

    def _is_open(self, step: Step) -> bool:
        return self.space.branch(step.branch).state == OPEN


def _unpassed(passed: dict[tuple[str, str, int], int], group: tuple[str, str], place: int) -> int:
    skipped = []
    while (*group, place) in passed:
        skipped.append(place)
        place = passed[*group, place]
    passed.update(((*group, each), place) for each in skipped)
    return place


class _RecordingEngine(Engine):
    def __init__(self, timing: Timing | None, policy: Policy | None) -> None:
        super().__init__(timing, policy)
        self.flows: dict[str, Flow] = {}

    def open_space(self, name: str, now: float) -> Resident:
        space = super().open_space(name, now)
        flow = self.flows[name] = Flow(space)
        space.witness = flow.note_read
        return space

    def feed(self, event: Event, now: float, late: bool = False) -> list[Alert]:
        alerts = Engine.feed(self, event, now, late)
        flow, op, key = self.flows[event.namespace], event.op, event.key
        flow.events += 1
        if op == "write" and key is not None:
            if flow.outside_readers or event.labels:  # most writes need no note
                flow.note_write(event, key)
        elif op == "read" and not event.inspect:
            if key is not None:
                flow.note_look(event, key)
            # A query's filter only passed over rows: those that it returned are reads of their own.
            elif event.since is None or event.digest is None:
                flow.note_scan(event)
        elif event.labels and DISCARDED_BY in event.labels:
            flow.note_discard(event.labels)
        return alerts


def _with_acceptances_stamped(events: Iterable[Event]) -> Iterator[Event]:
    """An acceptance has no `seq`. Among clocks' stamps it would pass for a race with the event
    before it, however much earlier that was; a worker had judged that one by then."""
    clocked: dict[str, int] = {}  # by namespace, the highest stamp so far
    for event in events:
        if event.seq is not None:
            if event.clock is not None:
                clocked[event.namespace] = max(event.seq, clocked.get(event.namespace, event.seq))
        elif event.namespace in clocked and event.labels and ACCEPTED_BY in event.labels:
            stamp = max(clocked[event.namespace], round((event.ts or 0) * MICROS))
            event = replace(event, seq=stamp, source=ACCEPTED_BY)
        yield event


def judge_flows(
    events: Sequence[Event], now: float, timing: Timing | None, policy: Policy | None
) -> dict[str, Flow]:
    """As `check` judges them. Time stands still, so the engine forgets nothing."""
    engine = _RecordingEngine(timing, policy)
    if any(ACCEPTED_BY in labels for labels in filter(None, map(attrgetter("labels"), events))):
        events = list(_with_acceptances_stamped(events))
    for alert in judge(events, now, engine):
        engine.flows[alert.namespace].alerts.append(alert)
    for flow in engine.flows.values():
        flow.close()
    return engine.flows
