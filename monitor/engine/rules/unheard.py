"""Damage that another process's missing events could explain is not called damage."""

from monitor.engine import signals
from monitor.engine.rules.gaps import EVIDENCE_GAP
from monitor.engine.rules.unproven import race_verdict
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import LOST, OUTSIDER, UNTIL_FURTHER_NOTICE, Branch, Finding, Step
from monitor.engine.state.stamps import apart, follows, raced
from monitor.engine.state.versions import read_back_undo
from monitor.engine.verdicts.evidence import Proof, Verdict
from monitor.engine.verdicts.findings import Inquiry, file, judges
from monitor.model.event import Event
from monitor.model.parts import is_row_change

_MOST_UNWRITTEN = 32
_UNHEARD = "events of another process are missing, and could explain it"
_UNVOUCHED = "its undo was read back, and a writer that reports late or not at all could explain it"


@signals.CONCLUDED.listen
def _doubt_the_record(space: Space, verdict: Verdict) -> None:
    head, rule = space.head, verdict.rule
    if head.unheard == UNTIL_FURTHER_NOTICE and rule.event_class == "unverified_rollback":
        verdict.source = verdict.source or head.unheard_source
    elif space.late and rule is EVIDENCE_GAP:
        verdict.source = verdict.culprit.first.source  # a late source's gaps are one incident
    if not rule.needs_everyone:
        return
    if _began_by(space, verdict, head.unheard) and not _is_a_sure_dirty_read(space, verdict):
        why, verdict.source = _UNHEARD, head.unheard_source
    elif space.now < head.unvouched_until and _follows_a_read_back(space, verdict):
        why = _UNVOUCHED
    else:
        return
    if verdict.about is not None:
        verdict.about.reported = False  # a later read can still prove it
    verdict.downgrade(EVIDENCE_GAP, f"it looks like a case of {rule.name}, but {why}")


def _began_by(space: Space, verdict: Verdict, moment: int) -> bool:
    if not moment:
        return False
    verdict.prove(proof := Proof(space))
    return proof.first_moment() <= moment


def _is_a_sure_dirty_read(space: Space, verdict: Verdict) -> bool:
    """The read lies between a write and the undo that found it, whatever else happened."""
    if verdict.sight is None:
        return False
    value, at, read = verdict.sight
    undo, skew = read_back_undo(space, value), space.timing.clock_skew
    return (
        undo is not None
        and value.id < at < undo.id
        and read.digest == value.digest == undo.event.before
        and all(
            follows(later, earlier, 0) and not raced(earlier, later, skew)
            for earlier, later in ((value.event, read), (read, undo.event))
        )
    )


def _follows_a_read_back(space: Space, verdict: Verdict) -> bool:
    """Whether only its digest ties the read to a write that had surely been taken out."""
    if verdict.sight is None:
        return False
    value, at, read = verdict.sight
    if (undo := read_back_undo(space, value)) is None:
        return False
    if read.since is not None and read.since <= (undo.seq or 0):
        return False  # The query began before the undo, though its reply came later.
    seconds = apart(undo.event, read)
    return at > undo.id if seconds is None else seconds >= space.timing.clock_skew


@signals.SAW_UNREPORTED.listen
def _suspect_a_stranger(space: Space, look: signals.Look) -> None:
    """An unknown writer is at work, so a loser's value that shows again may be its write."""
    if (
        look.event.source is not None
        and not is_row_change(look.event)
        and space.timing.hears_others
    ):
        until = space.now + space.timing.retention
        space.head.unvouched_until = max(space.head.unvouched_until, until)


@signals.SAW_UNREPORTED.listen
def _remember_unwritten(space: Space, seen: signals.Look) -> None:
    """Keeps a read of an unwritten value, whose write may come from a clock that is ahead."""
    branch, look, key, digest = seen
    if look.clock is None or not space.timing.hears_others:
        return
    first, head = space.steps[key.held], space.head
    if look.op == "read":
        if look.inspect or look.snapshot or branch.state == LOST:
            return
        read = Event(space.name, "read", look.run, look.branch, look.seq, key.name, digest)
    elif look.op == "write" and len(key.steps) == 1 and first.digest == look.digest:
        # A read told what the key held at first, and only now is that written.
        read = Event(space.name, "read", None, None, first.seq, key.name, first.digest)
    else:
        return
    head.unwritten = (*head.unwritten[1 - _MOST_UNWRITTEN :], (space.next_moment(), read))


@signals.ENDED.listen
def _forget_losers_reads(space: Space, branch: Branch, changed: list[int]) -> None:
    if space.head.unwritten and branch.state == LOST:
        lost = {(each.first.run, each.first.branch) for each in map(space.branch, changed)}
        kept = (each for each in space.head.unwritten if (each[1].run, each[1].branch) not in lost)
        space.head.unwritten = tuple(kept)


@signals.WROTE.listen
def _match_unwritten(space: Space, branch: Branch, write: Step) -> None:
    head = space.head
    if not head.unwritten or write.event.before == write.digest:
        return
    for entry in head.unwritten:
        at, read = entry
        if read.key == write.key and read.digest == write.digest:
            head.unwritten = tuple(each for each in head.unwritten if each is not entry)
            if branch.id and (read.run, read.branch) != (write.event.run, write.event.branch):
                finding = Finding(space.next_moment(), "foreseen", branch.id, step=write.id)
                finding.at, finding.event = at, read
                file(space, finding)


@judges("foreseen")
def _judge_foreseen(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space, read = inquiry.space, finding.event
    assert read is not None
    if inquiry.survives(finding.branch) is not False:
        return None
    write = space.steps[finding.step]
    why = "its value was read before it was written, by the clocks, so one of them may be off"
    writer = space.branch(finding.branch)
    return race_verdict(writer, (write.id, write.event), (finding.at, read), OUTSIDER, why)
