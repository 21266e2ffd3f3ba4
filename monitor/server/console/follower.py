"""Follows the incidents that have something unrepaired, whether or not anyone is looking."""

import logging
import time
from collections.abc import Callable
from threading import Event, Thread
from typing import Self

from monitor.errors import UserError
from monitor.incidents.plan import make_plan
from monitor.incidents.state import is_proven
from monitor.incidents.worse_news import worse_news
from monitor.model.alert import Alert
from monitor.server.console.desk import IncidentDesk, IncidentView
from monitor.server.console.tracing import MAX_EVENTS, Spread, explain
from monitor.trace.result import Trace

MAX_INCIDENTS = 5000  # those with the latest alerts
MAX_AGE = 7 * 86400.0  # since an incident's last alert; Kafka keeps events no longer by default
_MAX_TOTAL_EVENTS = 2 * MAX_EVENTS
_REST = 9  # times a round's CPU time, unless an alert comes; ingest shares this process
_TICK = 0.1
_log = logging.getLogger(__name__)


class Follower:
    """Works in rounds, from a thread of its own while it is entered.

    It waits for `is_caught_up`, or it would announce again what was dealt with before a restart.
    """

    def __init__(self, desk: IncidentDesk, is_caught_up: Callable[[], bool] = lambda: True) -> None:
        self._is_caught_up = is_caught_up
        self._desk = desk
        self._source = desk.traces.source
        self._update = self._source.tracer(_MAX_TOTAL_EVENTS)
        self._given_up: dict[str, int] = {}  # by incident, how many alerts it had then
        self._stop = Event()
        self._thread = Thread(target=self._run, name="follower", daemon=True)

    def _run(self) -> None:
        store = self._desk.store
        while not self._is_caught_up() and not self._stop.wait(_TICK):
            pass
        while not self._stop.is_set():
            latest, start = store.latest, time.thread_time()
            try:
                self._round()
            except Exception:
                _log.exception("cannot follow incidents")
            spent = time.thread_time() - start
            due = time.monotonic() + max(self._source.pause, _REST * spent)
            self._stop.wait(max(spent, self._source.pause / 3))
            while store.latest is latest and time.monotonic() < due and not self._stop.wait(_TICK):
                pass

    def _round(self) -> None:
        traces, start = self._desk.traces, time.monotonic()
        recent = self._desk.store.recent_incidents(MAX_INCIDENTS, time.time() - MAX_AGE)
        spreads = {name: traces.followed[name] for name in recent if name in traces.followed}
        self._given_up = {name: count for name, count in self._given_up.items() if name in spreads}
        due = [each for each in map(self._desk.get, recent) if each and self._is_due(each)]
        alerts = {each.id: [stored.alert for stored in each.alerts] for each in due}
        if not due:
            # A new tracer frees the old one's events.
            self._update = self._source.tracer(_MAX_TOTAL_EVENTS)
        problem = None
        try:
            results = self._update(alerts, self._check_for_stop) if due else {}
        except Exception as error:
            problem = explain(error)
            spreads |= {each.id: Spread(each.spread.trace, problem, start) for each in due}
        else:
            spreads |= {name: Spread(trace, None, start) for name, trace in results.items()}
            try:
                self._announce(due, alerts, results)
            except UserError as error:
                problem = str(error)
            else:
                self._give_up([each for each in due if results[each.id].is_cut])
        if problem and problem != traces.following_problem and not self._stop.is_set():
            _log.warning("cannot follow incidents: %s", problem)
        traces.followed, traces.following_problem = spreads, problem
        traces.given_up = frozenset(self._given_up)

    def _is_due(self, incident: IncidentView) -> bool:
        if self._given_up.get(incident.id) == len(incident.alerts):
            return False
        self._given_up.pop(incident.id, None)
        if not any(map(is_proven, incident.alerts)):
            return False
        # The follower goes by its own last trace, since one that a page asked for has not been
        # announced.
        spread = self._desk.traces.followed.get(incident.id, Spread())
        if incident.spread.tried_at > spread.tried_at:
            # The page's trace is on show, and may have read less although it began later.
            return True
        plan = make_plan(incident.alerts, spread.trace, is_stale=spread.problem is not None)
        return not plan.is_traced or any(step.left for step in plan.steps.values())

    def _announce(
        self, due: list[IncidentView], alerts: dict[str, list[Alert]], results: dict[str, Trace]
    ) -> None:
        news, now = [], time.time()
        for incident in due:
            plan = make_plan(incident.alerts, results[incident.id])
            changes = self._desk.log.changes(incident.id)
            seen = {alert_id for change in changes for alert_id in change.alert_ids}
            news += [a for a in worse_news(plan, alerts[incident.id], now) if a.id not in seen]
        if news:
            self._source.publish(news)
        for alert in news:
            self._desk.store.add(alert)

    def _give_up(self, cut: list[IncidentView]) -> None:
        """Stops following the older half, which may leave room for the rest. Their plans say so."""
        older = cut[len(cut) // 2 :]
        for incident in older:
            self._given_up[incident.id] = len(self._desk.store.incident(incident.id)[0])
        if older:
            _log.warning("past the limits, and no longer followed: %d incidents", len(older))

    def _check_for_stop(self, read: int, total: int) -> None:
        if self._stop.is_set():
            raise UserError("the server is stopping")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join(self._source.pause)
