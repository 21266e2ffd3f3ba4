"""Each kind of destination, by the `type` that names it in the settings."""

from collections.abc import Callable

from monitor.outputs.destinations.alertmanager import Alertmanager
from monitor.outputs.destinations.base import Feed, Pager
from monitor.outputs.destinations.elasticsearch import Elasticsearch
from monitor.outputs.destinations.file import File
from monitor.outputs.destinations.pagerduty import PagerDuty
from monitor.outputs.destinations.slack import Slack
from monitor.outputs.destinations.splunk import Splunk
from monitor.outputs.destinations.syslog import Syslog
from monitor.outputs.destinations.webhook import Webhook
from monitor.outputs.table import Table

TYPES: dict[str, Callable[[Table], Pager | Feed]] = {
    "alertmanager": Alertmanager,
    "pagerduty": PagerDuty,
    "slack": Slack,
    "webhook": Webhook,
    "splunk": Splunk,
    "elasticsearch": Elasticsearch,
    "opensearch": Elasticsearch,
    "syslog": Syslog,
    "file": File,
}
