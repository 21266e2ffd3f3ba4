"""On real LangGraph: a retry policy, a resume or a rewind must not send a second email."""

import asyncio
from contextlib import suppress

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, RetryPolicy, interrupt

from monitor import RepeatedEffectError
from tests.sdk.support import Taped, verdicts
from tests.sdk.test_langgraph import THREAD, build, failing, get, put

POLICY = {"notify": {"retry_policy": RetryPolicy(initial_interval=0.001, jitter=False)}}


def mailer(watch, outbox, failures=2, key=None):
    fail = failing(failures)

    def notify(state):
        with watch.effect("mail/7", "hello", key):
            if key is None or key not in outbox:
                outbox.append(key)
        fail()
        return {}

    return notify


@pytest.mark.parametrize("options", [{}, {"strict": True}, {"undo": True}])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_retry_policy_sends_no_second_email(watch, options, is_async):
    outbox = []
    graph = watch.langgraph(build(mailer(watch, outbox), **POLICY), **options)
    with pytest.raises(RepeatedEffectError):
        asyncio.run(graph.ainvoke({})) if is_async else graph.invoke({})
    assert len(outbox) == 1
    assert watch.verdicts() == ["irreversible_effect"]


def test_nor_does_a_policy_that_retries_every_error(watch):
    outbox, policy = [], RetryPolicy(retry_on=Exception, initial_interval=0.001, max_attempts=5)
    graph = watch.langgraph(build(mailer(watch, outbox), notify={"retry_policy": policy}))
    with pytest.raises(RepeatedEffectError):
        graph.invoke({})
    assert len(outbox) == 1


def test_unguarded_all_three_are_counted():
    watch, outbox = Taped(observe=True), []
    watch.langgraph(build(mailer(watch, outbox), **POLICY)).invoke({})
    assert (len(outbox), watch.verdicts()) == (3, ["repeated_effect"] * 2)
    assert "3 times" in watch.alerts[-1].summary


def test_with_an_idempotency_key_the_retry_goes_through_and_is_clean(watch):
    outbox = []
    watch.langgraph(build(mailer(watch, outbox, key="k"), **POLICY), strict=True).invoke({})
    watch.close()
    assert (outbox, watch.alerts, watch.verdicts()) == (["k"], [], [])


def test_a_resumed_thread_sends_no_second_email(watch):
    outbox = []
    graph = watch.langgraph(build(mailer(watch, outbox, failures=1), saver=InMemorySaver()))
    with pytest.raises(ConnectionError):
        graph.invoke({}, THREAD)
    with pytest.raises(RepeatedEffectError):
        graph.invoke(None, THREAD)
    assert len(outbox) == 1


def test_a_node_that_runs_again_after_an_interrupt_sends_no_second_email(watch):
    outbox = []

    def notify(state):
        with watch.effect("mail/7", "hello"):
            outbox.append("hello")
        interrupt("approve?")

    graph = watch.langgraph(build(notify, saver=InMemorySaver()))
    graph.invoke({}, THREAD)
    with pytest.raises(RepeatedEffectError):
        graph.invoke(Command(resume=True), THREAD)
    assert len(outbox) == 1


@pytest.mark.parametrize("stop", ["interrupt", "failure", "failure and interrupt"])
def test_a_thread_that_another_process_resumes_is_caught_in_the_fleets_events(stop):
    saver, outbox, events, fail = InMemorySaver(), [], [], failing("failure" in stop)

    def in_a_new_process(start):
        watch = Taped(observe=True)

        def notify(state):
            if stop == "failure and interrupt":
                fail()
            with watch.effect("mail/7", "hello"):
                outbox.append("hello")
            fail() if stop == "failure" else interrupt("approve?")

        policy = POLICY if stop == "failure and interrupt" else {}
        with suppress(ConnectionError):
            watch.langgraph(build(notify, saver=saver, **policy)).invoke(start, THREAD)
        watch.close()
        events.extend(watch.events)

    in_a_new_process({})
    in_a_new_process(None if stop == "failure" else Command(resume=True))
    assert (len(outbox), verdicts(events)) == (2, ["repeated_effect"])


def test_steps_of_a_subgraph_on_either_side_of_an_interrupt_are_not_retries(watch):
    outbox = []

    def ask(state):
        interrupt("again?")

    def remind(state):
        return mailer(watch, outbox, failures=0)(state)

    inner = build(mailer(watch, outbox, failures=0), ask, remind)
    graph = watch.langgraph(build(inner, saver=InMemorySaver()))
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume=True), THREAD)
    watch.close()
    assert (len(outbox), watch.verdicts()) == (2, [])


def test_a_later_turn_may_send_it_again(watch):
    outbox = []
    graph = watch.langgraph(build(mailer(watch, outbox, failures=0), saver=InMemorySaver()))
    graph.invoke({}, THREAD)
    graph.invoke({}, THREAD)
    watch.close()
    assert (len(outbox), watch.verdicts()) == (2, [])


@pytest.mark.parametrize(("declined", "seen"), [(False, [100, 1]), (True, [100, 100])])
def test_an_attempt_is_undone_only_if_its_call_did_not_take_place(watch, declined, seen):
    prices, fail = [], failing(1)

    def notify(state):
        prices.append(get("price"))
        if len(prices) == 1:
            put("price", 1)
            with watch.effect("mail/7", "hello") as effect:
                effect.failed() if declined else None
        fail()

    watch.langgraph(build(notify, **POLICY), undo=True).invoke({})
    assert prices == seen
