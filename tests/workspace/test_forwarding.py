"""The hooks' events on a real Kafka, judged by a real worker."""

import os
import signal
import socket

from monitor.transport.alert_reader import AlertReader
from monitor.workspace.directory import Directory
from tests.support.pipeline import settings_from
from tests.support.processes import Worker
from tests.support.waiting import wait_for


def erase(author, eraser, name):
    with author:
        author.change(name, "line 3\n", "a secret line\n")
    with eraser:
        return eraser.sh("git checkout .")


def test_the_fleet_gets_the_same_alert_after_an_outage(
    repo, first, second, pipeline_env, monkeypatch
):
    def state():
        with Directory(str(repo.root)).journal() as journal:
            return journal.state

    erase(first, second, "lib.py")  # before Kafka is set, and so never sent
    for name, value in pipeline_env.items():
        monkeypatch.setenv(name, value)
    repo.separate, found = True, []
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        monkeypatch.setenv("ROLLWATCH_KAFKA", f"127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("ROLLWATCH_CONNECT_TIMEOUT", "1")
        try:
            told = erase(first, second, "app.py")["systemMessage"]
            wait_for(lambda: "sender_error" in state(), "the sender had failed")
            assert "Events are waiting for Kafka" in repo.run("status")[2]
        finally:
            os.kill(wait_for(lambda: state().get("sender_pid"), "it had begun"), signal.SIGKILL)
    monkeypatch.delenv("ROLLWATCH_CONNECT_TIMEOUT")
    monkeypatch.setenv("ROLLWATCH_KAFKA", pipeline_env["ROLLWATCH_KAFKA"])
    with Worker(pipeline_env) as worker:
        worker.wait_until_ready()
        with AlertReader(settings_from(pipeline_env), True, print) as reader:

            def has_arrived():
                first.stop()
                found.extend(reader.poll())
                return found

            worker.wait_until(has_arrived, "an alert had come")
    [alert] = found
    assert (alert.rule, alert.keys, alert.id in told) == ("orphaned_effect", ["app.py"], True)
    assert "secret" not in repr(alert)
    wait_for(lambda: "sender_error" not in state(), "the failure was forgotten")
