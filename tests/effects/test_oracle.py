"""Random attempts, each in its own process. The bank's ledger says what the verdicts must be."""

import json
import multiprocessing
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import msgspec
import pytest

from monitor.codec.jsonl import parse_event
from monitor.model.alert import Alert
from monitor.model.event import Event
from tests.effects.agent import Plan, attempt
from tests.effects.histories import calls
from tests.support.processes import run_rollwatch
from tests.support.waiting import PATIENCE, wait_for

REPEATS = {"repeated_effect", "possible_repeat", "duplicate_effect"}
FAULTS = {"none": 8, "slow": 3, "decline": 2, "error": 1, "lose_reply": 2, "hang": 2, "drop": 1}
ENDS = {"commit": 2, "abort": 5, "before": 1, "in the call": 1, "after": 1}


def pick(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def plans_for(order, rng):
    count, keys = rng.choice((1, 2, 2, 3, 3, 4)), rng.choice(("none", "none", "same", "fresh"))
    for number in range(1, count + 1):
        end = "commit" if number == count and rng.random() < 0.7 else pick(rng, ENDS)
        faults = tuple(pick(rng, FAULTS) for _ in range(rng.choice((0, 1, 1, 1, 1, 1, 2))))
        if end == "in the call":
            faults = (rng.choice(("hang", "hang", "stall")),)
        key = {"none": None, "same": order, "fresh": f"{order}/{number}"}[keys]
        in_child, refunds, is_hedged = (rng.random() < share for share in (0.3, 0.3, 0.3))
        yield Plan(order, number, faults, key, in_child, refunds and end == "abort", end, is_hedged)


def carry_out(plans, bank, record, settings):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.effects.agent", "monitor.sdk.report.streaming"])
    started = []
    for plan in plans:
        process = context.Process(target=attempt, args=(plan, bank.address, record, settings))
        process.start()
        started.append((plan, process))
        if plan.end == "in the call":
            wait_for(lambda plan=plan: has_called(bank, plan), "the call")
            process.kill()
        if not plan.is_hedged:
            process.join(PATIENCE)
    for plan, process in started:
        process.join(PATIENCE)
        assert process.exitcode == (0 if plan.end in ("commit", "abort") else -9), plan


def has_called(bank, plan):
    return any(
        (body["order"], headers.get("X-Attempt")) == (plan.order, str(plan.number))
        for _, headers, body in list(bank.requests)
    )


def held(bank, order):
    """How many charges the ledger held for the order, after each of its entries."""
    entries = (each for each in bank.ledger if each.order == order)
    return [0, *accumulate(1 if each.kind == "charge" else -1 for each in entries)]


def answered(plans):
    """The attempts that were told of a charge, lived to report it, and never refunded it."""
    living = (p for p in plans if p.end in ("commit", "abort") and not p.refunds)
    return [plan for plan in living if {"none", "slow"} & set(plan.faults)]


def hold_to_the_ledger(alerts, orders, bank):
    seen = Counter()
    for order, plans in orders.items():
        about = [alert for alert in alerts if alert.culprit_run == order]
        rules, ledger = {alert.rule for alert in about}, held(bank, order)
        story = (plans, ledger, [alert.summary for alert in about])
        if ledger[-1] > 1:
            assert rules & REPEATS, story
            seen["held twice"] += 1
            seen["held twice, and damage"] += "repeated_effect" in rules
        elif ledger[-1] == 1:
            seen["held once"] += 1
        # Where attempts overlap, a refund may be reported only after the next charge.
        most = bank.charges[order] if any(p.is_hedged for p in plans) else max(ledger)
        for alert in about:
            if alert.rule == "repeated_effect":
                assert 2 <= int(re.search(r"(\d+) times", alert.summary)[1]) <= most, story
                assert alert.keys == [f"charge/{order}"]
        if len({plan.idempotency_key or plan.number for plan in answered(plans)}) > 1:
            assert "repeated_effect" in rules, story
        if plans[0].idempotency_key == order:
            assert not rules & REPEATS, story
            seen["one key"] += 1
        if ledger[-1] > 0 and all(plan.end == "abort" for plan in plans):
            assert rules & {"irreversible_effect", "unconfirmed_effect"}, story
            seen["only losers paid"] += 1
    return seen


@pytest.mark.parametrize(
    ("seed", "count"), [(1, 32), pytest.param(2, 400, marks=pytest.mark.chaos)]
)
def test_the_verdicts_match_the_ledger(seed, count, bank, new_pipeline, tmp_path):
    rng, record = random.Random(seed), tmp_path / "events.jsonl"
    orders = {f"order-{n}": list(plans_for(f"order-{n}", rng)) for n in range(count)}
    pipeline = new_pipeline(reorder_wait=2, effect_wait=2, ancestor_wait=2)
    pipeline.worker()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda p: carry_out(p, bank, record, pipeline.settings), orders.values()))

    result = run_rollwatch("check", record, "--format", "json")
    assert result.returncode == 1, result.stderr
    checked = [msgspec.json.decode(line, type=Alert) for line in result.stdout.splitlines()]
    seen = hold_to_the_ledger(checked, orders, bank)
    assert min(seen.values()) > 0 and len(seen) == 5, seen
    # The worker would wait 75 s for the processes that were killed.
    heard = {(e.namespace, e.source) for e in map(parse_event, record.read_text().splitlines())}
    pipeline.send(Event(name, "presence", source=source, status="end") for name, source in heard)
    live = hold_to_the_ledger(pipeline.settle("loser-sent-email"), orders, bank)
    ends = Counter(plan.end for plans in orders.values() for plan in plans)
    print(json.dumps({"attempts": ends, "check": seen, "worker": live}))


def test_a_deed_outlasts_retention_and_its_worker(new_pipeline):
    pipeline = new_pipeline(retention=0.5)
    first = pipeline.worker()
    events = calls("A pays; A commit; B fork retry_of=A; B pays; B commit")
    pipeline.send(events[:2])
    pipeline.settle("loser-sent-email")  # which takes `effect_wait`, twice `retention`
    assert first.stop() == 0
    pipeline.worker()
    pipeline.send(events[2:])
    assert [alert.rule for alert in pipeline.settle()] == ["repeated_effect"]
