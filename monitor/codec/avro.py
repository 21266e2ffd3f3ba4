"""Kafka records, in Avro's single-object encoding: a marker, a schema fingerprint, the body."""

import io
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args

import msgspec
from fastavro import parse_schema, schemaless_reader, schemaless_writer
from fastavro.schema import fingerprint, to_parsing_canonical_form
from msgspec.structs import asdict, replace

from monitor.codec.avro_reader import build_native_reader
from monitor.codec.avro_writer import EventsWriter
from monitor.codec.validate import ALL_FIELDS, MAX_RECORD_BYTES, InvalidEvent, validate
from monitor.model.alert import Alert, Retry
from monitor.model.event import Event, Op

MAX_OUTPUT_BYTES = 995_000
"""No alert or dead letter is larger, so each fits a topic with Kafka's default limit of 1 MB."""

MAX_EVENTS_PER_RECORD = 500

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the schemas inside the package, and a checkout has them at its top.
_SCHEMAS = _PACKAGE / "schemas" if (_PACKAGE / "schemas").is_dir() else _PACKAGE.parent / "schemas"
_MARKER = b"\xc3\x01"
_HEADER_SIZE = 10
_YEAR_9999 = 253_370_764_800
_CORRUPT = "the record is cut short or corrupt"
_DECODING_ERRORS = ValueError, LookupError, EOFError, OverflowError
_T = TypeVar("_T")


class BadRecord(ValueError):
    """The message is the reason, short and safe to print."""


class DeadLetter(msgspec.Struct, frozen=True, kw_only=True):
    reason: str
    source: str = "worker"  # or a destination of the relay
    topic: str
    partition: int
    offset: int
    key: bytes | None = None
    value: bytes | None = None
    size: int = 0  # of the original value; encoding fills it in
    failed_at: float  # epoch seconds


class AlertHead(msgspec.Struct, frozen=True, gc=False):
    """Enough of an alert to rank it."""

    id: str
    incident: str
    event_class: str
    rule: str
    retry: Retry


class Schema:
    def __init__(self, path: str) -> None:
        self.document = json.loads((_SCHEMAS / f"{path}.avsc").read_bytes())
        self.parsed = parse_schema(self.document)
        canonical = to_parsing_canonical_form(self.document)
        self.header = _MARKER + bytes.fromhex(fingerprint(canonical, "CRC-64-AVRO"))

    def write(self, datum: dict[str, Any]) -> bytes:
        out = io.BytesIO()
        out.write(self.header)
        schemaless_writer(out, self.parsed, datum)
        return out.getvalue()


# The first of each is written, and all are read. A field that a version lacks gets its default.
EVENTS, EVENTS_V2, EVENTS_V1 = Schema("events"), Schema("v2/events"), Schema("v1/events")
ALERT, ALERT_V2, ALERT_V1 = Schema("alert"), Schema("v2/alert"), Schema("v1/alert")
DEAD_LETTER = Schema("dead_letter")

_HEADERS_WITH_RETRY = (ALERT.header, ALERT_V2.header)
_ALERT_HEAD = parse_schema(ALERT.document | {"fields": ALERT.document["fields"][:4]})
# Since version 2, the last field is `retry`, so it can be read without those in between.
_RETRY_ENDINGS: dict[bytes, Retry] = {
    bytes([2 * len(retry)]) + retry.encode(): retry for retry in get_args(Retry)
}
_EVENT_SCHEMAS = {each.header: each for each in (EVENTS, EVENTS_V2, EVENTS_V1)}
_read_natively = build_native_reader({h: each.document for h, each in _EVENT_SCHEMAS.items()})
_OPS: dict[str, Any] = {f"rollwatch.{op.title()}": op for op in ALL_FIELDS}


def encode_events(events: Sequence[Event], schema: Schema = EVENTS) -> bytes:
    """One record of valid events, all of one namespace. `encode_batches` keeps to the limit."""
    return _events_writer(schema).write(schema.header, events)


@cache
def _events_writer(schema: Schema) -> EventsWriter:
    return EventsWriter(schema.document)


