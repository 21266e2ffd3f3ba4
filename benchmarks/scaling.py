"""What `check` costs, how cost grows with the history, and what taking over a partition costs."""

import re
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec

from benchmarks.report import TIMES, Results, Target, print_row, start_table
from benchmarks.rig import Rig, as_the_sdk_batches, cpu_seconds, one_a_record, worker_cost
from benchmarks.workloads import (
    FLEETS,
    SHAPES,
    Workload,
    WrongAlerts,
    hot_key,
    open_branches,
    verdict_of,
)
from monitor.engine.alert import Alert
from monitor.engine.event import Event
from monitor.engine.partition import TABLES
from monitor.stream.tables import key_prefix
from tests.support.processes import ROLLWATCH
from tests.support.waiting import wait_for

_CHECK = [*ROLLWATCH, "check", "--format", "json"]
_LOADS = [sys.executable, "-c", "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"]
_TIMED_CHECK = """
import sys, time, monitor.cli.check, monitor.cli.main
started = time.process_time()
monitor.cli.main.main()
print(time.process_time() - started, file=sys.stderr)
"""
_decode_alerts = msgspec.json.Decoder(Alert).decode_lines


@contextmanager
def _file_of(workload: Workload) -> Iterator[str]:
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        file.write(msgspec.json.Encoder().encode_lines(workload.events))
        file.flush()
        yield file.name


def _least_cpu(command: Sequence[str], runs: int) -> tuple[float, bytes]:
    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    costs = []
    for _ in range(runs):
        before = spent()
        result = subprocess.run(command, capture_output=True, timeout=600)
        costs.append(spent() - before)
        if result.returncode not in (0, 1) or b"Traceback" in result.stderr:
            raise RuntimeError(result.stderr.decode()[-3000:])
    return min(costs), result.stdout


def _check_cpu(workload: Workload, runs: int) -> float:
    with _file_of(workload) as path:
        cpu, output = _least_cpu([*_CHECK, path], runs)
    workload.verify(_decode_alerts(output))
    return cpu


def check(size: int) -> Results:
    start_table(f"CPU seconds, {size:,} lines", "workload", "`json.loads`", "`check`", "ratio")
    ratios = []
    for name, make in FLEETS.items():
        workload = make(size)
        with _file_of(workload) as path:
            plain, _ = _least_cpu([*_LOADS, path], runs=3)
        ours = _check_cpu(workload, runs=3)
        ratios.append(ours / plain)
        print_row(name, f"{plain:.2f}", f"{ours:.2f}", TIMES.format(ratios[-1]))
    yield Target("CPU of `check` against `json.loads`", 8, 3, TIMES).row(ratios)


def _judging_cpu(workload: Workload) -> float:
    """Of `check` without its start-up, which would flatter the ratio of a large run to a small."""
    with _file_of(workload) as path:
        command = [sys.executable, "-c", _TIMED_CHECK, "check", "--format", "json", path]
        outputs = [subprocess.run(command, capture_output=True, check=True) for _ in range(3)]
    workload.verify(_decode_alerts(outputs[0].stdout))
    return min(float(output.stderr.split()[-1]) for output in outputs)


def _worker_cpu(workload: Workload) -> float:
    return worker_cost(workload, as_the_sdk_batches(workload.events)).workers[0]


def growth(size: int) -> Results:
    title = f"CPU seconds for {size // 10:,} and {size:,} events"
    start_table(title, "shape", "`check`", "ratio", "worker", "ratio")
    ratios: dict[str, list[float]] = {"`check`": [], "worker": []}
    idling = _worker_cpu(hot_key(0))  # what any run spends on waiting and on being measured
    for name, make in SHAPES.items():
        small, large = make(size // 10), make(size)
        costs = {
            "`check`": [_judging_cpu(each) for each in (small, large)],
            "worker": [_worker_cpu(each) - idling for each in (small, large)],
        }
        cells = []
        for who, (less, more) in costs.items():
            ratios[who].append(more / less * 10 * len(small.events) / len(large.events))
            cells += [f"{less:.2f}, {more:.2f}", TIMES.format(ratios[who][-1])]
        print_row(name, *cells)
    for who, measured in ratios.items():
        yield Target(f"CPU for ten times the events, {who}", 12, 10, TIMES).row(measured)


def takeover(size: int) -> Results:
    branches = size // 3
    title = f"Taking over a partition with {branches:,} open branches"
    start_table(title, "rows", "size", "reading them", "taking over", "ratio")
    workload = open_branches(branches)
    with Rig(ROLLWATCH_PARTITIONS="1") as rig:
        with rig.workers() as workers:
            rig.judge(workers, workload, as_the_sdk_batches(workload.events))
        keys = [f"{key_prefix(rig.settings, 0)}table:{table}" for table in TABLES]
        reads, takes = [], []
        for run in range(3):
            started = time.perf_counter()
            tables = [rig.redis.hgetall(key) for key in keys]
            reads.append(time.perf_counter() - started)
            takes.append(_take_over(rig, workload, run))
    megabytes = sum(len(k) + len(v) for table in tables for k, v in table.items()) / 2**20
    read, take = min(reads), min(takes)
    stored = f"{sum(map(len, tables)):,}", f"{megabytes:.1f} MB"
    print_row(*stored, f"{read:.2f} s", f"{take:.2f} s", TIMES.format(take / read))
    yield Target("taking over, against reading the rows", 5, 2, TIMES).row([take / read])


def _take_over(rig: Rig, workload: Workload, run: int) -> float:
    """A new worker's time to load, plus its CPU up to an alert that rests on what it loaded."""
    abort = Event("shared", "abort", str(run), "a", (workload.events[-1].seq or 0) + 1 + run)
    with rig.workers() as (worker,):
        loading = float(re.search(r"taken over at offset \d+ in ([\d.]+) s", worker.output)[1])
        before = cpu_seconds(worker)
        rig.load(one_a_record([abort]))
        alerts = wait_for(rig.poll_alerts, "the first alert")
        judging = cpu_seconds(worker) - before
    if list(map(verdict_of, alerts)) != [("shared", "incomplete_undo", str(run), "a")]:
        raise WrongAlerts(f"after the takeover: {[alert.rule for alert in alerts]}")
    return loading + judging
