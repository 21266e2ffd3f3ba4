"""`rollwatch trace`: follow an incident's damage, in a recording or in Kafka."""

import argparse
import io
import sys
import time

from monitor.cli import terminal
from monitor.cli.check import BAD_INPUT, UNVERIFIED
from monitor.cli.terminal import say
from monitor.codec.files import EventFiles
from monitor.codec.jsonl import to_json
from monitor.config.values import positive_integer
from monitor.errors import UserError
from monitor.incidents.plan import Plan, make_plan
from monitor.incidents.plan_json import trace_to_dict
from monitor.model.text import quoted
from monitor.present.formats.common import rfc3339
from monitor.present.plan import checklist
from monitor.present.terminal import counted
from monitor.settings import Settings, add_options, load_settings
from monitor.trace.result import Trace
from monitor.trace.spread import trace_spool

MAX_EVENTS = 1_000_000
_FOLLOW_INTERVAL = 5.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="*", metavar="FILE", help="JSON Lines, traced as one history; - is stdin"
    )
    parser.add_argument(
        "--incident", metavar="ID", type=str.strip, help="this one alone; with no FILE, in Kafka"
    )
    parser.add_argument(
        "--follow", action="store_true", help="go on reading Kafka, and print each change"
    )
    parser.add_argument(
        "--max-events",
        metavar="N",
        type=positive,
        default=MAX_EVENTS,
        help=f"from Kafka, keep at most so many in memory (default: {MAX_EVENTS:,})",
    )
    add_format_option(parser)
    add_options(parser, "kafka", "events_topic", "alerts_topic", "connect_timeout", "policy")


def positive(text: str) -> int:
    try:
        return positive_integer(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_format_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=("text", "json"),
        default="text",
        type=str.lower,
        help="text for people (the default), or one incident a line",
    )


def prepare_stdout(format_name: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = sys.stdout.encoding if format_name == "text" else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="replace")


def run(args: argparse.Namespace) -> int:
    settings = load_settings(args)
    prepare_stdout(args.format)
    if args.files and args.follow:
        raise UserError("--follow is for Kafka: give --incident and no FILE")
    if args.files:
        return _trace_files(args, settings)
    if not args.incident:
        raise UserError("give event files, or --incident ID to read Kafka")
    return _trace_kafka(args, settings)


def _trace_files(args: argparse.Namespace, settings: Settings) -> int:
    files = EventFiles(say)
    events = terminal.load_history(files, args.files, tells_apart=True)
    traces = trace_spool(
        events,
        settings.timing,
        settings.policy,
        time.time(),
        files.had_errors,
        terminal.leave_to_the_exit,
    )
    if args.incident and not (traces := [t for t in traces if t[1].incident == args.incident]):
        raise UserError(f"these events have no incident {quoted(args.incident)}")
    for alerts, result in traces:
        _show(make_plan(alerts, result), args.format)
    summary = f"Traced {counted(len(traces), 'incident')} through {counted(len(events), 'event')}."
    say(summary + terminal.left_out(files))
    terminal.leave_to_the_exit(events, traces)
    return BAD_INPUT if files.had_errors else 0 if events else UNVERIFIED


def _trace_kafka(args: argparse.Namespace, settings: Settings) -> int:
    # A recording needs no Kafka client.
    from monitor.incidents.alerts import alerts_of
    from monitor.trace.kafka import Tracer

    tracer, shown = Tracer(settings, args.max_events), None
    while True:
        alerts = alerts_of(settings, args.incident)
        result = tracer.trace(alerts, ReadingProgress())
        if shown != (shown := (result.branches, result.keys, result.missing)):
            _show(make_plan(alerts, result), args.format)
            say(looked(result))
        if not args.follow:
            return 0
        time.sleep(_FOLLOW_INTERVAL)


def _show(plan: Plan, format_name: str) -> None:
    print(to_json(trace_to_dict(plan)) if format_name == "json" else checklist(plan))


def looked(result: Trace) -> str:
    start, end = (rfc3339(moment or 0) for moment in (result.looked_from, result.looked_until))
    return f"Looked from {start} to {end}, and followed {counted(result.events, 'event')}."


class ReadingProgress:
    """A line every few seconds, so that it suits a log as well as a terminal."""

    def __init__(self) -> None:
        self._due = time.monotonic() + 2

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + 2
            say(f"Read {done:,} of {counted(total, 'record')}.")
