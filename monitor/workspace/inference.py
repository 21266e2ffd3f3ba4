"""One look at the directory: whose each change is, whose work it took out, and how sure that is.

It is damage only if work that stood before a call is in no file and no safe commit after it, and
the call was a rollback. Others' work that vanishes in any other way is unverified.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

from monitor.workspace import attribution
from monitor.workspace.attribution import Actor, actor_of, chat_of, may_take_back, parties_of
from monitor.workspace.erasure import Keepers, Part, holds, lost_with, note_commits, parts_of
from monitor.workspace.files import ABSENT, blob_of
from monitor.workspace.journal import Journal, LostWork, Version
from monitor.workspace.lines import squeezed
from monitor.workspace.reporting import Report, version_by
from monitor.workspace.scanning import Change, Scan, scan
from monitor.workspace.turns import Call, end_call, matches, open_calls
from monitor.workspace.work import Authors, Credits, Piece, Work, author_of, heirs, turns_of

_REWIND = "a rewind between tool calls took out the work of several parties"
_MID_TURN = "work was taken out between the tool calls of the turn that had written it"
_OVERLAP = "work was taken out, and it is not known by whom or whose it was"
_UNFINISHED = "work was taken out during a tool call that never reported its end"
VANISHED = "work vanished in a tool call that is not known to be a rollback"
_DELETED = "a branch was deleted that had the only copy of the work"
_HASH = re.compile(rb"(?<=[.-])(?=[A-Za-z_]*\d)\w{6,}(?=\.)")  # as in app.3f2a91.js
_QUIET_LOSSES_FOLLOWED = 10  # for each file
_FOLLOWED_FOR = 3600  # seconds, if no stash has the work


class _Step(NamedTuple):
    """A change, and what it did to the file's work. Its lists are filled in as the look goes on."""

    change: Change
    credits: Credits
    before: Work
    after: Work
    gone: list[Piece]
    new: list[Piece]
    actor: Actor
    is_rollback: bool
    goes_back: bool  # the file has returned to a content that it held before
    heirs: dict[Piece, tuple[Piece, bool]]
    parts: list[Part]  # the work that has vanished


def look(
    journal: Journal,
    ignore: Collection[str],
    calls: list[Call] | None = None,
    was_blind: bool = False,
) -> None:
    """Records what has changed since the last look.

    `calls` are those that have been open since then. `was_blind` means that there may have been
    others.
    """
    calls = open_calls(journal) if calls is None else calls
    _Look(journal, scan(journal, ignore), calls, was_blind).record()
    for call in calls:
        if call.is_doubtful:
            end_call(journal, call.id)
            untold = "eraser = ? AND is_alerted AND NOT is_told AND NOT is_back AND seq > ?"
            is_blamed = call.turn and journal.losses(untold, call.turn.id, call.began_at * 1e6)
            if call.turn and is_blamed and call.tool.task is None:
                journal.update(call.turn, gap=_UNFINISHED)


