"""Agent frameworks and task queues: docs/frameworks.md."""

from monitor.sdk.integrations import Integration

INTEGRATIONS = (
    Integration("langgraph", "langgraph.pregel", "langgraph", ("1.3", "2")),
    Integration("langgraph", "langgraph.store.base", "langgraph_store", ("1.3", "2")),
    Integration("langgraph", "langgraph.store.base.batch", "langgraph_store", ("1.3", "2")),
    Integration("langchain-core", "langchain_core.tools.base", "langchain", ("1.9", "2")),
    Integration("openai-agents", "agents", "openai_agents", ("0.30", "1")),
    Integration("pydantic-ai-slim", "pydantic_ai", "pydantic_ai", ("2.85", "3")),
    Integration("google-adk", "google.adk.runners", "adk", ("2.17", "3")),
    Integration("google-adk", "google.adk.workflow._node_runner", "adk_nodes", ("2.17", "3")),
    Integration("google-adk", "google.adk.tools.function_tool", "adk_tools", ("2.17", "3")),
    Integration(
        "google-adk", "google.adk.flows.llm_flows.tools._caller", "adk_tools", ("2.17", "3")
    ),
    Integration("temporalio", "temporalio.worker", "temporal", ("1.38", "2")),
    Integration("celery", "celery.signals", "celery", ("5.3", "6")),
    Integration("celery", "celery.app.task", "celery", ("5.3", "6")),
    Integration("celery", "celery.backends.base", "celery", ("5.3", "6")),
    Integration("tenacity", "tenacity", "tenacity", ("8.2", "10")),
)
