"""What becomes of a failed attempt's rows: its retry may keep them, or its caller clean up.

A retry that finds its failed attempt's work and leaves it, as `get_or_create` does, owns those rows
from then on. No digest shows that it would have written the same, so that is unverified.
"""

from bisect import bisect_right
from typing import NamedTuple

from msgspec.structs import replace

from monitor.engine import signals
from monitor.engine.apply.read_write import on_write
from monitor.engine.rules.retry_waits import awaits_a_retry, if_overdue
from monitor.engine.rules.rewrites import LINKS_SHOWN, queued_attempt, retried
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import LOST, OPEN, WRITE, Branch, Finding, Step
from monitor.engine.state.versions import LOOK_BACK
from monitor.engine.state.windows import keys_of, writes_on
from monitor.engine.verdicts.catalog import Captions, Unverified
from monitor.engine.verdicts.evidence import Proof, Verdict
from monitor.engine.verdicts.findings import Inquiry, file, judges
from monitor.model.event import ABSENT, SEARCHED_BY, Event
from monitor.model.parts import is_about_a_row, looks_alike

KEPT_ROW = Unverified(
    name="kept_row",
    has_victim=True,
    title="A retry kept its failed attempt's row",
    sentence="{victim} {detail} the work of its failed attempt {culprit}, and kept {keys}; check "
    "that it would have written the same, and that it did not do that work again in another row.",
    captions=Captions("Failed, and stayed", "is kept by", "Its retry leaves it as it is"),
    meaning="A retry found a row or a point that an earlier attempt at the same work had changed, "
    "and left that attempt's rows as they were. That is right for `get_or_create` and for a job "
    "that resumes, and wrong if the retry had no use for them. Events cannot tell the two apart. "
    "The rows count as the retry's from then on.",
    remedy="If the application looks before it writes, mute this rule for those keys. If not, "
    "take the row out.",
    blind_spot="A retry that lists the rows and repeats an insert all the same gets this warning "
    "and no page. Retries that do not set `retry_of` get a `contaminated_read`.",
)


class _Discovery(NamedTuple):
    """The read or the write by which a retry came upon a failed attempt's row."""

    row: Step
    branch: int
    at: int
    event: Event


@signals.EVENT["commit"].listen
def _keep_what_was_found(space: Space, retry: Branch, commit: Event) -> None:
    if retry.first.retry_of is None or retry.state != OPEN or not space.findings:
        return
    held = (space.steps[space.keys[name].held] for name in keys_of(space, retry))
    changed = {_table(each) for each in held if each.digest != each.event.before}
    found = {
        each.row.id: each
        for each in _discoveries(space, retry)
        # A similarity search before a write uses the point, and is no check for finished work.
        if not (changed and SEARCHED_BY in (each.event.labels or {}))
    }
    if not found:
        return
    # A retry that changes a table in which it found work has resumed. Otherwise it has repeated it.
    has_resumed = any(_table(each.row) in changed for each in found.values())
    writers = (space.branch(each.row.branch) for each in found.values())
    attempts = {each.id: each for writer in writers for each in retried(space, retry, writer)[1:]}
    names = [each.row.key for each in found.values()]
    names += [name for each in attempts.values() for name in keys_of(space, each)]
    first = next(iter(found.values()))
    for name in names:
        row = space.steps[space.keys[name].held]
        is_repeated = row.id not in found and _table(row) in changed and not has_resumed
        if not is_repeated and _is_a_failed_attempts(space, retry, row):
            _keep(space, retry, commit, row, found.get(row.id, first))


def _discoveries(space: Space, retry: Branch) -> list[_Discovery]:
    found = []
    waiting = {n for each in space.subtree(retry) for n in space.waiters.get(each.id, ())}
    for finding in map(space.findings.__getitem__, sorted(waiting)):
        if finding.kind in ("read", "row read") and (read := finding.event):
            row = space.steps[finding.step]
            if space.keys[row.key].held == row.id and _depends_on(read, row):
                found.append(_Discovery(row, finding.branch, finding.at, read))
    for key in map(space.keys.__getitem__, keys_of(space, retry)):
        write = min(writes_on(space, retry, key), key=lambda each: each.id, default=None)
        under = space.steps.get(write.covered) if write else None
        if write and under and under.branch and _relies_on(space, write, under):
            found.append(_Discovery(under, write.branch, write.id, write.event))
    found = [each for each in found if space.branch(each.branch).state != LOST]
    return [each for each in found if _is_a_failed_attempts(space, retry, each.row)]


def _depends_on(read: Event, row: Step) -> bool:
    """A filter depends on a row that it passed over only if the row may have matched before."""
    is_filter, before = read.key is None and read.digest is not None, row.event.before
    return not is_filter or not (before == ABSENT or looks_alike(read.digest, row.digest, before))


