"""What a user has declared: sharing that is deliberate, effects, and stores that are atomic."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase, translate
from functools import lru_cache

from msgspec import Struct


class Scope(Struct, frozen=True, kw_only=True):
    """Shell-style patterns. Without `key`, it is the whole namespace."""

    namespace: str = "*"
    key: str | None = None

    def covers(self, namespace: str, key: str | None) -> bool:
        if not fnmatchcase(namespace, self.namespace):
            return False
        return self.key is None or (key is not None and fnmatchcase(key, self.key))


class Mute(Scope, frozen=True, kw_only=True):
    rules: frozenset[str]
    reason: str
    until: float | None = None  # epoch seconds of log time


class DeclaredCall(Struct, frozen=True):
    call: str  # a shell-style pattern
    fields: tuple[str, ...] = ()  # the arguments that identify its deed; else all of them
    compensates: tuple[str, ...] = ()  # patterns of the calls that it takes back


class Policy(Struct, frozen=True):
    mutes: tuple[Mute, ...] = ()
    evictable: tuple[Scope, ...] = ()
    atomic: tuple[Scope, ...] = ()
    effects: tuple[DeclaredCall, ...] = ()

    def is_muted(self, rule: str, namespace: str, key: str | None, now: float) -> bool:
        return any(
            rule in mute.rules
            and (mute.until is None or now < mute.until)
            and mute.covers(namespace, key)
            for mute in self.mutes
        )

    def mentions(self, namespace: str, key: str) -> bool:
        """Whether this key may be forgiven what its neighbours are not."""
        scopes = (*self.mutes, *self.evictable)
        if any(each.key is not None and each.covers(namespace, key) for each in scopes):
            return True
        # A key that is not atomic is forgiven more than one that is.
        beside_atomic = any(fnmatchcase(namespace, each.namespace) for each in self.atomic)
        return beside_atomic and not self.is_atomic(namespace, key)

    @property
    def expires(self) -> bool:
        return any(mute.until is not None for mute in self.mutes)

    def is_evictable(self, namespace: str, key: str) -> bool:
        return any(scope.covers(namespace, key) for scope in self.evictable)

    def is_atomic(self, namespace: str, key: str | None) -> bool:
        if key is None:
            return any(scope.covers(namespace, None) for scope in self.atomic)
        return bool(self.atomic) and atomic_keys(self.atomic, namespace)(key)


@lru_cache(256)
def atomic_keys(scopes: tuple[Scope, ...], namespace: str) -> Callable[[str], bool]:
    """Tests a key. A Redis key stands for its fields and entries too, which are `key#field`."""
    here = [scope.key for scope in scopes if fnmatchcase(namespace, scope.namespace)]
    patterns = [translate("*" if each is None else each) for each in here]
    match = re.compile("|".join(patterns) or "(?!)").match
    return lambda key: bool(match(key) or ("#" in key and match(key.partition("#")[0])))
