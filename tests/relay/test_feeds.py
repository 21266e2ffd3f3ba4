"""Splunk and Elasticsearch against mocks, and the file."""

import json
import ssl
import subprocess
import threading

import pytest

from monitor.relay import courier
from monitor.relay.destinations.base import TryAgain
from monitor.relay.metrics import Meter
from tests.relay.alerts import hard_alerts, make_alert
from tests.relay.harness import destination, receiver_for, secrets_for, table_for
from tests.relay.mocks import SplunkMock


@pytest.fixture
def deliver():
    """Sends until nothing is left, as the relay does, and returns the ids that were rejected."""

    def deliver(mock, alerts):
        target = destination(table_for(mock), secrets_for(mock))
        meter = Meter("it", lambda: None)
        carrier = courier.Courier(target, meter, threading.Event(), first_wait=0.001)
        return [alert.id for alert, _ in carrier.feed(target.receiver, alerts, meter.delivered)]

    return deliver


@pytest.fixture
def alerts():
    return [make_alert(id=name) for name in "abcde"]


def test_splunk_gets_even_the_largest_alerts_as_whole_json(splunk, deliver):
    assert deliver(splunk, alerts := hard_alerts()) == []
    assert splunk.ids == [alert.id for alert in alerts]


@pytest.mark.parametrize("code", [6, 7, 15])
def test_splunk_gets_each_neighbour_of_a_bad_event_once(code, splunk, deliver, alerts):
    splunk.refuse = dict.fromkeys("ace", code)
    assert deliver(splunk, alerts) == ["a", "c", "e"]
    assert splunk.ids == ["b", "d"]


def test_a_batch_that_is_too_large_is_split(splunk, deliver, alerts):
    splunk.max_body = 4000
    alerts[3] = make_alert(id="d", summary="long " * 1000)
    assert deliver(splunk, alerts) == ["d"]
    assert splunk.ids == ["a", "b", "c", "e"]


@pytest.mark.parametrize(
    "reply",
    [
        (503, {"code": 9}),
        (500, {"code": 8}),
        (429, {"code": 26}),
        (403, {"code": 4}),
        (400, {"code": 22}),
        (200, "<html>Sign in</html>"),
    ],
)
def test_splunk_loses_nothing_to_load_or_a_bad_token(reply, splunk, deliver, alerts):
    splunk.script.append(reply)
    assert deliver(splunk, alerts) == []
    assert splunk.ids == list("abcde")


def test_splunk_is_asked_until_it_has_indexed(splunk, deliver, alerts):
    splunk.acks = [False, True]
    assert deliver(splunk, alerts) == []
    assert (splunk.acks, splunk.ids) == ([], list("abcde"))


def test_the_failures_inside_a_bulk_200_are_read(elastic, deliver, alerts):
    elastic.documents["a"] = "stored before a kill"
    elastic.statuses = {"b": [429, 503], "c": [400], "d": [403]}
    assert deliver(elastic, alerts) == ["c"]
    assert sorted(elastic.documents) == ["a", "b", "d", "e"]
    sizes = [r.body.count(b"\n") // 2 for r in elastic.requests if r.method == "POST"]
    assert sizes == [5, 2, 1]
    assert elastic.mappings["date_detection"] is False


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("validation_exception", "this action would add [2] shards, but this cluster has [1000]"),
        ("illegal_argument_exception", "no write index is defined for alias [rollwatch-alerts]"),
        ("illegal_argument_exception", "pipeline with id [geo] does not exist"),
        ("document_parsing_exception", "Limit of total fields [1000] has been exceeded"),
        ("index_closed_exception", "closed"),
        ("from_a_newer_server_exception", "who knows"),
    ],
)
def test_a_400_that_is_the_servers_fault_is_tried_again(kind, reason, elastic, deliver, alerts):
    elastic.statuses = {alert.id: [(400, {"type": kind, "reason": reason})] for alert in alerts}
    assert deliver(elastic, alerts) == []
    assert sorted(elastic.documents) == list("abcde")


def test_server_name_accepts_a_certificate_like_splunks_default_and_no_other(tmp_path, alerts):
    """Its name is only in the subject, and its authority has no key usage."""
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    for command in (
        f"req -x509 {new_key} -keyout ca.key -out ca.pem -subj /CN=SplunkCommonCA",
        f"req {new_key} -keyout key -out request -subj /CN=SplunkServerDefaultCert/O=SplunkUser",
        "x509 -req -in request -CA ca.pem -CAkey ca.key -out certificate",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    trust, name = {"ca_file": str(tmp_path / "ca.pem")}, {"server_name": "SplunkServerDefaultCert"}
    with SplunkMock(context) as splunk:
        for wrong in (trust, name, trust | {"server_name": "another"}):
            with pytest.raises(TryAgain, match="CERTIFICATE_VERIFY_FAILED"):
                receiver_for(splunk, **wrong).send(alerts)
        receiver_for(splunk, **trust, **name).send(alerts)
    assert splunk.ids == list("abcde")


@pytest.mark.parametrize("reply", [(200, "<html>"), (200, {"items": []}), (401, {}), (429, {})])
def test_a_bulk_answer_that_accounts_for_no_alert_is_a_failure(reply, elastic, alerts):
    elastic.script.append(reply)
    with pytest.raises(TryAgain):
        receiver_for(elastic).send(alerts)


def test_the_file_survives_half_a_line_and_rotation(tmp_path, alerts):
    path = tmp_path / "alerts.jsonl"
    file = destination({"type": "file", "path": str(path)}).receiver
    path.write_text('{"half')
    file.send(alerts[:2])
    half, *lines = path.rename(tmp_path / "old").read_text().splitlines()
    assert (half, [json.loads(line)["metadata"]["uid"] for line in lines]) == ('{"half', ["a", "b"])
    file.send(alerts[2:3])
    assert json.loads(path.read_text())["metadata"]["uid"] == "c"
    assert path.stat().st_mode & 0o007 == 0


def test_a_file_that_cannot_be_written_is_tried_again(tmp_path, alerts):
    file = destination({"type": "file", "path": str(tmp_path / "absent" / "a.jsonl")}).receiver
    with pytest.raises(TryAgain, match="No such file"):
        file.send(alerts)
