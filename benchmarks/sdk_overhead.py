"""What the SDK costs its process for each event, beside release 0.2.0 and OpenTelemetry.

    deploy/local/with-services python -m benchmarks.sdk_overhead [--compiled]

Each contestant is a process that streams to a real Kafka. Its engine is plain Python, as in the
light build, unless --compiled is given. They take turns on one core. A figure is the CPU time of
all the process's threads, and the median of its turns. OpenTelemetry's spans are encoded for OTLP,
and not sent.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.builds import BASELINE, TOP, baseline_tree, compiled_tree
from benchmarks.peers.sdk_agent import WORKLOADS
from benchmarks.report import TIMES, Results, Target, print_row, start_table
from benchmarks.rig import Rig

WARM_TURNS, TURNS = 1, 7
TARGETS = {
    "observe": Target("The SDK, observing and streaming, over the baseline", 2, 4, TIMES),
    "guard": Target("The SDK with the guard, over the baseline", 1.5, 3, TIMES),
}
_PEERS = Path(__file__).parent / "peers"


class Agent(ExitStack):
    """A script of benchmarks/peers that runs a workload for each line of its input."""

    def __init__(self, script: str, *arguments: str, env: dict[str, str]) -> None:
        super().__init__()
        core = str(max(os.sched_getaffinity(0)))
        self._process = self.enter_context(
            subprocess.Popen(
                ["taskset", "-c", core, sys.executable, _PEERS / script, *arguments],
                cwd=self.enter_context(tempfile.TemporaryDirectory()),
                env=os.environ | env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        )

    def turn(self, workload: str) -> float:
        """Microseconds of CPU for each event."""
        print(workload, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"{self._process.args} stopped")
        events, seconds = answer.split()
        return float(seconds) / int(events) * 1e6


def take_turns(agents: list[Agent], workload: str) -> list[tuple[float, ...]]:
    """The turns of each agent."""
    rounds = [[agent.turn(workload) for agent in agents] for _ in range(WARM_TURNS + TURNS)]
    return list(zip(*rounds[WARM_TURNS:], strict=True))


def ratio(these: tuple[float, ...], those: tuple[float, ...]) -> float:
    return median(this / that for this, that in zip(these, those, strict=True))


def run(ours: Path) -> Results:
    with ExitStack() as stack:
        rig = stack.enter_context(Rig())
        spans = stack.enter_context(Agent("otel_spans.py", env={}))
        for mode, target in TARGETS.items():
            old, new = (
                stack.enter_context(
                    Agent("sdk_agent.py", mode, env=rig.env | {"PYTHONPATH": str(tree)})
                )
                for tree in (baseline_tree(), ours)
            )
            start_table(
                f"Microseconds of CPU for each event, {mode}",
                *("workload", BASELINE, "now", "speed-up", "a span", "now, over a span"),
            )
            gains = []
            for workload in WORKLOADS:
                before, now, span = take_turns([old, new, spans], workload)
                gains.append(ratio(before, now))
                times = [f"{median(each):.1f}" for each in (before, now, span)]
                share = f"{ratio(now, span):.2f}"
                print_row(workload, *times[:2], f"{gains[-1]:.2f}", times[2], share)
            yield target.row(gains)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sdk_overhead")
    parser.add_argument("--compiled", action="store_true", help="as the full build is")
    rows = list(run(compiled_tree() if parser.parse_args().compiled else TOP))
    start_table("Targets", "target", "measured", "must reach", "go on toward", "verdict")
    for row in rows:
        print_row(*row)
