"""The work in a worktree that a command removes.

That worktree's journal cannot outlive it, so its files are kept in the project's, under their paths
from the project, such as `../feature/app.py`.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from glob import glob
from shutil import rmtree
from typing import NamedTuple

from monitor.workspace.attribution import Actor, may_take_back
from monitor.workspace.commands import discards
from monitor.workspace.directory import Directory, has_journal, look
from monitor.workspace.erasure import Keepers, Part, holds
from monitor.workspace.files import ABSENT
from monitor.workspace.git import KEEPERS, Git, GitError
from monitor.workspace.inference import VANISHED
from monitor.workspace.journal import Journal, NoCopy, Turn, Version, folder_for
from monitor.workspace.reporting import Report
from monitor.workspace.shell import Step, spelt_out
from monitor.workspace.turns import Call, Guest, begin_turn, end_turn
from monitor.workspace.work import Credits, author_of, turns_of


class Standing(NamedTuple):
    """A file with uncommitted work."""

    root: str
    version: Version
    baseline: str
    data: bytes | None
    authors: set[tuple[str | None, ...]]  # each as the runs that it may have been
    is_rollback: bool  # git is told to discard it


def standing_in_removed(steps: list[Step], project: str, run: str) -> Iterator[Standing]:
    for discard in discards(steps):
        for name in spelt_out(discard.names) if discard.how == "remove" else ():
            for root in _worktrees_at(os.path.join(discard.step.folder, name)):
                with suppress(GitError):  # A worktree that git no longer knows is skipped.
                    if root != project and Git(root, root).status():
                        yield from _standing(root, run, discard.step.program == "git worktree")


def _worktrees_at(pattern: str) -> Iterator[str]:
    """Yields the worktrees and watched checkouts at the pattern, or one level below it."""
    for folder in [pattern] if os.path.isdir(pattern) else glob(pattern):
        markers = glob(".git", root_dir=folder) + glob("*/.git", root_dir=folder)
        for marker in () if os.path.islink(folder) else markers:
            root = os.path.realpath(os.path.join(folder, os.path.dirname(marker)))
            is_inside = root.startswith(os.path.realpath(folder))
            if is_inside and (os.path.isfile(os.path.join(root, ".git")) or has_journal(root)):
                yield root


def _standing(root: str, run: str, is_rollback: bool) -> list[Standing]:
    found = []
    with Directory(root, 10).journal() as journal:
        # If no hook has run there, this chat may have written the files without being seen.
        unseen = () if journal.value("SELECT 1 FROM turns") else (run,)
        look(journal)
        versions = journal.versions("id IN (SELECT version FROM files WHERE is_watched)")
        keepers = Keepers(journal, journal.state.get("head"), [e.path for e in versions], False)
        for version in (each for each in versions if each.content != ABSENT):
            work = keepers.work(version.path, version.content, Credits(journal, version.path))
            authors = {
                (*(turn.run if (turn := journal.turn(e)) else None for e in turns_of(a)), *unseen)
                for piece in work.pieces
                for a in piece.authors
            }
            try:
                data = journal.data(version.content, version.path)
            except NoCopy:
                data = None
            found.append(Standing(root, version, work.baseline, data, authors, is_rollback))
    return found


def take_in(journal: Journal, turn: Turn, files: list[Standing]) -> tuple[Guest, ...]:
    """Copies the files into this journal.

    Each names an author other than the chat, if it has one.
    """
    turns: dict[str | None, int | None] = {None: None, turn.run: turn.id}
    for run in {run for file in files for each in file.authors for run in each} - turns.keys():
        stand_in = begin_turn(journal, str(run), "worktree", str(run))
        end_turn(journal, stand_in, "commit")
        turns[run] = stand_in.id
    guests = []
    for root, version, baseline, data, runs, is_rollback in files:
        authors = sorted(author_of(turns[run] for run in each) for each in runs)
        others = [each for each in authors if not may_take_back(journal, turn, each)]
        journal.keep(version.content, data, version.path)
        path = os.fsencode(os.path.relpath(root, journal.root)) + b"/" + version.path
        copy = Version(0, path, version.content, version.permissions, base=baseline, kind="edit")
        copy = journal.add_version(copy, is_past=True)
        guest = Guest(copy.id, os.fsdecode(version.path), next(iter(others), ""), is_rollback)
        guests.append(guest._replace(author="") if _is_safe(journal, guest, copy) else guest)
    return tuple(guests)


def _is_safe(journal: Journal, guest: Guest, version: Version) -> bool:
    """Whether the project's own file has the work by now, or a commit has."""
    path, git = os.fsencode(guest.name), journal.git
    if not guest.author or git is None or not (head := journal.state.get("head")):
        return False
    now = journal.current(path)
    commits = [head, *git.beyond(head, KEEPERS, [path])]
    contents = {content for each, content in git.written_by(commits, [path]) if each == path}
    contents.add(now.content if now else git.contents(head, [path]).get(path, ABSENT))
    return any(holds(journal, path, version.base, version.content, each) for each in contents)


def record_removed(journal: Journal, call: Call) -> None:
    """Records the worktrees' files that the call has removed. Call it once the call has ended."""
    report, actor = Report(journal, journal.state.get("branch")), Actor(call.turn, call.tool)
    for guest in map(Guest._make, call.tool.guests):
        version = journal.version(guest.version)
        if version is None or journal.files.status(version.path) is not None:
            continue
        place = os.fsdecode(version.path).removesuffix(guest.name)
        if not os.path.exists(root := os.path.normpath(os.path.join(journal.root, place))):
            # Otherwise a new worktree at that path would inherit the journal.
            rmtree(folder_for(root), ignore_errors=True)
        gone = journal.add_version(Version(0, version.path, ABSENT), is_past=True)
        journal.log(version, gone, report.entry(actor))
        if guest.author and not _is_safe(journal, guest, version):
            is_allowed = os.fsdecode(version.path) in call.tool.asked
            is_sure = guest.is_rollback and len(turns_of(guest.author)) == 1
            doubt = None if is_allowed or is_sure else VANISHED
            part = Part(guest.author, ABSENT, version.content, [], False)
            report.begin(version.path, version.content, ABSENT)
            is_damage = is_sure and not is_allowed
            report.loss(actor, part, version.permissions, doubt, is_damage, None, is_allowed)
            report.end(actor, None)
    report.finish()
