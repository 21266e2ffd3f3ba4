"""Chooses the namespaces to evict from when room runs out. `stages.py` chooses what to evict.

Memory is freed by unloading namespaces, which loses nothing. History is evicted only to fit the
store, or from a namespace that would have to be loaded again and again.
"""

from collections.abc import Iterable, Iterator
from itertools import filterfalse
from typing import Final

from monitor.engine.apply.sight import report_gap
from monitor.engine.eviction.stages import Measure, evict_settled, evict_the_rest
from monitor.engine.eviction.tombstones import leave_namespace
from monitor.engine.state.holes import note_dropped
from monitor.engine.state.registry import EVERY_NAMESPACE, IDLE_AFTER, RECORD_BYTES, Registry
from monitor.engine.state.rows import OUTSIDER
from monitor.engine.store.resident import Resident
from monitor.engine.store.stored import Record
from monitor.engine.verdicts.alerting import publish
from monitor.model.alert import Alert

_IDLE_SHARE: Final = 0.1  # of the memory, which busy namespaces leave to the others
_DEAR_TO_LOAD: Final = 1 / 16
_ACTIVE_WITHIN: Final = 5.0  # seconds
_GOAL_SHARE: Final = 0.85  # of a namespace's limit, so that it need not be evicted from again soon
_FORCED_ABOVE: Final = 0.97
_FORCED_GOAL_SHARE: Final = 0.9
_BYTES_AT_A_TIME: Final = 4 * 2**20
_DIRECTORY_SHARE: Final = 1 / 3
_NO_TOMBSTONE: Final = "whole namespaces had to be forgotten, with no room left to note which"

_Steps = Iterator[list[Alert]]


def fair_limit(sizes: Iterable[int], budget: float) -> float:
    """The highest limit on each that brings the sum within budget: the largest give way first."""
    remaining = sorted(sizes, reverse=True)
    while len(remaining) > 1 and remaining[-1] * len(remaining) <= budget:
        budget -= remaining.pop()
    return budget / max(len(remaining), 1)


def make_room(
    engine: Registry, memory: float, store: float, now: float, slack: float = 0.0
) -> _Steps:
    """Gets within both limits, a namespace at a time. Any other call can come in between.

    Rather than evict more than settled history, it goes over `memory` by up to `slack`.
    """
    tombstones, least = engine.tombstones, engine.tuning.least_stored
    tombstones.expire(now)
    share = 0.0
    if engine.stored > store:
        limit, share = _store_limit(engine, store)
        while engine.stored > store:
            yield from _trim(engine, store, limit, share, False, now)
            if limit <= least:
                break
            limit = max(limit / 2, least)
    for_directory = min(memory * _DIRECTORY_SHARE, (memory - tombstones.size) / 2)
    most = max(for_directory, engine.tuning.least_memory * _DIRECTORY_SHARE) / RECORD_BYTES
    if share < least or len(engine.records) > most:
        share = 0  # they are too many to have one each
    yield from _remove_the_idlest(engine, store, most, share, False, now)
    if engine.stored > store:
        yield from _trim(engine, store, _store_limit(engine, store)[0], 0, True, now)
    yield from _remove_the_idlest(engine, store, most, 0, True, now)
    if engine.cached > memory:
        yield from _empty_the_cache(engine, memory, slack, now)


def fit_in_memory(engine: Registry, space: Resident, limit: float, now: float) -> list[Alert]:
    return _evict(engine, space, Resident.weigh, limit, True, now)


def _evict(
    engine: Registry, space: Resident, measure: Measure, limit: float, is_forced: bool, now: float
) -> list[Alert]:
    """Only if it `is_forced` does it evict what an open branch, a leftover or a deed needs."""
    engine.busy, alerts = space.name, []
    engine.touch(space, max(now, space.now))
    is_done = evict_settled(engine, space, measure, limit * _GOAL_SHARE)
    if is_forced and not is_done and measure(space) > limit * _FORCED_ABOVE:
        alerts = evict_the_rest(engine, space, measure, limit * _FORCED_GOAL_SHARE)
    engine.busy = None
    return alerts


def _evict_gradually(
    engine: Registry, space: Resident, measure: Measure, limit: float, is_forced: bool, now: float
) -> _Steps:
    """Many segments go a few at a time, so that the worker never pauses for long."""
    step = (measure(space) - _BYTES_AT_A_TIME) / _GOAL_SHARE
    while step > limit and space.archive.size > _BYTES_AT_A_TIME:
        yield _evict(engine, space, measure, step, False, now)
        if engine.spaces.get(space.name) is not space:
            return
        step -= _BYTES_AT_A_TIME / _GOAL_SHARE
    yield _evict(engine, space, measure, limit, is_forced, now)


