"""What `check`, `send` and `alerts` share: alerts to stdout, and everything else to stderr."""

import argparse
import gc
import io
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

from monitor.codec.files import EventFiles
from monitor.codec.jsonl import alert_to_json
from monitor.codec.spool import Spool
from monitor.model.alert import Alert
from monitor.model.text import quoted
from monitor.present.terminal import counted, format_alert
from monitor.trace.recordings import contradiction, first_of_each_group, kept_apart

_T = TypeVar("_T")
_STEP = 10_000
_QUIET_SECONDS = 0.5
_ERASE_LINE = "\r\x1b[K"


def add_format_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=("text", "json", "ocsf", "ecs", "cef"),
        default="text",
        type=str.lower,
        help="text for people (the default); the others are one alert a line",
    )


def alert_printer(format_name: str) -> Callable[[Alert], None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Programs get UTF-8 whatever the locale; a terminal gets what it can show.
        encoding = sys.stdout.encoding if format_name == "text" else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="replace")
    render = _renderer(format_name)

    def show(alert: Alert) -> None:
        _erase_progress()
        print(render(alert))

    return show


def _renderer(format_name: str) -> Callable[[Alert], str]:
    if format_name == "text":
        colour = wants_colour()
        return lambda alert: format_alert(alert, colour) + "\n"
    if format_name == "json":
        return alert_to_json
    from monitor.present.formats import FORMATTERS

    return FORMATTERS[format_name]


def wants_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def say(line: str) -> None:
    sys.stdout.flush()  # keeps the order when both go to one place
    _erase_progress()
    print(line, file=sys.stderr)


class _Line:
    is_shown = False


def _erase_progress() -> None:
    if _Line.is_shown:
        _Line.is_shown = False
        print(_ERASE_LINE, end="", file=sys.stderr, flush=True)


class Progress:
    """Counts events on stderr, if that is a terminal and they take a while."""

    def __init__(self, verb: str, total: int | None = None) -> None:
        self._verb, self._total = verb, total
        self._done, self._shown_at = 0, time.monotonic()
        self._is_wanted = sys.stderr.isatty()

    def count(self, items: Iterable[_T]) -> Iterable[_T]:
        """The count goes on from that of the last call."""
        return chain.from_iterable(self._steps(iter(items))) if self._is_wanted else items

    def _steps(self, items: Iterator[_T]) -> Iterator[list[_T]]:
        while step := list(islice(items, _STEP)):
            yield step
            self._done += len(step)
            if time.monotonic() - self._shown_at > _QUIET_SECONDS or self._done == 5 * _STEP:
                self._shown_at, _Line.is_shown = time.monotonic(), True
                of = f" of {self._total:,}" if self._total else ""
                line = f"{self._verb} {self._done:,}{of} events"
                print(_ERASE_LINE + line, end="", file=sys.stderr, flush=True)


def load_history(files: EventFiles, paths: list[str], tells_apart: bool = False) -> Spool:
    """With `tells_apart`, the runs of files that prove to be separate recordings are kept apart."""
    if "-" in paths and os.isatty(0):
        say("Reading events from the terminal; end them with Ctrl-D.")
    gc.freeze()  # Otherwise each full collection would walk all the modules again.
    events, progress = Spool(), Progress("read")
    namespaces = [events.extend(progress.count(files.read([path]))) for path in paths]
    _erase_progress()
    files.remove_unordered(events)
    # The engine leaves few cycles. They matter only where one holds a namespace that is done with.
    gc.set_threshold(5000 if len(events.namespaces) > 1 else 1_000_000, 5000, 10)
    if tells_apart and len(paths) > 1:
        return _told_apart(events, first_of_each_group(namespaces))
    return events


def leave_to_the_exit(*objects: object) -> None:
    """Freeing a long history one object at a time takes a tenth of a run, and exiting none."""
    cycle: list[object] = [objects]
    cycle.append(cycle)
    gc.freeze()


def _told_apart(events: Spool, recordings: dict[str, str]) -> Spool:
    if len(set(recordings.values())) < 2 or not (name := contradiction(events, recordings)):
        return events
    say(
        f"The branch {quoted('/'.join(map(str, name)))} commits in one file and is rolled back in "
        "another, so files that share no namespace are taken as separate recordings."
    )
    return Spool(kept_apart(events, recordings))


def left_out(files: EventFiles) -> str:
    """The end of a summary line: what could not be used, if anything."""
    parts = [
        counted(files.bad_lines, "line") if files.bad_lines else "",
        counted(files.unreadable_files, "file") if files.unreadable_files else "",
    ]
    return f" Left out {' and '.join(filter(None, parts))}." if files.had_errors else ""
