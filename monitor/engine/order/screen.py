"""Tells at a glance whether events might belong in another order than that of their stamps.

Nearly all pass, and are never searched. It may suspect too much, which costs only time.
"""

from collections.abc import Sequence
from math import inf
from typing import Any

from monitor.engine.order.stretch import ROLLBACKS, Name, Past, ancestors
from monitor.model.event import Event

# A key's digest, the `seq` of its last change and of its last event, that event's run, branch
# and source, and whether several sources have stamped the key's events.
_Note = tuple[str | None, int, int, str | None, str | None, str | None, bool, float]


class Screen:
    """One namespace's recent events, taken in any order.

    Each note ends with the time until which its event can still be moved.
    """

    __slots__ = (
        *("_sourced_until", "_nested", "_keys", "_older_keys", "_loose", "_gone"),
        *("_older_gone", "_counters", "_past", "_runs", "_parents", "_marks"),
    )

    def __init__(self, past: Past) -> None:
        self._sourced_until = -inf
        self._nested = past.has_families()
        self._keys: dict[str, _Note] = {}
        self._older_keys: dict[str, _Note] = {}  # from before the last `forget`
        # Keys whose order rests on the stamps of one process, which is fine while no other joins.
        self._loose: dict[str, float] = {}
        self._gone = _digests()  # those that were replaced, on any key
        self._older_gone = _digests()
        self._counters: dict[str | None, tuple[int, int, float]] = {}  # a number and its `seq`
        self._past = past
        self._runs: dict[str | None, tuple[int, float]] = {}  # the `seq` of the last event
        self._parents: dict[Name, str | None] = {}
        self._marks: dict[tuple[str, str | None, str | None], float] = {}  # what branches were

    def suspects(self, events: Sequence[Event], now: float, due: float) -> bool:
        """Notes that ended by `now` do not count. This is on the worker's hot path."""
        keys, older, gone, suspect = self._keys, self._older_keys, self._gone, False
        for event in events:
            if event.source is not None and not event.exact:
                self._sourced_until = due
                break
        for event in events:
            op, key, seq = event.op, event.key, event.seq or 0
            if key is None or op == "advance":
                suspect |= self._suspects_unkeyed(event, seq, now, due)
                continue
            before = digest = event.digest
            if is_read := op == "read":
                if digest is None or event.snapshot:
                    continue
            else:
                before = event.before
                if self._nested:
                    suspect |= self._suspects_family(event, seq, now, due)
                if event.generation is not None and op == "write":
                    suspect |= self._suspects_counter(None, event.generation, seq, now, due)
            last = keys.get(key) or older.get(key)
            if last is None or last[7] <= now:
                held, changed, latest, is_shared = before, 0, seq, False
            else:
                held, changed, latest, run, branch, source, is_shared, _ = last
                is_shared = is_shared or source != event.source
                if seq < (changed if is_read else latest):
                    suspect = True
                elif before is not None and before != held:
                    suspect |= held is not None
                    self._loose[key] = due
                elif op == "write":
                    replaced = gone.get(digest) or self._older_gone.get(digest, now)
                    suspect |= digest == held or replaced > now
                elif before is None and (run != event.run or branch != event.branch):
                    self._loose[key] = due
                if is_shared and self._loose and self._loose.get(key, now) > now:
                    suspect = True
            if not is_read:
                changed = latest = seq
                if held is not None:
                    gone[held] = due
            elif seq > latest:
                latest = seq
            run, branch, source = event.run, event.branch, event.source
            keys[key] = (digest, changed, latest, run, branch, source, is_shared, due)
        return suspect and self._sourced_until > now

    def _suspects_unkeyed(self, event: Event, seq: int, now: float, due: float) -> bool:
        suspect = False
        if self._nested or event.parent is not None:
            self._nested = True
            suspect = self._suspects_family(event, seq, now, due)
        elif event.op == "fork":
            self._runs[event.run] = (seq, due)
        elif event.op == "abort":
            self._marks["rolling back", event.run, event.branch] = due
        if event.position is not None:
            return self._suspects_counter(event.key, event.position, seq, now, due) or suspect
        if event.generation is not None and event.op == "commit":
            return self._suspects_counter(None, event.generation, seq, now, due) or suspect
        return suspect

    def _suspects_family(self, event: Event, seq: int, now: float, due: float) -> bool:
        op, run, name, marks = event.op, event.run, (event.run, event.branch), self._marks
        if run is None:
            return False
        last, self._runs[run] = self._runs.get(run), (seq, due)
        suspect = last is not None and last[1] > now and seq < last[0]
        if op == "fork":
            suspect |= marks.get(("a parent", *name), now) > now
            self._parents[name] = event.parent
            marks["forked", *name] = marks["a parent", run, event.parent] = due
        elif op == "abort" or (op in ROLLBACKS and event.before is None):
            marks["rolling back", *name] = due
        line = ancestors(name, self._parents, self._past)
        return suspect or any(marks.get(("rolling back", *each), now) > now for each in line)

    def _suspects_counter(
        self, name: str | None, number: int, seq: int, now: float, due: float
    ) -> bool:
        last = self._counters.get(name)
        self._counters[name] = (number, seq, due)
        return last is not None and last[2] > now and (number < last[0] or seq < last[1])

    def forget(self, now: float) -> None:
        """Call it when all that was noted before the last call has ended."""
        self._older_keys, self._keys = self._keys, {}
        self._older_gone, self._gone = self._gone, _digests()
        self._runs, self._counters = _current(self._runs, now), _current(self._counters, now)
        self._loose = {key: due for key, due in self._loose.items() if due > now}
        marks = self._marks = {mark: due for mark, due in self._marks.items() if due > now}
        self._parents = {n: each for n, each in self._parents.items() if ("forked", *n) in marks}


def _digests() -> dict[str | None, float]:
    """A dict with only text for keys keeps no hashes, and goes to the text for each."""
    return {None: 0.0}


def _current(notes: dict[Any, Any], now: float) -> dict[Any, Any]:
    return {name: note for name, note in notes.items() if note[-1] > now}


def is_suspect(events: Sequence[Event], past: Past) -> bool:
    has_source = any(event.clock is not None for event in events)
    return has_source and Screen(past).suspects(events, 0.0, 1.0)
