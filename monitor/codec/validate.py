"""What makes an event valid, however it arrived, and the limits on input."""

from collections.abc import Callable
from math import isfinite
from operator import itemgetter
from typing import Annotated, Any, get_args

import msgspec
from msgspec.structs import astuple

from monitor.model.event import EffectStatus, Event, Status
from monitor.model.text import printable

MAX_NAME_BYTES = 1024  # of UTF-8; digests too
MAX_KEY_BYTES = 4096
MAX_LABELS = 64
MAX_LABEL_BYTES = 8192  # all of an event's label names and values together
MIN_INTEGER, MAX_INTEGER = -(2**63), 2**63 - 1
MAX_LINE_CHARS = 2**20
MAX_ARRAY_CHARS = 2**28
MAX_NESTING = 64
MAX_RECORD_BYTES = 2**19

TEXT_LIMITS = {
    **dict.fromkeys(("namespace", "run", "branch", "parent", "retry_of"), MAX_NAME_BYTES),
    **dict.fromkeys(("digest", "before", "expected", "source", "run_id"), MAX_NAME_BYTES),
    **dict.fromkeys(("gap", "status", "idempotency_key"), MAX_NAME_BYTES),
    **dict.fromkeys(("key", "prefix", "journal_key"), MAX_KEY_BYTES),
}
INTEGER_FIELDS = ("seq", "generation", "count", "position", "acked", "since")
FLAG_FIELDS = ("snapshot", "inspect", "irreversible", "partial", "unordered", "discovered", "exact")
STATUSES = {"presence": get_args(Status), "write": get_args(EffectStatus)}

COMMON_FIELDS = ("namespace", "op", "run", "branch", "seq", "source", "exact", "ts", "labels")
OP_FIELDS: dict[str, tuple[str, ...]] = {
    "fork": ("parent", "generation", "retry_of", "run_id", "discovered"),
    "read": ("key", "prefix", "digest", "snapshot", "inspect", "unordered", "since", "expected"),
    "write": (
        *("key", "digest", "before", "generation", "journal_key", "unordered", "discovered"),
        *("irreversible", "status", "idempotency_key", "partial", "since"),
    ),
    "advance": ("key", "position", "unordered"),
    "undo": ("key", "prefix", "digest", "before", "partial", "unordered", "since"),
    "restore": ("key", "prefix", "generation"),
    "replay": ("expected", "digest"),
    "commit": ("generation", "count", "gap", "unordered", "irreversible", "discovered"),
    "abort": ("count", "gap", "discovered"),
}
ALL_FIELDS = {op: COMMON_FIELDS + own for op, own in OP_FIELDS.items()} | {
    "presence": ("namespace", "op", "source", "ts", "labels", "status", "digest", "seq", "acked")
}
"""By op. Presence is about a process, so it has no branch. Its `seq` says how far it has sent."""

