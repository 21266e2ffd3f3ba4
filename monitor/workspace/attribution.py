"""Who made a change: one of the calls that were open, or a person.

A change during a call is that call's, unless its command only reads. Of calls that overlap, the one
that named the file is believed. A change may be either the chat's or the person's if the command
does not name the file and runs tests, runs for long, or runs in the background. Work that may be
the person's is asked about like any other. A subagent's work becomes its chat's once it has
finished, but a sibling must still ask.
"""

import os
import time
from typing import NamedTuple

from monitor.workspace.files import ABSENT
from monitor.workspace.journal import Journal, Turn
from monitor.workspace.scanning import Change
from monitor.workspace.turns import Call, Tool, matches
from monitor.workspace.work import author_of, turns_of

PERSON = ""  # the party of all outsiders
_TIME_TO_SAVE = 10  # seconds; in a longer call, a person may well have saved a file
_SOURCES = tuple(
    b"." + each
    for each in b"py js jsx ts tsx vue go rs java kt scala c h cc cpp hpp cs rb php swift sh sql "
    b"md rst toml yaml yml".split()
)


class Actor(NamedTuple):
    """Who made a change. If there is no `turn`, it was one of `rivals`, or else a person."""

    turn: Turn | None = None
    tool: Tool = Tool()
    rivals: tuple[Turn | None, ...] = ()

    @property
    def author(self) -> str:
        return author_of(each and each.id for each in self.rivals or [self.turn])


def party_of(turn: Turn | None) -> str:
    return PERSON if turn is None else turn.party


def parties_of(journal: Journal, author: str) -> set[str]:
    return {party_of(journal.turn(each)) for each in turns_of(author)}


def chat_of(journal: Journal, party: str) -> str:
    """A subagent's chat, or else the party itself."""
    return journal.value("SELECT chat FROM parties WHERE run = ?", party) or party


def may_take_back(journal: Journal, turn: Turn, author: str) -> bool:
    """Whether the work is the turn's own: its party's, its descendants', or a loser's leftovers."""

    def is_own(writer: Turn | None) -> bool:
        if writer is None:
            return False
        # A finished subagent's work belongs to its chat, which may drop it.
        handed_in = "SELECT 1 FROM parties WHERE run = ? AND chat = ? AND NOT is_running"
        return (
            writer.party == turn.party
            or writer.state == "lost"
            or any(each.id == turn.id for each in journal.lineage(writer))
            or bool(journal.value(handed_in, writer.party, turn.party))
        )

    return all(is_own(journal.turn(each)) for each in turns_of(author))


def says_rollback(tool: Tool, change: Change) -> bool:
    is_deleted = change.content == ABSENT
    return not tool.names(change.path, is_deleted) and (
        tool.takes_back(change.path, change.was_tracked, is_deleted)
        or (tool.stashes and change.stash is not None)
    )


def actor_of(calls: list[Call], change: Change, takes_work: bool, was_blind: bool) -> Actor:
    """Chooses who made the change. `was_blind` means that some calls may have gone unseen."""
    path, name = change.path, os.fsdecode(change.path)

    def names(call: Call) -> bool:
        tool = call.tool
        return tool.names(path, change.content == ABSENT) or matches(tool.replaces, path)

    def mentions(call: Call) -> bool:
        # A background task, such as a server, is not blamed for a whole folder that it was given.
        folders = call.tool.task is None
        return names(call) or matches(call.tool.mentions, path, folders)

    def rolls_back(call: Call) -> bool:
        return says_rollback(call.tool, change)

    def is_waiting(call: Call) -> bool:
        """Whether the call waits for permission. No hook says if the person refused it."""
        return bool(call.tool.asked) and not call.has_ended and call.tool.task is None

    def foretold(call: Call) -> bool:
        return takes_work and (name in call.tool.asked or rolls_back(call) or names(call))

    def could_have(call: Call) -> bool:
        if is_waiting(call):
            return foretold(call) and party_of(call.turn) not in busy
        if call.tool.edits_only or call.tool.task is not None:
            return mentions(call) or rolls_back(call)
        return names(call) or (change.changed_at or call.ran_from) >= call.ran_from

    busy = {party_of(call.turn) for call in calls if call.has_ended}
    servers = [call for call in calls if call.tool.task is not None and call.tool.is_opaque]
    calls = list(filter(could_have, calls))
    # Of calls that overlap, one that said it would make such a change is believed.
    running = [call for call in calls if not is_waiting(call)]
    for says in (rolls_back, names, is_waiting, mentions) if takes_work else (names, mentions):
        if believed := list(filter(says, calls if says is is_waiting else running)):
            calls = believed
            break
    else:
        calls = [call for call in calls if not call.tool.only_tests] or calls
    if not calls:
        writers = {party_of(each.turn): each.turn for each in servers}
        return Actor(rivals=(*writers.values(), None) if writers else ())
    call = next((each for each in calls if each.has_ended), calls[-1])
    rivals = {party_of(each.turn): each.turn for each in calls}
    is_said = mentions(call) or rolls_back(call)
    if (
        was_blind
        or any(each.is_doubtful for each in calls)
        or (not is_said and _may_be_a_persons(call, change))
    ):
        rivals[PERSON] = None
    if len(rivals) > 1:
        only_tests = all(each.tool.only_tests for each in calls)
        return Actor(None, Tool(only_tests=only_tests, label=call.tool.label), (*rivals.values(),))
    return Actor(call.turn, call.tool)


def _may_be_a_persons(call: Call, change: Change) -> bool:
    """Whether a file that the call did not name may have been saved in an editor meanwhile."""
    if call.pid is not None or call.tool.is_writer or change.is_stashed:
        return False
    if not change.was_tracked and not change.path.endswith(_SOURCES):
        return False  # It is most likely a report or a log.
    is_long = time.time() - max(call.began_at, call.ran_from) > _TIME_TO_SAVE
    return call.tool.only_tests or (is_long and change.old.content != ABSENT)
