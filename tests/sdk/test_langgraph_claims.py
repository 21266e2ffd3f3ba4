"""What `undo=` keeps, and what a retry may do with it. The truth is the list of payments."""

from itertools import count as numbers

import pytest
from langgraph.config import get_store
from langgraph.types import Command, RetryPolicy

from monitor import RollbackContaminationError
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
