"""The worker beside the floor, stock Faust and Quix Streams, and two workers side by side."""

from collections import defaultdict
from statistics import fmean

from benchmarks.peers import peer_cpu
from benchmarks.report import TIMES, Results, Target, print_row, start_table
from benchmarks.rig import Record, Rig, as_the_sdk_batches, one_a_record, worker_cost
from benchmarks.workloads import FLEETS, Workload, fleet

PACKINGS = {"one event a record": one_a_record, "SDK batches": as_the_sdk_batches}
PEERS = ("floor", "floor with our reader", "stock Faust", "Quix Streams")
TARGETS = {
    "floor": Target("worker against the floor", 0.4, 0.7, "{:.0%}"),
    "stock Faust": Target("worker against stock Faust, one event a record", 5, 10, TIMES),
    "Quix Streams": Target("worker against Quix Streams", 1, 2, TIMES),
}


def throughput(size: int, rounds: int) -> Results:
    title = f"Events per CPU-second, {size:,} events"
    start_table(title, "workload", *PEERS, "worker", "its rounds", "Redis's CPU against its own")
    ratios = defaultdict(list)
    for fleet_name, make in FLEETS.items():
        workload = make(size)
        events = len(workload.events)
        for packing, pack in PACKINGS.items():
            records = pack(workload.events)
            runs = [_round(workload, records) for _ in range(rounds)]
            cpu = {name: fmean(run[name] for run in runs) for name in runs[0]}
            for name in TARGETS.keys() & cpu.keys():
                ratios[name].append(cpu[name] / cpu["worker"])
            batch = f" of {events / len(records):.0f}" if len(records) < events else ""
            own = [run["worker"] for run in runs]
            print_row(
                f"{fleet_name}, {packing}{batch}",
                *(_rate(events, cpu[name]) if name in cpu else "" for name in PEERS),
                f"**{_rate(events, cpu['worker'])}**",
                f"{_rate(events, max(own))} to {_rate(events, min(own))}",
                f"{cpu['Redis'] / cpu['worker']:.0%}",
            )
    return (target.row(ratios[name]) for name, target in TARGETS.items())


def _round(workload: Workload, records: list[Record]) -> dict[str, float]:
    """The consumers take turns, so that a slow minute of the machine falls on all alike."""
    peers = _peers_cpu(records, len(workload.events))
    (worker,), redis = worker_cost(workload, records)
    return peers | {"worker": worker, "Redis": redis}


def _peers_cpu(records: list[Record], events: int) -> dict[str, float]:
    with Rig() as rig:
        rig.load(records)
        cpu = {
            "floor": peer_cpu("floor", rig.settings, events, "fastavro"),
            "floor with our reader": peer_cpu("floor", rig.settings, events, "ours"),
            "Quix Streams": peer_cpu("quix", rig.settings, events),
        }
        if len(records) == events:  # it decodes nothing, so it cannot count a batch
            cpu["stock Faust"] = peer_cpu("stock_faust", rig.settings, events)
        return cpu


def _rate(events: int, cpu: float) -> str:
    return f"{round(events / cpu, -2):,.0f}"


def worker_only(size: int, rounds: int) -> Results:
    """For tuning: `throughput` without the peers."""
    start_table(f"The worker alone, {size:,} events", "workload", "µs an event", "Redis's µs")
    for fleet_name, make in FLEETS.items():
        workload = make(size)
        for packing, pack in PACKINGS.items():
            records = pack(workload.events)
            costs = [worker_cost(workload, records) for _ in range(rounds)]
            worker, redis = fmean(c.workers[0] for c in costs), fmean(c.redis for c in costs)
            micros = (f"{cpu / len(workload.events) * 1e6:.1f}" for cpu in (worker, redis))
            print_row(f"{fleet_name}, {packing}", *micros)
    return iter(())


def sharing(size: int, _rounds: int) -> Results:
    start_table("Two workers, 1,000 namespaces", "worker", "partitions", "events", "CPU seconds")
    workload = fleet(size, 1000)
    with Rig() as rig, rig.workers(2) as workers:
        cost = rig.judge(workers, workload, one_a_record(workload.events))
        for number, (worker, cpu) in enumerate(zip(workers, cost.workers, strict=True), 1):
            counts = (worker.metric(f"rollwatch_{name}") for name in ("partitions", "events_total"))
            print_row(str(number), *(f"{count:,.0f}" for count in counts), f"{cpu:.1f}")
    target = Target("the busier of two workers' share of their CPU", 0.6, 0.5, "{:.0%}")
    yield target.row([max(cost.workers) / sum(cost.workers)])
