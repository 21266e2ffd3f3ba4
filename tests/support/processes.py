"""The `rollwatch` command, run as a user would."""

import os
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.waiting import PATIENCE, wait_for

ROLLWATCH = [sys.executable, "-m", "monitor"]


def run_rollwatch(*arguments, env=None, input=None, timeout=PATIENCE):
    return subprocess.run(
        [*ROLLWATCH, *map(str, arguments)],
        env=os.environ | (env or {}),
        input=input or "",
        capture_output=True,
        text=True,
        timeout=timeout,
    )


class Process:
    """A command that keeps running. Leaving the `with` block kills it."""

    def __init__(self, *arguments, env=None, command=ROLLWATCH):
        descriptor, name = tempfile.mkstemp(prefix="rollwatch-", suffix=".log")
        self._log = Path(name)
        with open(descriptor, "wb") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)],
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        """Standard output and error so far."""
        return self._log.read_text(errors="replace")

    def wait_until(self, condition, what):
        """Like `wait_for`, but fails at once, with the output, if the process has ended."""

        def check():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"it ended before {what}:\n{self.output}"
            return value

        return wait_for(check, lambda: f"{what}:\n{self.output}")

    def wait_for_output(self, text):
        self.wait_until(lambda: text in self.output, repr(text))

    def wait(self):
        return self.process.wait(PATIENCE)

    def stop(self):
        """Sends SIGTERM, and returns the exit code."""
        self.process.terminate()
        return self.wait()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        print(f"--- output of {self.process.args}\n{self.output}")  # pytest shows it on failure
        self._log.unlink()


class Worker(Process):
    """`with Worker(pipeline_env) as worker: worker.wait_until_ready()`"""

    _address = None

    def __init__(self, env, *arguments, command=ROLLWATCH):
        env = env | {"ROLLWATCH_WORKER_LISTEN": "127.0.0.1:0"}
        super().__init__("worker", *arguments, env=env, command=command)

    @property
    def address(self):
        """Where it has said that it listens, or None until it has."""
        self._address = self._address or re.search(r" at http://([\d.]+:\d+)\D", self.output)
        return self._address and self._address[1]

    def get(self, path, timeout=PATIENCE):
        """The status and the body; the status is 0 while nothing listens."""
        if self.address is None:
            return 0, ""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://{self.address}{path}", timeout=timeout) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def wait_until_ready(self):
        self.wait_until(lambda: self.get("/readyz")[0] == 200, "it was ready")
        return self

    def __exit__(self, *exception):
        print(f"--- /readyz: {self.get('/readyz', timeout=2)}")
        super().__exit__(*exception)

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == name and labels.items() <= sample.labels.items()
        )
