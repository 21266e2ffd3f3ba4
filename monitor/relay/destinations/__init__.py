"""Each kind of destination, by the `type` that names it in the settings."""

from collections.abc import Callable

from monitor.config.table import Table
from monitor.config.values import one_of
from monitor.relay.destinations.alertmanager import Alertmanager
from monitor.relay.destinations.base import Feed, Pager
from monitor.relay.destinations.elasticsearch import Elasticsearch
from monitor.relay.destinations.file import LogFile
from monitor.relay.destinations.kafka import KafkaTopic
from monitor.relay.destinations.pagerduty import PagerDuty
from monitor.relay.destinations.slack import Slack
from monitor.relay.destinations.splunk import Splunk
from monitor.relay.destinations.syslog import Syslog
from monitor.relay.destinations.webhook import Webhook
from monitor.settings import Settings

_TYPES: dict[str, Callable[[Table], Pager | Feed]] = {
    "alertmanager": Alertmanager,
    "pagerduty": PagerDuty,
    "slack": Slack,
    "webhook": Webhook,
    "splunk": Splunk,
    "elasticsearch": Elasticsearch,
    "opensearch": Elasticsearch,
    "syslog": Syslog,
    "file": LogFile,
}


def make_receiver(table: Table, settings: Settings) -> Pager | Feed:
    kind = table.need("type", one_of([*_TYPES, "kafka"]))
    return KafkaTopic(table, settings) if kind == "kafka" else _TYPES[kind](table)