def _empty_the_cache(engine: Registry, memory: float, slack: float, now: float) -> _Steps:
    """Unloads the idlest. From those that would be loaded again and again, it evicts instead."""
    tuning, spaces = engine.tuning, sorted(engine.spaces.values(), key=lambda s: s.head.heard)
    large = max(memory * _DEAR_TO_LOAD, tuning.least_memory)

    def is_dear(space: Resident) -> bool:
        return space.weight > large and space.head.heard > now - IDLE_AFTER

    def is_active(space: Resident) -> bool:
        return is_dear(space) or (space.was_reloaded and space.head.heard > now - _ACTIVE_WITHIN)

    for limit, is_forced in ((memory, False), (memory + slack, True)):
        dear = list(filter(is_dear, spaces))
        yield from _share_memory(engine, dear, limit, tuning.least_memory, is_forced, now)
    yield from _unload(engine, filterfalse(is_active, spaces), memory)
    if engine.cached > memory:
        active = list(filter(is_active, spaces))
        yield from _share_memory(engine, active, memory, tuning.least_stored, False, now)
        yield from _unload(engine, filterfalse(is_dear, active), memory)


def _share_memory(
    engine: Registry, spaces: list[Resident], memory: float, least: int, is_forced: bool, now: float
) -> _Steps:
    """Evicts from these until they would fit, if most of the others were unloaded."""
    weights = [space.weight for space in spaces if engine.spaces.get(space.name) is space]
    free = memory - engine.cached + (loaded := sum(each.weight for each in engine.spaces.values()))
    limit = max(fair_limit(weights, free - min(loaded - sum(weights), free * _IDLE_SHARE)), least)
    for space in spaces:
        if space.weight > limit and engine.spaces.get(space.name) is space:
            yield from _evict_gradually(engine, space, Resident.weigh, limit, is_forced, now)


def _unload(engine: Registry, spaces: Iterable[Resident], memory: float) -> _Steps:
    for space in spaces:
        if engine.cached <= memory:
            return
        if engine.spaces.get(space.name) is space:
            engine.unload(space)
            yield []


def _store_limit(engine: Registry, store: float) -> tuple[float, float]:
    """The fair limit on each namespace's bytes in the store, and an equal share of it."""
    sizes = [record.size for record in engine.records.values()]
    free = store - engine.stored + sum(sizes)
    return max(fair_limit(sizes, free), engine.tuning.least_stored), free / max(len(sizes), 1)


def _keeps_within(record: Record, share: float, now: float) -> bool:
    """No neighbour may change the verdicts of such a namespace."""
    return 0 < record.size <= share and record.holes_until <= now


def _trim(
    engine: Registry, store: float, limit: float, share: float, is_forced: bool, now: float
) -> _Steps:
    """Evicts from the namespaces that are over the limit, largest first, until the store fits."""

    def stored_size(space: Resident) -> int:
        space.save(engine.store)
        return space.stored_size()

    sizes = {
        name: record.size
        for name, record in engine.records.items()
        if record.size > limit and not _keeps_within(record, share, now)
    }
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if engine.stored <= store:
            return
        was_unloaded = name not in engine.spaces
        if space := engine.find(name):
            yield from _evict_gradually(engine, space, stored_size, limit, is_forced, now)
            if was_unloaded and engine.spaces.get(name) is space:
                engine.unload(space)


def _remove_the_idlest(
    engine: Registry,
    store: float,
    most_namespaces: float,
    share: float,
    is_forced: bool,
    now: float,
) -> _Steps:
    """When all are small, it is their number that takes the room, so they go whole.

    Unless it `is_forced`, one that holds more than settled history loses only its segments.
    """
    records, spaces = engine.records, engine.spaces
    store = max(store, engine.tuning.least_stored)
    if engine.stored <= store and len(records) <= most_namespaces:
        return
    ranks = {name: (record.is_precious, record.heard) for name, record in records.items()}
    ranks.update((name, (each.is_precious(), each.head.heard)) for name, each in spaces.items())
    for name in sorted(ranks, key=ranks.__getitem__):
        is_spared = ranks[name][0] and not is_forced
        if engine.stored <= store and (is_spared or len(records) <= most_namespaces):
            return
        record = records.get(name)
        if record is None or (is_spared and record.segments_from == record.segments_to):
            continue
        if _keeps_within(record, share, now):
            continue
        if name == EVERY_NAMESPACE or not (space := engine.find(name)):
            continue
        is_spared = not is_forced and space.is_precious()  # which may have changed since
        alerts = _evict(engine, space, lambda each: not each.is_empty(), 0, not is_spared, now)
        yield alerts if is_spared else alerts + _remove(engine, space)


def _remove(engine: Registry, space: Resident) -> list[Alert]:
    if space.head.high_water is not None:
        note_dropped(space, until=space.head.heard + engine.timing.residue_retention)
    has_tombstone = leave_namespace(space)
    engine.close_space(space)
    if has_tombstone:
        return []
    engine.stats.forced_evictions += 1
    # Any namespace that looks new may now be an old one. One alert says so for them all.
    engine.missed_until = max(engine.missed_until, space.head.missed.until)
    everywhere = engine.enter(EVERY_NAMESPACE, space.now)
    everywhere.head.heard = space.now
    everywhere.head.events += 1  # or else the alert would have the id of the last one
    report_gap(everywhere, OUTSIDER, _NO_TOMBSTONE)
    return publish(everywhere, engine.policy)
