"""What `undo=` keeps, and what a retry may do with it. The truth is the list of payments."""

from itertools import count as numbers

import pytest
from langgraph.config import get_store
from langgraph.types import Command, RetryPolicy

from monitor import Adapter, RollbackContaminationError
from monitor.model.policy import Mute, Policy
from monitor.settings import Settings
from tests.sdk.support import Signal, Taped
from tests.sdk.test_langgraph import RETRY, SHOP, build, call, failing, get, put, rules
from tests.sdk.test_langgraph_stores import address, database, server

__all__ = ["address", "call", "database", "server"]  # fixtures

LOOKS = {
    "get": lambda: get("claim"),
    "listing": lambda: [each for each in get_store().search(SHOP) if each.key == "claim"],
    "filter": lambda: get_store().search(SHOP, filter={"value": "order-7"}),
}


def checkout(payments, look=LOOKS["get"], claim=lambda: put("claim", "order-7"), **options):
    flaky = failing(1)

    def pays(state):
        put("status", "paying")
        put(f"scratch-{len(payments)}", 1) if look is LOOKS["get"] else None
        if not look():
            claim()
            payments.append("order-7")
        flaky()

    return build(pays, pays={"retry_policy": RETRY}, **options)


def test_undo_keeps_a_claim_alerts_on_it_and_takes_out_the_rest(watch, call):
    graph = watch.langgraph(checkout(payments := []), undo=True)
    call(graph, {})
    assert payments == ["order-7"]
    assert (rules(watch), watch.alerts[0].keys) == (["incomplete_undo"], ["shop/claim"])
    assert graph.store.get(SHOP, "scratch-0") is None


@pytest.mark.parametrize("look", LOOKS)
def test_a_claim_is_kept_however_it_was_found_absent(watch, database, look):
    graph = checkout(payments := [], LOOKS[look], store=database)
    watch.langgraph(graph, undo=True).invoke({})
    assert payments == ["order-7"]
    assert any("shop/claim" in each.keys for each in watch.alerts)


def test_a_claim_in_another_store_is_kept_too(watch):
    claims = watch.mapping("claims")
    graph = checkout(payments := [], lambda: "7" in claims, lambda: claims.update({"7": True}))
    watch.langgraph(graph, undo=True).invoke({})
    assert (payments, claims.copy()) == (["order-7"], {"7": True})


@pytest.mark.parametrize("patterns", ["shop/cl*", ["other", "shop/claim"]])
def test_a_pattern_lets_undo_take_out_what_looks_like_a_claim(watch, patterns):
    watch.langgraph(checkout(payments := []), undo=patterns).invoke({})
    assert (len(payments), rules(watch)) == (2, [])


def test_an_explicit_rollback_takes_out_a_claim(watch, a):
    graph = watch.langgraph(build(lambda state: get("claim") or put("claim", 1)), undo=True)
    a.wrap(graph.invoke)({})
    a.rollback()
    assert (graph.store.get(SHOP, "claim"), rules(watch)) == (None, [])


@pytest.mark.parametrize(("rule", "kept"), [("incomplete_undo", True), ("abandoned_branch", False)])
def test_undo_keeps_a_key_whose_leftovers_are_muted(rule, kept):
    mute = Mute(key="shop/lesson", rules=frozenset({rule}), reason="Failures teach.")
    watch = Taped(settings=Settings(policy=Policy((mute,))))

    def learns(state):
        put("lesson", "do not")
        raise ValueError

    graph = build(learns)
    with pytest.raises(ValueError):
        watch.langgraph(graph, undo=["*"]).invoke({})
    assert (graph.store.get(SHOP, "lesson") is not None, watch.alerts) == (kept, [])


@pytest.mark.parametrize("strict", [False, True])
def test_a_merge_with_an_updated_at_passes_on_the_retry_and_is_unverified(watch, database, strict):
    flaky, clock = failing(2), numbers()
    database.put(SHOP, "profile", {"value": {"facts": ["old"]}})

    def remembers(state):
        facts = sorted({*get("profile")["facts"], "new"})
        put("profile", {"facts": facts, "updated_at": next(clock)})
        flaky()

    graph = build(remembers, store=database, remembers={"retry_policy": RETRY})
    watch.langgraph(graph, strict=strict).invoke({})
    assert database.get(SHOP, "profile").value["value"]["facts"] == ["new", "old"]
    assert rules(watch) == ["unproven_retry"]


