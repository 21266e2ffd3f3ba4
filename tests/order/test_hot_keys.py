"""Correct rollbacks under a lock, on keys whose values come again, with clocks 50 ms apart."""

import random

import pytest

from monitor.model.event import Event
from tests.engine.histories import alerts_of, damage
from tests.order.support import EPOCH

RUNS = 1000
VALUES = {
    "counter": lambda chance, old: str(int(old) + 1),
    "stock": lambda chance, old: str(int(old) + chance.choice([-1, -1, 2])),
    "flag": lambda chance, old: chance.choice("012"),
}


def busy_keys(kind, micros_apart, seed, sources=6):
    chance, events, store = random.Random(seed), [], {}
    ahead, last = [chance.uniform(0, 50_000) for _ in range(sources)], [0] * sources

    def report(source, run, op, **fields):
        late = ahead[source] + chance.uniform(0, 500)
        seq = last[source] = max(last[source] + 1, int(EPOCH + len(events) * micros_apart + late))
        events.append(Event("ns", op, run, "only", seq, source=str(source), **fields))

    for number in range(RUNS):
        who, key = (chance.randrange(sources), str(number)), chance.choice("ab")
        old = store.get(key, "0")
        new = VALUES[kind](chance, old)
        report(*who, "fork")
        report(*who, "read", key=key, digest=old)
        report(*who, "write", key=key, digest=new, before=old)
        if chance.random() < 0.5:
            report(*who, "undo", key=key, digest=old, before=new)
            report(*who, "abort")
        else:
            store[key] = new
            report(*who, "commit")
    return events


@pytest.mark.parametrize("micros_apart", [100, 400, 1500, 5000])
@pytest.mark.parametrize("kind", VALUES)
def test_they_are_never_damage(kind, micros_apart):
    alerts = alerts_of(busy_keys(kind, micros_apart, seed=0))
    assert damage(alerts) == []
    if kind == "counter":  # its values tell the clocks' offsets, and the others' are too alike
        assert sum(alert.event_class != "hazard" for alert in alerts) <= RUNS / 50


def test_a_read_stays_with_its_own_write_and_not_beside_a_losers_equal_value():
    """The reader's clock is 14 ms behind. It read what W had written, after L's turn."""
    turns = [
        (0, "L", "write", "7", "8"),
        (700, "L", "undo", "8", "7"),
        (800, "L", "abort", None, None),
        (10_300, "W", "write", "7", "8"),
        (10_400, "W", "commit", None, None),
        (-3300, "R", "read", "7", None),
        (-3200, "R", "write", "6", "7"),
        (-3100, "R", "commit", None, None),
    ]
    events = [Event("ns", "write", seq=EPOCH, key="k", digest="8", source="L")]
    for micros, who, op, digest, before in turns:
        key = digest and "k"
        seq = EPOCH + 500_000 + micros
        events.append(Event("ns", op, who, who, seq, key, digest, before, source=who))
    assert [alert for alert in alerts_of(events) if alert.event_class != "hazard"] == []
