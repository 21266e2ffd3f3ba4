"""Incidents as the pages and the API see them: alerts, what people did, and plans."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import NamedTuple, get_args

from monitor.errors import UserError
from monitor.incidents.log import IncidentLog
from monitor.incidents.plan import Plan, make_plan
from monitor.incidents.state import (
    Change,
    Standing,
    State,
    change_id,
    check_words,
    new_change,
    standing,
)
from monitor.server.console.search import Filter, Select
from monitor.server.console.store import AlertStore, DroppedAlerts, StoredAlert
from monitor.server.console.tracing import Spread, Traces

STATE_CHOICES: dict[str, tuple[State, ...]] = {
    "unresolved": ("open", "acknowledged"),
    **{state: (state,) for state in get_args(State)},
    "all": get_args(State),
}


class HasChanged(ValueError):
    """What someone acted on is no longer as they saw it."""


def status_for(error: Exception | None) -> int:
    """The HTTP status for a change that failed with this error."""
    if error is None:
        return 200
    return 503 if isinstance(error, UserError) else 409 if isinstance(error, HasChanged) else 400


@dataclass(frozen=True)
class IncidentView:
    id: str
    alerts: list[StoredAlert]  # oldest first, and at least one
    dropped: DroppedAlerts | None
    changes: list[Change]
    spread: Spread

    @property
    def standing(self) -> Standing:
        return standing(self.changes, self.alerts)

    @cached_property
    def plan(self) -> Plan:
        lost = self.dropped.retry if self.dropped else "safe"
        is_stale = self.spread.problem is not None
        return make_plan(self.alerts, self.spread.trace, lost=lost, is_stale=is_stale)

    @property
    def last_change(self) -> str:
        return self.changes[-1].id if self.changes else ""


class Snapshot(NamedTuple):
    """A moment of the list. It names an alert, so it means the same on every replica."""

    alert: str = ""  # the last that had arrived
    at: float = math.inf


class Matches(NamedTuple):
    snapshot: Snapshot
    arrival: float  # of the snapshot's alert
    select: Select
    listed: list[str]  # as of the snapshot, by their latest matching alert
    in_these_states: int  # of all that matched then, by the states that they have now
    in_other_states: int
    new: int  # since the snapshot
    updated: int


class Batch(NamedTuple):
    """All that match a search, and that a change to them all would change."""

    state: State
    snapshot: Snapshot
    arrival: float
    incidents: list[IncidentView]


class IncidentDesk:
    def __init__(self, store: AlertStore, log: IncidentLog, traces: Traces) -> None:
        self.store = store
        self.log = log
        self.traces = traces
        self._changing = Lock()

    def get(self, incident: str) -> IncidentView | None:
        alerts, dropped = self.store.incident(incident)
        if not alerts:
            return None
        changes = self.log.changes(incident)
        return IncidentView(incident, alerts, dropped, changes, self.traces.known(incident))

    def look_at(self, incident: str) -> IncidentView | None:
        """As `get`, but it also asks for the incident's trace to be brought up to date."""
        if view := self.get(incident):
            self.traces.look(incident, view.alerts)
        return view

    def search(self, wanted: Filter, states: Sequence[State], snapshot: Snapshot) -> Matches:
        """With a snapshot that is unknown, or that lists nothing, a new one is taken."""
        found = self._search(wanted, states, snapshot)
        is_spent = not found.listed and found.snapshot == snapshot
        return self._search(wanted, states, Snapshot()) if is_spent else found

    def _search(self, wanted: Filter, states: Sequence[State], snapshot: Snapshot) -> Matches:
        last = self.store.get(snapshot.alert)
        if last is None:
            last = self.store.latest
            snapshot = Snapshot(last.id if last else "", time.time())
        arrival = last.arrival if last else 0
        everything = self.store.newest_first()
        select = wanted.among(everything)
        alerts = select(everything)
        then = dict.fromkeys([each.incident for each in alerts if each.arrival <= arrival])
        changed = self.log.changed & then.keys()  # All other incidents are open, and always were.
        was = {each: self._state(each, arrival, snapshot.at) for each in changed}
        listed = [each for each in then if was.get(each, "open") in states]
        now = sum(self._state(each) in states for each in changed)
        now += len(then) - len(changed) if "open" in states else 0
        since = {each.incident for each in alerts if each.arrival > arrival}
        since = {each for each in since if self._state(each) in states}
        new = len(since.difference(listed)) if since else 0
        return Matches(
            snapshot, arrival, select, listed, now, len(then) - now, new, len(since) - new
        )

    def _state(self, incident: str, arrival: float = math.inf, at: float = math.inf) -> State:
        if not (changes := self.log.changes(incident)):
            return "open"
        alerts = (each for each in self.store.incident(incident)[0] if each.arrival <= arrival)
        return standing([change for change in changes if change.at <= at], alerts).state

    def change(
        self,
        incident: IncidentView,
        state: State,
        by: str,
        note: str,
        accept: list[tuple[str, str]],
        last_seen: str | None = None,
        last_change: str | None = None,
    ) -> None:
        """Blocks. Alerts that came after `last_seen` stay news, and can reopen the incident. With
        `last_change`, it is refused if another has been made since, and made only once.

        Raises ValueError for what was asked, and UserError for Kafka.
        """
        check_words(by, note)
        last = self.store.get(last_seen) if last_seen else None
        if last_seen and (last is None or last.incident != incident.id):
            raise HasChanged("the incident's alerts are no longer those that you saw; look again")
        if accept and state != "resolved":
            raise ValueError("leftovers can only be accepted when resolving")
        with self._changing:
            if last_change is not None:
                changes = self.log.changes(incident.id)
                if changes and changes[-1].id == change_id(
                    incident.id, state, by, note, last_change
                ):
                    return
                if changes and changes[-1].id != last_change:
                    raise HasChanged(_overtaken_by(changes[-1]))
            if accept:
                self.traces.accept(incident.id, incident.alerts, accept, by)
            arrival = last.arrival if last else math.inf
            self.log.record(_change(incident, state, by, note, arrival, accept, last_change))

    def batch(
        self, wanted: Filter, states: Sequence[State], state: State, as_of: Snapshot
    ) -> Batch:
        """Raises HasChanged if the snapshot is unknown, since a new one could hold more."""
        found = self._search(wanted, states, as_of)
        if as_of.alert and found.snapshot != as_of:
            raise HasChanged("the list is no longer the one that you saw; look again")
        unchanged = ("resolved", state)
        incidents = filter(None, map(self.get, found.listed))
        left = [each for each in incidents if self._state(each.id, found.arrival) not in unchanged]
        return Batch(state, found.snapshot, found.arrival, left)

    def change_all(
        self,
        wanted: Filter,
        states: Sequence[State],
        state: State,
        as_of: Snapshot,
        by: str,
        note: str,
    ) -> Batch:
        """Blocks, and raises as `change` does. Alerts that came after the snapshot stay news."""
        check_words(by, note)
        with self._changing:
            batch = self.batch(wanted, states, state, as_of)
            self.log.record(
                *(
                    _change(each, state, by, note, batch.arrival, [], each.last_change)
                    for each in batch.incidents
                )
            )
        return batch


def _change(
    incident: IncidentView,
    state: State,
    by: str,
    note: str,
    arrival: float,
    accepted: list[tuple[str, str]],
    after: str | None,
) -> Change:
    return new_change(
        incident.id,
        state,
        [each for each in incident.alerts if each.arrival <= arrival],
        at=time.time(),
        by=by,
        note=note,
        since=incident.dropped.until if incident.dropped else 0.0,
        accepted=accepted,
        after=after,
    )


def _overtaken_by(change: Change) -> str:
    verb = "reopened" if change.state == "open" else change.state
    return f"it has changed since you opened this form: {change.by} {verb} it"
