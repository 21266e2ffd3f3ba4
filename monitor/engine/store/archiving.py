"""Settled history goes into segments.

A segment takes a key's steps up to the last point at which all of them are settled and the key
holds its rightful value. Later steps then start from a stub: an original with that value, which
names the segment. A run goes in once no row in memory names it.
"""

from itertools import takewhile
from operator import attrgetter
from typing import Final

from monitor.engine.eviction.tombstones import of_branches
from monitor.engine.state.indexes import reindex
from monitor.engine.state.rows import (
    LOST,
    ORIGINAL,
    ORIGINAL_AGE,
    ROLLBACK,
    SURVIVED,
    WRITE,
    WRONG,
    Branch,
    SentAlert,
    Step,
)
from monitor.engine.state.stamps import raced
from monitor.engine.store.resident import Resident
from monitor.engine.store.signatures import checksum, subject
from monitor.engine.store.stored import Summary
from monitor.engine.store.tables import ROW_OVERHEAD, Store, encode, row_name

_MOST_BRANCHES_TO_ARCHIVE_AGAIN: Final = 64
_ID: Final = attrgetter("id")


def archive_settled(space: Resident, store: Store, spare_checkpoints: bool) -> None:
    """Moves what is settled into a new segment.

    Sparing keeps in memory what a branch that began since the last archiving may restore. Once a
    branch has gone back further than that, it keeps what any active branch may restore.
    """
    head, unsettled = space.head, _unsettled(space)
    cut = _before_young_checkpoints(space, unsettled) if spare_checkpoints else head.moment
    summary, count = Summary(space.record.segments_to, head.heard, head.moment), len(space.steps)
    summary.is_unchecked = any(each.gap for each in space.branches.values())
    lost = {each.id for each in space.branches.values() if each.state == LOST}
    steps = _take_steps(space, summary, unsettled, lost, cut)
    branches, sent = _take_runs(space, summary, unsettled)
    if steps or branches:
        summary.rows = len(steps) + len(branches)
        writers = {step.branch for step in steps}
        summary.cited = _with_ancestors(space, writers.intersection(space.branches))
        summary.losers = tuple(writers & lost)
        summary.tombstones = of_branches(space, branches, are_whole_runs=True)
        blob = store.compress((branches, sent, [step.fields() for step in steps]))
        summary.size = len(blob) + len(encode(summary)) + 2 * ROW_OVERHEAD
        name = row_name(space.name, summary.number)
        store.put("packs", name, blob)
        store.put("summaries", name, encode(summary))
        space.archive.add(summary)
        space.record.segments_to, space.has_past = summary.number + 1, True
    if steps or branches or len(space.steps) < count:
        reindex(space)
        space.rewrite()
        space.loaded.clear()
    plan_archiving(space, head.moment)


def _with_ancestors(space: Resident, ids: set[int]) -> tuple[int, ...]:
    found = set(ids)
    for each in ids:
        found.update(takewhile(lambda above: above not in found, space.branches[each].ancestors))
    return tuple(found)


def plan_archiving(space: Resident, archived_at: int) -> None:
    fewest = space.tuning.segment_moments
    rows = max(space.row_count() - 2 * fewest, 0)  # passing over a few rows costs nothing
    wait = fewest + space.tuning.moments_for_a_row * rows
    space.notes.archived_at, space.notes.archive_at = archived_at, space.head.moment + wait


def drop_segments(space: Resident, store: Store, count: int) -> None:
    """Deletes the oldest segments. The caller records the hole that this leaves."""
    if count:
        record = space.record
        for table in ("packs", "summaries"):
            store.delete(
                table, space.name, range(record.segments_from, record.segments_from + count)
            )
        record.segments_from += count
        space.archive.forget_oldest(count)
        space.note_past()


def _unsettled(space: Resident) -> set[int]:
    """Branches whose steps may yet be rolled back, or looked at by a rule."""
    found = {each.id for each in space.branches.values() if each.state < SURVIVED}
    found.update(*space.parentless.values())
    # A verdict on a read within one run may depend on what the reader's attempt wrote afterwards.
    for finding in space.findings.values():
        if finding.kind == "read":
            reader = space.branch(finding.branch)
            if reader.first.run == space.branch(space.steps[finding.step].branch).first.run:
                found.update({reader.id, *reader.ancestors} - {0})
    for branch_id in (line := list(found) if space.children else []):
        fresh = [each for each in space.children.get(branch_id, ()) if each not in found]
        found.update(fresh)
        line += fresh
    return found


def _before_young_checkpoints(space: Resident, unsettled: set[int]) -> int:
    notes = space.notes
    wide = [each for each in space.head.restores if each[1].key is None and not each[1].prefix]
    for moment, restore in wide:
        restorer = space.named(restore.run, restore.branch)
        notes.goes_back |= restorer is not None and restorer.id <= notes.archived_at < moment
    since = 0 if notes.goes_back else notes.archived_at
    active = space.now - space.timing.branch_timeout
    cut = space.head.moment
    for each in unsettled:
        if each > since and (young := space.branches[each]).heard > active:
            cut = min(cut, max(young.checkpoint, 0) or young.id)
    if any(each.key is None and each.clock is not None for _, each in space.head.restores[-4:]):
        # Where wide restores are in use, each looks at what may have raced with its checkpoint.
        older = [step for step in space.steps.values() if step.id <= cut]
        near = (older[-1].seq or 0) - 2e6 * space.timing.clock_skew if older else 0
        for step in takewhile(lambda step: (step.seq or 0) > near, reversed(older)):
            cut = step.id - 1
    return cut


