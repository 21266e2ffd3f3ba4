"""`watch.best_of` and `watch.race`: losers that only the application knows of."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from inspect import isawaitable, iscoroutine, iscoroutinefunction
from secrets import token_hex
from threading import Thread
from typing import Any, cast

from monitor.sdk.branches import Branch, Run
from monitor.sdk.core import Core
from monitor.sdk.errors import RollbackError
from monitor.sdk.guard import outcomes
from monitor.sdk.guard.waiting import aside
from monitor.sdk.instrument.seen import seen
from monitor.sdk.tree import subtrees

Candidate = Callable[[], Any] | Awaitable[Any]
Score = Callable[[Any], Any]


class Hedging:
    """A part of `Watch`. Each candidate is a function with no arguments, or an awaitable.

    One that raises loses. If all do, the first error is raised.
    """

    _core: Core

    def best_of(self, *candidates: Candidate | Iterable[Candidate], score: Score) -> Any:
        """Runs each in a branch, one after another, and returns the result that scores highest.

        With async candidates it is `abest_of`, and must be awaited.
        """
        if any(map(_is_async, listed := _listed(candidates))):
            return self.abest_of(listed, score=score)
        branches, futures = _fork(self._core, "best_of", len(listed)), []
        try:
            for branch, candidate in zip(branches, listed, strict=True):
                futures.append(future := Future[Any]())
                _run(branch, candidate, future, Exception)
            best = _best(futures, score)
        except BaseException:
            _give_up(branches)
            raise
        _decide(branches[best], branches)
        return futures[best].result()

    async def abest_of(self, *candidates: Candidate | Iterable[Candidate], score: Score) -> Any:
        """As `best_of`, but they run together."""
        branches, tasks = _start_tasks(self._core, "best_of", _listed(candidates))
        try:
            await asyncio.wait(tasks)
            best = _best(tasks, score)
        except BaseException:
            await _stop(tasks, partial(_give_up, branches))
            raise
        await _stop(tasks, partial(_decide, branches[best], branches))
        return tasks[best].result()

    def race(self, *candidates: Candidate | Iterable[Candidate]) -> Any:
        """Runs each in a branch and a thread, and returns the first result.

        A thread cannot be stopped, so each loser is rolled back when it ends. With async
        candidates it is `arace`, and must be awaited.
        """
        if any(map(_is_async, listed := _listed(candidates))):
            return self.arace(listed)
        branches = _fork(self._core, "race", len(listed))
        futures, first = [Future[Any]() for _ in listed], Future[int | None]()

        def run(number: int) -> None:
            _run(branches[number], listed[number], futures[number], BaseException)
            with self._core.lock:
                has_won = futures[number].exception() is None and not first.done()
                if has_won:
                    first.set_result(number)
                elif not first.done() and all(e.done() and e.exception() for e in futures):
                    first.set_result(None)
            if not has_won:
                _give_up([branches[number]])

        for number in range(len(listed)):
            Thread(target=copy_context().run, args=(run, number)).start()
        try:
            winner = first.result()
        except BaseException:  # interrupted, so nobody wins
            with self._core.lock:
                first.cancel()
            if not first.cancelled() and (late := first.result()) is not None:
                _give_up([branches[late]])
            raise
        if winner is not None:
            _decide(branches[winner], [])
        return futures[winner or 0].result()

    async def arace(self, *candidates: Candidate | Iterable[Candidate]) -> Any:
        """As `race`, but in tasks. The losers are cancelled, and have ended when it returns."""
        branches, tasks = _start_tasks(self._core, "race", _listed(candidates))
        try:
            while not any(map(_has_result, tasks)) and (left := [t for t in tasks if not t.done()]):
                await asyncio.wait(left, return_when=asyncio.FIRST_COMPLETED)
            winner = _best(tasks, lambda _: 0)
        except BaseException:
            await _stop(tasks, partial(_give_up, branches))
            raise
        await _stop(tasks, partial(_decide, branches[winner], branches))
        return tasks[winner].result()


def _listed(given: Sequence[Any]) -> list[Any]:
    is_a_list = len(given) == 1 and not (callable(given[0]) or isawaitable(given[0]))
    if not (listed := list(given[0] if is_a_list else given)):
        raise ValueError("there must be at least one candidate")
    if not all(callable(each) or isawaitable(each) for each in listed):
        raise TypeError("each candidate must be a function with no arguments, or an awaitable")
    return listed


def _is_async(candidate: object) -> bool:
    return isawaitable(candidate) or iscoroutinefunction(candidate)


def _fork(core: Core, kind: str, count: int) -> list[Branch]:
    """They count as discovered, so that a loser's lines in an undeclared log page nobody."""
    outer = cast(Branch | None, core.caller())
    parent = outer if outer is not None and outer.state != "survived" else None
    run = parent.run if parent else Run(core, f"{kind}-{token_hex(6)}")
    seen.runs[kind] += 1
    branches = [run.branch(run.free_name("candidate"), parent=parent) for _ in range(count)]
    for branch in branches:
        branch.is_discovered = True
    return branches


def _run(branch: Branch, candidate: Any, future: Future[Any], losing: type[BaseException]) -> None:
    try:
        with branch:
            result = candidate()
        if iscoroutine(result):
            result.close()
            raise TypeError("a candidate returned a coroutine: await abest_of or arace instead")
        future.set_result(result)
    except losing as error:
        future.set_exception(error)


def _start_tasks(
    core: Core, kind: str, candidates: list[Any]
) -> tuple[list[Branch], list[asyncio.Task[Any]]]:
    async def run(branch: Branch, candidate: Any) -> Any:
        with branch:
            result = candidate() if callable(candidate) else candidate
            return await result if isawaitable(result) else result

    branches = _fork(core, kind, len(candidates))
    return branches, list(map(asyncio.create_task, map(run, branches, candidates)))


def _has_result(future: Future[Any] | asyncio.Task[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


def _best(futures: Sequence[Future[Any] | asyncio.Task[Any]], score: Score) -> int:
    if not (finished := [number for number, each in enumerate(futures) if _has_result(each)]):
        futures[0].result()
    return max(finished, key=lambda number: score(futures[number].result()))


async def _stop(tasks: list[asyncio.Task[Any]], decide: Callable[[], object]) -> None:
    """A loser that was still running would write after its rollback."""
    for task in tasks:
        task.cancel()
    try:
        await asyncio.gather(*tasks, return_exceptions=True)
    finally:
        await aside(decide)


def _give_up(losers: Sequence[Branch]) -> None:
    if losers := [each for each in losers if each.is_open]:
        core = losers[0].run.core
        with core.lock:
            for each in subtrees(losers):
                each.effects_fate = "rejected"
        outcomes.give_up(core, losers)


def _decide(winner: Branch, branches: Sequence[Branch]) -> None:
    """Roll back the losers, and commit the winner even if one of them left something behind."""
    _give_up([each for each in branches if each is not winner])
    try:
        winner.commit()
    except RollbackError:
        _give_up([winner])
        raise
