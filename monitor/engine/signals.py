"""What the engine's core notices. Rules listen, so the core need not know them.

A listener files a finding or appends a verdict. Its first argument is the namespace.
"""

from collections.abc import Callable
from typing import Generic, ParamSpec, get_args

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


EVENT: dict[str, Signal[[Space, Branch, Event]]] = {op: Signal() for op in get_args(Op)}
"""By op: an event, before it changes anything."""
RETRIED: Signal[[Space, Branch, Branch, Branch | None]] = Signal()
"""A new branch, the one that it retries, and the ended one whose name it took."""
WROTE: Signal[[Space, Branch, Step]] = Signal()
ADVANCED: Signal[[Space, Branch, Event, int, LogPosition | None]] = Signal()
"""With its moment, and the slot that was the log's last."""
DIRTY_READ: Signal[[Space, Branch, Event, int, Step, int, bool]] = Signal()
"""A read, its moment, the value of a branch that has not survived, the moment whose state it
saw, and whether only its digest says so."""
READ_AFTER_ERASURE: Signal[[Space, Branch, Event, int, Step, int]] = Signal()
"""The same, of any value of a key from which a write has been erased."""
SAW_UNREPORTED: Signal[[Space, Branch, Event, Key, str]] = Signal()
"""A read or a `before` showed this digest, which no event wrote."""
ROLLBACK_CONTRADICTED: Signal[[Space, Branch, Event, Key, Exhibit]] = Signal()
"""The first look after this blind rollback did not find what it should have left."""
RACED: Signal[[Space, Branch, Step, Step]] = Signal()
"""The branch's restore of a key, and another process's change that may be on either side."""
LEFT_NEW_VALUE: Signal[[Space, Branch, Step, Branch | None]] = Signal()
"""The branch's undo left what no event wrote: in place of that other branch's write, if any."""
ERASED: Signal[[Space, Branch, Step, Step]] = Signal()
"""The branch's rollback, and a write from outside its subtree that it went below."""
ROLLED_BACK: Signal[[Space, Branch, list[str]]] = Signal()
"""An undo or a restore is done with these keys."""
COMMITTED: Signal[[Space, Branch, Event]] = Signal()
SURVIVED: Signal[[Space, list[Branch]]] = Signal()
ENDED: Signal[[Space, Branch, list[int], int]] = Signal()
"""With the branches whose state it changed, and the moment of the commit or abort."""
ENDED_AGAIN: Signal[[Space, Branch, Event]] = Signal()
"""An outcome that contradicts the one which stands."""
FELL_SILENT: Signal[[Space, Branch]] = Signal()
FOUND_GAP: Signal[[Space, Branch, str, Exhibit | None]] = Signal()
"""Of a branch, or of the namespace: why, and the event that shows it."""
CONCLUDED: Signal[[Space, Verdict]] = Signal()
"""A verdict is about to become an alert, and can still be changed."""
CONDEMNED: Signal[[Space, list[Branch], SentAlert]] = Signal()
"""An alert has ordered these invalidated."""
SWEEPING: Signal[[Space, float]] = Signal()
"""What was settled by that time is about to be forgotten."""
