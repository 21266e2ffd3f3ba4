"""What a recorded history still proves when some of its clocks may be off by any amount."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from monitor.engine.order.offsets import Placement
from monitor.model.event import Event

_Name = tuple[str | None, str | None]


def with_doubts(placed: Placement) -> tuple[list[Event], bool]:
    """Marks as `unordered` each event that only a loose clock puts before or after another's.

    Also returns whether damage could hide in another order.
    """
    history, on_key = placed.history, defaultdict[str | None, set[str]](set)
    for event in history:
        if clock := event.clock:
            on_key[event.key].add(clock)

    def is_unplaced(clocks: set[str]) -> bool:
        return len(clocks) > 1 and not placed.loose.isdisjoint(clocks)

    shared = {key for key, clocks in on_key.items() if key is not None and is_unplaced(clocks)}
    is_any_unplaced = is_unplaced(set[str]().union(*on_key.values()))
    strays = {name for name, clocks in _lines(history) if is_unplaced(clocks)}
    telling = _telling_values(history)

    def is_doubtful(event: Event) -> bool:
        if event.op not in ("read", "write", "advance", "undo", "restore"):
            return False
        if event.key is None or event.generation is not None:
            return is_any_unplaced
        if event.op == "read":
            return event.key in shared and (event.key, event.digest) not in telling
        return event.key in shared or (event.run, event.branch) in strays

    marked = [replace(e, unordered=True) if is_doubtful(e) else e for e in history]
    has_rollback = any(event.op in ("undo", "restore", "abort") for event in history)
    return marked, has_rollback and any(event.unordered for event in marked)


def _lines(history: list[Event]) -> Iterator[tuple[_Name, set[str]]]:
    """Each branch, with the clocks that it and its ancestors were stamped by."""
    clocks: defaultdict[_Name, set[str]] = defaultdict(set)
    parents: dict[_Name, _Name] = {}
    for event in history:
        if event.branch is not None and (clock := event.clock):
            clocks[event.run, event.branch].add(clock)
        if event.parent is not None:
            parents[event.run, event.branch] = event.run, event.parent
    for name in clocks:
        line, top = {name}, name
        while top in parents and (top := parents[top]) not in line:
            line.add(top)
        yield name, {clock for each in line for clock in clocks.get(each, ())}


def _telling_values(history: list[Event]) -> set[tuple[str | None, str | None]]:
    """Whoever read one of these read it from its only write, whatever the clocks say."""
    writes = [event for event in history if event.op == "write"]
    written = Counter((event.key, event.digest) for event in writes)
    # On any other key, a written value may have been there from the start.
    known = {e.key for e in writes if e.before is not None and (e.key, e.before) not in written}
    once = (value for value, count in written.items() if count == 1)
    return {(key, digest) for key, digest in once if key in known and digest is not None}
