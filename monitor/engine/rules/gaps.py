"""No proof either way: the monitor did not see enough, or was told two things."""

from monitor.engine import signals
from monitor.engine.state.deeds import is_accounted_for
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import ADOPTED, ORIGINAL, OUTSIDER, WRONG, Branch, Exhibit, Step
from monitor.engine.state.versions import last_own_step, undecided_write
from monitor.engine.verdicts.catalog import Captions, Unverified
from monitor.engine.verdicts.evidence import Proof, Verdict, showing
from monitor.model.event import Event
from monitor.model.text import printable

UNREPORTED_WRITE = Unverified(
    name="unreported_write",
    topic="unseen_write",
    title="A value changed with no event for it",
    sentence="{victim} found a value in {keys} that no event wrote, while a branch with a write "
    "there was undecided; find the writer and have it report.",
    captions=Captions("Finds a value that nobody reported", "is not", "The last reported value"),
    meaning="A `before` or a read showed a value that no event wrote, while an undecided branch "
    "had a write on that key. Something changes the store without reporting. The value is taken "
    "as an outsider's write from then on.",
    remedy="Find the writer, and have it report. If it is a cache that drops entries, mark the "
    "cache evictable in the policy.",
    blind_spot="Changes that nobody looks at, and changes to keys with no undecided write, which "
    "are adopted quietly.",
)
EVIDENCE_GAP = Unverified(
    name="evidence_gap",
    topic="missing_events",
    title="Events are missing or came too late",
    sentence="{subject} cannot be verified, because {detail}; check the state by hand.",
    captions=Captions("The record up to here is incomplete"),
    meaning="The monitor did not see everything, and the summary says why: a `count` was wrong, "
    "an event came too late where order could matter, a record was lost or unreadable, a process "
    "stopped reporting without saying that it had ended, a reporter said that it missed "
    "something, or a limit made the monitor forget what a verdict could depend on.",
    remedy="Check the state by hand, as the monitor cannot vouch for it. For late events, have the "
    "producer report its progress, or raise `reorder_wait`. For a wrong count, look at the "
    "producer. "
    "For forgetting, raise the memory budget or add workers.",
    blind_spot="A lost event of a branch that sends no `count`, or of an outsider.",
)
CONFLICTING_OUTCOME = Unverified(
    name="conflicting_outcome",
    title="A branch reported both outcomes",
    sentence="{culprit} {detail}, and the first outcome stands; find out which one is true.",
    captions=Captions("A second outcome", "defies", "This one stands"),
    meaning="A branch committed after it had lost, or aborted after it had survived. The first "
    "outcome stands.",
    remedy="Find out which one is true. Two processes may be using one branch name, or a timeout "
    "may have raced with a commit.",
    blind_spot="A second outcome more than `retention` after the first.",
)
ABANDONED_BRANCH = Unverified(
    name="abandoned_branch",
    topic="missing_events",
    title="A branch wrote and never ended",
    sentence="{culprit} changed {keys} and has neither committed nor been rolled back; find out "
    "what became of it.",
    captions=Captions("No commit or rollback follows"),
    meaning="A branch changed the store, and has not ended after `branch_timeout` (1 hour) of "
    "silence, or by the end of a file. Forks and outcomes of its descendants count as signs of "
    "life. Silence is never taken for an abort, and the branch can still end.",
    remedy="Find out what became of its process. Then commit it or roll it back, so that its "
    "readers get their verdicts.",
    blind_spot="Branches that only read, or whose only calls failed or were taken over by a "
    "survivor with the same idempotency key.",
)


def gap_verdict(branch: Branch, reason: str, shown_by: Exhibit | None) -> Verdict:
    def prove(proof: Proof) -> None:
        proof.cast(branch)
        proof.cause = branch.aborted_at or branch.committed_at or branch.id or None

    if shown_by is None:
        return Verdict(EVIDENCE_GAP, branch, None, prove, detail=reason)
    return Verdict(EVIDENCE_GAP, branch, shown_by[1].key, showing(*shown_by, branch), detail=reason)


@signals.FOUND_GAP.listen
def _gap_is_unverified(space: Space, gap: signals.Gap) -> None:
    space.verdicts.append(gap_verdict(gap.branch, printable(gap.reason), gap.shown_by))


def may_be_a_lost_write(space: Space, value: Step, branch: Branch) -> bool:
    """Whether no event wrote the value, and some branch lost events since this one began."""
    # After an eviction, such a value passes for its key's original.
    kinds = (ADOPTED, WRONG, ORIGINAL) if space.head.evicted else (ADOPTED, WRONG)
    return value.kind in kinds and space.head.miscounted_at > branch.id


@signals.ENDED_AGAIN.listen
def _report_conflict(space: Space, branch: Branch, outcome: Event) -> None:
    detail = (
        "committed after it had been rolled back"
        if outcome.op == "commit"
        else "was rolled back after it had committed for good"
    )
    moment = space.next_moment()

    def prove(proof: Proof) -> None:
        showing(moment, outcome, branch)(proof)
        proof.effect = proof.effect or branch.committed_at

    space.verdicts.append(Verdict(CONFLICTING_OUTCOME, branch, None, prove, detail=detail))


@signals.FELL_SILENT.listen
def _report_silence(space: Space, branch: Branch) -> None:
    for name in sorted(space.windows.get(branch.id) or ()) if branch.wrote else ():
        last = last_own_step(space, branch, name)
        if last and not is_accounted_for(space, branch, last.event):
            prove = showing(last.id, last.event, branch)
            space.verdicts.append(Verdict(ABANDONED_BRANCH, branch, name, prove))


@signals.SAW_UNREPORTED.listen
def _check_unreported(space: Space, look: signals.Look) -> None:
    """A value that nobody wrote matters only while a rollback may still erase it."""
    write = undecided_write(space, look.key)
    if write is None:
        return
    moment = space.next_moment()

    def prove(proof: Proof) -> None:
        proof.step(write)
        proof.add(moment, look.event, look.branch)
        proof.cause, proof.effect, proof.verbatim = moment, write.id, True

    space.verdicts.append(
        Verdict(UNREPORTED_WRITE, OUTSIDER, write.key, prove, look.branch, absent=not look.digest)
    )
