"""Files as lines: how two differ, whether one holds an edit, and merging. None is no file."""

import re
from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MOST_PAIRS = 40_000  # of lines, for difflib, whose time grows with their number
_LONG_ENOUGH_TO_FIND = 12  # a shorter line may be part of another by chance
_MOST_LINES_TO_FIND = 200
# Git writes these lines, so they are nobody's work.
_CONFLICT_MARKER = re.compile(rb"[<|>]{7} |={7}\s*$")
_WORD = re.compile(rb"[\w\x80-\xff]+")
_LAYOUT = b" \t\r\n\f\v'\",;()\\"


class Hunk(NamedTuple):
    """new[first:last] takes the place of old[start:end]."""

    start: int
    end: int
    first: int
    last: int


def is_binary(*contents: bytes | None) -> bool:
    return any(each is not None and b"\0" in each[:8000] for each in contents)


def squeezed(text: bytes) -> bytes:
    """The text without the characters that a formatter changes."""
    return text.translate(None, _LAYOUT)


def words_of(line: bytes) -> list[bytes]:
    return [] if _CONFLICT_MARKER.match(line) else _WORD.findall(line)


def hunks(old: Sequence[bytes], new: Sequence[bytes], within: Hunk | None = None) -> list[Hunk]:
    """The differences between two files.

    A hunk that could stand in several places takes the last.
    """
    within = within or Hunk(0, len(old), 0, len(new))
    waiting = list(_hunks(old, new, within, may_split=True))[::-1]
    found = []
    while waiting:
        start, end, first, last = waiting.pop()
        limit = waiting[-1].start if waiting else within.end
        while (start == end or first == last) and end < limit and old[start] == new[first]:
            start, end, first, last = start + 1, end + 1, first + 1, last + 1
        if waiting and end == limit:
            waiting[-1] = waiting[-1]._replace(start=start, first=first)
        else:
            found.append(Hunk(start, end, first, last))
    return found


def origins(changes: Sequence[Hunk], length: int) -> list[int | None]:
    """For each of the new lines, its index among the old ones, if it was there."""
    found: list[int | None] = []
    at = 0
    for start, end, first, last in changes:
        found += [*range(at, start), *[None] * (last - first)]
        at = end
    return [*found, *range(at, at + length - len(found))]


def hunks_around(
    old: Sequence[bytes], new: Sequence[bytes], kept: Sequence[int | None]
) -> list[Hunk]:
    """The hunks between the lines whose origins are known, which `kept` gives."""
    found, start, first = [], 0, 0
    for last, end in enumerate([*kept, len(old)]):
        if end is not None:
            if (start, first) != (end, last):
                found += hunks(old, new, Hunk(start, end, first, last))
            start, first = end + 1, last + 1
    return found


def _hunks(
    old: Sequence[bytes], new: Sequence[bytes], within: Hunk, may_split: bool
) -> Iterator[Hunk]:
    start, end, first, last = within
    while start < end and first < last and old[start] == new[first]:
        start, first = start + 1, first + 1
    while start < end and first < last and old[end - 1] == new[last - 1]:
        end, last = end - 1, last - 1
    ours, theirs = old[start:end], new[first:last]
    if not ours and not theirs:
        return
    if set(ours).isdisjoint(theirs):
        yield Hunk(start, end, first, last)
    elif len(ours) * len(theirs) <= _MOST_PAIRS or not may_split:
        yield from _by_difflib(ours, theirs, start, first)
    else:
        at = (start, first)
        for mine, yours in (*_anchors(ours, theirs), (len(ours), len(theirs))):
            gap = Hunk(at[0], start + mine, at[1], first + yours)
            if gap.start < gap.end or gap.first < gap.last:
                yield from _hunks(old, new, gap, may_split=False)
            at = (gap.end + 1, gap.last + 1)


def _by_difflib(
    old: Sequence[bytes], new: Sequence[bytes], start: int, first: int
) -> Iterator[Hunk]:
    from difflib import SequenceMatcher

    pairs = len(old) * len(new)
    if pairs > 100 * _MOST_PAIRS:
        yield Hunk(start, start + len(old), first, first + len(new))
        return
    for tag, a, b, c, d in SequenceMatcher(None, old, new, pairs > _MOST_PAIRS).get_opcodes():
        if tag != "equal":
            yield Hunk(start + a, start + b, first + c, first + d)


