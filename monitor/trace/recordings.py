"""Tells separate recordings from the parts of one, where their runs have the same names.

Files that share a namespace are parts of one recording. Others usually are too, since a run can
span namespaces. But a branch has one fate, so if it commits in one file and is rolled back in
another, the names have been used twice, and cannot tie any of those files together.
"""

from collections.abc import Iterable, Iterator
from hashlib import blake2b

from msgspec.structs import replace

from monitor.codec.spool import Spool
from monitor.model.event import Event

_Name = tuple[str | None, str | None]  # run and branch


def first_of_each_group(ties: Iterable[set[str]]) -> dict[str, str]:
    """For each namespace, the one that stands for all that a chain of these sets ties it to."""
    groups: dict[str, set[str]] = {}
    for names in ties:
        known = {id(group): group for name in names if (group := groups.get(name))}.values()
        merged = max(known, key=len, default=set[str]())
        moved = names.union(*(group for group in known if group is not merged))
        merged |= moved
        groups.update(dict.fromkeys(moved, merged))
    distinct = {id(group): group for group in groups.values()}.values()
    return {name: first for group in distinct for first in [min(group)] for name in group}


def contradiction(events: Spool, recordings: dict[str, str]) -> _Name | None:
    """A branch that only commits in one recording, and is only rolled back in another."""
    identified = _identified(events, recordings)
    retries = {(event.run, event.branch) for event in events if event.retry_of == event.branch}
    ends: dict[_Name, dict[str, set[str]]] = {}
    for event in events:
        name, recording = (event.run, event.branch), recordings[event.namespace]
        if event.op in ("commit", "abort") and (recording, event.run) not in identified:
            ends.setdefault(name, {}).setdefault(recording, set()).add(event.op)
    for name, seen in ends.items():
        if name not in retries and {"commit"} in seen.values() and {"abort"} in seen.values():
            return name
    return None


def kept_apart(events: Spool, recordings: dict[str, str]) -> Iterator[Event]:
    """Each run with no `run_id` gets that of its recording."""
    identified = _identified(events, recordings)
    forked = {(event.namespace, event.run, event.branch) for event in events if event.op == "fork"}
    ids = {
        name: blake2b(name.encode(), digest_size=8).hexdigest() for name in {*recordings.values()}
    }

    def marked(event: Event) -> Event:
        recording = recordings[event.namespace]
        may_be_first = (
            event.op == "fork" or (event.namespace, event.run, event.branch) not in forked
        )
        if event.run is None or not may_be_first or (recording, event.run) in identified:
            return event
        return replace(event, run_id=ids[recording])

    return map(marked, events)


def _identified(events: Spool, recordings: dict[str, str]) -> set[tuple[str, str | None]]:
    return {(recordings[event.namespace], event.run) for event in events if event.run_id}
