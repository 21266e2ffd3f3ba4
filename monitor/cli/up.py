"""`rollwatch up`: a whole monitor on this host."""

import argparse
import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from monitor.cli.terminal import say
from monitor.errors import UserError

_NO_SIGN_IN = "Any user of this machine can open it. For a sign-in, set ROLLWATCH_TOKEN."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It runs until Ctrl-C. Its settings are in rollwatch.toml, in the folder."
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "rollwatch"),
        help="where settings, data and logs are kept (default %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    if sys.platform == "win32":
        raise UserError("Redis does not run on Windows: use WSL, or Docker Compose")
    # In the light distribution this fails now, and not after Kafka has started.
    import_module("monitor.cli.serve")
    from monitor.local.stack import Stack

    stack = Stack(args.folder)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
            signal.signal(number, _interrupt)
    say(f"Starting Kafka, Redis and the monitor in {stack.folder}")
    with suppress(KeyboardInterrupt), stack.running():
        print(f"\nThe console is at http://{stack.settings.serve_listen}/")
        print("Sign in with its token." if stack.settings.token else _NO_SIGN_IN)
        print("Agents, and `rollwatch demo`, report here with:\n")
        print(f"    export ROLLWATCH_KAFKA={stack.settings.kafka}\n", flush=True)
        say(f"Settings are in {stack.config}. Ctrl-C stops it, and keeps the data.")
        stack.keep_running(say)
    return 0


def _interrupt(*_: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # a second one must not cut the stopping short
    raise KeyboardInterrupt
