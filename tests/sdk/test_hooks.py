"""An adapter from outside, on a real SQLite, with the transaction of CONTRIBUTING.md."""

import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from monitor import ABSENT, Adapter, RollbackContaminationError
from monitor.sdk.conformance import Conformance
from tests.support.waiting import PATIENCE


@pytest.fixture
def orders(watch, tmp_path):
    page, names = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text(), {}
    exec(re.search(r"```python\n(import sqlite3.*?)```", page, re.DOTALL)[1], names)
    database = sqlite3.connect(path := tmp_path / "shop.db")
    database.executescript(
        "CREATE TABLE items (name PRIMARY KEY); INSERT INTO items VALUES ('lamp');"
        "CREATE TABLE orders (id PRIMARY KEY, item REFERENCES items DEFERRABLE INITIALLY DEFERRED)"
    )
    orders = watch.use(names["Orders"]("orders", path))
    orders.rows = lambda: database.execute("SELECT * FROM orders").fetchall()
    return orders


def test_a_commit_and_a_rollback_reach_the_store(watch, orders, a, b):
    a.wrap(orders.add)("1", "lamp")
    a.commit()
    b.wrap(orders.add)("2", "lamp")
    b.rollback()
    assert (orders.rows(), watch.verdicts()) == ([("1", "lamp")], [])


@pytest.mark.parametrize("force", [False, True])
def test_a_store_that_fails_to_commit_is_never_reported_as_committed(watch, orders, a, force):
    notes = watch.mapping("notes")
    with a:
        notes["k"] = 1
        orders.add("1", "no such item")
    with pytest.raises(sqlite3.IntegrityError):
        a.commit(force=force)
    assert (a.state, ("a", "commit") in watch.steps()) == ("open", False)
    a.rollback()
    assert (orders.rows(), notes.copy(), watch.verdicts()) == ([], {}, [])


def test_a_refusal_comes_before_the_stores_commit(watch, orders, a, b):
    prices = watch.mapping("prices", {"price": 100})
    b.wrap(prices.__setitem__)("price", 1)
    with a:
        orders.add(str(prices["price"]), "lamp")
    b.rollback()
    with pytest.raises(RollbackContaminationError):
        a.commit()
    assert orders.rows() == []


class Probe(Adapter):
    """Notes each hook, and has another thread use the watch meanwhile."""

    def __init__(self, name, calls, other_work, fails_to_prepare=False):
        super().__init__(name)
        self.calls, self.other_work, self.fails_to_prepare = calls, other_work, fails_to_prepare

    def note(self, hook):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.other_work).result(PATIENCE)
        self.calls.append(f"{hook} {self.name}")

    def prepare(self, branches):
        self.note("prepare")
        if self.fails_to_prepare:
            raise ConnectionError

    def commit(self, branches):
        self.note("commit")

    def rollback(self, losers):
        self.note("rollback")


def test_all_prepare_before_any_commits_and_no_hook_holds_the_lock(watch, a):
    calls, other_work = [], watch.mapping("m").copy
    first = watch.use(Probe("1", calls, other_work))
    second = watch.use(Probe("2", calls, other_work, fails_to_prepare=True))
    first.enlist(a), second.enlist(a)
    with pytest.raises(ConnectionError):
        a.commit()
    assert calls == ["prepare 1", "prepare 2"]
    second.fails_to_prepare = False
    a.commit()
    assert calls[2:] == ["prepare 1", "prepare 2", "commit 1", "commit 2"]


def test_only_a_rollback_calls_the_hook_to_roll_back(watch, a, b):
    probe = watch.use(Probe("p", calls := [], watch.mapping("m").copy))
    probe.enlist(a), probe.enlist(b)
    a.abort()
    assert calls == []
    b.rollback()
    assert calls == ["rollback p"]


class Buffered(Adapter):
    """Keeps each branch's writes to itself, and reports them when they reach the shared dict."""

    def __init__(self, name):
        super().__init__(name)
        self.data = {}

    def put(self, key, value):
        if (branch := self.caller()) is None:
            return self.write(None, key, value)
        self.refuse_zombie(branch, key)
        self.enlist(branch)[key] = value
        self.report(branch, "read", key=key, inspect=True)

    def get(self, key):
        value = self.enlist(self.caller()).get(key, self.data.get(key, ABSENT))
        return None if value is ABSENT else value

    def write(self, branch, key, value):
        self.data[key] = value
        self.report(branch, "write", key=key, digest=self.digests.of(value))

    def commit(self, branches):
        for branch in branches:
            for each in branch.subtree() if branch.parent is None else ():
                for key, value in each.notes.get(self, {}).items():
                    self.write(each, key, value)


class TestAStoreThatIsolates(Conformance):
    isolates = True

    @pytest.fixture
    def store(self, watch):
        store = watch.use(Buffered("buffered"))
        return SimpleNamespace(
            put=store.put,
            get=store.get,
            delete=lambda key: store.put(key, ABSENT),
            peek=store.data.get,
        )