_FIELDS = Event.__struct_fields__
_BLANK = Event("", "fork")
_FOREIGN = {op: [name for name in _FIELDS if name not in own] for op, own in ALL_FIELDS.items()}
_FOREIGN_PROBES: dict[str, tuple[Callable[[tuple[Any, ...]], object], object]] = {
    op: (probe := itemgetter(*map(_FIELDS.index, names)), probe(astuple(_BLANK)))
    for op, names in _FOREIGN.items()
}
_MOST_CHAR_BYTES = 4  # in UTF-8
PLAIN_TYPES: dict[str, Any] = {
    **{
        name: Annotated[str, msgspec.Meta(max_length=limit // _MOST_CHAR_BYTES)] | None
        for name, limit in TEXT_LIMITS.items()
    },
    **dict.fromkeys(
        INTEGER_FIELDS, Annotated[int, msgspec.Meta(ge=MIN_INTEGER, le=MAX_INTEGER)] | None
    ),
    **dict.fromkeys(FLAG_FIELDS, bool),
}
"""Types that msgspec checks quickly, and whose values are surely within the limits."""

_PlainFields = msgspec.defstruct(
    "_PlainFields", [(name, PLAIN_TYPES.get(name, Any)) for name in _FIELDS], array_like=True
)


class InvalidEvent(ValueError):
    """The message names the field and the cause, and is short and safe to print."""


def validate(event: Event) -> Event:
    """Check everything about an event that code built, types included, and return it."""
    if not isinstance(event.op, str) or event.op not in ALL_FIELDS:
        shown = printable(str(event.op), 40)
        raise InvalidEvent(f'op "{shown}" is not one of {", ".join(ALL_FIELDS)}')
    if has_foreign_fields(event):
        name = next(n for n in _FOREIGN[event.op] if getattr(event, n) != getattr(_BLANK, n))
        raise InvalidEvent(f"{event.op} has no field {name}")
    if not _is_plain(event):
        _check_each_field(event)
    ts = event.ts
    if not (ts is None or type(ts) is float or (type(ts) is int and abs(ts) <= MAX_INTEGER)):
        raise InvalidEvent("ts must be a number of seconds")
    check_shape(event)
    return event


def _is_plain(event: Event) -> bool:
    """False may only mean that a text is long, or of a subclass."""
    try:
        msgspec.convert(astuple(event), _PlainFields)
        msgspec.msgpack.encode(event)  # which refuses half of a surrogate pair
    except (ValueError, TypeError, OverflowError, RecursionError):
        return False
    return True


def _check_each_field(event: Event) -> None:
    for name, limit in TEXT_LIMITS.items():
        if (text := getattr(event, name)) is not None and (size := _size(name, text)) > limit:
            raise too_long(name, size)
    for name in INTEGER_FIELDS:
        if (number := getattr(event, name)) is not None and type(number) is not int:
            raise InvalidEvent(f"{name} must be a whole number")
        if number and not MIN_INTEGER <= number <= MAX_INTEGER:
            raise InvalidEvent(f"{name} does not fit in a signed 64-bit integer")
    for name in FLAG_FIELDS:
        if type(getattr(event, name)) is not bool:
            raise InvalidEvent(f"{name} must be true or false")


def too_long(name: str, size: int) -> InvalidEvent:
    return InvalidEvent(f"{name} is {size:,} bytes long; the limit is {TEXT_LIMITS[name]:,}")


def has_foreign_fields(event: Event) -> bool:
    """Whether it sets a field that belongs to other ops, and that Avro would not carry."""
    probe, unset = _FOREIGN_PROBES[event.op]
    return probe(astuple(event)) != unset


def check_shape(event: Event) -> None:
    """The checks left to do once a decoder has vouched for types and sizes.

    `_native.c` does not ask again of a shape that has passed. So of names, keys, digests and
    numbers, ask here only whether they are missing, empty, negative or finite.
    """
    op = event.op
    if not (event.namespace and event.run and event.branch):
        _check_outsider(event)
    if op == "write" or op == "advance":
        if event.key is None:
            raise InvalidEvent(f"{op} needs a key")
        if op == "advance" and event.position is None:
            raise InvalidEvent("advance needs a position")
        if event.status is not None or event.idempotency_key is not None:
            _check_effect(event)
    elif event.prefix is not None:
        if event.key is not None:
            raise InvalidEvent(f"{op} takes a key or a prefix, not both")
        if op == "undo" and event.digest:
            raise InvalidEvent('undo of a prefix can only have the digest "", or none')
        if event.before is not None:
            raise InvalidEvent("before is the digest of one key, so it cannot go with a prefix")
    elif op == "read" or op == "undo":
        if event.key is None:
            raise InvalidEvent(f"{op} needs a key or a prefix")
    elif event.count is not None:
        if event.count < 0:
            raise InvalidEvent("count cannot be negative")
    elif op == "replay" and event.expected is None:
        raise InvalidEvent("replay needs expected, the digest that it should end in")
    if event.ts is not None and not isfinite(event.ts):
        raise InvalidEvent("ts must be a finite number")
    if event.labels is not None:
        _check_labels(event.labels)


def _check_outsider(event: Event) -> None:
    if not event.namespace:
        raise InvalidEvent("namespace is missing or empty")
    if event.run == "" or event.branch == "":
        raise InvalidEvent("run and branch cannot be empty; leave both out for an outsider")
    if event.run is not None or event.branch is not None:
        missing = "run" if event.run is None else "branch"
        raise InvalidEvent(f"{missing} is missing: give both run and branch, or neither")
    if event.op == "presence":
        if not event.source:
            raise InvalidEvent("presence needs a source")
        if event.status not in STATUSES["presence"]:
            raise InvalidEvent(f"presence needs a status, one of {', '.join(STATUSES['presence'])}")
    elif event.op not in ("read", "write", "advance"):
        raise InvalidEvent(f"{event.op} needs a run and a branch")


def _check_effect(event: Event) -> None:
    if not event.irreversible:
        name = "idempotency_key" if event.status is None else "status"
        raise InvalidEvent(f"{name} describes an effect, so the write must be irreversible")
    if event.status is not None and event.status not in STATUSES["write"]:
        shown = printable(event.status, 40)
        raise InvalidEvent(f'status "{shown}" is not one of {", ".join(STATUSES["write"])}')


def _check_labels(labels: object) -> None:
    if not isinstance(labels, dict):
        raise InvalidEvent("labels must map names to text")
    if len(labels) > MAX_LABELS:
        raise InvalidEvent(f"there are {len(labels):,} labels; the limit is {MAX_LABELS}")
    try:
        size = _size("labels", "".join(labels) + "".join(labels.values()))
    except TypeError:
        raise InvalidEvent("labels must map names to text") from None
    if size > MAX_LABEL_BYTES:
        raise InvalidEvent(f"labels take {size:,} bytes; the limit is {MAX_LABEL_BYTES:,}")


def _size(name: str, text: object) -> int:
    if not isinstance(text, str):
        raise InvalidEvent(f"{name} must be text")
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeEncodeError:
        raise InvalidEvent(f"{name} holds half of a surrogate pair, which is not text") from None
