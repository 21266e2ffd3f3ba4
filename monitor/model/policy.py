"""What a user has declared: sharing that is deliberate, effects, and stores that are atomic."""

from fnmatch import fnmatchcase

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
        """A Redis key stands for its fields and entries too, which are named `key#field`."""
        if not self.atomic:
            return False
        names = {key, key and key.partition("#")[0]}
        return any(scope.covers(namespace, name) for name in names for scope in self.atomic)
