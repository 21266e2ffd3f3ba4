"""What evicted history leaves behind, and which events it makes unverified.

| subject | value |
|---|---|
| A run | The name of a branch, or `_ANY` |
| A run's deeds | The key of one |
| A run's condemned branches | The name of one |
| A key | A value that it held by right. The last is the one that it was left with. |
| A key, spelt backwards | A loser's value, or `_ANY` if any value but its last may show a fault |
| A top directory | None: it says that keys there left no tombstone |
| A key's changes | The moment of a survivor's last one, if an open branch may go back over it |
| A directory's changes | The same; and whether a checkpoint may hold a loser's write there |
| A namespace | Its counters and its holes, if it went whole |

A tombstone proves nothing. It only tells a healthy event from one that needs what was evicted.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from itertools import accumulate
from math import ceil
from struct import Struct as Layout
from typing import Final, NamedTuple

from monitor.engine import signals
from monitor.engine.partition.dedup import NO_SEQ
from monitor.engine.state import holes
from monitor.engine.state.rows import ORIGINAL, ROLLBACK, WRONG, Branch, Hole
from monitor.engine.state.versions import learn, open_key, original
from monitor.engine.store.resident import Resident
from monitor.engine.store.signatures import checksum, subject
from monitor.engine.store.stored import StepOutline
from monitor.model.event import ABSENT, Event

# Each kind of tombstone is left only while they all take less than its share of their room.
_UNCHANGED_SHARE: Final = 0.2
_MOMENTS_SHARE: Final = 0.88
_VALUES_SHARE: Final = 0.95  # and the rest is kept for whole namespaces

_ANY: Final = b"Any?"  # in place of a checksum
_MOMENTS: Final = 2**31  # they wrap around, and the other bit says that the change was a loser's
_PART_OF_A_PATH: Final = re.compile(r"[^/:]*[/:]")
_LIFE: Final = Layout("<II")  # until when it has tombstones, in seconds; its number of events
_SEQ: Final = Layout("<q")
_HOLES: Final = Layout("<II")  # until when its `dropped` and its `missed` hole matter
_PARTLY_EVICTED: Final = "it restored keys whose changes since its checkpoint had been evicted"


class Change(NamedTuple):
    """Why a key may hold another value at an open branch's checkpoint than it ends with."""

    moment: int
    by_a_survivor: bool
    by_a_loser: bool  # a checkpoint was taken between a loser's write and its undo


def leave(space: Resident, signatures: bytes, hole: Hole, lifetime: float) -> None:
    """Records a hole. If there is no room for its tombstones, any event may depend on it."""
    if hole.until <= space.now:
        holes.note_evicted(space, hole)
    elif space.tombstones.has_room(len(signatures), _VALUES_SHARE):
        expiry = space.tombstones.add(signatures, hole.until, lifetime)
        holes.note_evicted(space, hole._replace(until=expiry))
    else:
        space.stats.forced_evictions += 1
        holes.note_dropped(space, hole.moment, hole.until)
    space.note_past()


def of_branches(space: Resident, branches: list[Branch], are_whole_runs: bool) -> bytes:
    """A run that goes whole, and that reported every fork, needs only one tombstone."""
    firsts = [each.first for each in branches]
    about = {run: subject(space.name, "run", run) for run in {each.run for each in firsts}}
    by_name = {each.first.run for each in branches if not (are_whole_runs and _has_its_forks(each))}
    found = [about[each.run] + checksum(each.branch) for each in firsts if each.run in by_name]
    found += [about[run] + _ANY for run in about if run not in by_name]
    for first in (each.first for each in branches if each.condemned_by):
        found += (subject(space.name, "condemned", first.run), checksum(first.branch))
    return b"".join(found)


def _has_its_forks(branch: Branch) -> bool:
    return branch.first.op == "fork" and (branch.first.parent is None or bool(branch.ancestors))


