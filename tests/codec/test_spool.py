import tracemalloc

from msgspec.structs import replace

from monitor.codec.spool import BATCH, Spool
from tests.codec.samples import EVENTS


def interleaved(count, namespaces):
    for number in range(count):
        yield replace(EVENTS[number % len(EVENTS)], namespace=f"n{number % namespaces}")


def test_each_namespace_comes_back_whole_and_in_order():
    events = list(interleaved(2 * BATCH + 5, 3))
    spool = Spool(events[:7])
    assert spool.extend(events[7:]) == {"n0", "n1", "n2"}
    assert list(spool.histories()) == [events[0::3], events[1::3], events[2::3]]
    assert spool.runs_of("n0") == spool.runs_of("n1") == {event.run for event in events}
    assert spool.remove("n1") == len(events[1::3])
    assert list(spool) == events[0::3] + events[2::3]
    assert len(spool) == len(list(spool))


def test_it_holds_less_than_the_events_would():
    def memory_of(hold):
        tracemalloc.start()
        held = hold(interleaved(2 * BATCH, 10))
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(held) == 2 * BATCH
        return size

    assert memory_of(Spool) < memory_of(list) / 2
