"""`watch.effect`, and its guard."""

import asyncio
import pickle
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from uuid import UUID

import pytest

from monitor import RepeatedEffectError, RollbackDivergenceError
from monitor.codec.avro import decode_events
from monitor.codec.jsonl import event_to_json
from monitor.model.policy import Mute, Policy
from monitor.sdk.report.waits import Waits
from monitor.settings import Settings
from tests.effects.agent import post
from tests.sdk.support import KEY, Taped, run_python
from tests.support.processes import Process
from tests.support.servers import reserved_port


def statuses(watch):
    return [event.status or event.op for event in watch.events if event.key]


@pytest.fixture
def first(watch):
    return watch.run("order-7").branch("first")


def retry(branch, name="retry"):
    return branch.run.branch(name, retry_of=branch)


def test_sent_comes_before_the_call_and_only_digests_leave(watch, first):
    with first, watch.effect("charge/7", {"card": "4242"}, "secret-key"):
        assert statuses(watch) == ["sent"]
    assert statuses(watch) == ["sent", "done"]
    write = watch.events[-1]
    assert (write.namespace, write.key, write.irreversible) == ("effects", "charge/7", True)
    assert write.digest == watch.digest({"card": "4242"})
    assert write.idempotency_key == watch.digest("secret-key")
    assert not re.search('card|secret|"4242"', "".join(map(event_to_json, watch.events)))


def test_an_exception_leaves_it_unknown_until_the_code_knows(watch, first):
    with first, pytest.raises(TimeoutError), watch.effect("charge/7", 40) as effect:
        raise TimeoutError
    first.rollback()
    assert watch.verdicts() == ["unconfirmed_effect"]
    effect.failed()
    assert (statuses(watch), watch.verdicts()) == (["sent", "failed"], [])


def test_a_cancellation_leaves_it_unknown(watch, first):
    async def charge(calling):
        async with watch.effect("charge/7", 40):
            calling.set()
            await asyncio.Future()

    async def main():
        task = asyncio.create_task(first.wrap(charge)(calling := asyncio.Event()))
        await calling.wait()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    first.abort()
    assert watch.verdicts() == ["unconfirmed_effect"]


@pytest.mark.parametrize(
    ("error", "rule"), [(None, "repeated_effect"), (TimeoutError, "possible_repeat")]
)
@pytest.mark.parametrize("key", [None, "another"])
def test_the_guard_refuses_before_the_call(watch, first, error, rule, key):
    with first, suppress(TimeoutError), watch.effect("charge/7", 40, "first"):
        if error:
            raise error
    first.abort()
    (second := retry(first, "second")).abort()
    child = retry(second).branch("child")
    with child, watch.effect("mail/7", "another deed"):
        pass
    with child, pytest.raises(RepeatedEffectError) as caught, watch.effect("charge/7", 41, key):
        pytest.fail("the call was made")
    assert caught.value.alert.rule == rule
    assert statuses(watch).count("sent") == 2
    assert not caught.value.retry_safe
    assert pickle.loads(pickle.dumps(caught.value)).alert == caught.value.alert


@pytest.mark.parametrize(
    ("error", "usd", "end", "rules"),
    [
        (None, 40, "commit", []),
        (None, 40, "rollback", ["irreversible_effect"]),
        (None, 41, "commit", ["irreversible_effect"]),
        (TimeoutError, 40, "commit", ["unconfirmed_effect"]),
    ],
)
def test_a_retry_that_skips_the_refused_call_keeps_the_effect(watch, first, error, usd, end, rules):
    with first, suppress(TimeoutError), watch.effect("charge/7", 40):
        if error:
            raise error
    first.abort()
    with retry(first) as second, suppress(RepeatedEffectError), watch.effect("charge/7", usd):
        pytest.fail("the call was made")
    assert not second.is_irreversible
    getattr(second, end)()
    watch.close()
    assert [alert.rule for alert in watch.alerts] == watch.verdicts() == rules


def test_a_retry_that_has_asked_the_receiver_keeps_the_effect(watch, first):
    with first, suppress(TimeoutError), watch.effect("charge/7", 40):
        raise TimeoutError
    first.abort()
    with retry(first) as second:
        watch.effect("charge/7").kept()
    second.commit()
    watch.close()
    assert (watch.alerts, watch.verdicts()) == ([], [])


def test_it_refuses_again_after_the_alert_has_gone_out(watch, first):
    with first, watch.effect("charge/7", 40):
        pass
    first.abort()
    watch.close()
    assert [alert.retry for alert in watch.alerts] == ["never"]
    with retry(first), pytest.raises(RepeatedEffectError):
        watch.effect("charge/7", 40).begin()


