"""The tracker alone, on log time."""

import random

import pytest

from monitor.engine.partition.clocks import Clocks
from monitor.engine.partition.sources import Sources
from monitor.model.event import Event
from monitor.transport.roster import summarise

CANARY = Event("__rollwatch_canary__0", "write", key="k")


def tracker(rows=None):
    return Sources(rows or {}, Clocks({}, 1.0))


def arrive(sources, events, now, appended=None):
    kept, _ = sources.arrive(events, now, appended)
    sources.suspect_the_overdue(now)
    return kept


def presence(status, source="p", namespace="n", **fields):
    return Event(namespace, "presence", source=source, status=status, **fields)


def play(records, until, sources=None):
    """`records` are pairs of a time and an event. Returns who vanished."""
    sources, gone = sources or tracker(), []
    for now, event in sorted(records, key=lambda record: record[0]):
        gone += sources.vanished(now)
        arrive(sources, [event], now)
    return gone + sources.vanished(until)


def canaries(start, end):
    return [(now, CANARY) for now in range(start, end, 30)]


@pytest.mark.parametrize("phase", range(0, 30, 3))
def test_a_source_that_vanishes_is_reported_once_within_90_s_in_each_of_its_namespaces(phase):
    starts = [(30, presence("start", namespace=name)) for name in "nm"]
    gone = play(starts + canaries(phase, 1000), 1000)
    assert [(each.namespace, each.source) for each in gone] == [("m", "p"), ("n", "p")]
    assert all(75 <= each.time - 30 <= 85 for each in gone)


def test_heartbeats_events_and_an_end_raise_nothing():
    beats = [(now, presence("alive")) for now in range(0, 200, 10)]
    reads = [(now, Event("n", "read", key="k", source="p")) for now in range(200, 400, 10)]
    assert play([*beats, *reads, (400, presence("end")), *canaries(0, 1000)], 1000) == []


@pytest.mark.parametrize("outage", [20, 70, 299, 5000])
def test_after_a_log_without_records_sources_have_time_to_reconnect(outage):
    back = 9 + outage
    before = [(0, presence("start", name)) for name in ("slow", "dead")]
    after = [(now, presence("alive", "slow")) for now in range(back + 20, back + 200, 10)]
    gone = play(before + after + canaries(back, back + 200), back + 200)
    assert [each.source for each in gone] == ["dead"]


def test_presences_are_taken_out_and_other_events_are_passed_on():
    read = Event("n", "read", key="k", source="p")
    assert arrive(tracker(), [presence("start"), read, presence("end")], 1) == [read]


@pytest.mark.parametrize("seed", range(20))
def test_a_reload_changes_nothing(seed):
    choose = random.Random(seed)
    steady, reloaded, rows, now, total = tracker(), tracker(), {}, 0, 0
    for _ in range(300):
        now += choose.choice([0, 0, 1, 5, 20])
        status, source = choose.choice(["start", "alive", "end", None]), choose.choice("abcdef")
        event = presence(status, source) if status else Event("n", "read", key="k", source=source)
        gone = steady.vanished(now)
        assert reloaded.vanished(now) == gone
        total += len(gone)
        arrive(steady, [event], now)
        arrive(reloaded, [event], now)
        if choose.random() < 0.3:
            reloaded.save(rows)
            rows = {name: row for name, row in rows.items() if row is not None}
            reloaded = tracker(rows)
    assert total
    assert reloaded.reporting(now) == steady.reporting(now)


def test_passing_namespaces_take_bounded_room_and_push_out_no_live_source():
    sources, rows = tracker(), {}
    arrive(sources, [presence("start")], 0)
    for number in range(5000):
        name = f"chat-{number}"
        arrive(sources, [presence("start", "q", name), presence("end", "q", name)], 1)
        if number % 300 == 0:
            sources.save(rows)
    sources.save(rows)
    assert sum(row is not None for row in rows.values()) < 250
    assert [each.namespace for each in play(canaries(30, 200), 200, sources)] == ["n"]


def test_the_roster_lists_each_kind_of_source_with_plain_warnings():
    sources = tracker()
    records = [
        (0, Event("old", "read", key="k")),
        (1000, presence("start", "dead", "lost")),
        (1100, presence("start", "one", "keys", digest="1", labels={"team": "a"})),
        (1100, presence("start", "two", "keys", digest="2")),
        (1100, presence("end", "two", "keys")),
        (1101, Event("blind", "write", key="k")),
        (1102, Event("fine", "write", key="k", source="w")),
        (1103, Event("fine", "read", key="k", source="r")),
    ]
    play(records + canaries(1000, 1100), 1110, sources)
    roster = summarise(sources.listing(1110), today=5110)
    assert {
        each.name: (
            each.last_event,
            {source.name: source.status for source in each.sources},
            [warning.partition(":")[0] for warning in each.warnings],
        )
        for each in roster.namespaces
    } == {
        "old": (4000, {None: "quiet"}, []),
        "lost": (None, {"dead": "vanished"}, ["vanished"]),
        "keys": (None, {"one": "alive", "two": "ended"}, ["two digest keys"]),
        "blind": (5101, {None: "unannounced"}, ["writes but no reads"]),
        "fine": (5103, {"w": "unannounced", "r": "unannounced"}, []),
    }
    assert roster.reporting == sources.reporting(1110) == 4


def test_the_canary_is_nobody():
    sources = tracker()
    arrive(sources, [CANARY], 1)
    assert summarise(sources.listing(1), 1).nobody
    assert sources.reporting(1) == 0


def test_trouble_is_listed_first_and_the_totals_count_what_is_left_out():
    sources = tracker()
    play([(0, presence("start", "killed", "old")), *canaries(0, 100)], 100, sources)
    for number in range(500):
        arrive(sources, [presence("start", f"p{number}", f"n{number}")], 100)
        arrive(sources, [presence("start", f"q{number}", "crowded")], 100)
        arrive(sources, [presence("end", "passing", f"chat-{number}")], 100)
    arrive(sources, [Event("crowded", "read", key="k", source="q0")], 101)
    roster = summarise(sources.listing(101), 101)
    first, second = roster.namespaces[:2]
    assert [(each.name, each.status) for each in first.sources] == [("killed", "vanished")]
    assert (second.name, len(second.sources) + second.unlisted) == ("crowded", 500)
    assert roster.reporting == 1000


def test_an_outage_does_not_move_the_time_at_which_a_source_was_heard():
    sources = tracker()
    arrive(sources, [presence("start"), Event("n", "read", key="k", source="p")], 10, 5000)
    # Log time has stood still for an hour.
    (source,) = summarise(sources.listing(20), today=8610).namespaces[0].sources
    assert source.last_heard == source.last_event == 5000
