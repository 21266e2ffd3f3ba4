"""Digests that have a part for each column of a row: docs/events.md."""

from hashlib import blake2b
from typing import Final

from monitor.model.event import Event

UNREAD: Final = "*"
"""In a read's digest, a column that the reader did not use."""
UNTOLD: Final = "?"
"""One that it used, and whose value it cannot tell."""

_MOST_PARTS: Final = 100
_START: Final = "row"


def join_parts(parts: list[str]) -> str:
    """The columns of a very wide row share the last part, so that the digest fits in an event."""
    if len(parts) > _MOST_PARTS:
        parts, rest = parts[: _MOST_PARTS - 1], parts[_MOST_PARTS - 1 :]
        if UNREAD in rest or UNTOLD in rest:
            parts.append(UNREAD if set(rest) == {UNREAD} else UNTOLD)
        else:
            parts.append(blake2b("".join(rest).encode(), digest_size=4).hexdigest())
    return ".".join([_START, *parts])


def split_parts(digest: str) -> list[str]:
    return digest.split(".")[1:]


def is_about_a_row(event: Event) -> bool:
    return (event.digest or event.before or "").partition(".")[0] == _START


def is_row_change(event: Event) -> bool:
    """Its `before` comes from the database, as does every undo's digest. So a value that no event
    explains is an unwatched client's write, whatever the row held in the past."""
    return event.exact and is_about_a_row(event)


def is_whole(seen: str) -> bool:
    return UNREAD not in seen and UNTOLD not in seen


def agrees(seen: str, digest: str | None) -> bool:
    """Whether a read that reported `seen` may have seen the value with this digest."""
    if digest is None or seen == digest:
        return True
    if is_whole(seen):
        return False
    ours, theirs = seen.split("."), digest.split(".")
    if len(ours) != len(theirs):
        return False
    for place, part in enumerate(ours):  # `all` is slower, and a read may try 64 values
        if part != UNREAD and part != UNTOLD and part != theirs[place]:
            return False
    return True


def looks_alike(seen: str | None, first: str | None, second: str | None) -> bool:
    """Whether two values are surely equal in all that such a read used."""
    if first is None or second is None:
        return False
    if first == second or not (seen and first and second):
        return first == second
    used, ours, theirs = seen.split("."), first.split("."), second.split(".")
    return len(used) == len(ours) == len(theirs) and all(
        part == UNREAD or one == other for part, one, other in zip(used, ours, theirs, strict=True)
    )
