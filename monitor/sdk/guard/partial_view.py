"""Keeps the local engine from guessing, in a namespace that this process sees only a part of.

Other processes write there unseen, and threads report a moment after they act. The engine takes
its events for the whole history, so it is given only what holds however those gaps are filled.
"""

import asyncio
import threading
import time
from collections import OrderedDict
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from monitor.engine.verdicts.catalog import RULES
from monitor.model.alert import Alert, BranchName
from monitor.model.event import Event
from monitor.sdk.tree import BranchState

_MAX_KEYS = 20_000
_MAX_SUSPECTS = 256  # for one key


class _Key(Struct, gc=False):
    held: str | None = None  # as far as this process's own events explain it
    writer: BranchName | None = None
    suspects: dict[str, None] = {}  # digests of writes that may lose


class _Highest(NamedTuple):
    """The last position of a log, or the highest generation, with who reported it and when."""

    value: int
    actor: tuple[int, int]
    time: float


class PartialView:
    def __init__(self, reorder_wait: float) -> None:
        self._reorder_wait = reorder_wait
        self._keys: OrderedDict[tuple[str, str], _Key] = OrderedDict()
        self._highest: OrderedDict[tuple[str, str | None], _Highest] = OrderedDict()

    def translate(self, event: Event, branch: BranchState | None, real: bool) -> list[Event]:
        """The events to give the engine for this one. A draft is not `real`, and is not noted."""
        if event.position is not None or event.generation is not None:
            event = self._without_race(event, branch, real)
        if event.key is None or event.op == "restore":
            if real and event.op in ("restore", "undo"):
                self._lose_track(branch)
            return [event]
        place, told = (event.namespace, event.key), [event]
        known = self._keys.get(place)
        shown = event.digest if event.op == "read" else event.before
        if known is not None and shown in known.suspects and shown != known.held:
            # It looks like a loser's value, but another process may have written the same one.
            if event.op == "read":
                return [replace(event, digest=None, inspect=True)]
            told.insert(0, Event(event.namespace, "write", key=event.key, digest=shown))
        if not real:
            return told
        if event.op == "write":
            if branch is not None and event.digest is not None:
                known = self._suspect(place, known or _Key(), branch, event.digest)
            if known is not None:
                known.held, known.writer = event.digest, branch.id if branch else None
        elif known is not None and event.op in ("read", "undo") and not event.snapshot:
            is_taken_out = event.op == "undo" and branch is not None and known.writer == branch.id
            if event.digest is not None or is_taken_out:
                known.held = event.digest
        return told

    def _suspect(
        self, place: tuple[str, str], known: _Key, branch: BranchState, digest: str
    ) -> _Key:
        """Remember a write until its branch has survived."""
        self._keys[place] = known
        self._keys.move_to_end(place)
        known.suspects.pop(digest, None)
        known.suspects[digest] = None
        branch.suspect_writes.append((known, digest))
        if len(known.suspects) > _MAX_SUSPECTS:
            del known.suspects[next(iter(known.suspects))]
        if len(self._keys) > _MAX_KEYS:
            self._keys.popitem(last=False)
        return known

    def _lose_track(self, branch: BranchState | None) -> None:
        """Its writes may be gone, and the event does not say what the keys hold now."""
        for each in branch.subtree() if branch else ():
            for known, digest in each.suspect_writes:
                if known.held == digest:
                    known.held = None

    def survived(self, branch: BranchState) -> None:
        while branch.suspect_writes:
            known, digest = branch.suspect_writes.pop()
            known.suspects.pop(digest, None)

    def _without_race(self, event: Event, branch: BranchState | None, real: bool) -> Event:
        """Hide a position or generation that goes back, if two threads may have raced."""
        is_log = event.position is not None
        value = event.position if is_log else event.generation
        if value is None or event.op in ("fork", "restore"):
            return event
        place, actor, now = (event.namespace, event.key if is_log else None), _actor(), time.time()
        highest = self._highest.get(place)
        if highest is not None and value < highest.value:
            could_act_from = branch.born if branch else now - self._reorder_wait
            if highest.actor != actor and highest.time >= could_act_from:
                if is_log:  # on a log of its own, it still counts for the barrier
                    return replace(event, key=f"{event.key} at {value}")
                return replace(event, generation=None)
        if real and (is_log or highest is None or value > highest.value):
            self._highest.pop(place, None)
            self._highest[place] = _Highest(value, actor, now)
            if len(self._highest) > _MAX_KEYS:
                self._highest.popitem(last=False)
        return event


def is_guess(alert: Alert) -> bool:
    """Whether writes that this process never saw could explain it."""
    if RULES[alert.rule].topic == "unseen_write":
        return True
    if alert.effect is None:
        return False
    # A look with no digest, after the abort: the leftover may have been repaired since.
    look, earlier = alert.evidence[alert.effect], alert.evidence[: alert.effect]
    return look.op == "read" and look.digest is None and any(e.op == "abort" for e in earlier)


def _actor() -> tuple[int, int]:
    """One thread or task reports its acts in the order in which it makes them."""
    try:
        return threading.get_ident(), id(asyncio.current_task())
    except RuntimeError:
        return threading.get_ident(), 0
