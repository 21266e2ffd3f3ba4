"""The digests show that a rollback may have gone wrong, and cannot show that it did."""

from collections.abc import Callable
from itertools import combinations

from monitor.engine import signals
from monitor.engine.order.stretch import found_by
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import ROLLBACK, WRITE, Branch, Exhibit, Finding, Step
from monitor.engine.state.stamps import covers, raced
from monitor.engine.state.versions import LOOK_BACK, candidates, original
from monitor.engine.verdicts.catalog import Captions, Unverified
from monitor.engine.verdicts.evidence import Proof, Verdict
from monitor.engine.verdicts.findings import Inquiry, file, judges

UNPROVEN_ORDER = Unverified(
    name="unproven_order",
    title="The verdict hangs on two clocks",
    sentence="{culprit} may have done harm in {keys}, because {detail}; read the value back.",
    captions=Captions("Too close to call", "races", "Its place is not proven"),
    meaning="Two processes acted on one key within `clock_skew` (100 ms) of each other, no digest "
    "shows which came first, and one of the two orders is damage. Usually a restore, or the fork "
    "that took its checkpoint, came close to another process's write. Or no order at all fits the "
    "digests, or a loser's value was read before it was written. "
    "A later read can still prove the damage, which then gets an alert of its own.",
    remedy="Read the key, and report the read. To prevent it, send `before` with writes and "
    "undos and a `digest` with reads, and have restores report what they left in each key.",
    blind_spot="Clocks still over `clock_skew` apart once corrected. A scan, or a read with no "
    "digest, that is stamped outside the time in which the loser's write stood.",
)
UNCONFIRMED_ROLLBACK = Unverified(
    name="unconfirmed_rollback",
    title="A look does not bear the rollback out",
    sentence="after the rollback of {culprit}, {keys} {detail}.",
    captions=Captions("Should have put the old value back", "precedes", "Does not confirm it"),
    meaning="The first look after a rollback that read nothing back found another value than it "
    "should have left: the rollback failed, or something wrote without reporting. Or the key "
    "shows the loser's own digest after its undo, and no event says what it held before: the "
    "undo did nothing, or the value was there all along.",
    remedy="Check the key by hand. Send `before` with writes, and a `digest` with undos.",
    blind_spot="A key that nobody looks at, or that no event named before the restore.",
)
UNEXPLAINED_UNDO = Unverified(
    name="unexplained_undo",
    title="An undo left a value never seen before",
    sentence="the undo by {culprit} left a new value in {keys}, {detail}.",
    captions=Captions("Leaves a value that no event wrote"),
    meaning="A survivor had written on top of the loser's value, and the undo left a third one. "
    "A saga that adds stock back or a reverse patch does that correctly, and digests cannot "
    "show whether this one did. Or a branch that survived changed a key by an undo, with nothing "
    "of its own there to take out, as when something is compensated twice.",
    remedy="Check that the value has the survivor's change and not the loser's. An undo that "
    "takes out only its own part should say `partial: true`.",
    blind_spot="An undo that says `partial` and is wrong.",
)


def race_verdict(culprit: Branch, cause: Exhibit, other: Exhibit, by: Branch, why: str) -> Verdict:
    def prove(proof: Proof) -> None:
        proof.add(*cause, culprit)
        proof.add(*other, by)
        proof.cause, proof.effect = cause[0], other[0]
        proof.verbatim = proof.needs_stamps = True

    return Verdict(UNPROVEN_ORDER, culprit, other[1].key or cause[1].key, prove, detail=why)


@signals.CONCLUDED.listen
def _doubt_the_order(space: Space, verdict: Verdict) -> None:
    """Damage of any rule is only unverified, if its own proof could have come in another order."""
    rule, prove, proof = verdict.rule, verdict.prove, Proof(space)
    if rule.event_class != "byzantine_rollback" or not rule.needs_order:
        return
    prove(proof)
    if not _hangs_on_order(proof, space.timing.clock_skew, _was_moved(space, verdict, proof)):
        return

    def prove_with_stamps(proof: Proof) -> None:
        prove(proof)
        proof.verbatim = proof.needs_stamps = True

    if verdict.about is not None:
        verdict.about.reported = False  # a later read can still prove it
    why = f"by the clocks it is a case of {rule.name}, and no digest proves their order"
    verdict.downgrade(UNPROVEN_ORDER, why)
    verdict.prove = prove_with_stamps


def _was_moved(space: Space, verdict: Verdict, proof: Proof) -> bool:
    """The proof against an undo can leave out the write that it undid, whose place matters too."""
    key = space.keys.get(verdict.key or "")
    steps = map(space.steps.__getitem__, key.steps[-LOOK_BACK:] if key else ())
    undone = (step for step in steps if step.retracted_by >= max(proof.first_moment(), 1))
    return any(step.branch == verdict.culprit.id and step.event.unordered for step in undone)


def _hangs_on_order(proof: Proof, skew: float, was_moved: bool) -> bool:
    """A read that shows a loser's digest proves the damage, however it came about. A read of
    another digest makes up for a missing `before`, but not for an order that values leave open."""
    evidence, effect = proof.in_judged_order(), proof.effect_event()
    if effect is not None and effect.op == "read" and effect.digest is not None:
        return effect.unordered
    if was_moved or any(event.unordered for event in evidence):
        return True
    reads = [event for event in evidence if event.op == "read"]
    return not (reads and reads[-1].digest is not None) and any(
        first.op in ("write", "undo")
        and second.op in ("read", "write", "undo")
        and found_by(second) is None
        and raced(first, second, skew)
        and (
            covers(first, second.key or second.prefix or "")
            or covers(second, first.key or first.prefix or "")
        )
        for first, second in combinations(evidence, 2)
    )


