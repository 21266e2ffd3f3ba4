"""Makes the watched copy of a compiled graph. It needs the `langgraph` extra."""

import copy
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, nullcontext
from secrets import token_hex
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal._config import ensure_config, patch_configurable
from langgraph._internal._constants import CONFIG_KEY_CHECKPOINTER, CONFIG_KEY_RUNTIME
from langgraph._internal._runnable import RunnableSeq
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.errors import GraphBubbleUp
from langgraph.pregel import Pregel
from langgraph.pregel._read import PregelNode
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore

from monitor.sdk.adapters.langgraph.reports import Reports
from monitor.sdk.adapters.langgraph.store import WatchedStore
from monitor.sdk.attempts import Attempt, Options, Task, Thread, Turn, Turns
from monitor.sdk.core import Core

_TURN = "__rollwatch_turn"  # LangGraph keeps keys that start so out of its checkpoints
_private_names: WeakKeyDictionary[BaseStore, str] = WeakKeyDictionary()
_HANDLER = "node_error_handler"
_PAUSES = (GraphBubbleUp,)  # an interrupt, or a command for the parent graph


class Setup:
    """One call of `Watch.langgraph`. `use` is `Watch.use`."""

    def __init__(
        self, core: Core, use: Callable[[Reports], Reports], name: str | None, options: Options
    ) -> None:
        self.turns = Turns.of(core)
        self.options = options
        self._use, self._name = use, name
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
        self._in_use = self._use(Reports(self.namespace(inner), isinstance(inner, InMemoryStore)))
        return WatchedStore(inner, self._in_use, self.options.undo is not None)

    def namespace(self, store: BaseStore | None) -> str:
        """An InMemoryStore is not the same state as any other, here or in another process."""
        inner = store.inner if isinstance(store, WatchedStore) else store
        if self._name or not isinstance(inner, InMemoryStore):
            return self._name or "langgraph-store"
        return _private_names.setdefault(inner, f"langgraph-store-{token_hex(6)}")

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
    if config is None or (turn := config["configurable"].get(_TURN)) is None:
        return nullcontext()
    metadata = config["metadata"]
    node, path = str(metadata["langgraph_node"])[:200], tuple(metadata["langgraph_path"])
    handles_error = _HANDLER in path
    path = path[: path.index(_HANDLER)] if handles_error else path[:3]
    # That of the outermost graph. These ids grow with time.
    checkpoint = next(iter(config["configurable"]["checkpoint_map"].values()))
    task = Task((checkpoint, metadata["langgraph_step"], path), node, checkpoint, handles_error)
    return run(turn, task, {"node": node}, _PAUSES)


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
        self._notice_rewind(config)
        turn, config = self._begin(config)
        try:
            yield from super().stream(input, config, **kwargs)
        finally:
            if turn is not None:
                self._setup.turns.end(turn)

    async def astream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        await self._anotice_rewind(config)
        turn, config = self._begin(config)
        try:
            chunks: Any = super().astream(input, config, **kwargs)
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk
        finally:
            if turn is not None:
                await self._setup.turns.aend(turn)

    def bulk_update_state(self, config: RunnableConfig, *args: Any, **kwargs: Any) -> Any:
        self._notice_rewind(config)
        return super().bulk_update_state(config, *args, **kwargs)

    async def abulk_update_state(self, config: RunnableConfig, *args: Any, **kwargs: Any) -> Any:
        await self._anotice_rewind(config)
        return await super().abulk_update_state(config, *args, **kwargs)

    def _given(self, config: RunnableConfig | None) -> dict[str, Any]:
        return ensure_config(self.config, config).get("configurable", {})

    def _saver(self, given: dict[str, Any]) -> Any:
        saver = self.checkpointer is not False and given.get(
            CONFIG_KEY_CHECKPOINTER, self.checkpointer
        )
        return saver if isinstance(saver, BaseCheckpointSaver) else None

    def _thread(self, given: dict[str, Any]) -> Thread | None:
        if self._saver(given) is None or "thread_id" not in given:
            return None
        store = getattr(given.get(CONFIG_KEY_RUNTIME), "store", self.store)
        return Thread(self._setup.namespace(store), str(given["thread_id"]))

    def _begin(self, config: RunnableConfig | None) -> tuple[Turn | None, RunnableConfig | None]:
        given = self._given(config)
        # A subgraph shares its parent's turn. A missing thread_id is for LangGraph to refuse.
        if _TURN in given or (self.checkpointer and not given):
            return None, config
        turn = self._setup.turns.begin(self._setup.options, self._thread(given), "graph")
        return turn, patch_configurable(config, {_TURN: turn})

    def _head(self, given: dict[str, Any]) -> RunnableConfig | None:
        """What asks for the thread's latest checkpoint, if the call names one of its own."""
        if _TURN in given or given.get("checkpoint_ns") or not given.get("checkpoint_id"):
            return None
        thread = self._thread(given)
        return {"configurable": {"thread_id": thread.id, "checkpoint_ns": ""}} if thread else None

    def _notice_rewind(self, config: RunnableConfig | None) -> None:
        """Asked up front, since the checkpointer's `put` comes after the nodes have run."""
        head = self._head(given := self._given(config))
        if head and (thread := self._rewound(given, self._saver(given).get_tuple(head))):
            self._setup.turns.rewind(self._setup.options, thread, given["checkpoint_id"])

    async def _anotice_rewind(self, config: RunnableConfig | None) -> None:
        head = self._head(given := self._given(config))
        if head and (thread := self._rewound(given, await self._saver(given).aget_tuple(head))):
            await self._setup.turns.arewind(self._setup.options, thread, given["checkpoint_id"])

    def _rewound(self, given: dict[str, Any], latest: Any) -> Thread | None:
        is_latest = latest is None or latest.checkpoint["id"] == given["checkpoint_id"]
        return None if is_latest else self._thread(given)
