"""The rollback did not go back far enough."""

from bisect import bisect_right
from collections.abc import Iterable
from math import inf

from msgspec.structs import replace

from monitor.engine import signals
from monitor.engine.rules.gaps import gap_verdict, may_be_a_lost_write
from monitor.engine.rules.kept_rows import gets_a_second_chance
from monitor.engine.rules.retry_waits import attempts_at, if_overdue
from monitor.engine.rules.rewrites import queued_attempt
from monitor.engine.rules.unproven import may_be_covered, may_be_the_original
from monitor.engine.state.holes import may_have_changed, may_lack_branches
from monitor.engine.state.namespace import Key, Space
from monitor.engine.state.rows import LOST, OPEN, SEEN, WRITE, WRONG, Branch, Finding, Step
from monitor.engine.state.stamps import apart, raced
from monitor.engine.state.versions import candidates, step_at
from monitor.engine.state.windows import keys_of
from monitor.engine.verdicts.catalog import Captions, Damage, Hazard
from monitor.engine.verdicts.evidence import Proof, Verdict, showing
from monitor.engine.verdicts.findings import Inquiry, file, file_paused, judges, resume
from monitor.model.event import ABSENT
from monitor.model.text import quoted

JOURNAL_KEY_DRIFT = Damage(
    name="journal_key_drift",
    topic="leftover",
    action="repair",
    refusal="RollbackDivergenceError",
    needs_everyone=True,
    title="An undo was filed under the wrong key",
    sentence="{culprit} wrote {keys} but filed the undo under {detail}, so the write outlived its "
    "rollback; remove it before others read it.",
    captions=Captions("Filed under the wrong key, so still in the store", "outlives", "Misses it"),
    meaning="A loser wrote one key and filed the undo record under another, so the rollback "
    "missed the write. Keys derived from content do this when the content is chunked or "
    "normalised again.",
    remedy="Remove the write before later tasks read it. Derive the key once, and use it for both "
    "the write and the journal.",
    blind_spot="Without `journal_key` on the write, the same leftover is an `incomplete_undo`.",
)
CONTAMINATED_CHECKPOINT = Damage(
    name="contaminated_checkpoint",
    action="repair",
    refusal="RollbackDivergenceError",
    needs_everyone=True,
    title="A restore brought back a loser's write",
    sentence="the restore by {detail} brought back what the rolled-back {culprit} had written to "
    "{keys}; put the rightful value back.",
    captions=Captions("The checkpoint holds a loser's write", "revives", "In the store again"),
    meaning="A branch's checkpoint held another branch's uncommitted write. That write was rolled "
    "back, and then this branch's restore brought it back. The culprit is the writer; the summary "
    "names the restorer.",
    remedy="Put the rightful value back. Restore only the keys that a branch wrote, or take "
    "checkpoints of committed state only.",
    blind_spot="A checkpoint that was not taken at the branch's fork. Report a savepoint as a "
    "child branch.",
)
UNDO_ORDER = Damage(
    name="undo_order",
    action="repair",
    refusal="RollbackDivergenceError",
    needs_everyone=True,
    title="An undo brought back a loser's write",
    sentence="the undo by {detail} brought back what the rolled-back {culprit} had written to "
    "{keys}; put the rightful value back.",
    captions=Captions("Undone in the wrong order", "revives", "In the store again"),
    meaning="Two branches wrote one key, and their undos ran in the wrong order: the later undo "
    "put back the earlier loser's write. The culprit is the writer; the summary names the undoer.",
    remedy="Put the rightful value back. Undo in the reverse order of the writes, across all the "
    "losers.",
    blind_spot="Undos with no `digest`, which are taken at their word.",
)
INCOMPLETE_UNDO = Damage(
    name="incomplete_undo",
    topic="leftover",
    action="repair",
    refusal="RollbackDivergenceError",
    needs_everyone=True,
    title="A loser's write was never taken out",
    sentence="{culprit} was rolled back but left {detail} in {keys}; put the rightful value back.",
    captions=Captions("The key is left wrong", "outlives", "Only looks clean"),
    meaning="A key still holds a loser's write, which was never undone, or holds a wrong value "
    "that the loser's undo left. The keys that a branch changed are looked at when it commits or "
    "aborts.",
    remedy="Put the rightful value back, before a `residue_read` follows. Then find why the undo "
    "skipped the key.",
    blind_spot="An undo that was reported with no `digest` and did not work: read the value back "
    "and report it. A leftover equal to the rightful value is no damage, but the monitor can tell "
    "that only if a `before` or a read gave it that digest. So send `before` wherever a branch "
    "may write the value that is already there.",
)
UNSTABLE_JOURNAL_KEY = Hazard(
    name="unstable_journal_key",
    yields_to=JOURNAL_KEY_DRIFT,
    title="An undo record was filed under another key",
    sentence="{culprit} wrote {keys} but filed the undo under {detail}, which did no harm; "
    "nothing to do this time.",
    captions=Captions("Its undo record is under another key"),
    meaning="A branch filed an undo record under another key than it wrote, and no harm came of "
    "it. On a loser, this becomes a `journal_key_drift`.",
    remedy="Nothing now. Derive the key once, before it bites.",
    blind_spot="Writes with no `journal_key`.",
)


