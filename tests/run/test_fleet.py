"""`rollwatch run` with a real Kafka and a live worker."""

import json
import signal
import sys
import time
from textwrap import dedent

from monitor.server.console.sources import render_sources
from monitor.transport.roster import read_roster
from tests.run.both_ways import PATH, run_once
from tests.run.test_http import POLICY
from tests.support.pipeline import settings_from
from tests.support.processes import Process, Worker, run_rollwatch
from tests.support.waiting import wait_for

UNDECLARED = """
    from tests.run.shop import pay
    pay("requests", **{"X-Fault": "lose_reply"})
"""
IN_A_THREAD = """
    import threading, time
    from tests.run.shop import attempts, pay
    thread = threading.Thread(target=attempts, args=["twice", *[lambda: pay("requests")] * 2])
    thread.start(), thread.join()
    print("finished", flush=True)
    time.sleep(600)
"""


def test_the_worker_pages_and_the_sources_page_has_the_summary(tmp_path, bank, pipeline_env):
    env = pipeline_env | {"BANK": bank.url, "XDG_STATE_HOME": str(tmp_path), "PYTHONPATH": PATH}
    (config := tmp_path / "policy.toml").write_text(POLICY)
    command = ["--config", config, "--", sys.executable, "-c", dedent(IN_A_THREAD)]

    def sources():
        time.sleep(0.5)  # the workers publish it only every few seconds
        roster = read_roster(settings_from(pipeline_env))
        listed = [s for each in roster.namespaces if each.name == "effects" for s in each.sources]
        return [each.status for each in listed] == ["ended"] * 2 and roster

    def alerts():
        words = ["alerts", "--from-start", "--until-idle", 0.5, "--format", "json"]
        lines = run_rollwatch(*words, env=pipeline_env).stdout.splitlines()
        return [json.loads(line)["rule"] for line in lines]

    with Worker(pipeline_env) as worker:
        worker.wait_until_ready()
        run_once(tmp_path, UNDECLARED, env=env)
        with Process("run", *command, env=env) as app:
            app.wait_until(lambda: "finished" in app.output, "it had paid")
            app.process.terminate()
            assert app.process.wait(60) == -signal.SIGTERM
        page = "".join(map(str, render_sources(wait_for(sources, "both to have ended"), "")[1:]))
        assert wait_for(alerts, "the alert") == ["repeated_effect"]
    assert "none, so nothing is verified" in page and "attached=urllib3, requests" in page
    assert f'<pre>[[effect]]\ncall = "POST {bank.address}/v1/charges"\n</pre>' in page
