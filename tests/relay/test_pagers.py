"""PagerDuty, Slack and the webhook, against mocks."""

import math
import re
import ssl
import time
from email.utils import formatdate

import pytest
from msgspec import to_builtins
from msgspec.structs import replace
from standardwebhooks import Webhook

from monitor.model.alert import BranchName
from monitor.relay.courier import backoff
from monitor.relay.destinations.base import Rejected, TryAgain
from monitor.relay.page import Links, flood_page
from tests.relay import mocks
from tests.relay.alerts import FORGERY, alert_of, hard_alerts, make_alert
from tests.relay.harness import LINKS, destination, page_of, receiver_for, secrets_for, table_for

RUNBOOK = "https://console.example.com/rules/orphaned_effect"


def test_pagerduty_gets_the_summary_the_advice_and_the_runbook(pagerduty):
    receiver_for(pagerduty).send(page_of(alert := make_alert("orphaned_effect")))
    [event] = pagerduty.accepted
    assert event["payload"]["summary"] == f"{alert.summary} A retry is NOT safe."
    assert [link["href"] for link in event["links"]] == [
        RUNBOOK,
        f"https://console.example.com/incidents/{alert.incident}",
    ]
    details = event["payload"]["custom_details"]
    for name in ("event_class", "rule", "action", "id", "incident"):
        assert details[name] == getattr(alert, name)


def test_slack_gets_the_summary_the_advice_and_the_runbook(slack):
    receiver_for(slack).send(page_of(alert := make_alert("orphaned_effect")))
    blocks = slack.accepted[0]["blocks"]
    assert blocks[0]["text"]["text"] == alert.summary
    assert blocks[1]["text"]["text"].startswith(f"*A retry is NOT safe.*  <{RUNBOOK}|Runbook>")
    for name in ("event_class", "rule", "action", "id", "incident"):
        assert f"{name}: {getattr(alert, name)}" in str(blocks)


def test_no_name_becomes_a_slack_mention_or_link(slack):
    receiver_for(slack).send(page_of(alert_of(FORGERY)))
    [message] = slack.accepted
    assert message["mrkdwn"] is False
    assert not re.search(r"@here|https:/|example\.com", message["text"])
    [parsed] = [b["text"] for b in message["blocks"] if b.get("text", {}).get("type") == "mrkdwn"]
    assert "channel" not in parsed["text"] and "click" not in parsed["text"]


def test_the_webhook_verifies_with_either_key_while_one_is_rotated(webhook):
    newer = "whsec_" + "bmV3ZXIga2V5" * 4
    secrets = secrets_for(webhook) | {"WEBHOOK_SECRET": f"{newer} {mocks.WEBHOOK_SECRET}"}
    alert = make_alert("orphaned_effect", detected_at=time.time() - 86400)
    destination(table_for(webhook), secrets).receiver.send(page_of(alert))
    [request], [message] = webhook.requests, webhook.accepted
    assert Webhook(newer).verify(request.body, request.headers) == message
    assert request.headers["webhook-id"] == alert.id
    assert message["type"] == "rollwatch.incident"
    data = message["data"]
    assert (data["summary"], data["retry_safe"], data["runbook"]) == (alert.summary, False, RUNBOOK)
    assert data["finding"]["class_uid"] == 2004


def test_a_webhook_gets_whole_names_as_data_and_their_counts_when_not_all_fit(webhook):
    names = [BranchName("run/1", f"branch, {number}") for number in range(1000)]
    keys = ["a, b", "k" * 300]
    for count in (100, 1000):
        alert = make_alert(invalidate=names[:count], invalidate_count=count, keys=keys, key_count=2)
        receiver_for(webhook).send(page_of(alert))
    few, many = (message["data"] for message in webhook.accepted)
    assert (few["keys"], few["key_count"], few["retry"]) == (keys, 2, "after_repair")
    assert not {"keys_text", "invalidate_text"} & few.keys()
    assert few["invalidate"] == to_builtins(names[:100])
    assert 100 < len(many["invalidate"]) < many["invalidate_count"] == 1000
    assert many["invalidate"] == to_builtins(names[: len(many["invalidate"])])