def _anchors(old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int]]:
    """As in patience diff: the longest run, in order, of the lines that each side has once."""
    counts, places = (Counter(old), Counter(new)), {line: n for n, line in enumerate(new)}
    ends: list[int] = []
    before: dict[int, tuple[int, int]] = {}
    for number, line in enumerate(old):
        if counts[0][line] == counts[1][line] == 1:
            length = bisect(ends, place := places[line])
            before[place] = (number, ends[length - 1] if length else -1)
            ends[length : length + 1] = [place]
    run, place = [], ends[-1] if ends else -1
    while place >= 0:
        run.append((before[place][0], place))
        place = before[place][1]
    return run[::-1]


def holds(
    base: bytes | None, edited: bytes | None, now: bytes | None, without: bytes | None
) -> bool:
    """Whether `now` has most of each hunk of the edit from `base`, beyond what `without` has.

    Lines count wherever they stand, so an edit is found after a rebase, a conflict or a formatter.
    """
    if now == edited:
        return True
    if now is None or edited is None or is_binary(base, edited, now):
        return False
    if base is None and not edited.strip():
        return True
    texts = [(each or b"").splitlines() for each in (base, edited, now, without)]
    # Layout counts only if the edit changed nothing else.
    for tidy in (_meaning, bytes):
        old, new, *others = ([*map(tidy, each)] for each in texts)
        had, has, found, left = map(Counter, (old, new, *others))
        shares = []
        for start, end, first, last in hunks(old, new):
            added = [e for e in new[first:last] if has[e] > had[e] and (e or tidy is bytes)]
            removed = [e for e in old[start:end] if has[e] < had[e] and (e or tidy is bytes)]
            if added:
                missing = [e for e in added if found[e] < min(has[e], left[e] + 1)]
                shares.append(1 - _not_even_rewrapped(missing, *others) / len(added))
            elif removed:
                shares.append(sum(found[e] < had[e] for e in removed) / len(removed))
        if shares:
            return min(shares) > 0.5
    return texts[1] == texts[2] != texts[0]


def _meaning(line: bytes) -> bytes:
    return squeezed(line) if words_of(line) else b""


def _not_even_rewrapped(lines: list[bytes], now: list[bytes], without: list[bytes]) -> int:
    if not 0 < len(lines) <= _MOST_LINES_TO_FIND or len(now) > 100 * _MOST_LINES_TO_FIND:
        return len(lines)
    found, left = b"".join(now), b"".join(without)
    return sum(len(e) < _LONG_ENOUGH_TO_FIND or found.count(e) <= left.count(e) for e in lines)


def has_remnants(base: bytes | None, edited: bytes | None, now: bytes | None) -> bool:
    """Whether `now` may have some of the edit. It is False only if that was plainly overwritten."""
    if now is None or edited is None:
        return now is None and edited is None
    if is_binary(base, edited, now):
        return True
    old, new, found = (Counter((each or b"").splitlines()) for each in (base, edited, now))
    added = [line for line in new - old if any(map(str.isalnum, line.decode("latin-1")))]
    if not added:
        return base is not None
    return any(found[line] > old[line] for line in added) or any(
        line in now for line in added[:100] if not old[line]
    )


class MergeConflict(Exception):
    """Both sides changed the same lines."""


def merge_neighbours(base: bytes, ours: bytes, theirs: bytes) -> bytes:
    """Both sides' changes, where they are to lines next to each other, which git will not merge."""
    lines = base.splitlines(keepends=True)
    sides = [each.splitlines(keepends=True) for each in (ours, theirs)]
    changes = [(h.start, h.end, new[h.first : h.last]) for new in sides for h in hunks(lines, new)]
    merged: list[bytes] = []
    last: tuple[int, int, list[bytes]] = (-1, 0, [])
    for change in sorted(changes):
        if change == last:
            continue
        start, end, new = change
        if start < last[1] or (start, end) == last[:2]:
            raise MergeConflict
        merged += lines[last[1] : start] + new
        last = change
    merged += lines[last[1] :]
    if not all(line.endswith((b"\n", b"\r")) for line in merged[:-1]):
        raise MergeConflict  # two lines would run together
    return b"".join(merged)
