"""The changes to incidents, kept in Kafka so that every server and relay agrees.

They share the topic of the relay's page log, under a key of their own. So they need no topic or
permission beyond those that paging needs.
"""

import logging
from threading import Condition, Event, Thread
from typing import Self

import msgspec
from confluent_kafka import Message

from monitor.errors import UserError
from monitor.incidents.state import Change
from monitor.incidents.writing import Record, write_records
from monitor.settings import Settings
from monitor.transport.topic_reader import TopicTail

log = logging.getLogger(__name__)

CHANGE_KEY = b"incident"
_POLL_SECONDS = 0.03  # a command waits this long for the thread to end
_RETRY_PAUSE = 2.0
_YEAR_9999 = 253370764800


def change_in(message: Message) -> Change | None:
    """None for a record of the page log's own, and for one that cannot be read."""
    if message.key() != CHANGE_KEY:
        return None
    try:
        change = msgspec.json.decode(message.value() or b"", type=Change)
        if 0 <= change.at < _YEAR_9999:
            return change
    except ValueError:
        pass
    log.warning("offset %s of %s is unreadable", message.offset(), message.topic())
    return None


class IncidentLog:
    """In memory. Threads may share one."""

    problem: str | None = None  # why the states may be stale
    caught_up = True

    def __init__(self) -> None:
        self._changes: dict[str, list[Change]] = {}
        self._news = Condition()

    @property
    def changed(self) -> set[str]:
        """The incidents that have any change."""
        return set(self._changes)

    def changes(self, incident: str) -> list[Change]:
        """Oldest first."""
        return list(self._changes.get(incident, ()))

    def record(self, *changes: Change) -> None:
        """Blocks until `changes` shows them all. Raises UserError for Kafka."""
        for change in changes:
            self._take(change)

    def _has(self, change: Change) -> bool:
        return any(each.id == change.id for each in self._changes.get(change.incident, ()))

    def _take(self, change: Change) -> None:
        with self._news:
            if not self._has(change):  # two servers can each record half of a double click
                self._changes.setdefault(change.incident, []).append(change)
            self._news.notify_all()


class KafkaIncidentLog(IncidentLog):
    """Follows the topic from a thread of its own while it is entered, and recovers by itself."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.caught_up = False
        self._settings = settings
        self._stop = Event()
        self._thread = Thread(target=self._run, name="incident-log", daemon=True)

    def wait_until_read(self) -> None:
        """Raises UserError if it cannot be."""
        with self._news:
            self._news.wait_for(lambda: self.caught_up or self.problem)
        if self.problem:
            raise UserError(self.problem)

    def record(self, *changes: Change) -> None:
        self.wait_until_read()
        settings = self._settings
        records = [Record(CHANGE_KEY, msgspec.json.encode(each), partition=0) for each in changes]
        write_records(settings, settings.page_log_topic, records, may_repeat=True)
        with self._news:  # they are read in the order in which they were written
            self._news.wait_for(
                lambda: all(map(self._has, changes[-1:])), 3 * settings.connect_timeout
            )

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                with TopicTail(self._settings, self._settings.page_log_topic, True) as reader:
                    self._follow(reader)
            except Exception as error:
                self._report(self._settings.redact(error) or type(error).__name__, False)
                self._stop.wait(_RETRY_PAUSE)

    def _follow(self, reader: TopicTail) -> None:
        # What was known stays on show until the topic has been read anew.
        fresh = IncidentLog()
        while not self._stop.is_set():
            for change in filter(None, map(change_in, reader.records(_POLL_SECONDS))):
                fresh._take(change)
            if reader.caught_up:
                self._changes = fresh._changes
            self._report(reader.problem, reader.caught_up)

    def _report(self, problem: str | None, caught_up: bool) -> None:
        with self._news:
            self.problem, self.caught_up = problem, caught_up
            self._news.notify_all()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(self._settings.connect_timeout)
