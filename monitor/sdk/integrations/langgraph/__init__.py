"""LangGraph, at the public methods of graphs and Stores, and the private class that runs a node.

Its callbacks are not used. The application would find our handler among its own, and they hear
nothing of a Store or of time travel.
"""

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.langgraph import graphs, store

INTEGRATION = Integration(
    "langgraph",
    versions=("1.3", "2"),
    tells="Calls of a graph, nodes, retries, resumptions, time travel and the Store",
    on_import={
        "langgraph.pregel": graphs.attach,
        "langgraph.store.base": store.attach,
        "langgraph.store.base.batch": store.attach,
    },
)
