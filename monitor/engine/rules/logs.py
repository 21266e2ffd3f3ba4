"""Position in a shared log."""

from itertools import islice

from monitor.engine import signals
from monitor.engine.state.namespace import Space, within
from monitor.engine.state.prefixes import PrefixIndex
from monitor.engine.state.rows import LOST, Branch, Finding, LogPosition
from monitor.engine.state.versions import LOOK_BACK
from monitor.engine.verdicts.catalog import Captions, Damage, Unverified
from monitor.engine.verdicts.evidence import Proof, Verdict, showing
from monitor.engine.verdicts.findings import Inquiry, drop, file, identity, judges
from monitor.model.event import Event

LOG_TRUNCATION = Damage(
    name="log_truncation",
    action="invalidate_tree",
    refusal="ByzantineRollbackViolation",
    title="A shared log was cut back",
    sentence="{culprit} cut back the shared log {keys} {detail}; {invalidate}.",
    captions=Captions("Cuts the log back", "rewinds", "This slot was taken"),
    meaning="A shared log, counter or lease epoch went backwards: a position was taken that is no "
    "higher than the one before, or the key was undone. A branch that repeats its own position is "
    "only renewing it.",
    remedy="**Do not retry.** Invalidate the whole run, and check whoever has consumed the "
    "positions that were used twice. Never roll back a shared monotonic structure.",
    blind_spot="Positions taken with no `advance` event.",
)
REPLAY_DIVERGENCE = Damage(
    name="replay_divergence",
    action="invalidate_tree",
    refusal="SpeculativeSiblingDivergence",
    title="A replay failed or ended elsewhere",
    sentence="the replay by {culprit} {detail}; {invalidate}.",
    captions=Captions("Fails, or ends in another state"),
    meaning="A branch's effects were replayed from the barrier, and the replay failed or ended in "
    "another state. The winner's result depended on the positions that losers took.",
    remedy="**Do not retry.** Invalidate the whole run. Give each branch a log of its own, and "
    "append only the winner's.",
    blind_spot="Differences that your two digests do not cover.",
)
BARRIER_BREACH = Unverified(
    name="barrier_breach",
    action="replay",
    refusal="SpeculativeSiblingDivergence",
    needs_everyone=True,
    title="A loser moved a shared log, with no replay",
    sentence="{culprit} advanced {keys} and was rolled back, and nobody replayed the winner; "
    "replay it from the barrier.",
    captions=Captions("The slot stays taken", "outlives", "No replay follows"),
    meaning="A loser took a position in a shared log, and no branch of its run sent a `replay` "
    "afterwards. It is due when the run's branches have all ended and one has committed. If none "
    "commits, or only ancestors are still open, it is due after `ancestor_wait`.",
    remedy="Replay the winner from the barrier, and report it. Comparing contents is not enough, "
    "because the positions differ.",
    blind_spot="Whether the winner did depend on its positions. Only the replay tells.",
)


@signals.ADVANCED.listen
def _on_advance(space: Space, taken: LogPosition, last: LogPosition | None) -> None:
    branch, event, moment = space.branch(taken.branch), taken.event, taken.id
    if last is not None:
        position, previous = event.position or 0, last.event.position or 0
        is_renewal = last.branch == branch.id and (branch.id or last.event.source == event.source)
        if position < previous or (position == previous and not is_renewal):
            detail = f"by taking position {position} when it had reached {previous}"
            _report_truncation(space, branch, moment, event, last, detail)
    if branch.id and branch.state != LOST:
        finding = Finding(space.next_moment(), "barrier", branch.id, at=moment, event=event)
        if earlier := space.filed.get(identity(finding)):
            drop(space, space.findings[earlier])  # a replay must follow the last advance
        file(space, finding)


@signals.EVENT["undo"].listen
def _on_undo(space: Space, branch: Branch, undo: Event) -> None:
    if not space.logs:
        return
    if undo.key is not None:
        names = [undo.key] if undo.key in space.logs else []
    else:
        if space.log_names is None:
            space.log_names = PrefixIndex(space.logs)
        names = space.log_names.under(undo.prefix or "")
    for name in names:
        last = space.slots[space.logs[name]]
        only_its_own = undo.key is None and undo.digest is None
        if not only_its_own or within(space.branch(last.branch), branch.id):
            _report_truncation(space, branch, space.next_moment(), undo, last, "by undoing it")


def _report_truncation(
    space: Space, branch: Branch, moment: int, event: Event, last: LogPosition, detail: str
) -> None:
    def prove(proof: Proof) -> None:
        proof.add(last.id, last.event, space.branch(last.branch))
        proof.add(moment, event, branch)
        proof.cause, proof.effect = moment, last.id

    space.verdicts.append(Verdict(LOG_TRUNCATION, branch, last.key, prove, detail=detail))


@signals.EVENT["replay"].listen
def _on_replay(space: Space, branch: Branch, event: Event) -> None:
    if event.digest is None or event.digest != event.expected:
        detail = "failed" if event.digest is None else "ended in another state than expected"
        prove = showing(space.next_moment(), event, branch)
        space.verdicts.append(Verdict(REPLAY_DIVERGENCE, branch, None, prove, detail=detail))


@judges("barrier")
def _judge_barrier(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    loser, advance = space.branch(finding.branch), finding.event
    assert advance is not None
    if inquiry.survives(loser.id) is not False or space.has_gap(loser):
        return None
    run = space.runs[advance.run]
    if space.branch(run.replayer).replayed_at > finding.at:
        return None
    recent = (space.branches[each] for each in islice(reversed(run.commits), LOOK_BACK))
    winner = next((branch for branch in recent if branch.state != LOST), None)
    if inquiry.waits_for_rivals(loser, winner):
        return None

    def prove(proof: Proof) -> None:
        showing(finding.at, advance, loser)(proof)
        if winner:
            proof.cast(winner)

    return Verdict(BARRIER_BREACH, loser, advance.key, prove)
