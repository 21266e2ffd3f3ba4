"""Chooses the namespaces to evict from when room runs out. `early.py` chooses what to evict.

Memory is freed by unloading namespaces, which loses nothing. History is evicted only to fit the
store, or from a namespace that is too large and too busy to be loaded again and again.
"""

from collections.abc import Iterable, Iterator
from typing import Final

from monitor.engine.apply.sight import report_gap
from monitor.engine.forgetting.early import Measure, evict_settled, evict_the_rest
from monitor.engine.forgetting.tombstones import leave_namespace
from monitor.engine.state.holes import note_dropped
from monitor.engine.state.registry import EVERY_NAMESPACE, IDLE_AFTER, RECORD_BYTES, Registry
from monitor.engine.state.rows import OUTSIDER
from monitor.engine.store.resident import Resident
from monitor.engine.verdicts.alerting import publish
from monitor.model.alert import Alert

_BUSY_SHARE: Final = 0.9  # of the memory, for those too large to be loaded again and again
_DEAR_TO_LOAD: Final = 1 / 16
_GOAL_SHARE: Final = 0.85  # of a namespace's limit, so that it need not be evicted from again soon
_BYTES_AT_A_TIME: Final = 4 * 2**20
_DIRECTORY_SHARE: Final = 1 / 3
_TOMBSTONES_SHARE: Final = 0.72
_LOCAL_TOMBSTONES_SHARE: Final = 0.4  # the guard's memory is mostly for its open branches
_PRECIOUS_SHARE: Final = 1 / 4  # of the store: what one may keep at the cost of the others' past
_NO_TOMBSTONE: Final = "whole namespaces had to be forgotten, with no room left to note which"

_Steps = Iterator[list[Alert]]


def fair_limit(sizes: Iterable[int], budget: float) -> float:
    """The highest limit on each that brings the sum within budget: the largest give way first."""
    remaining = sorted(sizes, reverse=True)
    while len(remaining) > 1 and remaining[-1] * len(remaining) <= budget:
        budget -= remaining.pop()
    return budget / max(len(remaining), 1)


def make_room(engine: Registry, memory: float, store: float, now: float) -> _Steps:
    """Gets within both limits, a namespace at a time. Any other call can come in between."""
    tombstones, least = engine.tombstones, engine.tuning.least_stored
    if engine.store.is_local:
        tombstones.room = memory * _LOCAL_TOMBSTONES_SHARE
    else:
        tombstones.room = min(memory, store) * _TOMBSTONES_SHARE
    tombstones.expire(now)
    if engine.stored > store:
        limit, free = _store_limit(engine, store)
        yield from _trim(engine, store, max(limit, free * _PRECIOUS_SHARE), True, now)
        while engine.stored > store:
            yield from _trim(engine, store, limit, False, now)
            if limit <= least:
                break
            limit = max(limit / 2, least)
    for_directory = min(memory * _DIRECTORY_SHARE, (memory - tombstones.size) / 2)
    most = max(for_directory, engine.tuning.least_memory * _DIRECTORY_SHARE) / RECORD_BYTES
    yield from _remove_the_idlest(engine, store, most, False, now)
    if engine.stored > store:
        yield from _trim(engine, store, _store_limit(engine, store)[0], True, now)
    yield from _remove_the_idlest(engine, store, most, True, now)
    if engine.cached > memory:
        yield from _empty_the_cache(engine, memory, now)


def fit_in_memory(engine: Registry, space: Resident, limit: float, now: float) -> list[Alert]:
    return _evict(engine, space, Resident.weigh, limit * _GOAL_SHARE, True, now)


def _evict(
    engine: Registry, space: Resident, measure: Measure, goal: float, is_forced: bool, now: float
) -> list[Alert]:
    """Only if it `is_forced` does it evict what an open branch, a leftover or a deed needs."""
    engine.busy, alerts = space.name, []
    engine.touch(space, max(now, space.now))
    if not evict_settled(engine, space, measure, goal) and is_forced:
        alerts = evict_the_rest(engine, space, measure, goal)
    engine.busy = None
    return alerts


def _evict_gradually(
    engine: Registry, space: Resident, measure: Measure, limit: float, is_forced: bool, now: float
) -> _Steps:
    """Many segments go a few at a time, so that the worker never pauses for long."""
    goal = limit * _GOAL_SHARE
    step = measure(space) - _BYTES_AT_A_TIME
    while step > goal and space.archive.size > _BYTES_AT_A_TIME:
        yield _evict(engine, space, measure, step, False, now)
        if engine.spaces.get(space.name) is not space:
            return
        step -= _BYTES_AT_A_TIME
    yield _evict(engine, space, measure, goal, is_forced, now)


def _empty_the_cache(engine: Registry, memory: float, now: float) -> _Steps:
    spaces = sorted(engine.spaces.values(), key=lambda space: space.head.heard)
    least = engine.tuning.least_memory
    large = max(memory * _DEAR_TO_LOAD, least)
    busy = [s for s in spaces if s.weight > large and s.head.heard > now - IDLE_AFTER]
    for _ in range(2):  # the tombstones that the first round leaves take memory too
        free = memory - engine.cached + sum(space.weight for space in spaces)
        limit = max(fair_limit((space.weight for space in busy), free * _BUSY_SHARE), least)
        for space in busy:
            if space.weight > limit and engine.spaces.get(space.name) is space:
                yield from _evict_gradually(engine, space, Resident.weigh, limit, True, now)
    for name in [space.name for space in spaces if space.weight <= large or space not in busy]:
        if engine.cached <= memory:
            return
        if name in engine.spaces:
            engine.unload(engine.spaces[name])
            yield []


def _store_limit(engine: Registry, store: float) -> tuple[float, float]:
    """The fair limit on each namespace's bytes in the store, and the room for them all."""
    sizes = [record.size for record in engine.records.values()]
    free = store - engine.stored + sum(sizes)
    return max(fair_limit(sizes, free), engine.tuning.least_stored), free


def _trim(engine: Registry, store: float, limit: float, is_forced: bool, now: float) -> _Steps:
    """Evicts from the namespaces that are over the limit, largest first, until the store fits."""

    def stored_size(space: Resident) -> int:
        space.save(engine.store)
        return space.stored_size()

    sizes = {name: record.size for name, record in engine.records.items() if record.size > limit}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if engine.stored <= store:
            return
        was_unloaded = name not in engine.spaces
        if space := engine.find(name):
            yield from _evict_gradually(engine, space, stored_size, limit, is_forced, now)
            if was_unloaded and engine.spaces.get(name) is space:
                engine.unload(space)


def _remove_the_idlest(
    engine: Registry, store: float, most_namespaces: float, is_forced: bool, now: float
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
    # Any namespace that looks new may now be an old one. One alert says so for them all.
    engine.missed_until = max(engine.missed_until, space.head.missed.until)
    everywhere = engine.enter(EVERY_NAMESPACE, space.now)
    everywhere.head.heard = space.now
    everywhere.head.events += 1  # or else the alert would have the id of the last one
    report_gap(everywhere, OUTSIDER, _NO_TOMBSTONE)
    return publish(everywhere, engine.policy)
