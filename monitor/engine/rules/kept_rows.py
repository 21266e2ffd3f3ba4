"""A retry looks before it acts, finds what its failed attempt did, and leaves it: `get_or_create`.

The retry then owns the row, as if it had written it. No digest shows that it would have written
the same, so that is unverified. A retry that does the work again in another row keeps nothing.
"""

from collections.abc import Iterable
from functools import cache

from msgspec.structs import replace

from monitor.engine import signals
from monitor.engine.apply.read_write import on_write
from monitor.engine.rules.rewrites import LINKS_SHOWN, last_rewrite, retried
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import LOST, OPEN, WRITE, Branch, Finding, Step
from monitor.engine.state.versions import LOOK_BACK
from monitor.engine.state.windows import keys_of
from monitor.engine.verdicts.catalog import Captions, Unverified
from monitor.engine.verdicts.evidence import Proof, Verdict
from monitor.engine.verdicts.findings import Inquiry, file, judges
from monitor.model.event import ABSENT, Event
from monitor.model.parts import is_about_a_row

_RECENT_MOMENTS = 4 * LOOK_BACK

KEPT_ROW = Unverified(
    name="kept_row",
    has_victim=True,
    title="A retry kept its failed attempt's row",
    sentence="{victim} {detail} {keys} as its failed attempt {culprit} had left it, and kept it; "
    "check that this is the row that it would have written.",
    captions=Captions("Failed, and stayed", "is kept by", "Its retry leaves it as it is"),
    meaning="A retry looked at a row or a point that an earlier attempt at the same work had "
    "changed, and neither changed it nor did the same to another. That is right for "
    "`get_or_create`, and wrong if the retry had no use for the row. Events cannot tell the two "
    "apart. The row counts as the retry's from then on.",
    remedy="If the application looks before it writes, mute this rule for those keys. If not, "
    "take the row out.",
    blind_spot="A retry that makes two queries of a table, and only then repeats an insert, gets "
    "this warning and no page. Retries that do not set `retry_of` get a `contaminated_read`.",
)


@signals.EVENT["commit"].listen
def _keep_at_the_end(space: Space, branch: Branch, commit: Event) -> None:
    if branch.first.retry_of is not None and space.findings:
        waiting = {n for each in space.subtree(branch) for n in space.waiters.get(each.id, ())}
        _keep(space, branch, [space.findings[each] for each in sorted(waiting)], commit)


@signals.EVENT["read"].listen
def _keep_on_moving_on(space: Space, branch: Branch, read: Event) -> None:
    """In a loop of `get_or_create`, an insert answers the last look, and not those before it."""
    ends_a_query = read.digest == ABSENT or (read.key is None and read.since is not None)
    if not ends_a_query or branch.id not in space.waiters or read.inspect:
        return
    lineage = map(space.branch, (branch.id, *branch.ancestors))
    if retries := [each for each in lineage if each.first.retry_of is not None]:
        now, waiting = space.head.moment, space.waiters[branch.id]
        recent = [space.findings[n] for n in range(now - _RECENT_MOMENTS, now + 1) if n in waiting]
        earlier = [each for each in recent if each.event and _is_earlier_query(each.event, read)]
        for retry in retries:
            _keep(space, retry, earlier, read)


def _is_earlier_query(first: Event, second: Event) -> bool:
    return _table(first) == _table(second) and (first.since is None or first.since != second.since)


def _table(event: Event) -> str:
    """A vector store's collection is a whole namespace."""
    return (event.key or event.prefix or "").partition("/")[0] if event.exact else ""


def _work(write: Step) -> tuple[str, bool, bool]:
    """The table, and whether it is an insert or a delete."""
    return _table(write.event), write.event.before == ABSENT, write.digest == ABSENT


def _is_a_change_before(write: Step, cue: Event) -> bool:
    """A read's `seq` is only an upper bound, so the process's own clock says which came first."""
    event = write.event
    is_later = cue.op == "read" and event.source == cue.source and (event.ts or 0) > (cue.ts or 0)
    return write.digest != event.before and not is_later


def _keep(space: Space, retry: Branch, findings: Iterable[Finding], cue: Event) -> None:
    @cache
    def done_by_the_retry() -> set[tuple[str, bool, bool]]:
        writes = (last_rewrite(space, retry, space.keys[n], 0) for n in keys_of(space, retry))
        return {_work(each) for each in writes if each and _is_a_change_before(each, cue)}

    for finding in findings:
        if (read := _sighting(space, retry, finding)) is None:
            continue
        saw = space.steps[finding.step]
        if _work(saw) in done_by_the_retry():
            continue
        own = replace(read, op="write", branch=retry.first.branch, seq=cue.seq, expected=None)
        own = replace(own, key=saw.key, prefix=None, before=saw.digest, digest=saw.digest)
        on_write(space, retry, replace(own, discovered=saw.event.discovered))
        kept = Finding(space.next_moment(), "kept", finding.branch, step=saw.id)
        kept.moment, kept.at, kept.event = space.keys[saw.key].held, finding.at, read
        file(space, kept)


def _sighting(space: Space, retry: Branch, finding: Finding) -> Event | None:
    """The read, if the retry may have seen in it a failed attempt's row that still stands."""
    read = finding.event
    if finding.kind not in ("read", "row read") or read is None or retry.state != OPEN:
        return None
    saw, reader = space.steps[finding.step], space.branch(finding.branch)
    is_passed_over = read.key is None and read.digest is not None  # by a filter
    if is_passed_over or reader.state == LOST or space.keys[saw.key].held != saw.id:
        return None
    if saw.kind != WRITE or saw.reported or saw.digest is None or not is_about_a_row(saw.event):
        return None
    chain = retried(space, reader, space.branch(saw.branch))
    # An attempt that had finished was rewound, and did not fail.
    return read if chain and chain[0].id == retry.id and chain[-1].commit is None else None


@judges("kept")
def _judge_keeping(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space, read = inquiry.space, finding.event
    assert read is not None
    saw, write = space.steps[finding.step], space.steps[finding.moment]
    retry_survives, writer_survives = map(inquiry.survives, (write.branch, saw.branch))
    if retry_survives is False or writer_survives:
        return inquiry.dismiss()
    if None in (retry_survives, writer_survives):
        return None
    if last_rewrite(space, space.branch(write.branch), space.keys[saw.key], write.id):
        return None  # it went on to write the row, which the read's own finding judges
    reader, writer = space.branch(finding.branch), space.branch(saw.branch)

    def prove(proof: Proof) -> None:
        proof.value(saw)
        proof.add(finding.at, read, reader)
        for attempt in retried(space, reader, writer)[:LINKS_SHOWN]:
            proof.cast(attempt)
        proof.cause, proof.effect = saw.id, finding.at

    detail = "may have found" if read.key is None else "found"
    return Verdict(KEPT_ROW, writer, saw.key, prove, reader, detail)
