"""What `check` costs, how cost grows with the history, and what taking over a partition costs."""

import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from statistics import fmean

import msgspec

from benchmarks.builds import BASELINE, baseline_tree
from benchmarks.report import TIMES, Results, Target, print_row, start_table
from benchmarks.rig import ROLLWATCH, Record, Rig, as_the_sdk_batches, cpu_seconds, one_a_record
from benchmarks.shapes import SHAPES, hot_key, open_branches
from benchmarks.workloads import FLEETS, Workload, WrongAlerts, verdict_of
from monitor.codec.avro import EVENTS_V2
from monitor.model.alert import Alert
from monitor.model.event import Event
from tests.support.waiting import wait_for

_CHECK = [*ROLLWATCH, "check", "--format", "json"]
_LOADS = [sys.executable, "-c", "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"]
_TIMED_CHECK = """
import sys, time, monitor.cli.check, monitor.cli.main
started = time.process_time()
monitor.cli.main.main()
print(time.process_time() - started, file=sys.stderr)
"""
_TAKEOVERS = 2  # in each round
_decode_alerts = msgspec.json.Decoder(Alert).decode_lines


@contextmanager
def _file_of(workload: Workload) -> Iterator[str]:
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        file.write(msgspec.json.Encoder().encode_lines(workload.events))
        file.flush()
        yield file.name


def _cpu(command: Sequence[str]) -> tuple[float, bytes]:
    def spent() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before = spent()
    result = subprocess.run(command, capture_output=True, timeout=600)
    if result.returncode not in (0, 1) or b"Traceback" in result.stderr:
        raise RuntimeError(result.stderr.decode()[-3000:])
    return spent() - before, result.stdout


def _in_turns(rounds: int, *runs: Callable[[], float]) -> list[float]:
    """The mean of each. The least would favour a short run, which a fast moment can cover."""
    results = [[run() for run in runs] for _ in range(rounds)]
    return [fmean(each) for each in zip(*results, strict=True)]


def _loads_cpu(path: str) -> float:
    return _cpu([*_LOADS, path])[0]


def _check_cpu(workload: Workload, path: str) -> float:
    cpu, output = _cpu([*_CHECK, path])
    workload.verify(_decode_alerts(output))
    return cpu


def check(size: int, rounds: int) -> Results:
    start_table(f"CPU seconds, {size:,} lines", "workload", "`json.loads`", "`check`", "ratio")
    ratios = []
    for name, make in FLEETS.items():
        workload = make(size)
        with _file_of(workload) as path:
            runs = partial(_loads_cpu, path), partial(_check_cpu, workload, path)
            plain, ours = _in_turns(rounds, *runs)
        ratios.append(ours / plain)
        print_row(name, f"{plain:.2f}", f"{ours:.2f}", TIMES.format(ratios[-1]))
    yield Target("CPU of `check` against `json.loads`", 8, 3, TIMES).row(ratios)


def _judging_cpu(workload: Workload, path: str) -> float:
    """Of `check` without its start-up, which would flatter the ratio of a large run to a small."""
    command = [sys.executable, "-Pc", _TIMED_CHECK, "check", "--format", "json", path]
    output = subprocess.run(command, capture_output=True, check=True)
    workload.verify(_decode_alerts(output.stdout))
    return float(output.stderr.split()[-1])


def _worker_cpu(workload: Workload, records: Sequence[Record]) -> float:
    """Some shapes keep more undecided than the default budgets hold, and would be cut short."""
    rig = Rig(ROLLWATCH_MEMORY_BUDGET="2GB", ROLLWATCH_REDIS_BUDGET="2GB")
    with rig, rig.workers() as workers:
        return rig.judge(workers, workload, records)[0]


def _worker_run(workload: Workload) -> Callable[[], float]:
    return partial(_worker_cpu, workload, as_the_sdk_batches(workload.events))


def growth(size: int, rounds: int) -> Results:
    title = f"CPU seconds for {size // 10:,} and {size:,} events"
    start_table(title, "shape", "`check`", "ratio", "worker", "ratio")
    ratios: dict[str, list[float]] = {"`check`": [], "worker": []}
    # What any run spends on waiting and on being measured.
    (idling,) = _in_turns(rounds, _worker_run(hot_key(0)))
    for name, make in SHAPES.items():
        small, large = make(size // 10), make(size)
        with _file_of(small) as small_path, _file_of(large) as large_path:
            runs = map(partial, [_judging_cpu] * 2, (small, large), (small_path, large_path))
            checks = _in_turns(rounds, *runs)
        workers = _in_turns(rounds, _worker_run(small), _worker_run(large))
        costs = {"`check`": checks, "worker": [cpu - idling for cpu in workers]}
        cells = []
        for who, (less, more) in costs.items():
            ratios[who].append(more / less * 10 * len(small.events) / len(large.events))
            cells += [f"{less:.2f}, {more:.2f}", TIMES.format(ratios[who][-1])]
        print_row(name, *cells)
    for who, measured in ratios.items():
        yield Target(f"CPU for ten times the events, {who}", 12, 10, TIMES).row(measured)


def takeover(size: int, rounds: int) -> Results:
    branches, times = size // 3, _TAKEOVERS * rounds
    title = f"CPU seconds to take over a partition with {branches:,} open branches"
    start_table(title, BASELINE, "worker", "ratio")
    theirs = partial(Rig, EVENTS_V2, PYTHONPATH=str(baseline_tree()))
    with ExitStack() as stack:
        # A takeover of only a few branches shows what starting a worker costs.
        runs = [
            stack.enter_context(_left_open(new_rig, number))
            for new_rig in (theirs, Rig)
            for number in (branches, 3 * times)
        ]
        old_full, old_bare, full, bare = _in_turns(times, *runs)
    old, new = old_full - old_bare, full - bare
    print_row(f"{old:.2f}", f"{new:.2f}", f"{new / old:.0%}")
    yield Target(f"CPU of a takeover, against {BASELINE}", 1, 0.5, "{:.0%}").row([new / old])


@contextmanager
def _left_open(new_rig: Callable[..., Rig], branches: int) -> Iterator[Callable[[], float]]:
    """Leaves a partition whose worker has gone, and gives the function that times a takeover."""
    workload, runs = open_branches(branches), count()
    with new_rig(ROLLWATCH_PARTITIONS="1") as rig:
        with rig.workers() as workers:
            rig.judge(workers, workload, as_the_sdk_batches(workload.events, rig.schema))
        yield lambda: _take_over(rig, workload, next(runs))


def _take_over(rig: Rig, workload: Workload, run: int) -> float:
    """A new worker's CPU, up to an alert that rests on what it had to load."""
    abort = Event("shared", "abort", str(run), "a", (workload.events[-1].seq or 0) + 1 + run)
    with rig.workers() as (worker,):
        rig.load(one_a_record([abort], rig.schema))
        alerts = wait_for(rig.poll_alerts, "the first alert")
        spent = cpu_seconds(worker)
    if list(map(verdict_of, alerts)) != [("shared", "incomplete_undo", str(run), "a")]:
        raise WrongAlerts(f"after the takeover: {[alert.rule for alert in alerts]}")
    return spent
