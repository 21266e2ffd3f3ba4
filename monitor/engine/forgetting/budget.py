"""Who pays when room runs out.

Memory is made by putting namespaces to sleep, which loses nothing. Only a namespace that takes
more than its share of the memory or of the store forgets early, and that always leaves a signature.
"""

from collections.abc import Iterable, Iterator
from typing import Final

from monitor.engine.apply.sight import report_gap
from monitor.engine.forgetting.early import Measure, evict, go_blind
from monitor.engine.forgetting.tombstones import leave_tombstone
from monitor.engine.state.registry import EVERY_NAMESPACE, IDLE_AFTER, RECORD_BYTES, Registry
from monitor.engine.state.rows import OUTSIDER
from monitor.engine.store.resident import Resident
from monitor.engine.verdicts.alerting import publish
from monitor.model.alert import Alert

# A namespace this small never pays for its size. Tests make them smaller.
LEAST_MEMORY = 2**18
LEAST_STORED = 2**16

_BUSY_SHARE: Final = 0.9  # of the memory, for those too large to be loaded again and again
_DEAR_TO_LOAD: Final = 1 / 16
_PAID_DOWN_TO: Final = 0.85  # well below its share, which pays for the pass that it takes
_INSTALMENT: Final = 12 * 2**20
_DIRECTORY_SHARE: Final = 1 / 3
_TRACES_SHARE: Final = 0.4
_TRACELESS: Final = "whole namespaces had to be forgotten, with no room left to note which"


def fair_limit(sizes: Iterable[int], budget: float) -> float:
    """The highest limit on each that brings the sum within budget: the largest give way first."""
    remaining = sorted(sizes, reverse=True)
    while len(remaining) > 1 and remaining[-1] * len(remaining) <= budget:
        budget -= remaining.pop()
    return budget / max(len(remaining), 1)


def make_room(engine: Registry, memory: float, store: float, now: float) -> Iterator[list[Alert]]:
    """Gets within both limits, a namespace at a time. Any other call can come in between."""
    engine.traces.room = (memory if engine.store.is_local else min(memory, store)) * _TRACES_SHARE
    engine.traces.expire(now)
    if engine.stored > store:
        yield from _trim_the_largest(engine, store, now)
    most_namespaces = max(memory, LEAST_MEMORY) * _DIRECTORY_SHARE / RECORD_BYTES
    if engine.stored > store or len(engine.records) > most_namespaces:
        yield from _remove_the_oldest(engine, store, most_namespaces, now)
    if engine.cached > memory:
        yield from _empty_the_cache(engine, memory, now)


def fit_in_memory(engine: Registry, space: Resident, share: float, now: float) -> list[Alert]:
    return evict(engine, space, Resident.weigh, share * _PAID_DOWN_TO, now)


def _pay(
    engine: Registry, space: Resident, measure: Measure, share: float, now: float
) -> Iterator[list[Alert]]:
    """Many segments go in instalments, so that no one of them is a long pause."""
    goal = share * _PAID_DOWN_TO
    while engine.spaces.get(space.name) is space:
        size = measure(space)
        is_last = size - _INSTALMENT <= goal or space.archive.size < _INSTALMENT
        yield evict(engine, space, measure, goal if is_last else size - _INSTALMENT, now)
        if is_last:
            return


def _empty_the_cache(engine: Registry, memory: float, now: float) -> Iterator[list[Alert]]:
    spaces = sorted(engine.spaces.values(), key=lambda space: space.head.heard)
    large = max(memory * _DEAR_TO_LOAD, LEAST_MEMORY)
    busy = [s for s in spaces if s.weight > large and s.head.heard > now - IDLE_AFTER]
    free = memory - engine.cached + sum(space.weight for space in spaces)
    share = max(fair_limit((space.weight for space in busy), free * _BUSY_SHARE), LEAST_MEMORY)
    for space in busy:
        if space.weight > share:
            yield from _pay(engine, space, Resident.weigh, share, now)
    for name in [space.name for space in spaces if space not in busy]:
        if engine.cached <= memory:
            return
        if name in engine.spaces:
            engine.unload(engine.spaces[name])
            yield []


def _trim_the_largest(engine: Registry, store: float, now: float) -> Iterator[list[Alert]]:
    def stored_size(space: Resident) -> int:
        space.save(engine.store)
        return space.stored_size()

    sizes = {name: record.size for name, record in engine.records.items()}
    free = store - engine.stored + sum(sizes.values())
    share = max(fair_limit(sizes.values(), free), LEAST_STORED)
    for name in [name for name, size in sizes.items() if size > share]:
        was_unloaded = name not in engine.spaces
        if space := engine.find(name):
            space.rewrite()
            yield from _pay(engine, space, stored_size, share, now)
            if was_unloaded and engine.spaces.get(name) is space:
                engine.unload(space)


def _remove_the_oldest(
    engine: Registry, store: float, most_namespaces: float, now: float
) -> Iterator[list[Alert]]:
    """When all are small, it is their number that takes the room."""
    records, spaces = engine.records, engine.spaces
    ranks = {name: (record.is_precious, record.heard) for name, record in records.items()}
    ranks.update((name, (each.is_precious(), each.head.heard)) for name, each in spaces.items())
    for name in sorted(ranks, key=ranks.__getitem__):
        if engine.stored <= max(store, LEAST_STORED) and len(records) <= most_namespaces:
            return
        if name == EVERY_NAMESPACE or not (space := engine.find(name)):
            continue
        alerts = evict(engine, space, lambda each: not each.is_empty(), 0, now)
        if space.head.high_water is not None:
            go_blind(space, space.head.heard + engine.timing.residue_retention)
        if not leave_tombstone(space, engine.traces):
            losses = engine.losses
            losses.amnesia_until = max(losses.amnesia_until, space.head.amnesia_until)
            alerts += _report_the_traceless(engine, space.now)
        engine.close_space(space)
        yield alerts


def _report_the_traceless(engine: Registry, now: float) -> list[Alert]:
    """Any namespace that looks new may now be an old one. One alert says so for them all."""
    space = engine.enter(EVERY_NAMESPACE, now)
    space.head.heard = now
    space.head.events += 1  # or else it would have the id of the last one
    report_gap(space, OUTSIDER, _TRACELESS)
    return publish(space, engine.policy)