@signals.ENDED.listen
def _on_end(space: Space, branch: Branch, changed: list[int]) -> None:
    has_just_lost = branch.state == LOST and bool(changed)
    ended = changed if has_just_lost else [branch.id]
    windows = [space.windows[each] for each in ended if each in space.windows]
    names = windows[0] if len(windows) == 1 else set().union(*windows)
    _look_for_leftovers(space, names, branch.lost_with if has_just_lost else 0)
    if branch.first.retry_of is not None and queued_attempt(space, branch) is branch:
        # If this retry was overdue, the earlier attempts' leftovers have had only a warning.
        earlier = [each for each in attempts_at(space, branch) if each.id < branch.id]
        _look_for_leftovers(space, {name for each in earlier for name in keys_of(space, each)}, 0)


@signals.ROLLED_BACK.listen
def _on_rollback(space: Space, branch: Branch, names: list[str]) -> None:
    if branch.state != OPEN:
        _look_for_leftovers(space, names, 0)


def _look_for_leftovers(space: Space, names: Iterable[str], aborter: int) -> None:
    """`aborter` is the branch whose abort is being judged, if any."""
    keys, steps, branches = space.keys, space.steps, space.branches
    suspects = []
    for name in names:
        value = steps[keys[name].held]
        if value.branch and branches[value.branch].state == LOST:
            suspects.append((name, value))
    for name, value in sorted(suspects) if suspects else ():
        space.note_unsettled(keys[name], value)
        just_lost = branches[value.branch].lost_with == aborter
        reviver = space.branch(steps[value.revived_by].branch) if value.revived_by else None
        # An open branch that put the value back may be in mid-rollback, so this waits for its end.
        if not value.reported and (just_lost or not reviver or reviver.state != OPEN):
            last = keys[name].steps[-1]
            finding = Finding(space.next_moment(), "leftover", step=value.id, moment=last)
            if just_lost and value.event.clock is not None and space.timing.hears_others:
                file_paused(space, finding, space.timing.clock_skew)
            else:
                file(space, finding)


@signals.WROTE.listen
def _on_cover(space: Space, branch: Branch, write: Step) -> None:
    if space.findings and space.branch(space.steps[write.covered].branch).state == LOST:
        last = space.keys[write.key].steps[-2]
        resume(space, Finding(0, "leftover", step=write.covered, moment=last))


def _racing_cover(space: Space, key: Key, aborter: Branch, moment: int) -> Step | None:
    """A write that replaced the value, and may have done so before the abort."""
    abort, place = aborter.abort, bisect_right(key.steps, moment)
    cover = space.steps[key.steps[place]] if place < len(key.steps) else None
    if abort is None or cover is None or cover.kind != WRITE:
        return None
    if (seconds := apart(abort, cover.event)) is None:
        # A sender with no name has no clock to doubt, but its write may have come late.
        is_late = cover.event.source is None and (cover.seq or inf) < (abort.seq or 0)
        return cover if is_late and abort.clock is not None else None
    if seconds >= space.timing.clock_skew:
        return None
    # A thread may report late, but does not act before its own fork.
    began_after = (
        cover.branch > aborter.aborted_at and space.branch(cover.branch).first.op == "fork"
    )
    return None if began_after and cover.event.clock == abort.clock else cover


def _has_drifted(write: Step) -> bool:
    return write.kind == WRITE and write.event.journal_key not in (None, write.key)


