"""Sources that report as the SDK does, over links that stall, on clocks that are off."""

from dataclasses import dataclass, field
from math import inf

from msgspec.structs import replace

from monitor.engine.partition.reorder import by_namespace
from monitor.model.event import Event
from tests.engine.driving import Driver
from tests.engine.executions import ACT
from tests.engine.histories import NOW

BEAT, LINGER = 0.75, 0.02
CANARY = Event("__rollwatch_canary__0", "read", key="k")


@dataclass
class Link:
    """One process. Times are true seconds from the start of the history."""

    name: str
    ahead: float = 0.0
    step: tuple[float, float] = (inf, 0.0)  # when its clock is stepped, and by how much
    stall: tuple[float, float] = (inf, inf)  # from when, until when
    transit: float = 0.002
    starts: float = -3.0
    ends: float = 0.0  # or after its last act
    dies: float = inf
    reports_progress: bool = True
    acts: list[tuple[float, Event]] = field(default_factory=list)

    def clock(self, time):
        return round((NOW + time + self.ahead + (time >= self.step[0]) * self.step[1]) * 1e6)

    def records(self, namespace):
        """Each batch, with when the broker appends it. It sends one at a time."""
        acts = sorted(self.acts, key=lambda act: act[0], reverse=True)
        time = beat_at = self.starts
        status, acked = "start", None
        while status:
            if not acts and time >= self.ends and acked:
                status = "end"
            else:
                time = max(time, min(beat_at, acts[-1][0] + LINGER if acts else inf))
            batch, oldest = [], min(acts[-1][0] if acts else inf, time)
            if has_presence := time >= beat_at or status == "end":
                told = {}
                if self.reports_progress:
                    told = {"seq": self.clock(oldest) - 1, "acked": acked}
                batch.append(Event(namespace, "presence", source=self.name, status=status, **told))
                beat_at, status = time + BEAT, "alive" if status != "end" else None
            while acts and acts[-1][0] <= time:
                at, event = acts.pop()
                seq = event.seq if event.exact else self.clock(at)
                batch.append(replace(event, seq=seq, source=self.name))
            time += self.transit
            if self.stall[0] <= time < self.stall[1]:
                time = self.stall[1]
            if time >= self.dies:
                return
            yield round(NOW + time, 3), batch
            time += self.transit
            acked = self.clock(time) if has_presence else acked


def links_of(execution, rng, lateness=3):
    """Each branch is a process, which stamps an act up to `lateness` acts after it."""
    links = {}
    for event in execution.events:
        link = links.setdefault(name := event.branch or "outsider", Link(name))
        at = (event.seq + rng.uniform(0, lateness)) * ACT / 1e6 if event.seq else -0.5
        link.acts.append((max(at, link.acts[-1][0] + 2e-6) if link.acts else at, event))
    return list(links.values())


def deliver(links, namespace="ns", driver=None, after_each=lambda driver: None):
    """Returns the driver, once all has been judged."""
    driver = driver or Driver()
    records = sorted((r for link in links for r in link.records(namespace)), key=lambda r: r[0])
    if any(link.dies < inf for link in links):
        canaries = [(records[0][0] + 20 * number, [CANARY]) for number in range(1, 9)]
        records = sorted(records + canaries, key=lambda record: record[0])
    for driver.now, batch in records:
        driver.partition.arrive(by_namespace(batch), driver.now, driver.now)
        driver.collect()
        after_each(driver)
    driver.wait(200)
    assert driver.partition.held == 0
    return driver
