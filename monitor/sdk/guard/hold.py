"""Keeps others out of wrapped mappings, so that a rollback or a reconcile is one step to them."""

import os
import threading
import time
from collections.abc import Iterable
from typing import Self

from monitor.sdk.tree import BranchState, Participant

HOLD_TIMEOUT = 60.0


class Hold:
    """For `with`. Entering it waits until nobody else holds one of its stores."""

    def __init__(self, holds: "Holds", stores: set[Participant], timeout: float) -> None:
        self._holds, self._timeout = holds, timeout
        self.stores = stores
        self.deadline = 0.0  # without one, the holder could wait for ever on a barred thread
        self.insider: BranchState | None = None  # it and its descendants are never barred
        self.holder = os.getpid(), threading.get_ident()

    def __enter__(self) -> Self:
        with self._holds.lock:
            # It takes all of them at once, or two holders could wait for each other.
            self._holds.wait_for(self.stores, None)
            self.deadline = time.monotonic() + self._timeout
            self._holds.active.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        with self._holds.lock:
            self._holds.active.remove(self)
            self._holds.released.notify_all()

    def bars(self, branch: BranchState | None) -> bool:
        process, thread = self.holder
        if process != os.getpid() or thread == threading.get_ident():
            return False
        return not self.lets_in(branch) and time.monotonic() < self.deadline

    def lets_in(self, branch: BranchState | None) -> bool:
        return branch is not None and any(each is self.insider for each in branch.lineage())


class Holds:
    def __init__(self, lock: threading.RLock) -> None:
        self.lock = lock
        self.active: list[Hold] = []
        self.released = threading.Condition(lock)

    def on(self, stores: Iterable[Participant], timeout: float = HOLD_TIMEOUT) -> Hold:
        return Hold(self, {store for store in stores if store.can_be_held}, timeout)

    def admit(self, store: Participant, branch: BranchState | None) -> None:
        """Waits until nobody else holds it. A store that an insider goes on to is held too."""
        self.wait_for({store}, branch)
        for hold in self.active:
            if hold.lets_in(branch):
                hold.stores.add(store)

    def wait_for(self, stores: set[Participant], branch: BranchState | None) -> None:
        while barring := [e for e in self.active if e.stores & stores and e.bars(branch)]:
            self.released.wait(barring[0].deadline - time.monotonic())
