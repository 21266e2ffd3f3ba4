"""What the engine's core notices. Rules listen, so the core need not know them.

A listener takes the namespace, and then what the signal tells. It files a finding, or appends a
verdict to `space.verdicts`.
"""

from collections.abc import Callable
from typing import Final, Generic, NamedTuple, ParamSpec, get_args

from monitor.engine.state.namespace import Key, Space
from monitor.engine.state.rows import Branch, Exhibit, LogPosition, SentAlert, Step
from monitor.engine.verdicts.evidence import Verdict
from monitor.model.event import Event, Op

P = ParamSpec("P")


class Signal(Generic[P]):
    """`@signal.listen` adds a listener. On the hottest paths, the core loops over them itself."""

    __slots__ = ("listeners",)

    def __init__(self) -> None:
        self.listeners: list[Callable[P, None]] = []

    def listen(self, listener: Callable[P, None]) -> Callable[P, None]:
        self.listeners.append(listener)
        return listener

    def emit(self, *args: P.args, **kwargs: P.kwargs) -> None:
        for listener in self.listeners:
            listener(*args, **kwargs)


class Read(NamedTuple):
    reader: Branch
    event: Event
    at: int  # the moment at which the event was judged
    value: Step  # what it saw
    moment: int  # when the key was as the read saw it, which is earlier for a snapshot
    is_stale: bool = False  # the key held another value then, so only the digest names `value`


class Look(NamedTuple):
    """An event that showed what a key held: a read by its digest, or a change by its `before`."""

    branch: Branch
    event: Event
    key: Key
    digest: str


class Retry(NamedTuple):
    branch: Branch
    earlier: Branch
    namesake: Branch | None  # the ended branch whose name the retry has taken


class Gap(NamedTuple):
    branch: Branch  # or the outsider, for the namespace as a whole
    reason: str
    shown_by: Exhibit | None = None


EVENT: Final[dict[str, Signal[[Space, Branch, Event]]]] = {op: Signal() for op in get_args(Op)}
"""By op: an event has come, and has not changed anything yet."""
RETRIED: Final[Signal[[Space, Retry]]] = Signal()
WROTE: Final[Signal[[Space, Branch, Step]]] = Signal()
ADVANCED: Final[Signal[[Space, LogPosition, LogPosition | None]]] = Signal()
"""A position in a shared log was taken. The second is the one that was taken before it."""
DIRTY_READ: Final[Signal[[Space, Read]]] = Signal()
"""A read saw the value of a branch that is undecided or has lost. Most reads of a branch's own
value are left out."""
READ_AFTER_ERASURE: Final[Signal[[Space, Read]]] = Signal()
"""A read saw any value of a key from which a rollback has erased another branch's write."""
SAW_UNREPORTED: Final[Signal[[Space, Look]]] = Signal()
"""A look showed a value that no event wrote."""
ROLLBACK_CONTRADICTED: Final[Signal[[Space, Look, Exhibit]]] = Signal()
"""This rollback read nothing back, and the first look after it found the wrong value."""
RACED: Final[Signal[[Space, Step, Step]]] = Signal()
"""A restore of a key, and another process's change that may have come before it or after."""
LEFT_NEW_VALUE: Final[Signal[[Space, Step, Branch]]] = Signal()
"""An undo left a value that no event wrote, which counts as this branch's."""
ERASED: Final[Signal[[Space, Step, Step]]] = Signal()
"""A rollback has gone below a write from outside its own subtree."""
ROLLED_BACK: Final[Signal[[Space, Branch, list[str]]]] = Signal()
"""An undo or a restore is done with these keys."""
COMMITTED: Final[Signal[[Space, Branch, Event]]] = Signal()
SURVIVED: Final[Signal[[Space, list[Branch]]]] = Signal()
ENDED: Final[Signal[[Space, Branch, list[int]]]] = Signal()
"""A branch has committed or lost, which changed the state of the branches with these ids."""
ENDED_AGAIN: Final[Signal[[Space, Branch, Event]]] = Signal()
"""An outcome contradicts the one which stands."""
FELL_SILENT: Final[Signal[[Space, Branch]]] = Signal()
FOUND_GAP: Final[Signal[[Space, Gap]]] = Signal()
"""Events are missing, or cannot be judged."""
CONCLUDED: Final[Signal[[Space, Verdict]]] = Signal()
"""A verdict is about to become an alert, and can still be downgraded."""
CONDEMNED: Final[Signal[[Space, list[Branch], SentAlert]]] = Signal()
"""An alert has ordered these branches invalidated."""
SWEEPING: Final[Signal[[Space, float]]] = Signal()
"""What was settled by that time is about to be forgotten."""
