"""Applications that are right until they are watched must stay right, and protected."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal
from enum import IntEnum

import pytest

from monitor import ABSENT, RollbackContaminationError
from tests.sdk.support import Signal, Taped
from tests.sdk.test_guard import Journaled
from tests.support.waiting import PATIENCE, wait_for


@pytest.mark.parametrize("observe", [False, True])
@pytest.mark.parametrize("theirs", ["theirs", ABSENT])
def test_an_undo_leaves_alone_what_another_process_has_written(observe, theirs, caplog):
    watch = Taped(observe=observe)
    store, loser = Journaled(watch, k="old", other="old"), watch.run().branch()
    for key, value in (("k", "first"), ("k", "second"), ("other", "new")):
        store.put(loser, key, value)
    store.set("k", theirs)
    loser.rollback()
    assert (store.data.get("k", ABSENT), store.data["other"]) == (theirs, "old")
    assert (loser.state, watch.alerts) == ("lost", [])
    assert "left 'k' in 'store' alone" in caplog.text


def test_an_undo_is_not_run_on_a_value_that_is_back_already(watch, a):
    store, calls = Journaled(watch, stock=5), []
    store.put(a, "stock", 4, undo=lambda: calls.append("undo"))
    store.set("stock", 5)
    a.rollback()
    assert (calls, watch.verdicts()) == ([], [])


@pytest.mark.parametrize("memory", [1_000_000, 2_000_000])
def test_settled_runs_never_push_an_open_branch_out_of_the_guard(memory):
    watch = Taped(memory=memory, on_event=None)
    prices, run = watch.mapping("prices", {"price": 100}), watch.run("slow")
    with run.branch("writer") as writer:
        prices["price"] = 1
    for number in range(5000):
        with watch.run().branch() as other:
            prices[f"k{number}"] = number
        other.commit()
    with run.branch("reader") as reader:
        prices["price"]
    writer.rollback()
    with pytest.raises(RollbackContaminationError):
        reader.commit()
    assert not [each for each in watch.alerts if each.culprit == "writer"]


@pytest.mark.parametrize("writer_loses", ["before the wait", "after it", "never"])
def test_the_guard_keeps_its_grounds_when_its_engine_has_to_forget(writer_loses):
    watch = Taped(memory=2**19, on_alert=lambda alert: None)
    prices, run = watch.mapping("prices", {"price": 100}), watch.run("slow")
    with run.branch("writer") as writer:
        prices["price"] = 1
    with run.branch("reader") as reader, reader.branch("child") as child:
        prices["price"]
    child.commit(force=True)
    with run.branch("innocent") as innocent:
        prices.get("another")
    if writer_loses == "before the wait":
        writer.rollback()
    crowd = []
    while not any(each.culprit == "reader" for each in watch.alerts):
        with watch.run().branch() as other:
            prices[f"k{len(crowd)}"] = 1
        crowd.append(other)  # they stay open, until there is no room for anything else
        assert len(crowd) < 5000
    innocent.commit()
    if writer_loses != "before the wait":
        with pytest.raises(RollbackContaminationError, match="still undecided"):
            reader.commit()
        writer.commit() if writer_loses == "never" else writer.rollback()
    if writer_loses == "never":
        reader.commit()
    else:
        with pytest.raises(RollbackContaminationError) as caught:
            reader.commit()
        assert (caught.value.alert.culprit, caught.value.is_pending) == ("writer", False)


def test_a_mapping_with_no_data_keeps_what_was_committed(watch, a):
    with a:
        watch.mapping("memory")["k"] = 1
    a.commit()
    for number in range(3000):
        watch.mapping(f"empty {number}")
    gc.collect()
    assert watch.mapping("memory").copy() == {"k": 1}


class Level(IntEnum):
    ONE = 1


@dataclass(frozen=True, repr=False)
class Cell:
    row: int


@dataclass(frozen=True)
class Opaque:
    number: int

    def __repr__(self):
        return "Opaque"


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (1, 1.0),
        (1, Level.ONE),
        (True, Decimal(1)),
        ((1, "a"), (1.0, "a")),
        (Cell(1), Cell(1)),
        (frozenset([0, 8]), frozenset([8, 0])),
    ],
)
def test_equal_keys_are_one_key(watch, a, b, written, read):
    data = watch.mapping("m")
    with b:
        data[written] = "a loser's"
    for number in range(10, 10_000 if written is True else 0):
        data.get(number)
    with a:
        assert data[read] == "a loser's"
    b.rollback()
    with pytest.raises(RollbackContaminationError):
        a.commit()


def test_unequal_keys_that_print_alike_are_two(watch, a, b):
    data = watch.mapping("m", {Opaque(1): "one", Opaque(2): "two"})
    with b:
        data[Opaque(1)] = data[Opaque(2)] = "a loser's"
    b.rollback()
    assert (data.copy(), watch.verdicts()) == ({Opaque(1): "one", Opaque(2): "two"}, [])


def read_each_other(watch, data, name, others, barrier):
    with watch.run().branch(name) as branch:
        data[name] = 1
        barrier.wait(PATIENCE)
        [data[each] for each in others]
    barrier.wait(PATIENCE)
    return branch


def test_threads_that_have_read_only_each_other_commit_together(watch):
    data, barrier = watch.mapping("m"), threading.Barrier(3)

    def work(name, other):
        read_each_other(watch, data, name, [other], barrier).commit(wait=PATIENCE)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, "abc", "bca"))
    assert (data.copy(), watch.verdicts()) == (dict.fromkeys("abc", 1), [])


def test_none_of_them_commits_if_one_has_read_a_loser(watch):
    data, barrier = watch.mapping("m"), threading.Barrier(2)
    with watch.run().branch("loser") as loser:
        data["tainted"] = 1

    def work(name, others):
        branch = read_each_other(watch, data, name, others, barrier)
        with pytest.raises(RollbackContaminationError):
            branch.commit(wait=PATIENCE)
        branch.rollback()

    with ThreadPoolExecutor(2) as pool:
        done = pool.map(work, "ab", (["b"], ["a", "tainted"]))
        wait_for(lambda: [op for _, op in watch.steps()].count("read") == 3, "the reads")
        loser.rollback()
        list(done)
    assert (data.copy(), watch.verdicts()) == ({}, [])


def test_a_commit_waits_for_a_writer_on_another_thread(watch):
    data, wrote, has_read = watch.mapping("m"), Signal(), Signal()

    def write():
        with watch.run().branch() as writer:
            data["k"] = 1
        wrote.set()
        has_read.wait()
        wait_for(lambda: reader.standing, "the reader to wait")
        writer.commit()

    reader = watch.run().branch()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(write)
        wrote.wait()
        reader.wrap(data.get)("k")
        has_read.set()
        reader.commit()
    assert (reader.state, watch.verdicts()) == ("survived", [])


def test_tasks_that_have_read_each_other_commit_together(watch, a, b):
    data = watch.mapping("m")
    for branch in (a, b):
        branch.wrap(data.__setitem__)(branch.name, 1)
    for branch in (a, b):
        branch.wrap(data.copy)()

    async def main():
        await asyncio.gather(a.acommit(wait=PATIENCE), b.acommit(wait=PATIENCE))

    asyncio.run(main())
    assert (a.state, b.state, watch.verdicts()) == ("survived", "survived", [])
