"""python -m benchmarks.bounded_state [--scale 1/64]

Runs 20,000 events a second for two `retention`s at the default budgets, on simulated time and at
a fraction of the scale. It fails on any alert about a healthy run, and on any fault that is not
proven. `tests/store/steady_fleet.py` has the fleet. `--scale 1` is the full scale.

deploy/local/with-services python -m benchmarks.bounded_state --worker [--branches N]

Streams branches through a real worker, and shows whether its memory, Redis's memory and the size
of a save level off. Nothing is old enough to expire, so the two budgets alone must do it.
"""

import argparse
import gc
import re
import sys
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.report import print_row, start_table
from benchmarks.rig import PATIENCE, Rig, Worker, as_the_sdk_batches
from benchmarks.workloads import Workload, WrongAlerts
from monitor.model.event import ABSENT
from tests.store import steady_fleet
from tests.support.waiting import wait_for

MAX_WORKER_MB = 500
MAX_GROWTH = 1.25  # from the tenth of a run in which a budget filled, to its end
_BUDGETS = ("ROLLWATCH_MEMORY_BUDGET", "ROLLWATCH_REDIS_BUDGET")
_PARTS = 10
_RUNS_IN_A_WINDOW = 1500  # sent at a time, so that a backlog does not stand in for state
_BUG_EVERY = 1000


def _fan_out(workload: Workload, namespace: str, number: int) -> None:
    """Three branches on keys of their own: one commits, two roll back. Now and then, one leaks."""
    run = f"task-{number:07}"
    digests = {branch: workload.digest() for branch in "abc"}
    for branch in "abc":
        workload.add(namespace, "fork", run, branch)
    for branch, digest in digests.items():
        key = f"{run}/{branch}"
        workload.add(namespace, "write", run, branch, key=key, digest=digest, before=ABSENT)
    source = "a" if number % _BUG_EVERY else "b"
    workload.add(namespace, "read", run, "a", key=f"{run}/{source}", digest=digests[source])
    for branch in "bc":
        workload.add(namespace, "undo", run, branch, key=f"{run}/{branch}", digest=ABSENT)
        workload.add(namespace, "abort", run, branch)
    workload.add(namespace, "commit", run, "a")
    if source == "b":
        workload.expect(namespace, "contaminated_read", run, "b")


def _beside_an_open_branch(workload: Workload, number: int) -> None:
    if number == 0:
        workload.add("shared", "fork", "daemon", "open")
    if number % 100 == 0:
        workload.add("shared", "write", "daemon", "open", key="lease", digest=workload.digest())
    _fan_out(workload, "shared", number)


SHAPES: dict[str, Callable[[Workload, int], None]] = {
    "short-lived-namespaces": lambda workload, n: _fan_out(workload, f"workspace-{n}", n),
    "hot-namespace": lambda workload, n: _fan_out(workload, "shared", n),
    "open-branch": _beside_an_open_branch,
}


class Sample(NamedTuple):
    worker: float  # MB
    redis: float  # MB
    save: float  # kB
    is_full: bool  # a budget has made it forget


