"""Rows of a database, whose reads and compensations a client worked out from their values.

An UPDATE keeps or builds on the value that it replaces, and a query may use only some columns.
Where the digests cannot show that this did harm, the verdict is unverified.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from monitor.engine import signals
from monitor.engine.apply.sight import report_gap
from monitor.engine.rules.erasures import ORPHANED_EFFECT
from monitor.engine.rules.kept_rows import cleanup_of, unless_kept
from monitor.engine.rules.leftovers import INCOMPLETE_UNDO, UNDO_ORDER
from monitor.engine.rules.reads import (
    CONTAMINATED_READ,
    ISOLATION_BREACH,
    RESIDUE_READ,
    read_verdict,
)
from monitor.engine.rules.rewrites import last_rewrite, retried, rewrite_verdict
from monitor.engine.rules.unproven import UNEXPLAINED_UNDO
from monitor.engine.state.namespace import Key, Space, within
from monitor.engine.state.rows import LOST, ORIGINAL, SURVIVED, Branch, Finding, Step
from monitor.engine.state.versions import LOOK_BACK, below, candidates, counts_at, held_at
from monitor.engine.state.windows import writes_on
from monitor.engine.verdicts.catalog import Captions, Unverified
from monitor.engine.verdicts.evidence import Proof, Verdict
from monitor.engine.verdicts.findings import Inquiry, file, judges
from monitor.model.event import ABSENT, Event
from monitor.model.parts import agrees, looks_alike

UNPROVEN_READ = Unverified(
    name="unproven_read",
    looks_back=lambda event: event.since if event.op == "read" else None,
    has_victim=True,
    title="A survivor may have depended on a loser's row",
    sentence="{victim} {detail} {keys} while it held a change by {culprit}, which was rolled back; "
    "check whether its result depends on that change.",
    captions=Captions("Rolled back", "may reach", "May depend on it"),
    meaning="A row held a loser's change while a survivor updated it, or ran a query that may "
    "have used it: an aggregate, a filter on a changed column, or a column of an unknown type.",
    remedy="If the survivor can be run again, do so. Queries that return the primary key are "
    "judged exactly. If the application accepts such reads, mute this rule for those keys.",
    blind_spot="Queries inside functions, and clients that are not watched.",
)
COVERED_WRITE = Unverified(
    name="covered_write",
    has_victim=True,
    title="A survivor updated a row that still held a loser's change",
    sentence="{victim} changed {keys} on top of a change by {culprit}, which was rolled back and "
    "did not take it out; check whether the row still holds it.",
    captions=Captions("Never taken out", "lies under", "May have kept it"),
    meaning="A loser changed a row, a survivor changed it again, and the loser did not compensate. "
    "If the survivor set the same columns afresh, nothing is left. If it added to them, or set "
    "others, the loser's change is still there.",
    remedy="Check the row by hand, and have the loser compensate whatever others have done since.",
    blind_spot="A change by a client that is not watched: the loser's then counts as left behind.",
)


def _rightful(inquiry: Inquiry, key: Key, moment: int) -> Step | None:
    """The key's rightful value at that moment, or None while its writer is undecided."""
    newest = next(candidates(inquiry.space, key, moment))
    return newest if inquiry.survives(newest.branch) else None


def _beneath(space: Space, value: Step) -> Iterator[Step]:
    """The value, and those that it covered in turn."""
    key = space.keys[value.key]
    for _ in range(LOOK_BACK):
        yield value
        if value.kind == ORIGINAL:
            return
        value = below(space, key, value)


def _is_outdated(space: Space, value: Step) -> bool:
    """Whether it was built on a change that has been taken out since, so its digest is no guide."""
    return (value.event.partial or value.merged) and any(
        each.retracted_by > value.id for each in _beneath(space, value)
    )


def _changes_nothing(write: Step) -> bool:
    return write.digest is not None and write.digest == write.event.before


