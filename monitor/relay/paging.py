"""Decides what one pager is told. It does no I/O: the time and the tracing are passed in.

What it must remember across a restart, it hands out as entries for the page log. A page is
logged before it is sent, so that after a kill the very same page goes again, under the same id.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from monitor.incidents.plan import Plan, make_plan
from monitor.incidents.state import RETRY_RANK, Change, is_proven, worst, worst_retry
from monitor.incidents.worse_news import worse_news
from monitor.model.alert import Alert, Retry
from monitor.relay.page import Links, Page, flood_page, incident_page, precedence
from monitor.relay.page_log import Closed, Cover, Covering, Heard, LogEntry, Opened, Resolved, Seen
from monitor.trace.result import Trace

MEMORY = 30 * 86400.0  # longer than events are kept, so that it outlasts any rebuild

_T = TypeVar("_T")
_PER_ENTRY = 2000  # keeps an entry far below Kafka's limit on a record
_MOST_HELD_WHOLE = 1000
_MOST_NAMESPACES = 20  # of one held incident, that a trace starts from

QuickTrace = Callable[[Sequence[Alert]], Trace | None]


class Limits(NamedTuple):
    max_pages: int = 5
    flood_window: float = 300.0
    repage_after: float = 12 * 3600.0


@dataclass(eq=False)
class _Held:
    """News that nobody has been told yet."""

    alert: Alert
    cover: Cover
    alert_ids: list[str]
    firsts: dict[str, Alert]  # by namespace


@dataclass
class _Room:
    """An allowance of pages, and what waits for it, by incident and deed."""

    sent_at: deque[float]
    held: dict[tuple[str, str], list[_Held]] = field(default_factory=dict)
    count: int = 0

    def take(self, name: tuple[str, str], taken: list[_Held]) -> list[_Held]:
        self.held[name] = [each for each in self.held[name] if each not in taken]
        if not self.held[name]:
            del self.held[name]
        self.count -= len(taken)
        return taken


@dataclass
class _Delivered:
    page: Page
    ends_at: float
    renew_until: float
    unresolved: set[str]  # of the incidents that it spoke for


@dataclass
class _Incident:
    """What is known of an incident since it was last resolved."""

    touched_at: float
    covers: list[Cover] = field(default_factory=list)
    deeds: dict[str, float] = field(default_factory=dict)  # with when each was detected
    heard: list[Cover] = field(default_factory=list)  # whether or not anyone was told
    pages: list[_Delivered] = field(default_factory=list)
    latest: str | None = None


class Paging:
    def __init__(
        self, limits: Limits, links: Links, trace: QuickTrace, fire_for: float = 0.0
    ) -> None:
        self.open_page: Page | None = None
        self.folded = 0  # alerts that needed no page of their own
        self._limits = limits
        self._links = links
        self._trace = trace
        self._fire_for = fire_for
        self._seen: OrderedDict[str, float] = OrderedDict()
        self._incidents: OrderedDict[str, _Incident] = OrderedDict()
        self._urgent = _Room(deque(maxlen=limits.max_pages))
        self._usual = self._open_room = _Room(deque(maxlen=limits.max_pages))
        self._open_covers: dict[str, list[Cover]] = {}
        self._open_ids: list[str] = []
        self._firing: deque[_Delivered] = deque()
        self._unlogged_ids: list[str] = []
        self._unlogged_latest: dict[str, str] = {}
        self._unlogged_advice: dict[str, list[Cover]] = {}

    @property
    def held_count(self) -> int:
        return self._urgent.count + self._usual.count

    def apply(self, entry: LogEntry) -> None:
        """Take in an entry, whether it was logged just now or before a restart."""
        match entry:
            case Covering():
                self._open_covers.setdefault(entry.page_id, []).extend(entry.covers)
            case Opened():
                self.open_page = entry.page
                self._open_room = self._urgent if entry.urgent else self._usual
            case Closed():
                self._close(entry)
            case Seen():
                self._seen.update(dict.fromkeys(entry.alert_ids, entry.at))
            case Heard():
                for name, alert_id in entry.latest.items():
                    self._touch(name, entry.at).latest = alert_id
                for cover in entry.advice:
                    self._add(self._touch(cover.incident, entry.at).heard, cover)
            case Resolved():
                self._resolve(entry)

    def offer(self, alerts: Iterable[Alert], now: float) -> None:
        """Takes alerts that the route selects. It must not be called while a page is open."""
        for alert in alerts:
            if alert.id in self._seen:
                self.folded += 1
                continue
            self._hear(cover := _cover(alert), now).latest = alert.id
            self._unlogged_latest[alert.incident] = alert.id
            if self._is_covered(cover):
                self._fold([alert.id], now)
            else:
                self._hold(alert, cover)

    def overhear(self, alert: Alert, now: float) -> bool:
        """Takes an alert that would not page by itself, and returns whether it pages after all.

        It does if it withdraws an incident's "safe" or adds a "never". Either way, later pages give
        its advice.
        """
        if alert.retry == "safe" or alert.id in self._seen:
            return False
        incident = self._hear(cover := _cover(alert), now)
        told = [each.advice for each in incident.covers if self._is_near(each, cover)]
        if not told or (alert.retry != "never" and worst(told) != "safe"):
            return False
        self.offer([alert], now)
        return True

    def open_next(self, now: float) -> list[LogEntry]:
        """The entries that open the next page, if one is due. The last page that a room's window
        allows sums up all that wait in it."""
        for room in (self._urgent, self._usual):
            recent = sum(now - at < self._limits.flood_window for at in room.sent_at)
            if room.count and (allowed := self._limits.max_pages - recent) > 0:
                return self._open(room, allowed == 1 or room.count > _MOST_HELD_WHOLE, now)
        return []

    def answer(self, change: Change, now: float) -> tuple[list[Page], list[LogEntry]]:
        """The pages that a change acknowledges or resolves, and what to log once they are."""
        if change.id in self._seen or change.state == "open":
            return [], []
        incident, ids = self._incidents.get(change.incident, _Incident(now)), set(change.alert_ids)
        pages = [each.page for each in incident.pages if each.unresolved == {change.incident}]
        if change.state == "acknowledged":
            return [page for page in pages if page.alert_id in ids], [Seen([change.id], now)]
        for room in (self._urgent, self._usual):
            for name in [name for name in room.held if name[0] == change.incident]:
                done = [each for each in room.held[name] if ids.issuperset(each.alert_ids)]
                self.folded += len(room.take(name, done))
        # Its alerts may yet be on their way here, and must not page.
        seen = [Seen(part, now) for part in _parts([*change.alert_ids, change.id])]
        if incident.latest is not None and incident.latest not in ids:
            return [], [*seen]  # an alert that its author had not seen has reopened it
        return pages, [Resolved(change.incident, now), *seen]

    def take_unlogged(self, now: float) -> list[LogEntry]:
        """Returns what to log before the position moves past the alerts that were offered."""
        ids, latest, advice = self._unlogged_ids, self._unlogged_latest, self._unlogged_advice
        self._unlogged_ids, self._unlogged_latest, self._unlogged_advice = [], {}, {}
        return [
            *(Heard(dict(part), [], now) for part in _parts(list(latest.items()))),
            *(Heard({}, part, now) for part in _parts([*chain(*advice.values())])),
            *(Seen(part, now) for part in _parts(ids)),
        ]

    def firing(self, now: float) -> list[tuple[Page, float]]:
        """The pages to renew, and when each ends. One that was resolved has ended already."""
        self._end_renewals(now)
        return [(each.page, each.ends_at) for each in self._firing]

    def forget(self, now: float) -> None:
        while self._seen and next(iter(self._seen.values())) < now - MEMORY:
            self._seen.popitem(last=False)
        while self._incidents and next(iter(self._incidents.values())).touched_at < now - MEMORY:
            self._incidents.popitem(last=False)

    def _touch(self, name: str, now: float) -> _Incident:
        incident = self._incidents.setdefault(name, _Incident(now))
        incident.touched_at = now
        self._incidents.move_to_end(name)
        return incident

    def _hear(self, news: Cover, now: float) -> _Incident:
        incident = self._touch(news.incident, now)
        if self._add(incident.heard, news):
            self._unlogged_advice.setdefault(news.incident, []).append(news)
        return incident

    def _is_near(self, one: Cover, other: Cover) -> bool:
        # This is log time, so that a backlog gives the same pages as live traffic.
        return abs(one.detected_at - other.detected_at) < self._limits.repage_after

    def _is_no_worse(self, news: Cover, known: list[Cover]) -> bool:
        """A page about a doubt does not cover proven damage, and one that says "safe" does not
        cover "never".
        """
        rank = RETRY_RANK[news.advice]
        return any(
            self._is_near(each, news)
            and each.proven >= news.proven
            and RETRY_RANK[each.advice] >= rank
            for each in reversed(known)
        )

    def _add(self, known: list[Cover], news: Cover) -> bool:
        if is_news := not self._is_no_worse(news, known):
            known.append(news)
        return is_news

    def _is_covered(self, news: Cover) -> bool:
        incident = self._incidents[news.incident]
        if news.deed:
            told_at = incident.deeds.get(news.deed, float("-inf"))
            if abs(news.detected_at - told_at) >= self._limits.repage_after:
                return False
        return self._is_no_worse(news, incident.covers)

    def _fold(self, alert_ids: list[str], now: float) -> None:
        self._seen.update(dict.fromkeys(alert_ids, now))
        self._unlogged_ids += alert_ids
        self.folded += 1

    def _hold(self, alert: Alert, cover: Cover) -> None:
        room = self._urgent if cover.deed else self._usual
        if room.count >= _MOST_HELD_WHOLE:
            alert = replace(alert, evidence=[], invalidate=[], keys=alert.keys[:1])
        waiting = room.held.setdefault((alert.incident, cover.deed), [])
        held = next((each for each in waiting if self._is_near(each.cover, cover)), None)
        if held is None:
            waiting.append(_Held(alert, cover, [alert.id], {alert.namespace: alert}))
            room.count += 1
            return
        held.alert = max(held.alert, alert, key=precedence)
        held.cover = replace(held.cover, proven=is_proven(held.alert), retry=held.alert.retry)
        held.alert_ids.append(alert.id)
        if len(held.firsts) < _MOST_NAMESPACES:
            held.firsts.setdefault(alert.namespace, alert)
        self.folded += 1

    def _open(self, room: _Room, sum_up: bool, now: float) -> list[LogEntry]:
        if sum_up:
            taken = [each for name in list(room.held) for each in room.take(name, room.held[name])]
        else:
            name = next(iter(room.held))
            taken = room.take(name, room.held[name][:1])
        covers = [replace(each.cover, retry=self._advice(each.cover)) for each in taken]
        self._open_ids = [alert_id for each in taken for alert_id in each.alert_ids]
        if len(taken) > 1:
            pairs = zip(taken, covers, strict=True)
            alerts = [replace(each.alert, retry=cover.advice) for each, cover in pairs]
            page = flood_page(alerts, self._links, now)
            # It has called none of them safe, so there is nothing to take back later.
            covers = [replace(c, retry="unknown") if c.advice == "safe" else c for c in covers]
        else:
            plan = self._plan(taken[0], covers[0].advice, now)
            page = incident_page(taken[0].alert, plan, self._links, now)
            covers = [replace(covers[0], retry=worst((covers[0].advice, plan.retry)))]
        covering = (Covering(page.id, part) for part in _parts(covers))
        return [*covering, Opened(page, room is self._urgent)]

    def _plan(self, held: _Held, heard: Retry, now: float) -> Plan:
        """The trace starts from only some alerts, so it may not soften the advice of the others."""
        alerts = list({each.id: each for each in (*held.firsts.values(), held.alert)}.values())
        stands = heard == "never" or RETRY_RANK[heard] > RETRY_RANK[worst_retry(alerts)]
        plan = make_plan(alerts, self._trace(alerts), lost=heard if stands else "safe")
        # This page gives that news, so it must not page again when a server finds it too.
        self._open_ids += [each.id for each in worse_news(plan, alerts, now)]
        return plan

    def _advice(self, news: Cover) -> Retry:
        """The incident's worst advice, so that no page calls a retry safe which another alert
        forbids.
        """
        incident = self._incidents.get(news.incident, _Incident(0))
        known = (news, *incident.covers, *incident.heard)
        return worst(each.advice for each in known if self._is_near(each, news))

    def _close(self, entry: Closed) -> None:
        page, self.open_page = self.open_page, None
        covers, ids = self._open_covers.pop(entry.page_id, []), self._open_ids
        self._open_ids = []
        self._open_room.sent_at.append(entry.at)
        # A page that was refused told nobody, so the incident's next alert tries again.
        if not entry.accepted or page is None:
            return
        ends_at = entry.at + self._fire_for
        delivered = _Delivered(page.in_brief(), ends_at, ends_at, set())
        self._firing.append(delivered)
        self._end_renewals(entry.at)
        self._seen.update(dict.fromkeys(ids, entry.at))
        self._unlogged_ids += ids
        for cover in covers:
            incident = self._touch(cover.incident, entry.at)
            self._add(incident.covers, cover if cover.retry else replace(cover, retry=page.advice))
            if cover.deed:
                incident.deeds[cover.deed] = cover.detected_at
            if cover.incident not in delivered.unresolved:
                delivered.unresolved.add(cover.incident)
                incident.pages.append(delivered)
            if waiting := self._usual.held.get(name := (cover.incident, "")):
                told = [each for each in waiting if self._is_covered(each.cover)]
                for held in self._usual.take(name, told):
                    self._fold(held.alert_ids, entry.at)

    def _resolve(self, entry: Resolved) -> None:
        self._unlogged_latest.pop(entry.incident, None)
        self._unlogged_advice.pop(entry.incident, None)
        for delivered in self._incidents.pop(entry.incident, _Incident(0)).pages:
            delivered.unresolved.discard(entry.incident)
            if not delivered.unresolved:
                delivered.ends_at = min(delivered.ends_at, entry.at)

    def _end_renewals(self, now: float) -> None:
        while self._firing and self._firing[0].renew_until <= now:
            self._firing.popleft()


def _cover(alert: Alert) -> Cover:
    deed = _deed(alert) if alert.retry == "never" else ""
    return Cover(alert.incident, alert.detected_at, is_proven(alert), alert.retry, deed)


def _deed(alert: Alert) -> str:
    """One branch's rollback, or its payments, in one namespace, however many victims they have.

    Its fork tells it from a namesake in another run of the same name.
    """
    culprit = (alert.culprit_run, alert.culprit)
    forks = [e for e in alert.evidence if e.op == "fork" and (e.run, e.branch) == culprit]
    parts = (alert.namespace, culprit, forks[:1], alert.action == "compensate")
    return blake2b(msgpack.encode(parts), digest_size=8).hexdigest()


def _parts(items: Sequence[_T]) -> Iterator[list[_T]]:
    return (list(items[n : n + _PER_ENTRY]) for n in range(0, len(items), _PER_ENTRY))