def _resident_mb(worker: Worker, field: str) -> float:
    status = Path(f"/proc/{worker.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def _samples(rig: Rig, worker: Worker, shape: str, runs: int) -> Iterator[Sample]:
    """The peaks of each tenth of the runs, and its mean save."""
    workload = Workload()
    redis_at_start = rig.redis.info("memory")["used_memory"]
    numbers, sent, saves, saved = iter(range(runs)), 0, 0.0, 0.0
    for _ in range(_PARTS):
        part, memory, redis = islice(numbers, runs // _PARTS), 0.0, 0.0
        while window := list(islice(part, _RUNS_IN_A_WINDOW)):
            for number in window:
                SHAPES[shape](workload, number)
            events = workload.events[sent:]
            records = as_the_sdk_batches(events)
            # The list keeps its length, from which `seq` is made, and lets go of the events.
            workload.events[sent:] = [events[0]] * len(events)
            _wait_until_read(worker, sent)
            rig.load(records)
            sent += len(events)
            memory = max(memory, _resident_mb(worker, "VmRSS"))
            redis = max(redis, (rig.redis.info("memory")["used_memory"] - redis_at_start) / 1e6)
        _wait_until_read(worker, sent)
        before = saves, saved
        saves = worker.metric("rollwatch_saves_total")
        saved = worker.metric("rollwatch_saved_bytes_total")
        save = (saved - before[1]) / max(saves - before[0], 1) / 1e3
        yield Sample(memory, redis, save, worker.metric("rollwatch_evictions_total") > 0)
    rig.wait_until_saved([worker], sent)
    workload.verify(rig.remaining_alerts())


def _wait_until_read(worker: Worker, events: int) -> None:
    def is_read() -> bool:
        assert worker.process.poll() is None, worker.output
        return bool(worker.metric("rollwatch_events_total") >= events)

    wait_for(is_read, "the worker", PATIENCE)


def measure(shape: str, branches: int, variables: dict[str, str]) -> bool:
    runs = branches // 3 // _PARTS * _PARTS
    start_table(shape, "branches", "worker, MB", "Redis, MB", "mean save, kB")
    started, samples = time.monotonic(), []
    with Rig(**variables) as rig, rig.workers() as (worker,):
        for sample in _samples(rig, worker, shape, runs):
            samples.append(sample)
            so_far = 3 * runs * len(samples) // _PARTS
            print_row(f"{so_far:,}", *(f"{value:,.0f}" for value in sample[:3]))
        peak = _resident_mb(worker, "VmHWM")
    filled = next((number for number, each in enumerate(samples) if each.is_full), _PARTS)
    if filled > _PARTS - 3:
        print("\nTOO SHORT to tell: no budget filled in time. Lower --budget.")
        return False
    memory, redis, saves, _ = zip(*samples, strict=True)
    growth = [max(each[filled + 1 :]) / max(each[: filled + 1]) for each in (memory, redis)]
    # A save's size also depends on how the machine paces the worker, so a peak says little.
    growth.append(median(saves[filled + 1 :]) / max(saves[: filled + 1]))
    print_row("after a budget filled, against until then", *(f"{each:.2f}x" for each in growth))
    is_bounded = peak < MAX_WORKER_MB and max(growth) <= MAX_GROWTH
    verdict = "levels off" if is_bounded else "DOES NOT LEVEL OFF within the limits"
    print(f"\n{verdict}; the worker peaked at {peak:.0f} MB; {time.monotonic() - started:.0f} s.")
    return is_bounded


def measure_steady_state(shapes: list[str], scale: Fraction) -> bool:
    peaks = ("peak of memory_budget", "peak of redis_budget", "of it, tombstones")
    start_table(
        f"At {scale} of the scale", "fleet", "events", "proven", "other alerts", *peaks, "CPU, s"
    )
    is_right = True
    gc.disable()  # the fleet holds millions of objects, and makes no cycles of them
    for shape in shapes:
        gc.collect()
        started = time.process_time()
        outcome = steady_fleet.run_fleet(shape, float(scale))
        print_row(
            shape,
            f"{outcome.events:,}",
            f"{outcome.planted - outcome.unproven.total()} of {outcome.planted}",
            f"{len(outcome.unexpected)}",
            *(f"{each:.1%}" for each in (outcome.memory, outcome.stored, outcome.tombstones)),
            f"{time.process_time() - started:.0f}",
        )
        is_right &= not (outcome.unproven or outcome.unexpected)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bounded_state")
    names = ", ".join(map(repr, steady_fleet.SHAPES))
    parser.add_argument(
        "shapes", nargs="*", metavar="SHAPE", help=f"of {names}; or with --worker, {list(SHAPES)}"
    )
    parser.add_argument("--scale", type=Fraction, default=Fraction(1, 64), help="(%(default)s)")
    parser.add_argument("--worker", action="store_true", help="measure a real worker and Redis")
    parser.add_argument("--branches", type=int, default=1_000_000, help="in each (%(default)s)")
    parser.add_argument("--budget", help="of memory and of Redis, such as 16MB, for a short run")
    args = parser.parse_args()
    if unknown := set(args.shapes).difference(SHAPES if args.worker else steady_fleet.SHAPES):
        parser.error(f"no such shape: {', '.join(sorted(unknown))}")
    if not args.worker:
        return int(not measure_steady_state(args.shapes or list(steady_fleet.SHAPES), args.scale))
    variables = dict.fromkeys(_BUDGETS, args.budget) if args.budget else {}
    failed = False
    for shape in args.shapes or SHAPES:
        try:
            failed |= not measure(shape, args.branches, variables)
        except WrongAlerts as error:
            print(f"\n**{shape} does not count**: {error}")
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
