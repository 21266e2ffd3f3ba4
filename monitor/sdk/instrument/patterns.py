"""Turns one key or call into a pattern of the policy that covers its likes, and shows no id."""

import re
from functools import lru_cache

_SPECIAL = re.compile(r"[*?[]")
_PART = re.compile(r"[^:/]+")
# Anything else may be an id, an address or a token.
_WORDS = re.compile(
    r"v\d{1,2}(?:[a-z]+\d?)?|[A-Za-z_.-]{1,19}|[a-z]{1,16}(?:[_.-][a-z]{1,16}){1,5}"
)
_LAST_PART = re.compile(r"(?<=[:/])[^:/]*$")


def literal(text: str) -> str:
    return _SPECIAL.sub(r"[\g<0>]", text)


def _without_ids(text: str) -> str:
    return _PART.sub(lambda part: part[0] if _WORDS.fullmatch(part[0]) else "*", text)


@lru_cache(1024)
def call_pattern(call: str) -> str:
    kind, _, target = call.partition(" ")
    if not kind.isupper():
        return literal(call)
    host, slash, path = target.partition("/")
    return f"{kind} {literal(host)}{slash}{_without_ids(path)}"


@lru_cache(1024)
def key_pattern(key: str) -> str:
    """The first part stays, up to its first digit, or the pattern would cover every key."""
    first, *rest = re.split(r"(?=[:/])", key.partition("#")[0], maxsplit=1)
    stem = re.sub(r"(?<=.)\d.*", "*", literal(first))
    return stem + _LAST_PART.sub("*", _without_ids("".join(rest)))
