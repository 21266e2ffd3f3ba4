"""What an automatic undo must keep.

A claim is a write that may stop a retry from paying again. The attempt looked at a key, and then
created it or put something new in it, such as an order's id in a list. Taking the claim out would
let the retry pay again. A leftover can be repaired, and a second payment cannot.

A number that changes is taken for a counter, and a removal for a job that must go back.
"""

import logging
import time
from collections.abc import Iterable, Mapping, Set
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from monitor.engine.verdicts.catalog import RULES
from monitor.model.event import ABSENT, Op
from monitor.model.policy import Policy
from monitor.sdk.report.canonical import canonical
from monitor.sdk.report.digests import NoValue

log = logging.getLogger("rollwatch")

Place = tuple[str, str]  # a namespace and a key


class Claims:
    """What an attempt, with its descendants, has read and written, and which writes are claims."""

    def __init__(self) -> None:
        self.made: set[Place] = set()
        self.relied_on: set[Place] = set()  # read, and then changed in any way
        self.writers: dict[Place, set[str]] = {}  # the names of the branches
        self._found: dict[Place, str | None] = {}  # what it read before it wrote
        self._searched: dict[str, tuple[str, ...]] = {}  # prefixes, by namespace
        self._adds_nothing: Place | None = None  # of the write that is about to be reported

    def compare(self, namespace: str, key: str, old: object, new: object) -> None:
        """Call it just before a write is reported. Otherwise its values count as unknown."""
        try:
            self._adds_nothing = None if _adds(old, new) else (namespace, key)
        except Exception:  # the values' own methods run here, and may raise anything
            self._adds_nothing = None

    def note(self, namespace: str, branch: str, op: Op, fields: Mapping[str, Any]) -> None:
        """Takes each event of the attempt."""
        searched, key = self._searched.get(namespace, ()), fields.get("key")
        if key is None:
            if op == "read" and not fields["prefix"].startswith(searched):
                self._searched[namespace] = (*searched, fields["prefix"])
            return
        place = namespace, key
        # An inspection is the adapter's look before a write, and not the application's.
        is_seen = key.startswith(searched) or (op == "read" and not fields.get("inspect"))
        if is_seen and place not in self.writers and op in ("read", "write"):
            found = fields.get("digest" if op == "read" else "before")
            if self._found.get(place) != ABSENT and (found is not None or place not in self._found):
                self._found[place] = found
        if op == "write":
            self.writers.setdefault(place, set()).add(branch)
            if place in self._found:
                self._note_change(place, fields.get("digest"))
            self._adds_nothing = None

    def _note_change(self, place: Place, digest: str | None) -> None:
        found = self._found[place]
        if digest is None or digest != found:
            self.relied_on.add(place)
            if found == ABSENT or (digest != ABSENT and place != self._adds_nothing):
                self.made.add(place)

    def is_inside_a_value(self, place: Place) -> bool:
        """Whether it is a claim in a key that was there before."""
        return place in self.made and self._found.get(place, ABSENT) != ABSENT


def _adds(old: Any, new: Any) -> bool:
    """Whether `new` holds anything that `old` did not, other than different numbers."""
    if NoValue.UNKNOWN is old or NoValue.UNKNOWN is new:
        return True
    if _is_number(old) and _is_number(new):
        return False
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return any(key not in old or _adds(old[key], new[key]) for key in new)
    if isinstance(old, Set) and isinstance(new, Set):
        return not new <= old
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        if len(new) < len(old):
            return not set(map(canonical, new)) <= set(map(canonical, old))
        return len(new) > len(old) or any(map(_adds, old, new))
    return canonical(old) != canonical(new)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


class UndoScope(NamedTuple):
    """Which keys an automatic undo takes out."""

    policy: Policy
    patterns: tuple[str, ...]  # of the keys that go even if they look like claims
    warned: set[str]  # the namespaces that have had the warning of `covers`

    @classmethod
    def of(cls, undo: bool | str | Iterable[str], policy: Policy) -> "UndoScope | None":
        """From an `undo=` argument. None says that nothing is undone."""
        if not undo:
            return None
        patterns = () if undo is True else (undo,) if isinstance(undo, str) else tuple(undo)
        if not all(isinstance(each, str) for each in patterns):
            raise TypeError('undo takes True, or patterns of keys such as ["counters/*"]')
        return cls(policy, patterns, set())

    def covers(self, namespace: str, key: str, is_claim: bool, was_read: bool) -> bool:
        """It warns of a write that goes although the attempt may have relied on it."""
        if is_meant_to_stay(self.policy, namespace, key):
            return False
        if any(fnmatchcase(key, each) for each in self.patterns):
            return True
        if was_read and not is_claim and namespace not in self.warned:
            self.warned.add(namespace)
            log.warning(
                "undo takes back %r in %r, which the failed attempt had read and then counted or "
                "removed. If that change is what stops a retry from repeating a payment, give the "
                "claim a key of its own. If not, name the key in undo=[...] to end this warning.",
                key,
                namespace,
            )
        return not is_claim


def is_meant_to_stay(policy: Policy, namespace: str, key: str) -> bool:
    """Whether the policy mutes a leftover there."""
    return any(
        RULES[name].topic == "leftover" and policy.is_muted(name, namespace, key, time.time())
        for mute in policy.mutes
        for name in mute.rules
    )
