"""A retry read what its own failed attempt had written, and then wrote that key again."""

from monitor.engine.state.namespace import Key, Space
from monitor.engine.state.rows import LOST, Branch, Finding, Step
from monitor.engine.state.versions import LOOK_BACK, below
from monitor.engine.state.windows import keys_of, writes_on
from monitor.engine.verdicts.catalog import Captions, Unverified
from monitor.engine.verdicts.evidence import Proof, Verdict
from monitor.model.event import RETRIED_BY

LINKS_SHOWN = 4

UNPROVEN_RETRY = Unverified(
    name="unproven_retry",
    has_victim=True,
    title="A retry built on its failed attempt's write",
    sentence="{victim} read {keys} as its failed attempt {culprit} had left it, and wrote it "
    "again; check that the change was not applied twice, and that nothing else rests on it.",
    captions=Captions("Failed, and stayed", "feeds", "Its retry starts from this"),
    meaning="A retry read a value that an earlier attempt at the same work had written, and then "
    "changed it. That is harmless for a merge that only sets a new `updated_at`, and wrong for a "
    "counter that goes up again. Digests cannot tell the two apart. If the retry writes the very "
    "value that it read, and changes nothing else afterwards, nothing is reported.",
    remedy="Check the value by hand. To prevent it, take a failed attempt's writes out before "
    "its retry starts.",
    blind_spot="Retries that do not set `retry_of`, whose read is a `contaminated_read`.",
)


def queued_attempt(space: Space, branch: Branch) -> Branch | None:
    """The task queue's attempt that the branch is, or is a part of."""
    root = space.branch(branch.ancestors[-1]) if branch.ancestors else branch
    return root if RETRIED_BY in (root.first.labels or {}) else None


def retried(space: Space, reader: Branch, writer: Branch) -> list[Branch]:
    """The chain of attempts from the reader's back to the writer's, or nothing if there is none."""
    run = writer.first.run
    if reader.first.run != run:
        return []
    losers = {each.first.branch: each for each in _lineage(space, writer)}
    for attempt in _lineage(space, reader):
        chain = [attempt]
        while (name := chain[-1].first.retry_of) is not None and len(chain) <= LOOK_BACK:
            if name in losers:
                return [*chain, losers[name]]
            earlier = space.named(run, name)
            if earlier is None or earlier.id >= chain[-1].id:
                break
            chain.append(earlier)
    # A queue's attempts are all at one task, though some may never have come to this namespace.
    retry, tried = queued_attempt(space, reader), queued_attempt(space, writer)
    return [retry, tried] if retry and tried and tried.id < retry.id else []


def last_rewrite(space: Space, retry: Branch, key: Key, after: int) -> Step | None:
    writes = writes_on(space, retry, key, after)
    return next((each for each in writes if space.branch(each.branch).state != LOST), None)


def later_change(space: Space, retry: Branch, after: int) -> Step | None:
    """A write by which the retry changed something after a read, and so may have used that read.

    Past `LOOK_BACK` keys, any write counts, since each of the retry's reads would cost them all.
    """
    for count, name in enumerate(keys_of(space, retry)):
        key, is_too_many = space.keys[name], count >= LOOK_BACK
        write = last_rewrite(space, retry, key, 0 if is_too_many else after)
        if write and (is_too_many or write.digest != below(space, key, write).digest):
            return write
    return None


def rewrite_verdict(
    space: Space, finding: Finding, chain: list[Branch], rewrite: Step
) -> Verdict | None:
    """None where the earlier attempt did not fail, but finished and was rewound in a later turn."""
    retry, tried = chain[0], chain[-1]
    if tried.commit is not None and tried.first.parent != retry.first.parent:
        return None
    saw, reader, read = space.steps[finding.step], space.branch(finding.branch), finding.event
    assert read is not None

    def prove(proof: Proof) -> None:
        proof.value(saw)
        proof.add(finding.at, read, reader)
        proof.step(rewrite)
        if rewrite.digest == saw.digest and (change := later_change(space, retry, finding.at)):
            proof.step(change)
        for attempt in chain[:LINKS_SHOWN]:
            proof.cast(attempt)
        proof.cause, proof.effect = saw.id, finding.at

    return Verdict(UNPROVEN_RETRY, space.branch(saw.branch), saw.key, prove, reader)


def _lineage(space: Space, branch: Branch) -> list[Branch]:
    return [space.branch(each) for each in (branch.id, *branch.ancestors)]
