"""Turns one key or call into a pattern of the policy that covers its likes."""

import re
from functools import lru_cache

_SPECIAL = re.compile(r"[*?[]")
_LAST_PART = re.compile(r"(?<=[:/])[^:/]*$")
# Ids, addresses and tokens. A version such as `v1` stays.
_ID = re.compile(r"(?<=[:/])(?!v\d{1,2}(?:[a-z]+\d?)?(?:[:/]|$))(?:[^:/]*[\d@%][^:/]*|[^:/]{32,})")


def literal(text: str) -> str:
    return _SPECIAL.sub(r"[\g<0>]", text)


@lru_cache(1024)
def path_pattern(path: str) -> str:
    return _ID.sub("*", literal(path))


@lru_cache(1024)
def key_pattern(key: str) -> str:
    pattern = _LAST_PART.sub("*", path_pattern(key))
    return re.sub(r"\d[^:/]*", "*", pattern) if pattern == literal(key) else pattern