def of_deeds(space: Resident, calls: Iterable[Event]) -> bytes:
    return b"".join([subject(space.name, "deed", each.run) + checksum(each.key) for each in calls])


def is_evicted(space: Resident, event: Event) -> bool:
    """Whether it names an evicted branch, or calls for an evicted deed. A fork may reuse a name."""
    if event.irreversible and event.op == "write" and _has(space, "deed", event.run, event.key):
        return True
    if event.op != "fork":
        return _lacks_branch(space, "run", event.run, event.branch)
    return _lacks_branch(space, "run", event.run, event.parent) or _lacks_branch(
        space, "condemned", event.run, event.retry_of
    )


def _lacks_branch(space: Resident, kind: str, run: str | None, name: str | None) -> bool:
    if (branch := space.named(run, name)) is not None:
        return branch.mixed  # it may stand in for an evicted one
    return name is not None and _has(space, kind, run, name)


def _has(space: Resident, kind: str, run: str | None, name: str | None) -> bool:
    values = space.tombstones.values(subject(space.name, kind, run))
    return _ANY in values or checksum(name) in values


def of_values(space: Resident, chains: Mapping[str, list[StepOutline]], losers: set[int]) -> bytes:
    """`chains` has each key's steps.

    When room is short, a key that no survivor changed leaves only its losers' values, since the
    next write says in `before` what it holds. Nor does a key leave word that it was once absent.
    """
    found: list[bytes] = []
    omitted: dict[str, None] = {}
    keeps_all = space.notes.omits_before or space.tombstones.has_room(0, _UNCHANGED_SHARE)
    for name, steps in chains.items():
        about, holds = subject(space.name, "key", name), steps[-1].holds
        last = [step.digest for step in steps if step.id == holds][-1]
        earlier, left_with = space.tombstones.values(about)[-1:], [checksum(last)]
        if last is None and holds == steps[0].id:  # it still holds what it was last evicted with
            left_with = earlier or left_with
        needs_last = keeps_all or earlier not in ([], left_with) or space.was_restored(name)
        is_unchecked, start = False, len(found)
        for step in steps:
            if step.kind == ROLLBACK:
                is_unchecked = is_unchecked or step.event.digest is None
                continue
            is_unchecked = is_unchecked or bool(step.erasers)
            if step.retracted_by or step.branch in losers or step.kind == WRONG:
                if step.digest != last:
                    found += (about[::-1], checksum(step.digest))
                continue
            needs_last = needs_last or step.kind != ORIGINAL
            if step.digest != last and (keeps_all or step.digest != ABSENT):
                found += (about, checksum(step.digest))
        if is_unchecked:
            found += (about[::-1], _ANY)
        if needs_last or is_unchecked:
            found += (about, *left_with)
        elif len(found) == start:
            omitted[_top_directory(name)] = None
    return b"".join(found + [subject(space.name, "omitted", each) + _ANY for each in omitted])


def _top_directory(name: str) -> str:
    return [*directories(name), ""][0]


def values_of(space: Resident, name: str) -> tuple[list[bytes], list[bytes]]:
    """The checksums of what the key held by right, oldest first, and of losers' values."""
    about = subject(space.name, "key", name)
    return space.tombstones.values(about), space.tombstones.values(about[::-1])


def omits(space: Resident, name: str) -> bool:
    """Whether a key with no tombstone of a rightful value may have had one."""
    if space.tombstones.values(subject(space.name, "omitted", _top_directory(name))):
        return True
    return bool(values_of(space, name)[1])


def recognise(space: Resident, name: str, event: Event, digest: str) -> bool:
    """Whether the digest is the one that the key was left with, which is then its original."""
    if space.tombstones.values(subject(space.name, "key", name))[-1:] != [checksum(digest)]:
        return False
    if (key := space.keys.get(name)) is None:
        open_key(space, name, event, digest)
    elif (first := original(space, key)).digest is None and not space.segment_below(name):
        learn(space, key, first, digest)
    else:
        return False
    return True


