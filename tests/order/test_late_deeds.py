"""A deed that was done twice, while some process of the shared namespace is behind."""

from math import inf

import pytest

from monitor.model.event import Event
from tests.effects.histories import calls
from tests.engine.driving import Driver
from tests.engine.histories import NOW, brief, damage
from tests.order.network import Link, deliver

TWICE = "1 p1 A pays; 1.1 p1 A abort; 2 {0} B fork retry_of=A; 2.1 {0} B pays; 2.2 {0} B commit"


def pages(text, after_each=id, **troubles):
    """Each line starts with its true time and its process."""
    lines = [line.split(None, 2) for line in text.split(";")]
    links = {name: Link(name, **own) for name, own in troubles.items()}
    for (time, name, _), event in zip(lines, calls(";".join(e[2] for e in lines)), strict=True):
        links.setdefault(name, Link(name)).acts.append((float(time), event))
    return damage(deliver(list(links.values()), after_each=after_each).alerts)


@pytest.mark.parametrize("after_each", [id, Driver.reload])
@pytest.mark.parametrize("retrier", ["p1", "p2"])
@pytest.mark.parametrize("trouble", [{"dies": 0, "ends": inf}, {"stall": (0, 50), "ends": 60}])
def test_a_process_that_had_no_part_in_the_run_delays_no_repeat(trouble, retrier, after_each):
    (alert,) = pages(TWICE.format(retrier), after_each, other=trouble)
    assert (alert.rule, alert.detected_at - NOW < 3.5) == ("repeated_effect", True)
    assert [alert.id] == [each.id for each in pages(TWICE.format(retrier))]


@pytest.mark.parametrize("other", [{}, {"dies": 0, "ends": inf}])
@pytest.mark.parametrize("retrier", ["p1", "p2"])
@pytest.mark.parametrize("part", ["-2 p3 C fork", "0.3 p3 C fork; 0.4 p3 C commit"])
def test_a_late_compensation_by_a_process_that_took_part_is_waited_for(part, retrier, other):
    text = f"{part}; {TWICE.format(retrier)}".replace("abort;", "abort; 1.5 p3 A undo pay;")
    assert pages(text, p3={"stall": (1, 20), "ends": 30}, other=other) == []


def test_the_repeat_goes_out_once_those_that_took_part_have_caught_up():
    stalled, dead = {"stall": (1.3, 20), "ends": 30}, {"dies": 0, "ends": inf}
    alerts = pages(TWICE.format("p2"), p1=stalled, other=dead)
    assert brief(alerts) == ["repeated_effect B"]
    assert 20 < alerts[0].detected_at - NOW < 24


def test_nor_does_it_behind_more_waiting_events_than_can_be_looked_at():
    dead, busy, payer = Link("dead", dies=0, ends=inf), Link("busy"), Link("p1")
    reads = (Event("ns", "read", str(n // 5), "only", key="k") for n in range(12_000))
    busy.acts = [(1 + n / 2000, event) for n, event in enumerate(reads)]
    twice = calls("A pays; A abort; B fork retry_of=A; B pays; B commit")
    payer.acts = [(20 + n / 10, event) for n, event in enumerate(twice)]
    (alert,) = damage(deliver([dead, busy, payer]).alerts)
    assert (alert.rule, alert.detected_at - NOW < 28) == ("repeated_effect", True)
