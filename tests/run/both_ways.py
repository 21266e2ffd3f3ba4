"""Runs an application unwatched and under `rollwatch run`, and requires the same behaviour."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from textwrap import dedent

from tests.support.processes import run_rollwatch
from tests.support.waiting import PATIENCE

ROOT = Path(__file__).parents[2]
LAUNCHER = [sys.executable, "-P", "-m", "monitor"]  # not a `monitor` in the application's folder
PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
PREFIX = "rollwatch:"
_OURS = re.compile(rf"(?m)^{PREFIX} Paste.*\n(?:  .*\n)*|^{PREFIX}.*\n")


@dataclass
class Outcome:
    code: int
    stdout: str
    stderr: str  # the application's own
    said: str  # our lines on stderr, without their prefix
    record: Path
    config: Path
    world: object = None

    @property
    def events(self):
        return [json.loads(line) for line in self.record.read_text().splitlines()]

    def alerts(self):
        """What `rollwatch check` makes of the recording, under the same policy."""
        done = run_rollwatch("check", self.record, "--format", "json", "--config", self.config)
        assert done.returncode != 2, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    def rules(self):
        """The rules of the damage, and those of what is unverified."""
        alerts = self.alerts()
        return tuple(
            sorted({alert["rule"] for alert in alerts if alert["event_class"] == kind})
            for kind in ("byzantine_rollback", "unverified_rollback")
        )

    def verdict(self):
        damage, unverified = self.rules()
        return "damage" if damage else "unverified" if unverified else "clean"


def command_for(folder, application, *arguments):
    """`application` is a script's path, its source, or a whole command as a list."""
    if isinstance(application, str):
        (script := folder / "app.py").write_text(dedent(application))
        application = script
    words = application if isinstance(application, list) else [sys.executable, application]
    return [*map(str, words), *map(str, arguments)]


def run_once(folder, application, *arguments, policy="", env=None, watched=True, faults=False):
    """Unless `faults` are expected, an error that was kept from the application fails the test."""
    own = Path(mkdtemp(dir=folder))
    record, config = own / "events.jsonl", own / "rollwatch.toml"
    config.write_text(dedent(policy))
    launcher = [*LAUNCHER, "run", "--record", record, "--config", config, "--"] if watched else []
    done = subprocess.run(
        [*launcher, *command_for(folder, application, *arguments)],
        env=os.environ | {"PYTHONPATH": PATH, "XDG_STATE_HOME": str(folder)} | (env or {}),
        cwd=folder,
        input="",
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE,
    )
    said = re.sub(rf"(?m)^{PREFIX} ?", "", "".join(_OURS.findall(done.stderr)))
    own_lines = _OURS.sub("", done.stderr)
    assert faults or not ("events are missing" in said or "is not watched" in said), said
    return Outcome(done.returncode, done.stdout, own_lines, said, record, config)


def both_ways(folder, application, *arguments, world=lambda: None, code=0, **options):
    """Returns the watched outcome.

    `world()` is called after each run. It returns what the run did outside, such as a ledger, and
    clears that for the next.
    """
    outcomes = []
    for watched in (False, True):
        outcomes.append(run_once(folder, application, *arguments, watched=watched, **options))
        outcomes[-1].world = world()
        assert outcomes[-1].code == code, outcomes[-1].stderr
    plain, watched = outcomes
    for part in ("stdout", "stderr", "world"):
        before, after = getattr(plain, part), getattr(watched, part)
        assert after == before, f"{part} was {before!r} unwatched, and {after!r} watched"
    return watched