def test_a_later_node_is_not_refused_for_a_leftover_that_no_retry_would_mend(watch):
    def breaks(state):
        put("price", 1)
        raise ValueError

    graph = build(
        breaks,
        lambda state: {"seen": [get("price")]},
        breaks={"error_handler": lambda state: Command(goto="<lambda>")},
    )
    assert watch.langgraph(graph).invoke({})["seen"] == [1]
    assert rules(watch) == ["contaminated_read", "incomplete_undo"]


def test_a_refused_node_that_made_an_effect_is_neither_retried_nor_undone(watch):
    wrote, seen, emails, mail = Signal(), Signal(), [], watch.namespace("mail")

    def discount(state):
        put("price", 1)
        wrote.set()
        seen.wait()
        raise ValueError

    def quotes(state):
        wrote.wait()
        emails.append(get("price"))
        mail.write("quote", irreversible=True)
        put("sent", True)
        seen.set()

    retries = {"retry_policy": RetryPolicy(initial_interval=0.001)}
    graph = build([discount, quotes], discount={"error_handler": lambda _: None}, quotes=retries)
    graph = watch.langgraph(graph, undo=True)
    with pytest.raises(RollbackContaminationError) as caught:
        graph.invoke({})
    assert (emails, caught.value.alert.retry) == ([1], "never")
    assert graph.store.get(SHOP, "sent") is not None


INSIDE = {
    "list": (["order-6"], ["order-6", "order-7"]),
    "capped list": (["order-5", "order-6"], ["order-6", "order-7"]),
    "field": ({"order-6": 1}, {"order-6": 1, "order-7": 1}),
    "status": ({"status": "new", "tries": 0}, {"status": "paid", "tries": 1}),
    "flag": (False, True),
}


@pytest.mark.parametrize("kind", INSIDE)
def test_a_claim_inside_a_value_that_was_read_is_kept(watch, database, kind):
    unpaid, paid = INSIDE[kind]
    database.put(SHOP, "orders", {"value": unpaid})
    look, claim = lambda: get("orders") == paid, lambda: put("orders", paid)
    watch.langgraph(checkout(payments := [], look, claim, store=database), undo=True).invoke({})
    assert payments == ["order-7"]
    assert ("incomplete_undo", ["shop/orders"]) in [(e.rule, e.keys) for e in watch.alerts]


def test_a_claim_that_was_made_in_place_is_kept(watch):
    shop = watch.mapping("orders", {"paid": {"6"}})
    graph = checkout(payments := [], lambda: "7" in shop["paid"], lambda: shop["paid"].add("7"))
    watch.langgraph(graph, undo=True).invoke({})
    assert (payments, shop["paid"]) == (["order-7"], {"6", "7"})


@pytest.mark.parametrize(
    ("old", "new"), [({"stock": 5, "name": "lamp"}, {"stock": 4, "name": "lamp"}), ([1, 2], [2])]
)
def test_a_count_or_a_removal_is_undone_with_one_warning(watch, caplog, old, new):
    shop, seen, flaky = watch.mapping("shelf", {"k": old}), [], failing(2)

    def takes(state):
        seen.append(shop["k"])
        shop["k"] = new
        flaky()

    watch.langgraph(build(takes, takes={"retry_policy": RETRY}), undo=True).invoke({})
    assert (seen, rules(watch)) == ([old] * 3, [])
    assert caplog.text.count("undo takes back 'k' in 'shelf'") == 1


class Ledger(Adapter):
    """It rolls itself back, and asks only about the key that it knows to be a claim."""

    is_private = True

    def __init__(self):
        super().__init__("ledger")
        self.rows = {}

    def add(self, key):
        self.rows[key] = self.enlist(branch := self.caller())[key] = 1
        self.report(branch, "write", key=key, digest=self.digests.of(1), before="")

    def rollback(self, losers):
        for branch in losers:
            for key in branch.notes.get(self, ()):
                if key != "paid" or self.may_undo(branch, key, is_claim=True):
                    del self.rows[key]


def test_what_an_adapters_own_rollback_keeps_is_not_reported_as_undone(watch):
    ledger = watch.use(Ledger())

    def breaks(state):
        ledger.add("draft")
        ledger.add("paid")
        raise ValueError

    with pytest.raises(ValueError):
        watch.langgraph(build(breaks), undo=True).invoke({})
    assert list(ledger.rows) == ["paid"]
    assert [(each.rule, each.keys) for each in watch.alerts] == [("incomplete_undo", ["paid"])]
    assert watch.verdicts() == ["incomplete_undo"]
