"""From the event that decides an alert to that alert on the topic, at half of full load."""

import time
from concurrent.futures import ThreadPoolExecutor
from math import ceil

from benchmarks.report import Results, Target, print_row, start_table
from benchmarks.rig import Record, Rig, one_a_record, worker_cost
from benchmarks.workloads import FLEETS, Workload, verdict_of

_TICK = 0.005
_LAST_ALERT_WAIT = 60.0


def latency(size: int) -> Results:
    title = "Deciding event to alert, beyond `reorder_wait`, one event a record"
    start_table(title, "workload", "events a second", "alerts", "median", "p99")
    worst = []
    for name, make in FLEETS.items():
        workload = make(size)
        records = one_a_record(workload.events)
        (cpu,), _ = worker_cost(workload, records)
        rate = len(records) / cpu / 2
        delays = sorted(_delays(workload, records, rate))
        median, p99 = (1000 * delays[ceil(share * len(delays)) - 1] for share in (0.5, 0.99))
        print_row(name, f"{rate:,.0f}", str(len(delays)), f"{median:.0f} ms", f"{p99:.0f} ms")
        worst.append(p99)
    yield Target("p99 to an alert, beyond `reorder_wait`", 500, 100, "{:.0f} ms").row(worst)


def _delays(workload: Workload, records: list[Record], rate: float) -> list[float]:
    """Timed from when each event was due, so that a producer that stalls hides nothing."""
    with Rig() as rig, rig.workers(), ThreadPoolExecutor(1) as pool:
        started = time.monotonic()
        producing = pool.submit(_produce_steadily, rig, records, rate, started)
        deadline = started + len(records) / rate + _LAST_ALERT_WAIT
        arrivals = []
        while len(arrivals) < len(workload.expected) and time.monotonic() < deadline:
            arrivals += [(alert, time.monotonic()) for alert in rig.poll_alerts()]
        producing.result()
        workload.verify([*(alert for alert, _ in arrivals), *rig.remaining_alerts()])
    earliest = started + rig.settings.timing.reorder_wait
    return [at - earliest - workload.expected[verdict_of(alert)] / rate for alert, at in arrivals]


def _produce_steadily(rig: Rig, records: list[Record], rate: float, started: float) -> None:
    sent = 0
    while sent < len(records):
        time.sleep(_TICK)
        due = int((time.monotonic() - started) * rate)
        rig.produce(records[sent:due])
        rig.producer.poll(0)
        sent = due
    rig.load([])
