"""Reads the alerts topic."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from monitor.codec.avro import BadRecord, decode_alert
from monitor.model.alert import Alert
from monitor.settings import Settings
from monitor.transport.topic_reader import TopicTail, every_record


class AlertReader(TopicTail):
    def __init__(
        self,
        settings: Settings,
        from_start: bool = False,
        on_bad_record: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__(settings, settings.alerts_topic, from_start)
        self.bad_records = 0
        self._on_bad_record = on_bad_record

    def poll(self, timeout: float = 0.5) -> list[Alert]:
        """Decodes what `records` gives, and counts those that are not alerts."""
        alerts = []
        for record in self.records(timeout):
            try:
                alerts.append(decode_alert(record.value()))
            except BadRecord as reason:
                self.bad_records += 1
                if self._on_bad_record:
                    place = f"partition {record.partition()}, offset {record.offset()}"
                    self._on_bad_record(f"{place}: {reason}")
        return alerts


def every_alert(settings: Settings) -> Iterator[Alert]:
    """Yields all that the topic holds now, repeats included. Raises UserError."""
    for record in every_record(settings, settings.alerts_topic):
        with suppress(BadRecord):
            yield decode_alert(record.value())
