"""What an automatic undo must keep.

An attempt that finds a key absent and creates it may be claiming the right to pay. Taking that
claim out would let the retry pay again. A leftover can be repaired, and a second payment cannot.
"""

import time
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from monitor.engine.verdicts.catalog import RULES
from monitor.model.event import ABSENT, Op
from monitor.model.policy import Policy


class Claims:
    """The keys that an attempt, with its descendants, found absent and created."""

    def __init__(self) -> None:
        self.made: set[tuple[str, str]] = set()
        self._absent: set[tuple[str, str]] = set()
        self._written: set[tuple[str, str]] = set()
        self._searched: dict[str, tuple[str, ...]] = {}  # prefixes, by namespace

    def note(self, namespace: str, op: Op, fields: Mapping[str, Any]) -> None:
        """Takes each event of the attempt."""
        searched, key = self._searched.get(namespace, ()), fields.get("key")
        if key is None:
            if op == "read" and not fields["prefix"].startswith(searched):
                self._searched[namespace] = (*searched, fields["prefix"])
        elif (place := (namespace, key)) in self._written:
            return
        elif op == "read" and fields.get("digest") == ABSENT:
            # An inspection is the adapter's look before a write, and not the application's.
            if not fields.get("inspect") or key.startswith(searched):
                self._absent.add(place)
        elif op == "write":
            self._written.add(place)
            is_new = fields.get("before") == ABSENT
            if place in self._absent or (is_new and key.startswith(searched)):
                self.made.add(place)


class UndoScope(NamedTuple):
    """Which keys an automatic undo takes out."""

    policy: Policy
    patterns: tuple[str, ...]  # of the keys that go even if they look like claims

    @classmethod
    def of(cls, undo: bool | str | Iterable[str], policy: Policy) -> "UndoScope | None":
        """From an `undo=` argument. None says that nothing is undone."""
        if not undo:
            return None
        patterns = () if undo is True else (undo,) if isinstance(undo, str) else tuple(undo)
        if not all(isinstance(each, str) for each in patterns):
            raise TypeError('undo takes True, or patterns of keys such as ["counters/*"]')
        return cls(policy, patterns)

    def covers(self, namespace: str, key: str, is_claim: bool) -> bool:
        if is_meant_to_stay(self.policy, namespace, key):
            return False
        return not is_claim or any(fnmatchcase(key, each) for each in self.patterns)


def is_meant_to_stay(policy: Policy, namespace: str, key: str) -> bool:
    """Whether the policy mutes a leftover there."""
    return any(
        RULES[name].topic == "leftover" and policy.is_muted(name, namespace, key, time.time())
        for mute in policy.mutes
        for name in mute.rules
    )
