"""`rollwatch demo`: run a small fleet with rollback bugs, and show the alerts."""

import argparse
import shutil
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from textwrap import fill, indent

from monitor.cli import terminal
from monitor.cli.terminal import say
from monitor.demo.fleet import RUNS_IN_A_ROUND, Outcome, run_fleet
from monitor.engine.verdicts.catalog import RULES
from monitor.model.event import Event
from monitor.present.terminal import counted, format_alert
from monitor.settings import Settings, add_options, load_settings

_WATCHABLE_PACE = 0.08
_ENDLESS_PACE = 1.0
_GREEN, _RED, _BOLD, _DIM = "32", "1;31", "1", "2"
_OPENING = (
    "AI agents share a shop's code, prices, cache, mail and payments. Each run tries its "
    "branches, keeps one and rolls the rest back. Every rollback reports success. Some only look "
    "clean."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With Kafka set, the events go to the real pipeline too, labelled demo=true."
    parser.add_argument("--web", action="store_true", help="show the alerts in the console too")
    parser.add_argument("--evidence", action="store_true", help="print each alert with its proof")
    parser.add_argument(
        "--forever", action="store_true", help="after the first round, go on at a run a second"
    )
    terminal.add_format_option(parser)
    topic = ("events_topic", "partitions", "replication", "connect_timeout")
    add_options(parser, "kafka", *topic, "serve_listen", "token")


def run(args: argparse.Namespace) -> int:
    settings = load_settings(args)
    if args.web:
        _serve(args, settings)
    else:
        # As a container's first process, it would otherwise ignore SIGTERM.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0 if args.forever else 143))
        deque(_perform(args, settings), maxlen=0)
        if args.format == "text":
            say("See each one as a timeline: rollwatch demo --web")
    return 0


def _serve(args: argparse.Namespace, settings: Settings) -> None:
    import asyncio

    from monitor.demo.console import DemoConsole
    from monitor.server.access import check_exposure

    check_exposure(settings.serve_listen, settings.token)
    asyncio.run(DemoConsole(settings, say).show(_perform(args, settings)))


def _perform(args: argparse.Namespace, settings: Settings) -> Iterator[Outcome]:
    """Each run, once it has been published and shown."""
    outcomes = _paced(run_fleet(args.forever))
    with ExitStack() as stack:
        if settings.kafka:
            from monitor.transport.producer import EventProducer

            producer = stack.enter_context(EventProducer(settings))
        show = terminal.alert_printer(args.format)
        narrator = None
        if args.format == "text":
            narrator = Narrator(terminal.wants_colour(), args.evidence)
            narrator.open()
        for outcome in outcomes:
            if settings.kafka:
                producer.publish(_with_farewells(outcome.events))
            if narrator:
                narrator.tell(outcome)
            else:
                for alert in outcome.alerts:
                    show(alert)
                sys.stdout.flush()
            yield outcome
    if narrator:
        narrator.close()
    if settings.kafka:
        say(
            f"Kafka acknowledged every event, in {settings.events_topic}. "
            "For a worker's verdicts: rollwatch alerts --from-start"
        )
    elif not args.web:
        say("It was judged here, and nothing was sent to a monitor. For that, set ROLLWATCH_KAFKA.")


def _with_farewells(events: list[Event]) -> list[Event]:
    """Says goodbye after each run, so that a demo which has exited is never listed as reporting."""
    last = {(event.namespace, event.source): event.seq for event in events}
    ends = (Event(n, "presence", seq=seq, source=s, status="end") for (n, s), seq in last.items())
    return [*events, *ends]


def _paced(outcomes: Iterator[Outcome]) -> Iterator[Outcome]:
    for number, outcome in enumerate(outcomes):
        if number >= RUNS_IN_A_ROUND:
            time.sleep(_ENDLESS_PACE)
        elif sys.stdout.isatty():
            time.sleep(_WATCHABLE_PACE)
        yield outcome


class Narrator:
    """A tick for each clean run, and a few lines for each alert."""

    def __init__(self, colour: bool, evidence: bool) -> None:
        self._colour = colour
        self._evidence = evidence
        self._width = min(shutil.get_terminal_size((100, 24)).columns, 100)
        self._ticks = self._runs = self._events = self._alerts = self._flagged = 0

    def open(self) -> None:
        print(fill(_OPENING, self._width), end="\n\n", flush=True)

    def tell(self, outcome: Outcome) -> None:
        self._runs += 1
        self._events += len(outcome.events)
        self._alerts += len(outcome.alerts)
        if not outcome.alerts and not outcome.harm:
            self._ticks += 1
            print(self._paint(_GREEN, "✓"), end=" ", flush=True)
            return
        self._flagged += 1
        self._end_ticks()
        for alert in outcome.alerts:
            if self._evidence:
                print(format_alert(alert, self._colour))
                continue
            title = self._paint(_RED, f"✗ {RULES[alert.rule].title}")
            print(title, self._paint(_DIM, f"({alert.rule})"))
            print(self._indented(alert.summary))
        if outcome.harm:
            print(self._paint(_BOLD, self._indented(f"The harm: {outcome.harm}")))
        print(flush=True)

    def close(self) -> None:
        self._end_ticks()
        clean = self._runs - self._flagged
        print(
            f"{counted(self._runs, 'run')}, {counted(self._events, 'event')}: {clean} runs were "
            f"clean, and {self._flagged} raised {counted(self._alerts, 'alert')}.",
            flush=True,
        )

    def _end_ticks(self) -> None:
        if self._ticks:
            print(self._paint(_DIM, counted(self._ticks, "clean run")), end="\n\n")
        self._ticks = 0

    def _indented(self, text: str) -> str:
        return indent(fill(text, self._width - 2, break_on_hyphens=False), "  ")

    def _paint(self, code: str, text: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self._colour else text
