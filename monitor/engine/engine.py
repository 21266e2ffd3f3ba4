"""The engine: events in order and the time go in, alerts come out."""

from collections.abc import Iterable, Sequence
from copy import copy
from math import inf
from typing import Final

from msgspec import msgpack
from msgspec.structs import replace
from mypy_extensions import mypyc_attr

from monitor.engine.apply import late as lateness
from monitor.engine.apply.branches import (
    fall_silent,
    hear,
    on_abort,
    on_commit,
    on_fork,
    on_replay,
    start,
)
from monitor.engine.apply.read_write import on_advance, on_read, on_write
from monitor.engine.apply.restores import on_restore
from monitor.engine.apply.sight import report_gap
from monitor.engine.apply.undos import on_undo
from monitor.engine.eviction.budget import fit_in_memory, make_room
from monitor.engine.eviction.tombstones import is_evicted
from monitor.engine.signals import EVENT
from monitor.engine.state.holes import note_dropped, note_missed_branches, note_missed_changes
from monitor.engine.state.indexes import index_sent
from monitor.engine.state.namespace import Space, within
from monitor.engine.state.overlay import look_up
from monitor.engine.state.preview import sandbox
from monitor.engine.state.registry import Registry, plan_sweep
from monitor.engine.state.rows import (
    COMMITTED,
    LOST,
    OPEN,
    OUTSIDER,
    SURVIVED,
    UNTIL_FURTHER_NOTICE,
    Branch,
)
from monitor.engine.store.archiving import archive_settled, drop_segments
from monitor.engine.store.loading import OutOfReach, load_keys, load_runs
from monitor.engine.store.needs import ON_KEYS, doubt_keys, is_plain, need_of
from monitor.engine.store.resident import Resident
from monitor.engine.store.stored import Record
from monitor.engine.timers import drop_idle_timers, run_next_timer
from monitor.engine.verdicts.alerting import publish
from monitor.engine.verdicts.findings import resume, review
from monitor.engine.verdicts.foresight import paused_repeats, without_compensable
from monitor.model.alert import Alert, BranchName
from monitor.model.event import Event, share_names

_RARE_HANDLERS: Final = {"advance": on_advance, "restore": on_restore, "replay": on_replay}
_MOST_FORETOLD: Final = 1000
_SAMPLE_EVERY: Final = 31  # a prime, so that it does not fall in step with the runs
_LABEL_BYTES: Final = 70  # besides the text
_CACHE_SHARE: Final = 0.6  # of the memory, where the store is in it too
_TOMBSTONES_SHARE: Final = 0.25  # the guard's memory is mostly for its open branches
_SHRUNK_TO: Final = 0.85
_WEIGH_EVERY: Final = 256  # moments
_NEEDS_THE_FORGOTTEN: Final = "an event refers to history for which the monitor had no room"
_DROPPED: Final = "the monitor had to forget history early, on which this event may depend"


def _apply(
    space: Space, event: Event, lacks_past: bool = False, replaces_evicted: bool = False
) -> None:
    """`replaces_evicted` is about the branch that the event starts, if it starts one."""
    head, now = space.head, space.now
    head.heard = now
    head.events += 1
    name, op, run_name = event.branch, event.op, event.run
    if name is None:
        branch = OUTSIDER
    else:
        run = look_up(space.runs, run_name)
        branch_id = run.names.get(name) if run is not None else None
        if branch_id is None:
            branch = start(space, event, None)
        else:
            branch = space.branches[branch_id]
            if branch.state != OPEN and op == "fork" and not _is_its_own(space, branch, event):
                branch = start(space, event, branch)
            elif branch.silent:
                hear(space, branch)
            else:
                branch.heard = now
                space.note_change(branch.id)
        branch.sent += 1
        if op != "read" and run_name is not branch.first.run:
            share_names(event, space.name, branch.first)
    if lacks_past:
        branch.fork_missed |= branch.sent == 1 and bool(branch.id)
        branch.mixed |= replaces_evicted and branch.sent == 1
        if branch.mixed and event.generation is not None:
            head.regressed = True  # whether its generation counts rests on its evicted outcome
            event = replace(event, generation=None)
        report_gap(space, branch, _NEEDS_THE_FORGOTTEN, event)
        if op in ("undo", "restore"):
            note_missed_changes(space, event)  # it may have changed keys that are not in memory
    if not space.late or lateness.admit(space, branch, event):
        for listener in EVENT[op].listeners:
            listener(space, branch, event)
        _handle(op, space, branch, event)


