"""Who pays for room and for time, and what lasts whatever the traffic."""

import gc
import tracemalloc
from itertools import count

import pytest
from msgspec import msgpack

from monitor.engine.engine import Engine
from monitor.engine.partition.sources import SILENCE
from monitor.engine.signals import EVENT
from monitor.engine.state.tuning import Tuning
from monitor.engine.store.tables import StoreFailed
from monitor.model.event import Event
from tests.engine.driving import Driver
from tests.engine.histories import NOW, alerts_of, brief, history, vouched

HALVES = {
    "generation_regression": ("- write k a generation=50", "- write k b generation=7"),
    "log_truncation": ("- advance log position=9", "- advance log position=3"),
    "zombie_write": ("A fork; A abort", "A write k a"),
    "residue_read": ("A write k a; A abort", "- read k a"),
    "stale residue_read": ("A write k a before=o; A undo k o; A abort", "- read k a"),
    "orphaned_effect": ("- write k a before=o", "A fork; A undo k o; A abort"),
}


def traffic(namespace, numbers, first_seq=100):
    run = "t{0}/A fork; t{0}/A write f{0} a{0} before=; t{0}/A commit"
    return history(";".join(map(run.format, numbers)), namespace, first_seq + 3 * numbers[0])


def flood(driver, namespace_of, runs=5000, limit=500_000):
    for start in range(0, runs, 250):
        for first in range(start, start + 250, 5):
            driver.send(traffic(namespace_of(first), range(first, first + 5)))
        driver.wait(1)
        driver.squeeze(limit, limit)
        driver.save(check=False)
    assert driver.partition.stats.evictions


def halves(rule):
    first, second = HALVES[rule]
    return history(first, rule), history(second, rule, first_seq=10**6)


def test_quiet_namespaces_lose_nothing_to_a_flood_beside_them():
    driver = Driver()
    for rule in HALVES:
        driver.judge(vouched(halves(rule)[0]))
    flood(driver, lambda _: "noisy")
    driver.reload()
    for rule in HALVES:
        driver.judge(vouched(halves(rule)[0] + halves(rule)[1]))  # the first half is sent again
    expected = alerts_of([event for rule in HALVES for half in halves(rule) for event in half])
    driver.wait(SILENCE)  # a stale read waits for a writer that may be stalled
    assert sorted(a.id for a in driver.alerts) == sorted(a.id for a in expected)
    assert {alert.rule for alert in driver.alerts} >= {name.split()[-1] for name in HALVES}


@pytest.mark.parametrize("is_its_own", [True, False])
@pytest.mark.parametrize("rule", HALVES)
def test_marks_and_leftovers_last_and_the_rest_leaves_a_gap(rule, is_its_own):
    driver, (first, second) = Driver(), halves(rule)
    driver.judge(first)
    flood(driver, lambda number: rule if is_its_own else f"task-{number}", 2000, 400_000)
    assert "evidence_gap" not in {alert.rule for alert in driver.alerts}

    found = {alert.rule for alert in driver.judge(second)}

    is_lasting = rule in ("generation_regression", "log_truncation", "residue_read")
    assert (rule if is_lasting else "evidence_gap") in found


def test_an_idle_namespace_leaves_memory_and_its_timer_brings_it_back():
    driver = Driver()
    driver.judge(history("A write k a"))
    driver.wait(100)
    assert driver.partition.namespaces == (0, 1)
    driver.reload()
    assert driver.wait(100) == driver.readings == []
    assert driver.partition.stats.open_branches == 1
    assert brief(driver.wait(3400)) == ["abandoned_branch A"]


def test_healthy_events_read_no_segment_and_a_stale_read_only_its_own():
    driver = Driver()
    driver.judge(vouched(history("L write k lost before=o; L undo k o; L abort")))
    for _ in range(2):
        start = driver.partition.stats.events
        driver.judge(vouched(traffic("ns", range(start, start + 1000))))
        driver.save()
    current = history("- read k o; - write f5 b before=a5", first_seq=10**6)
    assert driver.judge(vouched(current)) == []
    assert (len(driver.rows["packs"]) > 20, driver.readings) == (True, [])
    stale = vouched(history("- read k lost", first_seq=10**7))
    assert brief(driver.judge(stale) + driver.wait(SILENCE)) == ["residue_read L"]
    assert driver.readings.count("packs") <= 3


