"""Events and alerts as JSON, in lines or an array. Reading forgives what people really write."""

import io
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from functools import lru_cache, partial, reduce
from itertools import starmap
from operator import or_
from typing import IO, Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import astuple, force_setattr

from monitor.codec.validate import (
    ALL_FIELDS,
    FLAG_FIELDS,
    INTEGER_FIELDS,
    MAX_ARRAY_CHARS,
    MAX_LINE_CHARS,
    MAX_NESTING,
    PLAIN_TYPES,
    TEXT_LIMITS,
    InvalidEvent,
    check_shape,
    has_foreign_fields,
    validate,
)
from monitor.config import values
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.model.text import printable

OnIgnored = Callable[[str], None]
"""Is told at least once of each ignored field: its name, or `NAME on OP` if other ops have it."""


class _LooseEvent(Event, frozen=True, gc=False, forbid_unknown_fields=False):
    ts: float | str | None = None  # type: ignore[assignment]


_T = TypeVar("_T")
_Scalar = str | int | float | bool | None
_decode_loose = msgspec.json.Decoder(_LooseEvent).decode
_decode_clean = msgspec.json.Decoder(Event).decode
_delimit = msgspec.json.Decoder(msgspec.Raw).decode
_split_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_any = msgspec.json.Decoder(float_hook=Decimal).decode
_CHUNK_CHARS = 2**15
_MOST_PASSED_OVER = 16  # unknown fields of a stream, since each new one needs a new decoder
_SIMPLE_NAME = re.compile(r"[\w@$.-]+")
_BLANKS = " \t\r\n\f\v\xa0\ufeff\x1a"
_OPENS_AN_ARRAY = re.compile(r"\[\s*([{\]]|$)")  # and is not a log line, such as "[INFO] ..."
# JSON escapes the C0 controls; a terminal or a line splitter acts on these too.
_STILL_RAW = re.compile("[\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


class BadLine(NamedTuple):
    number: int
    cause: str


Batch = tuple[int, list[Event] | BadLine]
"""The events of consecutive lines, with the number of the first; or a bad line, with its own."""


def read_events(
    stream: IO[bytes], on_ignored: OnIgnored | None = None, max_array_chars: int = MAX_ARRAY_CHARS
) -> Iterator[tuple[int, Event | BadLine]]:
    """Each line that is not blank, by its number."""
    return _singly(read_batches(stream, on_ignored, max_array_chars=max_array_chars))


def _singly(batches: Iterator[Batch]) -> Iterator[tuple[int, Event | BadLine]]:
    for number, found in batches:
        if isinstance(found, BadLine):
            yield number, found
        else:
            yield from enumerate(found, number)


def read_batches(
    stream: IO[bytes],
    on_ignored: OnIgnored | None = None,
    is_live: bool = False,
    max_array_chars: int = MAX_ARRAY_CHARS,
) -> Iterator[Batch]:
    """With `is_live`, no line waits for the next.

    A stream that opens with an array is read whole, and a place in it stands for the line number.
    Otherwise little more than one legal line is in memory.
    """
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
    read_line = partial(text.readline, MAX_LINE_CHARS + 1)
    number, has_begun = 1, False
    ignored: set[str] = set()

    def note_ignored(name: str) -> None:
        if len(ignored) < _MOST_PASSED_OVER and _is_passed_over(name):
            ignored.add(name)
        if on_ignored:
            on_ignored(name)

    try:
        while chunk := text.read(0 if is_live else _CHUNK_CHARS) + (ending := read_line()):
            if not has_begun and (content := chunk.lstrip(_BLANKS)):
                has_begun = True
                if _OPENS_AN_ARRAY.match(content.partition("\n")[0].rstrip(_BLANKS)):
                    number += chunk.count("\n", 0, len(chunk) - len(content))
                    content += text.read(max_array_chars)
                    yield from _read_array(content, number, max_array_chars, on_ignored)
                    return
            lines = chunk.removesuffix("\n").split("\n")
            if len(chunk) <= MAX_LINE_CHARS and (events := _parse_plain(lines, frozenset(ignored))):
                yield number, events
            else:
                yield from _read_lines(lines, number, note_ignored)
            number += len(lines)
            while len(ending) > MAX_LINE_CHARS and ending[-1] != "\n":
                ending = read_line()
    finally:
        if not stream.closed:
            text.detach()  # the stream is the caller's to close


def _is_passed_over(name: str) -> bool:
    """Whether msgspec can skip this ignored field from now on."""
    return bool(_SIMPLE_NAME.fullmatch(name)) and name not in Event.__struct_fields__


def _read_lines(lines: list[str], first: int, on_ignored: OnIgnored) -> Iterator[Batch]:
    for number, line in enumerate(lines, first):
        try:
            if len(line) > MAX_LINE_CHARS:
                raise InvalidEvent(
                    f"the line is longer than the limit of {MAX_LINE_CHARS:,} characters"
                )
            if line.startswith("{") or line.strip(_BLANKS):
                yield number, [parse_event(line, on_ignored)]
        except InvalidEvent as error:
            yield number, BadLine(number, str(error))


def _read_array(
    text: str, line: int, max_chars: int, on_ignored: OnIgnored | None
) -> Iterator[Batch]:
    try:
        if len(text) > max_chars:
            limit = f"the array is longer than the limit of {max_chars:,} characters"
            raise InvalidEvent(f"{limit}; put each event on a line, as jq -c '.[]' does")
        items = split_document(text)
    except InvalidEvent as error:
        yield line, BadLine(line, str(error))
        return
    for place, found in _read_items(items, on_ignored):
        if isinstance(found, BadLine):
            found = BadLine(place, f"item {place} of the array: {found.cause}")
        yield place, found


def split_document(text: str) -> list[msgspec.Raw]:
    """The items of an array, or else the one value, each still as JSON. Raises InvalidEvent."""
    text = text.strip(_BLANKS)
    try:
        return _parse(_split_array, text) if text.startswith("[") else [_parse(_delimit, text)]
    except InvalidEvent:
        parse_json(text)  # which names the fault more exactly
        raise


def read_items(
    items: list[msgspec.Raw], on_ignored: OnIgnored | None = None
) -> Iterator[tuple[int, Event | BadLine]]:
    """The events of an array, each with its place, from 1."""
    return _singly(_read_items(items, on_ignored))


def _read_items(items: list[msgspec.Raw], on_ignored: OnIgnored | None) -> Iterator[Batch]:
    if events := _parse_plain(items, frozenset()):
        yield 1, events
        return
    for place, item in enumerate(items, 1):
        try:
            yield place, [parse_event(str(item, "utf-8"), on_ignored)]
        except InvalidEvent as error:
            yield place, BadLine(place, str(error))


def _parse_plain(texts: Sequence[str | msgspec.Raw], ignored: frozenset[str]) -> list[Event]:
    """All of them at msgspec's speed, or none if any needs forgiving, a warning or a refusal.

    They may have dates, and the unknown fields in `ignored`, of which the caller has warned.
    """
    try:
        deque(map(_plain_decoder(ignored).decode, texts), maxlen=0)
        try:
            events = list(map(_decode_clean, texts))
        except msgspec.ValidationError:
            events = list(starmap(Event, map(astuple, map(_decode_loose, texts))))
            for event in events:
                if isinstance(event.ts, str):
                    force_setattr(event, "ts", _time("ts", event.ts))
        deque(map(check_shape, events), maxlen=0)
    except (ValueError, RecursionError):
        return []
    return events


@lru_cache(maxsize=32)
def _plain_decoder(ignored: frozenset[str]) -> msgspec.json.Decoder[Any]:
    """It refuses other ops' fields and values near a limit, which `Event`'s own types allow."""
    labels = Annotated[dict[str, str], msgspec.Meta(min_length=1)] | None
    extras = {f"ignored_{number}": name for number, name in enumerate(ignored)}
    types = PLAIN_TYPES | {"ts": float | str | None, "labels": labels}
    types |= dict.fromkeys(extras, _Scalar | list[_Scalar] | dict[str, _Scalar])
    ops = (
        msgspec.defstruct(
            op,
            [(name, types[name], None) for name in (*own, *extras) if name != "op"],
            tag_field="op",
            rename=extras,
            forbid_unknown_fields=True,
            gc=False,
        )
        for op, own in ALL_FIELDS.items()
    )
    return msgspec.json.Decoder(reduce(or_, ops))


def parse_event(line: str, on_ignored: OnIgnored | None = None) -> Event:
    """One JSON object as a valid event. Raises InvalidEvent."""
    try:
        event = _decode_clean(line)
    except (ValueError, RecursionError):
        return event_from_dict(parse_json(line), on_ignored)
    if has_foreign_fields(event) or event.labels == {}:
        return event_from_dict(parse_json(line), on_ignored)
    return validate(event)


def parse_json(text: str) -> Any:
    """Any JSON value, in the form that `event_from_dict` takes. Raises InvalidEvent."""
    return _parse(_decode_any, text.strip(_BLANKS))


def _parse(decode: Callable[[str], _T], text: str) -> _T:
    try:
        return decode(text)
    except RecursionError:
        raise _too_deep() from None
    except (ValueError, ArithmeticError) as error:
        raise InvalidEvent(_why_not_json(text, error)) from None


def _why_not_json(text: str, error: Exception) -> str:
    if isinstance(error, UnicodeError) or "\0" in text:
        return "not UTF-8 text; save the file as UTF-8, uncompressed"
    if text in ("]", "{", "}", "},") or (text.endswith((",", "{")) and text[0] != "["):
        return "not one whole JSON object; put each event on a line of its own, as jq -c does"
    if not isinstance(error, msgspec.DecodeError):
        return "not valid JSON: a number is out of range"
    cause = str(error).removeprefix("JSON is malformed: ").lower()
    if place := re.search(r"invalid character \(byte (\d+)\)", cause):
        cause += ": " + printable(text.encode()[int(place[1]) :].decode(errors="replace"), 16)
    return f"not valid JSON: {cause}"


def event_from_dict(fields: object, on_ignored: OnIgnored | None = None) -> Event:
    """Raises InvalidEvent. Fractions may be floats, or Decimals to keep their digits."""
    if not isinstance(fields, dict):
        kind = "an array" if isinstance(fields, list) else "a bare value"
        raise InvalidEvent(f"an event is a JSON object, and this is {kind}")
    op = fields.get("op")
    if op is None:
        raise InvalidEvent("op is missing")
    if not isinstance(op, str):
        raise InvalidEvent("op must be text")
    op = op.strip().lower()
    readers = _READERS_BY_OP.get(op, _READERS)
    known: dict[str, Any] = {"namespace": "", "op": op}
    for name, value in fields.items():
        if value is None or name == "op":
            continue
        if read := readers.get(name):
            known[name] = value if read is _text and type(value) is str else read(name, value)
        else:
            if isinstance(value, (list, dict)):
                _check_nesting(value)
            if on_ignored:
                on_ignored(f"{name} on {op}" if name in _READERS else printable(name, 60))
    return validate(Event(**known))


def _wrong(name: str, wanted: str, value: object) -> InvalidEvent:
    if isinstance(value, list | dict):
        shown = "an array" if isinstance(value, list) else "an object"
    else:
        shown = f'"{printable(value, 40)}"' if isinstance(value, str) else str(value).lower()[:40]
    return InvalidEvent(f"{name} must be {wanted}, not {shown}")


def _text(name: str, value: object) -> str:
    if isinstance(value, str):
        return value
    if type(value) not in (int, float, Decimal):
        raise _wrong(name, "text", value)
    return str(value)


def _word(name: str, value: object) -> str:
    return _text(name, value).strip().lower()


def _integer(name: str, value: object) -> int:
    if type(value) is int:
        return value
    try:
        number = Decimal(value if isinstance(value, str | Decimal | float) else "")
        if number.is_finite() and number == number.to_integral_value():
            # Out of range either way, and "1e999999" takes seconds to spell out.
            return 2**64 if number and number.adjusted() > 20 else int(number)
    except InvalidOperation:
        pass
    raise _wrong(name, "a whole number", value)


def _flag(name: str, value: object) -> bool:
    try:
        return values.boolean("" if isinstance(value, list | dict) else value)
    except ValueError:
        raise _wrong(name, "true or false", value) from None


def _time(name: str, value: object) -> float:
    written = "" if isinstance(value, (list, dict)) else str(value).strip()
    if ":" not in written:
        with suppress(ValueError):
            return float(written)
    try:
        moment = datetime.fromisoformat(written.upper())
    except ValueError:
        raise _wrong(name, "an RFC 3339 time or epoch seconds", value) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _labels(name: str, value: object) -> dict[str, str] | None:
    if not isinstance(value, dict):
        raise _wrong(name, "an object", value)
    return {
        label: str(text).lower() if isinstance(text, bool) else _text("a label", text)
        for label, text in value.items()
        if text is not None
    } or None


def _check_nesting(value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        nested = [each for each in level if isinstance(each, list | dict)]
        if not nested:
            return
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
    raise _too_deep()


def _too_deep() -> InvalidEvent:
    return InvalidEvent(f"the JSON is nested more than {MAX_NESTING} levels deep")


_READERS: dict[str, Callable[[str, object], object]] = {
    **dict.fromkeys(TEXT_LIMITS, _text),
    **dict.fromkeys(INTEGER_FIELDS, _integer),
    **dict.fromkeys(FLAG_FIELDS, _flag),
    "status": _word,
    "ts": _time,
    "labels": _labels,
}
_READERS_BY_OP = {
    op: {name: read for name, read in _READERS.items() if name in own}
    for op, own in ALL_FIELDS.items()
}


def event_to_dict(event: Event) -> dict[str, Any]:
    """Without the fields that are unset."""
    return msgspec.to_builtins(event)  # type: ignore[no-any-return]


def alert_to_dict(alert: Alert) -> dict[str, Any]:
    return msgspec.to_builtins(alert)  # type: ignore[no-any-return]


def to_json(value: object) -> str:
    """One line, without its newline, that is safe to show on a terminal."""
    text = msgspec.json.encode(value).decode()
    return _STILL_RAW.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


event_to_json = alert_to_json = to_json
