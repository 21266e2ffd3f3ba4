"""The order in which a person should read an incident's alerts."""

from collections.abc import Sequence
from typing import Protocol, TypeVar, get_args

from monitor.engine.rules.spread import SPREAD_RULES
from monitor.incidents.state import RETRY_RANK, AlertFacts
from monitor.model.alert import EventClass

_CLASS_RANK = {name: rank for rank, name in enumerate(get_args(EventClass))}


class Rankable(AlertFacts, Protocol):
    @property
    def action(self) -> str: ...


_A = TypeVar("_A", bound=Rankable)


def urgency(alert: Rankable) -> tuple[int, int]:
    """Sorts the worst advice first, and among equals what is proven."""
    return -RETRY_RANK[alert.retry], _CLASS_RANK[alert.event_class]


def root_cause(alerts: Sequence[_A]) -> _A:
    """The first alert of the gravest class.

    An alert about a harmed reader, or one that a trace raised, is a consequence, so it is chosen
    only if there is no other.
    """

    def remoteness(alert: _A) -> tuple[int, bool, bool, float]:
        is_spread, is_reader = alert.rule in SPREAD_RULES, alert.action == "reexecute"
        return _CLASS_RANK[alert.event_class], is_spread, is_reader, alert.detected_at

    return min(alerts, key=remoteness)


def in_reading_order(alerts: Sequence[_A]) -> list[_A]:
    root = root_cause(alerts)
    return [root, *sorted((alert for alert in alerts if alert is not root), key=urgency)]
