"""Putting off the judging of healthy runs changes no alert."""

import random

import pytest

from monitor import Watch
from monitor.model.policy import Policy, Scope
from monitor.sdk.core import EFFECTS
from monitor.sdk.guard.outcomes import abort
from monitor.sdk.instrument import backlog
from monitor.settings import Settings


def play(seed, holds, steps=150):
    """Interleaved runs, of which some retry, fail, repeat a deed or never end."""
    chance, watch, live = random.Random(seed), Watch(observe=True), []
    if holds:
        backlog.EffectsBacklog(watch._core, watch.namespace(EFFECTS).channel)
    for step in range(steps):
        if len(live) < 4:
            live.append(watch.run(f"run{step}").branch(f"b{step}"))
        branch = live.pop(chance.randrange(len(live)))
        action = chance.choices(["pay", "commit", "abort", "retry"], [8, 5, 1, 1])[0]
        if action == "pay":
            deed = chance.choice([f"own{step}", f"own{step}", branch.run.name, "shared"])
            with branch:
                effect = watch.effect(deed, 1, chance.choice([None, deed])).begin()
            chance.choice([effect.done, effect.done, effect.failed, lambda: None])()
            live.append(branch)
        elif action == "commit":
            branch.commit()
        else:
            branch.is_discovered = chance.random() < 0.5
            abort(watch._core, [branch])
            if action == "retry":
                live.append(branch.run.branch(f"b{step}r", retry_of=branch))
    watch.close()
    found = sorted((each.rule, each.culprit, each.keys) for each in watch.alerts)
    return found, watch._core.engine.engine.stats.events


@pytest.mark.parametrize("seed", range(25))
def test_the_alerts_are_the_same(seed):
    (held, fewer), (plain, every) = play(seed, True), play(seed, False)
    assert held == plain and plain and fewer < every


def test_it_is_bounded_and_keeps_a_run_that_is_under_way():
    watch = Watch(observe=True)
    held = backlog.EffectsBacklog(watch._core, watch.namespace(EFFECTS).channel, capacity=100)
    with watch.run("slow").branch() as slow, watch.effect("charge"):
        pass
    for number in range(1000):
        with watch.run().branch() as branch, watch.effect(number):
            pass
        branch.commit()
    assert sum(len(run.held or "x") for run in held._runs.values()) <= 100
    slow.abort()
    watch.close()
    assert [alert.rule for alert in watch.alerts] == ["irreversible_effect"]


def use_a_store(seed, holds, explicit):
    """Interleaved runs read, write and put back the keys of a store. A few of them fail."""
    policy = Policy(atomic=(Scope(key="orders/*"),))
    chance, watch = (
        random.Random(seed),
        Watch(observe=True, settings=Settings(policy=policy)),
    )
    core, channel, live, store = watch._core, watch.namespace("store").channel, [], {}
    if holds:
        backlog.StoreBacklog(core, channel, lambda key: policy.is_atomic("store", key))
    for step in range(600):
        if len(live) < 1 + seed % 3:
            live.append(watch.run(f"run{step}").branch(f"b{step}"))
            live[-1].is_discovered = not explicit
        branch = live.pop(chance.randrange(len(live)))
        action = chance.choices(["write", "read", "commit", "abort"], [10, 6, 12, 1])[0]
        key = f"{chance.choice(['orders', 'orders', 'logs'])}/{chance.randrange(40)}"
        who = branch if chance.random() < 0.9 or key.startswith("logs") else None
        if action == "write":
            store[key] = chance.choice("abc")
            core.emit(channel, who, "write", key=key, digest=store[key], discovered=True)
        elif action == "read":
            core.emit(channel, who, "read", key=key, digest=store.get(key, ""))
        else:
            branch.commit() if action == "commit" else abort(core, [branch])
        live += [branch] * branch.is_open
    for branch in live:
        branch.commit()
    watch.close()
    found = sorted((each.rule, each.culprit, each.victim or "", each.keys) for each in watch.alerts)
    return found, core.engine.engine.stats.events


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("seed", range(15))
def test_the_alerts_about_a_store_are_the_same(seed, explicit):
    held, fewer = use_a_store(seed, True, explicit)
    plain, every = use_a_store(seed, False, explicit)
    assert held == plain and plain and fewer < every
