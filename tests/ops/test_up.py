"""`rollwatch up`, as a user runs it, but on free ports."""

import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest

from monitor.local.servers import is_free
from monitor.local.stack import FIRST_SETTINGS
from tests.server.support import TOKEN, client, url_of
from tests.support.processes import Process, run_rollwatch
from tests.support.servers import reserved_port
from tests.support.waiting import wait_for

CASES = Path(__file__).parents[1] / "cases"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "my monitor, é").mkdir()
    ports = {port: str(reserved_port()) for port in re.findall(r"847\d", FIRST_SETTINGS)}
    (folder / "rollwatch.toml").write_text(re.sub(r"847\d", lambda m: ports[m[0]], FIRST_SETTINGS))
    return folder


def ports_of(folder):
    return {int(port) for port in re.findall(r"\.1:(\d+)", (folder / "rollwatch.toml").read_text())}


def agents_env(up):
    line = up.wait_until(lambda: re.search(r"export (\w+)=(\S+)\n", up.output), "it was ready")
    return {line[1]: line[2]}


def send(case, env):
    """The ids of the alerts that are due."""
    assert run_rollwatch("send", CASES / f"{case}.jsonl", env=env).returncode == 0
    checked = run_rollwatch("check", "--format", "json", CASES / f"{case}.jsonl")
    return [json.loads(line)["id"] for line in checked.stdout.splitlines()]


def wait_for_delivery(up, folder, ids):
    def delivered():
        return (path := folder / "alerts.jsonl").exists() and path.read_text()

    assert ids
    up.wait_until(lambda: delivered() and all(each in delivered() for each in ids), "the alerts")
    return delivered().splitlines()


def test_from_nothing_to_a_delivered_alert_and_a_clean_stop(folder):
    elsewhere = {
        "ROLLWATCH_KAFKA": f"127.0.0.1:{reserved_port()}",
        "ROLLWATCH_EVENTS_TOPIC": "other",
    }
    with Process("up", "--folder", folder, env=elsewhere | {"ROLLWATCH_TOKEN": TOKEN}) as up:
        wait_for_delivery(up, folder, send("pruned-file", agents_env(up)))
        for token, status in ((None, 401), (TOKEN, 200)):
            with client(url_of(up), token) as http:
                assert http.get("/").status_code == status
        assert "Sign in" in up.output and TOKEN not in up.output
        doctor = run_rollwatch("doctor", "--config", folder / "rollwatch.toml")
        assert doctor.returncode == 0, doctor.stdout
        assert "already running" in run_rollwatch("up", "--folder", folder).stderr
        assert (folder / "redis-password").stat().st_mode & 0o077 == 0

        assert up.stop() == 0
        assert all(map(is_free, ports_of(folder)))


def test_a_token_that_will_not_do_is_refused_before_anything_starts(folder):
    refused = run_rollwatch("up", "--folder", folder, env={"ROLLWATCH_TOKEN": "short"})
    assert (refused.returncode, "16 or more" in refused.stderr) == (2, True)


@pytest.mark.chaos
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_data_is_kept_and_what_dies_is_started_again(folder, ending):
    with Process("up", "--folder", folder) as up:
        first = send("pruned-file", agents_env(up))
        wait_for_delivery(up, folder, first)
        up.process.send_signal(ending)
        wait_for(lambda: all(map(is_free, ports_of(folder))), "everything to stop")

    with Process("up", "--folder", folder) as up:
        env = agents_env(up)
        assert first[0] in run_rollwatch("alerts", "--from-start", "--until-idle=0", env=env).stdout
        children = Path(f"/proc/{up.process.pid}/task/{up.process.pid}/children").read_text()
        for child in children.split():
            if b"\0worker\0" in Path(f"/proc/{child}/cmdline").read_bytes():
                os.kill(int(child), signal.SIGKILL)
        up.wait_for_output("worker has stopped")

        second = send("loser-sent-email", env)
        lines = wait_for_delivery(up, folder, second)
        assert sum(first[0] in line for line in lines) == 1
        assert up.stop() == 0


def test_missing_programs_get_the_command_that_installs_them(folder, tmp_path):
    (tmp_path / "dnf").touch(mode=0o755)
    env = {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    result = run_rollwatch("up", "--folder", folder, env=env)
    assert result.returncode == 2
    assert result.stderr.endswith("Run: sudo dnf install java-21-openjdk-headless maven valkey\n")


def test_a_port_that_is_taken_is_named_before_anything_starts(folder):
    port = min(ports_of(folder))
    with socket.create_server(("127.0.0.1", port)):
        result = run_rollwatch("up", "--folder", folder)
    assert result.returncode == 2
    assert re.search(rf"port {port}, for \w+, is in use: .*rollwatch.toml\n", result.stderr)
    assert not list(folder.glob("*/server.log"))
