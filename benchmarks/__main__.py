"""deploy/local/with-services python -m benchmarks [ROW ...] [--events N] [--rounds N]"""

import argparse
import gc
import os
import platform
import re
import signal
import sys
import time
from pathlib import Path

from benchmarks import latency, scaling, throughput, workspace
from benchmarks.builds import compiled_tree
from benchmarks.report import print_row, start_table
from benchmarks.workloads import WrongAlerts
from monitor.errors import UserError

ROWS = {
    "throughput": throughput.throughput,
    "latency": latency.latency,
    "check": scaling.check,
    "growth": scaling.growth,
    "takeover": scaling.takeover,
    "sharing": throughput.sharing,
    "hook": workspace.hook,
}
EXTRA_ROWS = {"rivals": throughput.against_rivals, "baseline": throughput.against_baseline}


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return (
        f"{cores} cores of {model[1] if model else platform.machine()}, shared with Kafka and "
        f"Redis, under Python {platform.python_version()}, from a load of {os.getloadavg()[0]:.1f}"
    )


def main() -> int:
    known = ROWS | EXTRA_ROWS
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(known)}")
    parser.add_argument(
        "--events", type=int, default=300_000, help="in each short run (%(default)s)"
    )
    parser.add_argument("--rounds", type=int, default=2, help="of each short run (%(default)s)")
    parser.add_argument("--tree", type=Path, help="measure this one, and compile nothing")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(known):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if args.events < 1000 or args.rounds < 1:
        parser.error("it takes at least 1,000 events and one round")
    os.environ["PYTHONPATH"] = str((args.tree or compiled_tree()).resolve())
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the topics are removed
    print(f"Measured on {hardware()}.")
    gc.disable()  # a pause to look through a workload would count as an alert's delay
    started, summary, failed = time.monotonic(), [], False
    for name in args.rows or ROWS:
        try:
            summary += known[name](args.events, args.rounds)
        except (WrongAlerts, UserError) as error:
            print(f"\n**{name} does not count**: {error}")
            failed = True
        gc.collect()
    if summary:
        start_table("Targets", "", "measured", "must reach", "aim", "")
        for row in summary:
            print_row(*row)
    print(f"\nThis took {(time.monotonic() - started) / 60:.1f} minutes.", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
