"""Turns and their tool calls: who is acting in the directory just now."""

import json
import os
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from monitor.workspace.journal import Journal, Turn

NOBODY = "rollwatch-workspace"  # the run of what cannot be put down to anyone
LONGEST_CALL = 15 * 60
LONGEST_SILENCE = 30 * 60


class Guest(NamedTuple):
    """A file of a worktree that a call removes."""

    version: int
    name: str  # its path in that worktree
    author: str  # of work in it that is not the caller's and is nowhere else, or ""
    is_rollback: bool


class Tool(NamedTuple):
    """What is known of a call beforehand. Paths are patterns, except in `edits` and `asked`."""

    edits: tuple[str, ...] = ()  # files that it was told to change
    removes: tuple[str, ...] = ()  # the files and folders given to `rm` or `mv`
    resets: tuple[str, ...] = ()  # those that git was told to put back
    edits_only: bool = False  # it changes nothing that it does not name
    reads_first: bool = False  # a file that it changes is reported as read
    overwrites: bool = False
    restores: bool = False
    moves: tuple[str, ...] = ()
    cleans: tuple[str, ...] = ()  # where git was told to delete what it does not track
    replaces: tuple[str, ...] = ()  # files that it writes whole
    mentions: tuple[str, ...] = ()  # whatever else its writing programs were given
    stashes: bool = False
    only_tests: bool = False  # its other programs run tests or checks, and leave the source alone
    is_writer: bool = False  # it has a program that is known to change files
    is_opaque: bool = False  # it has a program, other than git, that may change any file
    deletes_branches: bool = False
    label: str = ""
    asked: tuple[str, ...] = ()  # the files that the person was asked about
    task: str | None = None  # its name, if it goes on in the background
    guests: tuple[Guest, ...] = ()

    def names(self, path: bytes, is_deleted: bool) -> bool:
        return os.fsdecode(path) in self.edits or (is_deleted and matches(self.removes, path))

    def takes_back(self, path: bytes, is_tracked: bool, is_deleted: bool) -> bool:
        """Whether its command says that it rolls this file back."""
        if self.restores or (is_tracked and matches(self.resets, path)):
            return True
        return is_deleted and not is_tracked and matches(self.cleans, path)


def matches(patterns: Sequence[str], path: bytes, folders: bool = True) -> bool:
    """Whether the path, or a folder above it, fits one of the shell's patterns."""
    parts = os.fsdecode(path).split("/")
    return any(
        (len(wanted) <= len(parts) if folders else len(wanted) == len(parts))
        and (parts[: len(wanted)] == wanted or all(map(fnmatchcase, parts, wanted)))
        for wanted in (each.split("/") if each else [] for each in patterns)
    )


class Call(NamedTuple):
    id: int
    turn: Turn | None  # None for an outsider's
    token: str
    pid: int | None
    inside: int | None  # the call that made this one
    began_at: float
    tool: Tool
    is_doubtful: bool = False  # its start or its end was not seen, so it may not have run
    ran_from: float = 0  # before this time it was waiting, as for the person's permission
    has_ended: bool = False  # it is the call whose end this look follows


def is_alive(pid: int) -> bool:
    if os.name != "posix":
        return True  # On Windows, this signal would end the process.
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def begin_call(
    journal: Journal,
    turn: Turn | None,
    tool: Tool,
    token: str = "",
    pid: int | None = None,
    inside: int | None = None,
) -> int:
    row = (None, turn and turn.id, token, pid, inside, time.time(), json.dumps(tool))
    return journal.insert("calls", row)


def change_call(journal: Journal, call_id: int, tool: Tool) -> None:
    journal.sql("UPDATE calls SET json = ? WHERE id = ?", (json.dumps(tool), call_id))


def end_call(journal: Journal, call_id: int) -> None:
    journal.sql("DELETE FROM calls WHERE id = ?", (call_id,))


def open_calls(journal: Journal) -> list[Call]:
    calls = []
    for call_id, turn, token, pid, inside, began_at, tool in journal.sql("SELECT * FROM calls"):
        is_over = time.time() - began_at > LONGEST_CALL if pid is None else not is_alive(pid)
        about = (token, pid, inside, began_at, Tool(*json.loads(tool)), is_over)
        calls.append(Call(call_id, journal.turn(turn), *about))
    return calls


def begin_turn(
    journal: Journal,
    run: str,
    branch: str,
    party: str,
    run_id: str | None = None,
    parent: Turn | None = None,
    pid: int | None = None,
) -> Turn:
    """Begins a turn without an event, so that one which changes nothing is never reported."""
    began = journal.next_seq()
    horizon = journal.value(
        "SELECT min(began) FROM turns WHERE state IN ('open', 'committed') OR state = 'lost' AND "
        "EXISTS (SELECT 1 FROM versions WHERE turn = turns.id AND left_at IS NULL)"
    )
    about = (parent and parent.id, pid, "open", began, horizon or began, time.time(), None)
    turn = Turn(0, run, branch, run_id, party, *about)  # type: ignore[arg-type]
    return turn._replace(id=journal.insert("turns", turn))


def is_known(journal: Journal, turn: Turn) -> bool:
    return bool(journal.value("SELECT 1 FROM events WHERE turn = ?", turn.id))


def report_fork(journal: Journal, turn: Turn, **fields: Any) -> Turn:
    if not is_known(journal, turn):
        journal.report(turn, "fork", run_id=turn.run_id, **fields)
    return turn


def end_turn(journal: Journal, turn: Turn, op: Literal["commit", "abort"], **fields: Any) -> None:
    turn = journal.turn(turn.id) or turn
    if turn.gap or is_known(journal, turn):
        journal.report(report_fork(journal, turn), op, gap=turn.gap, **fields)
    if turn.state in ("survived", "lost"):
        return  # The first outcome stands.
    parent = journal.turn(turn.parent)
    if op == "commit" and parent is not None and parent.state != "survived":
        journal.update(turn, state="committed", heard_at=time.time())
        return
    family = [turn]
    for member in family:
        journal.update(member, state="survived" if op == "commit" else "lost", heard_at=time.time())
        family += journal.turns("state = 'committed' AND parent = ?", member.id)


def with_descendants(journal: Journal, turns: list[Turn]) -> list[Turn]:
    """The turns and their undecided descendants from any process, each once and children first."""
    family = list(turns)
    for turn in family:
        family += journal.turns("state IN ('open', 'committed') AND parent = ?", turn.id)
    return sorted({turn.id: turn for turn in family}.values(), reverse=True)


def unverified_turn(journal: Journal, name: str, reason: str) -> Turn:
    """Begins a branch for a change that nobody can be blamed for. Its end raises the alert."""
    name = f"{name}-{journal.next_seq() // 1000:x}"
    turn = begin_turn(journal, NOBODY, name, party=name, run_id=name)
    return report_fork(journal, journal.update(turn, gap=reason))
