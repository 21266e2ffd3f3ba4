"""Follows a chat and its subagents through their turns and calls, one payload at a time.

Each subagent is a party with turns of its own. They all end with the chat's turn, and that lasts
while any of them runs, or a background command does.
"""

import re
import time

from monitor.model.text import printable, quoted
from monitor.workspace.agents import Payload
from monitor.workspace.directory import look
from monitor.workspace.journal import Journal, Turn
from monitor.workspace.turns import (
    LONGEST_CALL,
    Call,
    begin_turn,
    change_call,
    end_call,
    end_turn,
    open_calls,
)

_SLACK = 10  # seconds between the end of a call and its hook, on a busy machine
_WORDS_IN_A_TITLE = 6
# This keeps keys and passwords out of titles.
_PLAIN_WORD = re.compile(r"[^\W\d]{1,20}|[^\W\d][^\d=:@]{0,19}|\d{1,4}")
_FAMILY = (
    "pid IS NULL AND state = 'open' "
    "AND (run = ?1 OR run IN (SELECT run FROM parties WHERE chat = ?1))"
)


def open_turn(journal: Journal, payload: Payload) -> Turn:
    """Returns the open turn of the payload's party, after beginning one if need be."""
    run = payload.run
    _introduce(journal, payload)
    for turn in journal.turns("run = ? AND state = 'open' AND pid IS NULL", run):
        return journal.update(turn, heard_at=time.time())
    last = journal.value(
        "SELECT branch FROM turns WHERE run = ? AND run_id = run ORDER BY id DESC", run
    )
    number = int(last.removeprefix("turn-")) + 1 if last else 1
    return begin_turn(journal, run, f"turn-{number}", party=run, run_id=run)


def _introduce(journal: Journal, payload: Payload) -> None:
    """Records the party. A chat's title is the start of its first prompt."""
    words = [e for e in payload.prompt[:500].split() if _PLAIN_WORD.fullmatch(e)]
    title = None
    if payload.subagent:
        title = f"{printable(payload.subagent_type, 30)} subagent {payload.subagent[:4]}".strip()
    elif words and not payload.prompt.startswith("<"):
        start = quoted(printable(" ".join(words[:_WORDS_IN_A_TITLE]), 40))
        title = f"chat {start} ({payload.agent.title}, {payload.chat[-4:]})"
    journal.sql(
        "INSERT INTO parties VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (run) DO UPDATE "
        "SET title = coalesce(title, ?3), is_running = ?4, heard_at = ?5",
        (payload.run, payload.chat, title, bool(payload.subagent), time.time()),
    )


def _calls_of(calls: list[Call], run: str) -> list[Call]:
    """The run's calls, except those that have gone on in the background."""
    return [e for e in calls if e.turn and e.turn.run == run and not e.pid and e.tool.task is None]


def drop_call(journal: Journal, payload: Payload) -> None:
    """Forgets a call that was refused, or that a second copy of the hooks is announcing again."""
    for call in _calls_of(open_calls(journal), payload.run):
        if call.token == payload.token:
            end_call(journal, call.id)


def after_call(journal: Journal, payload: Payload, turn: Turn) -> Call:
    calls = open_calls(journal)
    # Another hook, or the person, may have changed the call's input since it began.
    alike = [e for e in _calls_of(calls, turn.run) if e.token.startswith(f"{payload.tool_name} ")]
    begun = next((each for each in alike if each.token == payload.token), None)
    if begun is None and not payload.has_id:
        begun = next((each for each in reversed(alike) if not each.tool.asked), None)
    tool = payload.tool(journal.root)
    call = Call(0, turn, "", None, None, 0, tool._replace(task=None), is_doubtful=True)
    if begun is not None:
        ran_from = 0 if payload.duration is None else time.time() - payload.duration - _SLACK
        call = begun._replace(is_doubtful=False, ran_from=ran_from)
    call = call._replace(has_ended=True)
    look(journal, calls=[*(each for each in calls if each is not begun), call])
    if task := payload.task or tool.task:
        change_call(journal, call.id, call.tool._replace(task=task))
    else:
        end_call(journal, call.id)
    return call


def rest(journal: Journal, payload: Payload) -> list[Turn]:
    """Handles a prompt, or a party that has stopped. Returns the turns that have ended."""
    if payload.moment == "prompt":
        _introduce(journal, payload)
    elif payload.subagent:
        journal.sql("UPDATE parties SET is_running = 0 WHERE run = ?", (payload.run,))
    calls = open_calls(journal)
    unfinished = _calls_of(calls, payload.run)  # These were refused or interrupted.
    is_over = not payload.subagent and not _goes_on(journal, payload, calls)
    family = journal.turns(_FAMILY, payload.chat) if is_over else []
    if payload.moment == "prompt" and not unfinished:
        # The turn ends before the look, so that a rewind since then does not count as mid-turn.
        _end(journal, payload.chat, family, calls)
        calls = open_calls(journal)
    ids = {turn.id for turn in family}
    unfinished += [e for e in calls if e.turn and e.turn.id in ids and e.tool.task is None]
    look(journal, calls=[e._replace(is_doubtful=True) if e in unfinished else e for e in calls])
    if is_over:
        _end(journal, payload.chat, journal.turns(_FAMILY, payload.chat), calls)
    elif not payload.subagent and (running := payload.running) is not None:
        for call in _in_background(journal, payload.chat, calls):
            if call.tool.task not in (*running, "&"):
                end_call(journal, call.id)
    return family


def _in_background(journal: Journal, chat: str, calls: list[Call]) -> list[Call]:
    ids = {turn.id for turn in journal.turns(_FAMILY, chat)}
    return [e for e in calls if e.turn and e.turn.id in ids and e.tool.task and not e.is_doubtful]


def _goes_on(journal: Journal, payload: Payload, calls: list[Call]) -> bool:
    if payload.moment == "end":
        return False
    running, chat = payload.running, payload.chat
    subagents = "SELECT run FROM parties WHERE chat = ? AND is_running"
    has_subagents = running is not None and "subagent" in running.values()
    for (run,) in journal.sql(subagents, (chat,)).fetchall():
        if running is None:  # An interrupted subagent never reports its end.
            heard = "run = ? AND state = 'open' AND heard_at > ?"
            has_subagents |= bool(journal.turns(heard, run, time.time() - LONGEST_CALL))
        elif run.removeprefix(f"{chat}/") not in running:
            journal.sql("UPDATE parties SET is_running = 0 WHERE run = ?", (run,))

    def may_run(call: Call) -> bool:
        tool = call.tool
        # Nothing reports its end, so the turn waits only if it can discard work.
        if tool.task == "&":
            return bool(tool.stashes or tool.resets or tool.cleans or tool.removes)
        return running is None or tool.task in running

    return has_subagents or any(map(may_run, _in_background(journal, chat, calls)))


def _end(journal: Journal, chat: str, turns: list[Turn], calls: list[Call]) -> None:
    ids = {turn.id for turn in turns}
    for call in calls:
        if call.turn and call.turn.id in ids and call.tool.task is not None:
            end_call(journal, call.id)
    for turn in turns:
        end_turn(journal, turn, "commit")
    if turns:
        journal.sql("UPDATE parties SET is_running = 0 WHERE chat = ?", (chat,))
