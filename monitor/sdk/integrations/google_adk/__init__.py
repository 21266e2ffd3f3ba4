"""Google ADK, at its public `Runner.run_async` and at several private methods.

Its plugins are not used. One must be added to each runner, where the application sees it. It hears
of no cancellation and no rewind, and not of a call that an earlier plugin has answered.
"""

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.google_adk import invocations, nodes, tools

INTEGRATION = Integration(
    "google-adk",
    versions=("2.17", "3"),
    tells="Invocations, tool calls, workflows' nodes, cancellations, rewinds and state",
    on_import={
        "google.adk.runners": invocations.attach,
        "google.adk.workflow._node_runner": nodes.attach,
        "google.adk.tools.function_tool": tools.attach_to_functions,
        "google.adk.flows.llm_flows.tools._caller": tools.attach_to_calls,
    },
)
