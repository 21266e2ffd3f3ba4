"""A Kafka topic of plain JSON, which Kafka Connect's sinks and log shippers can read."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Producer

from monitor.config import values
from monitor.config.table import Table
from monitor.config.values import one_of, table_of
from monitor.errors import UserError
from monitor.present.formats.common import Report, json_line
from monitor.present.formats.ecs import ecs_line
from monitor.present.formats.ocsf import finding_within
from monitor.relay.destinations import transport
from monitor.relay.destinations.base import BatchResult, Feed, TryAgain
from monitor.settings import SECRET_OPTION, Settings
from monitor.transport.clients import kafka_client, kafka_reason, producer_config
from monitor.transport.topics import ensure_topics

_MAX_FINDING = 900_000  # within Kafka's default limit on a record
_ABOUT_THE_RECORD = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.INVALID_RECORD)


class KafkaTopic(Feed):
    def __init__(self, table: Table, settings: Settings) -> None:
        self._topic = table.need("topic", values.kafka_name)
        self.closes_findings = table.get("format", one_of(("ocsf", "ecs")), "ocsf") == "ocsf"
        self._timeout = transport.read_timeout(table)
        self._settings = settings = _cluster(table, settings)
        own = (settings.events_topic, settings.alerts_topic, settings.dead_letter_topic)
        if self._topic in (*own, settings.page_log_topic, f"{settings.events_topic}-roster"):
            raise ValueError("topic must not be one of rollwatch's own")
        self._producer: Producer | None = None

    def send(self, reports: Sequence[Report]) -> BatchResult:
        """The key is the incident, so that a finding's Close follows its Create."""
        producer = self._connect()
        errors: dict[int, KafkaError | None] = {}

        def note(number: int, error: KafkaError | None, _message: object) -> None:
            errors[number] = error

        for number, report in enumerate(reports):
            value, key = self._line(report).encode(), report.incident.encode()
            try:
                producer.produce(self._topic, value, key, on_delivery=partial(note, number))
            except KafkaException as error:
                errors[number] = error.args[0]
        producer.flush()
        failed = [(reports[n], error) for n, error in sorted(errors.items()) if error is not None]
        rejected = [
            (each, error.str()) for each, error in failed if error.code() in _ABOUT_THE_RECORD
        ]
        unsent = [(each, error) for each, error in failed if error.code() not in _ABOUT_THE_RECORD]
        if not unsent:
            return BatchResult(rejected)
        self._producer = None  # a client that knew a deleted topic may never accept the new one
        retry = TryAgain(kafka_reason(self._settings, unsent[0][1]))
        return BatchResult(rejected, [each for each, _ in unsent], retry)

    def _line(self, report: Report) -> str:
        if self.closes_findings:
            return json_line(finding_within(report, _MAX_FINDING))
        return ecs_line(report)

    def _connect(self) -> Producer:
        if self._producer is None:
            timeout = {"message.timeout.ms": max(round(self._timeout * 1000), 100)}
            try:
                ensure_topics(self._settings, self._topic)
                config = producer_config(self._settings, timeout)
                self._producer = kafka_client(Producer, self._settings, config)
            except UserError as error:
                raise TryAgain(str(error)) from None
        return self._producer


def _cluster(table: Table, settings: Settings) -> Settings:
    """Another cluster gets none of the monitor's own credentials."""
    if brokers := table.get("kafka", values.brokers):
        settings = replace(
            settings, kafka=brokers, kafka_options={}, msk_region=None, replication=None
        )
    options = table.get("kafka_options", table_of(values.kafka_option), {})
    if any(map(SECRET_OPTION.search, options)):
        raise ValueError("kafka_options must hold no secret: give password_env or password_file")
    if password := table.secret("password", values.text):
        options["sasl.password"] = password
    region = table.get("msk_region", values.kafka_name, settings.msk_region)
    return replace(settings, kafka_options={**settings.kafka_options, **options}, msk_region=region)
