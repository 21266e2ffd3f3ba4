"""Begins a call, and has the person asked first if it would discard others' work.

Where an agent cannot ask, the call is refused until the person's own prompt allows it by a code.
"""

import json
import os
import re
from collections.abc import Collection
from hashlib import blake2b

from monitor.workspace import wording
from monitor.workspace.agents import Payload
from monitor.workspace.commands import discards
from monitor.workspace.journal import Journal, Turn
from monitor.workspace.news import Reply
from monitor.workspace.turns import Guest, begin_call

_ALLOWANCE = re.compile(r"(?<!not )(?<!n't )\ballow\s+([0-9a-f]{4})\b", re.IGNORECASE)


def begin(
    journal: Journal, payload: Payload, turn: Turn, guests: tuple[Guest, ...], reply: Reply
) -> None:
    """The journal must be up to date, so call `look` first."""
    tool = payload.tool(journal.root)._replace(task=None, guests=guests)
    if any(discards(payload.steps)):
        from monitor.workspace.asking import question_for

        authors, narrower, uncopied = question_for(journal, turn, payload.steps, payload.cwd)
        is_committed_first = any(step.program == "git commit" for step in payload.steps)
        for guest in () if is_committed_first else guests:
            if guest.author and (version := journal.version(guest.version)):
                authors[version.path], narrower = {guest.author}, None
        if authors and _asks():
            tool = tool._replace(asked=tuple(map(os.fsdecode, sorted(authors))))
            question = _question(journal, authors, narrower, uncopied)
            code = blake2b(json.dumps([payload.command, tool.asked]).encode(), digest_size=2)
            if payload.can_ask():
                reply.questions.append(question)
            elif code.hexdigest() not in journal.state.get("allowed", {}).get(payload.chat, ()):
                reply.is_refused = True
                reply.questions.append(
                    f"{question} Otherwise ask the user, who can allow it by replying "
                    f'"allow {code.hexdigest()}". Then run the same command again.'
                )
                return
    begin_call(journal, turn, tool, payload.token)


def _asks() -> bool:
    if not {"ROLLWATCH_WORKSPACE_ASK", "ROLLWATCH_CONFIG"} & os.environ.keys():
        return True  # This spares the hook an import.
    from monitor.settings import load_settings

    return load_settings().workspace_ask


def _question(
    journal: Journal,
    authors: dict[bytes, set[str]],
    narrower: str | None,
    uncopied: Collection[bytes],
) -> str:
    paths: dict[str, list[bytes]] = {}
    for path, each in sorted(authors.items()):
        for author in sorted(each):
            paths.setdefault(wording.who(journal, author), []).append(path)
    work = "; and ".join(f"work of {who} in {wording.files(each)}" for who, each in paths.items())
    question = f"rollwatch: this command would discard {work}."
    if uncopied:
        question += f" There is no copy of {wording.files(sorted(uncopied))}, so that is final."
    return question + (f" To discard only this chat's own: `{narrower}`." if narrower else "")


def note_prompt(journal: Journal, payload: Payload) -> None:
    """What a prompt allows holds until the next one."""
    if not payload.subagent:  # A subagent's prompt was written by a model, so it allows nothing.
        allowed = journal.state.setdefault("allowed", {})
        allowed.pop(payload.chat, None)
        if codes := _ALLOWANCE.findall(payload.prompt):
            allowed[payload.chat] = [code.lower() for code in codes]
