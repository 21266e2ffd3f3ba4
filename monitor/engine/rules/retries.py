"""A retry on state that an alert has condemned."""

from msgspec.structs import replace

from monitor.engine import signals
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import SURVIVED, Branch, Finding, SentAlert
from monitor.engine.verdicts.catalog import Captions, Damage
from monitor.engine.verdicts.evidence import Proof, Verdict
from monitor.engine.verdicts.findings import Inquiry, drop, file, judges, wake
from monitor.model.alert import MAX_EVIDENCE
from monitor.model.event import Event
from monitor.model.text import quoted

RETRY_AFTER_VIOLATION = Damage(
    name="retry_after_violation",
    action="invalidate_subtree",
    refusal="ByzantineRollbackViolation",
    title="A retry ran on corrupt state",
    sentence="{culprit} retries {detail}, whose state an alert has ordered invalidated; stop it, "
    "{invalidate}.",
    captions=Captions("Runs on corrupt state", "retries", "Had to be invalidated"),
    meaning="A fork's `retry_of` names a branch whose subtree or run an alert has ordered "
    "invalidated, before or after that fork. The retry runs on corrupt state.",
    remedy="Stop the retry, invalidate its subtree, and deal with the first alert. Have the retry "
    "loop respect `retry_safe`.",
    blind_spot="Retries that do not set `retry_of`, that belong to another run, or that come more "
    "than `retention` after the branch ended.",
)


@signals.RETRIED.listen
def _suspect_retry(space: Space, retry: signals.Retry) -> None:
    finding = Finding(space.next_moment(), "retry", retry.branch.id, other=retry.earlier.id)
    finding.namesake = retry.namesake.id if retry.namesake else 0
    file(space, finding)


@signals.SWEEPING.listen
def _drop_retries_of_the_innocent(space: Space, cutoff: float) -> None:
    for finding in [each for each in space.findings.values() if each.kind == "retry"]:
        target = space.branch(finding.other)
        if target.state >= SURVIVED and target.heard <= cutoff:
            drop(space, finding)


@signals.CONDEMNED.listen
def _condemn(space: Space, branches: list[Branch], alert: SentAlert) -> None:
    fresh = [branch for branch in branches if not branch.condemned_by]
    for branch in fresh:
        branch.condemned_by = alert.id
        space.dirty.add(branch.id)
    wake(space, [branch.id for branch in fresh])


@judges("retry")
def _judge_retry(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    retry, target = space.branch(finding.branch), space.branch(finding.other)
    alert = space.sent.get(target.condemned_by)
    if alert is None:
        inquiry.waits.append(target.id)
        return None

    def prove(proof: Proof) -> None:
        exhibits, fork = dict(alert.evidence), retry.first
        if len(exhibits) == MAX_EVIDENCE and target.id in exhibits:
            # A long chain of retries: leave out the link before this one.
            fork = replace(fork, retry_of=exhibits.pop(target.id).retry_of)
        elif target.id not in exhibits and target.id not in (alert.culprit, alert.victim):
            roots = (each for each in target.ancestors if each in (alert.culprit, alert.victim))
            parent = space.branch(next(roots, 0)).first.branch
            first = target.first
            exhibits[target.id] = Event(
                space.name, "fork", first.run, first.branch, first.seq, parent=parent
            )
        namesake = space.branch(finding.namesake)  # only an ended name can be used again
        aborter = space.branch(namesake.lost_with)
        if any(event.branch == fork.branch for m, event in exhibits.items() if m < retry.id):
            if namesake.commit:
                exhibits[namesake.committed_at] = namesake.commit
            elif aborter.abort:
                exhibits.setdefault(aborter.aborted_at, replace(aborter.abort, branch=fork.branch))
        exhibits.setdefault(retry.id, replace(fork, parent=None))
        proof.quote(exhibits.items())
        retried = {
            m: e.op for m, e in exhibits.items() if e.branch == fork.retry_of and m < retry.id
        }
        changes = (m for m, op in retried.items() if op in ("write", "undo", "restore"))
        proof.cause, proof.effect = retry.id, max(changes, default=max(retried, default=None))
        proof.verbatim = True

    detail = quoted(target.first.branch or "")
    shown = (event.key for _, event in alert.evidence if event.key is not None)
    return Verdict(RETRY_AFTER_VIOLATION, retry, next(shown, None), prove, detail=detail)