def test_an_unreadable_row_stops_the_partition_and_blames_no_namespace():
    driver = Driver()
    driver.judge(history("A write k a"))
    driver.reload()
    driver.rows["journal"] = dict.fromkeys(driver.rows["journal"], b"\xc1")
    with pytest.raises(StoreFailed) as caught:
        driver.judge(history("A abort", first_seq=2))
    assert caught.value.is_torn
    assert driver.collect() == []


def test_a_namespace_that_takes_too_long_is_unverified_and_the_others_go_on(monkeypatch):
    spent = [0.0]
    monkeypatch.setattr(EVENT["read"], "listeners", [lambda *_: spent.append(spent.pop() + 1)])
    driver = Driver(clock=lambda: spent[0])
    assert driver.judge(history("- read k;" * 9, "slow")) + driver.wait(100) == []
    slow = history("- read k;" * 11, "slow", first_seq=100)
    alerts = driver.judge(history("A write k a") + slow + history("A abort", first_seq=2))
    found = [(alert.namespace, alert.rule) for alert in alerts]
    assert sorted(found) == [("ns", "incomplete_undo"), ("slow", "evidence_gap")]


def test_a_namespace_pays_at_once_when_it_alone_outgrows_the_memory():
    driver = Driver(memory=10**6)
    events = history(";".join(f"r{n}/A write k{n} a" for n in range(3000)))
    assert {alert.rule for alert in driver.judge(events)} == {"evidence_gap"}
    assert driver.partition.weight < 1.3 * 10**6


def test_what_was_archived_in_one_go_can_be_loaded_in_one_go():
    forks = ";".join(f"r{n}/A fork" for n in range(3000))
    run = "r{0}/A read prefix=f snapshot; r{0}/A write f{0} a before=; r{0}/A restore; r{0}/A abort"
    driver = Driver(memory=20 * 10**6, tuning=Tuning(most_rows_to_read=100))
    assert driver.judge(history(";".join([forks, *map(run.format, range(3000))]))) == []
    assert driver.partition._engine.spaces["ns"].notes.goes_back


def _events(rows):
    for seq, (op, run, branch, fields) in zip(count(1), rows):
        event = Event(fields.pop("namespace", "ns"), op, run, branch, seq, **fields)
        yield msgpack.decode(msgpack.encode(event), type=Event)  # with text of its own


def _write(number, **more):
    return {"key": f"files/{number}", "digest": f"{number:032}", "before": "", **more}


SHAPES = {
    "savepoints": lambda: (
        ("fork", "r", f"s{n}", {"parent": f"s{n - 1}" if n else None}) for n in range(1000)
    ),
    "open branches": lambda: (("write", f"r{n}", "A", _write(n)) for n in range(2000)),
    "settled runs": lambda: (
        (op, f"r{n}", "A", _write(n) if op == "write" else {})
        for n in range(4000)
        for op in ("write", "commit")
    ),
    "scans of a writer": lambda: (
        *(("write", "r", "W", _write(n)) for n in range(1000)),
        *(("read", f"s{n}", "R", {"prefix": "files/"}) for n in range(100)),
    ),
    "namespaces": lambda: (("write", "r", "A", _write(0, namespace=f"n{n}")) for n in range(500)),
    "labels": lambda: (
        ("write", "r", "A", _write(n, labels={f"l{i}": f"{n}" for i in range(16)}))
        for n in range(1000)
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_weight_is_near_what_is_really_held(shape):
    gc.collect()
    tracemalloc.start()
    try:
        bounded = Engine()
        bounded.shrink(2**30, NOW)
        for event in _events(SHAPES[shape]()):
            bounded.feed(event, NOW)
        weight = bounded.weight
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.8 < weight / held < 2
