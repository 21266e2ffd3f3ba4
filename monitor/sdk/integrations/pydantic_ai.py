"""Pydantic AI, at its public `wrap_run` and at the private method that runs a tool.

It adds no capability of its own. Capabilities cannot be registered for all agents, an agent's list
of them is the application's to see, and one would add its frames to tracebacks.
"""

from types import ModuleType
from typing import Any

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import Observation, around, current_branch
from monitor.sdk.integrations.frameworks.scopes import ToolScope, TurnScope, begin_turn, is_replayed

NAME = "pydantic-ai"


def attach(module: ModuleType) -> None:
    @around(module.capabilities.CombinedCapability, "wrap_run")
    def run(capability: Any, ctx: Any, **_: Any) -> Observation:
        if capability is ctx.root_capability and not is_replayed():
            with TurnScope(NAME, begin_turn(NAME, ctx.conversation_id)):
                yield

    # Inside all of the hooks, any of which may run the tool again, or not at all.
    @around(module.tool_manager.ToolManager, "_raw_execute")
    def execute(manager: Any, validated: Any, **_: Any) -> Observation:
        if current_branch() is not None:
            call, pauses = validated.call, (module.ApprovalRequired, module.CallDeferred)
            with ToolScope(call.tool_name, call.args_as_dict, call.tool_call_id, pauses):
                yield


INTEGRATION = Integration(
    "pydantic-ai-slim",
    versions=("2.85", "3"),
    tells="Runs, tool calls, `ModelRetry`, approvals and cancellations",
    on_import={"pydantic_ai": attach},
)
