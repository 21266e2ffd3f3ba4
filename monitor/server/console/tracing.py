"""The traces that the server knows. They are made in the background, so that no page waits."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Lock
from typing import NamedTuple, Protocol, Self

from monitor.errors import UserError
from monitor.incidents.accept import accept_leftovers, acceptances
from monitor.incidents.alerts import publish_alerts
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.server.console.store import StoredAlert
from monitor.settings import Settings
from monitor.trace.flows import judge_flows
from monitor.trace.kafka import Incidents, Progress, Tracer
from monitor.trace.result import Trace
from monitor.trace.spread import Scene

MAX_EVENTS = (
    200_000  # of one namespace, and in all the traces that rest; ingest shares this process
)
_RESULTS_KEPT = 32
_MAX_RECORDED = 100_000
_log = logging.getLogger(__name__)

Update = Callable[[Incidents, Progress], dict[str, Trace]]


class EventSource(Protocol):
    pause: float  # the least time between two traces of an incident

    def tracer(self, max_total: int) -> Update:
        """Each call of the result blocks, goes on from the last, and raises UserError."""

    def accept(self, found: Trace, keys: list[tuple[str, str]], by: str) -> None: ...

    def publish(self, alerts: list[Alert]) -> None: ...


class KafkaEvents:
    pause = 3.0

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def tracer(self, max_total: int) -> Update:
        return Tracer(self._settings, MAX_EVENTS, max_total).update

    def accept(self, found: Trace, keys: list[tuple[str, str]], by: str) -> None:
        accept_leftovers(self._settings, found, keys, by)

    def publish(self, alerts: list[Alert]) -> None:
        publish_alerts(self._settings, alerts)


class RecordedEvents:
    """The latest events of a fleet that runs in this process."""

    pause = 0.5

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=_MAX_RECORDED)

    def tracer(self, max_total: int) -> Update:
        return self._update

    def _update(self, incidents: Incidents, progress: Progress) -> dict[str, Trace]:
        scene = Scene(judge_flows(list(self.events), 0.0, None, None), None, 0.0)
        return {name: scene.trace_known(alerts) for name, alerts in incidents.items()}

    def accept(self, found: Trace, keys: list[tuple[str, str]], by: str) -> None:
        self.events.extend(acceptances(found, keys, by))

    def publish(self, alerts: list[Alert]) -> None:
        """Does nothing, since this process is the only reader of its alerts."""


class Spread(NamedTuple):
    """What is known of an incident's spread."""

    trace: Trace | None = None  # the last that was finished
    problem: str | None = None  # why the last try failed
    tried_at: float = 0.0  # when that try began
    progress: tuple[int, int] = (0, 0)  # of a first trace: records read, and to read
    is_given_up: bool = False  # it is past the follower's limits


@dataclass
class _Job:
    spread: Spread = field(default_factory=Spread)
    is_running: bool = False
    due: float = 0.0
    update: Update | None = None
    turn: Lock = field(default_factory=Lock)


def explain(error: Exception) -> str:
    """Why a trace failed, for a page."""
    if isinstance(error, UserError):
        return str(error)
    _log.error("cannot trace an incident", exc_info=error)
    return "the trace failed, and the server's log says why"


class Traces:
    """An incident that someone is looking at is traced by itself. The follower adds all others."""

    def __init__(self, source: EventSource) -> None:
        self.source = source
        # The follower keeps these three up to date.
        self.followed: Mapping[str, Spread] = {}
        self.given_up: frozenset[str] = frozenset()
        self.following_problem: str | None = None
        self._jobs: dict[str, _Job] = {}  # the last that was looked at comes last
        self._lock = Lock()
        self._threads = ThreadPoolExecutor(2, "trace")
        self._is_closed = False

    def known(self, incident: str) -> Spread:
        own = job.spread if (job := self._jobs.get(incident)) else Spread()
        shared = self.followed.get(incident, Spread())
        # The follower shares its limits among many incidents, and so can see less of each.
        sees_less = shared.trace and shared.trace.is_cut and own.trace and not own.trace.is_cut
        spread = shared if shared.tried_at > own.tried_at and not sees_less else own
        return spread._replace(is_given_up=True) if incident in self.given_up else spread

    def look(self, incident: str, alerts: Sequence[StoredAlert]) -> None:
        """Asks for the incident's trace to be brought up to date in the background."""
        with self._lock:
            job = self._job(incident)
            if not job.is_running and time.monotonic() >= job.due:
                job.is_running = True
                self._threads.submit(self._refresh, job, incident, alerts)

    def accept(
        self, incident: str, alerts: Sequence[StoredAlert], keys: list[tuple[str, str]], by: str
    ) -> None:
        """Blocks. It traces first, since a key may have been repaired a moment ago."""
        with self._lock:
            job = self._job(incident)
        self.source.accept(self._trace(job, incident, alerts), keys, by)
        job.due = 0.0

    def _job(self, incident: str) -> _Job:
        job = self._jobs.pop(incident, None) or _Job()
        self._jobs[incident] = job
        held = 0
        for each in reversed(self._jobs.values()):
            held += each.spread.trace.events if each.spread.trace and each.update else 0
            if held > MAX_EVENTS and each is not job:
                each.update = None  # This also frees the events that it had read.
        if len(self._jobs) > _RESULTS_KEPT:
            del self._jobs[next(iter(self._jobs))]
        return job

    def _refresh(self, job: _Job, incident: str, alerts: Sequence[StoredAlert]) -> None:
        start = time.monotonic()
        try:
            with self._lock:
                is_wanted = self._jobs.get(incident) is job
            if is_wanted:
                self._trace(job, incident, alerts)
        except Exception as error:
            job.spread = Spread(self.known(incident).trace, explain(error), start)
        # A slow trace rests for longer, so that an open tab cannot take a whole core.
        job.due = time.monotonic() + max(self.source.pause, time.monotonic() - start)
        job.is_running = False

    def _trace(self, job: _Job, incident: str, alerts: Sequence[StoredAlert]) -> Trace:
        def progress(read: int, total: int) -> None:
            if self._is_closed:
                raise UserError("the server is stopping")
            job.spread = job.spread._replace(progress=(read, total))

        with job.turn:
            start = time.monotonic()
            update = job.update = job.update or self.source.tracer(MAX_EVENTS)
            found = update({incident: [each.alert for each in alerts]}, progress)[incident]
            job.spread = Spread(found, None, start)
            return found

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._threads.shutdown(cancel_futures=True)
