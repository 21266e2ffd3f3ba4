"""A look is a digest of what a key holds just now: a read's, or a `before`.

A rollback that read nothing back is taken at its word, until the first look tells what it did.
"""

from itertools import islice

from monitor.engine import signals
from monitor.engine.apply.races import settle_race
from monitor.engine.apply.rollbacks import roll_back
from monitor.engine.state.holes import may_have_changed
from monitor.engine.state.namespace import Key, Space
from monitor.engine.state.rows import (
    ADOPTED,
    LOST,
    OUTSIDER,
    ROLLBACK,
    SEEN,
    SURVIVED,
    WRITE,
    Branch,
    Exhibit,
    Step,
)
from monitor.engine.state.stamps import covers, follows
from monitor.engine.state.versions import (
    LOOK_BACK,
    adopt,
    learn,
    read_back_undo,
    with_digest,
)
from monitor.model.event import Event
from monitor.model.parts import is_row_change


def check_rollback(space: Space, key: Key, branch: Branch, look: Event, digest: str) -> bool:
    """Returns True if the look contradicts a rollback that read nothing back."""
    last, held = space.steps[key.steps[-1]], space.steps[key.held]
    blind = _unchecked(space, key, last)
    if blind is None:
        return False
    moment, rollback = blind
    shown = _loser_shown(space, key, held, digest)
    left_over = shown is not None and shown.retracted_by == moment
    if last.raced:
        if not settle_race(space, key, last, look, digest):
            return False
    elif not follows(look, rollback, space.timing.reorder_wait if left_over else 0):
        if left_over and look.op != "read":
            signals.ROLLBACK_CONTRADICTED.emit(
                space, signals.Look(branch, look, key, digest), blind
            )
        return False
    elif shown is not None and left_over:
        _reveal(space, key, look, shown)
    last.looked = space.next_moment()
    space.dirty.add(last.id)
    if space.steps[key.held].digest in (None, digest):
        return False
    if follows(look, rollback, space.timing.clock_skew) or shown is None:
        signals.ROLLBACK_CONTRADICTED.emit(space, signals.Look(branch, look, key, digest), blind)
    return True


def take_before(space: Space, key: Key, branch: Branch, event: Event, before: str) -> None:
    """Checks and records what a write or an undo found in the key."""
    reported = check_rollback(space, key, branch, event, before)
    held = space.steps[key.held]
    if held.digest == before:
        return
    if held.digest is None:
        learn(space, key, held, before)
        return
    shown = None if is_row_change(event) else _loser_shown(space, key, held, before)
    if shown is not None and not reported and _is_the_only_source(space, key, shown, event):
        _reveal(space, key, event, shown)
        return
    if not reported:
        signals.SAW_UNREPORTED.emit(space, signals.Look(branch, event, key, before))
    # After a hole in the history, this may be an older value and no write at all.
    hole = may_have_changed(space, key, held) or space.has_gap(space.branch(held.branch))
    adopt(space, key, event, SEEN if hole or shown else ADOPTED, before)


def _unchecked(space: Space, key: Key, last: Step) -> Exhibit | None:
    """The key's rollback that read nothing back, if no change and no look has followed it."""
    if last.kind == ROLLBACK and last.event.digest is None and last.branch and not last.looked:
        return last.id, last.event
    since = max(last.id, last.looked)
    for moment, restore in reversed(space.head.restores) if space.was_restored(key.name) else ():
        if moment <= since:
            break
        if covers(restore, key.name):
            return moment, restore
    return None


def _loser_shown(space: Space, key: Key, held: Step, digest: str) -> Step | None:
    """The write with this digest that was taken out to leave `held`."""
    if held.digest == digest:
        return None
    twin = next(with_digest(space, key, digest), None)
    if twin is None or twin.kind != WRITE or not twin.retracted_by or twin.age < held.age:
        return None
    return twin if space.branch(twin.branch).state != SURVIVED else None


def _is_the_only_source(space: Space, key: Key, value: Step, look: Event) -> bool:
    """Whether nothing but a failed rollback can explain that the look found this write."""
    undo = space.steps.get(value.retracted_by)
    may_be_unheard = value.id <= space.head.unheard or space.now < space.head.unvouched_until
    if may_be_unheard and read_back_undo(space, value):
        return False
    twins = islice(with_digest(space, key, value.digest or ""), LOOK_BACK)
    return (
        undo is not None
        and follows(look, undo.event, space.timing.reorder_wait)
        and all(space.branch(twin.branch).state == LOST for twin in twins)
    )


def _reveal(space: Space, key: Key, look: Event, value: Step) -> None:
    """Records that the key still holds a write which a rollback should have taken out."""
    proof = Event(space.name, "read", None, None, look.seq, key.name, value.digest, inspect=True)
    if look.op != "read":
        proof = Event(space.name, "write", None, None, look.seq, key.name, None, value.digest)
    roll_back(space, key, OUTSIDER, proof, space.next_moment(), value)
    signals.ROLLED_BACK.emit(space, OUTSIDER, [key.name])
