"""A WSGI application on a real gunicorn, under `rollwatch run`."""

import signal
import sys
from contextlib import contextmanager, suppress
from textwrap import dedent
from types import SimpleNamespace
from urllib.request import urlopen

from tests.run.both_ways import ROOT
from tests.support.processes import Process
from tests.support.servers import reserved_port
from tests.support.waiting import PATIENCE


@contextmanager
def serving(folder, source, policy, env, record=None):
    (folder / "service.py").write_text(dedent(source))
    (config := folder / "service.toml").write_text(dedent(policy))
    address = f"127.0.0.1:{reserved_port()}"
    launcher = ["run", "--config", config, "--record", record or folder / "service.jsonl", "--"]
    command = [sys.executable, "-m", "gunicorn", "-b", address, "--chdir", folder, "service:app"]
    own = {"PYTHONPATH": str(ROOT), "XDG_STATE_HOME": str(folder), "HOME": str(folder)}
    server = SimpleNamespace(url=f"http://{address}")
    server.get = lambda: urlopen(server.url, timeout=PATIENCE).read()
    with Process(*launcher, *command, env=own | env) as running:
        running.wait_until(lambda: "Booting worker" in running.output, "gunicorn started")
        try:
            yield server
        finally:
            with suppress(ProcessLookupError):
                running.process.send_signal(signal.SIGTERM)
            server.code, server.output = running.process.wait(PATIENCE), running.output
