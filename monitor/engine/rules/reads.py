"""A survivor depended on a loser, or on a write that might have lost."""

from bisect import bisect_left, bisect_right
from itertools import islice

from msgspec.structs import replace

from monitor.engine import signals
from monitor.engine.rules.gaps import gap_verdict
from monitor.engine.rules.kept_rows import unless_kept
from monitor.engine.rules.rewrites import last_rewrite, later_change, retried, rewrite_verdict
from monitor.engine.rules.unproven import may_be_the_original, race_verdict
from monitor.engine.state.holes import lacks_ancestors, may_have_changed
from monitor.engine.state.namespace import Key, Space, is_judging, within
from monitor.engine.state.rows import LOST, OPEN, ORIGINAL, WRITE, Branch, Finding, Step
from monitor.engine.state.stamps import raced
from monitor.engine.state.versions import LOOK_BACK, step_at, with_digest
from monitor.engine.verdicts.catalog import Captions, Damage, Hazard, Rule, Unverified
from monitor.engine.verdicts.evidence import Proof, Verdict
from monitor.engine.verdicts.findings import Inquiry, file, judges
from monitor.model.event import ABSENT, Event
from monitor.model.parts import is_about_a_row

CONTAMINATED_READ = Damage(
    name="contaminated_read",
    action="reexecute",
    refusal="RollbackContaminationError",
    has_victim=True,
    needs_everyone=True,
    title="A survivor read a loser's write",
    sentence="{victim} {detail} {keys} as written by {culprit}, which was then rolled back; "
    "{redo}.",
    captions=Captions("Should never have counted", "poisons", "Uses a loser's value"),
    meaning="A branch that survived read or scanned a write or delete of a branch that was then "
    "rolled back. The store may look clean, but the reader's result rests on a value that never "
    "officially existed.",
    remedy="Run the branches in `invalidate` again, and discard what they produced. To prevent it, "
    "pin reads to a snapshot, or commit only after the writers that you read from have.",
    blind_spot="Reads that are not reported, and values passed between branches outside the "
    "store. It does not count a read of the value that the key would have held anyway, an "
    "`inspect` read, or an ancestor looking at its own candidates.",
)
TORN_RECONCILIATION = Damage(
    name="torn_reconciliation",
    action="reexecute",
    refusal="RollbackContaminationError",
    has_victim=True,
    needs_everyone=True,
    title="A reader saw a half-finished rollback",
    sentence="{victim} {detail} {keys} after the winner had committed but before {culprit} was "
    "rolled back, and saw the loser's write; {redo}.",
    captions=Captions("Not yet undone", "poisons", "Sees a half-finished rollback"),
    meaning="A reader outside the run came after the winner's commit and before the loser's "
    "rollback, and saw the loser's write. It got a mix of two outcomes.",
    remedy="Run the reader again. To prevent it, roll the losers back first, or "
    "make commit and rollback one step for outside readers.",
    blind_spot="Readers that do not report. With no commit in the loser's run, the same read is a "
    "`contaminated_read`.",
)
RESIDUE_READ = Damage(
    name="residue_read",
    action="reexecute",
    refusal="RollbackContaminationError",
    has_victim=True,
    needs_everyone=True,
    title="A survivor read what a rollback left behind",
    sentence="{victim} {detail} {keys} and got what the rolled-back {culprit} left behind; repair "
    "the value and {redo}.",
    captions=Captions("Left behind in the store", "poisons", "Uses the leftover"),
    meaning="A survivor read a loser's write after the loser's abort. The rollback left it "
    "behind, and later work now depends on it.",
    remedy="Repair the key first, or the next reader is poisoned too. Then run the branches in "
    "`invalidate` again. All readers of one run's residue share an incident.",
    blind_spot="Reads more than `residue_retention` (7 days) after the key last changed. A read "
    "with no digest is not counted when events of either branch are missing.",
)
AMBIGUOUS_READ = Unverified(
    name="ambiguous_read",
    has_victim=True,
    title="A survivor may have read a loser's write",
    sentence="{victim} {detail} a value of {keys} that the rolled-back {culprit} wrote, and that "
    "a survivor also wrote at another time; check which one it can have seen.",
    captions=Captions("Rolled back", "may reach", "This value has two writers"),
    meaning="A read's digest is that of a loser's write and of a survivor's, and order does not "
    "show which it saw: the key held neither just then, or the read came too close to another "
    "process's change.",
    remedy="If the reader can be run again, do so. A version in the value, or in its digest, "
    "tells equal values apart.",
    blind_spot="A stale read of a loser's write, if a survivor has since written the same value.",
)
ISOLATION_BREACH = Hazard(
    name="isolation_breach",
    title="A survivor read an uncommitted write",
    sentence="{victim} {detail} {keys} before {culprit} had committed it, and both survived; "
    "nothing to do this time.",
    captions=Captions("Not yet committed", "reaches", "Harmless this time"),
    meaning="A survivor read another branch's uncommitted write, and that branch survived too. "
    "Had it lost, this would be a `contaminated_read`.",
    remedy="Nothing now. If the count is high, pin reads to a snapshot.",
    blind_spot="Reads that are not reported.",
)


