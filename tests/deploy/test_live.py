"""The deployment files against the real programs, run outside containers and on loopback."""

import re
from contextlib import ExitStack

import httpx2
from confluent_kafka.admin import ConfigResource

from monitor.transport.topics import connect_admin
from tests.deploy import files
from tests.deploy.files import ROOT
from tests.relay.daemons import AlertmanagerDaemon
from tests.relay.harness import Listener
from tests.relay.mocks import Mock
from tests.support.pipeline import settings_from
from tests.support.processes import run_rollwatch
from tests.support.servers import RedisServer


def test_kafka_knows_every_setting_in_the_compose_file(pipeline_env):
    admin, cluster = connect_admin(settings_from(pipeline_env))
    [answer] = admin.describe_configs(
        [ConfigResource("broker", str(min(cluster.brokers)))]
    ).values()
    variables = files.compose_services()["kafka"]["environment"]
    names = {name.removeprefix("KAFKA_").lower().replace("_", ".") for name in variables}
    assert names <= answer.result().keys()


def test_the_stack_pages_and_has_every_probe_and_metric_that_the_files_name(pipeline_env, tmp_path):
    services = files.compose_services()
    with ExitStack() as stack:
        hook = stack.enter_context(Mock())
        manager = stack.enter_context(AlertmanagerDaemon(tmp_path, hook.url))
        redis = stack.enter_context(RedisServer(*services["redis"]["command"][1:]))
        settings = (files.DEPLOY / "compose/rollwatch.toml").read_text()
        for theirs, ours in {
            "kafka:19092": pipeline_env["ROLLWATCH_KAFKA"],
            "redis://redis:6379/0": redis.url,
            "http://alertmanager:9093": manager.url,
            "/var/lib/rollwatch": str(tmp_path),
        }.items():
            assert theirs in settings
            settings = settings.replace(theirs, ours)
        (config := tmp_path / "rollwatch.toml").write_text(settings)
        env = pipeline_env | {
            "ROLLWATCH_CONFIG": str(config),
            "ROLLWATCH_REDIS": "",
            "ROLLWATCH_REDIS_PASSWORD": services["worker"]["environment"][
                "ROLLWATCH_REDIS_PASSWORD"
            ],
            "ROLLWATCH_TOKEN": files.TOKEN,
            "no_proxy": "*",
        }
        running = {
            command: stack.enter_context(Listener(command, env))
            for command in ("worker", "relay", "serve")
        }
        for process in running.values():
            process.wait_until_ready()
        for container in files.containers():
            for _, path in container.probes:
                assert running[container.arguments[0]].get(path)[0] == 200

        sent = run_rollwatch("send", ROOT / "tests/cases/loser-sent-email.jsonl", env=env)
        assert sent.returncode == 0, sent.stderr
        running["relay"].wait_until(lambda: hook.accepted, "the page")
        [page] = hook.accepted[0]["alerts"]
        assert page["labels"]["rule"] == "irreversible_effect"
        for link in (page["generatorURL"], page["annotations"]["runbook_url"]):
            path = link.removeprefix("http://127.0.0.1:8470")
            running["serve"].wait_until(lambda p=path: opens(running["serve"], p), path)

        scraped = running["worker"].get("/metrics")[1] + running["relay"].get("/metrics")[1]
    texts = [*(rule["expr"] for rule in files.alert_rules()), *files.dashboard_queries()]
    texts += [(ROOT / f"docs/{page}.md").read_text() for page in ("operations", "settings")]
    named = set(re.findall(r"rollwatch_\w+", " ".join(texts)))
    assert named - set(re.findall(r"^# TYPE (\w+)", scraped, re.MULTILINE)) == set()


def opens(server, path):
    headers = {"Authorization": f"Bearer {files.TOKEN}"}
    return httpx2.get(f"http://{server.address}{path}", headers=headers, trust_env=False).is_success
