"""Two contents of a file as a unified diff, for a terminal."""

import os
from collections.abc import Iterator

from monitor.model.text import printable
from monitor.workspace.files import ABSENT, blob_of, mode_of
from monitor.workspace.journal import Journal, NoCopy
from monitor.workspace.lines import Hunk, hunks

_LONGEST_LINE = 500


def diff(journal: Journal, path: bytes, old: str, new: str, context: int = 3) -> Iterator[str]:
    if old == new:
        return
    name = printable(os.fsdecode(path))
    yield f"--- {f'a/{name}' if old else '/dev/null'}"
    yield f"+++ {f'b/{name}' if new else f'/dev/null (was {name})'}"
    if ABSENT not in (old, new) and mode_of(old) != mode_of(new):
        yield f"(its mode goes from {mode_of(old)} to {mode_of(new)})"
    if blob_of(old) == blob_of(new):
        return
    try:
        before, after = (journal.text(each, path).splitlines() for each in (old, new))
    except NoCopy:
        yield "(not shown: it is binary, large or a link, or has no copy)"
        return
    groups: list[list[Hunk]] = []
    for hunk in hunks(before, after):
        if groups and hunk.start - groups[-1][-1].end <= 2 * context:
            groups[-1].append(hunk)
        else:
            groups.append([hunk])
    for group in groups:
        above, below = min(context, group[0].start), min(context, len(before) - group[-1].end)
        old_range = _range(at := group[0].start - above, group[-1].end + below)
        yield f"@@ -{old_range} +{_range(group[0].first - above, group[-1].last + below)} @@"
        for start, end, first, last in group:
            yield from _shown(" ", before[at:start])
            yield from _shown("-", before[start:end])
            yield from _shown("+", after[first:last])
            at = end
        yield from _shown(" ", before[at : at + below])


def _range(start: int, end: int) -> str:
    return f"{start + (end > start)},{end - start}"


def _shown(sign: str, lines: list[bytes]) -> Iterator[str]:
    for line in lines:
        yield sign + printable(line.decode(errors="replace").expandtabs(4), _LONGEST_LINE)
