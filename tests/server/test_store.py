import gc
import random
import tracemalloc

from monitor.incidents.log import IncidentLog
from monitor.server.console.desk import IncidentDesk, Snapshot
from monitor.server.console.search import Filter
from monitor.server.console.store import AlertStore, DroppedAlerts
from tests.server.support import NOW, numbered


def filled(alerts, budget=2**30):
    store = AlertStore(budget)
    for alert in alerts:
        store.add(alert)
    return store


def incidents(store, **wanted):
    desk = IncidentDesk(store, IncidentLog(), None)
    return desk.search(Filter(**wanted), ["open"], Snapshot()).listed


def test_an_alert_comes_back_whole_and_only_once():
    store = filled([numbered(1), numbered(1)])
    assert [entry.alert for entry in store.incident("i1")[0]] == [numbered(1)]
    assert len(store) == 1


def test_incidents_are_in_the_order_of_their_latest_alert_whatever_the_arrival():
    store = filled([numbered(5, incident="i1"), numbered(2), numbered(1), numbered(3)])
    assert incidents(store) == ["i1", "i3", "i2"]


def test_one_alert_must_match_every_filter():
    store = filled(
        [
            numbered(1, rule="undo_order", namespace="eu/cache"),
            numbered(2, rule="zombie_write", namespace="repo", incident="i1"),
            numbered(3, event_class="hazard", namespace="us/cache"),
        ]
    )
    assert incidents(store, text="cache") == ["i3", "i1"]
    assert incidents(store, event_class="hazard") == ["i3"]
    assert incidents(store, rule="zombie_write", text="repo") == ["i1"]
    assert incidents(store, rule="zombie_write", text="cache") == []


def test_past_the_budget_the_oldest_go_and_real_memory_stays_within_it():
    numbers = list(range(2000))
    random.Random(1).shuffle(numbers)
    budget = 500_000
    numbered(0)
    tracemalloc.start()
    try:
        store = filled((numbered(n, id=f"{n:040}", incident=f"{n:040}") for n in numbers), budget)
        gc.collect()
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert budget / 3 < used < budget
    assert len(store) + store.dropped == 2000
    assert store.incident_count == len(store)
    kept = [n for n in range(2000) if store.get(f"{n:040}")]
    assert kept[-200:] == list(range(1800, 2000))
    assert kept[0] > 1000


def test_a_search_finds_any_name_however_it_is_typed():
    names = {"culprit_run": "Straße-7", "victim": "caf\u00e9", "keys": ["a", "Docs/Plan.md"]}
    store = filled([numbered(1), numbered(2, labels={"team": "Search"}, **names)])
    for text in ("STRASSE-7", "strasse-7/b1", "cafe\u0301", "docs/plan", "team=search", "a2 docs"):
        assert incidents(store, text=text) == ["i2"], text
    assert incidents(store, text="docs a1") == []


def test_an_incident_remembers_the_worst_of_what_it_lost():
    store = filled([numbered(0, incident="i", retry="never")], 20_000)
    for number in range(1, 50):
        store.add(numbered(number, incident="i", retry="safe"))
    kept, dropped = store.incident("i")
    assert dropped == DroppedAlerts("never", kept[0].detected_at - 1)


def test_an_incident_that_was_dropped_whole_and_comes_back_is_not_taken_for_new():
    store = filled(map(numbered, range(50)), 20_000)
    assert store.incident("i0") == ([], None)
    store.add(numbered(50, incident="i0", detected_at=NOW + 99))
    assert store.incident("i0")[1] == DroppedAlerts("unknown", 0)
    assert store.incident("i49")[1] is None
