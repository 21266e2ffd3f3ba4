"""`watch.best_of` and `watch.race`."""

import asyncio
import threading

import pytest

from monitor import RollbackContaminationError, Watch
from tests.support.waiting import PATIENCE, wait_for


def rules(watch):
    watch.close()
    return sorted(alert.rule for alert in watch.alerts)


def writer(data, name, result):
    def write():
        data[name] = result
        if isinstance(result, Exception):
            raise result
        return result

    return write


def later(work, seconds=0):
    async def candidate():
        result = work()
        await asyncio.sleep(seconds)
        return result

    return candidate


@pytest.mark.parametrize("is_async", [False, True])
def test_best_of_keeps_the_best_and_rolls_back_the_rest(is_async):
    watch = Watch()
    data = watch.mapping("drafts")
    works = [writer(data, "a", 1), writer(data, "b", 3), writer(data, "c", KeyError())]
    if is_async:
        assert asyncio.run(watch.best_of(map(later, works), score=abs)) == 3
    else:
        assert watch.best_of(*works, score=abs) == 3
    assert dict(data) == {"b": 3} and rules(watch) == []


def test_a_winner_that_read_a_loser_is_refused_or_reported():
    for observe in (False, True):
        watch = Watch(observe=observe)
        data = watch.mapping("drafts")
        works = [writer(data, "a", 1), lambda data=data: data["a"] + 1]
        if observe:
            assert watch.best_of(works, score=abs) == 2 and rules(watch) == ["contaminated_read"]
        else:
            with pytest.raises(RollbackContaminationError):
                watch.best_of(works, score=abs)


@pytest.mark.parametrize("contest", ["best_of", "race", "abest_of", "arace"])
def test_if_all_fail_the_first_error_is_raised(contest):
    watch = Watch()
    data = watch.mapping("drafts")
    options = {"score": abs} if "best" in contest else {}
    with pytest.raises(KeyError):
        works = writer(data, "a", KeyError()), writer(data, "b", ValueError())
        result = getattr(watch, contest)(*works, **options)
        asyncio.run(result)
    wait_for(lambda: not dict(data), "the rollbacks")


@pytest.mark.parametrize(("key", "expected"), [(None, ["irreversible_effect"]), ("once", [])])
def test_a_hedged_payment_needs_an_idempotency_key(key, expected):
    watch = Watch(observe=True)

    def pay():
        with watch.effect("charge/7", 40, key):
            return "paid"

    assert asyncio.run(watch.race(later(pay, PATIENCE), later(pay, 0.01))) == "paid"
    assert rules(watch) == expected


def test_a_race_of_threads_returns_before_its_loser_ends():
    watch, go_on = Watch(), threading.Event()
    data = watch.mapping("drafts")

    def slow():
        go_on.wait(PATIENCE)
        data["slow"] = 1

    with watch.run("task") as run, run.branch("turn") as turn:
        assert watch.race(slow, writer(data, "fast", 2)) == 2
        go_on.set()
        wait_for(lambda: len(run.undecided) == 2, "the loser's rollback")
        turn.commit()
    assert dict(data) == {"fast": 2} and rules(watch) == []


def test_cancelling_a_race_rolls_all_of_it_back():
    watch = Watch()
    data = watch.mapping("drafts")
    works = [later(writer(data, name, 1), PATIENCE) for name in "ab"]
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(watch.race(works), 0.05))
    assert dict(data) == {} and rules(watch) == []


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="at least one"):
        Watch().race([])
    with pytest.raises(TypeError, match="a function with no arguments"):
        Watch().race(1, 2)
    with pytest.raises(TypeError, match="await abest_of or arace"):
        Watch().best_of(lambda: asyncio.sleep(0), score=abs)
