"""The OpenAI Agents SDK, at the functions that run an agent, a tool and a session's writes.

Most of them are private, since neither public hook will do. A tracing processor hears nothing where
tracing is off, and to turn it on would upload the traces. `RunHooks` hears of no error, timeout or
tripped guardrail.
"""

import json
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import Observation, around, current_branch, the_watch
from monitor.sdk.integrations.frameworks.scopes import (
    ToolScope,
    TurnScope,
    begin_turn,
    current_tool,
    is_replayed,
    unique,
)
from monitor.sdk.integrations.frameworks.stores import ABSENT, report

if TYPE_CHECKING:
    from monitor.sdk.attempts import Ending

NAME, SESSIONS = "openai-agents", "openai-agents-sessions"


def attach(module: ModuleType) -> None:
    sessions, tools = module.run_internal.session_persistence, module.run_internal.tool_execution
    tripwires = (
        module.InputGuardrailTripwireTriggered,
        module.OutputGuardrailTripwireTriggered,
        module.ToolInputGuardrailTripwireTriggered,
        module.ToolOutputGuardrailTripwireTriggered,
    )

    @around(module.run.AgentRunner, "run")
    def run(runner: Any, starting_agent: Any, input: Any, **given: Any) -> Observation:
        if not is_replayed():
            state = input if isinstance(input, module.RunState) else None
            turn = begin_turn(NAME, _conversation(given, state))
            with TurnScope(NAME, turn, rejections=tripwires):
                yield

    @around(module.run, "start_streaming")
    def run_streamed(**given: Any) -> Observation:
        if not is_replayed():
            state = given["run_state"] if given["is_resumed_state"] else None
            turn = begin_turn(NAME, _conversation(given, state))
            with _Streamed(NAME, turn, rejections=tripwires) as scope:
                scope.result = given["streamed_result"]
                yield

    @around(tools, "_invoke_function_tool_with_metadata")
    def invoke(*, function_tool: Any, context: Any, arguments: Any, **_: Any) -> Observation:
        if current_branch() is not None:
            with ToolScope(function_tool.name, partial(_parsed, arguments), context.tool_call_id):
                yield

    # Both of these become a message to the model, and the call then returns as if all were well.
    @around(module.tool, "maybe_invoke_function_tool_failure_error_function")
    def tool_raised(*, error: BaseException, **_: Any) -> Observation:
        if scope := current_tool():
            scope.has_failed = True
            scope.has_run = not isinstance(error, module.ModelBehaviorError)  # bad arguments
        yield

    @around(module.ToolTimeoutError, "__init__")
    def tool_timed_out(*_: Any, **__: Any) -> Observation:
        if scope := current_tool():
            scope.has_failed = True
        yield

    @around(sessions, "_session_add_items")
    def add_items(session: Any, items: Any, **_: Any) -> Observation:
        if current_branch() is not None:
            yield
            for item in items:
                report(SESSIONS, "write", _key(session, item), item)

    @around(sessions, "_session_pop_item")
    def pop_item(session: Any, **_: Any) -> Observation:
        if current_branch() is not None and (item := (yield)) is not None:
            report(SESSIONS, "undo", _key(session, item), ABSENT)


class _Streamed(TurnScope):
    """A streamed run. A tripped input guardrail only cancels it, so its result is checked."""

    result: Any

    def ending(self, error: BaseException | None) -> "Ending":
        if any(each.output.tripwire_triggered for each in self.result.input_guardrail_results):
            return "rejected"
        return super().ending(error or self.result._stored_exception)


def _conversation(given: dict[str, Any], state: Any) -> str | None:
    """The run's name. With no session, resumptions of one state share only the approved call."""
    named = getattr(given.get("session"), "session_id", None) or given.get("conversation_id")
    if named or state is None:
        return named and str(named)
    return next((unique(each.call_id) for each in state.get_interruptions()), None)


def _parsed(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def _key(session: Any, item: Any) -> str:
    return f"{session.session_id}/{the_watch().digest(item)}"


INTEGRATION = Integration(
    "openai-agents",
    versions=("0.30", "1"),
    tells="Runs, tool calls, guardrails, resumptions and the writes of sessions",
    on_import={"agents": attach},
)
