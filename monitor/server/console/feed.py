"""Fills the console from Kafka, and knows whether its "no incidents" can be believed."""

import logging
import time
from threading import Event, Thread
from typing import Self

from aiohttp import web

from monitor.errors import UserError
from monitor.incidents.log import IncidentLog
from monitor.present.html.page import Status
from monitor.present.terminal import counted
from monitor.server.console.store import AlertStore
from monitor.server.console.tracing import Traces
from monitor.server.replies import problem
from monitor.settings import Settings
from monitor.transport.alert_reader import AlertReader
from monitor.transport.roster import NOBODY, Roster, read_roster
from monitor.transport.status import PipelineStatus, pipeline_status

_PERIOD_SECONDS = 3.0
_EXPIRY_SECONDS = 15.0
_RETRY_SECONDS = 2.0
_BEHIND_SECONDS = 3.0  # under steady alerts, the reader is always a moment behind
_NO_ROSTER = Roster([], problem="Kafka has not said yet")
_log = logging.getLogger(__name__)


class AlertFeed:
    """Reads from the topic's start, so a restart loses nothing that Kafka still has.

    Making one connects, and raises UserError. From then on it recovers by itself.
    """

    def __init__(self, settings: Settings, store: AlertStore) -> None:
        self._settings = settings
        self._store = store
        self._caught_up_at = -float("inf")
        self._stop = Event()
        self._thread = Thread(target=self._run, args=(self._connect(),), name="alert-feed")
        self.problem: str | None = None
        self.unreadable = 0

    @property
    def caught_up(self) -> bool:
        return self.problem is None and time.monotonic() - self._caught_up_at < _BEHIND_SECONDS

    def install(self, app: web.Application) -> None:
        app.router.add_get("/readyz", self._ready)

    async def _ready(self, request: web.Request) -> web.Response:
        # The cause names hosts, and this path needs no token.
        return problem(503, "cannot read from Kafka") if self.problem else web.Response(text="ok\n")

    def _connect(self) -> AlertReader:
        return AlertReader(self._settings, from_start=True, on_bad_record=self._skipped)

    def _skipped(self, where: str) -> None:
        _log.warning("skipped a record of the alerts topic: %s", where)

    def _run(self, reader: AlertReader | None) -> None:
        while True:
            try:
                with reader or self._connect() as connected:
                    self._follow(connected)
            except Exception as error:
                self.problem = self._settings.redact(error) or type(error).__name__
                _log.error("%s", self.problem, exc_info=not isinstance(error, UserError))
            reader = None
            if self._stop.wait(_RETRY_SECONDS):
                return

    def _follow(self, reader: AlertReader) -> None:
        while not self._stop.is_set():
            for alert in reader.poll(0.2):
                self._store.add(alert)
            self.problem = reader.problem
            self.unreadable = reader.bad_records
            if reader.caught_up:
                self._caught_up_at = time.monotonic()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()


class HealthWatch:
    """Asks about the workers and the agents from a thread, so that a page never waits for Kafka."""

    def __init__(
        self, settings: Settings, feed: AlertFeed, log: IncidentLog, traces: Traces
    ) -> None:
        self._settings = settings
        self._feed = feed
        self._log = log
        self._traces = traces
        self._workers: tuple[float, PipelineStatus | None] = (0.0, None)
        self._roster = (0.0, _NO_ROSTER)
        self._stop = Event()

    def status(self) -> Status:
        answered_at, workers = self._workers
        feed, log = self._feed, self._log
        return assess(
            workers if _is_recent(answered_at) else None,
            self.roster(),
            feed_problem=feed.problem,
            caught_up=self.is_caught_up(),
            unreadable=feed.unreadable,
            states_problem=log.problem,
            following_problem=self._traces.following_problem,
        )

    def is_caught_up(self) -> bool:
        return self._feed.caught_up and (self._log.caught_up or self._log.problem is not None)

    def roster(self) -> Roster:
        answered_at, roster = self._roster
        return roster if _is_recent(answered_at) else _NO_ROSTER

    def _run(self) -> None:
        while not self._stop.is_set():
            workers = pipeline_status(self._settings)
            self._workers = (time.monotonic(), workers)
            roster = read_roster(self._settings)
            self._roster = (time.monotonic(), roster)
            self._stop.wait(_PERIOD_SECONDS)

    def __enter__(self) -> Self:
        Thread(target=self._run, name="health", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()


def _is_recent(answered_at: float) -> bool:
    return time.monotonic() - answered_at < _EXPIRY_SECONDS


def assess(
    workers: PipelineStatus | None,
    roster: Roster,
    *,
    feed_problem: str | None = None,
    caught_up: bool = True,
    unreadable: int = 0,
    states_problem: str | None = None,
    following_problem: str | None = None,
) -> Status:
    """The status is good only if the agents, the workers and the console's readers all say so."""
    if feed_problem:
        return Status("bad", "The console cannot read alerts", _sentences([feed_problem]))
    if workers is not None and not workers.ok:
        scope = "everything" if workers.watched else "live traffic"
        return Status("bad", f"The monitor is not watching {scope}", _sentences(workers.problems))
    if workers is None:
        return Status("warn", "The monitor's health is unknown", "Kafka has not said yet.")
    if not caught_up:
        return Status("warn", "The console is catching up", "It is still reading alerts.")
    if unreadable:
        detail = f"{counted(unreadable, 'record')} of the alerts topic could not be read."
        return Status("warn", "Some alerts may be missing", f"{detail} The server's log has more.")
    if roster.nobody:
        return Status("warn", "Nobody is reporting", _sentences([NOBODY]))
    if roster.problem:
        return Status("warn", "It is not known who is reporting", _sentences([roster.problem]))
    if states_problem:
        return Status("warn", "Incidents' states may be out of date", _sentences([states_problem]))
    if following_problem:
        return Status("warn", "Incidents are not being followed", _sentences([following_problem]))
    detail = (
        f"Workers are watching {workers.watched} of {counted(workers.partitions, 'partition')}, "
        f"with {counted(roster.reporting, 'source')} reporting."
    )
    if warned := sum(bool(each.warnings) for each in roster.namespaces):
        detail += f" See who is reporting for warnings on {counted(warned, 'namespace')}."
    return Status("good", "The monitor is healthy and caught up", detail)


def _sentences(clauses: list[str]) -> str:
    return " ".join(f"{clause[:1].upper()}{clause[1:]}." for clause in clauses)
