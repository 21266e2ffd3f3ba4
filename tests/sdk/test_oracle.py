"""Execution is the oracle: run random branches, then run the survivors again, alone."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from monitor import RollbackContaminationError
from tests.sdk.support import Taped

KEYS = "abc"
SEEDS = range(3)
ROUNDS = 150


def original():
    return {"a": 0, "b": [0]}


def random_op(chance, values, blind=False):
    kinds = ["set", "set", "list", "delete"]
    kinds += [] if blind else ["get", "get", "copy", "append", "scan"]
    return chance.choice(kinds), chance.choice(KEYS), chance.randrange(values)


def perform(data, op):
    """Returns what the op saw."""
    kind, key, value = op
    if kind == "set":
        data[key] = value
    elif kind == "list":
        data[key] = [value]
    elif kind == "delete":
        data[key] = None  # so that deleting does not depend on what was there
        del data[key]
    elif kind == "scan":
        return repr(sorted(data.items()))
    else:
        seen = repr(found := data.get(key))
        if kind == "copy":
            data[KEYS[value % 3]] = seen[:20]
        elif kind == "append" and isinstance(found, list):
            found.append(value)
        return seen


def alone(history, keep):
    data = original()
    return data, [perform(data, op) for branch, op, _ in history if keep(branch)]


def stays(branch):
    return branch is None or not branch.lost


def survived(branch):
    return branch is None or branch.state == "survived"


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rollback_leaves_what_the_others_would_have_written_alone(seed):
    chance = random.Random(seed)
    for _ in range(ROUNDS):
        watch, values = Taped(), chance.choice([2, 1000])
        data, run = watch.mapping("m", inner := original()), watch.run()
        branches, history = [], []
        for _ in range(40):
            live = [each for each in branches if each.is_open]
            roll = chance.random()
            if roll < 0.2 or not live:
                branches.append(run.branch(parent=chance.choice([None, None, *live])))
            elif roll < 0.8:
                branch, op = chance.choice([None, *live * 3]), random_op(chance, values, blind=True)
                (branch.wrap(perform) if branch else perform)(data, op)
                history.append((branch, op, None))
            elif roll < 0.88:
                chance.choice(live).commit()
            else:
                undecided = [each for each in branches if not each.decided]
                run.rollback(*chance.choices(undecided, k=chance.randint(1, 2)))
            assert inner == alone(history, stays)[0]
        run.rollback(*run.open_branches())
        assert inner == alone(history, survived)[0]
        assert watch.verdicts() == []


@pytest.mark.parametrize("seed", SEEDS)
def test_reconcile_ends_as_if_the_winner_had_run_alone(seed):
    chance, again = random.Random(seed), 0
    for _ in range(ROUNDS):
        watch, values = Taped(), chance.choice([2, 1000])
        data, expected = watch.mapping("m", inner := original()), original()
        for _ in range(3):
            run = watch.run()
            plans = {
                run.branch(): [random_op(chance, values) for _ in range(chance.randint(1, 4))]
                for _ in range(3)
            }
            turns = [branch for branch, plan in plans.items() for _ in plan]
            chance.shuffle(turns)
            seen = {branch: [] for branch in plans}
            for branch in turns:
                with branch:
                    seen[branch].append(perform(data, plans[branch][len(seen[branch])]))
            winner = chance.choice(list(plans))
            plan = plans[winner]
            outcome = run.reconcile(winner, reexecute=lambda _: [perform(data, op) for op in plan])  # noqa: B023
            rightly_seen = [perform(expected, op) for op in plan]
            assert (outcome.result if outcome.reexecuted else seen[winner]) == rightly_seen
            assert inner == expected
            again += outcome.reexecuted
        assert watch.verdicts() == []
    assert 0 < again < 3 * ROUNDS


@pytest.mark.parametrize("seed", SEEDS)
def test_whatever_the_guard_lets_commit_saw_only_survivors(seed):
    chance, refused = random.Random(seed), 0
    for _ in range(ROUNDS):
        watch, values = Taped(), chance.choice([2, 1000])
        data, history, live = watch.mapping("m", inner := original()), [], []
        for _ in range(30):
            roll = chance.random()
            if roll < 0.2 or not live:
                live.append(watch.run().branch())
            elif roll < 0.75:
                with chance.choice(live) as branch:
                    op = random_op(chance, values)
                    history.append((branch, op, perform(data, op)))
            else:
                branch = live.pop(chance.randrange(len(live)))
                try:
                    branch.commit() if roll < 0.92 else branch.rollback()
                except RollbackContaminationError:
                    refused += 1
                    branch.rollback()
        for branch in live:
            branch.rollback()
        assert (inner, [seen for b, _, seen in history if survived(b)]) == alone(history, survived)
        assert watch.verdicts() == []
    assert refused


def test_runs_on_many_threads_keep_an_invariant():
    watch = Taped()
    data = watch.mapping("m")

    def task(number):
        with watch.run() as run:
            branches = [run.branch() for _ in range(3)]
            for branch in branches:
                with branch:
                    data["last"] = data[number, branch.name] = number
            run.reconcile(branches[number % 3])

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(task, range(120)))
    assert set(data) == {"last", *((n, f"branch-{n % 3 + 1}") for n in range(120))}
    assert watch.verdicts() == []
