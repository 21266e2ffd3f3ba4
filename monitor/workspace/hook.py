"""`rollwatch workspace hook`: one look for each payload, and a question or a word if one is due."""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from monitor.workspace import chats, installed, news, permission
from monitor.workspace.agents import Payload
from monitor.workspace.commands import discards
from monitor.workspace.directory import (
    Directory,
    has_journal,
    look,
    reason_of,
    start_detached,
    watched_root,
)
from monitor.workspace.forwarding import claim_sending, start_sender
from monitor.workspace.journal import Journal
from monitor.workspace.news import Reply

_LONGEST_VISIT = 20  # seconds; less than the time-out that `install` sets


def main(is_everywhere: bool = False, patience: float = 10) -> int:
    """Always prints JSON and returns 0, since anything else would block or confuse the agent.

    `is_everywhere` means that the hook was installed for the user, and not for this project. It
    waits up to `patience` seconds for another process to release the journal.
    """
    payload, reply, failures = None, Reply(), []
    try:
        try:
            payload = Payload(sys.stdin.buffer.read())
        except Exception:
            if root := _project(os.getcwd(), is_everywhere):
                with Directory(root).noting_failure():
                    raise
            raise
        roots = _roots(payload, is_everywhere) if payload.moment else []
        for root in roots:  # The visit to the project may add more roots.
            try:
                _visit(Directory(root, patience), payload, reply, roots)
            except Exception as error:
                failures.append(_failed(error))
    except Exception as error:
        failures.append(_failed(error))
    if payload is None:
        print(json.dumps({"systemMessage": f"rollwatch: {failures[0]}"}))
        return 0
    for failure in failures:
        reply.tell_person(payload, failure)
    decision = "deny" if reply.is_refused else "ask" if reply.questions else ""
    to_person, to_model, reason = map("\n".join, (reply.to_person, reply.to_model, reply.questions))
    print(json.dumps(payload.reply(to_person, to_model, decision, reason)))
    return 0


def _failed(error: Exception) -> str:
    return f"its hook failed, so this step was not watched: {reason_of(error)}"


def _project(cwd: str, is_everywhere: bool) -> str | None:
    """The project's root. A user's hook watches only checkouts and folders that have a journal."""
    folder = os.environ.get("GEMINI_PROJECT_DIR") or os.environ.get("CLAUDE_PROJECT_DIR") or cwd
    root = watched_root(folder) or (None if is_everywhere else os.path.realpath(folder))
    return None if is_everywhere and root == os.path.realpath(os.path.expanduser("~")) else root


def _roots(payload: Payload, is_everywhere: bool) -> list[str]:
    """The project, and the worktrees and watched directories that the chat has gone into."""
    project = _project(payload.cwd, is_everywhere)
    roots = [project, watched_root(payload.cwd) if project else None]
    folders = {step.folder for step in payload.steps} | set(map(os.path.dirname, payload.edited))
    for root in filter(None, map(watched_root, sorted(folders - {payload.cwd}))):
        is_worktree = project and os.path.isfile(os.path.join(root, ".git"))
        roots.append(root if is_worktree or has_journal(root) else None)
    return [root for root in dict.fromkeys(roots) if root and os.path.isdir(root)]


@contextmanager
def _in_time(directory: Directory) -> Iterator[None]:
    """Hands a slow look to a background process, since every later hook would start it again."""

    def hand_over() -> None:
        start_detached("monitor", "workspace", "status", "-C", directory.root)
        message = _failed(TimeoutError("the look took too long, and goes on in the background"))
        print(json.dumps({"systemMessage": f"rollwatch: {message}"}), flush=True)
        os._exit(0)

    (timer := threading.Timer(_LONGEST_VISIT, hand_over)).start()
    try:
        yield
    finally:
        timer.cancel()


def _visit(directory: Directory, payload: Payload, reply: Reply, roots: list[str]) -> None:
    is_project = directory.root == roots[0]
    with directory.noting_failure(), _in_time(directory):
        standing = []
        if is_project and payload.moment == "before" and any(discards(payload.steps)):
            from monitor.workspace import worktrees

            standing = [*worktrees.standing_in_removed(payload.steps, directory.root, payload.run)]
        with directory.journal() as journal:
            turn, ended = None, []
            if payload.moment == "before":
                turn = chats.open_turn(journal, payload)
                chats.drop_call(journal, payload)
                look(journal)
                guests = worktrees.take_in(journal, turn, standing) if standing else ()
                permission.begin(journal, payload, turn, guests, reply)
            elif payload.moment == "after":
                turn = chats.open_turn(journal, payload)
                if (call := chats.after_call(journal, payload, turn)).tool.guests:
                    from monitor.workspace.worktrees import record_removed

                    record_removed(journal, call)
            elif payload.moment == "refused":
                chats.drop_call(journal, payload)
            else:
                ended = chats.rest(journal, payload)
            if payload.moment == "prompt":
                permission.note_prompt(journal, payload)
            if is_project:
                _follow_into_worktrees(journal, payload, roots, bool(ended))
            news.tell(journal, payload, turn, ended, reply)
            _tell_of_missing_hooks(journal, payload, reply)
            must_send = claim_sending(journal)
        if must_send:
            start_sender(directory)


def _follow_into_worktrees(
    journal: Journal, payload: Payload, roots: list[str], has_ended: bool
) -> None:
    """Adds each directory that the turn has been to, since its last payload names only one."""
    visited = journal.state.setdefault("visited", {})
    if payload.moment == "before" and roots[1:]:
        visited[payload.chat] = sorted({*visited.get(payload.chat, ()), *roots[1:]})
    elif payload.moment not in ("before", "after"):
        earlier = visited.pop(payload.chat, ()) if has_ended else visited.get(payload.chat, ())
        roots += [each for each in earlier if each not in roots and os.path.isdir(each)]


def _tell_of_missing_hooks(journal: Journal, payload: Payload, reply: Reply) -> None:
    """Warns of deleted hooks. A running agent still has them, but the next one will not."""
    missing = installed.missing_hooks(journal)
    for name in missing.keys() - set(journal.state.get("missing_hooks", ())):
        remedy = f"rollwatch workspace install {name} --user"
        reply.tell_person(payload, f"its hooks for {name} have been deleted. Run: {remedy}")
    journal.state["missing_hooks"] = sorted(missing)


if __name__ == "__main__":
    sys.exit(main(is_everywhere=True))
