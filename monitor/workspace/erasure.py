"""Whose work a change takes out of a file, and whether a commit still keeps it.

The same answers serve before a call, to ask, and after it, to judge.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from monitor.workspace import lines
from monitor.workspace.files import ABSENT, LINK, blob_of, mode_of
from monitor.workspace.git import KEEPERS
from monitor.workspace.journal import Journal, NoCopy
from monitor.workspace.work import PERSON, Authors, Credits, Piece, Work, author_of, turns_of

_MOST_CONTENTS_TO_SEARCH = 20


def holds(
    journal: Journal, path: bytes, base: str, work: str, now: str, without: str | None = None
) -> bool:
    """Whether `now` has the edit from `base` to `work`, beyond what `without` has of it."""
    without = base if without is None else without
    if now == work:
        return True
    if now in (base, without, ABSENT) or work == ABSENT or LINK in map(mode_of, (work, now)):
        return False
    if blob_of(base) == blob_of(work):
        return mode_of(now) == mode_of(work)
    try:
        return lines.holds(*(journal.data(each, path) for each in (base, work, now, without)))
    except NoCopy:
        return False


class Part(NamedTuple):
    """One author's work in a file, as the edit from `base` to `content`."""

    author: str
    base: str
    content: str
    pieces: list[Piece]
    is_own: bool  # whoever erased it was entitled to


def parts_of(
    journal: Journal, work: Work, gone: list[Piece], now: str, is_own: Callable[[str], bool]
) -> list[Part]:
    """Groups the erased pieces by author.

    Other parties' parts come first. Each part is an edit on top of the ones before it, so they must
    be put back in this order.
    """
    groups = defaultdict(list)
    for piece in gone:
        if piece.authors:
            other = next((each for each in piece.authors if not is_own(each)), None)
            groups[other is None, other or piece.authors[-1]].append(piece)
    if any(own and not all(e.is_layout for e in each) for (own, _), each in groups.items()):
        # Whoever only formatted the file has no claim against those who wrote it.
        for key in [key for key, each in groups.items() if all(e.is_layout for e in each)]:
            if not key[0]:
                del groups[key]
    parts, out = [], set(gone)
    base = ABSENT if now == ABSENT and work.content != ABSENT and groups else work.without(out)
    for (own, author), pieces in sorted(groups.items()):
        content = work.without(rest := out.difference(pieces))
        if not holds(journal, work.path, base, content, now):
            parts.append(Part(author, base, content, pieces, own))
            out, base = rest, content
    return parts


