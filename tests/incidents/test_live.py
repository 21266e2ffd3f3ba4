"""A worker, a server and a relay together, on real Kafka and Redis."""

import json
from collections import Counter

import pytest
from msgspec.structs import replace

from monitor.transport.producer import EventProducer
from tests.engine.histories import history
from tests.incidents.plans import CHARGE, DIRTY, INVOICE
from tests.relay import mocks
from tests.relay.harness import Relay, secrets_for, table_for, write_config
from tests.server.support import client, url_of
from tests.support.pipeline import settings_from
from tests.support.processes import Process, Worker, run_rollwatch

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


class Monitor:
    def __init__(self, env, server, relay, http, pagerduty, siem, publish):
        self.env, self.http, self.siem, self.publish = env, http, siem, publish
        self.relay = relay
        self.wait_until, self._pagerduty = server.wait_until, pagerduty

    def command(self, *words, code=0):
        done = run_rollwatch(*words, "--format", "json", env=self.env)
        assert done.returncode == code, done.stderr
        self.said = done.stderr
        return list(map(json.loads, done.stdout.splitlines()))

    def listed(self, **fields):
        """Asking for the list starts no trace, so only the follower can have made these."""

        def found():
            incidents = self.http.get("/v1/incidents?state=all").json()["incidents"]
            return [each for each in incidents if fields.items() <= each.items()]

        return self.wait_until(found, f"an incident had {fields}")

    def pages(self, count):
        def triggers():
            return [each for each in self._pagerduty.accepted if each["event_action"] == "trigger"]

        self.wait_until(lambda: len(triggers()) >= count, f"{count} pages")
        return triggers()

    def check(self, page, retry, first_step):
        details = page["payload"]["custom_details"]
        if "its trace takes more than" in self.relay.output:  # only on a machine that is overloaded
            assert details["retry"] in (retry, "unknown")
        else:
            assert (details["retry"], details["plan"][0]) == (retry, first_step)

    def findings(self):
        """The status of each, as a SIEM would have it."""
        lines = self.siem.read_text().split("\n")[:-1] if self.siem.exists() else []
        return {each["finding_info"]["uid"]: each["status"] for each in map(json.loads, lines)}


@pytest.fixture
def monitor(pipeline_env, tmp_path):
    siem = tmp_path / "siem.jsonl"
    env = pipeline_env | {"ROLLWATCH_TRACE_URL": "https://traces.example.com/t/{trace_id}"}
    with mocks.PagerDutyMock() as pagerduty:
        file = {"type": "file", "path": str(siem)}
        config = write_config(tmp_path, oncall=table_for(pagerduty), siem=file)
        with (
            Worker(env),
            Relay(env | secrets_for(pagerduty), config) as relay,
            Process("serve", "--listen", "127.0.0.1:0", env=env) as server,
            client(url_of(server)) as http,
            EventProducer(settings_from(env)) as producer,
        ):
            yield Monitor(env, server, relay, http, pagerduty, siem, producer.publish)


def test_a_charge_after_an_unrepaired_resolve_reopens_pages_and_is_never_everywhere(monitor):
    labelled = [replace(each, labels={"trace_id": TRACE_ID}) for each in INVOICE]
    monitor.publish(labelled[::-1])  # the invoice first, so that it is there when the page is made
    [page] = monitor.pages(1)
    assert "run the reader again" not in page["payload"]["summary"]
    monitor.check(page, "after_repair", 'Repair: "invoice" in billing')
    link = f"https://traces.example.com/t/{TRACE_ID}"
    assert link in [each["href"] for each in page["links"]]
    incident = monitor.listed(retry="after_repair", alerts=2)[0]["incident"]
    monitor.command("incidents", "resolve", incident, "--by", "me")
    monitor.listed(state="resolved")
    monitor.wait_until(lambda: [*monitor.findings().values()] == ["Resolved"] * 2, "both closed")

    monitor.publish(CHARGE)
    monitor.listed(state="open", reopened=True, retry="never")
    _, page = monitor.pages(2)
    monitor.check(page, "never", 'Compensate: "charge" in payments (by pay/C)')
    [row], [traced] = monitor.command("incidents"), monitor.command("trace", "--incident", incident)
    assert row["retry"] == traced["plan"]["retry"] == "never"
    assert row["to_do"] == {"compensate": 1, "repair": 1, "discard": 0, "run_again": 2}
    assert monitor.http.get(f"/v1/incidents/{incident}").json()["plan"] == traced["plan"]
    assert f'href="{link}"' in monitor.http.get(f"/incidents/{incident}").text

    monitor.publish(history("pay/C undo charge", "payments", 50))
    again = (
        "- write invoice ''; A2 fork retry_of=A; A2 commit; pay/C2 fork retry_of=C; pay/C2 commit"
    )
    monitor.publish(history(again, "billing", 50))
    monitor.listed(repaired=True, alerts=3)
    assert len(monitor.pages(2)) == 2


def test_many_are_counted_first_and_then_resolved_at_once(monitor):
    def job(number):
        events = history(f"{DIRTY}; A commit", "prices", 10 * number)
        return [replace(each, run=f"job-{number}") for each in events]

    monitor.publish([event for number in range(1, 201) for event in job(number)])
    monitor.wait_until(lambda: len(monitor.findings()) == 200, "the findings")
    [look] = monitor.command("incidents", "resolve", "--matching", "price", code=1)
    assert (look["count"], look["retry"], look["changed"]) == (200, "safe", False)
    assert "200 incidents would be resolved. The worst advice: A retry is safe." in monitor.said
    assert monitor.command("incidents", "ack", "--matching", "job-1", "--yes")[0]["count"] == 1
    monitor.wait_until(lambda: Counter(monitor.findings().values())["In Progress"] == 1, "the ack")
    words = ("incidents", "resolve", "--matching", "price", "--note", "A bad deploy", "--yes")
    assert monitor.command(*words)[0]["count"] == 200
    assert monitor.command(*words)[0]["count"] == 0
    monitor.wait_until(lambda: {*monitor.findings().values()} == {"Resolved"}, "all were closed")
    monitor.wait_until(lambda: not monitor.http.get("/v1/incidents").json()["total"], "it agreed")
