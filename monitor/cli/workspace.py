"""`rollwatch workspace`: watch a directory that coding agents share, with no services."""

import argparse
import io
import sys
from collections.abc import Callable
from pathlib import Path

from monitor.cli import terminal, workspace_restore, workspace_setup, workspace_status
from monitor.settings import add_options
from monitor.workspace import hook
from monitor.workspace.agents import AGENTS

Command = Callable[[argparse.Namespace], int]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: Command, purpose: str, codes: str = "") -> argparse.ArgumentParser:
        child = commands.add_parser(name, help=purpose, description=purpose, epilog=codes)
        child.set_defaults(act=command)
        if command is not _hook:
            child.add_argument(
                "-C", dest="folder", metavar="DIR", default=".", help="act as if run in DIR"
            )
        return child

    def flag(child: argparse.ArgumentParser, name: str, purpose: str) -> None:
        child.add_argument(name, action="store_true", help=purpose)

    install = add("install", workspace_setup.install, "add the hooks to an agent's settings")
    uninstall = add("uninstall", workspace_setup.uninstall, "take the hooks out again")
    for child in (install, uninstall):
        child.add_argument("agent", choices=AGENTS, type=str.lower)
        flag(child, "--user", "in your own settings, for every git checkout")
    flag(install, "--print", "only print the settings to add")
    add("hook", _hook, "take an agent's hook payload on stdin")

    codes = "Exit code: 0 clean, 1 damage, 3 only unverified, 2 bad usage."
    status = add("status", workspace_status.status, "show what work is missing", codes)
    terminal.add_format_option(status)
    status.add_argument("--html", metavar="OUT", type=Path, help="also write a report to this file")
    flag(status, "--all", "with the recovered and the dismissed")
    dismiss = add("dismiss", workspace_status.dismiss, "leave an alert out of `status` from now on")

    log = add("log", workspace_restore.log, "list the changes, newest first")
    log.add_argument(
        "-n", type=int, default=30, metavar="N", help="how many; 0 for all (default 30)"
    )
    log.add_argument("-p", "--patch", action="store_true", help="with their diffs")

    codes = "Exit code: 0 if all is back, 1 if some is left to do by hand, 2 bad usage."
    purpose = "put the work that an alert is about back"
    recover = add("recover", workspace_restore.recover, purpose, codes)
    purpose = "bring back what the files held before a change in the log"
    restore = add("restore", workspace_restore.restore, purpose, codes)
    restore.add_argument("entry", metavar="ID", type=int)
    flag(restore, "--after", "bring back what the change wrote instead")
    for child in (recover, restore):
        flag(child, "--dry-run", "only show the diff")
        flag(child, "--here", "even if another branch is checked out")
    forget = add("forget", workspace_setup.forget, "delete the copies of some files, or everything")
    for child in (log, restore, forget):
        child.add_argument("paths", metavar="PATH", nargs="*", help="only these files and folders")
    for child in (recover, dismiss):
        child.add_argument("alert", metavar="ALERT_ID", type=str.strip)
    for child in (status, recover, dismiss):
        add_options(child, "policy")


def run(args: argparse.Namespace) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal gets what it can show
    return int(args.act(args))


def _hook(args: argparse.Namespace) -> int:
    return hook.main()
