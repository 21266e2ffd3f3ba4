"""Against a real OpenSearch, found on PATH: `pytest -m opensearch`.

conda-forge's package needs JAVA_HOME set to its lib/jvm, and an empty libexec/opensearch/plugins.
"""

import os
import shutil
import tempfile
from pathlib import Path

import httpx2
import pytest

from monitor.engine.verdicts.catalog import RULES
from monitor.relay.destinations.base import BatchResult
from tests.relay.alerts import alert_of, hard_alerts, make_alert, make_change
from tests.relay.daemons import Daemon, program
from tests.relay.harness import destination
from tests.support.servers import reserved_port

pytestmark = pytest.mark.opensearch


class OpenSearchDaemon(Daemon):
    def __init__(self, folder):
        self.port = reserved_port()
        launcher = Path(program("opensearch"))
        config = folder / "config"
        shutil.copytree(launcher.resolve().parent.parent / "config", config)
        (config / "opensearch.yml").write_text(
            f"network.host: 127.0.0.1\nhttp.port: {self.port}\ntransport.port: {reserved_port()}\n"
            f"discovery.type: single-node\npath.data: {folder}/data\npath.logs: {folder}/logs\n"
        )
        options = (config / "jvm.options").read_text().replace("=logs/", f"={folder}/")
        (config / "jvm.options").write_text(options)
        command = [str(launcher)]
        if os.geteuid() == 0:  # it refuses to run as root
            for path in (folder, *folder.rglob("*")):
                shutil.chown(path, "nobody")
            command[:0] = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        env = {"OPENSEARCH_PATH_CONF": str(config), "OPENSEARCH_TMPDIR": str(folder)}
        super().__init__(env=env, command=command)


@pytest.fixture(scope="module")
def server():
    with tempfile.TemporaryDirectory() as folder, OpenSearchDaemon(Path(folder)) as daemon:
        url = f"http://127.0.0.1:{daemon.wait_until_listening().port}"
        with httpx2.Client(base_url=url, trust_env=False, timeout=120) as client:
            client.get("/_cluster/health?wait_for_status=yellow&timeout=100s").raise_for_status()
            yield client


def feed(server, index):
    return destination({"type": "opensearch", "url": str(server.base_url), "index": index}).receiver


def count(server, index, field=None, value=None):
    server.post(f"/{index}/_refresh").raise_for_status()
    query = {"term": {field: value}} if field else {"match_all": {}}
    return server.post(f"/{index}/_count", json={"query": query}).json()["count"]


def test_every_alert_is_stored_once_and_can_be_found(server):
    alerts = [alert_of("2027-01-31"), *map(make_alert, RULES), *hard_alerts()]
    for _ in range(2):
        assert feed(server, "alerts").send(alerts) == BatchResult([], [], None)
    assert count(server, "alerts") == len(alerts)
    assert count(server, "alerts", "event.action", "hazard") == sum(
        a.severity == "info" for a in alerts
    )
    assert count(server, "alerts", "rollwatch.incident", alerts[3].incident) == 1
    assert count(server, "alerts", "rollwatch.labels", "team=search") == sum(
        a.labels == {"team": "search"} for a in alerts
    )


def test_one_document_is_rejected_inside_a_200(server):
    mappings = {"properties": {"rollwatch": {"properties": {"namespace": {"type": "long"}}}}}
    server.put("/numbers", json={"mappings": mappings}).raise_for_status()
    good, bad = make_alert(namespace="7"), make_alert(namespace="seven")
    [(rejected, reason)] = feed(server, "numbers").send([bad, good]).rejected
    assert (rejected, "mapper_parsing_exception" in reason) == (bad, True)
    assert count(server, "numbers") == 1


@pytest.mark.parametrize("obstacle", ["_close", "_block/write"])
def test_an_index_that_takes_no_writes_rejects_nothing(obstacle, server):
    index = obstacle.strip("_").replace("/", "-")
    feed(server, index).send([make_alert()])
    server.request("POST" if obstacle == "_close" else "PUT", f"/{index}/{obstacle}")
    result = feed(server, index).send([alert := make_alert()])
    assert (result.rejected, result.unsent) == ([], [alert])


@pytest.mark.parametrize("obstacle", ["shards", "alias", "pipeline"])
def test_a_fault_of_the_servers_rejects_nothing_and_ends_when_it_is_mended(obstacle, server):
    def put(path, body=None):
        server.put(path, json=body).raise_for_status()

    def limit_shards(count):
        put("/_cluster/settings", {"persistent": {"cluster.max_shards_per_node": count}})

    if obstacle == "shards":
        limit_shards(1)
    elif obstacle == "alias":
        for index in ("alias-1", "alias-2"):
            put(f"/{index}", {"aliases": {"alias": {}}})
    else:
        put("/pipeline", {"settings": {"default_pipeline": "absent"}})
    try:
        result = feed(server, obstacle).send([alert := make_alert()])
    finally:
        limit_shards(None)
    assert (result.rejected, result.unsent) == ([], [alert])
    assert "status 400" in str(result.retry)
    if obstacle == "alias":
        server.delete("/alias-1").raise_for_status()
    elif obstacle == "pipeline":
        put("/_ingest/pipeline/absent", {"processors": []})
    assert feed(server, obstacle).send([alert]) == BatchResult([], [], None)
    assert count(server, obstacle) == 1


def test_a_change_of_state_is_stored_beside_its_alerts(server):
    reports = [alert := make_alert(), make_change("resolved", alert, accepted=[("n", "k")])]
    assert feed(server, "states").send(reports) == BatchResult([], [], None)
    assert count(server, "states", "rollwatch.incident", alert.incident) == 2
    assert count(server, "states", "rollwatch.state", "resolved") == 1


def test_a_data_stream_takes_them(server):
    template = {"index_patterns": ["logs-rollwatch"], "data_stream": {}}
    server.put("/_index_template/rollwatch", json=template).raise_for_status()
    assert feed(server, "logs-rollwatch").send([make_alert()]) == BatchResult([], [], None)
    assert server.get("/_data_stream/logs-rollwatch").status_code == 200
    assert count(server, "logs-rollwatch") == 1
