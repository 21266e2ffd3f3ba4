"""The worker beside its peers in the steady state, and two workers side by side."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack

from msgspec.structs import replace

from benchmarks.builds import BASELINE, baseline_tree
from benchmarks.faults import with_every_fault
from benchmarks.peers import TIMED_WORKER, peer_command
from benchmarks.report import TIMES, Results, Target, print_row, start_table
from benchmarks.rig import Record, Rig, as_the_sdk_batches, one_a_record, produce_steadily
from benchmarks.turn_taking import WARM_SHARE, Contestant, race
from benchmarks.workloads import EVENTS_A_SECOND, NAMESPACES, Workload, fleet
from monitor.codec.avro import EVENTS_V2
from monitor.local.servers import RedisServer
from monitor.model.alert import Alert
from monitor.model.event import Event

PACKINGS = {"one event a record": one_a_record, "SDK batches": as_the_sdk_batches}
PEERS = {
    "floor": "floor",
    "stock Faust": "stock_faust",
    "Quix Streams": "quix",
    "Kafka Streams": "kafka_streams",
}
UNORDERED = "worker, no `source`"
_TIMES = TIMES.replace(".1f", ".2f")
TARGETS = {
    BASELINE: Target(f"against the worker of {BASELINE}", 1.2, 2.3, _TIMES),
    "Kafka Streams": Target("against Kafka Streams, one event a record", 0.35, 1, "{:.0%}"),
    "floor": Target("against the floor", 0.4, 0.7, "{:.0%}"),
    "stock Faust": Target("against stock Faust, one event a record", 5, 10, TIMES),
    "Quix Streams": Target("against Quix Streams", 1, 2, _TIMES),
    UNORDERED: Target("against itself with no `source` to order by", 0.9, 1, "{:.0%}"),
}
_ONLY_ONE_A_RECORD = ("stock Faust", "Kafka Streams")
_LAST_ALERT_WAIT = 120.0
_AFTER_THE_BACKLOG = 5.0


def throughput(size: int, _rounds: int) -> Results:
    return _steady_state(size * 5, [*PEERS, BASELINE, UNORDERED], PACKINGS)


def against_rivals(size: int, _rounds: int) -> Results:
    """A shorter `throughput`, with only the closest peers."""
    return _steady_state(size * 3, ["Quix Streams", "Kafka Streams", BASELINE], PACKINGS)


def against_baseline(size: int, _rounds: int) -> Results:
    """For tuning."""
    return _steady_state(size * 2, [BASELINE], ["one event a record"])


def _steady_state(size: int, peers: Sequence[str], packings: Collection[str]) -> Results:
    title = f"Events per CPU-second, the last {size * (1 - WARM_SHARE):,.0f} of {size:,}"
    start_table(title, "workload", *peers, "worker", "Redis's share")
    ratios = defaultdict(list)
    for fleet_name, namespaces in NAMESPACES.items():
        workload = with_every_fault(fleet(size, namespaces, late_readers=True))
        for packing in packings:
            pack = PACKINGS[packing]
            racing = [p for p in peers if pack is one_a_record or p not in _ONLY_ONE_A_RECORD]
            rates, redis_share = _rates(workload, pack, racing)
            for peer in racing:
                ratios[TARGETS[peer]].append(rates["worker"] / rates[peer])
            shown = {name: f"{round(rate, -2):,.0f}" for name, rate in rates.items()}
            cells = (shown.get(peer, "") for peer in peers)
            row = f"{fleet_name}, {packing}"
            print_row(row, *cells, f"**{shown['worker']}**", f"{redis_share:.0%}")
    return (target.row(ratios[target]) for target in TARGETS.values() if target in ratios)


def _rates(
    workload: Workload, pack: Callable[..., list[Record]], peers: Sequence[str]
) -> tuple[dict[str, float], float]:
    events = workload.events
    backlogs = {"worker": pack(events)}
    if BASELINE in peers:
        backlogs[BASELINE] = pack(events, schema=EVENTS_V2)
    if UNORDERED in peers:
        backlogs[UNORDERED] = pack(events, change=_without_source)
    span = len(events) / EVENTS_A_SECOND
    with ExitStack() as stack:
        rigs = {name: stack.enter_context(Rig()) for name in backlogs}
        started = time.monotonic()
        produce_steadily({rigs[name]: records for name, records in backlogs.items()}, span)
        # Branches that never end are reported once the backlog has been read, and no sooner.
        timeout = time.monotonic() - started + _AFTER_THE_BACKLOG
        racers = {}
        for name, rig in rigs.items():
            redis = stack.enter_context(RedisServer())
            env = rig.env | {
                "ROLLWATCH_REDIS": redis.url,
                "ROLLWATCH_WORKER_LISTEN": "0",
                "ROLLWATCH_CANARY_INTERVAL": "0",  # they would lengthen the others' backlog
                "ROLLWATCH_BRANCH_TIMEOUT": str(timeout),
            }
            if name == BASELINE:
                env["PYTHONPATH"] = str(baseline_tree())
            command = [*TIMED_WORKER, "worker"]
            racer = Contestant(command, backlogs[name], len(events), env, redis.process.pid)
            racers[name] = stack.enter_context(racer)
        for name in PEERS.keys() & peers:
            command = peer_command(PEERS[name], rigs["worker"].settings)
            racer = Contestant(command, backlogs["worker"], len(events))
            racers[name] = stack.enter_context(racer)
        race(list(racers.values()))
        for name in rigs:
            racers[name].go_on()
        for name, rig in rigs.items():
            # The baseline lacks some rules, so it is held to the fleet's own faults.
            _verify(rig, workload.without_cases() if name == BASELINE else workload)
        rates = {name: racer.rate() for name, racer in racers.items()}
        return rates, racers["worker"].share_of_store()


def _without_source(event: Event) -> Event:
    """The planted races keep theirs, since their verdicts rest on it."""
    return replace(event, source=None) if event.namespace.startswith("workspace-") else event


def _verify(rig: Rig, workload: Workload) -> None:
    alerts: list[Alert] = []
    deadline = time.monotonic() + _LAST_ALERT_WAIT
    while workload.lacks(alerts) and time.monotonic() < deadline:
        alerts += rig.poll_alerts(1.0)
    workload.verify(alerts + rig.remaining_alerts())


def sharing(size: int, _rounds: int) -> Results:
    start_table("Two workers, 1,000 namespaces", "worker", "partitions", "events", "CPU seconds")
    workload = fleet(size, 1000)
    with Rig() as rig, rig.workers(2) as workers:
        spent = rig.judge(workers, workload, one_a_record(workload.events))
        for number, (worker, cpu) in enumerate(zip(workers, spent, strict=True), 1):
            counts = (worker.metric(f"rollwatch_{name}") for name in ("partitions", "events_total"))
            print_row(str(number), *(f"{count:,.0f}" for count in counts), f"{cpu:.1f}")
    target = Target("the busier of two workers' share of their CPU", 0.6, 0.5, "{:.0%}")
    yield target.row([max(spent) / sum(spent)])
