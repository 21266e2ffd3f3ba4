"""Qdrant's client has no hooks, so `vectors/` observes its public methods."""

from monitor.sdk.integrations import Integration, attach_in

INTEGRATION = Integration(
    "qdrant-client",
    versions=("1.16", "2"),
    tells="Reads, searches and writes of points",
    on_import={"qdrant_client": attach_in("vectors.qdrant")},
)