@judges("leftover")
def _judge_leftover(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    value = space.steps[finding.step]
    key, writer = space.keys[value.key], space.branch(value.branch)
    revival = space.steps.get(value.revived_by)
    if value.reported or value.event.irreversible or space.has_gap(writer):
        return None
    aborter = space.branch(writer.lost_with)
    cover = _racing_cover(space, key, aborter, finding.moment)
    if cover and aborter.abort and cover.event.clock != aborter.abort.clock:
        return None
    if revival and space.has_gap(space.branch(revival.branch)):
        return None
    for newer in candidates(space, key, finding.moment):
        if newer.age <= value.age:
            break
        if newer.kind != SEEN:
            inquiry.survives(newer.branch)  # a survivor's is an erasure; otherwise judge again
            return None
    if inquiry.is_rightful(key, value.digest, finding.moment) is not False:
        return None
    if gets_a_second_chance(inquiry, value, finding.moment):
        return None
    # What an undo read back may be rightful, if a branch that was forgotten had covered it.
    forgotten = value.undone and may_lack_branches(space)
    if (
        forgotten
        or may_have_changed(space, key, value)
        or may_be_a_lost_write(space, value, writer)
    ):
        reason = "it may have left a write behind, but events are missing"
        return gap_verdict(writer, reason, (value.id, value.event))
    if unproven := may_be_the_original(space, value, finding.moment) or if_overdue(space, value):
        return unproven

    is_revived = revival is not None and revival.branch  # else a look showed that it never left
    detail = "a wrong value" if value.kind == WRONG else "its write"
    if _has_drifted(value):
        rule, revival, detail = JOURNAL_KEY_DRIFT, None, quoted(value.event.journal_key or "")
    elif revival and is_revived:
        rule = CONTAMINATED_CHECKPOINT if revival.event.op == "restore" else UNDO_ORDER
        detail = quoted(revival.event.branch or "")
    else:
        rule = INCOMPLETE_UNDO

    skew = space.timing.clock_skew

    def prove(proof: Proof) -> None:
        proof.value(value)
        proof.outlives(value.id, writer)
        covered = step_at(space, key, value.id - 1)
        if value.event.before is None and raced(covered.event, value.event, skew):
            proof.step(covered)  # only the clocks say which of the two is on top
        if revival:
            if is_revived:
                proof.cause, proof.effect = revival.id, value.id
            else:
                proof.verbatim = True
            _prove_revival(space, proof, value, revival)
        elif undo := _failed_undo(space, value):
            proof.step(undo)
        is_read_back = not is_revived if revival else value.undone
        if is_read_back and value.event.before in (None, value.digest):
            proof.held_before(value.key, next(candidates(space, key, finding.moment)).digest)

    if cover and cover.id > aborter.aborted_at and rule is INCOMPLETE_UNDO:
        return may_be_covered(writer, prove, cover)
    absent = value.digest == ABSENT
    return Verdict(rule, writer, value.key, prove, detail=detail, absent=absent, about=value)


def _prove_revival(space: Space, proof: Proof, value: Step, revival: Step) -> None:
    """Show how the value went away, and how it came back."""
    proof.step(revival)
    key = space.keys[value.key]
    retraction = space.steps.get(revival.reverses)
    aborted_at = space.branch(space.branch(value.branch).lost_with).aborted_at
    if retraction:
        proof.step(retraction)
    if aborted_at < revival.id and (not retraction or retraction.id > aborted_at):
        proof.step(step_at(space, key, aborted_at))
    covering = step_at(space, key, (retraction or revival).id - 1)
    if covering.kind == WRITE and covering.branch == revival.branch and covering.id > value.id:
        proof.step(covering)


def _failed_undo(space: Space, value: Step) -> Step | None:
    key = space.keys.get(value.event.journal_key or value.key)
    last = space.steps[key.steps[-1]] if key else None
    if last and last.id > value.id and last.branch == value.branch and last.event.op == "undo":
        missed = last.event.key == value.event.journal_key and _has_drifted(value)
        if missed or (value.digest is not None and last.event.digest == value.digest):
            return last
    return None


@signals.WROTE.listen
def _suspect_drift(space: Space, branch: Branch, write: Step) -> None:
    if write.event.journal_key is not None and branch.id and _has_drifted(write):
        branch.drifted = True
        file(space, Finding(space.next_moment(), "drift", branch.id, step=write.id))


@judges("drift")
def _judge_drift(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    branch, write = space.branch(finding.branch), space.steps[finding.step]
    if inquiry.survives(branch.id) is None:
        return None
    detail = quoted(write.event.journal_key or "")
    prove = showing(write.id, replace(write.event, digest=write.digest), branch)
    return Verdict(UNSTABLE_JOURNAL_KEY, branch, write.key, prove, detail=detail)