def _take_steps(
    space: Resident, summary: Summary, unsettled: set[int], lost: set[int], cut: int
) -> list[Step]:
    """This is the hot loop of archiving."""
    steps, last, missed = space.steps, space.archive.last, space.head.missed.moment
    cuts, skew, number = _cuts_for_findings(space, cut), space.timing.clock_skew, summary.number
    taken: list[Step] = []
    left: list[Step] = []
    signatures: list[bytes] = []
    values: dict[str, str | None] = {}
    for name, key in space.keys.items():
        chain = [steps[each] for each in key.steps]
        first = chain[0]
        count, held = _settled_part(chain, cuts.get(name, cut) if cuts else cut, unsettled, lost)
        stays = count < len(chain) or held.id <= missed
        if held.id <= first.missed or (stays and (count < 2 or _reach_back(chain, count, skew))):
            left += chain
            continue
        if count == 1 and not first.looked and last.get(name) == (first.digest, first.segment):
            continue  # a stub that was only read
        if stays:
            stub = Step(held.id, name, 0, held.seq, held.time, ORIGINAL, held.id, ORIGINAL_AGE)
            stub.digest, stub.segment = held.digest, number
            left += (stub, *chain[count:])
            del chain[count:]
        about = subject(space.name, "key", name)
        for step in chain:
            if step.kind != ROLLBACK:
                signatures.append(about)
                signatures.append(checksum(step.digest))
        values[name] = held.digest
        taken += chain
    space.steps = {step.id: step for step in sorted(left, key=_ID)} if left else {}
    summary.keys, summary.digests = tuple(values), tuple(values.values())
    summary.signatures = b"".join(signatures)
    _summarise(summary, taken)
    space.notes.omits_before = space.notes.omits_before or any(map(_omits_before, taken))
    return taken


def _omits_before(step: Step) -> bool:
    return step.kind == WRITE and step.event.before is None and not step.event.irreversible


def _summarise(summary: Summary, steps: list[Step]) -> None:
    top, seq = 0, None
    for step in steps:
        top = max(top, step.id)
        if step.seq is not None and (seq is None or step.seq > seq):
            seq = step.seq
        if step.kind == ROLLBACK and step.event.digest is None:
            summary.is_unchecked = True
        elif step.kind == WRITE and (generation := step.event.generation) is not None:
            highest = summary.generation
            summary.generation = generation if highest is None else max(highest, generation)
    summary.top, summary.seq = top, seq


def _cuts_for_findings(space: Resident, cut: int) -> dict[str, int]:
    """By key, the last moment that no finding is about."""
    cuts: dict[str, int] = {}
    for finding in space.findings.values():
        if finding.step:
            name = space.steps[finding.step].key
            earliest = 0 if finding.stale else min(finding.step, finding.moment or finding.step)
            cuts[name] = min(cuts.get(name, cut), earliest - 1)
    return cuts


def _settled_part(
    chain: list[Step], cut: int, unsettled: set[int], lost: set[int]
) -> tuple[int, Step]:
    """How many of a key's steps can go, and the rightful value that it holds after them."""
    count = reach = 0
    held = rightful = chain[0]
    for place, step in enumerate(chain):
        if step.id > cut or step.branch in unsettled:
            break
        if step.erasers or step.revived_by:
            reach = max(reach, step.revived_by, *step.erasers)
        if step.retracted_by:
            reach = max(reach, step.retracted_by)
        elif step.kind < WRONG and step.branch not in lost:
            rightful = step
        # No stub can take the place of an unreported write, which rules treat with care.
        is_plain = rightful.kind <= ORIGINAL and not rightful.erased
        if step.holds == rightful.id and reach <= step.id and is_plain:
            count, held = place + 1, rightful
    return count, held


def _reach_back(chain: list[Step], count: int, skew: float) -> bool:
    """Whether the later steps need more of the first `count` than a stub can give."""
    last, later = chain[count - 1], chain[count:]
    if later and later[0].event.before is None and raced(last.event, later[0].event, skew):
        return True
    named = (each for step in later for each in (step.holds, step.covered, step.reverses))
    return any(0 < each <= last.id and each != last.holds for each in named)


def _take_runs(
    space: Resident, summary: Summary, unsettled: set[int]
) -> tuple[list[Branch], list[SentAlert]]:
    branches, staying = space.branches, _runs_in_use(space, unsettled)
    going = [
        name
        for name, run in space.runs.items()
        if name not in staying
        # Or else a long run would go back and forth with each of its branches.
        and (run.size <= _MOST_BRANCHES_TO_ARCHIVE_AGAIN or name not in space.archive.runs)
    ]
    if not going:
        return [], []
    runs = set(going)
    taken = {each.id: each for each in branches.values() if each.first.run in runs}
    sent = [each for each in space.sent.values() if (each.culprit or each.victim) in taken]
    space.branches = {each.id: each for each in branches.values() if each.id not in taken}
    for each in sent:
        del space.sent[each.id]
    summary.runs = tuple(going)
    for branch in taken.values():
        if len(branch.ancestors) > 1 and branch.ancestors[0] in taken:
            branch.ancestors = (branch.ancestors[0],)  # `load_runs` gets the others from it
    return list(taken.values()), sent


def _runs_in_use(space: Resident, unsettled: set[int]) -> set[str | None]:
    branches, needed = space.branches, {space.head.high_water_branch, *unsettled}
    needed.update([step.branch for step in space.steps.values()])
    for finding in space.findings.values():
        needed.update((finding.branch, *finding.waits))
    for rows in (space.scans, space.slots):
        if rows:
            needed.update([row.branch for row in rows.values()])
    for sent in space.sent.values():
        parties = [each for each in (sent.culprit, sent.victim) if each]
        if len({branches[each].first.run if each in branches else each for each in parties}) > 1:
            needed.update(parties)
    runs = {branches[each].first.run for each in needed if each in branches}
    return runs.union(restore.run for _, restore in space.head.restores)
