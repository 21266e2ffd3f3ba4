"""Signs of a process that the worker has not heard of, such as one that is stalled from its start.

Nothing announces such a process but the values that it leaves.
"""

from monitor.engine.order.stretch import Past, found_by, is_change
from monitor.engine.state.rows import LOST
from monitor.engine.state.versions import with_digest
from monitor.model.event import Event
from monitor.model.parts import is_about_a_row


def shows_a_stranger(events: list[Event], past: Past) -> bool:
    """Whether one of these, which are next to be judged, finds a value that no event left there."""
    space = past.space()
    holds: dict[str, str | None] = {}
    for event in events:
        key, found = event.key, found_by(event)
        if key is None:
            if is_change(event):
                return False  # any value may follow the rollback of a whole prefix
        elif found is not None:
            held = holds[key] if key in holds else space.digest_of(key) if space else None
            if held is None or held == found:
                holds[key] = event.digest
            elif _needs_a_writer(event, found, past):
                return True
        elif is_change(event):
            holds[key] = event.digest
    return False


def _needs_a_writer(event: Event, found: str, past: Past) -> bool:
    """A row may be changed by any client, and a read of a survivor's old value may be stale."""
    if event.since is not None or is_about_a_row(event):
        return False
    space = past.space()
    key = space.keys.get(event.key or "") if space else None
    if event.op != "read" or space is None or key is None:
        return True
    twin = next(with_digest(space, key, found), None)
    return twin is None or space.branch(twin.branch).state == LOST
