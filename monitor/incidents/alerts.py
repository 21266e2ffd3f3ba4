"""The alerts that Kafka holds now, for a command that runs once; and adding to them."""

from collections.abc import Iterable, Iterator

from monitor.codec.avro import encode_alert
from monitor.errors import UserError
from monitor.incidents.writing import write_records
from monitor.model.alert import Alert
from monitor.model.text import quoted
from monitor.settings import Settings
from monitor.transport.alert_reader import AlertReader


def stored_alerts(settings: Settings) -> Iterator[Alert]:
    """Each once, and no hazards, which are no incidents. Raises UserError."""
    seen = set()
    with AlertReader(settings, from_start=True) as reader:
        while not reader.caught_up:
            for alert in reader.poll(0.1):
                if alert.event_class != "hazard" and alert.id not in seen:
                    seen.add(alert.id)
                    yield alert
            if problem := reader.problem:
                raise UserError(problem)


def alerts_of(settings: Settings, incident: str) -> list[Alert]:
    alerts = [alert for alert in stored_alerts(settings) if alert.incident == incident]
    if not alerts:
        raise UserError(f"{settings.alerts_topic} has no alert of an incident {quoted(incident)}")
    return alerts


def publish_alerts(settings: Settings, alerts: Iterable[Alert]) -> None:
    """Blocks, and raises UserError."""
    records = [(alert.namespace.encode(), encode_alert(alert)) for alert in alerts]
    write_records(settings, settings.alerts_topic, records)
