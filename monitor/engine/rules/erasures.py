"""The rollback went back too far."""

from itertools import islice

from msgspec.structs import replace

from monitor.engine import signals
from monitor.engine.rules.gaps import gap_verdict, may_be_a_lost_write
from monitor.engine.state.holes import lacks_ancestors, may_have_changed
from monitor.engine.state.namespace import Key, Space, generation_of
from monitor.engine.state.rows import ADOPTED, ORIGINAL, WRITE, Branch, Finding, Step
from monitor.engine.state.stamps import follows
from monitor.engine.state.versions import (
    LOOK_BACK,
    candidates,
    checkpoint_of,
    held_at,
    may_lack_a_write,
    successors,
    with_digest,
)
from monitor.engine.state.windows import writes_on
from monitor.engine.verdicts.catalog import Captions, Damage
from monitor.engine.verdicts.evidence import Proof, Verdict
from monitor.engine.verdicts.findings import Inquiry, file, judges
from monitor.model.event import ABSENT, Event

ORPHANED_EFFECT = Damage(
    name="orphaned_effect",
    topic="erasure",
    action="invalidate_subtree",
    refusal="ByzantineRollbackViolation",
    has_victim=True,
    needs_everyone=True,
    title="A rollback erased a survivor's write",
    sentence="the rollback of {culprit} erased what {victim} had written to {keys}; {invalidate} "
    "and put the write back.",
    captions=Captions("Goes back too far", "erases", "This write is gone"),
    meaning="An undo or a restore went back too far, and erased the write of a branch that "
    "survived, or of an outsider. It is due once the eraser has ended and the writer has "
    "survived, unless the value was put back or written again by then. It is due regardless if a "
    "survivor read the key in between. Only the first eraser is blamed.",
    remedy="**Do not retry**: a retry would run on corrupt state and overwrite the evidence. "
    "Invalidate the branches in `invalidate`, and put the erased write back. If the write carried "
    "the very generation that the restore aimed at, the generations cannot be trusted, and the "
    "action is to invalidate the whole run.",
    blind_spot="The erasure of a write that was never reported, or that is known only from a read.",
)


@signals.ERASED.listen
def _suspect_erasure(space: Space, rollback: Step, write: Step) -> None:
    at = space.next_moment()
    file(space, Finding(at, "erasure", rollback.branch, step=write.id, moment=rollback.id))


@signals.READ_AFTER_ERASURE.listen
def _suspect_exposure(space: Space, read: signals.Read) -> None:
    """A read of an erased key is damage even if the write comes back later."""
    key = space.keys[read.value.key]
    if may_lack_a_write(space, key, read.value, read.moment):
        finding = Finding(space.next_moment(), "exposure", read.reader.id, step=read.value.id)
        finding.moment = min(read.moment, key.steps[-1])
        finding.at, finding.event = read.at, read.event
        file(space, finding)