class Keepers:
    """What the safe commits have at some paths, once HEAD has left `old_head`. Git is asked lazily.

    A commit is safe if `reached_by` reaches it: by default a branch, a tag or HEAD, but no stash.
    """

    def __init__(
        self,
        journal: Journal,
        old_head: str | None,
        paths: Collection[bytes],
        may_be_dropped: bool,
        reached_by: Sequence[str] = KEEPERS,
    ) -> None:
        self._journal, self._old_head, self._reached_by = journal, old_head, reached_by
        self._git = journal.git if "head" in journal.state else None
        self._paths = set(paths)
        self._has_commits = bool(journal.state.get("head"))
        self.dropped: dict[str, list[str]] = {}  # each commit with its parents, newest first
        if self._git and old_head and may_be_dropped and self._has_commits:
            self.dropped = self._git.dropped([old_head], reached_by)
        self._last_kept = old_head
        while self._last_kept in self.dropped:
            self._last_kept = next(iter(self.dropped[self._last_kept]), None)

    def include_dropped_paths(self) -> set[bytes]:
        """Adds the paths that the dropped commits changed, and returns them."""
        git = self._git if self.dropped else None
        found = git.differing(self._last_kept, self._old_head) if git else set()
        self._paths |= found
        return found

    def work(self, path: bytes, content: str, credits: Credits) -> Work:
        """What `content` has beyond the safe commits, with its authors."""
        baseline, default = self.baseline(path, content, credits), self._makers.get(path, (PERSON,))
        return Work.credited(self._journal, credits, baseline, content, default)

    def baseline(self, path: bytes, content: str, credits: Credits) -> str:
        # Without git, the baseline is what the file held when it was first seen.
        if self._git is None:
            credits.baseline = content if credits.baseline is None else credits.baseline
            return credits.baseline
        return self.committed(path)

    def committed(self, path: bytes) -> str:
        return (self._at_last_kept if path in self._makers else self.at_old_head).get(path, ABSENT)

    @cached_property
    def at_old_head(self) -> dict[bytes, str]:
        return self._git.contents(self._old_head, self._paths) if self._git else {}

    @cached_property
    def _at_last_kept(self) -> dict[bytes, str]:
        return self._git.contents(self._last_kept, self._paths) if self._git else {}

    @cached_property
    def _later_commits(self) -> list[str]:
        if self._git is None or not self._has_commits:
            return []
        return self._git.beyond(self._last_kept, self._reached_by, self._paths)

    @cached_property
    def _makers(self) -> dict[bytes, Authors]:
        """Who made the commits that are really lost, by the paths that they changed."""
        if (git := self._git) is None or not self.dropped or not self._paths:
            return {}
        rebased = set(git.origins(self._later_commits).values())
        by_maker = defaultdict(list)
        for commit, origin in git.origins(self.dropped).items():
            maker = self._journal.value("SELECT author FROM commits WHERE origin = ?", origin)
            if origin not in rebased and len(self.dropped[commit]) < 2:
                by_maker[maker].append(commit)
        # A colleague's commit that a forced push has replaced was not lost here.
        by_maker[PERSON] += git.by_this_user(by_maker.pop(None, []))
        turns: dict[bytes, list[int | None]] = defaultdict(list)
        for maker, commits in by_maker.items():
            for path, _ in git.written_by(commits, self._paths):
                turns[path] += turns_of(maker)
        return {path: (author_of(each),) for path, each in turns.items()}

    @cached_property
    def _kept_elsewhere(self) -> dict[bytes, dict[str, None]]:
        contents: dict[bytes, dict[str, None]] = defaultdict(dict)
        if self._git:
            for path, content in self._git.written_by(self._later_commits, self._paths):
                contents[path][content] = None
        return contents

    def keeps(self, work: Work, part: Part) -> bool:
        """Whether a safe commit has this work."""
        contents = self._kept_elsewhere.get(work.path, {})
        if work.content in contents or part.content in contents:
            return True
        searched = list(contents)[:_MOST_CONTENTS_TO_SEARCH]
        self._journal.fetch((each, work.content) for each in searched)
        return any(holds(self._journal, work.path, part.base, part.content, e) for e in searched)


def lost_with(
    journal: Journal, keepers: Keepers, is_own: Callable[[str], bool], do_files_stay: bool
) -> Iterator[tuple[bytes, list[Part]]]:
    """Others' work that only the dropped commits have, in files that have been worked on here."""
    for path in sorted(keepers.include_dropped_paths()):
        if journal.value("SELECT 1 FROM credits WHERE path = ?", path):
            work = keepers.work(path, keepers.at_old_head.get(path, ABSENT), Credits(journal, path))
            now = journal.current(path) if do_files_stay else None
            parts = parts_of(
                journal, work, work.pieces, now.content if now else work.baseline, is_own
            )
            if lost := [e for e in parts if not e.is_own and not keepers.keeps(work, e)]:
                yield path, lost


def note_commits(journal: Journal, commits: Iterable[str], author: str) -> None:
    """Records who made the commits, since they may hold work that no look has seen in a file."""
    for origin in journal.git.origins(commits).values() if journal.git else ():
        row = (origin, author, journal.state["seq"] / 1e6)
        journal.sql("INSERT OR IGNORE INTO commits VALUES (?, ?, ?)", row)
