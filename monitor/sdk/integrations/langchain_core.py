"""LangChain's tools. Each call is an attempt, so a middleware's retry links to the one before.

The public `run` and `arun` are observed, and a private method that validates arguments. A callback
handler is not used. The application would find it among its own in `config["callbacks"]`, and it
cannot tell invalid arguments from a tool that raised a validation error after it had acted.
"""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import Observation, around
from monitor.sdk.integrations.frameworks.scopes import ToolScope, current_tool, is_replayed

_MOST_SHAPES = 256

_own_arguments: dict[tuple[object, ...], list[str]] = {}  # by the shape of a call


def attach(module: ModuleType) -> None:
    tool_class = module.BaseTool

    @around(tool_class, "run")
    @around(tool_class, "arun")
    def run(tool: Any, tool_input: Any, *_: Any, **__: Any) -> Observation:
        if is_replayed():
            return
        with ToolScope(tool.name, partial(_arguments, tool, tool_input), pauses=_pauses()) as scope:
            result = yield
            scope.has_failed |= getattr(result, "status", None) == "error"

    @around(tool_class, "_to_args_and_kwargs")
    def validate(*_: Any, **__: Any) -> Observation:
        try:
            yield
        except Exception:
            if scope := current_tool():
                scope.has_failed, scope.has_run = True, False


def _arguments(tool: Any, given: Any) -> Any:
    """Leaves out injected arguments, such as the state. LangChain is slow to find those."""
    if not isinstance(given, dict):
        return given
    schema = tool.args_schema if isinstance(tool.args_schema, type) else None
    shape = schema, tool._injected_args_keys, *given
    if (names := _own_arguments.get(shape)) is None:
        if len(_own_arguments) >= _MOST_SHAPES:
            _own_arguments.clear()
        names = _own_arguments[shape] = list(tool._filter_injected_args(given))
    return {name: given[name] for name in names}


def _pauses() -> tuple[type[BaseException], ...]:
    errors = sys.modules.get("langgraph.errors")
    return (errors.GraphBubbleUp,) if errors else ()


INTEGRATION = Integration(
    "langchain-core",
    versions=("1.9", "2"),
    tells="Each call of a tool, and its retries",
    on_import={"langchain_core.tools.base": attach},
)
