"""`rollwatch run`: become the application, with every Python process in it watched."""

import argparse
import os
import signal
import sys
from shutil import which

from monitor.errors import UserError
from monitor.sdk.instrument import family

NOT_RUNNABLE, NOT_FOUND = 126, 127  # as in a shell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--record FILE] [--config FILE] -- COMMAND ..."
    parser.epilog = (
        "The exit code is the command's. Other settings come from the file or variables."
    )
    parser.add_argument("--config", dest="setting_config", metavar="FILE", help="the TOML file")
    parser.add_argument("--record", metavar="FILE", help="also append the events to this file")
    parser.add_argument("--kafka", dest="setting_kafka", metavar="HOST:PORT", help="stream there")
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="what to watch")


def run(args: argparse.Namespace) -> int:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise UserError("give the command to watch, as in: rollwatch run -- python app.py")
    environ = _environment(args)
    if (program := which(words[0])) and not _is_python(program):
        family.say(f"only the Python processes that {words[0]} starts are watched.")
    try:
        if os.name != "posix":  # Windows has no call that replaces a process
            import subprocess

            return subprocess.call(words, env=environ)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execvpe(words[0], words, environ)
    except OSError as error:
        print(f"rollwatch run: cannot run {words[0]!r}: {error.strerror}", file=sys.stderr)
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_RUNNABLE


def _environment(args: argparse.Namespace) -> dict[str, str]:
    environ = dict(os.environ)
    has_variables = any(name.startswith("ROLLWATCH_") for name in environ)
    if args.setting_config or args.setting_kafka or has_variables:
        environ |= _checked_settings(args)
    if args.record:
        try:
            open(args.record, "ab").close()
        except OSError as error:
            raise UserError(f"cannot record to {args.record}: {error.strerror}") from None
        environ[family.RECORD] = os.path.abspath(args.record)
    environ.pop(family.FAMILY, None)
    family.watch_children(environ)
    return environ


def _checked_settings(args: argparse.Namespace) -> dict[str, str]:
    """Bad ones are refused here, since nothing may stop the application once it has started."""
    from monitor.settings import load_settings, variable

    settings = load_settings(args)
    if settings.kafka or settings.digest_key:
        from monitor.sdk.report.secret import digest_secret

        digest_secret(settings.digest_key, settings.kafka)
    chosen = {"kafka": settings.kafka, "config": settings.config and settings.config.absolute()}
    return {variable(name): str(value) for name, value in chosen.items() if value}


def _is_python(program: str) -> bool:
    if os.path.basename(program).startswith(("python", "pypy")):
        return True
    try:
        with open(program, "rb") as file:
            start = file.read(512)
    except OSError:
        return False
    return start.startswith(b"#!") and b"python" in start
