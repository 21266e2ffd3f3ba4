"""The guard's questions, put to the engine in this process, which has the rules and the policy.

Each returns the alerts that are grounds to refuse, changes nothing, and needs the core's lock.
"""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from monitor.engine.verdicts.catalog import RULES
from monitor.model.alert import Alert, BranchName
from monitor.model.event import Event, Op
from monitor.sdk.core import Core
from monitor.sdk.errors import Objection
from monitor.sdk.guard import questions
from monitor.sdk.guard.questions import concerning, culprit_of
from monitor.sdk.tree import BranchState, Channel, Outcome, Report, Standing, subtrees

Source = tuple[Channel, BranchName]
_NOTHING_IN_THE_WAY = Standing(Objection([]), ())


class Draft:
    """Events that have not happened, to ask the engine what it would say."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self._events: list[Event] = []
        self._counts: dict[tuple[Channel, BranchState], int] = {}
        self.ended: set[BranchState] = set()

    def copy(self) -> "Draft":
        other = Draft(self.core)
        other._events, other._counts = self._events.copy(), self._counts.copy()
        other.ended = self.ended.copy()
        return other

    def has_joined(self, channel: Channel, branch: BranchState) -> bool:
        return channel in branch.counts or (channel, branch) in self._counts

    def join(self, channel: Channel, branch: BranchState) -> None:
        for who, op, fields in branch.introduction(channel, self._counts):
            self._append(channel, who, op, fields)

    def add(self, channel: Channel, branch: BranchState, op: Op, **fields: Any) -> None:
        self.join(channel, branch)
        self._append(channel, branch, op, fields)

    def end(self, branches: Iterable[BranchState], op: Op, **fields: Any) -> None:
        """The outcome of each, in every namespace that it has touched."""
        for branch in branches:
            self.ended.add(branch)
            for channel in branch.counts:
                self._append(channel, branch, op, fields)

    def _add_event(
        self, channel: Channel, name: BranchName, op: Op, fields: dict[str, Any]
    ) -> None:
        core = self.core
        seq = max(core.reporter.clock, channel.last_seq) + len(self._events) + 1
        source = core.reporter.source  # or the engine would allow for another process's clock
        event = Event(
            channel.name, op, name.run, name.branch, seq, ts=time.time(), source=source, **fields
        )
        if channel.sees_all:
            self._events.append(event)
        else:
            self._events += core.view.translate(event, core.find(name), False)

    def _append(
        self, channel: Channel, branch: BranchState, op: Op, fields: dict[str, Any]
    ) -> None:
        count = self._counts.get((channel, branch), branch.counts.get(channel, 0))
        self._counts[channel, branch] = count + 1
        if op in ("commit", "abort"):
            op, fields = branch.outcome(channel, op, count, fields)
            if self.core.engine.is_mid_batch:  # it has yet to see some of the branch's events
                fields["count"] = None
        self._add_event(channel, branch.id, op, fields)

    def losing(self, sources: Iterable[Source]) -> "Draft":
        other = self.copy()
        for channel, name in sources:
            other._add_event(channel, name, "abort", {})
        return other

    def alerts(self) -> list[Alert]:
        alerts = self.core.engine.preview(self._events)
        return self.core.proven(alerts) if alerts else alerts


def condemned(core: Core, branches: Sequence[BranchState]) -> list[Alert]:
    """Alerts that have gone out already, and that order one of these invalidated."""
    core.engine.judge_batch()
    alerts = {}
    for each in subtrees(branches):
        if alert := each.condemned or each.run.condemned:
            alerts[alert.id] = alert
    return list(alerts.values())


def standing(
    core: Core, branches: Sequence[BranchState], generation: int | None = None
) -> Standing:
    """What stands in the way of their commit, as the application's own call would make it."""
    if alerts := condemned(core, branches):
        return Standing(Objection(alerts), ())
    sources = undecided_sources(core, branches)
    objection = against_commit(Draft(core), branches, sources, generation)
    if not objection.alerts:
        return _NOTHING_IN_THE_WAY
    writers = [core.find(culprit_of(alert)) for alert in objection.alerts]
    if objection.is_final or None in writers:
        return Standing(objection, ())
    deciders = (each for writer in writers if writer for each in _deciders(writer, branches))
    return Standing(objection, list(dict.fromkeys(deciders)))


