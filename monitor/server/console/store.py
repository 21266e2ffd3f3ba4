"""The newest alerts that fit in a memory budget, grouped into incidents.

Alerts are kept compressed, beside the few fields that lists and filters need. They can come in any
order, because partitions are read side by side, and more than once.
"""

import sys
import zlib
from bisect import insort
from operator import attrgetter
from threading import Lock
from typing import NamedTuple
from unicodedata import normalize

from msgspec import Struct, msgpack

from monitor.incidents.state import worst
from monitor.model.alert import Action, Alert, EventClass, Retry
from monitor.present.evidence import harms_an_outsider
from monitor.present.formats.common import rule_title

_OVERHEAD_BYTES = 900  # a stored alert, its ids and its places in the indexes
_MAX_BITMAP_BYTES = 2**23
_decode = msgpack.Decoder(Alert).decode
_by_time = attrgetter("detected_at")


class StoredAlert(Struct, frozen=True, eq=False, gc=False):
    id: str
    incident: str
    arrival: int  # counts the alerts that this store has taken
    detected_at: float
    event_class: EventClass
    rule: str
    action: Action
    retry: Retry
    namespace: str
    victim: tuple[str, str] | None  # run and branch, both empty for outsiders
    names: str  # all that a search looks through, each between two line breaks
    packed: bytes

    @property
    def alert(self) -> Alert:
        return _decode(zlib.decompress(self.packed))

    @property
    def weight(self) -> int:
        texts = (self.namespace, self.names, self.packed, *(self.victim or ()))
        return _OVERHEAD_BYTES + sum(map(sys.getsizeof, texts))


class DroppedAlerts(NamedTuple):
    """What is still known of an incident's alerts that were dropped."""

    retry: Retry  # the worst
    until: float  # the latest `detected_at`, or 0 if even that is forgotten


class AlertStore:
    """One thread can add while others look."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._lock = Lock()
        self._oldest_first: list[StoredAlert] = []
        self._by_id: dict[str, StoredAlert] = {}
        self._incidents: dict[str, list[StoredAlert]] = {}
        self._dropped_alerts: dict[str, DroppedAlerts] = {}
        # An incident that was dropped whole leaves one bit, in case it gets another alert.
        self._dropped_bits = bytearray(min(budget // 32 + 1, _MAX_BITMAP_BYTES))
        self.weight = len(self._dropped_bits)
        self.dropped = 0
        self.latest: StoredAlert | None = None  # the last to arrive

    def __len__(self) -> int:
        return len(self._by_id)

    @property
    def incident_count(self) -> int:
        return len(self._incidents)

    def add(self, alert: Alert) -> None:
        if alert.id in self._by_id:
            return
        stored = _stored(alert, arrival=self.latest.arrival + 1 if self.latest else 1)
        with self._lock:
            byte, bit = self._bit_of(stored.incident)
            if stored.incident not in self._incidents and self._dropped_bits[byte] & bit:
                self._dropped_alerts[stored.incident] = DroppedAlerts("unknown", 0.0)
            self._by_id[stored.id] = self.latest = stored
            insort(self._oldest_first, stored, key=_by_time)
            insort(self._incidents.setdefault(stored.incident, []), stored, key=_by_time)
            self.weight += stored.weight
            while self.weight > self._budget and self._oldest_first:
                self._drop_oldest()

    def _drop_oldest(self) -> None:
        stored = self._oldest_first.pop(0)
        del self._by_id[stored.id]
        siblings = self._incidents[stored.incident]
        siblings.remove(stored)
        retry, until = self._dropped_alerts.pop(stored.incident, DroppedAlerts("safe", 0.0))
        if siblings:
            dropped = DroppedAlerts(worst((retry, stored.retry)), max(until, stored.detected_at))
            self._dropped_alerts[stored.incident] = dropped
        else:
            del self._incidents[stored.incident]
            byte, bit = self._bit_of(stored.incident)
            self._dropped_bits[byte] |= bit
        self.weight -= stored.weight
        self.dropped += 1

    def _bit_of(self, incident: str) -> tuple[int, int]:
        byte, place = divmod(zlib.crc32(incident.encode()) % (8 * len(self._dropped_bits)), 8)
        return byte, 1 << place

    def get(self, alert_id: str) -> StoredAlert | None:
        return self._by_id.get(alert_id)

    def incident(self, incident: str) -> tuple[list[StoredAlert], DroppedAlerts | None]:
        """The incident's alerts, oldest first, and what is known of those that were dropped."""
        with self._lock:
            return list(self._incidents.get(incident, ())), self._dropped_alerts.get(incident)

    def recent_incidents(self, limit: int, since: float) -> list[str]:
        """The incidents in the order of their latest alerts, newest first."""
        found: dict[str, None] = {}
        for alert in self.newest_first():
            if len(found) == limit or alert.detected_at < since:
                break
            found[alert.incident] = None
        return list(found)

    def newest_first(self) -> list[StoredAlert]:
        with self._lock:
            return self._oldest_first[::-1]


def folded(text: str) -> str:
    return normalize("NFKC", text).casefold()


def _stored(alert: Alert, arrival: int) -> StoredAlert:
    has_victim = alert.victim is not None or harms_an_outsider(alert)
    branches = [
        (alert.culprit_run, alert.culprit),
        (alert.victim_run, alert.victim),
        *((each.run, each.branch) for each in alert.invalidate),
        *((event.run, event.branch) for event in alert.evidence),
    ]
    names = {alert.id, alert.incident, alert.namespace, *alert.keys}
    names.update((alert.rule, rule_title(alert.rule), alert.summary))
    for run, branch in set(branches):
        if run is not None and branch is not None:
            names.update((run, branch, f"{run}/{branch}"))
    names.update(f"{label}={text}" for label, text in alert.labels.items())
    return StoredAlert(
        id=alert.id,
        incident=alert.incident,
        arrival=arrival,
        detected_at=alert.detected_at,
        event_class=alert.event_class,
        rule=sys.intern(alert.rule),
        action=alert.action,
        retry=alert.retry,
        namespace=alert.namespace,
        victim=(alert.victim_run or "", alert.victim or "") if has_victim else None,
        names=folded("\n".join(("", *names, ""))),
        packed=zlib.compress(msgpack.encode(alert), 1),
    )