def needs_evicted_value(
    space: Resident, event: Event, digest: str, is_stray: bool, is_first_look: bool
) -> bool:
    """Whether evicted history may explain a digest that nothing else does.

    A stray digest matters whatever the key held. One that a snapshot shows is rightly an old one.
    """
    name, shown = event.key or "", checksum(digest)
    is_pinned = event.snapshot and event.branch is not None
    rightful, losers = values_of(space, name)
    if rightful and recognise(space, name, event, digest):
        return False
    if shown in losers or (shown in rightful and not is_pinned):
        return True
    if is_first_look and not is_pinned and rightful:
        if event.snapshot and name not in space.keys:
            open_key(space, name, event, digest)  # a snapshot alone opens no key
        return _ANY in losers or space.was_restored(name)
    if not is_stray or rightful:
        return is_stray
    is_told = name in space.keys and space.original(name).digest is not None
    return not is_told and event.before is None and omits(space, name)


def last_changes(
    space: Resident, chains: Mapping[str, list[StepOutline]], losers: set[int]
) -> dict[str, Change]:
    forks = sorted(each.id for each in space.branches.values() if holes.is_tracked(each))
    changes: dict[str, Change] = {}
    for name, steps in chains.items() if forks else ():
        if len(steps) == 1:
            continue
        last, after = steps[-1], bisect_left(forks, steps[-1].id)
        in_between = forks[after - 1] if after else 0
        has_survivor = is_dirty = False
        for step in steps:
            if step.kind != ORIGINAL and step.kind != ROLLBACK:
                if step.retracted_by or step.branch in losers or step.kind == WRONG:
                    is_dirty = is_dirty or step.id < in_between
                else:
                    has_survivor = True
        if is_dirty or has_survivor:
            moment = max(last.id, _last_rival(space, last, forks, after) + 1)
            if moment > forks[0]:
                changes[name] = Change(moment, has_survivor, is_dirty)
    return changes


def _last_rival(space: Resident, change: StepOutline, forks: list[int], start: int) -> int:
    """The last later fork that may really have come before the change, by their clocks; or 0."""
    rival, skew = 0, 1e6 * space.timing.clock_skew
    for place in range(start, len(forks) if change.event.source and not change.event.exact else 0):
        fork = space.branches[forks[place]].first
        if (fork.seq or 0) - (change.seq or 0) > skew:
            break
        if fork.clock not in (None, change.event.source):
            rival = forks[place]
    return rival


def leave_changes(space: Resident, changes: Mapping[str, Change], hole: Hole) -> None:
    """With no room for these, only the branches that go back over the hole are unverified."""
    scopes = {name: 2 * each.moment for name, each in changes.items() if each.by_a_survivor}
    for name, change in changes.items():
        for scope in ("", *directories(name)):
            known = scopes.get(scope, 0)
            scopes[scope] = max(known, 2 * change.moment) | known & 1 | change.by_a_loser
    signatures = b"".join(
        [
            subject(space.name, "change", scope) + (change % (2 * _MOMENTS)).to_bytes(4)
            for scope, change in scopes.items()
        ]
    )
    if not space.tombstones.has_room(len(signatures), _MOMENTS_SHARE):
        space.stats.forced_evictions += 1
        holes.note_evicted(space, Hole(hole.moment))
    elif hole.until > space.now:
        space.tombstones.add(signatures, hole.until, space.timing.retention)


def directories(name: str) -> list[str]:
    """Each start of the name that ends in a slash or a colon, shortest first."""
    return list(accumulate(_PART_OF_A_PATH.findall(name)))


