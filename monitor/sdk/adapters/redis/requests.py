"""One call of the script, and the slots that make it run once however often it is sent."""

import os
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any

from msgspec import json

from monitor.sdk.tree import BranchState

_MOST_UNANSWERED = 256


@dataclass(slots=True)
class Member:
    """A branch, as the script is told of it."""

    id: str  # a name may be used again
    run: str
    name: str
    state: str = "open"
    has_joined: bool = False
    gap: str = ""  # why the script has not seen all that it did


@dataclass(slots=True, eq=False)
class Request:
    header: dict[str, Any]
    keys: list[object]
    branches: Sequence[BranchState]
    body: list[object] = field(default_factory=list)
    newcomers: list[Member] = field(default_factory=list)
    forks: dict[str, BranchState] = field(default_factory=dict)  # that its reply may report
    carried: "list[Request]" = field(default_factory=list)  # unanswered, so it gets their events

    def arguments(self) -> list[object]:
        """What follows the script's name in an EVAL."""
        return [len(self.keys), *self.keys, json.encode(self.header), *self.body]


class Slots:
    """Redis keeps the last answer of each slot, so the room taken does not grow with traffic.

    Every step is one operation on a deque, and so needs no lock.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._process = os.getpid()
        self._free: deque[tuple[str, int]] = deque()
        self._unanswered: deque[Request] = deque(maxlen=_MOST_UNANSWERED)

    def assign(self, request: Request) -> None:
        if self._process != os.getpid():
            self._start()
        try:
            slot, number = self._free.pop()
        except IndexError:
            slot, number = token_hex(8), 0
        try:
            while self._unanswered:
                request.carried.append(self._unanswered.popleft())
                request.forks |= request.carried[-1].forks
        except IndexError:  # another thread took the last one
            pass
        unanswered = [(each.header["slot"], each.header["number"]) for each in request.carried]
        request.header.update(slot=slot, number=number + 1, unanswered=unanswered)

    def answered(self, request: Request) -> None:
        self._free.append((request.header["slot"], request.header["number"]))

    def refused(self, request: Request) -> None:
        self._unanswered.extend(request.carried)
        self.answered(request)

    def unanswered(self, request: Request) -> None:
        """It may have run, or may still be on its way. The next request settles that."""
        self._unanswered.extend([*request.carried, request])
        request.carried = []
