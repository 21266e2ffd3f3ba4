"""A call of a graph is a turn, and each execution of a node is an attempt."""

from functools import cache, wraps
from types import ModuleType
from typing import TYPE_CHECKING, Any

from monitor.sdk.instrument.shield import hide_frame
from monitor.sdk.integrations.base import Observation, around, current_branch, trace_labels
from monitor.sdk.integrations.frameworks.scopes import (
    Scope,
    TaskScope,
    TurnScope,
    attempts,
    is_replayed,
    options,
    turns,
)
from monitor.sdk.integrations.frameworks.streams import around_stream, shielded_await

if TYPE_CHECKING:
    from monitor.sdk.adapters.langgraph.calls import GraphCall


def attach(module: ModuleType) -> None:
    from langgraph._internal._runnable import RunnableSeq

    graph_class = module.Pregel

    @around_stream(graph_class, "stream")
    def stream(graph: Any, input: Any, config: Any = None, **_: Any) -> Scope | None:
        if (call := _call(graph, config)) is None:
            return None
        call.notice_rewind()
        return _turn(call, input)

    @around_stream(graph_class, "astream")
    async def astream(graph: Any, input: Any, config: Any = None, **_: Any) -> Scope | None:
        if (call := _call(graph, config)) is None:
            return None
        await call.anotice_rewind()
        return _turn(call, input)

    @around(graph_class, "bulk_update_state")
    def update(graph: Any, config: Any, *_: Any, **__: Any) -> Observation:
        if call := _call(graph, config):
            call.notice_rewind()
        yield

    update_async = graph_class.abulk_update_state

    @wraps(update_async)
    async def abulk_update_state(*args: Any, **kwargs: Any) -> Any:
        await shielded_await(_anotice_rewind, *args, **kwargs)
        try:
            return await update_async(*args, **kwargs)
        except BaseException as error:
            hide_frame(error)
            raise

    graph_class.abulk_update_state = abulk_update_state

    # A node with its outgoing edges. Callbacks cannot make a branch the caller of a node.
    @around(RunnableSeq, "invoke")
    @around(RunnableSeq, "ainvoke")
    def node(*args: Any, **kwargs: Any) -> Observation:
        if scope := _attempt(*args, **kwargs):
            with scope:
                yield

    around_stream(RunnableSeq, "astream")(_attempt)


@cache
def _calls() -> ModuleType:
    from monitor.sdk.adapters.langgraph import calls

    return calls


def _is_explicit(given: dict[str, Any]) -> bool:
    """Whether `watch.langgraph` reports this call, through the process's own `Watch`."""
    turn = given.get(_calls().TURN)
    return turn is not None and turn.branch.run.core is turns().core


def _call(graph: Any, config: Any) -> "GraphCall | None":
    if is_replayed() or getattr(getattr(graph, "_setup", None), "turns", None) is turns():
        return None
    call: GraphCall = _calls().GraphCall(graph, config, turns(), options(can_rewind=True))
    is_subgraph = call.is_in_node and isinstance(current_branch(), attempts().Attempt)
    return None if is_subgraph or _is_explicit(call.given) else call


async def _anotice_rewind(graph: Any, config: Any, *_: Any, **__: Any) -> None:
    if call := _call(graph, config):
        await call.anotice_rewind()


def _turn(call: "GraphCall", input: Any) -> Scope:
    return TurnScope("langgraph", call.begin(input, trace_labels()), _calls().ENDS_EARLY)


def _attempt(steps: Any, input: Any, config: Any = None, **_: Any) -> Scope | None:
    if (branch := current_branch()) is None or (turn := turns().around(branch)) is None:
        return None
    given = config["configurable"] if config else {}
    if "checkpoint_map" not in given or _is_explicit(given):
        return None
    return TaskScope(turn, _calls().task_of(config), _calls().PAUSES)
