"""The alerts that Kafka holds now, for a command that runs once; and adding to them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from operator import attrgetter

from msgspec import Struct

from monitor.codec.avro import (
    AlertHead,
    BadRecord,
    alert_headers,
    alert_key,
    decode_alert,
    encode_alert,
    peek_at_alert,
)
from monitor.errors import UserError
from monitor.incidents.writing import Record, write_records
from monitor.model.alert import Alert
from monitor.model.text import quoted
from monitor.settings import Settings
from monitor.transport.topic_reader import every_record


class AlertRecord(Struct, frozen=True, gc=False):
    """An alert that is still encoded, since decoding them all would take seconds."""

    head: AlertHead
    appended_at: int  # in milliseconds
    value: bytes


def alert_records(settings: Settings) -> Iterator[AlertRecord]:
    """No hazards, which are no incidents. Raises UserError."""
    for message in every_record(settings, settings.alerts_topic):
        try:
            head = peek_at_alert(value := message.value() or b"")
        except BadRecord:
            continue
        if head.event_class != "hazard":
            yield AlertRecord(head, message.timestamp()[1], value)


def records_by_incident(settings: Settings) -> dict[str, list[AlertRecord]]:
    """The incident with the latest record comes first. Raises UserError."""
    found: dict[str, list[AlertRecord]] = {}
    for record in sorted(alert_records(settings), key=attrgetter("appended_at")):
        (own := found.pop(record.head.incident, [])).append(record)
        found[record.head.incident] = own
    return dict(reversed(found.items()))


def decoded(records: Iterable[AlertRecord]) -> Iterator[Alert]:
    """Each alert once, and none that is corrupt."""
    seen = set()
    for record in records:
        if record.head.id not in seen:
            with suppress(BadRecord):
                yield decode_alert(record.value)
                seen.add(record.head.id)


def alerts_of(settings: Settings, incident: str) -> list[Alert]:
    records = (each for each in alert_records(settings) if each.head.incident == incident)
    if not (alerts := list(decoded(records))):
        raise UserError(f"{settings.alerts_topic} has no alert of an incident {quoted(incident)}")
    return alerts


def publish_alerts(settings: Settings, alerts: Iterable[Alert]) -> None:
    """Blocks, and raises UserError."""
    records = [Record(alert_key(each), encode_alert(each), alert_headers(each)) for each in alerts]
    write_records(settings, settings.alerts_topic, records)
