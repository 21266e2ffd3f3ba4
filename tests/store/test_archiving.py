"""What is archived, and what it costs to get it back."""

import tracemalloc

from monitor.engine.store.tables import Store
from tests.engine.driving import EAGER, Driver
from tests.engine.histories import history


def chain(depth):
    forks = [f"r/S{n} fork parent=S{n - 1}; r/S{n} write k{n} v before=" for n in range(1, depth)]
    commits = [f"r/S{n} commit" for n in reversed(range(depth))]
    return history(";".join(["r/S0 fork", *forks, *commits]))


def test_a_chain_of_savepoints_comes_back_with_all_its_ancestors():
    driver = Driver(tuning=EAGER, reorder_wait=0)
    driver.judge(chain(80))
    engine = driver.partition._engine
    space = engine.spaces["ns"]
    assert not space.branches
    assert not engine.knows_loser("ns", "r", "S79")  # which loads the run
    ids = [space.named("r", f"S{n}").id for n in range(80)]
    for depth, own in enumerate(ids):
        assert tuple(space.branches[own].ancestors) == tuple(reversed(ids[:depth]))


def test_checkpoints_are_spared_once_a_branch_has_gone_back_over_an_archiving():
    forks = [f"r{n}/A fork" for n in range(500)]
    turns = [f"r{n}/A write k{n} v before=; r{n}/A restore; r{n}/A abort" for n in range(500)]
    driver = Driver(reorder_wait=0)
    for event in history(";".join(forks + turns)):
        driver.judge([event])
        driver.save(check=False)
    assert driver.partition._engine.spaces["ns"].notes.goes_back
    assert "packs" not in driver.readings
    assert driver.wait(10) == driver.alerts == []


def test_one_large_segment_leaves_no_large_buffer_behind():
    store = Store()
    tracemalloc.start()
    try:
        store.compress([b"x" * 1000] * 20_000)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 2**21
