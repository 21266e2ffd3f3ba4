"""The reorder wait, against the plainest statement of it."""

import random

import pytest

from monitor.engine.partition import stragglers
from monitor.engine.partition.reorder import Reorderer, by_namespace
from monitor.engine.store.encoding import fingerprint
from monitor.model.event import Event


def take_due(held, arrival):
    """By namespace: the arrival's events, and any other that is held with a lower `seq`."""
    due = {}
    for own in by_namespace(arrival):
        name, highest = own[0].namespace, max(event.seq for event in own)
        going = [e for e in held if e.namespace == name and (e in own or e.seq < highest)]
        held[:] = [event for event in held if event not in going]
        due |= {name: sorted(going, key=lambda event: event.seq)} if going else {}
    return due


@pytest.mark.parametrize("seed", range(4))
def test_each_event_goes_once_in_its_turn_through_any_restart(seed, monkeypatch):
    monkeypatch.setattr(stragglers, "_LONGEST_STREAK", 3)
    chance, rows, held, arrivals = random.Random(seed), {}, [], []
    reorderer, overtaken = Reorderer({}, 0), 0
    for time in range(1500):
        if (act := chance.random()) < 0.4 and len(arrivals) < 6:
            seqs = [time + chance.randint(-9, 9) for _ in range(chance.randint(1, 12))]
            names = (chance.choice("ab") for _ in seqs)
            events = [
                Event(name, "read", seq=seq, key=f"{time}/{place}")
                for place, (name, seq) in enumerate(zip(names, seqs, strict=True))
            ]
            reorderer.hold(by_namespace(events), time)
            arrivals.append(events)
            held += events
        elif act < 0.8 and arrivals:
            released = list(reorderer.release())
            assert {own[0].namespace: own for own, _ in released} == take_due(held, arrivals[0])
            for own, fingerprints in released:
                assert fingerprints == b"".join(map(fingerprint, own))
                overtaken += sum(event not in arrivals[0] for event in own)
            del arrivals[0]
        elif act < 0.9:
            reorderer.drop_copies()
        else:
            reorderer.save(rows)
            rows = {name: row for name, row in rows.items() if row}
            reorderer = Reorderer(rows, reorderer.released)
    assert overtaken > 100


def test_an_event_with_no_seq_stays_after_those_that_came_before_it():
    events = [Event("ns", "read", seq=seq, key=str(n)) for n, seq in enumerate([5, None, 3, 9, 7])]
    reorderer = Reorderer({}, 0)
    reorderer.hold([events[:4]], 1.0)
    reorderer.hold([events[4:]], 2.0)

    ((released, _),) = reorderer.release()

    assert [event.seq for event in released] == [3, 5, None, 7, 9]
    assert list(reorderer.release()) == []