def encode_batches(events: Iterable[Event]) -> Iterator[tuple[list[Event], bytes]]:
    """Any valid events as few records, each with what it holds. Each namespace keeps its order."""
    by_namespace: defaultdict[str, list[Event]] = defaultdict(list)
    for event in events:
        by_namespace[event.namespace].append(event)
    write, header = _events_writer(EVENTS).write, EVENTS.header
    pending = [*reversed(by_namespace.values())]  # the next to go is last
    while pending:
        batch = pending.pop()
        if len(batch) > MAX_EVENTS_PER_RECORD:
            starts = range(0, len(batch), MAX_EVENTS_PER_RECORD)
            pending += (batch[at : at + MAX_EVENTS_PER_RECORD] for at in reversed(starts))
        elif len(record := write(header, batch)) > MAX_RECORD_BYTES and len(batch) > 1:
            pending += batch[len(batch) // 2 :], batch[: len(batch) // 2]
        else:
            yield batch, record


def decode_events(data: bytes | None) -> list[Event]:
    """At least one event, all valid and of one namespace. Raises only BadRecord."""
    return decode_records([data])


def decode_records(records: list[bytes | None]) -> list[Event]:
    """The events of them all. Raises BadRecord for the first that is bad."""
    return _read_natively(records) or [event for data in records for event in _read_events(data)]


def _read_events(data: bytes | None) -> list[Event]:
    if not data or not (schema := _EVENT_SCHEMAS.get(data[:_HEADER_SIZE])):
        raise _refusal(data)
    size = len(data)
    if size > MAX_RECORD_BYTES:
        raise BadRecord(f"the record is {size:,} bytes long; the limit is {MAX_RECORD_BYTES:,}")
    record = _read_body(data, schema, with_names=True)
    if not record["events"]:
        raise BadRecord("the record holds no events")
    try:
        return [_event(record["namespace"], _OPS[name], each) for name, each in record["events"]]
    except InvalidEvent as error:
        raise BadRecord(f"an event is invalid: {error}") from None


def _event(namespace: str, op: Op, fields: dict[str, Any]) -> Event:
    fields["labels"] = fields["labels"] or None
    return validate(Event(namespace, op, **fields))


def encode_alert(alert: Alert) -> bytes:
    """Very long names can shorten `invalidate`; `invalidate_count` stays whole."""
    record = ALERT.write(msgspec.to_builtins(alert))
    if len(record) > MAX_OUTPUT_BYTES and alert.invalidate:
        return encode_alert(
            replace(alert, invalidate=alert.invalidate[: len(alert.invalidate) // 2])
        )
    return record


def alert_key(alert: Alert) -> bytes:
    return alert.incident.encode()


def alert_headers(alert: Alert) -> dict[str, str]:
    """For consumers that filter alerts without decoding them."""
    return {name: getattr(alert, name) for name in ("id", "event_class", "rule", "severity")}


def decode_alert(data: bytes | None) -> Alert:
    """Raises only BadRecord."""
    alert = _read(data, Alert, ALERT, ALERT_V2, ALERT_V1)
    if not 0 <= alert.detected_at < _YEAR_9999:  # NaN too; every reader turns it into a date
        raise BadRecord("the alert's detected_at is not a time")
    return _with_retry(alert) if data and data.startswith(ALERT_V1.header) else alert


def peek_at_alert(data: bytes | None) -> AlertHead:
    """Far quicker than `decode_alert`, which may yet refuse the rest. Raises BadRecord."""
    if data and data.startswith(_HEADERS_WITH_RETRY):
        for ending, retry in _RETRY_ENDINGS.items():
            if data.endswith(ending):
                with suppress(*_DECODING_ERRORS):
                    head: Any = schemaless_reader(io.BytesIO(data[_HEADER_SIZE:]), _ALERT_HEAD)
                    return AlertHead(**head, retry=retry)
    return msgspec.convert(decode_alert(data), AlertHead, from_attributes=True)


def _with_retry(alert: Alert) -> Alert:
    """Version 1 had only `retry_safe`, and set it even where a retry meets the same bad value."""
    if not alert.retry_safe:
        return replace(alert, retry="never")
    if alert.event_class == "unverified_rollback":
        return replace(alert, retry="unknown", retry_safe=False)
    if alert.action == "repair" or alert.rule == "residue_read":
        return replace(alert, retry="after_repair", retry_safe=False)
    return replace(alert, retry="safe")


def encode_dead_letter(letter: DeadLetter) -> bytes:
    """Keeps as much of the original as fits."""
    datum = asdict(letter) | {
        "reason": letter.reason[:2000].encode(errors="replace").decode(),
        "key": letter.key and letter.key[:8192],
        "size": letter.size or len(letter.value or b""),
    }
    record = DEAD_LETTER.write(datum)
    if letter.value and (excess := len(record) - MAX_OUTPUT_BYTES) > 0:
        return DEAD_LETTER.write(datum | {"value": letter.value[:-excess]})
    return record


def decode_dead_letter(data: bytes | None) -> DeadLetter:
    """Raises only BadRecord."""
    return _read(data, DeadLetter, DEAD_LETTER)


def _read(data: bytes | None, kind: type[_T], *versions: Schema) -> _T:
    if not data or not (schema := {v.header: v for v in versions}.get(data[:_HEADER_SIZE])):
        raise _refusal(data)
    try:
        return msgspec.convert(_read_body(data, schema), kind)
    except msgspec.ValidationError:
        raise BadRecord(_CORRUPT) from None


def _read_body(data: bytes, schema: Schema, with_names: bool = False) -> Any:
    body = io.BytesIO(data[_HEADER_SIZE:])
    try:
        value = schemaless_reader(body, schema.parsed, return_record_name=with_names)
    except _DECODING_ERRORS:
        raise BadRecord(_CORRUPT) from None
    if body.read(1):
        raise BadRecord(_CORRUPT)
    return value


def _refusal(data: bytes | None) -> BadRecord:
    """Why `data`, whose header is of no known version, is not ours."""
    if not data:
        return BadRecord("the record is empty")
    if data[0] == 0 and len(data) > 5:
        return BadRecord(
            f"the record looks framed for a Schema Registry (schema id {int.from_bytes(data[1:5])})"
            "; use Avro's single-object encoding, not Confluent's serializer"
        )
    if not data.startswith(_MARKER):
        return BadRecord("the record is not in Avro's single-object encoding")
    if len(data) < _HEADER_SIZE:
        return BadRecord(_CORRUPT)
    version = data[2:_HEADER_SIZE].hex()
    return BadRecord(f"unknown schema version {version}: upgrade readers before writers")
