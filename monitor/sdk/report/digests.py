"""Keyed hashes of values, and the form that keys take in events."""

from enum import Enum
from functools import lru_cache
from hashlib import blake2b
from typing import Final

from monitor.codec.validate import MAX_KEY_BYTES
from monitor.sdk.report.canonical import canonical


class NoValue(Enum):
    ABSENT = "the key holds nothing"
    UNKNOWN = "the value is not reported"


ABSENT: Final = NoValue.ABSENT
UNKNOWN: Final = NoValue.UNKNOWN
IMMUTABLE: Final = frozenset({str, int, float, bool, bytes, type(None), NoValue})


class Digests:
    def __init__(self, secret: str, hash_keys: bool) -> None:
        key = blake2b(secret.encode(errors="surrogatepass"), digest_size=32).digest()
        self._values = blake2b(key=key, digest_size=16, person=b"value")
        self._keys = blake2b(key=key, digest_size=8, person=b"key")
        self.hash_keys = hash_keys
        # A value is often read and then replaced, and so is digested twice in a row.
        self._latest: tuple[object, str | None] = (UNKNOWN, None)
        self.fingerprint = blake2b(key=key, digest_size=8, person=b"fingerprint").hexdigest()
        # What a presence shows, so that sources which disagree can be told in any language.
        self.sample = self.of("rollwatch with hashed keys" if hash_keys else "rollwatch")
        self._hashed_key = lru_cache(4096)(self._hash_parts)

    def of(self, value: object) -> str | None:
        """None for a value that is unknown, or whose state cannot be read."""
        latest = self._latest
        if value is latest[0]:
            return latest[1]
        if type(value) is NoValue:
            return "" if value is ABSENT else None
        digest = self._values.copy()
        try:
            digest.update(canonical(value))
        except Exception:  # the value's own methods run here, and may raise anything
            return None
        text = digest.hexdigest()
        if type(value) in IMMUTABLE:
            self._latest = value, text
        return text

    def hasher(self) -> blake2b:
        """For contents that are too large to hold in memory."""
        return self._values.copy()

    def key(self, key: object) -> str:
        """Text that fits in an event, and that no other key has."""
        if type(key) is str:
            text = key
        else:
            text = str.__str__(key) if isinstance(key, str) else f"<{key!r}>"
        if self.hash_keys:
            text = self._hashed_key(text)
        if text.isascii() and len(text) <= MAX_KEY_BYTES:
            return text
        data = text.encode(errors="backslashreplace")  # file names can hold lone surrogates
        if len(data) <= MAX_KEY_BYTES:
            return data.decode()
        tail = self._keys.copy()
        tail.update(data)
        return f"{data[: MAX_KEY_BYTES - 32].decode(errors='ignore')}…{tail.hexdigest()}"

    def prefix(self, prefix: str) -> str:
        if not isinstance(prefix, str):
            raise TypeError("a prefix must be text")
        if self.hash_keys and prefix and not prefix.endswith("/"):
            raise ValueError('with hash_keys, a prefix must be empty or end in "/"')
        return self.key(prefix)

    def _hash_parts(self, text: str) -> str:
        """Part by part, so that a hashed "a/" is still a prefix of a hashed "a/b"."""
        so_far = self._keys.copy()
        hashed = []
        parts = text.split("/")
        for part in parts:
            so_far.update(part.encode(errors="surrogatepass") + b"/")
            hashed.append(so_far.hexdigest())
        return "/".join(hashed if parts[-1] else [*hashed[:-1], ""])