@judges("erasure")
def _judge_erasure(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    write, rollback = space.steps[finding.step], space.steps[finding.moment]
    key = space.keys[write.key]
    put_back = not write.erased or write.erasers[-1] != rollback.id
    survives = inquiry.survives(write.branch)
    if put_back or write.reported or write.retracted_by or survives is False:
        return inquiry.dismiss()
    if not inquiry.has_ended(finding.branch) or not survives:
        return None
    for later in successors(space, key, write, rollback.id):
        # The erasure did no harm if a later survivor had replaced the write anyway.
        return inquiry.dismiss() if inquiry.survives(later.branch) else None
    repaired = _is_repaired(inquiry, key, write, rollback)
    if repaired is not False:
        return inquiry.dismiss() if repaired else None
    eraser = space.branch(finding.branch)
    if space.has_gap(eraser) or space.has_gap(space.branch(write.branch)):
        return inquiry.dismiss()
    values = (write, space.steps[rollback.holds])
    unwritten = any(may_be_a_lost_write(space, value, eraser) for value in values)
    if unwritten or rollback.id < space.head.dropped.moment or may_have_changed(space, key, write):
        reason = "it may have erased a survivor's write, but events are missing"
        return gap_verdict(eraser, reason, (rollback.id, rollback.event))
    return _verdict(space, write, rollback, None)


def _is_repaired(inquiry: Inquiry, key: Key, write: Step, rollback: Step) -> bool | None:
    """Whether the writer wrote the key again, or someone wrote the same value."""
    space = inquiry.space
    later = list(islice(writes_on(space, space.branch(write.branch), key, rollback.id), LOOK_BACK))
    if write.digest is not None:
        twins = islice(with_digest(space, key, write.digest), LOOK_BACK)
        later += [twin for twin in twins if twin.age > rollback.id]
    answer: bool | None = False
    for value in later:
        if value.retracted_by:
            continue
        survives = inquiry.survives(value.branch)
        still_there = value.id == key.held and value.digest == write.digest
        if survives or (survives is False and still_there and value.digest is not None):
            return True
        if survives is None:
            answer = None
    return answer


@judges("exposure")
def _judge_exposure(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    saw = space.steps[finding.step]
    key = space.keys[saw.key]
    survives = inquiry.survives(finding.branch)
    if not survives:
        return None
    write = next(candidates(space, key, finding.moment))
    if write.age <= saw.age or not inquiry.survives(write.branch):
        return None
    erasers = [each for each in write.erasers if each <= finding.moment]
    if not erasers or write.reported or (saw.digest is not None and saw.digest == write.digest):
        return None
    if held_at(space, key, finding.moment).age >= write.age:
        return None  # a stale read: the write was there
    rollback = space.steps[erasers[-1]]
    assert finding.event is not None
    involved = [space.branch(each) for each in (rollback.branch, write.branch, finding.branch)]
    proven = finding.event.digest is not None and write.kind == WRITE
    if any(lacks_ancestors(space, each) if proven else space.has_gap(each) for each in involved):
        return None
    if may_have_changed(space, key, write):
        return None
    # An old value is no sign of an erasure if the read may have come before the write.
    if not follows(finding.event, write.event, space.timing.clock_skew):
        return None
    return _verdict(space, write, rollback, finding)


def _verdict(space: Space, write: Step, rollback: Step, read: Finding | None) -> Verdict:
    eraser, writer = space.branch(rollback.branch), space.branch(write.branch)
    left, target = space.steps[rollback.holds], rollback.event.generation
    on_target = rollback.event.op == "restore" and target is not None
    on_target = on_target and generation_of(write) == target

    def prove(proof: Proof) -> None:
        proof.subject, proof.original = write.digest, left.digest
        proof.cause, proof.effect = rollback.id, write.id
        proof.step(write)
        proof.step(rollback)
        event = rollback.event
        if not _erases_alone(space, eraser, event, write):
            # A third branch's steps played a part, so the proof shows only what was left.
            digest = "older" if left.digest is None else left.digest
            event = replace(event, op="undo", key=write.key, prefix=None, digest=digest)
            proof.add(rollback.id, event, eraser, generation=None)
        own = _own_write(space, rollback)
        may_look_new = own and own.event.before != event.digest and event.digest != ABSENT
        if event.digest is not None and (write.digest is None or may_look_new):
            proof.held_before(write.key, event.digest)
        if own and own.digest is not None and own.digest not in (left.digest, write.digest):
            proof.step(own)
        if read and read.event:
            seen = left.digest if read.event.digest == left.digest else None
            proof.add(read.at, read.event, space.branch(read.branch), digest=seen)

    evicted = write.kind == ADOPTED and write.digest == ABSENT
    maybe_absent = left.digest == ABSENT or (left.kind == ORIGINAL and left.digest is None)
    return Verdict(
        ORPHANED_EFFECT,
        eraser,
        write.key,
        prove,
        writer,
        action="invalidate_tree" if on_target else None,
        absent=evicted or maybe_absent,
        about=write,
    )


def _erases_alone(space: Space, eraser: Branch, event: Event, write: Step) -> bool:
    if event.op == "undo" or event.digest is not None:
        return event.digest is not None
    tag = generation_of(write)
    if event.generation is None or tag is None or tag == event.generation:
        return (checkpoint_of(space, eraser) if eraser.first.op == "fork" else eraser.id) < write.id
    return tag > event.generation


def _own_write(space: Space, rollback: Step) -> Step | None:
    """The eraser's own write, which its rollback was meant to take out."""
    for step_id in islice(reversed(space.keys[rollback.key].steps), LOOK_BACK):
        step = space.steps[step_id]
        if step.kind == WRITE and (step.branch, step.retracted_by) == (
            rollback.branch,
            rollback.id,
        ):
            return step
    return None