@pytest.mark.parametrize("name", ["pagerduty", "slack", "webhook"])
def test_the_largest_pages_are_within_the_limits(name, request):
    mock = request.getfixturevalue(name)
    alerts = hard_alerts()
    bare = make_alert(culprit=None, victim=None, keys=[], key_count=0, labels={})
    pages = [
        *map(page_of, alerts),
        flood_page(alerts * 3, LINKS, 0),
        page_of(bare, Links()),
    ]
    for page in pages:
        receiver_for(mock).send(page)  # a new sender each time, since Slack's paces itself
    assert len(mock.accepted) == len(pages)


@pytest.mark.parametrize(
    ("name", "status", "outcome", "wait"),
    [
        ("pagerduty", 400, Rejected, None),
        ("pagerduty", 429, TryAgain, 30),
        ("pagerduty", 500, TryAgain, 30),
        ("pagerduty", 200, TryAgain, 30),
        *(("slack", status, Rejected, None) for status in (400, 403, 404, 410)),
        ("slack", 429, TryAgain, 7),
        ("slack", 503, TryAgain, 7),
        *(("webhook", status, TryAgain, 7) for status in (400, 401, 404, 429, 502)),
        ("webhook", 410, TryAgain, math.inf),
    ],
)
def test_each_error_is_handled_as_its_contract_says(name, status, outcome, wait, request):
    mock = request.getfixturevalue(name)
    mock.script.append((status, "no", {"Retry-After": "7"}))
    with pytest.raises(outcome) as raised:
        receiver_for(mock).send(page_of(make_alert()))
    assert getattr(raised.value, "after", None) == wait


def test_a_webhook_page_that_is_called_malformed_for_days_is_given_up(webhook):
    webhook.script += [(422, "no"), (503, "down")]
    old = replace(page_of(make_alert()), created_at=time.time() - 4 * 86400)
    with pytest.raises(Rejected):
        receiver_for(webhook).send(old)
    with pytest.raises(TryAgain):
        receiver_for(webhook).send(old)


def test_retry_after_is_seconds_or_a_date_and_nonsense_is_nothing(slack):
    def wait_for_header(value):
        slack.script.append((429, "", {"Retry-After": value}))
        with pytest.raises(TryAgain) as raised:
            receiver_for(slack).send(page_of(make_alert()))
        return raised.value.after

    assert 1000 < wait_for_header(formatdate(time.time() + 2000, usegmt=True)) <= 2000
    assert [wait_for_header(each) for each in ("soon", "-5", "nan", "9" * 400)] == [0, 0, 0, 3600]


def test_backoff_grows_to_a_minute_and_honours_what_was_asked():
    assert 0.5 <= backoff(1, 0) <= 1 < 4 <= backoff(4, 0) <= 8 < 30 <= backoff(10**6, 0) <= 60
    assert backoff(1, 120) == 120


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_not_followed(status, webhook, hook):
    webhook.script.append((status, "", {"Location": hook.url}))
    with pytest.raises(TryAgain, match="redirects are not followed"):
        receiver_for(webhook).send(page_of(make_alert()))
    assert hook.requests == []


def test_tls_is_verified(certificates):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificates.certificate, certificates.key)
    with mocks.WebhookMock(context) as webhook:
        with pytest.raises(TryAgain, match="CERTIFICATE_VERIFY_FAILED"):
            receiver_for(webhook).send(page_of(make_alert()))
        assert webhook.requests == []
        receiver_for(webhook, ca_file=certificates.certificate).send(page_of(make_alert()))
        assert len(webhook.accepted) == 1


def test_the_runbook_is_where_the_settings_say_and_no_address_is_made_up():
    def runbook(**links):
        return page_of(make_alert(), Links(**links)).runbook

    console, wiki = "https://example.com/rw/", "https://example.com/wiki/rules"
    assert runbook(console_url=console, runbook_url=wiki) == f"{wiki}#residue_read"
    assert runbook(console_url=console) == "https://example.com/rw/rules/residue_read"
    assert runbook() == "docs/rules.md#residue_read"
