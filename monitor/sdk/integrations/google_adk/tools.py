"""Google ADK's tool calls, inside its callbacks, which may answer a call or hide its error."""

from types import ModuleType
from typing import Any

from monitor.sdk.integrations.base import Observation, around, current_branch
from monitor.sdk.integrations.frameworks.scopes import ToolScope, current_tool


def attach_to_calls(module: ModuleType) -> None:
    around(module, "_call_tool_async")(call_tool)


def attach_to_functions(module: ModuleType) -> None:
    around(module.FunctionTool, "run_async")(run_function)
    around(module.FunctionTool, "_invoke_callable")(invoke)


def call_tool(tool: Any, args: Any, tool_context: Any) -> Observation:
    if current_branch() is not None:
        call_id = tool_context.function_call_id
        with ToolScope(tool.name, lambda: args, call_id) as scope:
            result = yield
            if call_id in tool_context.actions.requested_tool_confirmations:
                scope.has_run = False
            elif isinstance(result, dict):  # how a tool tells the model of its failure
                scope.has_failed = bool(result.get("error")) or result.get("status") == "error"


def run_function(tool: Any, **_: Any) -> Observation:
    """Bad arguments, or a missing or refused confirmation, keep the function from running."""
    if scope := current_tool():
        scope.has_run = False
        result = yield
        scope.has_run |= not (isinstance(result, dict) and "error" in result)


def invoke(tool: Any, target: Any, *_: Any, **__: Any) -> Observation:
    if target is tool.func and (scope := current_tool()):
        scope.has_run = True
    yield
