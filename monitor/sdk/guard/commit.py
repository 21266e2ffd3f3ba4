"""A commit: ask the guard, wait for undecided writers, commit the stores, and then report."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from monitor.codec.validate import validate
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.sdk.adapters.base import SharedAdapter
from monitor.sdk.core import Core
from monitor.sdk.errors import Objection, RollbackError
from monitor.sdk.guard import checks
from monitor.sdk.guard.outcomes import Branches, catch_up
from monitor.sdk.guard.questions import culprit_of
from monitor.sdk.guard.waiting import passes_together, pauses
from monitor.sdk.tree import Participant, named

WAIT = 5.0  # seconds, for writers that another thread or process will decide


def commit(
    core: Core,
    branches: Branches,
    generation: int | None = None,
    force: bool = False,
    wait: float | None = None,
) -> None:
    if generation is not None:
        validate(Event("-", "commit", "-", "-", generation=generation))
    catch_up(core, branches)
    with core.lock:
        branches = [each for each in branches if each.state in ("open", "lost")]
        stores, checked = core.stores_of(branches), core.guarded and not force
        has_hooks = any(map(_has_commit_hooks, stores))
        if not (has_hooks or checked):
            return _announce(core, branches, generation)
        work = _Commit(core, branches, stores, generation, checked, wait)
        if not has_hooks and work.passes_guard():
            return _announce(core, branches, generation)
    work.carry_out()


def _has_commit_hooks(store: Participant) -> bool:
    return store.is_shared or store.can_fail_to_commit


def _announce(core: Core, branches: Branches, generation: int | None) -> None:
    with core.lock:
        for branch in branches:
            if branch.state in ("open", "lost"):  # or another thread has just committed it
                core.end(branch, "commit", generation=generation)
                core.record_commit(branch)


def _would_hold_up_tasks() -> bool:
    """Whether sleeping would stop tasks of this thread's event loop, other than the caller."""
    try:
        return bool(asyncio.all_tasks() - {asyncio.current_task()})
    except RuntimeError:  # no loop is running
        return False


class _Commit:
    def __init__(
        self,
        core: Core,
        branches: Branches,
        stores: Sequence[Participant],
        generation: int | None,
        checked: bool,
        wait: float | None,
    ) -> None:
        self._core, self._generation, self._checked, self._wait = core, generation, checked, wait
        self._branches, self._stores = branches, stores
        self._pauses: Iterator[float] | None = None
        self._interruption: BaseException | None = None

    @property
    def _shared(self) -> list[SharedAdapter]:
        return [store for store in self._stores if isinstance(store, SharedAdapter)]

    def passes_guard(self) -> bool:
        """Returns False if waiting for a writer may help, and raises the refusal if it cannot."""
        try:
            self._ask_guard()
        except RollbackError as error:
            if not (error.is_pending and self._can_wait_for(error.alerts)):
                self._advise(error)
                raise
            return False
        return True

    def carry_out(self) -> None:
        """Every hook runs without the core's lock."""
        try:
            self._commit_stores()
            _announce(self._core, self._branches, self._generation)
        finally:
            for branch in self._branches:
                branch.is_cleared = False
            if self._interruption is not None:
                raise self._interruption

    def _commit_stores(self) -> None:
        self._await_local_writers()
        own = [store for store in self._stores if not store.is_shared]
        checks_as_it_concludes = self._checked and not any(
            store.can_fail_to_commit for store in own
        )
        # A shared store can check and commit in one step only if no other store has committed.
        if self._checked:
            for shared in self._shared[1:] if checks_as_it_concludes else self._shared:
                self._patiently(partial(self._check, shared))
        for store in self._stores:
            store.prepare(self._branches)
        for store in own:
            store.commit(self._branches)
        for store in self._shared:
            self._patiently(
                partial(store.conclude, self._branches, "commit", checks_as_it_concludes)
            )

    def _check(self, store: SharedAdapter, waiting: bool) -> None:
        # Others may count on this commit only if no other shared store is going to refuse it.
        others = (each for each in self._shared if each is not store)
        store.check_commit(self._branches, waiting and not any(map(self._objects, others)))

    def _ask_guard(self) -> None:
        core, branches = self._core, self._branches
        if not (branches and self._checked):
            return
        with core.lock:
            if lost := [each for each in branches if each.lost]:
                raise RuntimeError(f"cannot commit {named(lost)}: already rolled back")
            objection, awaited = checks.standing(core, branches, self._generation)
            if branches[0].run.advanced and not objection.is_final:
                owed = checks.barrier(checks.Draft(core), branches[0])
            else:
                owed = []
            if objection.alerts and (owed or not (awaited and passes_together(branches, awaited))):
                objection.refuse(self._what)
            if owed:
                Objection(owed).refuse(self._what)

    def _await_local_writers(self) -> None:
        def ask(waiting: bool) -> None:
            try:
                with self._core.lock:
                    self._set_standing(False)
                    self._ask_guard()
            except RollbackError as error:
                # Others may count on this commit only if no shared store is going to refuse it.
                if waiting and error.is_pending and not any(map(self._objects, self._shared)):
                    self._set_standing(True)
                raise

        try:
            self._patiently(ask)
        finally:
            self._set_standing(False)

    def _set_standing(self, is_waiting: bool) -> None:
        standing = partial(checks.standing, self._core, self._branches, self._generation)
        for branch in self._branches:
            branch.standing = standing if is_waiting else None

    def _objects(self, store: Participant) -> list[Alert]:
        return store.against_commit(self._branches, ())

    def _patiently(self, ask: Callable[[bool], object]) -> None:
        """Call `ask` again while its refusal is pending. Its argument is false the last time."""
        if self._pauses is None:
            self._pauses = pauses(self._seconds if self._checked else 0.0)
        for pause in self._pauses:
            try:
                ask(True)
                return
            except RollbackError as error:
                if not error.is_pending:
                    raise
                if not self._can_wait_for(error.alerts):
                    break
            try:
                time.sleep(pause)
            except BaseException as interruption:
                # Others may be counting on this commit, so it is settled before that is raised.
                self._interruption, self._pauses = interruption, iter(())
                break
        try:
            ask(False)
        except RollbackError as error:
            self._advise(error)
            raise

    def _advise(self, error: RollbackError) -> None:
        if error.is_pending and self._wait is None and _would_hold_up_tasks():
            error.add_note("On an event loop, `await branch.acommit()` waits for that writer.")

    @property
    def _seconds(self) -> float:
        return WAIT if self._wait is None else self._wait

    def _can_wait_for(self, alerts: Sequence[Alert]) -> bool:
        """A branch that this very thread made is not going to end while the thread sleeps."""
        if self._wait is not None:
            return self._wait > 0
        with self._core.lock:
            writers = [self._core.find(culprit_of(alert)) for alert in alerts]
        me = threading.get_ident()
        return not (any(each and each.thread == me for each in writers) or _would_hold_up_tasks())

    @property
    def _what(self) -> str:
        return f"Refused to commit {named(self._branches)}"
