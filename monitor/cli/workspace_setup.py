"""`rollwatch workspace install`, `uninstall` and `forget`, and how commands find the directory."""

import argparse
import json
import os
import shutil
from pathlib import Path

from monitor.cli.terminal import say
from monitor.errors import UserError
from monitor.model.text import printable
from monitor.present.terminal import counted
from monitor.workspace import installed, installing, keeping
from monitor.workspace.agents import AGENTS, CODEX
from monitor.workspace.directory import Directory, has_journal, look, watched_root
from monitor.workspace.shell import inside


def _folder(args: argparse.Namespace) -> str:
    if not os.path.isdir(args.folder):
        raise UserError(f"{args.folder} is not a directory")
    return os.path.realpath(str(args.folder))


def watched(args: argparse.Namespace) -> Directory:
    root = watched_root(folder := _folder(args))
    if root is not None and has_journal(root):
        return Directory(root)
    is_a_project = root not in (None, os.path.realpath(Path.home()))
    for agent in AGENTS.values():
        if is_a_project and installed.has_hooks(installed.settings_file(agent, None)):
            raise UserError(f"no agent has reported from {root} yet: start {agent.title} there")
    raise UserError(
        f"{root or folder} is not watched yet: run `rollwatch workspace install AGENT`, where "
        f"AGENT is one of {', '.join(AGENTS)}, and start that agent here"
    )


def paths_in(root: str, args: argparse.Namespace) -> list[bytes]:
    """The given paths, relative to the root. A removed worktree's files may lie outside it."""
    folder = _folder(args)
    wholes = (os.path.join(folder, name) for name in args.paths)
    paths = ((inside(root, "", each), os.path.relpath(each, root)) for each in wholes)
    return [os.fsencode(outside if path is None else path) for path, outside in paths]


def install(args: argparse.Namespace) -> int:
    agent, folder = AGENTS[args.agent], _folder(args)
    if args.print:
        print(json.dumps(installing.with_hooks(agent, {}, args.user), indent=2))
        return 0
    path = installed.settings_file(agent, None if args.user else folder)
    if args.user:
        installing.install(agent, Path(path), for_user=True)
        root = "every git checkout that it runs in"
    elif folder == os.path.realpath(Path.home()):
        raise UserError("run this in a project, or add --user: here it would copy your whole home")
    else:
        with Directory(root := watched_root(folder) or folder).journal() as journal:
            look(journal)  # The first look takes longest, and a hook has little time.
            installing.install(agent, Path(path), for_user=False)
            journal.state.setdefault("hooks", {})[args.agent] = [path]
    say(printable(f"Added the hooks to {path}. Start {agent.title} afresh to watch {root}."))
    if agent is CODEX:
        say("Codex runs them only once you have trusted them: type /hooks there.")
    say(f"To undo this: rollwatch workspace uninstall {args.agent}" + " --user" * args.user)
    return 0


def uninstall(args: argparse.Namespace) -> int:
    folder = _folder(args)
    path = installed.settings_file(AGENTS[args.agent], None if args.user else folder)
    was_there = installing.uninstall(Path(path))
    outcome = f"Took the hooks out of {path}." if was_there else f"{path} has no hooks of ours."
    say(printable(outcome))
    if (root := watched_root(folder)) and has_journal(root):
        with Directory(root).journal() as journal:
            journal.state.get("hooks", {}).pop(args.agent, None)
        say("The copies of files stay for 7 days. To delete them now: rollwatch workspace forget")
    return 0


def forget(args: argparse.Namespace) -> int:
    directory = watched(args)
    if not all(paths := paths_in(directory.root, args)) or not paths:
        shutil.rmtree(directory.folder)  # The journal is not opened, since it may be damaged.
        say(printable(f"Deleted the log, the alerts and the copies of {directory.root}."))
        return 0
    with directory.journal() as journal:
        dropped = journal.make_private(paths)
        for (path,) in journal.sql("SELECT path FROM credits").fetchall():
            if not journal.may_copy(path):
                journal.sql("DELETE FROM credits WHERE path = ?", (path,))
        journal.state["must_pack"] = False  # it is done here, and not left to another process
    if not keeping.pack(directory.root, directory.folder):
        raise UserError("git could not repack the copies: `forget` with no path deletes them all")
    say(f"Deleted {counted(dropped, 'version')}. What you named is never copied again.")
    return 0