def _relies_on(space: Space, write: Step, row: Step) -> bool:
    """Whether a write adopts the row as it is, or updates one that its writer had inserted."""
    if write.digest == row.digest:
        return True
    earlier = writes_on(space, space.branch(row.branch), space.keys[row.key])
    is_update = write.event.partial and write.digest != ABSENT
    return is_update and any(each.event.before == ABSENT for each in earlier)


def _is_a_failed_attempts(space: Space, retry: Branch, row: Step) -> bool:
    if row.kind != WRITE or row.reported or row.digest is None or not is_about_a_row(row.event):
        return False
    chain = retried(space, retry, space.branch(row.branch))
    # An attempt that had finished was rewound, and did not fail.
    return bool(chain) and chain[0].id == retry.id and chain[-1].commit is None


def _table(row: Step) -> str:
    """The row's table. A vector store has none, since each collection is a namespace."""
    return row.key.partition("/")[0] if row.event.exact else ""


def _keep(space: Space, retry: Branch, commit: Event, row: Step, found: _Discovery) -> None:
    own = replace(found.event, op="write", branch=commit.branch, seq=commit.seq, key=row.key)
    own = replace(own, before=row.digest, digest=row.digest, discovered=row.event.discovered)
    on_write(space, retry, replace(own, prefix=None, expected=None, partial=False))
    kept = Finding(space.next_moment(), "kept", found.branch, step=row.id)
    kept.moment, kept.at, kept.event = space.keys[row.key].held, found.at, found.event
    file(space, kept)


@judges("kept")
def _judge_keeping(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space, event = inquiry.space, finding.event
    assert event is not None
    row, write = space.steps[finding.step], space.steps[finding.moment]
    retry_survives, writer_survives = map(inquiry.survives, (write.branch, row.branch))
    if retry_survives is False or writer_survives:
        return inquiry.dismiss()
    if None in (retry_survives, writer_survives):
        return None
    finder, writer = space.branch(finding.branch), space.branch(row.branch)

    def prove(proof: Proof) -> None:
        proof.value(row)
        proof.add(finding.at, event, finder)
        if (rewrite := space.steps.get(finding.at)) and rewrite.covered in space.steps:
            proof.step(space.steps[rewrite.covered])
        for attempt in retried(space, finder, writer)[:LINKS_SHOWN]:
            proof.cast(attempt)
        proof.cause, proof.effect = row.id, finding.at

    detail = "may have found" if event.key is None else "found"
    return Verdict(KEPT_ROW, writer, row.key, prove, finder, detail)


def gets_a_second_chance(inquiry: Inquiry, value: Step, moment: int) -> bool:
    """Whether the loser's value, as it stood at that moment, has been taken over or yet may be."""
    space, writer = inquiry.space, inquiry.space.branch(value.branch)
    if not _may_wait(space, value):
        return False
    later = _steps_after(space, value, moment)
    # A retry has written over the value, and that write is judged by a finding of its own.
    if later and retried(space, space.branch(later[0].branch), writer):
        return True
    return cleanup_of(inquiry, value, moment) is not None or awaits_a_retry(inquiry, writer)


def unless_kept(inquiry: Inquiry, finding: Finding, verdict: Verdict) -> Verdict | None:
    """A read of a failed attempt's value does no harm if the retry keeps that very value."""
    space, value = inquiry.space, inquiry.space.steps[finding.step]
    if not _may_wait(space, value):
        return verdict
    for step in _steps_after(space, value, finding.moment):
        if step.digest is None or step.digest != value.digest:
            return verdict
        is_a_retrys = retried(space, space.branch(step.branch), verdict.culprit)
        if is_a_retrys and inquiry.survives(step.branch) is not False:
            return None
    if awaits_a_retry(inquiry, verdict.culprit):
        return None
    return if_overdue(space, value) or verdict


def cleanup_of(inquiry: Inquiry, value: Step, moment: int) -> Step | None:
    """A prompt write that put the rightful value back. It gets a `covered_write`."""
    space = inquiry.space
    abort = space.branch(space.branch(value.branch).lost_with).abort
    if abort is None or not _may_wait(space, value):
        return None
    key, deadline = space.keys[value.key], (abort.ts or 0) + space.timing.effect_wait
    for step in _steps_after(space, value, moment):
        is_prompt = step.event.partial and (step.event.ts or 0) <= deadline
        if is_prompt and inquiry.is_rightful(key, step.digest, moment):
            return step
    return None


def _may_wait(space: Space, value: Step) -> bool:
    """Only a framework's abort leaves room for a retry: for a row, or for any write of a task."""
    writer = space.branch(value.branch)
    abort = space.branch(writer.lost_with).abort
    if abort is None or not abort.discovered or space.cautious:
        return False
    return is_about_a_row(value.event) or queued_attempt(space, writer) is not None


def _steps_after(space: Space, value: Step, moment: int) -> list[Step]:
    steps = space.keys[value.key].steps
    place = bisect_right(steps, moment)
    return [space.steps[each] for each in steps[place : place + LOOK_BACK]]
