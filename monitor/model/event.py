"""What a fleet reports. The field names are the public format of docs/events.md."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import force_setattr

Op = Literal[
    "fork", "read", "write", "advance", "undo", "restore", "replay", "commit", "abort", "presence"
]
Status = Literal["start", "alive", "end"]
EffectStatus = Literal["sent", "done", "failed", "kept"]

ABSENT = ""
"""The digest of a key that holds nothing. `None` is a digest that nobody reported."""
RETRIED_BY = "retried_by"
"""A label on the fork of a task queue's attempt. It names the queue."""
RETRY_WITHIN = "retry_within"
"""A label on its abort, if a retry is to come: the whole seconds until the last one is due."""
SEARCHED_BY = "searched_by"
"""A label on a read that a search for similar points returned. It names the call."""
INCREMENT = "increment"
"""A label on a write that added to the old value, and so kept whatever was wrong with it."""


class Event(Struct, frozen=True, gc=False, omit_defaults=True, forbid_unknown_fields=True):
    """One step of a branch or an outsider. The engine takes only events that were validated."""

    namespace: str
    op: Op
    run: str | None = None
    branch: str | None = None
    seq: int | None = None
    key: str | None = None
    digest: str | None = None
    before: str | None = None
    prefix: str | None = None
    generation: int | None = None
    count: int | None = None
    parent: str | None = None
    retry_of: str | None = None
    journal_key: str | None = None
    position: int | None = None
    expected: str | None = None
    snapshot: bool = False
    inspect: bool = False
    irreversible: bool = False
    ts: float | None = None  # epoch seconds
    labels: dict[str, str] | None = None
    source: str | None = None  # the process that reports it
    run_id: str | None = None
    partial: bool = False
    unordered: bool = False  # nothing proves its place among the events of its key
    gap: str | None = None
    status: Status | EffectStatus | None = None
    idempotency_key: str | None = None
    discovered: bool = False  # an integration inferred it; the application did not declare it
    exact: bool = False  # a store gave `seq`, which is otherwise microseconds on the source's clock
    acked: int | None = None  # the source's clock when Kafka acknowledged its previous presence
    shift: int = 0  # what the engine has added to `seq` to correct that clock; never sent
    since: int | None = None  # the `seq` at which the act began; it was inferred from a row

    @property
    def clock(self) -> str | None:
        """The source whose clock stamped `seq`. None says that the order is exact."""
        return None if self.exact else self.source


def share_names(event: Event, namespace: str, sibling: Event) -> None:
    """Swap in equal strings that are already in memory: a fifth of an event that is kept."""
    force_setattr(event, "namespace", namespace)
    force_setattr(event, "run", sibling.run)
    force_setattr(event, "branch", sibling.branch)
