"""A namespace that can be changed and thrown away, at the cost of the rows that are touched."""

from copy import copy
from typing import Final, TypeVar

from monitor.engine.state.namespace import Group, Space, Stats
from monitor.engine.state.overlay import Overlay, Table
from monitor.engine.state.rows import ROW_TYPES

_Space = TypeVar("_Space", bound=Space)
_TABLES: Final = (
    *(*ROW_TYPES, "deed_index", "keys", "runs", "children", "parentless", "waiters", "filed"),
    *("logs", "alerted"),
)


def _window(window: Table[str, list[int]]) -> Table[str, list[int]]:
    return Overlay(window, copy)


def _group(group: Group) -> Group:
    return Group(copy(group.names), group.changed)


def sandbox(space: _Space) -> _Space:
    twin = copy(space)
    for name in _TABLES:
        table = getattr(space, name)
        setattr(twin, name, Overlay(table, copy) if table else {})
    twin.windows = Overlay(space.windows, _window)
    twin.unsettled = None if space.unsettled is None else Overlay(space.unsettled, _group)
    twin.head, twin.tagged = copy(space.head), copy(space.tagged)
    twin.key_names, twin.log_names = copy(space.key_names), copy(space.log_names)
    twin.timers, twin.verdicts, twin.gone, twin.dirty, twin.stats = [], [], {}, set(), Stats()
    twin.visits, twin.step_ids, twin.retracted = {}, [], {}
    return twin
