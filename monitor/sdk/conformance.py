"""What every adapter must do, as tests for pytest: CONTRIBUTING.md.

The truth is what the store holds, and not what the events say.
"""

import time
from secrets import token_hex
from typing import Protocol

import pytest

from monitor.codec.validate import validate
from monitor.engine.history import judge
from monitor.engine.verdicts.catalog import RULES
from monitor.model.event import Event
from monitor.sdk.branches import Branch
from monitor.sdk.errors import RollbackContaminationError, RollbackDivergenceError
from monitor.sdk.watch import Watch


class Store(Protocol):
    """All but `peek` act as the caller, through the adapter. An absent key is None."""

    def put(self, key: str, text: str) -> object: ...

    def get(self, key: str) -> str | None: ...

    def delete(self, key: str) -> object: ...

    def peek(self, key: str) -> str | None: ...


class Conformance:
    """Subclass it, and add a `store` fixture that is made from the `watch` fixture."""

    spares_others = True  # a rollback can take a write out from under another's later one
    asks_first = True  # the adapter hears of a write before it is made
    isolates = False  # nobody else sees a branch's writes until it commits

    @pytest.fixture
    def watch(self) -> Watch:
        self.events: list[Event] = []
        return Watch(stream=False, digest_key=token_hex(16), on_event=self.events.append)

    @pytest.fixture
    def a(self, watch: Watch) -> Branch:
        return watch.run("r").branch("a")

    @pytest.fixture
    def b(self, a: Branch) -> Branch:
        return a.run.branch("b")

    def verdicts(self) -> list[str]:
        """The rules that `rollwatch check` would name, without hazards."""
        alerts = judge([validate(event) for event in self.events], time.time())
        return sorted(alert.rule for alert in alerts if alert.event_class != "hazard")

    def test_a_commit_keeps_its_writes_and_no_value_is_sent(self, store: Store, a: Branch) -> None:
        with a:
            store.put("k", "a secret")
            assert store.get("k") == "a secret"
        a.commit()
        assert (store.peek("k"), a.state, self.verdicts()) == ("a secret", "survived", [])
        mine = [event.op for event in self.events if event.branch == "a"]
        assert (mine[0], "write" in mine, mine[-1]) == ("fork", True, "commit")
        assert "a secret" not in repr(self.events)

    def test_a_rollback_takes_out_a_change_a_creation_and_a_deletion(
        self, store: Store, a: Branch
    ) -> None:
        store.put("changed", "old")
        store.put("deleted", "old")
        with a:
            store.put("changed", "new")
            store.put("changed", "newer")
            store.put("created", "new")
            store.delete("deleted")
        a.rollback()
        assert [store.peek(key) for key in ("changed", "created", "deleted")] == [
            "old",
            None,
            "old",
        ]
        assert (a.state, self.verdicts()) == ("lost", [])

    def test_an_abort_changes_no_data_and_what_it_leaves_is_reported(
        self, store: Store, a: Branch
    ) -> None:
        store.put("k", "old")
        with a:
            store.put("k", "new")
        a.abort()
        expected = ("old", 0) if self.isolates else ("new", 1)
        assert (store.peek("k"), len(self.verdicts())) == expected

    def test_a_rollback_never_erases_a_later_write(
        self, store: Store, a: Branch, b: Branch
    ) -> None:
        store.put("k", "old")
        with a:
            store.put("k", "a's")
        with b:
            store.put("k", "b's")
        b.commit(force=True)
        try:
            a.rollback()
        except RuntimeError:
            assert (self.spares_others, a.state) == (False, "open")
        assert store.peek("k") == "b's"
        assert "erasure" not in [RULES[name].topic for name in self.verdicts()]

    def test_a_set_of_losers_leaves_the_original(self, store: Store, a: Branch, b: Branch) -> None:
        store.put("k", "old")
        for branch, text in ((a, "first"), (b, "second"), (a, "third")):
            with branch:
                store.put("k", text)
        a.run.rollback(a, b)
        assert (store.peek("k"), self.verdicts()) == ("old", [])

    def test_a_committed_child_falls_with_its_parent(self, store: Store, a: Branch) -> None:
        with a.branch("child") as child:
            store.put("k", "new")
        child.commit()
        a.rollback()
        assert (store.peek("k"), child.state, self.verdicts()) == (None, "lost", [])

    def test_a_commit_on_an_undecided_write_is_refused_until_that_commits(
        self, store: Store, a: Branch, b: Branch
    ) -> None:
        with b:
            store.put("k", "b's")
        with a:
            assert store.get("k") == (None if self.isolates else "b's")
        if not self.isolates:
            with pytest.raises(RollbackContaminationError):
                a.commit()
        assert a.state == "open"
        b.commit()
        a.commit()
        assert self.verdicts() == []

    def test_a_commit_on_a_losers_write_is_refused_and_reported_if_forced(
        self, store: Store, a: Branch, b: Branch
    ) -> None:
        store.put("k", "old")
        with b:
            store.put("k", "b's")
        with a:
            store.get("k")
        b.rollback()
        if self.isolates:
            a.commit()
            assert self.verdicts() == []
            return
        with pytest.raises(RollbackContaminationError) as caught:
            a.commit()
        assert (caught.value.alert.culprit, caught.value.alert.victim) == ("b", "a")
        a.commit(force=True)
        assert caught.value.alert.rule in self.verdicts()

    def test_a_read_after_the_rollback_is_clean(self, store: Store, a: Branch, b: Branch) -> None:
        store.put("k", "old")
        with b:
            store.put("k", "b's")
        b.rollback()
        with a:
            assert store.get("k") == "old"
        a.commit()
        assert self.verdicts() == []

    def test_a_branch_that_has_lost_cannot_write_unnoticed(self, store: Store, a: Branch) -> None:
        a.rollback()
        if not self.asks_first:
            a.wrap(store.put)("k", "late")
            assert [RULES[name].action for name in self.verdicts()] == ["repair"]
            return
        with pytest.raises(RollbackDivergenceError) as caught, a:
            store.put("k", "late")
        assert (caught.value.alert.culprit, store.peek("k")) == ("a", None)
