"""Against the real Alertmanager, through to its webhook receiver."""

import json
import time
from datetime import datetime

import pytest

from monitor.relay.destinations.base import Rejected, TryAgain
from monitor.relay.page import flood_page
from tests.relay.alerts import hard_alerts, make_alert
from tests.relay.daemons import AlertmanagerDaemon
from tests.relay.harness import LINKS, Relay, destination, page_of, write_config
from tests.support.servers import reserved_port


def alertmanager(*urls, **more):
    return destination({"type": "alertmanager", "url": list(urls)} | more).receiver


def notified(hook):
    return {a["labels"]["page"]: a for message in hook.accepted for a in message["alerts"]}


def test_every_page_reaches_the_receiver_however_old_or_odd(tmp_path, hook):
    old = make_alert("orphaned_effect", detected_at=time.time() - 3 * 86400)
    pages = [*map(page_of, [old, *hard_alerts()]), flood_page(hard_alerts(), LINKS, time.time())]
    with AlertmanagerDaemon(tmp_path, hook.url) as daemon:
        pager = alertmanager(daemon.wait_until_listening().url, add_labels={"team": "agents"})
        for page in pages:
            pager.send(page)
        daemon.wait_until(lambda: len(notified(hook)) == len(pages), "every page")
    got = notified(hook)[old.id]
    assert got["status"] == "firing"
    assert got["labels"] == {
        "alertname": "RollbackIncident",
        "severity": "critical",
        "event_class": "byzantine_rollback",
        "rule": "orphaned_effect",
        "action": "invalidate_subtree",
        "state_namespace": "cache",
        "incident": old.incident,
        "page": old.id,
        "team": "agents",
    }
    assert got["annotations"]["description"].startswith(f"{old.summary}\nA retry is NOT safe.\n")
    assert got["annotations"]["runbook_url"].endswith("/rules/orphaned_effect")
    assert got["generatorURL"].endswith(f"/incidents/{old.incident}")


def test_a_replica_that_lost_or_missed_a_page_gets_it_from_the_next_renewal(tmp_path, hook, splunk):
    page, splunk.down = page_of(make_alert()), True
    with AlertmanagerDaemon(tmp_path / "first", splunk.url) as first:
        pager = alertmanager(splunk.url, first.wait_until_listening().url)
        pager.send(page)
    with AlertmanagerDaemon(tmp_path / "empty", hook.url, first.port) as restarted:
        restarted.wait_until_listening()
        with pytest.raises(TryAgain):
            pager.keep_alive([(page, time.time() + 3600)])
        restarted.wait_until(lambda: page.id in notified(hook), "the page")


def test_an_alert_dropped_behind_a_200_is_tried_again(hook):
    """A mock: the limit that does this is newer than Debian's Alertmanager."""
    posted = []
    hook.answer = lambda request: (posted.append(request.body), (200, "[]"))[1]
    with pytest.raises(TryAgain, match="did not keep"):
        alertmanager(hook.url).send(page_of(make_alert(detected_at=1e9)))
    ends = datetime.fromisoformat(json.loads(posted[0])[0]["endsAt"])
    assert ends.timestamp() > time.time() + 900


@pytest.mark.parametrize(("status", "outcome"), [(422, Rejected), (401, TryAgain), (500, TryAgain)])
def test_errors(status, outcome, hook):
    hook.script.append((status, "no"))
    with pytest.raises(outcome):
        alertmanager(hook.url).send(page_of(make_alert()))


def test_a_password_is_sent_as_basic_auth_and_never_repeated(hook):
    table = {"type": "alertmanager", "url": hook.url, "username": "me", "password_env": "P"}
    target = destination(table, {"P": "pass word"})
    hook.script.append((401, "Basic bWU6cGFzcyB3b3Jk is wrong"))
    with pytest.raises(TryAgain) as raised:
        target.receiver.send(page_of(make_alert()))
    assert hook.requests[0].headers["authorization"] == "Basic bWU6cGFzcyB3b3Jk"
    assert target.redact(raised.value) == "HTTP 401 Basic *** is wrong"


def test_a_restarted_relay_renews_the_same_alert(tmp_path, hook, pipeline_env, topics):
    topics.publish(make_alert())
    port = reserved_port()
    config = write_config(tmp_path, it={"type": "alertmanager", "url": f"http://127.0.0.1:{port}"})
    for count in (1, 2):  # the second Alertmanager starts empty, so it notifies what it is sent
        with (
            AlertmanagerDaemon(tmp_path / str(count), hook.url, port).wait_until_listening(),
            Relay(pipeline_env, config) as relay,
        ):
            relay.wait_until(lambda count=count: len(hook.accepted) == count, "the notification")
            assert relay.stop() == 0
            assert relay.output.count("paged") == 2 - count
    first, second = (message["alerts"][0] for message in hook.accepted)
    assert (first["fingerprint"], first["startsAt"]) == (second["fingerprint"], second["startsAt"])
