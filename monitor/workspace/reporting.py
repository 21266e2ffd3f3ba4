"""Records one look: its lines of the log, its lost work, and its events.

Damage is reported as the victim's `write` followed by the eraser's `undo`. A doubt is reported as a
branch with a gap. The engine then gives the verdicts.
"""

import json
from contextlib import suppress

from monitor.workspace.attribution import Actor
from monitor.workspace.erasure import Part
from monitor.workspace.files import ABSENT
from monitor.workspace.journal import Journal, LostWork, NoCopy, Turn, Version, key_of
from monitor.workspace.turns import begin_turn, end_turn, report_fork, unverified_turn
from monitor.workspace.work import turns_of


def version_by(author: str, version: Version) -> Version:
    turns = turns_of(author)
    if len(turns) > 1:
        return version._replace(rivals=json.dumps(turns))
    return version._replace(turn=turns[0])


def add_loss(journal: Journal, loss: LostWork, part: Part, permissions: int | None) -> Version:
    """Returns the version that stands for the lost work."""
    version = Version(0, loss.path, part.content, permissions, base=part.base, kind="edit")
    version = journal.add_version(version_by(part.author, version), is_past=True)
    journal.insert("losses", loss._replace(version=version.id, base=part.base))
    for content in {part.base, part.content} - {loss.remains} if not part.is_own else ():
        with suppress(NoCopy):  # It is copied now, since git may prune a dropped commit.
            journal.keep(content, journal.data(content, loss.path), loss.path)
    return version


def is_lacking(journal: Journal, path: bytes) -> bool:
    """Whether work is missing from the file. The engine would take a read of it as a final loss."""
    return bool(journal.losses("path = ? AND is_alerted AND NOT is_back", path))


class Report:
    """Reports one file at a time, between a call of `begin` and one of `end`."""

    def __init__(self, journal: Journal, branch: str | None) -> None:
        self._journal, self._branch = journal, branch
        self._entries: dict[tuple[str, str], int] = {}
        self._unverified: dict[str, Turn] = {}  # by reason
        self._retold: dict[int, Turn] = {}

    def entry(self, actor: Actor) -> int:
        if (key := (actor.author, actor.tool.label)) not in self._entries:
            self._entries[key] = self._journal.add_entry(*key, self._branch)
        return self._entries[key]

    def begin(self, path: bytes, old: str, new: str) -> None:
        self._path, self._new, self._seq = path, new, self._journal.next_seq()
        self._told = old  # what the events so far leave in the file
        self._doubter: Turn | None = None
        self._is_erasure = self._has_loss = False

    def back(self, loss: LostWork, version: Version) -> None:
        """The engine knows that a write is back when its digest is written again."""
        self._journal.sql("UPDATE losses SET is_back = 1 WHERE id = ?", (loss.id,))
        if loss.is_alerted and version.content != self._new:
            self._write(None, version.content)

    def loss(
        self,
        actor: Actor,
        part: Part,
        permissions: int | None,
        doubt: str | None,
        is_damage: bool,
        stash: str | None = None,
        is_allowed: bool = False,
    ) -> None:
        eraser, self._has_loss = actor.turn, True
        if doubt is not None:
            if doubt not in self._unverified:
                self._unverified[doubt] = unverified_turn(self._journal, "rewind", doubt)
            eraser = self._doubter = self._unverified[doubt]
        about = (self._path, 0, ABSENT, self._new, is_damage or doubt is not None)
        loss = LostWork(0, self._seq, eraser and eraser.id, *about, entry=self.entry(actor))
        loss = loss._replace(stash=stash, is_allowed=is_allowed)
        version = add_loss(self._journal, loss, part, permissions)
        if is_damage and eraser is not None:
            self._erasure(eraser, version)

    def end(self, actor: Actor, new: Version | None, undone_author: str | None = None) -> None:
        """With `undone_author`, the change took out all of that author's work, and nothing else."""
        journal, path = self._journal, self._path
        if self._doubter is not None:
            self._write(self._doubter, self._new)
        if self._doubter is not None or self._is_erasure or new is None:
            return
        turns = turns_of(undone_author) if undone_author else []
        owner = journal.turn(turns[0]) if len(turns) == 1 else None
        if owner is not None and self._owes_an_undo(owner):
            journal.report_undo(owner, path, self._told, self._new)
            return
        # What git or a stash has put there is not the work of whoever ran the command.
        turn = actor.turn if actor.turn and new.turn == actor.turn.id else None
        is_edit = turn is not None and not self._has_loss and ABSENT not in (self._told, self._new)
        if is_edit and actor.tool.reads_first and not is_lacking(journal, path):
            journal.report(turn, "read", key=key_of(path), digest=journal.digest(self._told))
        self._write(turn, self._new)

    def _owes_an_undo(self, turn: Turn) -> bool:
        """A chat's turn never aborts, so only one of the SDK's branches can."""
        last = (
            "SELECT op FROM events WHERE key = ? AND +turn = ? AND op != 'read' ORDER BY seq DESC"
        )
        is_undecided = turn.pid is not None and turn.state in ("open", "committed")
        return is_undecided and self._journal.value(last, key_of(self._path), turn.id) == "write"

    def finish(self) -> None:
        for turn in (*self._retold.values(), *self._unverified.values()):
            end_turn(self._journal, turn, "commit")

    def _write(self, turn: Turn | None, content: str) -> None:
        turn = turn and report_fork(self._journal, turn)
        self._journal.report_change(turn, "write", self._path, self._told, content)
        self._told = content

    def _erasure(self, eraser: Turn, version: Version) -> None:
        """Reports the erased write again, on top of what remains, and then the undo.

        These few events prove the erasure by themselves. That is needed because the monitor forgets
        work that is hours old, and because it protects only a key's last write, whereas a file
        holds work of several parties.
        """
        journal = self._journal
        author = journal.turn(version.turn)
        if author is not None and author.state == "survived":
            if author.id not in self._retold:
                is_taken = journal.turns(
                    "run = ? AND branch = ? AND state IN ('open', 'committed')",
                    *(author.run, author.branch),
                )
                name = author.branch + " (earlier)" * bool(is_taken)
                self._retold[author.id] = begin_turn(journal, author.run, name, author.party)
            author = self._retold[author.id]
        if self._told != self._new:
            self._write(None, self._new)
        self._write(author, version.content)
        eraser = report_fork(journal, eraser)
        journal.report_change(eraser, "undo", self._path, version.content, self._new)
        self._told, self._is_erasure = self._new, True
