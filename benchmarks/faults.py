"""Plants every kind of fault in a workload: the tests' cases, once at once and once far apart."""

from msgspec.structs import replace

from benchmarks.workloads import LATE_SHARE, Verdict, Workload
from monitor.engine.verdicts.catalog import RULES
from monitor.model.event import Event
from tests.engine.histories import EXPECTED, case


def with_every_fault(workload: Workload) -> Workload:
    """Each case has a namespace of its own. What is expected comes from its label."""
    size, planted = len(workload.events), dict[int, list[Event]]()
    for name, label in EXPECTED.items():
        for is_late in (False, True):
            namespace = f"{name}/{'late' if is_late else 'prompt'}"
            events = [replace(event, namespace=namespace) for event in case(name)]
            if is_late and any(event.source for event in events):
                continue  # a race does not last that long
            start = workload.random.randrange(int(size * (1 - LATE_SHARE)))
            end, half = start + int(size * LATE_SHARE) * is_late, len(events) // 2
            planted.setdefault(start, []).extend(events[:half])
            planted.setdefault(end, []).extend(events[half:])
            workload.undated += [
                Verdict(namespace, alert["rule"], None, alert["culprit"])
                for alert in label["alerts"]
                if RULES[alert["rule"]].event_class != "hazard"
            ]
    workload.events = [
        each for at, event in enumerate(workload.events) for each in (*planted.get(at, ()), event)
    ]
    return workload
