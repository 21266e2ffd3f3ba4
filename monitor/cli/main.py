"""Picks the command. Each is a module with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import faulthandler
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from monitor.errors import UserError
from monitor.model.text import printable
from monitor.version import VERSION

COMMANDS = {
    "run": "run a Python application, unmodified, and watch it",
    "check": "judge event files, with no services",
    "demo": "run a small fleet with rollback bugs, and show the alerts",
    "postgres": "choose the tables of a PostgreSQL database to watch",
    "workspace": "watch a checkout that coding agents share, and recover erased work",
    "up": "run a whole monitor on this host, Kafka and Redis included",
    "send": "publish event files to Kafka",
    "worker": "run the monitor",
    "alerts": "read the alerts topic",
    "incidents": "list incidents, and acknowledge or resolve them",
    "trace": "follow an incident's damage to every branch and key that it reached",
    "relay": "deliver alerts to pagers and SIEMs",
    "serve": "take events over HTTP, and show the console",
    "doctor": "check Kafka and Redis, and say what to change",
}


class _Parser(argparse.ArgumentParser):
    """argparse quotes the words that it refuses, and one of them may be a password."""

    words: Sequence[str] = ()

    def error(self, message: str) -> NoReturn:
        for value in sorted(self._secret_values(), key=len, reverse=True):
            quoted = "|".join(map(re.escape, (value, repr(value)[1:-1])))
            message = re.sub(rf"(?:(?<![\w-])|(?<=-\w))(?:{quoted})(?![\w-])", "***", message)
        super().error(printable(message))

    def _secret_values(self) -> Iterator[str]:
        """Every word that could be a secret.

        That includes what follows an unknown flag, which may be misspelt.
        """
        flag = None
        for word in self.words:
            if match := re.fullmatch(r"(--[\w-]*|-[A-Za-z])=?(.*)", word, re.DOTALL):
                flag, word = match.groups()
            action = self._option_string_actions.get(flag or "")
            is_unsafe = flag and (action is None or action.metavar in ("SECRET", "NAME=VALUE"))
            if word and (is_unsafe or re.search(r"://|@|password", word, re.IGNORECASE)):
                yield word
            flag = None if word else flag


def parse(words: Sequence[str]) -> argparse.Namespace:
    """Only the chosen command is imported, so that none pays for another's imports."""
    parser = _Parser(prog="rollwatch", description="Catches rollbacks that only look clean.")
    parser.add_argument("--version", action="version", version=f"rollwatch {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    parsers = {
        name: commands.add_parser(name, help=purpose, description=purpose)
        for name, purpose in COMMANDS.items()
    }
    parser.words = words
    name = parser.parse_args(words[:1]).command
    try:
        module = import_module(f"monitor.cli.{name}")
    except ModuleNotFoundError as error:
        parser.exit(report_failure(name, error))
    parsers[name].words = words[1:]
    module.add_arguments(parsers[name])
    parsers[name].set_defaults(command=name, run=module.run)
    if parsers[name]._subparsers or name == "run":  # argparse cannot intermix with commands
        return parsers[name].parse_args(words[1:])
    return parsers[name].parse_intermixed_args(words[1:])


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if list(words) == ["workspace", "hook"]:  # twice for each tool call, so it skips the parsers
        return int(import_module("monitor.workspace.hook").main())
    args = parse(words)
    with suppress(OSError, ValueError):  # there may be no real stderr
        # Otherwise a crash inside a client library leaves nothing in the log.
        faulthandler.enable()
    try:
        return int(args.run(args))
    except (Exception, KeyboardInterrupt) as error:
        return report_failure(args.command, error)


def report_failure(command: str, error: BaseException) -> int:
    """Says what went wrong, and returns the exit code."""
    if isinstance(error, KeyboardInterrupt):
        return 130
    if isinstance(error, BrokenPipeError):
        # The reader left, as `head` does; without this, Python complains again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    if isinstance(error, ModuleNotFoundError):
        error = UserError(
            f"{error.name} is missing: this needs the whole of rollwatch, not its SDK"
        )
    if isinstance(error, UserError | OSError | MemoryError):
        cause = printable(str(error) or "out of memory")
        print(f"rollwatch {command}: {cause}", file=sys.stderr, flush=True)
    else:
        sys.excepthook(type(error), error, error.__traceback__)
    return 2  # Python's own code would be 1, which means damage
