"""`rollwatch send`: publish event files to Kafka."""

import argparse
from collections.abc import Iterator
from itertools import chain
from queue import Queue
from threading import Thread

from monitor.cli import terminal
from monitor.cli.terminal import say
from monitor.codec.files import EventFiles
from monitor.engine.history import in_order
from monitor.model.event import Event
from monitor.present.terminal import counted
from monitor.settings import add_options, load_settings
from monitor.transport.producer import EventProducer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit code: 0 if Kafka acknowledged every line's event, otherwise 2."
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="JSON Lines or an array, sent as one history; - is stdin",
    )
    parser.add_argument(
        "--follow",
        action="store_true",
        help="send lines as they come, for a pipe that stays open, rather than read all and sort",
    )
    add_options(parser, "kafka", "events_topic", "partitions", "replication", "connect_timeout")


def run(args: argparse.Namespace) -> int:
    settings = load_settings(args)
    files = EventFiles(say, is_live=args.follow)
    with EventProducer(settings) as producer:
        if args.follow:
            sent = sum(map(producer.publish, _as_they_come(files.read(args.files))))
        else:
            # By `seq`, so that a long file outruns no reorder wait.
            events = terminal.load_history(files, args.files)
            ordered = chain.from_iterable(map(in_order, events.histories()))
            sent = producer.publish(terminal.Progress("sent", len(events)).count(ordered))
    say(f"Sent {counted(sent, 'event')} to {settings.events_topic}.{terminal.left_out(files)}")
    return 2 if files.had_errors else 0


def _as_they_come(events: Iterator[Event]) -> Iterator[list[Event]]:
    """Whatever has been read while the last batch was being acknowledged."""
    waiting: Queue[Event | BaseException] = Queue(maxsize=10_000)

    def read() -> None:
        try:
            while True:
                waiting.put(next(events))
        except BaseException as ending:
            waiting.put(ending)

    Thread(target=read, daemon=True).start()
    while True:
        items = [waiting.get(), *(waiting.get() for _ in range(waiting.qsize()))]
        yield [item for item in items if isinstance(item, Event)]
        if isinstance(items[-1], StopIteration):
            return
        if isinstance(items[-1], BaseException):
            raise items[-1]