class _Look:
    def __init__(self, journal: Journal, found: Scan, calls: list[Call], was_blind: bool) -> None:
        self._journal, self._scan, self._was_blind = journal, found, was_blind
        outer = {call.inside for call in calls}
        self._calls = [] if found.is_first else [call for call in calls if call.id not in outer]
        self._report = Report(journal, found.old_branch)

    def record(self) -> None:
        journal, found = self._journal, self._scan
        paths = [change.path for change in found.changes]
        keepers = Keepers(journal, found.old_head, paths, found.has_moved)
        journal.fetch(_to_be_read(journal, found, keepers))
        steps = [self._step(change, keepers) for change in found.changes]
        self._follow_moves(steps)
        for step in steps:
            if not step.change.is_ignored:
                step.parts.extend(self._vanished(step, keepers))
        rewound = [
            {chat_of(journal, party) for party in parties_of(journal, part.author)}
            for step in steps
            for part in step.parts
            if step.actor.turn is None and not step.actor.rivals and not part.is_own
        ]
        is_one_party = not rewound or bool(set.intersection(*rewound))
        for step in steps:
            self._record(step, is_one_party)
        if found.made:
            note_commits(journal, found.made, self._whoever_ran_git().author)
        for tip in found.deleted:
            self._record_deleted_branch(tip)
        self._report.finish()

    def _whoever_ran_git(self) -> Actor:
        nothing = Change(Version(0, b".git", ABSENT), ABSENT, None, None, None, False)
        calls = [call for call in self._calls if "git " in call.tool.label] or self._calls
        return actor_of(calls, nothing, False, self._was_blind)

    # What each change did

    def _step(self, change: Change, keepers: Keepers) -> _Step:
        journal, path = self._journal, change.path
        credits = Credits(journal, path)
        if path.endswith(b"/"):  # an empty folder is nobody's work
            before = Work(journal, path, ABSENT, ABSENT)
        else:
            before = keepers.work(path, change.old.content, credits)
        # A checkout of thousands of clean files takes out nobody's work.
        is_idle = path.endswith(b"/") or (change.is_checked_out and not before.pieces)
        after, gone, new = before.changed_to(before.content if is_idle else change.content)
        if change.is_checked_out:
            new = []
        elif change.pulled is not None and new:
            mine = {each.key for each in Work(journal, path, change.pulled, change.content).pieces}
            new = [piece for piece in new if piece.key in mine]
        actor = actor_of(self._calls, change, bool(gone), self._was_blind)
        twin = "SELECT 1 FROM versions WHERE path = ? AND content = ?"
        goes_back = change.content in (before.baseline, ABSENT) or change.is_checked_out
        goes_back = goes_back or bool(journal.value(twin, path, change.content))
        is_rollback = change.is_stashed or attribution.says_rollback(actor.tool, change)
        if actor.turn and actor.turn.pid is not None and not actor.tool.label:
            # When a program gives no command, only the files can show that it rolled back.
            is_rollback |= goes_back and not actor.tool.names(path, change.content == ABSENT)
        about = (actor, is_rollback, goes_back, {} if is_rollback else heirs(gone, new))
        return _Step(change, credits, before, after, gone, new, *about, parts=[])

    def _follow_moves(self, steps: list[_Step]) -> None:
        """Follows work into other files, where it is not lost and keeps its author."""

        def name(piece: Piece) -> bytes | str:
            return squeezed(piece.text) if piece.is_added else piece.key

        def movable(pieces: list[Piece]) -> Iterator[Piece]:
            files = (each for each in pieces if not each.is_removed and each.key != "file ")
            return (each for each in files if each.is_added or each.is_whole)

        arrivals = defaultdict(list)
        for step in steps if len(steps) > 1 and any(each.gone for each in steps) else ():
            for piece in movable(step.new):
                if piece not in step.heirs:
                    arrivals[name(piece)].append((step, piece))
        for step in steps if arrivals else ():
            by_hunk = defaultdict(list)
            for piece in movable(step.gone):
                by_hunk[piece.hunk, piece.authors].append(piece)
            moved = set()
            for pieces in by_hunk.values():
                weighty = [each for each in pieces if not each.is_layout] or pieces
                is_there = (any(to is not step for to, _ in arrivals[name(e)]) for e in weighty)
                if 2 * sum(is_there) > len(weighty):
                    moved.update(pieces)
                    for piece in pieces:
                        if arrivals[name(piece)]:
                            target, heir = arrivals[name(piece)].pop(0)
                            target.heirs[heir] = (piece, True)
            step.credits.remove(moved)
            step.gone[:] = [piece for piece in step.gone if piece not in moved]
        created = {_HASH.sub(b"", e.change.path) for e in steps if e.change.old.content == ABSENT}
        for step in steps:
            if step.change.content == ABSENT and not step.is_rollback:
                path = step.change.path
                is_rebuilt = _HASH.search(path) and _HASH.sub(b"", path) in created
                if is_rebuilt or matches(step.actor.tool.moves, path):
                    step.gone.clear()

    def _vanished(self, step: _Step, keepers: Keepers) -> list[Part]:
        """The work that the change took out, except what somebody built on or rewrote."""
        actor, gone = step.actor, step.gone
        if not step.is_rollback:
            carried = {old for old, _ in step.heirs.values()}
            if step.goes_back:
                gone = [each for each in gone if each not in carried or not step.new]
            elif actor.turn is None or actor.turn.pid is not None:
                gone = []
            elif matches(actor.tool.replaces, step.change.path):
                gone = [each for each in gone if each not in carried and not each.is_whole]
            else:
                gone = _reverted_hunks(step)
            if all(piece.is_layout for piece in gone):
                return []
        is_own = partial(self._is_own, actor)
        parts = parts_of(self._journal, step.before, gone, step.change.content, is_own)
        if not step.is_rollback:
            parts = [each for each in parts if not all(piece.is_layout for piece in each.pieces)]
        may_be_kept = (each for each in parts if not each.is_own or self._scan.has_moved)
        kept = [each for each in may_be_kept if keepers.keeps(step.before, each)]
        return [each for each in parts if each not in kept]

    def _is_own(self, actor: Actor, author: str) -> bool:
        journal = self._journal
        if actor.turn is not None:
            return may_take_back(journal, actor.turn, author)
        if all((turn := journal.turn(e)) and turn.state == "lost" for e in turns_of(author)):
            return True
        chats = {each.party: each for each in actor.rivals if each}
        if len(chats) == 1 and may_take_back(journal, next(iter(chats.values())), author):
            return True
        # A person undoes their own edit while the tests run.
        return bool(actor.rivals) and actor.tool.only_tests and None in turns_of(author)

    # How sure it is

    def _doubt(self, step: _Step, part: Part, is_one_party: bool) -> str | None:
        """Why it cannot be said whether taking out this work did harm."""
        journal, actor, change = self._journal, step.actor, step.change
        if actor.rivals or self._was_blind:
            return _OVERLAP
        if actor.turn is not None:
            if actor.turn.party in parties_of(journal, part.author):
                return _OVERLAP
            if step.is_rollback:
                return VANISHED if actor.tool.task is not None and not change.stash else None
            is_declared = actor.tool.names(change.path, change.content == ABSENT)
            return None if actor.turn.pid is not None and is_declared else VANISHED
        if actor.tool.restores:  # `recover` or `restore`
            return None
        if not is_one_party:
            return _REWIND
        writers = filter(None, map(journal.turn, turns_of(part.author)))
        is_at_work = (each.state == "open" and each.pid is None for each in writers)
        return _MID_TURN if any(is_at_work) else None

    # What is written down

    def _record(self, step: _Step, is_one_party: bool) -> None:
        journal, change, actor, report = self._journal, step.change, step.actor, self._report
        back = self._find_back(step)
        self._credit(step, back)
        new = journal.add_version(self._new_version(step, back))
        entry = None if self._scan.is_first else report.entry(actor)
        journal.move(change.old, new, entry)
        if entry is None:
            return
        report.begin(change.path, change.old.content, change.content)
        for loss, version in back:
            report.back(loss, version)
        is_allowed = os.fsdecode(change.path) in actor.tool.asked
        for part in step.parts:
            is_quiet = part.is_own or is_allowed
            doubt = None if is_quiet else self._doubt(step, part, is_one_party)
            is_damage = bool(actor.turn and step.is_rollback and not (is_quiet or doubt))
            permissions = change.old.permissions
            about = (change.stash if step.is_rollback else None, is_allowed and not part.is_own)
            report.loss(actor, part, permissions, doubt, is_damage, *about)
        undone = {author for piece in step.gone for author in piece.authors}
        if len(undone) == 1 and not step.new and (step.goes_back or step.is_rollback):
            left = set(step.before.pieces).difference(step.gone)
            if step.parts and not any(undone.intersection(each.authors) for each in left):
                return report.end(actor, new, undone_author=undone.pop())
        report.end(actor, new)

    def _find_back(self, step: _Step) -> list[tuple[LostWork, Version]]:
        """The lost work that this change has brought back, oldest first."""
        journal, change, actor = self._journal, step.change, step.actor
        losses = journal.losses("path = ? AND NOT is_back", change.path)
        # Those that raised no alert are followed only so that returning work keeps its author.
        since = journal.state["seq"] - _FOLLOWED_FOR * 1e6
        quiet = [
            each
            for each in losses
            if not each.is_alerted and (each.seq > since or each.stash or actor.tool.restores)
        ][-_QUIET_LOSSES_FOLLOWED:]
        if actor.tool.names(change.path, False) or matches(actor.tool.replaces, change.path):
            quiet = []  # The file has been written afresh.
        back, seen = [], set()
        for loss in reversed([each for each in losses if each.is_alerted or each in quiet]):
            version = journal.version(loss.version)
            turn = version and journal.turn(version.turn)
            if version is None or (turn and turn.state == "lost"):
                continue
            if not loss.is_alerted:
                is_sdk = actor.turn is not None and actor.turn.pid is not None
                is_rival = is_sdk and not self._is_own(actor, _author(version))
                if is_rival or (loss.base, version.content) in seen:
                    continue  # branches of a fan-out often write the same thing
            seen.add((loss.base, version.content))
            if holds(journal, loss.path, loss.base, version.content, change.content):
                back.append((loss, version))
        return back[::-1]

    def _credit(self, step: _Step, back: list[tuple[LostWork, Version]]) -> None:
        credits, actor = step.credits, step.actor
        if not self._scan.has_moved:  # or it may have gone with its branch, and come back
            credits.remove(step.gone)
        returned: dict[str, list[Authors]] = defaultdict(list)
        for loss, version in back if step.new else ():
            for piece in Work(self._journal, loss.path, loss.base, version.content).pieces:
                returned[piece.key].append((_author(version),))
        mine, written = (actor.author,), []
        wholes = tuple(dict.fromkeys(a for e in step.gone if e.is_whole for a in e.authors))
        for piece in step.new:
            if returned[piece.key]:
                authors = returned[piece.key].pop()
            elif piece in step.heirs:
                old, is_layout = step.heirs[piece]
                authors = old.authors if is_layout else self._joined(old.authors, actor)
            elif piece.is_whole and wholes and self._builds_on(step):
                authors = self._joined(wholes, actor)
            else:
                authors = mine
            written.append(piece._replace(authors=authors))
        if not (back and credits.places(step.after.baseline, step.after.content)):  # as after a pop
            named = {(piece.key, piece.at): piece for piece in written}
            step.after.pieces = [named.get((e.key, e.at), e) for e in step.after.pieces]
            credits.place(step.after)
        if written and ABSENT == step.before.baseline == step.change.old.content:
            credits.create(creator := Counter(e.authors for e in written).most_common(1)[0][0])
            written = [piece for piece in written if piece.authors != creator]
        credits.add(credits.as_first_written(written), step.after.pieces)
        if step.after.pieces or step.gone or "head" not in self._journal.state:
            credits.save()

    def _builds_on(self, step: _Step) -> bool:
        """Of a file that has no lines to tell apart: it has grown, and was not written whole."""
        size = "SELECT size FROM copies WHERE blob = ?"
        contents = (step.change.old.content, step.change.content)
        old, new = (self._journal.value(size, blob_of(each)) for each in contents)
        is_replaced = step.is_rollback or matches(step.actor.tool.replaces, step.change.path)
        return not is_replaced and step.change.content != ABSENT and (new or 0) >= (old or 0)

    def _joined(self, authors: Authors, actor: Actor) -> Authors:
        """Adds the actor to the authors, keeping one author for each party."""
        parties = parties_of(self._journal, actor.author)
        return (*(e for e in authors if parties_of(self._journal, e) != parties), actor.author)

    def _new_version(self, step: _Step, back: list[tuple[LostWork, Version]]) -> Version:
        """The version belongs to the turn whose rollback should take this change out again."""
        change, actor = step.change, step.actor
        new = Version(0, change.path, change.content, change.permissions, change.old.id)
        new = new._replace(base=change.old.content, commit_id=change.commit_id)
        if change.is_checked_out and not step.parts and not actor.tool.names(change.path, True):
            return new
        author = actor.author
        if any(loss.eraser != (actor.turn and actor.turn.id) for loss, _ in back):
            author = author_of(turn for _, each in back for turn in turns_of(_author(each)))
        overwrites = actor.tool.overwrites or change.path.endswith(b"/")
        new = new._replace(kind="overwrite" if overwrites else "edit", head=self._scan.old_head)
        return version_by(author, new)

    def _record_deleted_branch(self, tip: str) -> None:
        """Lost work is only unverified here, since it may have been merged in a hidden way."""
        journal, actor = self._journal, self._whoever_ran_git()
        if actor.turn is None or not actor.tool.deletes_branches or tip == self._scan.old_head:
            return
        keepers = Keepers(journal, tip, (), True)
        for path, parts in lost_with(journal, keepers, partial(self._is_own, actor), True):
            now = journal.current(path)
            self._report.begin(path, *[now.content if now else ABSENT] * 2)
            is_allowed = os.fsdecode(path) in actor.tool.asked
            for part in parts:
                doubt = None if is_allowed else _DELETED
                self._report.loss(actor, part, None, doubt, False, None, is_allowed)
            self._report.end(actor, None)


def _to_be_read(journal: Journal, found: Scan, keepers: Keepers) -> Iterator[tuple[str, str]]:
    for change in found.changes:
        baseline = keepers.committed(change.path) or journal.credits(change.path)[0] or ABSENT
        if not change.is_checked_out or change.old.content != baseline:
            sides = (change.old.content, change.content)
            yield from ((wanted, each) for wanted in (baseline, sides[0]) for each in sides)


def _reverted_hunks(step: _Step) -> list[Piece]:
    """The pieces of each hunk from which all of a party's lines went, with no replacement."""
    gone = set(step.gone)
    stay = {(e.hunk, e.authors) for e in step.before.pieces if e not in gone and not e.is_layout}
    places = list({piece.hunk: piece for piece in step.new}.values())
    firsts = {piece.hunk: piece for piece in step.gone}
    rewritten = {hunk for hunk, piece in firsts.items() if any(map(piece.touches, places))}
    return [e for e in step.gone if e.hunk not in rewritten and (e.hunk, e.authors) not in stay]


def _author(version: Version) -> str:
    return author_of(version.turns)