@signals.RACED.listen
def _suspect_race(space: Space, restore: Step, rival: Step) -> None:
    finding = Finding(space.next_moment(), "race", restore.branch, step=restore.id, moment=rival.id)
    file(space, finding)


@judges("race")
def _judge_race(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    restore, rival = space.steps[finding.step], space.steps[finding.moment]
    if restore.looked:
        return inquiry.dismiss()
    if not (inquiry.has_ended(finding.branch) and inquiry.has_ended(rival.branch)):
        return None
    why = "its restore read nothing back, and another process changed the key at nearly that time"
    if rival.id < finding.branch or restore.seq is None:
        why = "another process changed the key just as its checkpoint was taken"
    restorer, other = space.branch(finding.branch), space.branch(rival.branch)
    verdict = race_verdict(
        restorer, (restore.id, restore.event), (rival.id, rival.event), other, why
    )
    verdict.key = restore.key
    return verdict


@signals.ROLLBACK_CONTRADICTED.listen
def _report_surprise(space: Space, seen: signals.Look, blind: Exhibit) -> None:
    (looker, look, key, found), (moment, rollback) = seen, blind
    culprit, at = space.named(rollback.run, rollback.branch), space.next_moment()
    if culprit is not None and space.has_gap(culprit):
        return
    held = space.steps[key.held]

    def prove(proof: Proof) -> None:
        if held.id == key.steps[0]:
            proof.held_before(key.name, held.digest)
        else:
            proof.step(held)
        for step in map(space.steps.__getitem__, key.steps[-LOOK_BACK:]):
            if step.retracted_by == moment:
                proof.step(step)
        proof.add(moment, rollback, culprit or space.branch(0))
        proof.add(at, look, looker)
        proof.cause, proof.effect, proof.verbatim = moment, at, True

    detail = "did not hold the value that it should have left; check the key by hand"
    space.verdicts.append(
        Verdict(
            UNCONFIRMED_ROLLBACK,
            culprit or space.branch(0),
            key.name,
            prove,
            detail=detail,
            absent=not found,
        )
    )


def may_be_the_original(space: Space, value: Step, moment: int) -> Verdict | None:
    """A loser's digest that shows after its undo proves nothing, if the rightful one is unknown."""
    revival = space.steps.get(value.revived_by)
    shown = not revival.branch if revival else value.undone and not value.retracted_by
    if value.kind != WRITE or value.event.before is not None or not shown:
        return None
    key = space.keys[value.key]
    if next(candidates(space, key, moment), original(space, key)).digest is not None:
        return None
    recent = map(space.steps.__getitem__, key.steps[-LOOK_BACK:])
    steps = [step for step in recent if step.kind == ROLLBACK and step.id > value.id][:2]

    def prove(proof: Proof) -> None:
        for step in (value, *steps):
            proof.step(step)
        proof.cause, proof.effect = value.id, steps[-1].id if steps else None
        proof.verbatim = True

    detail = (
        "still shows its digest, which may have been there all along; send `before` with writes"
    )
    writer = space.branch(value.branch)
    return Verdict(UNCONFIRMED_ROLLBACK, writer, value.key, prove, detail=detail, about=value)


def may_be_covered(loser: Branch, prove_leftover: Callable[[Proof], None], cover: Step) -> Verdict:
    """A loser need not undo what another thread has replaced, and that thread may report late."""

    def prove(proof: Proof) -> None:
        prove_leftover(proof)
        proof.step(cover)
        proof.verbatim = proof.needs_stamps = True

    detail = "its write was not undone, and may have been replaced only after the abort"
    return Verdict(UNPROVEN_ORDER, loser, cover.key, prove, detail=detail)


@signals.LEFT_NEW_VALUE.listen
def _suspect_new_value(space: Space, undo: Step, owner: Branch) -> None:
    at = space.next_moment()
    file(space, Finding(at, "new value", undo.branch, step=undo.id, other=owner.id))


@judges("new value")
def _judge_new_value(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    """Only a survivor's new value is reported here. A loser's is judged as a leftover."""
    space = inquiry.space
    undo, undoer = space.steps[finding.step], space.branch(finding.branch)
    is_own = finding.other == undoer.id
    if not inquiry.survives(finding.other) or space.has_gap(undoer):
        return None
    if is_own and (undo.retracted_by or undo.reported or undo.erased):
        return None
    key = space.keys[undo.key]
    before = [space.steps[each] for each in key.steps[-LOOK_BACK:] if each < undo.id][-3:]

    def prove(proof: Proof) -> None:
        for step in (*before, undo):
            if step.id != key.steps[0]:
                proof.step(step)
            elif step.digest is not None:
                proof.held_before(key.name, step.digest)
        proof.cause, proof.verbatim = undo.id, True

    detail = (
        "which is not what taking out its own writes would leave; check the key by hand"
        if is_own
        else "on which a survivor had built; check it, and send `partial` if it is right"
    )
    return Verdict(UNEXPLAINED_UNDO, undoer, undo.key, prove, detail=detail)
