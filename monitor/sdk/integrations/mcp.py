"""MCP clients. A tool that says it is neither read-only nor idempotent is an effect.

The public methods of a session are observed. Its middleware is not used: version 1 has none, it
must be passed as each session is made, and it would add our frames to the application's tracebacks.
"""

from typing import Any, Literal
from weakref import WeakKeyDictionary

from monitor.sdk.instrument.calls import UNREPORTED
from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.base import Call, Observation, around, start_call

ToolKind = Literal["effect", "harmless", "unsaid"]

_MOST_TOOLS = 10_000
_NOT_RUN = (-32600, -32601, -32602)  # JSON-RPC: a bad request, method or parameter


def attach(sessions: Any) -> None:
    servers: WeakKeyDictionary[object, str] = WeakKeyDictionary()
    kinds: dict[str, ToolKind] = {}  # by call, since a later session may never list the tools

    def call_of(session: object, tool: str) -> str:
        server = getattr(getattr(session, "server_info", None), "name", None)
        return f"mcp {server or servers.get(session, 'server')}/{tool}"

    @around(sessions.ClientSession, "initialize")
    def initialize(session: object, *_: object, **__: object) -> Observation:
        servers[session] = _field((yield), "server_info", "serverInfo").name

    @around(sessions.ClientSession, "list_tools")
    def list_tools(session: object, *_: object, **__: object) -> Observation:
        listed = yield
        if len(kinds) > _MOST_TOOLS:
            kinds.clear()
        for tool in listed.tools:
            kinds[call_of(session, tool.name)] = _kind(tool.annotations)

    @around(sessions.ClientSession, "call_tool")
    def call_tool(
        session: object, name: str, arguments: object = None, *_: object, **__: object
    ) -> Observation:
        def start() -> Call:
            kind = kinds.get(target)
            return start_call(
                target,
                lambda: arguments or {},
                is_declared=kind == "effect",
                is_harmless=kind in ("harmless", None),
            )

        target = call_of(session, name)
        was_listed, call = target in kinds, start()
        try:
            result = yield
        except BaseException as error:
            code = getattr(getattr(error, "error", None), "code", None)
            (call.failed if code in _NOT_RUN else call.unanswered)()
            return
        # A client that has not listed the tools does so during its first call.
        if not was_listed and call is UNREPORTED:
            call = start()
        if _field(result, "result_type") == "input_required":
            call.failed()
        elif _field(result, "is_error", "isError"):
            call.unanswered()  # a tool may fail after it has acted
        else:
            call.done()


def _kind(hints: object) -> ToolKind:
    is_idempotent = _field(hints, "idempotent_hint", "idempotentHint")
    if is_idempotent or _field(hints, "read_only_hint", "readOnlyHint"):
        return "harmless"
    return "unsaid" if is_idempotent is None else "effect"


def _field(model: object, *names: str) -> Any:
    """Version 1 spells names as the protocol does, and version 2 as Python does."""
    for name in names:
        if hasattr(model, name):
            return getattr(model, name)
    return None


INTEGRATION = Integration(
    "mcp",
    versions=("1.10", "3"),
    tells="Each call of a tool, and the tools' hints",
    on_import={"mcp.client.session": attach},
)