def against_commit(
    draft: Draft,
    branches: Sequence[BranchState],
    undecided: Sequence[Source],
    generation: int | None = None,
    minds: Callable[[BranchName], bool] = lambda culprit: True,
) -> Objection:
    """The objection to a commit after `draft`, counting only the culprits that `minds` accepts."""
    draft.core.engine.judge_batch()  # it may add to what a branch has `remembered`
    family = subtrees(branches)

    def foresee(outcome: Outcome | None) -> list[Alert]:
        alerts = []
        for each in family:
            for alert, writer in each.remembered:
                if writer is None or writer.lost or (outcome and _deciders(writer, branches)):
                    alerts.append(alert)
        if outcome is None or undecided:
            supposed = draft.losing(undecided if outcome else ())
            supposed.end(branches, "commit", generation=generation)
            alerts += supposed.alerts()
        return alerts and [alert for alert in alerts if minds(culprit_of(alert))]

    return questions.to_commit(foresee, {each.id for each in family})


def remember_grounds(core: Core, suspects: Iterable[BranchName]) -> None:
    """The engine is about to forget undecided branches, so each keeps what is held against it."""
    for branch in map(core.find, suspects):
        if branch is None or not branch.is_open:
            continue
        final = against_commit(Draft(core), [branch], ()).alerts
        grounds: list[tuple[Alert, BranchState | None]] = [(alert, None) for alert in final]
        if sources := [] if final else undecided_sources(core, [branch]):
            pending = against_commit(Draft(core), [branch], sources).alerts
            grounds += [(alert, core.find(culprit_of(alert))) for alert in pending]
        known = {alert.id for alert, _ in branch.remembered}
        branch.remembered += tuple(each for each in grounds if each[0].id not in known)


def _deciders(writer: BranchState, readers: Sequence[BranchState]) -> list[BranchState]:
    """The writer and its ancestors, if they can still lose while the readers survive."""
    same_fate = {each for reader in readers for each in reader.lineage()}
    return [
        each
        for each in writer.lineage()
        if each.is_open and not each.is_resting and each not in same_fate
    ]


def undecided_sources(
    core: Core, branches: Sequence[BranchState], ended: Collection[BranchState] = ()
) -> list[Source]:
    """Writers that `branches` read from, and that can still lose without them."""
    found = []
    for branch in branches:
        for channel in branch.counts:
            for name in core.engine.undecided_sources(channel.name, branch.id):
                source = core.find(name)
                if core.travelled.get(name) or source in ended:
                    continue
                if source is None or _deciders(source, branches):
                    found.append((channel, name))
    return list(dict.fromkeys(found))


def barrier(draft: Draft, winner: BranchState) -> list[Alert]:
    """The alerts for replays that the run would still owe if all its open branches committed."""
    if not (run := winner.run).advanced:
        return []
    draft = draft.copy()
    for channel in run.advanced:
        draft.join(channel, winner)  # a loser's log matters even where the winner never went
        for branch in dict.fromkeys([winner, *reversed(run.undecided.values())]):
            if branch.is_open and branch not in draft.ended and draft.has_joined(channel, branch):
                draft.add(channel, branch, "commit")
    return [
        alert
        for alert in draft.alerts()
        if RULES[alert.rule].action == "replay" and alert.culprit_run == run.name
    ]


def against_rollback(
    draft: Draft, losers: Sequence[BranchState], blunt: Collection[Channel]
) -> list[Alert]:
    """`draft` holds the undos and aborts. In the `blunt` namespaces, an undo can erase a write."""

    def foresee(outcome: Outcome | None) -> list[Alert]:
        if outcome is None:
            return draft.alerts()
        if not blunt:
            return []
        supposed = draft.copy()
        for channel in blunt:
            for other in sorted(channel.open, key=lambda each: -each.number):
                if other not in draft.ended:
                    supposed.add(channel, other, outcome)
        return supposed.alerts()

    return questions.to_rollback(foresee, {each.id for each in losers})


def against_undo(
    core: Core,
    channel: Channel,
    undo: Report,
    others: Iterable[BranchState],
) -> list[Alert]:
    """For an undo or restore that the application makes itself. `others` will lose too."""
    draft, (branch, op, fields) = Draft(core), undo
    draft.add(channel, branch, op, **fields)
    losers = [each for each in subtrees([branch, *others]) if not each.decided]
    for loser in losers:
        draft.ended.add(loser)
        if draft.has_joined(channel, loser):
            draft.add(channel, loser, "abort")
    return against_rollback(draft, [branch, *losers], [channel])


def against_fork(core: Core, branch: BranchState, channels: Iterable[Channel]) -> list[Alert]:
    draft = Draft(core)
    for channel in channels:
        draft.join(channel, branch)
    return concerning(draft.alerts(), {branch.id})