@signals.DIRTY_READ.listen
def _suspect_read(space: Space, read: signals.Read) -> None:
    reader, value, writer = read.reader, read.value, space.branches[read.value.branch]
    # A reader cannot survive without its ancestors.
    if within(reader, writer.id) or is_judging(reader, writer):
        return
    finding = Finding(
        space.next_moment(),
        "read" if read.event.since is None else "row read",
        reader.id,
        step=value.id,
        # Reads between the same two steps are one finding.
        moment=step_at(space, space.keys[value.key], read.moment).id,
        at=read.at,
        event=read.event,
    )
    finding.uncommitted, finding.after_abort = writer.state == OPEN, writer.state == LOST
    finding.stale = read.is_stale
    file(space, finding)


@judges("read")
def _judge_read(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    saw = space.steps[finding.step]
    key = space.keys[saw.key]
    reader_survives = inquiry.survives(finding.branch)
    if reader_survives is False:
        return inquiry.dismiss()
    writer_survives = inquiry.survives(saw.branch)
    if writer_survives:
        if not finding.uncommitted:
            return inquiry.dismiss()
        return read_verdict(space, finding, ISOLATION_BREACH) if reader_survives else None
    if writer_survives is None:
        return None
    harmless = inquiry.is_rightful(key, saw.digest, finding.moment)
    if finding.stale and not harmless:  # it may have looked at any time since the write
        then = inquiry.is_rightful(key, saw.digest, saw.id)
        harmless = then if then is not False else harmless
    if harmless:
        return inquiry.dismiss()
    elsewhere = _other_source(inquiry, key, saw, finding)
    if not reader_survives or (None in (harmless, elsewhere) and not space.cautious):
        return None
    reader, writer, read = space.branch(finding.branch), space.branch(saw.branch), finding.event
    assert read is not None
    chain = retried(space, reader, writer)
    if rewrite := last_rewrite(space, chain[0], key, finding.at) if chain else None:
        is_same = rewrite.digest is not None and rewrite.digest == saw.digest
        if is_same and (is_about_a_row(saw.event) or not later_change(space, chain[0], finding.at)):
            return inquiry.dismiss()
        if unproven_retry := rewrite_verdict(space, finding, chain, rewrite):
            return unproven_retry
    if (
        not _digest_proves(finding, saw)
        or lacks_ancestors(space, reader)
        or lacks_ancestors(space, writer)
    ):
        if space.has_gap(reader) or space.has_gap(writer):
            return inquiry.dismiss()
        if may_have_changed(space, key, saw):
            reason = "it may have read a rolled-back write, but events are missing"
            return gap_verdict(reader, reason, (finding.at, read))
    if finding.moment > saw.id and (unproven := may_be_the_original(space, saw, finding.moment)):
        return unproven
    if isinstance(elsewhere, Step):
        return _ambiguous(space, finding, elsewhere)
    if read.digest is None and _raced_a_change(space, key, finding.moment, read):
        why = "a read with no digest came at nearly the time of a change by another process"
        return race_verdict(writer, (saw.id, saw.event), (finding.at, read), reader, why)
    if finding.after_abort:
        return unless_kept(inquiry, finding, read_verdict(space, finding, RESIDUE_READ))
    winner = _winner_before(space, writer, reader, finding.at)
    rule = TORN_RECONCILIATION if winner else CONTAMINATED_READ
    return unless_kept(inquiry, finding, read_verdict(space, finding, rule, winner))


def _other_source(inquiry: Inquiry, key: Key, saw: Step, finding: Finding) -> Step | bool | None:
    """A survivor's write with the same digest, which the read may have seen instead."""
    space, read = inquiry.space, finding.event
    answer: bool | None = False
    if saw.digest is None or read is None or not (finding.stale or read.clock):
        return False
    for twin in islice(with_digest(space, key, saw.digest), LOOK_BACK):
        older = finding.stale and twin.age <= finding.moment
        if twin.id != saw.id and (older or _stood_near(space, key, twin, read)):
            survives = inquiry.survives(twin.branch)
            if survives:
                return twin
            if survives is None:
                answer = None
    return answer


def _stood_near(space: Space, key: Key, value: Step, read: Event) -> bool:
    """Whether the value came or went too close to the read to tell which was first."""
    place = bisect_left(key.steps, value.id)
    edges = map(space.steps.__getitem__, key.steps[place : place + 2])
    return any(raced(step.event, read, space.timing.clock_skew) for step in edges)


def _raced_a_change(space: Space, key: Key, moment: int, read: Event) -> bool:
    return _stood_near(space, key, step_at(space, key, moment), read)


def _ambiguous(space: Space, finding: Finding, twin: Step) -> Verdict:
    verdict = read_verdict(space, finding, AMBIGUOUS_READ)
    prove = verdict.prove

    def prove_both(proof: Proof) -> None:
        prove(proof)
        if twin.kind == ORIGINAL:
            proof.held_before(twin.key, twin.digest)
        else:
            proof.step(twin)
        key = space.keys[twin.key]
        for moment in (finding.step - 1, finding.moment):  # what stood between and after the two
            if (step := step_at(space, key, moment)).kind != ORIGINAL:
                proof.step(step)

    return replace(verdict, prove=prove_both)


def _digest_proves(finding: Finding, saw: Step) -> bool:
    digest = finding.event.digest if finding.event else None
    # A value that the branch's own undo read back may be the original, if an event was lost.
    read_back = saw.undone and not saw.retracted_by and not saw.revived_by
    return saw.kind == WRITE and digest is not None and digest == saw.event.digest and not read_back


def _winner_before(space: Space, loser: Branch, reader: Branch, at: int) -> Branch | None:
    """A rival of the loser that committed between its fork and an outside read."""
    if reader.id and reader.first.run == loser.first.run:
        return None
    commits = space.runs[loser.first.run].commits
    end = bisect_left(commits, at, key=lambda each: space.branches[each].committed_at)
    for branch_id in reversed(commits[max(end - LOOK_BACK, 0) : end]):
        rival = space.branches[branch_id]
        if rival.committed_at < loser.id:
            break
        if not within(rival, loser.id) and not within(loser, rival.id):
            return rival
    return None


def _replacing(space: Space, value: Step, read: Event, read_at: int) -> list[Step]:
    """What had replaced a loser's value by its abort, and the rollback that then brought it back.
    Without them, an excerpt would show the value left behind by that abort."""
    key = space.keys[value.key]
    cover = step_at(space, key, space.branch(space.branch(value.branch).lost_with).aborted_at)
    state = space.branch(cover.branch).state
    if cover.kind == WRITE and cover.id > read_at and state not in (OPEN, LOST):
        return [cover]
    # With no digest read, more events could cast doubt on the order, and so change the verdict.
    if read.digest is None or cover.id <= value.id or cover.holds == value.id:
        return []
    if cover.id < read_at:
        place = bisect_right(key.steps, cover.id)
        after = [space.steps[each] for each in key.steps[place : place + 1]]
        return [cover, *after] if after and after[0].holds == value.id else []
    if cover.kind != WRITE or state == OPEN:
        return []
    undo = space.steps.get(cover.retracted_by)
    return [cover, undo] if undo else [cover]


def read_verdict(
    space: Space, finding: Finding, rule: Rule, winner: Branch | None = None
) -> Verdict:
    saw, reader, read = space.steps[finding.step], space.branch(finding.branch), finding.event
    assert read is not None

    def prove(proof: Proof) -> None:
        proof.value(saw)
        proof.cause, proof.effect = saw.id, finding.at
        proof.add(finding.at, read, reader, snapshot=read.snapshot and not finding.stale)
        if winner:
            proof.cast_winner(winner)
        # The undo is no part of the proof, but it is why the rollback looked clean.
        undo = space.steps.get(saw.retracted_by)
        is_its_own = undo and within(space.branch(saw.branch), undo.branch)
        if undo and is_its_own and undo.id > finding.at and saw.digest is not None:
            proof.step(undo)
        elif read.since is not None:  # a snapshot can show a row that has been replaced
            proof.step(step_at(space, space.keys[saw.key], finding.at))
        elif saw.digest is not None:
            for step in _replacing(space, saw, read, finding.at):
                proof.step(step)

    detail = "scanned" if read.key is None else "read"
    writer = space.branch(saw.branch)
    absent, interim = saw.digest == ABSENT, rule is ISOLATION_BREACH
    verdict = Verdict(rule, writer, saw.key, prove, reader, detail, absent=absent, interim=interim)
    verdict.sight = (saw, finding.at, read)
    # A preview's losers have not been rolled back yet.
    still_there = space.keys[saw.key].held == saw.id and not space.cautious
    verdict.needs_repair = writer.state == LOST and (finding.after_abort or still_there)
    return verdict
