"""`rollwatch check`: judge event files, with no services."""

import argparse
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from operator import attrgetter, countOf
from pathlib import Path

from monitor.cli import terminal
from monitor.cli.terminal import say
from monitor.codec.files import EventFiles
from monitor.codec.spool import Spool
from monitor.engine.engine import Engine
from monitor.engine.history import judge
from monitor.errors import UserError
from monitor.model.alert import Alert
from monitor.present.terminal import counted
from monitor.settings import add_options, load_settings

CLEAN, DAMAGE, BAD_INPUT, UNVERIFIED = 0, 1, 2, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit code: 0 clean, 1 damage, 3 unverified or empty, 2 bad input or usage."
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="JSON Lines, judged as one history; - is stdin"
    )
    terminal.add_format_option(parser)
    parser.add_argument("--html", metavar="OUT", type=Path, help="also write a report to this file")
    add_options(parser, "policy")


def run(args: argparse.Namespace) -> int:
    settings = load_settings(args)
    if args.html:
        _refuse_to_overwrite_events(args.html, args.files)
    show = terminal.alert_printer(args.format)
    files = EventFiles(say)
    events = terminal.load_history(files, args.files, tells_apart=True)
    engine = Engine(timing=settings.timing, policy=settings.policy)
    found: Counter[str] = Counter()
    now, progress = time.time(), terminal.Progress("judged", len(events))
    presences = 0

    def judge_each_namespace() -> Iterator[Alert]:
        nonlocal presences
        for history in events.histories():
            presences += countOf(map(attrgetter("op"), history), "presence")
            yield from judge(history, now, engine, progress.count)

    alerts: Iterable[Alert] = judge_each_namespace()
    if args.html:
        # First, since whoever reads standard output may leave early, as `head` does.
        _write_report(args, events, alerts := list(alerts), engine, files)
    for alert in alerts:
        found[alert.event_class] += 1
        show(alert)
    say(_summary(engine, found, files, repeats=len(events) - presences - engine.stats.events))
    terminal.leave_to_the_exit(events, engine)
    if files.had_errors:
        return BAD_INPUT
    if found["byzantine_rollback"]:
        return DAMAGE
    return UNVERIFIED if found["unverified_rollback"] or not engine.stats.events else CLEAN


def _summary(engine: Engine, found: Counter[str], files: EventFiles, repeats: int) -> str:
    stats = engine.stats
    totals = [
        counted(found[name], noun)
        for name, noun in (
            ("byzantine_rollback", "Byzantine rollback"),
            ("unverified_rollback", "unverified rollback"),
            ("hazard", "hazard"),
        )
        if found[name]
    ]
    verdict = ", ".join(totals) or ("no alerts" if stats.events else "nothing to verify")
    line = f"Judged {counted(stats.events, 'event')} and "
    line += f"{counted(stats.branches, 'branch', 'branches')}: {verdict}."
    if stats.muted:
        line += f" Muted {', '.join(f'{n:,} {rule}' for rule, n in sorted(stats.muted.items()))}."
    if repeats:
        line += f" Dropped {counted(repeats, 'repeated event')}."
    return line + terminal.left_out(files)


def _refuse_to_overwrite_events(report: Path, paths: list[str]) -> None:
    """`--html *.jsonl` takes the first file for OUT, and the events may be the only copy."""
    is_input = report.exists() and any(Path(p).exists() and report.samefile(p) for p in paths)
    if is_input or report.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        raise UserError(f"--html takes the report's name, and {report} looks like an event file")


def _write_report(
    args: argparse.Namespace,
    events: Spool,
    alerts: list[Alert],
    engine: Engine,
    files: EventFiles,
) -> None:
    from monitor.present.html.report import render_report
    from monitor.trace.spread import trace_spool

    traces = []
    if any(alert.event_class == "byzantine_rollback" for alert in alerts):
        found = trace_spool(events, engine.timing, engine.policy, time.time(), files.had_errors)
        traces = [result for _, result in found]
    source = ", ".join("standard input" if path == "-" else path for path in args.files)
    page = render_report(
        alerts,
        source=source,
        events=engine.stats.events,
        branches=engine.stats.branches,
        bad_lines=files.bad_lines + files.unreadable_files,
        muted=engine.stats.muted,
        traces=traces,
    )
    try:
        args.html.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"cannot write {args.html}: {error.strerror}") from None