def was_changed(space: Resident, event: Event, checkpoint: int) -> bool:
    """Whether what a restore or a snapshot finds at its checkpoint may be among the evicted.

    A snapshot is harmless unless it finds a loser's write there.
    """
    if not holes.is_before_an_eviction(space, checkpoint):
        return False
    is_read = event.op == "read"
    if event.key is None:
        return _has_change(space, _directory_of(event.prefix or ""), checkpoint, is_read)
    if is_read and event.digest is not None:
        return False  # its digest says what it found
    return _key_changed(space, event.key, checkpoint, is_read)


def _directory_of(name: str) -> str:
    return ["", *directories(name)][-1]


def _key_changed(space: Resident, name: str, moment: int, only_by_a_loser: bool) -> bool:
    if (key := space.keys.get(name)) is not None and key.steps[0] <= moment:
        return False  # all its steps since then are in memory
    if not only_by_a_loser and _has_change(space, name, moment, False):
        return True
    had_a_loser = bool(values_of(space, name)[1])
    return had_a_loser and _has_change(space, _directory_of(name), moment, True)


def _has_change(space: Resident, scope: str, moment: int, only_by_a_loser: bool) -> bool:
    changes = map(int.from_bytes, space.tombstones.values(subject(space.name, "change", scope)))
    later = (each for each in changes if 0 < (each // 2 - moment) % _MOMENTS < _MOMENTS // 2)
    return any(each & 1 or not only_by_a_loser for each in later)


def restore_in_part(space: Resident, branch: Branch, restore: Event) -> None:
    """The restore is still judged, but keys whose checkpoint is lost go to an unknown value."""
    signals.FOUND_GAP.emit(
        space, signals.Gap(branch, _PARTLY_EVICTED, (space.next_moment(), restore))
    )
    names = space.keys_under(restore.prefix or "") if restore.key is None else [restore.key]
    for key in filter(None, map(space.keys.get, names)):
        if _key_changed(space, key.name, branch.checkpoint, only_by_a_loser=False):
            first = original(space, key)
            first.digest = key.by_digest = None
            space.dirty.add(first.id)


def leave_namespace(space: Resident) -> bool:
    """Leaves the tombstone of a namespace that goes whole. False says that there was no room."""
    head, timing = space.head, space.timing
    evicted_until = max([head.heard + timing.retention, *(each.until for each in head.evicted)])
    others = (head.dropped.until, head.missed.until)
    if (until := max(evicted_until, *others)) <= space.now:
        return True
    parts = {"life": _LIFE.pack(_seconds(evicted_until), head.events % 2**32)}
    if space.ledger.high != NO_SEQ:
        parts["seq"] = _SEQ.pack(space.ledger.high)
    if max(others) > space.now:
        parts["doubts"] = _HOLES.pack(*map(_seconds, others))  # stored under that name
    signatures = b"".join(
        subject(space.name, part) + data[at : at + 4]
        for part, data in parts.items()
        for at in range(0, len(data), 4)
    )
    if not space.tombstones.has_room(len(signatures), 1):
        return False
    is_short = evicted_until <= space.now + 2 * timing.retention and max(others) <= evicted_until
    space.tombstones.add(
        signatures, until, timing.retention if is_short else timing.residue_retention
    )
    return True


def inherit_holes(space: Resident) -> None:
    """A new namespace takes over from an earlier one of its name, if that left a tombstone."""

    def read(part: str, layout: Layout) -> tuple[int, ...]:
        data = b"".join(space.tombstones.values(subject(space.name, part)))
        return layout.unpack(data[-layout.size :]) if data else ()

    if not (life := read("life", _LIFE)):
        return
    until, space.head.events = life  # the count stands in for `seq` in alert ids
    seq = read("seq", _SEQ)
    holes.note_evicted(space, Hole(0, until, seq[0] if seq else None))
    if seq:
        space.ledger.start_above(seq[0], space.now)
    if others := read("doubts", _HOLES):
        holes.note_dropped(space, until=others[0])
        holes.note_missed_branches(space, others[1])


def _seconds(time: float) -> int:
    return min(ceil(time), 2**32 - 1)
