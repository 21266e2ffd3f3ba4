"""Traces incidents over the events topic, reading only what can matter.

A namespace that the damage has reached is *followed*: its partition is read from before the
incident to the end. Nothing in one namespace says which others a branch touched, so while a harmed
branch lived, every partition is *searched* for its run. The two alternate until neither finds more.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from confluent_kafka import Message
from msgspec.structs import replace

from monitor.codec.avro import BadRecord, decode_events
from monitor.model.alert import Alert
from monitor.model.text import quoted
from monitor.settings import Settings
from monitor.trace.event_log import EventLog
from monitor.trace.flows import judge_flows
from monitor.trace.followed import FollowedNamespaces, Period, hull
from monitor.trace.result import Trace
from monitor.trace.spread import MAX_ITEMS, Scene, is_traceable, share_of
from monitor.transport.topic_reader import Offsets

_LOOKBACKS = (900.0, 7200.0, 86400.0, math.inf)  # before the first alert, tried in turn
_MARGIN = 120.0  # how far apart one branch's events can reach two partitions
_MOST_NAMES_SOUGHT = 50  # past it, decoding every record is quicker than looking for each name

Progress = Callable[[int, int], object]
Incidents = Mapping[str, Sequence[Alert]]


class Tracer:
    """Each update goes on from where the last one stopped. For one thread at a time.

    Incidents that are traced together share one reading of their namespaces. It keeps up to
    `max_events` of a namespace in memory, and `max_total` of all, which is by default the same.
    """

    def __init__(
        self,
        settings: Settings,
        max_events: int,
        max_total: int | None = None,
        finds_good_values: bool = True,
    ) -> None:
        """Saying what to put back in a key takes a search of every incident in its namespace."""
        self._settings, self._finds_good_values = settings, finds_good_values
        self._max_events, self._max_total = max_events, max_total or max_events
        self._start("")

    def _start(self, topic_id: str) -> None:
        self._topic_id = topic_id
        self._followed = FollowedNamespaces(self._max_events, self._max_total)
        self._scene: tuple[int, Scene] | None = None  # with the version that it was made of
        self._results: dict[str, Trace] = {}  # in that scene
        self._lookbacks: dict[str, int] = {}  # by incident
        self._reached: dict[str, set[str]] = {}  # by incident, the namespaces of its harmed runs
        self._searched: dict[str, Period] = {}  # by run
        self._touched: dict[str, set[str]] = {}  # by run, its namespaces
        self._latest = 0.0  # of the records that were read

    def trace(self, alerts: Sequence[Alert], progress: Progress | None = None) -> Trace:
        """Of one incident."""
        return self.update({alerts[0].incident: alerts}, progress)[alerts[0].incident]

    def update(self, incidents: Incidents, progress: Progress | None = None) -> dict[str, Trace]:
        """`progress` gets the records read and the records known to be needed, and may raise to
        cancel. What only other incidents needed is forgotten. Raises UserError."""
        self._progress: Progress = progress or (lambda done, total: None)
        self._done = self._total = 0
        now = time.time()
        with EventLog(self._settings) as log:
            if log.id != self._topic_id:
                self._start(log.id)
            self._forget_all_but(incidents)
            while True:
                self._followed.follow(log, self._wanted(incidents), partial(self._read, log))
                scene = self._judged(now)
                # A list, so that every incident has its turn.
                if any([self._look_further_back(log, scene, *each) for each in incidents.items()]):  # noqa: C419
                    continue
                results = self._traces(scene, incidents, now)
                if not self._reach_further(log, incidents, results):
                    return results

    def _since(self, incident: str, alerts: Sequence[Alert]) -> float:
        first = min(alert.detected_at for alert in alerts)
        # Whole minutes, so that incidents of one time share their questions to Kafka.
        return first - first % 60 - _LOOKBACKS[self._lookbacks.get(incident, 0)]

    def _namespaces(self, incident: str, alerts: Sequence[Alert]) -> set[str]:
        return {alert.namespace for alert in alerts} | self._reached.get(incident, set())

    def _wanted(self, incidents: Incidents) -> dict[str, float]:
        wanted: dict[str, float] = {}
        for incident, alerts in incidents.items():
            since = self._since(incident, alerts)
            for name in self._namespaces(incident, alerts):
                wanted[name] = min(since, wanted.get(name, since))
        return wanted

    def _forget_all_but(self, incidents: Incidents) -> None:
        self._lookbacks = {name: n for name, n in self._lookbacks.items() if name in incidents}
        self._reached = {name: each for name, each in self._reached.items() if name in incidents}
        wanted = self._wanted(incidents)
        for name, followed in list(self._followed.by_name.items()):
            # One that was cut may fit if it is read from a later time.
            if name not in wanted or (followed.is_cut and wanted[name] > followed.since):
                self._followed.drop(name)

    def _judged(self, now: float) -> Scene:
        if self._scene is None or self._scene[0] != self._followed.version:
            self._scene, self._results = None, {}
            timing, policy = self._settings.timing, self._settings.policy
            flows = {}
            for name, followed in self._followed.by_name.items():
                if followed.flow is None:
                    self._progress(self._done, self._total)
                    followed.flow = judge_flows(followed.events, now, timing, policy).get(name)
                if followed.flow is not None:
                    flows[name] = followed.flow
            scene = Scene(
                flows, policy, now, starts_midway=True, finds_good_values=self._finds_good_values
            )
            self._scene = self._followed.version, scene
        return self._scene[1]

    def _look_further_back(
        self, log: EventLog, scene: Scene, incident: str, alerts: Sequence[Alert]
    ) -> bool:
        """Until every alert shows again, with all that its culprit did."""
        lookback = self._lookbacks.get(incident, 0)
        is_cut = any(self._followed.by_name[alert.namespace].is_cut for alert in alerts)
        if is_cut or lookback == len(_LOOKBACKS) - 1 or _shows_cause(scene, alerts, not lookback):
            return False
        if log.offsets_at(self._since(incident, alerts)) == log.first:
            return False
        self._lookbacks[incident] = lookback + 1
        return True

    def _traces(self, scene: Scene, incidents: Incidents, now: float) -> dict[str, Trace]:
        results, room = {}, 2 * MAX_ITEMS
        for incident, alerts in incidents.items():
            result = self._results.get(incident)
            if result is None or result.alert_ids != {alert.id for alert in alerts}:
                result = scene.trace_known(alerts, share_of(room))
                self._add_gaps(result, alerts)
            results[incident] = replace(result, looked_until=now)
            room -= len(result.keys) + len(result.branches)
        self._results = dict(results)
        return results

    def _add_gaps(self, result: Trace, alerts: Sequence[Alert]) -> None:
        names = sorted(self._namespaces(result.incident, alerts))
        own = {name: self._followed.by_name[name] for name in names}
        if cut := [len(followed.events) for followed in own.values() if followed.is_cut]:
            limit = self._max_events if max(cut) >= self._max_events else self._max_total
            result.cut(f"{limit:,} events")
        holed = [name for name, followed in own.items() if followed.has_holes]
        result.missing += [
            f"Records of {quoted(name)} expired or are unreadable." for name in holed
        ]
        result.events = sum(len(followed.events) for followed in own.values())
        since = self._since(result.incident, alerts)
        earliest = min(followed.earliest for followed in own.values())
        result.looked_from = since if since > 0 else min(earliest, time.time())

    def _reach_further(
        self, log: EventLog, incidents: Incidents, results: dict[str, Trace]
    ) -> bool:
        """Notes the namespaces that harmed runs touched. Returns whether any is new."""
        periods: dict[str, Period] = {}
        for result in results.values():
            for run, period in self._sought(result):
                periods[run] = hull(periods.get(run), period)
        self._search(log, periods)
        is_new = False
        for incident, result in results.items():
            names = {name for each in result.branches for name in self._touched.get(each.run, ())}
            if not names <= self._namespaces(incident, incidents[incident]):
                is_new = True
                self._reached.setdefault(incident, set()).update(names)
                del self._results[incident]
        return is_new

    def _sought(self, result: Trace) -> Iterator[tuple[str, Period]]:
        """When each harmed branch can have touched another namespace."""
        by_name = self._followed.by_name
        for branch in result.branches:
            for name in {branch.namespace, *self._touched.get(branch.run, ())} & by_name.keys():
                if life := by_name[name].lives.get((branch.run, branch.branch)):
                    end = math.inf if branch.undecided else life[1] + _MARGIN
                    yield branch.run, (life[0] - _MARGIN, end)

    def _search(self, log: EventLog, periods: dict[str, Period]) -> None:
        self._touched = {run: self._touched.get(run, set()) for run in periods}
        self._searched = {run: done for run, done in self._searched.items() if run in periods}
        gaps = [
            (*gap, run)
            for run, period in periods.items()
            for gap in _not_in(period, self._searched.get(run))
        ]
        for start, end, runs in _merged(gaps):
            ends = log.end if math.isinf(end) else log.offsets_at(end)
            names = [run.encode() for run in runs] if len(runs) <= _MOST_NAMES_SOUGHT else [b""]
            for message in self._read(log, log.offsets_at(start), ends):
                record = message.value() or b""
                if any(name in record for name in names):
                    for run, namespace in _places_of(record, runs):
                        self._touched[run].add(namespace)
        for run, (start, end) in periods.items():
            # What is appended later can still fall in the period.
            self._searched[run] = hull(self._searched.get(run), (start, min(end, self._latest)))

    def _read(self, log: EventLog, starts: Offsets, ends: Offsets) -> Iterator[Message]:
        self._total += sum(max(ends[number] - start, 0) for number, start in starts.items())
        for message in log.read(starts, ends):
            if not self._done % 500:
                self._progress(self._done, self._total)
            self._done += 1
            self._latest = max(self._latest, message.timestamp()[1] / 1000)
            yield message
        self._done = self._total
        self._progress(self._done, self._total)


def _shows_cause(scene: Scene, alerts: Sequence[Alert], is_first_look: bool) -> bool:
    if scene.unseen(alerts):
        return False
    for alert in filter(is_traceable, alerts):
        culprit = scene.flows[alert.namespace].space.named(alert.culprit_run, alert.culprit)
        forks = {(event.run, event.branch) for event in alert.evidence if event.op == "fork"}
        # A source need not send forks at all.
        worth_it = is_first_look or (alert.culprit_run, alert.culprit) in forks
        if culprit is not None and culprit.first.op != "fork" and worth_it:
            return False
    return True


def _places_of(record: bytes, runs: set[str]) -> set[tuple[str, str]]:
    try:
        events = decode_events(record)
    except BadRecord:
        return set()
    return {(e.run, e.namespace) for e in events if e.run is not None and e.run in runs}


def _not_in(period: Period, done: Period | None) -> list[Period]:
    if done is None:
        return [period]
    return [(a, b) for a, b in ((period[0], done[0]), (done[1], period[1])) if a < b]


def _merged(gaps: list[tuple[float, float, str]]) -> list[tuple[float, float, set[str]]]:
    merged: list[tuple[float, float, set[str]]] = []
    for start, end, run in sorted(gaps):
        if not merged or start > merged[-1][1]:
            merged.append((start, end, set()))
        start, known_end, runs = merged[-1]
        runs.add(run)
        merged[-1] = (start, max(end, known_end), runs)
    return merged
