"""From the event that decides an alert to that alert on the topic, at half of full load."""

import time
from concurrent.futures import ThreadPoolExecutor
from math import ceil

from benchmarks.report import Results, Target, print_row, start_table
from benchmarks.rig import Record, Rig, one_a_record
from benchmarks.workloads import FLEETS, Workload, verdict_of
from monitor.errors import UserError

_TICK = 0.02  # as long as the SDK lingers
_LONGER = 3  # than the other runs, so that the worker fills its memory budget and has to forget
_OVERLOAD = 150_000  # events a second
_LAST_ALERT_WAIT = 60.0


def latency(size: int, _rounds: int) -> Results:
    size *= _LONGER
    title = f"Deciding event to alert, beyond `reorder_wait`, {size:,} events, one a record"
    columns = ("full load, a second", "sent, a second", "rows forgotten", "alerts", "median", "p99")
    start_table(title, "workload", *columns)
    worst = []
    for name, make in FLEETS.items():
        workload = make(size)
        records = one_a_record(workload.events)
        full = _full_load(workload, records)
        delays, forgotten = _delays(workload, records, full / 2)
        median, p99 = (1000 * delays[ceil(share * len(delays)) - 1] for share in (0.5, 0.99))
        counts = (f"{count:,.0f}" for count in (full, full / 2, forgotten, len(delays)))
        print_row(name, *counts, f"{median:.0f} ms", f"{p99:.0f} ms")
        worst.append(p99)
    yield Target("p99 to an alert, beyond `reorder_wait`", 500, 100, "{:.0f} ms").row(worst)


def _full_load(workload: Workload, records: list[Record]) -> float:
    """Events a second of an overloaded worker, once it is full and has to forget as it goes."""
    with Rig() as rig, rig.workers() as (worker,), ThreadPoolExecutor(1) as pool:
        producing = pool.submit(_produce_steadily, rig, records, _OVERLOAD, time.monotonic())
        progress: list[tuple[float, float]] = []
        while (read := worker.metric("rollwatch_events_total")) < len(records):
            if read > len(records) / 2:
                progress.append((time.monotonic(), read))
            time.sleep(0.5)
        producing.result()
        rig.wait_until_saved([worker], len(records))
        workload.verify(rig.remaining_alerts())
    if len(progress) < 2:
        raise UserError("it takes more --events to measure full load")
    (start, first), (end, last) = progress[0], progress[-1]
    return (last - first) / (end - start)


def _delays(workload: Workload, records: list[Record], rate: float) -> tuple[list[float], float]:
    """Timed from when each event was due, so that a producer that stalls hides nothing."""
    with Rig() as rig, rig.workers() as (worker,), ThreadPoolExecutor(1) as pool:
        started = time.monotonic()
        producing = pool.submit(_produce_steadily, rig, records, rate, started)
        deadline = started + len(records) / rate + _LAST_ALERT_WAIT
        arrivals = []
        while len(arrivals) < len(workload.expected) and time.monotonic() < deadline:
            arrivals += [(alert, time.monotonic()) for alert in rig.poll_alerts()]
        producing.result()
        workload.verify([*(alert for alert, _ in arrivals), *rig.remaining_alerts()])
        forgotten = worker.metric("rollwatch_evictions_total")
    earliest, places = started + rig.settings.timing.reorder_wait, workload.expected
    return sorted(at - earliest - places[verdict_of(a)] / rate for a, at in arrivals), forgotten


def _produce_steadily(rig: Rig, records: list[Record], rate: float, started: float) -> None:
    sent = 0
    while sent < len(records):
        time.sleep(_TICK)
        due = int((time.monotonic() - started) * rate)
        rig.produce(records[sent:due])
        rig.producer.poll(0)
        sent = due
    rig.load([])
