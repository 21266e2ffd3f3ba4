"""Rollback and abort: ask the guard, undo, and tell every namespace that was touched."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from operator import attrgetter

from msgspec.structs import replace

from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.sdk.core import Core
from monitor.sdk.errors import RollbackError, refusal
from monitor.sdk.guard import checks
from monitor.sdk.guard.checks import Draft
from monitor.sdk.guard.questions import erasures
from monitor.sdk.tree import BranchState, Participant, Report, Step, named, subtrees

log = logging.getLogger("rollwatch")

Branches = Sequence[BranchState]
_PLACE = attrgetter("place")


def catch_up(core: Core, branches: Iterable[BranchState]) -> None:
    with core.lock:
        family = subtrees(branches)
    for branch in family:
        for store in tuple(branch.notes):
            store.catch_up(branch)


def shared_stores(core: Core, branches: Branches) -> list[Participant]:
    return [store for store in core.stores_of(branches) if store.is_shared]


def abort(
    core: Core, branches: Branches, checked: bool = False, labels: dict[str, str] | None = None
) -> None:
    """Changes no data. If `checked`, a shared store that cannot record it keeps them open."""
    catch_up(core, branches)
    for store in shared_stores(core, branches):
        with core.lock:
            losers = [each for each in subtrees(branches) if not each.lost]
        try:
            store.conclude(losers, "abort", checked)
        except Exception:
            if checked:
                raise
            log.exception("%s could not record an abort", store.channel.name)
    with core.lock:
        undecided, named_here = [], set(branches)
        # Descendants send an abort of their own, or nothing would check their counts.
        for branch in subtrees(branches):
            if branch.state != "lost" and (
                branch in named_here or not core.travelled.get(branch.id)
            ):
                core.end(branch, "abort", labels=labels)
            if not branch.decided:
                undecided.append(branch)
        core.record_loss(undecided)


def exclusive(stores: Sequence[Participant]) -> AbstractContextManager[object]:
    """For `with`. It takes the locks that the stores have of their own, at once."""
    if not (locking := [store for store in stores if store.has_own_lock]):
        return nullcontext()
    with ExitStack() as stack:
        for store in locking:
            stack.enter_context(store.exclusive())
        return stack.pop_all()


class Rollback:
    """The plan for one set of branches. Make it and use it with their stores held."""

    def __init__(self, core: Core, branches: Branches) -> None:
        self._core, self._branches = core, branches
        catch_up(core, branches)
        with core.lock:
            self.losers = subtrees(branches)
            losers, stores = set(self.losers), core.stores_of(branches)
            steps: list[Step] = []
            for store in stores:
                steps += filter(_is_in_scope, store.steps(losers))
            steps.sort(key=_PLACE, reverse=True)
            for store in stores:
                if store.rolls_back_itself:
                    steps.append(self._whole(store))
            self._steps = steps
        self._judged_at: int | None = None  # the reporter's clock when the guard judged the plan

    def _whole(self, store: Participant) -> Step:
        """The store's own rollback, which takes out what the losers wrote there."""

        def apply() -> None:
            store.rollback(self.losers)
            with self._core.lock:
                for branch, op, fields in _undos_of(store, self.losers):
                    self._core.emit(store.channel, branch, op, **fields)

        return Step(0, store.channel, _undos_of(store, self.losers), apply)

    def draft(self) -> Draft:
        draft = Draft(self._core)
        with self._core.lock:
            for step in self._steps:
                for branch, op, fields in step.events:
                    draft.add(step.channel, branch, op, **fields)
            draft.end(self.losers, "abort")
        return draft

    def objections(self) -> list[Alert]:
        shared = shared_stores(self._core, self._branches)
        alerts = [alert for store in shared for alert in store.against_rollback(self.losers)]
        return alerts + self._engines_objections()

    def _engines_objections(self) -> list[Alert]:
        blunt = dict.fromkeys(step.channel for step in self._steps if step.blunt)
        with self._core.lock:
            self._judged_at = self._core.reporter.clock
            return checks.against_rollback(self.draft(), self.losers, blunt)

    def owed_replays(self) -> list[Alert]:
        """If the winner committed first, the last loser's rollback must ask for the replay."""
        run, losers = self._branches[0].run, set(self.losers)
        with self._core.lock:
            winner = run.winner if run.advanced else None
            if winner is None or winner.lost or winner in losers:
                return []
            if any(each.is_open and each not in losers for each in run.undecided.values()):
                return []
            return checks.barrier(self.draft(), winner)

    def spare(self, alerts: Sequence[Alert]) -> None:
        """Leave out the steps that would erase a survivor's write."""
        for alert in erasures(alerts):
            every = alert.key_count > len(alert.keys)
            self._steps = [
                step
                for step in self._steps
                if not (step.blunt and step.channel.name == alert.namespace)
                or not (every or step.key in alert.keys)
            ]

    def carry_out(self, checked: bool) -> None:
        """If `checked` and it did not work, the branches stay open."""
        if checked and self._steps:
            self._apply_and_check()
        else:
            self.do_what_it_can()
        abort(self._core, self._branches, checked)

    def do_what_it_can(self) -> None:
        for failure in self._apply():
            log.error("a step of a rollback failed", exc_info=failure)

    def _apply(self) -> list[Exception]:
        failures = []
        for step in self._steps:
            try:
                step.apply()
            except Exception as error:  # the other steps must still be tried
                failures.append(error)
        return failures

    def _apply_and_check(self) -> None:
        """The guard is asked again, unless all that has happened is what it has already passed."""
        core = self._core
        reported: list[Event] = []
        with core.lock:
            is_fresh = self._judged_at == core.reporter.clock
            core.reporter.outlets.append(listener := reported.append)
        try:
            failures = self._apply()
        finally:
            with core.lock:
                core.reporter.outlets.remove(listener)
        is_as_planned = is_fresh and not failures and self._planned(reported)
        self._steps = []
        if not is_as_planned and (alerts := self._engines_objections()):
            what = f"Rolling back {named(self._branches)} did not work."
            raise refusal(what, alerts) from (failures[0] if failures else None)
        if failures:
            raise failures[0]

    def _planned(self, reported: Sequence[Event]) -> bool:
        """Whether those are exactly the events of the plan."""
        planned = [
            Event(step.channel.name, op, branch.run.name, branch.name, **fields)
            for step in self._steps
            for branch, op, fields in step.events
        ]
        return planned == [replace(each, seq=None, ts=None, source=None) for each in reported]


