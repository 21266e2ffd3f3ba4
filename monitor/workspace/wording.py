"""Losses in a developer's words: whose work, in which files, and the one command that helps."""

import os
import shlex
import sys
from collections.abc import Iterable, Sequence

from monitor.model.text import printable, quoted
from monitor.workspace.journal import Journal, LostWork, key_of
from monitor.workspace.turns import NOBODY
from monitor.workspace.work import author_of, turns_of

_FILES_NAMED = 5
_UUID_LENGTH = 36


def party_name(journal: Journal, run: str | None) -> str:
    if run is None:
        return "a person"
    if run == NOBODY:
        return "somebody"
    row = journal.sql("SELECT chat, title FROM parties WHERE run = ?", (run,)).fetchone()
    chat, title = row or (run, None)
    if chat != run:
        return f"the {title} of {party_name(journal, chat)}"
    return str(title or f"chat {quoted(run[-8:] if len(run) == _UUID_LENGTH else run)}")


def who(journal: Journal, author: str) -> str:
    turns = map(journal.turn, turns_of(author))
    return " or ".join(dict.fromkeys(party_name(journal, e.run if e else None) for e in turns))


def authors_of(journal: Journal, losses: Iterable[LostWork]) -> list[str]:
    versions = filter(None, (journal.version(loss.version) for loss in losses))
    return [author_of(version.turns) for version in versions]


def whose(journal: Journal, authors: Iterable[str]) -> str:
    return "work of " + " and of ".join(dict.fromkeys(who(journal, each) for each in authors))


def by_whom(journal: Journal, losses: Sequence[LostWork]) -> str:
    """Who took the work out, and with what."""
    entries = (each for loss in losses for each in journal.entries("id = ?", loss.entry))
    names = (who(journal, e.author) + f" with `{e.label}`" * bool(e.label) for e in entries)
    return printable(" and ".join(dict.fromkeys(names)) or "somebody")


def files(paths: Iterable[bytes]) -> str:
    names = list(dict.fromkeys(quoted(key_of(path)) for path in paths))
    more = len(names) - _FILES_NAMED
    return ", ".join(names[:_FILES_NAMED]) + (f" and {more:,} more files" if more > 0 else "")


def command(*words: str) -> str:
    """The command as typed in the agent's shell, which may not have `rollwatch` on its path."""
    from shutil import which

    program = os.path.join(os.path.dirname(sys.executable), "rollwatch")
    if which("rollwatch") or not os.path.exists(program):
        program = "rollwatch"
    return printable(shlex.join([program, "workspace", *words]))


def other_branch(journal: Journal, entries: Iterable[int | None]) -> str | None:
    """The branch that these changes were made on, if it is not the one that is checked out."""
    branches = (e.branch for entry in set(entries) for e in journal.entries("id = ?", entry))
    return next(
        (each for each in branches if each not in (None, journal.state.get("branch"))), None
    )


def pop_for(journal: Journal, losses: Sequence[LostWork]) -> str | None:
    """The `git stash pop` that brings all of them back, if git would not refuse it."""
    stashes, stash = journal.state.get("stashes", []), losses[0].stash
    if stash not in stashes or any(loss.stash != stash for loss in losses):
        return None
    is_changed = "SELECT 1 FROM files JOIN losses USING (path) WHERE stash = ? AND is_watched"
    if journal.value(is_changed, stash):
        return None
    place = stashes.index(stash)
    return f"git stash pop {place}" if place else "git stash pop"


def remedy(journal: Journal, losses: Sequence[LostWork], *words: str) -> str:
    """The command that brings the work back: a stash's pop, or else ours, with these `words`."""
    pop = pop_for(journal, losses)
    if (branch := other_branch(journal, (loss.entry for loss in losses))) is None:
        return pop or command(*words)
    if f"refs/heads/{branch}" not in journal.state.get("tips", {}):
        return pop or command(*words, "--here")
    return f"git switch {printable(shlex.quote(branch))} && {pop or command(*words)}"
