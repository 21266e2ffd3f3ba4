"""What can be checked without starting a container."""

import json
import re
import subprocess
import tomllib

import pytest
import yaml

from monitor.cli.main import parse
from monitor.local.kafka_jars import KAFKA_VERSION
from monitor.relay.config import read_destinations
from monitor.settings import KAFKA_OPTION_PREFIX, OPTIONS, load_settings, variable
from tests.deploy import files
from tests.deploy.files import DEPLOY, ROOT
from tests.relay.daemons import program


def check(tool, *arguments):
    result = subprocess.run([program(tool), *map(str, arguments)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", files.SECRETS)
def test_compose_has_no_default_secret(name):
    result = files.compose_config(**{name: ""})
    assert result.returncode != 0
    assert "in .env, as docs/operations.md shows" in result.stderr


def test_compose_runs_the_kafka_that_the_tests_do():
    assert files.compose_services()["kafka"]["image"] == f"apache/kafka:{KAFKA_VERSION}"


def test_compose_pins_its_images_checks_health_and_publishes_on_loopback_only():
    for name, service in files.compose_services().items():
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+", service["image"])
        assert "healthcheck" in service or name == "demo"
        for port in service.get("ports", ()):
            assert (port if isinstance(port, str) else port["host_ip"]).startswith("127.0.0.1")
        for source in files.mounts(service).values():
            assert "/" not in source or (ROOT / source).is_file()


def test_every_command_flag_variable_and_setting_is_real():
    known = {variable(name) for name in (*OPTIONS, "config")}
    commands = []
    for container in files.containers():
        commands.append(command := container.arguments[0])
        args = parse(container.arguments)
        for name in container.variables:
            assert name in known or name.startswith(KAFKA_OPTION_PREFIX)
        config = {"ROLLWATCH_CONFIG": str(container.config)}
        settings = load_settings(args, container.variables | config)
        assert settings.kafka and settings.redis
        assert read_destinations(settings)  # reads them, and connects to none
        assert command != "serve" or settings.token
        if command != "demo":
            address = getattr(settings, f"{command}_listen")
            assert not address.is_loopback
            assert {port for port, _ in container.probes} == {address.port}
    assert sorted(commands) == ["demo", *["relay"] * 2, *["serve"] * 2, *["worker"] * 2]


def test_prometheus_scrapes_where_the_containers_listen():
    jobs = yaml.safe_load((DEPLOY / "compose/prometheus.yml").read_text())["scrape_configs"]
    for [target] in (job["dns_sd_configs"] for job in jobs):
        [name] = target["names"]
        assert f"0.0.0.0:{target['port']}" in files.compose_services()[name]["command"]


def test_pods_are_unprivileged_and_limited_and_hold_no_secret():
    for deployment in files.deployments():
        template = deployment["spec"]["template"]
        [container] = template["spec"]["containers"]
        assert deployment["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
        assert template["spec"]["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert container["resources"]["limits"].keys() == {"cpu", "memory"}
        assert [v["name"] for v in container["env"] if "value" in v] == ["ROLLWATCH_CONFIG"]


def test_the_image_has_all_that_the_build_reads_and_does_not_run_as_root():
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    copies = re.findall(r"^COPY (?!--)(.+) \S+$", dockerfile, re.MULTILINE)
    copied = {name for names in copies for name in names.split()}
    assert copied == set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    assert copied >= {
        *wheel["targets"]["wheel"]["only-include"],
        *wheel["targets"]["wheel"]["force-include"],
    }
    assert re.search(r"^USER [1-9]\d*\b", dockerfile, re.MULTILINE)


def test_the_rules_fire_when_they_should():
    check("promtool", "test", "rules", DEPLOY / "prometheus/rules_test.yml")


def test_every_rule_is_tested_and_has_its_section_in_the_manual():
    tests = (DEPLOY / "prometheus/rules_test.yml").read_text()
    sections = re.findall(r"^### (Rollwatch\w+)", (ROOT / "docs/operations.md").read_text(), re.M)
    assert sections == [rule["alert"] for rule in files.alert_rules()]
    assert all(name in tests for name in sections)


def test_prometheus_and_alertmanager_take_their_settings():
    check("promtool", "check", "config", "--syntax-only", DEPLOY / "compose/prometheus.yml")
    check("amtool", "check-config", DEPLOY / "compose/alertmanager.yml")


def test_the_dashboards_queries_are_promql(tmp_path):
    queries = [re.sub(r"\$__\w+", "5m", query) for query in files.dashboard_queries()]
    rules = [{"record": f"query_{n}", "expr": query} for n, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    check("promtool", "check", "rules", tmp_path / "rules.yml")
