"""`rollwatch relay`"""

import argparse
import logging
import sys
import time
import uuid

from msgspec.structs import replace

from monitor.incidents.plan import make_plan
from monitor.model.alert import Alert
from monitor.relay.config import Destination, read_destinations
from monitor.relay.destinations.base import Pager, Rejected, TryAgain
from monitor.relay.page import Links, incident_page
from monitor.relay.service import run_relay
from monitor.settings import add_options, load_settings
from monitor.trace.result import Trace

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--test", metavar="NAME", help="send a marked test alert to this destination, and exit"
    )
    add_options(
        parser,
        "kafka",
        "events_topic",
        "alerts_topic",
        "dead_letter_topic",
        "group",
        "replication",
        "connect_timeout",
        "relay_listen",
        "console_url",
        "runbook_url",
        "trace_url",
        "policy",
    )


def run(args: argparse.Namespace) -> int:
    settings = load_settings(args)
    destinations = read_destinations(settings, only=args.test)
    links = Links(settings.console_url, settings.runbook_url)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    if not any(links) and any(isinstance(each.receiver, Pager) for each in destinations):
        log.warning("pages will link to no runbook: set console_url or runbook_url")
    if args.test is None:
        run_relay(settings, destinations)
    elif reason := _send_trial(destinations[0], links):
        print(f"{args.test} did not accept the test alert: {reason}", file=sys.stderr)
        return 1
    else:
        print(f"{args.test} accepted the test alert")
    return 0


def _send_trial(destination: Destination, links: Links) -> str | None:
    """Makes one attempt, bypassing the alerts topic and any route. Returns why it was refused."""
    alert, receiver = _trial_alert(), destination.receiver
    try:
        if isinstance(receiver, Pager):
            nothing = Trace(incident=alert.incident, alert_ids=frozenset({alert.id}))
            page = incident_page(alert, make_plan([alert], nothing), links, alert.detected_at)
            receiver.send(replace(page, test=True, console_url=links.console("/")))
            return None
        result = receiver.send([alert])
    except (TryAgain, Rejected) as error:
        return destination.redact(error)
    failure = result.rejected[0][1] if result.rejected else result.retry
    return None if failure is None else destination.redact(failure)


def _trial_alert() -> Alert:
    """The alert is critical, so that it travels the way a real page would.

    It is new each time, so that no receiver takes it for the last one.
    """
    name = f"test-{uuid.uuid4().hex[:16]}"
    return Alert(
        id=name,
        incident=name,
        event_class="byzantine_rollback",
        rule="contaminated_read",
        severity="critical",
        action="none",
        namespace="rollwatch-test",
        culprit=None,
        culprit_run=None,
        victim=None,
        victim_run=None,
        keys=[],
        key_count=0,
        invalidate=[],
        invalidate_count=0,
        retry_safe=True,
        retry="safe",
        summary="TEST: someone ran rollwatch relay --test. Nothing is wrong; do nothing.",
        evidence=[],
        detected_at=time.time(),
        labels={"test": "true"},
    )