def _undos_of(store: Participant, losers: Branches) -> list[Report]:
    """One for all of a loser's writes, or one for each key if `may_undo` has kept any."""
    name = store.channel.name
    writers = [] if store.is_shared else [each for each in losers if store.channel in each.counts]
    answers = [answer for each in losers for answer in (each.undo_answers or {}).items()]
    if not (kept := {place for place, goes in answers if place[0] == name and not goes}):
        return [(each, "undo", {"prefix": ""}) for each in writers]
    undos: list[Report] = []
    for each in writers:
        known = each.claims.writers if each.claims else {}
        written = {place for place in known if each.name in known[place]}
        gone = written.union(each.undo_answers or ()) - kept
        undos += [(each, "undo", {"key": key}) for space, key in sorted(gone) if space == name]
    return undos


def _is_in_scope(step: Step) -> bool:
    for branch, _, fields in step.events:
        if (key := fields.get("key")) is not None and not branch.may_undo(step.channel.name, key):
            return False
    return True


def to_roll_back(core: Core, branches: Branches, force: bool) -> list[BranchState]:
    if core.guarded and not force and (final := [e for e in branches if e.state == "survived"]):
        raise RuntimeError(f"cannot roll back {named(final)}: the commit is final")
    return [each for each in branches if each.state != "lost"]


def roll_back(core: Core, branches: Branches, force: bool) -> None:
    if not (branches := to_roll_back(core, branches, force)):
        return
    stores, checked = core.stores_of(branches), core.guarded and not force
    with exclusive(stores), core.holds.on(stores):
        rollback = Rollback(core, branches)
        if checked and (alerts := rollback.objections() or rollback.owed_replays()):
            raise refusal(f"Refused to roll back {named(branches)}.", alerts)
        rollback.carry_out(checked)


def give_up(core: Core, branches: Branches) -> RollbackError | None:
    """Roll back as far as is safe, and abort whatever remains: nobody will come back to these."""
    alerts = take_back(core, branches, then=lambda: abort(core, branches))
    what = f"The run ended, and {named(branches)} could not be rolled back cleanly."
    return refusal(what, alerts) if alerts else None


def take_back(core: Core, branches: Branches, then: Callable[[], None]) -> list[Alert]:
    """Undo what is safe, and call `then` with the stores still held. Returns the objections."""
    stores = core.stores_of(branches)
    with exclusive(stores), core.holds.on(stores):
        rollback = Rollback(core, branches)
        alerts = (rollback.objections() or rollback.owed_replays()) if core.guarded else []
        rollback.spare(alerts)
        rollback.do_what_it_can()
        then()
    return alerts
