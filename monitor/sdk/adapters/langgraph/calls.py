"""What a graph's config says of its thread, its tasks and time travel."""

import math
import time
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph._internal._config import ensure_config
from langgraph._internal._constants import (
    CONFIG_KEY_CHECKPOINTER,
    CONFIG_KEY_RUNTIME,
    CONFIG_KEY_TASK_ID,
)
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command, StateSnapshot

from monitor.sdk.adapters.langgraph.store import namespace_of
from monitor.sdk.attempts import Abandoned, Ending, Options, Task, Thread, Turn, Turns

TURN = "__rollwatch_turn"  # LangGraph keeps keys that start so out of its checkpoints
PAUSES = (GraphBubbleUp,)  # an interrupt, or a command for the parent graph
# A caller that stops reading a stream has seen all that the graph has finished.
ENDS_EARLY = (GeneratorExit, *PAUSES)
MOST_CHECKPOINTS = 200  # that are read back from a thread, to see what time travel abandons
_HANDLER = "node_error_handler"


def task_of(config: RunnableConfig) -> Task:
    metadata, given = config["metadata"], config["configurable"]
    node, path = str(metadata["langgraph_node"])[:200], tuple(metadata["langgraph_path"])
    handles_error = _HANDLER in path
    path = path[: path.index(_HANDLER)] if handles_error else path[:3]
    # That of the outermost graph. These ids grow with time.
    checkpoint = next(iter(given["checkpoint_map"].values()))
    place = checkpoint, metadata["langgraph_step"], path
    return Task(place, node, checkpoint, handles_error, _shared_id(given[CONFIG_KEY_TASK_ID]))


def _shared_id(task_id: str) -> str:
    return task_id[-12:]


def ending_of(error: BaseException) -> Ending:
    return "finished" if isinstance(error, ENDS_EARLY) else "failed"


class GraphCall:
    """One call of a compiled graph. `namespace` is the Store's, if the application named it."""

    def __init__(
        self,
        graph: Any,
        config: RunnableConfig | None,
        turns: Turns,
        options: Options,
        namespace: str | None = None,
    ) -> None:
        self._config = ensure_config(graph.config, config)
        self.given = given = self._config.get("configurable", {})
        self._graph, self._turns, self._options = graph, turns, options
        self.is_in_node = CONFIG_KEY_TASK_ID in given
        self._is_rewound = False
        own = graph.checkpointer
        self._saver: Any = own is not False and given.get(CONFIG_KEY_CHECKPOINTER, own)
        self._thread = None
        if isinstance(self._saver, BaseCheckpointSaver) and "thread_id" in given:
            store = getattr(given.get(CONFIG_KEY_RUNTIME), "store", graph.store)
            # Nobody promised that discovered graphs keep their thread ids apart.
            is_apart = options.discovered and isinstance(self._saver, InMemorySaver)
            name, home = namespace or namespace_of(store), id(self._saver) if is_apart else None
            self._thread = Thread(name, str(given["thread_id"]), home)

    def begin(self, input: Any, labels: dict[str, str] | None = None) -> Turn:
        turn = self._turns.begin(self._options, self._thread, "graph", labels)
        turn.can_resume = self._thread is not None
        # A replay with no input forks the thread, so all of its tasks are new.
        goes_on = isinstance(input, Command) or (input is None and not self._is_rewound)
        turn.resumes = turn.can_resume and goes_on
        # A server that runs a crashed call again gives it the same input and id.
        turn.may_resume = turn.can_resume and "run_id" in self._config.get("metadata", ())
        return turn

    def notice_rewind(self) -> None:
        """Look for time travel before the call, since the checkpointer hears of it too late."""
        if (head := self._head()) and (thread := self._rewound(self._saver.get_tuple(head))):
            abandoned: list[Abandoned] = []
            for graph in (graphs := [head]):
                history = self._graph.get_state_history(graph, limit=MOST_CHECKPOINTS)
                graphs += self._note_abandoned(history, abandoned)
            self._turns.rewind(self._options, thread, self.given["checkpoint_id"], abandoned)

    async def anotice_rewind(self) -> None:
        if (head := self._head()) and (thread := self._rewound(await self._saver.aget_tuple(head))):
            abandoned: list[Abandoned] = []
            for graph in (graphs := [head]):
                history = self._graph.aget_state_history(graph, limit=MOST_CHECKPOINTS)
                graphs += self._note_abandoned([each async for each in history], abandoned)
            await self._turns.arewind(self._options, thread, self.given["checkpoint_id"], abandoned)

    def _head(self) -> RunnableConfig | None:
        """A config for the thread's latest checkpoint, if the call names a checkpoint."""
        given = self.given
        if self.is_in_node or given.get("checkpoint_ns") or not given.get("checkpoint_id"):
            return None
        return self._thread and self._place({"thread_id": self._thread.id, "checkpoint_ns": ""})

    def _place(self, configurable: dict[str, Any]) -> RunnableConfig:
        return {"configurable": configurable | {CONFIG_KEY_CHECKPOINTER: self._saver}}

    def _rewound(self, latest: Any) -> Thread | None:
        is_latest = latest is None or latest.checkpoint["id"] == self.given["checkpoint_id"]
        self._is_rewound = not is_latest
        return None if is_latest else self._thread

    def _note_abandoned(
        self, history: Iterable[StateSnapshot], abandoned: list[Abandoned]
    ) -> list[RunnableConfig]:
        """Adds the tasks that ran from the call's checkpoint on, and returns their subgraphs."""
        subgraphs = []
        for snapshot in reversed(list(history)):
            if snapshot.config["configurable"]["checkpoint_id"] < self.given["checkpoint_id"]:
                continue
            age = time.time() - datetime.fromisoformat(snapshot.created_at or "").timestamp()
            if isinstance(self._saver, InMemorySaver):
                age = math.inf  # no other process keeps these open
            for task in (each for each in snapshot.tasks if each.name != START):
                first = Task(task.id, task.name, shared_id=_shared_id(task.id)).first_attempt
                abandoned.append(Abandoned(task.name[:200], first, age))
                if isinstance(task.state, dict):
                    subgraphs.append(self._place(task.state["configurable"]))
        return subgraphs