def _handle(op: str, space: Space, branch: Branch, event: Event) -> None:
    """Compiled code calls a function by its name far faster than one from a table."""
    if op == "read":
        on_read(space, branch, event)
    elif op == "write":
        on_write(space, branch, event)
    elif op == "undo":
        on_undo(space, branch, event)
    elif op == "fork":
        on_fork(space, branch, event)
    elif op == "abort":
        on_abort(space, branch, event)
    elif op == "commit":
        on_commit(space, branch, event)
    else:
        _RARE_HANDLERS[op](space, branch, event)


def _is_its_own(space: Space, ended: Branch, fork: Event) -> bool:
    return space.late and lateness.belongs_to(space, ended, fork)


def _apply_with_past(space: Resident, event: Event, lacks_past: bool) -> None:
    head, notes, now = space.head, space.notes, space.now
    if now < head.dropped.until:
        said_at = notes.dropped_said_at
        if said_at is None or now >= said_at + space.timing.retention:
            notes.dropped_said_at = now
            report_gap(space, OUTSIDER, _DROPPED, event)
    if lacks_past:
        dropped = head.dropped
        note_dropped(space, max([space.archive.top, *(each.moment for each in head.evicted)]))
        if event.op in ON_KEYS:
            doubt_keys(space, event)
        _apply(space, event, lacks_past, is_evicted(space, event))
        head.dropped = dropped  # the segments were out of reach only for this event
    else:
        _apply(space, event)


