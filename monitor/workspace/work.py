"""Uncommitted work, line by line: what a file has beyond its baseline, and who wrote each piece.

The baseline is the file in the last commit that is safe. So a line that came and went is nobody's
work, and neither is one that has been committed. Authors are remembered by where each line stands,
and also by what it says, so that they outlast a rebase or a visit to another branch.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from hashlib import blake2b
from itertools import groupby
from typing import NamedTuple

from monitor.workspace.files import ABSENT, blob_of, content_of, mode_of
from monitor.workspace.journal import Journal, NoCopy
from monitor.workspace.lines import Hunk, hunks, hunks_around, origins, squeezed, words_of

# An author is a turn's id, or PERSON. If it was one of several, they are joined by "|".
Authors = tuple[str, ...]
PERSON = "0"
_CREATOR = "creator"  # of a new file, whose lines need no credit of their own
_PLACES = "places"
_WHOLE, _MODE = "file ", "mode "
_SPARE_CREDITS = 8  # for each line, beyond those that stand: they may be on another branch


def author_of(turns: Iterable[int | None]) -> str:
    return "|".join(str(each) for each in sorted({turn or 0 for turn in turns}))


def turns_of(author: str) -> list[int | None]:
    return [int(each) or None for each in author.split("|")]


class Piece(NamedTuple):
    """A line that was added or removed, a change of mode, or a whole file that has no lines."""

    key: str
    at: int = 0  # the line's index: in the file if it was added, and else in the baseline
    hunk: Hunk = Hunk(0, 0, 0, 0)
    text: bytes = b""
    is_layout: bool = False
    authors: Authors = ()

    @property
    def is_added(self) -> bool:
        return self.key[0] == "+"

    @property
    def is_removed(self) -> bool:
        return self.key[0] == "-"

    @property
    def is_whole(self) -> bool:
        return self.key.startswith(_WHOLE)

    def touches(self, other: "Piece") -> bool:
        return self.hunk.start <= other.hunk.end and other.hunk.start <= self.hunk.end


class Credits:
    """One file's authors: for each piece's key, those who wrote it, oldest first."""

    def __init__(self, journal: Journal, path: bytes) -> None:
        self._journal, self.path = journal, path
        self.baseline, self._written = journal.credits(path)
        # This describes the last work that was seen: its baseline, content, hunks and runs of
        # authors.
        self._places = self._written.pop(_PLACES, None)

    def place(self, work: "Work") -> None:
        if work.pieces and all(piece.authors for piece in work.pieces):
            runs = [(who, len([*run])) for who, run in groupby(e.authors for e in work.pieces)]
            self._places = [work.baseline, work.content, work.hunks, runs]

    def places(self, baseline: str, content: str) -> tuple[list[Hunk], list[Authors]] | None:
        """The hunks and each piece's authors, if this is the work that was last seen."""
        if not self._places or self._places[:2] != [baseline, content]:
            return None
        authors = [tuple(who) for who, count in self._places[3] for _ in range(count)]
        return list(map(Hunk._make, self._places[2])), authors

    def candidates(self, key: str, count: int, is_new_file: bool, default: Authors) -> set[Authors]:
        found = {tuple(each.split("+")) for each in self._written.get(key, [])[-count:]}
        if len(self._written.get(key, ())) < count:
            creator = self._written.get(_CREATOR) if is_new_file else None
            found.add(tuple(creator) if creator else default)
        return found

    def as_first_written(self, pieces: list[Piece]) -> list[Piece]:
        """Credits a reformatted line to its first writer, in case that writer's commit is lost."""
        committed = [
            piece._replace(key=key, authors=tuple(self._written[key][-1].split("+")))
            for piece in pieces
            if piece.is_removed and self._written.get(key := "+" + piece.key[1:])
        ]
        found = heirs(committed, pieces)
        writers = {new: old.authors for new, (old, is_layout) in found.items() if is_layout}
        return [piece._replace(authors=writers.get(piece, piece.authors)) for piece in pieces]

    def create(self, authors: Authors) -> None:
        self._written = {_CREATOR: list(authors)}

    def add(self, pieces: Iterable[Piece], standing: Iterable[Piece]) -> None:
        counts = Counter(piece.key for piece in standing)
        for piece in pieces:
            written = self._written.setdefault(piece.key, [])
            written.append("+".join(piece.authors))
            del written[: -counts[piece.key] - _SPARE_CREDITS]

    def remove(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            written, entry = self._written.get(piece.key, []), "+".join(piece.authors)
            if entry in written:
                del written[len(written) - 1 - written[::-1].index(entry)]
            if not written:
                self._written.pop(piece.key, None)

    def drop(self, turns: Collection[int]) -> None:
        """Removes these turns as authors, since their work has been taken out."""
        gone, self._places = set(map(str, turns)), None
        for key, written in self._written.items():
            rest = ("+".join(a for a in each.split("+") if a not in gone) for each in written)
            self._written[key] = list(filter(None, rest))

    def turns(self) -> set[int | None]:
        entries = {entry for written in self._written.values() for entry in written}
        entries.update("+".join(who) for who, _ in (self._places[3] if self._places else ()))
        return {turn for entry in entries for a in entry.split("+") for turn in turns_of(a)}

    def save(self) -> None:
        self._journal.save_credits(
            self.path, self.baseline, self._written | {_PLACES: self._places}
        )


class Work:
    """The pieces by which `content` differs from `baseline`."""

    def __init__(
        self,
        journal: Journal,
        path: bytes,
        baseline: str,
        content: str,
        align: Callable[[list[bytes], list[bytes]], list[Hunk]] = hunks,
    ) -> None:
        self._journal, self.path, self.baseline, self.content = journal, path, baseline, content
        self._old: list[bytes] = []
        self._new: list[bytes] = []
        self.hunks: list[Hunk] = []
        self.pieces: list[Piece] = []
        if blob_of(baseline) != blob_of(content):
            try:
                self._new = journal.text(content, path).splitlines(keepends=True)
                if self._new:
                    self._old = journal.text(baseline, path).splitlines(keepends=True)
                    self.hunks = align(old := _bare(self._old), new := _bare(self._new))
                    self.pieces = self._lines(old, new)
            except NoCopy:
                self._new = []
            whole = Piece(_WHOLE + blob_of(content), is_layout=bool(self._new))
            self.pieces = self.pieces or [whole]
        if ABSENT not in (baseline, content) and mode_of(baseline) != mode_of(content):
            self.pieces.append(Piece(_MODE + mode_of(content)))

    def _lines(self, old: list[bytes], new: list[bytes]) -> list[Piece]:
        pieces = []
        for hunk in self.hunks:
            sides = old[hunk.start : hunk.end], new[hunk.first : hunk.last]
            removed, added = ([*map(squeezed, side)] for side in sides)
            is_rewrapped = b"".join(removed) == b"".join(added)
            for sign, start, lines, plain, others in (
                ("-", hunk.start, sides[0], removed, set(added)),
                ("+", hunk.first, sides[1], added, set(removed)),
            ):
                for number, line in enumerate(lines):
                    key = sign + blake2b(line, digest_size=6).hexdigest()
                    is_layout = is_rewrapped or plain[number] in others or not words_of(line)
                    pieces.append(Piece(key, start + number, hunk, line, is_layout))
        return pieces

    @classmethod
    def credited(
        cls, journal: Journal, credits: Credits, baseline: str, content: str, default: Authors
    ) -> "Work":
        """Makes the work with its pieces' authors. `default` gets what nobody was seen to write."""
        placed, authors = credits.places(baseline, content) or (None, [])
        work = cls(journal, credits.path, baseline, content, lambda *both: placed or hunks(*both))
        if len(authors) == len(work.pieces):
            options = [{each} for each in authors]
        else:
            counts, is_new = Counter(piece.key for piece in work.pieces), baseline == ABSENT
            found = {key: credits.candidates(key, n, is_new, default) for key, n in counts.items()}
            options = [found[piece.key] for piece in work.pieces]
        by_hunk = groupby(zip(work.pieces, options, strict=True), lambda pair: pair[0].hunk)
        work.pieces = [each for _, pairs in by_hunk for each in _with_authors(list(pairs))]
        return work

    def without(self, pieces: Collection[Piece]) -> str:
        """The content as it would be had these pieces never been written."""
        out = {(piece.key, piece.at) for piece in pieces}
        if len(out) in (0, len(self.pieces)):
            return self.baseline if out else self.content
        has_old_mode = any(piece.key.startswith(_MODE) for piece in pieces)
        mode = mode_of(self.baseline if has_old_mode else self.content)
        if has_old_mode and len(out) == 1:
            return f"{mode}:{blob_of(self.content)}"
        if all((e.key, e.at) in out or e.key.startswith(_MODE) for e in self.pieces):
            return f"{mode}:{blob_of(self.baseline)}"
        by_hunk = defaultdict(list)
        for piece in self.pieces:
            if piece.is_added or piece.is_removed:
                by_hunk[piece.hunk].append(piece)
        lines, done = [], 0
        for hunk, both in by_hunk.items():
            lines += self._new[done : hunk.first]
            for piece in _in_order(both):
                if piece.is_removed == ((piece.key, piece.at) in out):
                    lines.append((self._new if piece.is_added else self._old)[piece.at])
            done = hunk.last
        lines += self._new[done:]
        ending = b"\r\n" if self._new[0].endswith(b"\r\n") else b"\n"
        ended = (line if line.endswith((b"\n", b"\r")) else line + ending for line in lines[:-1])
        data = b"".join([*ended, *lines[-1:]])
        self._journal.keep(content := content_of(mode, data), data, self.path)
        return content

    def changed_to(self, content: str) -> tuple["Work", list[Piece], list[Piece]]:
        """The work that `content` has, the pieces that it lacks, and those that only it has.

        The pieces that stay keep their authors.
        """
        was_at: list[int | None] = []

        def align(old: list[bytes], new: list[bytes]) -> list[Hunk]:
            afresh = hunks(old, new)
            if not self.hunks:
                return afresh
            # Of lines that read the same, only the edits' own order tells which one is new.
            was_at.extend(origins(hunks(_bare(self._new), new), len(new)))
            earlier = origins(self.hunks, len(self._new))
            followed = hunks_around(old, new, [None if e is None else earlier[e] for e in was_at])
            return min(followed, afresh, key=lambda each: sum(e.last - e.first for e in each))

        later = Work(self._journal, self.path, self.baseline, content, align)
        gone = {(piece.key, piece.at): piece for piece in self.pieces}
        unplaced = []
        for number, piece in enumerate(later.pieces):
            at = was_at[piece.at] if piece.is_added and was_at else piece.at
            if at is not None and (same := gone.pop((piece.key, at), None)):
                later.pieces[number] = piece._replace(authors=same.authors)
            else:
                unplaced.append(number)
        moved, new = defaultdict(list), []
        for piece in reversed(gone.values()):
            moved[piece.key].append(piece)
        for number in unplaced:
            if moved[(piece := later.pieces[number]).key]:
                same = gone.pop((piece.key, moved[piece.key].pop().at))
                later.pieces[number] = piece._replace(authors=same.authors)
            else:
                new.append(piece)
        is_deleted = content == ABSENT  # Deleting a file brings no removed line back.
        return later, [e for e in gone.values() if not (is_deleted and e.is_removed)], new


def _bare(lines: list[bytes]) -> list[bytes]:
    return [line.rstrip(b"\r\n") for line in lines]


def _with_authors(pairs: list[tuple[Piece, set[Authors]]]) -> list[Piece]:
    """Gives one hunk's pieces their authors. An ambiguous piece takes its neighbours'."""
    sure = [next(iter(options)) if len(options) == 1 else None for _, options in pairs]
    if None in sure:
        above, below = _carried(sure), _carried(sure[::-1])[::-1]
        for number, (_, options) in enumerate(pairs):
            if sure[number] is None:
                either = author_of(t for each in options for a in each for t in turns_of(a))
                near = (above[number], below[number])
                sure[number] = next((each for each in near if each in options), (either,))
    pieces = [e._replace(authors=a or ()) for (e, _), a in zip(pairs, sure, strict=True)]
    added = [each for each in pieces if each.is_added]
    if not 0 < len(pieces) - len(added) <= len(added):
        return pieces
    # Lines that made room for others belong to whoever wrote what stands there now.
    writers = {each.authors for each in added}
    return [e if e.authors in writers else e._replace(authors=added[0].authors) for e in pieces]


def _carried(values: Sequence[Authors | None]) -> list[Authors | None]:
    last = None
    return [last := each or last for each in values]


def _in_order(pieces: list[Piece]) -> list[Piece]:
    """Orders a hunk's pieces so that each party's removed lines are next to their replacements."""
    added = [each for each in pieces if each.is_added][::-1]
    removed = [each for each in pieces if each.is_removed]
    to_add, to_remove = (Counter(each.authors for each in side) for side in (added, removed))
    ordered: list[Piece] = []
    last = None
    for piece in removed:
        while added and (writer := added[-1].authors) != piece.authors:
            if writer != last and (to_remove[writer] or not to_add[piece.authors]):
                break
            ordered.append(added.pop())
            to_add[writer] -= 1
        ordered.append(piece)
        to_remove[last := piece.authors] -= 1
    return ordered + added[::-1]


def heirs(gone: list[Piece], new: list[Piece]) -> dict[Piece, tuple[Piece, bool]]:
    """Maps each new line that rewrites an old one to that, and whether only its layout changed."""
    gone, new = ([each for each in side if each.is_added] for side in (gone, new))
    if not gone or not new:
        return {}
    same = {squeezed(each.text): each for each in gone}
    by_word = defaultdict(list)
    for number, piece in enumerate(gone):
        for word in set(words_of(piece.text)):
            by_word[word].append(number)
    said = [Counter(word for each in side for word in words_of(each.text)) for side in (gone, new)]
    found = {}
    for piece in new:
        words = set(words_of(piece.text))
        if twin := same.get(squeezed(piece.text)):
            found[piece] = (twin, True)
            continue
        shared = Counter(n for word in words for n in by_word.get(word, [])[:20])
        for number, count in shared.most_common(3):
            old = gone[number]
            if old.touches(piece) and 2 * count >= min(len(words), len(set(words_of(old.text)))):
                found[piece] = (old, _is_rewrapped(old, piece, *said))
                break
    return found


def _is_rewrapped(old: Piece, new: Piece, had: Counter[bytes], has: Counter[bytes]) -> bool:
    """Whether one is a part of the other, and the rest of it is on other lines."""
    short, long = sorted((squeezed(old.text), squeezed(new.text)), key=len)
    return short in long and all(had[e] == has[e] for e in words_of(old.text + b" " + new.text))
