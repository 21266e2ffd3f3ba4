"""An incident's state and advice: pure functions of its alerts and of what people did.

A change names the alerts that its author had seen. So every reader agrees on what is new since,
in whatever order it reads the two topics, and an alert that the workers repeat is not new.
"""

import uuid
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from operator import attrgetter
from typing import Literal, NamedTuple, Protocol, get_args

from msgspec import Struct, msgpack

from monitor.model.alert import Retry

State = Literal["open", "acknowledged", "resolved"]
VERBS: dict[str, State] = {"ack": "acknowledged", "resolve": "resolved", "reopen": "open"}

MAX_NAME = 100
MAX_NOTE = 2000
# These two keep a change within a Kafka record.
_MAX_ALERT_IDS = 10_000
_MAX_ACCEPTED_BYTES = 50_000

ADVICE: dict[Retry, str] = {
    "safe": "A retry is safe.",
    "after_repair": "Repair first: a retry is NOT safe until then.",
    "unknown": "It is NOT known whether a retry is safe.",
    "never": "A retry is NOT safe.",
}
RETRY_RANK: dict[Retry, int] = {retry: rank for rank, retry in enumerate(get_args(Retry))}


class Rankable(Protocol):
    @property
    def event_class(self) -> str: ...
    @property
    def retry(self) -> Retry: ...


class AlertFacts(Rankable, Protocol):
    @property
    def id(self) -> str: ...
    @property
    def detected_at(self) -> float: ...
    @property
    def rule(self) -> str: ...


class Change(Struct, frozen=True, kw_only=True):
    """Stored in Kafka as JSON, so a new field needs a default."""

    id: str
    incident: str
    state: State
    at: float
    by: str
    note: str
    alert_ids: list[str]
    since: float = 0.0  # alerts detected up to then count as seen, though they are not listed
    accepted: list[tuple[str, str]] = []  # namespace and key; of very many, the first


class Standing(NamedTuple):
    state: State
    change: Change | None = None  # the last
    reopened: bool = False  # by an alert, since that change


def is_proven(alert: Rankable) -> bool:
    return alert.event_class == "byzantine_rollback"


def gravity(alert: Rankable) -> tuple[int, bool]:
    return RETRY_RANK[alert.retry], is_proven(alert)


def worst(advice: Iterable[Retry]) -> Retry:
    return max(advice, key=RETRY_RANK.__getitem__, default="safe")


def worst_retry(alerts: Iterable[AlertFacts]) -> Retry:
    return worst(alert.retry for alert in alerts)


def standing(changes: Sequence[Change], alerts: Iterable[AlertFacts]) -> Standing:
    """Any news but a hazard undoes a resolve. Only worse news undoes an acknowledgment."""
    if not changes:
        return Standing("open")
    change, ids = changes[-1], set(changes[-1].alert_ids)
    seen: list[AlertFacts] = []
    news: list[AlertFacts] = []
    for alert in alerts:
        if alert.event_class != "hazard":
            (seen if alert.id in ids or alert.detected_at <= change.since else news).append(alert)
    if change.state == "acknowledged":
        rank, proven = RETRY_RANK[worst_retry(seen)], any(map(is_proven, seen))
        news = [
            alert
            for alert in news
            if alert.retry == "never" or RETRY_RANK[alert.retry] > rank or is_proven(alert) > proven
        ]
    reopened = bool(news) and change.state != "open"
    return Standing("open" if reopened else change.state, change, reopened)


def new_change(
    incident: str,
    state: State,
    alerts: Iterable[AlertFacts],
    *,
    at: float,
    by: str,
    note: str = "",
    since: float = 0.0,
    accepted: Iterable[tuple[str, str]] = (),
    after: str | None = None,
) -> Change:
    """`after` names the last change that its author had seen, or is empty if there was none. With
    it, the same words sent twice make the same change.

    Raises ValueError for a name or a note that will not do.
    """
    check_words(by, note)
    oldest_first = sorted(alerts, key=attrgetter("detected_at"))
    unlisted = oldest_first[:-_MAX_ALERT_IDS]
    listed, room = [], _MAX_ACCEPTED_BYTES
    for namespace, key in accepted:
        if (room := room - len((namespace + key).encode()) - 8) >= 0:
            listed.append((namespace, key))
    return Change(
        id=f"chg-{uuid.uuid4().hex}"
        if after is None
        else change_id(incident, state, by, note, after),
        incident=incident,
        state=state,
        at=at,
        by=by.strip(),
        note=note.strip(),
        alert_ids=[alert.id for alert in oldest_first[-_MAX_ALERT_IDS:]],
        since=max(since, unlisted[-1].detected_at) if unlisted else since,
        accepted=listed,
    )


def change_id(incident: str, state: State, by: str, note: str, after: str) -> str:
    words = msgpack.encode((incident, state, by.strip(), note.strip(), after))
    return f"chg-{blake2b(words, digest_size=16).hexdigest()}"


def check_words(by: str, note: str) -> None:
    if not 0 < len(by.strip()) <= MAX_NAME:
        raise ValueError(f"the name must have from 1 to {MAX_NAME} characters")
    if len(note.strip()) > MAX_NOTE:
        raise ValueError(f"the note must have at most {MAX_NOTE:,} characters")
    try:
        (by + note).encode()
    except UnicodeEncodeError:
        raise ValueError("the name and the note must be valid Unicode") from None
