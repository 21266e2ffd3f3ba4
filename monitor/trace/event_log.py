"""The events topic, as one trace sees it."""

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, KafkaException

from monitor.settings import Settings
from monitor.transport.topic_reader import Offsets, TopicReader
from monitor.transport.topics import connect_admin, describe_topic


class EventLog(TopicReader):
    """Its `id`, `first` and `end` are those of the topic when this was made."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, settings.events_topic)
        self._offsets_by_time: dict[int, Offsets] = {}

    def _prepare(self) -> None:
        admin, _ = connect_admin(self._settings)
        try:
            self.id = describe_topic(admin, self._topic, self._settings.connect_timeout).id
        except KafkaException as error:
            raise self._failure(error) from None
        self.first, self.end = self.offsets(OFFSET_BEGINNING), self.offsets(OFFSET_END)

    def offsets_at(self, moment: float) -> Offsets:
        """Where each partition's records from then on start."""
        when = round(max(moment, 0) * 1000)
        if when not in self._offsets_by_time:
            self._offsets_by_time[when] = self.offsets(when)
        found = self._offsets_by_time[when]
        return {n: end if found[n] < 0 else min(found[n], end) for n, end in self.end.items()}