def _down_to_a_change(space: Space, value: Step) -> list[Step]:
    """The value and those beneath it, as far as the first that a branch made and still owns."""
    passed = []
    for each in _beneath(space, value):
        passed.append(each)
        if not (each.merged or each.retracted_by or _changes_nothing(each)):
            break
    return passed


def _may_be_clean(space: Space, value: Step) -> bool:
    """Whether a loser's value may hold nothing of any loser's, though no survivor wrote it."""
    *above, change = _down_to_a_change(space, value)
    if change.event.since is not None:  # it can only compensate an earlier write of its run
        earlier = islice(_beneath(space, change), 1, None)
        return any(each.event.run == change.event.run for each in earlier)
    is_inferred = any(each.event.since is not None for each in above)
    return is_inferred and space.branch(change.branch).state != LOST


@judges("row read")
def _judge_row_read(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space, read = inquiry.space, finding.event
    assert read is not None
    saw = space.steps[finding.step]
    reader_survives, writer_survives = map(inquiry.survives, (finding.branch, saw.branch))
    if reader_survives is False or writer_survives:
        return inquiry.dismiss()
    if writer_survives is None or not (rightful := _rightful(inquiry, space.keys[saw.key], saw.id)):
        return None
    is_filter = read.key is None and read.digest is not None
    # A filter has passed over the rows that it did not return, so an added one made no difference.
    if is_filter and rightful.digest == ABSENT:
        return inquiry.dismiss()
    if looks_alike(read.digest, saw.digest, rightful.digest) and not _is_outdated(space, rightful):
        return inquiry.dismiss()
    if not reader_survives:
        return None
    writer, reader = space.branch(saw.branch), space.branch(finding.branch)
    chain = retried(space, reader, writer)
    # A read is stamped as late as it may have been, which can be after the write that followed it.
    if chain and (rewrite := last_rewrite(space, chain[0], space.keys[saw.key], saw.id)):
        if rewrite.digest == saw.digest:
            return inquiry.dismiss()
        if unproven_retry := rewrite_verdict(space, finding, chain, rewrite):
            return unproven_retry
    # A write of a branch with a gap may only have undone one that was not reported.
    is_sure = not finding.stale and not space.has_gap(writer)
    is_proven = is_sure and _shows_its_change(space, read, saw, rightful)
    is_left = finding.after_abort and held_at(space, space.keys[saw.key], finding.at).id == saw.id
    rule = RESIDUE_READ if is_left else CONTAMINATED_READ
    cleanup = cleanup_of(inquiry, saw, finding.moment) if finding.after_abort else None
    if cleanup and (cleanup.branch, cleanup.event.source) == (reader.id, read.source):
        is_proven = False  # the attempt's caller loaded the row in order to put it right
    verdict = read_verdict(space, finding, rule if is_proven else UNPROVEN_READ)
    verdict.needs_repair = space.keys[saw.key].held == saw.id and not space.cautious
    return unless_kept(inquiry, finding, verdict)


def _shows_its_change(space: Space, read: Event, saw: Step, rightful: Step) -> bool:
    """Whether the read has a value in some column that only the loser's own change explains."""
    if read.key is None or read.digest is None or _may_be_clean(space, saw):
        return False
    found = next((each for each in _beneath(space, saw) if each.branch != saw.branch), rightful)
    return not (agrees(read.digest, rightful.digest) or agrees(read.digest, found.digest))


@signals.WROTE.listen
def _suspect_building(space: Space, branch: Branch, write: Step) -> None:
    if write.event.partial:
        under = space.steps[write.covered]
        owner = space.branch(under.branch)
        if owner.state != SURVIVED and not under.reported and not within(branch, owner.id):
            at = space.next_moment()
            file(space, Finding(at, "built on", branch.id, step=under.id, moment=write.id))


def _harmful_base(inquiry: Inquiry, top: Step, write: Step) -> Step | None:
    """The loser's change that a write built on, if that is known yet.

    Two losers' changes can cancel out in the digest, and then be taken out one by one.
    """
    space, passed = inquiry.space, set()
    for value in _beneath(space, top):
        if inquiry.survives(value.branch) is not False:
            return None  # a survivor in between has a finding of its own
        loss = space.branch(value.branch).lost_with
        if loss not in passed and counts_at(value, write.id):
            if (rightful := _rightful(inquiry, space.keys[value.key], value.id)) is None:
                return None
            if value.digest != rightful.digest or _is_outdated(space, rightful):
                return value
            passed.add(loss)
        if not (value.event.partial or value.merged):
            break
    return None


@judges("built on")
def _judge_building(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    write = space.steps[finding.moment]
    builder_survives = inquiry.survives(finding.branch)
    if builder_survives is False:
        return inquiry.dismiss()
    under = _harmful_base(inquiry, space.steps[finding.step], write)
    if under is None or not builder_survives:
        return None
    owner, builder = space.branch(under.branch), space.branch(finding.branch)
    undo = space.steps.get(under.retracted_by)
    if undo is None and _changes_nothing(write) and retried(space, builder, owner):
        return inquiry.dismiss()  # the retry did the same again
    prove = _showing_steps(under, write, *filter(None, [undo]))
    rule = UNPROVEN_READ if undo else COVERED_WRITE
    return Verdict(rule, owner, under.key, prove, builder, "changed")


def _showing_steps(cause: Step, effect: Step, *others: Step) -> Callable[[Proof], None]:
    def prove(proof: Proof) -> None:
        for step in (cause, effect, *others):
            proof.step(step)
        proof.cause, proof.effect, proof.verbatim = cause.id, effect.id, True

    return prove


@signals.EVENT["undo"].listen
def _notice_second_compensation(space: Space, branch: Branch, undo: Event) -> None:
    key = space.keys.get(undo.key or "") if undo.since is not None and undo.partial else None
    for write in islice(writes_on(space, branch, key), LOOK_BACK) if key else ():
        if write.erased and write.erasers and undo.digest != undo.before:
            prove = _showing_steps(space.steps[write.erasers[-1]], write)
            detail = "though another's undo had erased its change already; check the row by hand"
            space.verdicts.append(
                Verdict(UNEXPLAINED_UNDO, branch, write.key, prove, detail=detail)
            )


@signals.EVENT["commit"].listen
@signals.EVENT["abort"].listen
def _notice_late_gap(space: Space, branch: Branch, outcome: Event) -> None:
    """A transaction can outlast its branch, which then repeats its outcome with a gap."""
    if outcome.gap is not None and (branch.commit if outcome.op == "commit" else branch.abort):
        report_gap(space, branch, outcome.gap)


@signals.CONCLUDED.listen
def _doubt_inferred_compensations(space: Space, verdict: Verdict) -> None:
    about = verdict.about
    if about is None:
        return
    if verdict.rule in (INCOMPLETE_UNDO, UNDO_ORDER):
        if _may_be_clean(space, about):
            verdict.downgrade(UNEXPLAINED_UNDO, "on top of another's change; check the row by hand")
        elif about.event.since is not None:  # it only adopted what another loser had left
            change = _down_to_a_change(space, about)[-1]
            verdict.prove = _showing_steps(change, about)
    elif verdict.rule is ORPHANED_EFFECT and about.erasers:
        if space.steps[about.erasers[-1]].event.since is None:
            return
        verdict.prove(proof := Proof(space))
        rests_on_a_scan = any(each.op == "read" for each in proof.in_judged_order())
        has_lost = verdict.culprit.state == LOST
        if not has_lost and _changes_nothing(about):  # as when two branches try for one lock
            verdict.downgrade(ISOLATION_BREACH, "relied on")
        elif not has_lost or rests_on_a_scan or (about.event.partial and _changes_nothing(about)):
            verdict.downgrade(UNEXPLAINED_UNDO, "over another's write; check that this was meant")
