"""The `[relay]` and `[destinations.NAME]` tables of the TOML file: who gets which alerts."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import get_args

from monitor.config import values
from monitor.config.table import Table, read_table
from monitor.config.values import hide, list_of, one_of, table_of
from monitor.engine.verdicts.catalog import RULES
from monitor.errors import UserError
from monitor.model.alert import Alert, EventClass, Severity
from monitor.model.text import printable
from monitor.relay.destinations import make_receiver
from monitor.relay.destinations.base import Feed, Pager
from monitor.relay.paging import MEMORY, Limits
from monitor.settings import Settings

# A pager that is new must not wake anyone for last week, nor miss what came as it was starting.
_PAGER_BACKFILL = 3600.0


@dataclass(frozen=True)
class Route:
    """An alert must meet every condition; a list is met by any of its members."""

    classes: tuple[str, ...] = ()
    severities: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ()
    exclude_namespaces: tuple[str, ...] = ()
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    by_default: bool = False  # the user named no class, severity or rule

    def takes(self, alert: Alert) -> bool:
        kind = (alert.event_class, alert.severity, alert.rule)
        return self.takes_kind(*kind) and self._takes_place(alert)

    def overhears(self, alert: Alert) -> bool:
        """Whether an alert outside the route can still change the advice of the route's pages."""
        return self.by_default and alert.event_class != "hazard" and self._takes_place(alert)

    @property
    def takes_every_place(self) -> bool:
        return not (self.namespaces or self.exclude_namespaces or self.labels)

    def _takes_place(self, alert: Alert) -> bool:
        return (
            (not self.namespaces or _matches(alert.namespace, self.namespaces))
            and not _matches(alert.namespace, self.exclude_namespaces)
            and all(
                name in alert.labels and _matches(alert.labels[name], patterns)
                for name, patterns in self.labels.items()
            )
        )

    def takes_kind(self, event_class: str, severity: str, rule: str) -> bool:
        conditions = ((event_class, self.classes), (severity, self.severities), (rule, self.rules))
        return all(value in allowed for value, allowed in conditions if allowed)


def _matches(text: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(text, pattern) for pattern in patterns)


@dataclass(frozen=True)
class Destination:
    name: str
    receiver: Pager | Feed
    route: Route
    limits: Limits
    backfill: float  # how far back it starts, the first time
    secrets: list[str] = field(repr=False)

    def redact(self, text: object) -> str:
        """What a server or a library said, made fit for a log."""
        return printable(hide(str(text), self.secrets), 300)


def read_destinations(
    settings: Settings, only: str | None = None, environ: Mapping[str, str] = os.environ
) -> list[Destination]:
    """With `only`, the others are not read, so their secrets need not be at hand."""
    path = settings.config
    if path is None or not settings.destinations:
        raise UserError("no destinations: give --config a TOML file with a [destinations.NAME]")
    if not isinstance(settings.destinations, dict):
        raise UserError(f"{path}: write each destination as a [destinations.NAME] table")
    if only is not None and only not in settings.destinations:
        raise UserError(f"{path}: {values.unknown('destination', only, settings.destinations)}")
    with read_table(path, "[relay]", settings.relay, environ) as table:
        limits = _limits(table, Limits())
    destinations = []
    for name in settings.destinations if only is None else [only]:
        written = settings.destinations[name]
        with read_table(path, f"[destinations.{name}]", written, environ) as table:
            destinations.append(_destination(name, table, limits, settings))
    return destinations


def _destination(name: str, table: Table, limits: Limits, settings: Settings) -> Destination:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,40}", name):
        raise ValueError("must be named with up to 40 letters, digits, dashes and underscores")
    receiver = make_receiver(table, settings)
    pages = isinstance(receiver, Pager)
    return Destination(
        name=name,
        receiver=receiver,
        route=_route(table, pages),
        limits=_limits(table, limits) if pages else limits,
        backfill=table.get("backfill", values.duration, _PAGER_BACKFILL if pages else math.inf),
        secrets=table.secrets,
    )


def _route(table: Table, pages: bool) -> Route:
    classes = table.get("classes", list_of(one_of(get_args(EventClass))), ())
    severities = table.get("severities", list_of(one_of(get_args(Severity))), ())
    rules = table.get("rules", list_of(one_of(RULES)), ())
    # The default applies only if no class, severity or rule is given. Otherwise `rules =
    # ["evidence_gap"]` would page nobody.
    if by_default := not (classes or severities or rules):
        severities = ("critical",) if pages else ("critical", "error", "warning")
    patterns = list_of(values.text)
    route = Route(
        classes,
        severities,
        rules,
        table.get("namespaces", patterns, ()),
        table.get("exclude_namespaces", patterns, ()),
        table.get("labels", table_of(patterns), {}),
        by_default,
    )
    taken = [r for r in RULES.values() if route.takes_kind(r.event_class, r.severity, r.name)]
    if not taken:
        raise ValueError("no alert can match these classes, severities and rules together")
    if pages and any(rule.event_class == "hazard" for rule in taken):
        raise ValueError("hazards never page: route them to a SIEM or a file")
    return route


def _limits(table: Table, default: Limits) -> Limits:
    limits = Limits(
        table.get("max_pages", values.positive_integer, default.max_pages),
        table.get("flood_window", values.positive_duration, default.flood_window),
        table.get("repage_after", values.positive_duration, default.repage_after),
    )
    if limits.repage_after > MEMORY:
        raise ValueError(f"repage_after must be at most {values.show(MEMORY, 'DURATION')}")
    return limits
