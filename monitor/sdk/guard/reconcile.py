"""Keeps one branch of a fan-out and rolls back the rest, as one step."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Generic, NamedTuple, TypeVar

from monitor.sdk.core import Core
from monitor.sdk.errors import RollbackContaminationError, error_for, refusal
from monitor.sdk.guard import checks
from monitor.sdk.guard.checks import Draft
from monitor.sdk.guard.commit import commit
from monitor.sdk.guard.outcomes import Rollback, catch_up, exclusive, give_up, shared_stores
from monitor.sdk.tree import BranchState

B = TypeVar("B", bound=BranchState)


class Reconciled(NamedTuple, Generic[B]):
    winner: B  # the one that committed: a new one, if it was run again
    reexecuted: bool
    replayed: bool
    result: Any  # what `reexecute` returned


def reconcile(
    core: Core,
    winner: B,
    rivals: Sequence[BranchState],
    retry: Callable[[], B],
    reexecute: Callable[[B], Any] | None,
    replay: Callable[[B], tuple[object, object]] | None,
    hold_timeout: float,
) -> Reconciled[B]:
    stores = core.stores_of([winner, *rivals])
    with ExitStack() as whole:
        with exclusive(stores):
            hold = whole.enter_context(core.holds.on(stores, hold_timeout))
            hold.insider = winner
            losers = [each for each in rivals if each is not winner and each.is_open]
            rollback, again = _plan(core, winner, losers, reexecute is not None, replay is not None)
            rollback.carry_out(core.guarded)
        result = None
        try:
            if again and reexecute is not None:
                hold.insider = winner = retry()
                result = reexecute(winner)
            replayed = replay is not None and _replay(core, winner, replay)
            commit(core, [winner], wait=0.0)  # others are held up meanwhile
        except BaseException:
            if again and winner.is_open:
                give_up(core, [winner])  # the caller has no handle on the retry
            raise
    return Reconciled(winner, again, replayed, result)


def _plan(
    core: Core, winner: BranchState, losers: list[BranchState], can_retry: bool, can_replay: bool
) -> tuple[Rollback, bool]:
    """The rollback, and whether the winner goes with it. Refuses all that can be foreseen."""
    catch_up(core, [winner])
    rollback, kept = Rollback(core, losers), winner
    shared = shared_stores(core, [winner])
    alerts = [alert for each in shared for alert in each.against_commit([winner], rollback.losers)]
    with core.lock:
        draft = rollback.draft()
        sources = checks.undecided_sources(core, [winner], draft.ended)
        alerts += checks.condemned(core, [winner])
        alerts += checks.against_commit(draft, [winner], sources).alerts
    if again := can_retry and set(map(error_for, alerts)) == {RollbackContaminationError}:
        rollback, alerts = Rollback(core, [*losers, winner]), []
        kept = BranchState(winner.run, winner.run.free_name("retry"), winner.parent)  # supposed
    if core.guarded:
        alerts += rollback.objections()
        with core.lock:
            alerts += [] if can_replay else checks.barrier(rollback.draft(), kept)
        if alerts:
            raise refusal(f"Refused to reconcile on {winner.name!r}.", alerts)
    return rollback, again


def _replay(core: Core, winner: B, replay: Callable[[B], tuple[object, object]]) -> bool:
    """Replays if the barrier was crossed. The verdict on it is the engine's."""
    with core.lock:
        if not (crossed := checks.barrier(Draft(core), winner)):
            return False
    failure = None
    try:
        expected, actual = map(core.digests.of, replay(winner))
    except Exception as error:
        expected, actual, failure = None, None, error
    for namespace in dict.fromkeys(alert.namespace for alert in crossed):
        core.emit(core.channel(namespace), winner, "replay", expected=expected or "", digest=actual)
    with core.lock:
        alerts = checks.condemned(core, [winner])
    if core.guarded and alerts:
        raise refusal(f"Refused to commit {winner.name!r}.", alerts) from failure
    return True