def test_it_follows_retries_that_are_given_by_name(watch):
    with watch.run("order-7").branch("a") as branch, watch.effect("charge/7", 40):
        pass
    branch.abort()
    watch.run("order-7").branch("b", retry_of="a").abort()
    with watch.run("order-7").branch("c", retry_of="b"), pytest.raises(RepeatedEffectError):
        watch.effect("charge/7", 40).begin()


def test_a_retry_with_the_same_key_passes_and_is_clean(watch, first, bank):
    key, bank.faults = UUID(int=7), type(bank.faults)(["lose_reply"])

    def charge(given):
        with watch.effect("charge/7", 40, given):
            post(bank.address, "/v1/charges", {"order": 7}, {"Idempotency-Key": str(key)})

    with first, pytest.raises(ConnectionError):
        charge(key)
    first.rollback()
    with retry(first, "second") as second:
        charge(str(key))
    second.rollback()
    with retry(second) as third:
        charge(str(key).encode())
    third.commit()
    watch.close()
    assert (bank.charges, watch.alerts, watch.verdicts()) == ({"7": 1}, [], [])


@pytest.mark.parametrize("way", ["failed", "failed too late", "compensated", "by the retry"])
def test_a_deed_that_does_not_stand_can_be_done_again(watch, first, way):
    with first, watch.effect("charge/7", 40) as effect:
        effect.failed() if way == "failed" else None
    effect.failed() if way == "failed too late" else None
    first.abort()
    effect.compensated() if way == "compensated" else None
    assert first.is_irreversible == (way == "by the retry")
    with retry(first) as second:
        watch.effect("charge/7").compensated() if way == "by the retry" else None
        watch.effect("charge/7", 40).begin().done()
    second.commit()
    watch.close()
    assert (watch.alerts, watch.verdicts()) == ([], [])


def test_a_rollback_is_refused_until_the_effect_is_compensated(watch, first):
    with first, watch.effect("mail/7", "hello") as effect:
        pass
    with watch.refuses(RollbackDivergenceError, "irreversible_effect"):
        first.rollback()
    effect.compensated()
    first.rollback()
    assert watch.verdicts() == []


def test_a_loser_makes_no_new_call(watch, first):
    first.abort()
    with first, pytest.raises(RollbackDivergenceError):
        watch.effect("mail/7", "hello").begin()


def test_of_hedges_in_threads_only_one_calls(watch, first):
    hedges = [first, *(retry(first, f"hedge-{n}") for n in range(7))]
    ready, called = threading.Barrier(len(hedges)), []

    def charge(branch):
        ready.wait()
        with branch, suppress(RepeatedEffectError), watch.effect("charge/7", 40):
            called.append(branch)

    with ThreadPoolExecutor(len(hedges)) as pool:
        list(pool.map(charge, hedges))
    assert len(called) == 1


def test_one_branch_may_call_twice_and_still_commit(watch, first):
    for _ in range(2):
        with first, watch.effect("reminder/7", "hello"):
            pass
    first.commit()
    assert [alert.rule for alert in watch.alerts] == ["duplicate_effect"]


MUTED = Policy((Mute(key="ping/*", rules=frozenset({"repeated_effect"}), reason="harmless"),))


@pytest.mark.parametrize(
    ("options", "guard", "rules"),
    [
        ({"observe": True}, True, ["repeated_effect"]),
        ({}, False, ["repeated_effect"]),
        ({"settings": Settings(policy=MUTED)}, True, []),
    ],
)
def test_without_the_guard_the_repeat_goes_ahead(options, guard, rules):
    watch = Taped(**options)
    first = watch.run().branch()
    for branch in (first, retry(first)):
        with branch:
            watch.effect("ping/7", 1).begin(guard=guard).done()
        branch.commit()
    assert [alert.rule for alert in watch.alerts] == rules


def test_an_outsider_is_reported_and_any_thread_can_end_a_call(watch, first):
    watch.effect("mail/1", 1, discovered=True).begin().compensated()
    with first:
        effect = watch.effect("mail/2", 2).begin()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(effect.done).result()
    writes = [(e.branch, e.status, e.discovered) for e in watch.events if e.key]
    assert writes == [(None, "sent", True), ("first", "sent", False), ("first", "done", False)]
    with pytest.raises(RuntimeError, match="one call"):
        effect.begin()


@pytest.mark.parametrize("is_async", [False, True])
def test_as_a_decorator(watch, first, is_async):
    def charge(order, usd=40):
        return usd

    async def acharge(order, usd=40):
        return usd

    marked = watch.effect(lambda order, usd=40: f"charge/{order}")(acharge if is_async else charge)
    call = (lambda *a, **k: asyncio.run(marked(*a, **k))) if is_async else marked
    with first:
        assert (call(7), call(8, usd=9)) == (40, 9)
    assert watch.events[1].digest == watch.digest({"order": 7, "usd": 40})
    assert statuses(watch) == ["sent", "done"] * 2
    with retry(first), pytest.raises(RepeatedEffectError):
        call(order=7)


