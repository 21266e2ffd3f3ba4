"""Makes the watched copy of a compiled graph. It needs the `langgraph` extra.

It allows for these habits of LangGraph. tests/sdk/test_langgraph.py tests each under its number.

1. A batching Store runs ops on its own task and merges puts, so it is wrapped from outside.
2. Retries and resumptions share a task id, so each execution gets a new branch.
3. An interrupt is an exception. It commits, since another process may resume the node.
4. An error handler looks like the task that failed. Its compensation is reported as an undo.
5. `update_state` forks a thread silently, so any use of an older checkpoint is time travel.
6. Time travel leaves the Store as it is, so what the abandoned nodes left is reported.
7. A failed run keeps the siblings that succeeded, so only the failed nodes are aborted.
8. A cancelled synchronous node runs on, so its put is refused, or is a `zombie_write`.
9. A thread pool loses the caller, and a value in an `InMemoryStore` can be changed in place.
10. Checkpoints are saved late, or only at exit, so nothing relies on them.
11. A callback is too late to veto a result, so the check comes before the state's update.
"""

import copy
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, nullcontext
from typing import Any, ClassVar

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal._config import patch_configurable
from langgraph._internal._runnable import RunnableSeq
from langgraph.pregel import Pregel
from langgraph.pregel._read import PregelNode
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore

from monitor.sdk.adapters.langgraph.calls import PAUSES, TURN, GraphCall, ending_of, task_of
from monitor.sdk.adapters.langgraph.reports import Reports
from monitor.sdk.adapters.langgraph.store import WatchedStore, namespace_of
from monitor.sdk.attempts import Attempt, Ending, Options, Turn, Turns
from monitor.sdk.core import Core


class Setup:
    """One call of `Watch.langgraph`. `use` is `Watch.use`."""

    def __init__(
        self, core: Core, use: Callable[[Reports], Reports], name: str | None, options: Options
    ) -> None:
        self.turns = Turns.of(core)
        self.options = options
        self._use, self.name = use, name
        self._in_use: Reports | None = None  # so that it lasts between calls

    def watch(self, graph: Any) -> Any:
        if not isinstance(graph, Pregel):
            raise TypeError("langgraph() takes a compiled graph: call compile() first")
        if isinstance(graph, _Watched):
            return graph
        nodes = {name: self._node(node) for name, node in graph.nodes.items()}
        watched = graph.copy({"store": graph.store and self.store(graph.store), "nodes": nodes})
        # `with_config` copies a graph through its class, so that is where this has to be.
        watched.__class__ = type(type(graph).__name__, (_Watched, type(graph)), {"_setup": self})
        return watched

    def store(self, store: BaseStore) -> WatchedStore:
        inner = store.inner if isinstance(store, WatchedStore) else store
        name = self.name or namespace_of(inner)
        self._in_use = self._use(Reports(name, isinstance(inner, InMemoryStore)))
        return WatchedStore(inner, self._in_use, self.options.undo is not None)

    def _node(self, node: PregelNode) -> PregelNode:
        watched = node.copy(
            {"bound": self.watch(node.bound)} if isinstance(node.bound, Pregel) else {}
        )
        steps = watched.node
        if isinstance(steps, RunnableSeq) and (at := len(steps.steps) - len(watched.flat_writers)):
            steps = copy.copy(steps)
            steps.steps = [*steps.steps[:at], _Gate(self.turns.core), *steps.steps[at:]]
            watched.__dict__["node"] = _Attempted(steps)
        return watched


class _Gate(Runnable[Any, Any]):
    """Between a node's function and its state update, where a refusal keeps the result out."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if isinstance(attempt := self._core.caller(), Attempt):
            attempt.check_result()
        return input

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if isinstance(attempt := self._core.caller(), Attempt):
            await attempt.acheck_result()
        return input


class _Attempted(Runnable[Any, Any]):
    """A node and its outgoing edges. LangGraph calls this once for each attempt."""

    def __init__(self, steps: RunnableSeq) -> None:
        self._steps = steps

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        with _attempt(Turn.attempt, config):
            return self._steps.invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        async with _attempt(Turn.aattempt, config):
            return await self._steps.ainvoke(input, config, **kwargs)

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        async with _attempt(Turn.aattempt, config):
            chunks = [chunk async for chunk in self._steps.astream(input, config, **kwargs)]
        for chunk in chunks:
            yield chunk


def _attempt(run: Callable[..., Any], config: RunnableConfig | None) -> Any:
    """A node that is called outside any turn is not watched."""
    if config is None or (turn := config["configurable"].get(TURN)) is None:
        return nullcontext()
    task = task_of(config)
    return run(turn, task, {"node": task.name}, PAUSES)


class _Watched(Pregel[Any, Any, Any, Any]):
    """`invoke`, `batch` and the rest all come through `stream` or `astream`."""

    _setup: ClassVar[Setup]

    def _defaults(self, *args: Any, **kwargs: Any) -> Any:
        """Here a call picks its Store, which a server may have put in the place of ours."""
        return tuple(
            self._setup.store(each)
            if isinstance(each, BaseStore) and not isinstance(each, WatchedStore)
            else each
            for each in super()._defaults(*args, **kwargs)
        )

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        (call := self._call(config)).notice_rewind()
        turn, config = self._begin(call, input, config)
        ending: Ending = "finished"
        try:
            yield from super().stream(input, config, **kwargs)
        except BaseException as error:
            ending = ending_of(error)
            raise
        finally:
            if turn is not None:
                self._setup.turns.end(turn, ending)

    async def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        await (call := self._call(config)).anotice_rewind()
        turn, config = self._begin(call, input, config)
        ending: Ending = "finished"
        try:
            chunks: Any = super().astream(input, config, **kwargs)
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
        except BaseException as error:
            ending = ending_of(error)
            raise
        finally:
            if turn is not None:
                await self._setup.turns.aend(turn, ending)

    def bulk_update_state(self, config: RunnableConfig, *args: Any, **kwargs: Any) -> Any:
        self._call(config).notice_rewind()
        return super().bulk_update_state(config, *args, **kwargs)

    async def abulk_update_state(self, config: RunnableConfig, *args: Any, **kwargs: Any) -> Any:
        await self._call(config).anotice_rewind()
        return await super().abulk_update_state(config, *args, **kwargs)

    def _call(self, config: RunnableConfig | None) -> GraphCall:
        setup = self._setup
        return GraphCall(self, config, setup.turns, setup.options, setup.name)

    def _begin(
        self, call: GraphCall, input: Any, config: RunnableConfig | None
    ) -> tuple[Turn | None, RunnableConfig | None]:
        # A subgraph shares its parent's turn. A missing thread_id is for LangGraph to refuse.
        if TURN in call.given or (self.checkpointer and not call.given):
            return None, config
        turn = call.begin(input)
        return turn, patch_configurable(config, {TURN: turn})
