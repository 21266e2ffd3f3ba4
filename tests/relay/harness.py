"""Destinations and relays as a user's settings would make them, always aimed at loopback."""

import json
import os
from contextlib import closing
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from monitor.codec.avro import decode_dead_letter, encode_alert
from monitor.incidents.plan import make_plan
from monitor.relay.config import read_destinations
from monitor.relay.page import Links, incident_page
from monitor.relay.position import group_name
from monitor.settings import Settings
from monitor.transport.clients import consumer_config, producer_config
from monitor.transport.topics import ensure_topics
from tests.relay import mocks
from tests.support.pipeline import settings_from
from tests.support.processes import Process, Worker
from tests.support.waiting import PATIENCE

LINKS = Links(console_url="https://console.example.com")
SECRETS = {
    "ROUTING_KEY": mocks.ROUTING_KEY,
    "SPLUNK_TOKEN": mocks.SPLUNK_TOKEN,
    "API_KEY": mocks.API_KEY,
    "WEBHOOK_SECRET": mocks.WEBHOOK_SECRET,
}


def table_for(mock, **more):
    """The destination's table. `url_env` is the name of a variable that `secrets_for` fills."""
    return {
        mocks.PagerDutyMock: {
            "type": "pagerduty",
            "url": mock.url,
            "routing_key_env": "ROUTING_KEY",
        },
        mocks.SlackMock: {"type": "slack", "url_env": "SlackMock"},
        mocks.WebhookMock: {
            "type": "webhook",
            "url_env": "WebhookMock",
            "secret_env": "WEBHOOK_SECRET",
        },
        mocks.SplunkMock: {"type": "splunk", "url": mock.url, "token_env": "SPLUNK_TOKEN"},
        mocks.ElasticMock: {"type": "elasticsearch", "url": mock.url, "api_key_env": "API_KEY"},
    }[type(mock)] | more


def secrets_for(*servers):
    return SECRETS | {type(mock).__name__: mock.url for mock in servers} | {"no_proxy": "*"}


def destination(table, environ=SECRETS):
    settings = Settings(config=Path(os.sep, "rollwatch.toml"), destinations={"it": table})
    return read_destinations(settings, environ=environ)[0]


def receiver_for(mock, **more):
    return destination(table_for(mock, **more), secrets_for(mock)).receiver


def page_of(alert, links=LINKS):
    return incident_page(alert, make_plan([alert], None), links, alert.detected_at)


def write_config(folder, **destinations):
    lines = [f'console_url = "{LINKS.console_url}"']
    for name, table in destinations.items():
        lines += [f"[destinations.{name}]", *(f"{k} = {json.dumps(v)}" for k, v in table.items())]
    (path := folder / "rollwatch.toml").write_text("\n".join(lines))
    return path


class Listener(Worker):
    """Any command that takes --listen, and answers at /readyz as a worker does."""

    def __init__(self, command, env):
        Process.__init__(self, command, "--listen", "127.0.0.1:0", env=env)


class Relay(Listener):
    def __init__(self, env, config):
        super().__init__("relay", env | {"ROLLWATCH_CONFIG": str(config)})

    def count(self, destination, outcome):
        name = "rollwatch_relay_alerts_total"
        return self.metric(name, destination=destination, outcome=outcome)


class Topics:
    """A pipeline's topics, with the test in the place of the workers."""

    def __init__(self, env):
        self.env = env
        self.settings = settings = settings_from(env)
        ensure_topics(settings, settings.alerts_topic, settings.dead_letter_topic)
        self._producer = Producer(producer_config(settings))

    def publish(self, *alerts, partition=0):
        for alert in alerts:
            value = alert if isinstance(alert, bytes) else encode_alert(alert)
            self._producer.produce(self.settings.alerts_topic, value, partition=partition)
        assert self._producer.flush(PATIENCE) == 0

    def committed(self, name):
        with self._consumer(group_name(self.settings, name)) as consumer:
            place = TopicPartition(self.settings.alerts_topic, 0)
            return consumer.committed([place], PATIENCE)[0].offset

    def wind_back(self, name):
        with self._consumer(group_name(self.settings, name)) as consumer:
            start = TopicPartition(self.settings.alerts_topic, 0, 0)
            consumer.commit(offsets=[start], asynchronous=False)

    def dead_letters(self):
        with self._consumer("reader") as consumer:
            place = TopicPartition(self.settings.dead_letter_topic, 0, OFFSET_BEGINNING)
            consumer.assign([place])
            count = consumer.get_watermark_offsets(place, PATIENCE)[1]
            return [decode_dead_letter(consumer.poll(PATIENCE).value()) for _ in range(count)]

    def _consumer(self, group):
        return closing(Consumer(consumer_config(self.settings, {"group.id": group})))