@pytest.mark.parametrize(
    "key", [lambda o, u: f"charge/{o}", lambda order, *_, **__: f"charge/{order}"]
)
def test_a_key_function_takes_whatever_call_the_function_does(watch, first, key):
    charge = watch.effect(key)(lambda order, usd=40: usd)
    with first:
        assert (charge(1), charge(order=2), charge(usd=9, order=3)) == (40, 40, 9)
    assert [e.key for e in watch.events if e.status == "done"] == [f"charge/{n}" for n in (1, 2, 3)]


@pytest.mark.parametrize("error", [None, TimeoutError])
@pytest.mark.parametrize("kind", ["coroutine", "task", "future"])
def test_a_function_that_only_starts_the_call_is_done_when_that_is(watch, first, kind, error):
    def reply():
        assert statuses(watch) == ["sent"]
        if error:
            raise error
        return "paid"

    async def call():
        await asyncio.sleep(0)
        return reply()

    async def main():
        if kind != "future":
            start = call if kind == "coroutine" else lambda: asyncio.create_task(call())
            return await watch.effect("charge/7")(start)()
        with ThreadPoolExecutor(1) as pool:
            return watch.effect("charge/7")(lambda: pool.submit(reply))().result()

    with first, suppress(TimeoutError):
        assert asyncio.run(main()) == "paid"
    assert statuses(watch) == (["sent"] if error else ["sent", "done"])


def test_a_retry_loop_can_enter_one_effect_again(watch, first):
    effect = watch.effect("charge/7", 40)
    with first, suppress(TimeoutError), effect:
        raise TimeoutError
    with first, effect, pytest.raises(RuntimeError, match="one call"), effect:
        pass
    first.commit()
    assert statuses(watch) == ["sent", "sent", "done"]
    assert watch.verdicts() == ["duplicate_effect"]


def test_a_compensation_that_belongs_to_no_branch_is_not_dropped_in_silence(watch, caplog):
    watch.effect("charge/7").compensated()
    assert "outside any branch" in caplog.text


def test_a_script_that_exits_during_the_wait_still_gets_its_alert():
    code = """
        from monitor import Watch
        watch = Watch(on_alert=lambda alert: print(alert.rule))
        with watch.run().branch() as branch, watch.effect("mail/7", "hello"):
            pass
        branch.abort()
    """
    assert run_python(code) == "irreversible_effect"


KILLED_AT_ONCE = """
import asyncio, os, sys
from monitor import Watch

async def main(watch):
    async with watch.effect("charge/7", 40):
        os.kill(os.getpid(), 9)

from monitor.sdk.report.waits import Waits
with Watch(waits=Waits(effect=60)) as watch, watch.run().branch():
    if sys.argv[1] == "async":
        asyncio.run(main(watch))
    if sys.argv[1] == "refunded":
        watch.effect("charge/7", 40).begin().compensated()
        os.kill(os.getpid(), 9)
    with watch.effect("charge/7", 40):
        os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("style", ["sync", "async", "refunded"])
def test_a_process_that_is_killed_has_told_kafka(style, new_pipeline):
    pipeline = new_pipeline()
    env = pipeline.env | {"ROLLWATCH_DIGEST_KEY": KEY}
    with Process("-c", KILLED_AT_ONCE, style, env=env, command=[sys.executable]) as agent:
        assert agent.wait() == -9
    records = pipeline.records(pipeline.settings.events_topic, pipeline.home("effects"))
    events = [event for record in records for event in decode_events(record.value())]
    told = [event.status or event.op for event in events if event.key]
    assert told == (["sent", "undo"] if style == "refunded" else ["sent"])


def test_with_kafka_down_only_the_first_call_waits():
    watch = Taped(
        settings=replace(Settings(), kafka=f"127.0.0.1:{reserved_port()}"), waits=Waits(effect=1)
    )
    for number in range(3600):
        watch.effect(f"mail/{number}", number).begin().done()
    assert statuses(watch) == ["sent", "done"] * 3600
    watch.close(0)


@pytest.mark.parametrize(("key", "rules"), [("order-7", []), (None, ["irreversible_effect"])])
def test_a_process_that_streams_leaves_room_for_a_retry_in_another(key, rules):
    watch = Taped(
        settings=replace(Settings(), kafka=f"127.0.0.1:{reserved_port()}"), waits=Waits(effect=0)
    )
    with watch.run("order-7").branch() as branch, watch.effect("charge/7", 40, key):
        pass
    branch.abort()
    watch.close(0)
    assert [alert.rule for alert in watch.alerts] == rules