@mypyc_attr(allow_interpreted_subclasses=True)
class Engine(Registry):
    """Judges each namespace on its own. Times are epoch seconds, and must not fall."""

    def feed(self, event: Event, now: float, late: bool = False) -> list[Alert]:
        """`late` says that an event with a higher `seq` has already been fed."""
        timers = self.timers
        alerts = self.tick(now) if timers and timers[0][0] <= now else []
        space = self.admit(event.namespace, now)
        space.late = late
        alerts += self.judge(space, event)
        return alerts

    def admit(self, name: str, now: float) -> Resident:
        """The namespace, ready to `judge` events of this time. The timers must have run."""
        space, sweep_by = self.enter(name, now), now + self.timing.retention
        if space.head.sweep_due > sweep_by:
            plan_sweep(space, sweep_by)
        return space

    def judge(self, space: Resident, event: Event) -> Sequence[Alert]:
        head = space.head
        self.stats.events += 1
        if not head.events % _SAMPLE_EVERY:
            self._keep_house(space, event)
        if not space.has_past or is_plain(space, event):
            _apply(space, event)
        else:
            _apply_with_past(space, event, not self._bring_back(space, event))
        alerts = publish(space, self.policy) if space.verdicts else ()
        is_due = head.moment >= space.review_at or (
            head.moment >= space.notes.archive_at and event.op in ("commit", "abort")
        )
        if is_due and (more := self._review(space, event)):
            return [*alerts, *more]
        return alerts

    def _bring_back(self, space: Resident, event: Event) -> bool:
        """Loads what the event needs. False says that it cannot have it."""
        if event.run not in space.runs and event.run in space.archive.runs:
            load_runs(space, self.store, [event.run])
        try:
            while wanted := need_of(space, event):
                load_keys(space, self.store, wanted, self.room)
        except OutOfReach:
            return False
        return True

    def _review(self, space: Resident, event: Event) -> list[Alert]:
        """Archives at points that only the events decide, and keeps the namespace in its room."""
        moment, notes = space.head.moment, space.notes
        if self.room == inf:
            space.review_at = moment + _WEIGH_EVERY
            return []
        ends_a_run = event.op in ("commit", "abort") and not space.runs[event.run].open
        wait = self.tuning.wait_for_a_run
        if moment >= notes.archive_at + (0 if ends_a_run else wait):
            archive_settled(space, self.store, spare_checkpoints=True)
        elif moment < space.review_at:
            return []
        space.review_at = min(notes.archive_at + wait, moment + _WEIGH_EVERY)
        room = max(self.room, self.tuning.least_memory)
        return fit_in_memory(self, space, room, space.now) if space.weigh() > room else []

    def tick(self, now: float) -> list[Alert]:
        """Run the timers, each at its own time, so that a backlog is judged as if live."""
        alerts: list[Alert] = []
        while self.timers and self.timers[0][0] <= now:
            alerts += run_next_timer(self)
        return alerts

    def finish(self, now: float) -> list[Alert]:
        """No event will follow: say what is known, and what was left open."""
        alerts = self.tick(now)
        loaded = set(self.spaces)
        for name in [n for n, record in self.records.items() if n in loaded or record.is_precious]:
            space = self.enter(name, now)
            space.now, space.impatient, space.final = now, True, True
            for finding_id in list(space.findings):
                review(space, space.findings[finding_id])
            for branch_id in sorted(each for run in space.runs.values() for each in run.open):
                fall_silent(space, space.branches[branch_id])
            alerts += publish(space, self.policy)
            space.impatient = space.final = False
            if name not in loaded:
                self.unload(space)
        return alerts

    def clear(self) -> None:
        """Forget every namespace, without a word. The counts of what was judged stay."""
        for space in filter(None, map(self.find, list(self.records))):
            self.close_space(space)
        self.timers.clear()

    def foretell(self, events: list[Event], now: float, unheard: frozenset[str]) -> list[Alert]:
        """The damage in one namespace's events that no missing event can overturn.

        `unheard` are the sources that are behind. The events are to be fed later, and will
        then not raise it again.
        """
        found = self.preview(events, now, is_incomplete=True)
        alerts = [each for each in found if each.event_class == "byzantine_rollback"]
        if alerts := without_compensable(alerts, self.find(events[0].namespace), events, unheard):
            head = self.admit(alerts[0].namespace, now).head
            alerts = alerts[: _MOST_FORETOLD - len(head.foretold)]
            head.foretold = (*head.foretold, *(each.id for each in alerts))
        return alerts

    def preview(
        self, events: Iterable[Event], now: float, is_incomplete: bool = False
    ) -> list[Alert]:
        """What feeding these would raise. Changes nothing.

        It assumes the worst of what is undecided, or the best if other events may be missing.
        """
        alerts: list[Alert] = []
        twins: dict[str, Resident] = {}
        events = list(events)
        for event in events:
            if space := self.find(event.namespace):
                load_runs(space, self.store, [event.run])
        for event in events:
            twin = twins.get(event.namespace) or self._twin(event.namespace, now, is_incomplete)
            twins[event.namespace] = twin
            try:
                if twin.has_past and (wanted := need_of(twin, event)):
                    self._touched.add(space := self.spaces[twin.name])
                    load_keys(space, self.store, wanted, self.room)
                    return self.preview(events, now, is_incomplete)
            except OutOfReach:
                _apply_with_past(twin, event, lacks_past=True)
            else:
                _apply_with_past(twin, event, lacks_past=False)
            alerts += publish(twin, self.policy)
        for twin in twins.values() if is_incomplete else ():
            for finding in paused_repeats(twin):
                resume(twin, finding)
                alerts += publish(twin, self.policy)
        return alerts

    def _twin(self, name: str, now: float, is_incomplete: bool) -> Resident:
        space = self.spaces.get(name)
        if space is None:
            self.inherit(space := self.new_space(name, Record(now)))
        twin = sandbox(space)
        twin.notes, twin.now, twin.late = copy(space.notes), now, False
        twin.loaded = space.loaded.copy()
        if is_incomplete:
            twin.head.unheard = UNTIL_FURTHER_NOTICE
        else:
            twin.alerted = {}  # an act is refused even if its alert has gone out before
            twin.impatient = twin.cautious = True
        return twin

    def knows_loser(self, namespace: str, run: str, branch: str) -> bool:
        if space := self.find(namespace):
            load_runs(space, self.store, [run])
        known = space.named(run, branch) if space else None
        return known is not None and known.state == LOST

    def undecided_sources(self, namespace: str, run: str, branch: str) -> list[BranchName]:
        """Whose fate the reads of this branch and its descendants still rest on.

        A writer that has committed into an ancestor of the reader is not among them.
        """
        space = self.find(namespace)
        root = space.named(run, branch) if space else None
        if space is None or root is None:
            return []
        sources = set()
        for reader in space.subtree(root):
            for finding in map(space.findings.__getitem__, space.waiters.get(reader.id, ())):
                if finding.kind != "read" or finding.branch != reader.id:
                    continue
                writer = space.branch(space.steps[finding.step].branch)
                if writer.state in (OPEN, COMMITTED):
                    line = map(space.branch, (writer.id, *writer.ancestors))
                    undecided = [b for b in line if b.state == OPEN and not within(root, b.id)]
                    if any(not within(each, root.id) for each in undecided):
                        sources.add(BranchName(writer.first.run or "", writer.first.branch or ""))
        return sorted(sources)

    def lose_events(self, namespace: str, reason: str, now: float, always: bool) -> list[Alert]:
        """Events were never judged. With no branch open, that is said only if `always`."""
        space = self.enter(namespace, now)
        note_missed_changes(space)
        note_missed_branches(space, now + self.timing.branch_timeout)
        opened = [branch for branch in space.branches.values() if branch.state == OPEN]
        for branch in opened or ([OUTSIDER] if always else []):
            if not branch.gap:
                report_gap(space, branch, reason)
        return publish(space, self.policy)

    def lose_source(self, namespace: str, source: str, reason: str, now: float) -> list[Alert]:
        """A process vanished, and its last events may have gone with it."""
        space = self.enter(namespace, now)
        head = space.head
        note_missed_changes(space)
        head.unheard, head.unheard_source = head.moment, source
        own = [b for b in space.branches.values() if b.state == OPEN and b.first.source == source]
        for branch in [each for each in own if not each.gap] or [OUTSIDER]:
            report_gap(space, branch, reason)
        for verdict in space.verdicts:
            verdict.source = source
        return publish(space, self.policy)

    def lose_any_events(self, reason: str, now: float) -> list[Alert]:
        """Events of unknown namespaces were never judged."""
        alerts, loaded = [], set(self.spaces)
        records = self.records.items()
        hit = loaded.union(name for name, each in records if each.open_branches or not each.due)
        self.missed_until = now + self.timing.branch_timeout
        for name in sorted(hit):
            alerts += self.lose_events(name, reason, now, always=False)
            if name not in loaded:
                self.unload(self.spaces[name])
        return alerts

    def reset(self, namespace: str, reason: str, now: float) -> list[Alert]:
        """Forget all but a namespace's head, and say so once for each `retention`."""
        self.busy, timing = None, self.timing
        old = self.enter(namespace, now)
        lasting = old.slots or old.calls or any(b.state == LOST for b in old.branches.values())
        told = [each for each in old.sent.values() if not (each.culprit or each.victim)]
        space = self.renew(old)
        space.sent = {each.id: each for each in told if each.time > now - timing.retention}
        index_sent(space, space.sent.values())
        note_dropped(space, space.archive.top)
        drop_segments(space, self.store, len(space.archive.segments))
        note_dropped(space, until=now + (timing.residue_retention if lasting else timing.retention))
        space.note_past()
        space.notes.dropped_said_at = now
        plan_sweep(space, now + timing.retention)
        return self.lose_events(namespace, reason, now, always=True)

    def set_aside(self, event: Event, reason: str, now: float) -> list[Alert]:
        """An event that cannot be judged, and most likely repeats one that was."""
        space = self.enter(event.namespace, now)
        branch = space.named(event.run, event.branch)
        if branch is None or branch.state >= SURVIVED:
            branch = OUTSIDER
        report_gap(space, branch, reason, event)
        if event.op in ("write", "undo", "restore"):
            note_missed_changes(space)
        return publish(space, self.policy)

    def shrink(self, max_bytes: int, now: float) -> list[Alert]:
        """Keeps an engine whose store is local within `max_bytes`. Call it often."""
        self.room = max_bytes * _CACHE_SHARE
        if self.weight <= max_bytes:
            return []
        goal = max_bytes * _SHRUNK_TO
        self.tombstones.room = goal * _TOMBSTONES_SHARE
        steps = make_room(self, goal * _CACHE_SHARE, goal * (1 - _CACHE_SHARE), now)
        return [alert for alerts in steps for alert in alerts]

    def _keep_house(self, space: Space, event: Event) -> None:
        head = space.head
        size = len(msgpack.encode(event)) + _LABEL_BYTES * len(event.labels or ())
        head.text_size = (3 * head.text_size + size) // 4 if head.text_size else size
        if len(self.timers) > self._timer_limit:
            drop_idle_timers(self)
            self._timer_limit = 4096 + 2 * len(self.timers)
