"""Tells at a glance whether events might belong in another order than that of their stamps.

Nearly all pass, and are never searched. It may suspect too much, which costs only time.
"""

from math import inf
from typing import final

from mypy_extensions import mypyc_attr

from monitor.engine.order.stretch import ROLLBACKS, Name, Past
from monitor.model.event import Event


@final
@mypyc_attr(acyclic=True)
class _Note:
    """What the latest event on a key has left."""

    __slots__ = ("changed", "digest", "due", "latest", "source")

    def __init__(
        self, digest: str | None, changed: int, latest: int, source: str | None, due: float
    ) -> None:
        self.digest = digest
        self.changed = changed  # the `seq` of the key's last change
        self.latest = latest  # and of its last event
        self.source = source
        self.due = due


class Screen:
    """Notes on one namespace's recent events, which it takes in the order of their arrival.

    Each note ends when its event is due, and can no longer be moved.
    """

    def __init__(self, past: Past) -> None:
        self._past = past
        self._clocked_until = -inf
        self._has_families = past.has_families()
        self._keys: dict[str, _Note] = {}
        self._replaced: dict[str | None, _Note] = {}  # by digest, of any key: what replaced it
        # The same from before the last `forget`, which can then drop them without looking.
        self._older_keys: dict[str, _Note] = {}
        self._older_replaced: dict[str | None, _Note] = {}
        # The last number of each log, of the generations, and of each run, with its `seq`.
        self._counters: dict[tuple[str, str | None], tuple[int, int, float]] = {}
        self._parents: dict[Name, str | None] = {}
        self._forked: dict[Name, float] = {}  # or named as a parent
        self._rolling_back: dict[Name, float] = {}

    def suspects(self, events: list[Event], now: float, due: float) -> bool:
        """Notes that ended by `now` do not count. This is on the worker's hot path."""
        keys, replaced, suspect = self._keys, self._replaced, False
        if any(event.source is not None and not event.exact for event in events):
            self._clocked_until = due
        for event in events:
            op, key, seq, source = event.op, event.key, event.seq or 0, event.source
            if key is None or op == "advance":
                suspect |= self._suspects_unkeyed(event, now, due)
                continue
            found = digest = event.digest
            if is_read := op == "read":
                if digest is None or event.snapshot:
                    continue
            else:
                found = event.before
                if self._has_families or event.generation is not None:
                    suspect |= self._suspects_unkeyed(event, now, due)
            note = keys.get(key) or self._older_keys.get(key)
            if note is None or note.due <= now:
                held, changed, latest = found, 0, seq
            else:
                held, changed, latest = note.digest, note.changed, note.latest
                if seq < (changed if is_read else latest):
                    suspect = True
                elif found is not None and found != held:
                    suspect |= held is not None or source != note.source
                elif op == "write":
                    earlier = replaced.get(digest) or self._older_replaced.get(digest)
                    suspect |= digest == held or (earlier is not None and earlier.due > now)
                elif found is None:  # nothing says that the undo came after the other's event
                    suspect |= source != note.source
            note = _Note(digest, changed if is_read else seq, max(seq, latest), source, due)
            keys[key] = note
            if not is_read and held is not None:
                replaced[held] = note
        return suspect and self._clocked_until > now

    def _suspects_unkeyed(self, event: Event, now: float, due: float) -> bool:
        op, name, suspect = event.op, (event.run, event.branch), False
        if event.position is not None:
            suspect = self._goes_back(("log", event.key), event.position, event, now, due)
        elif event.generation is not None and op in ("write", "commit"):
            suspect = self._goes_back(("generation", None), event.generation, event, now, due)
        if op == "abort" or (op in ROLLBACKS and event.before is None):
            self._rolling_back[name] = due
        self._has_families |= event.parent is not None
        if event.run is None or not (self._has_families or op == "fork"):
            return suspect
        is_out_of_turn = self._goes_back(("run", event.run), 0, event, now, due)
        if not self._has_families:
            return suspect
        if op == "fork":
            suspect |= self._forked.get(name, now) > now
            self._parents[name] = event.parent
            self._forked[name] = self._forked[event.run, event.parent] = due
        line = self._past.ancestors(name, self._parents)
        return suspect or is_out_of_turn or any(self._rolling_back.get(n, now) > now for n in line)

    def _goes_back(
        self, counter: tuple[str, str | None], number: int, event: Event, now: float, due: float
    ) -> bool:
        last, seq = self._counters.get(counter), event.seq or 0
        self._counters[counter] = (number, seq, due)
        return last is not None and last[2] > now and (number < last[0] or seq < last[1])

    def forget(self, now: float) -> None:
        """Call it when all that was noted before the last call has ended."""
        self._older_keys, self._keys = self._keys, {}
        self._older_replaced, self._replaced = self._replaced, {}
        self._counters = {name: last for name, last in self._counters.items() if last[2] > now}
        self._rolling_back = {name: due for name, due in self._rolling_back.items() if due > now}
        self._forked = {name: due for name, due in self._forked.items() if due > now}
        self._parents = {name: each for name, each in self._parents.items() if name in self._forked}


def is_suspect(events: list[Event], past: Past) -> bool:
    has_clock = any(event.clock is not None for event in events)
    return has_clock and Screen(past).suspects(events, 0.0, 1.0)
