"""Chroma's client has no hooks, so `vectors/` observes its public methods."""

from monitor.sdk.integrations import Integration, attach_in

INTEGRATION = Integration(
    "chromadb",
    versions=("1.5", "2"),
    tells="Reads, searches and writes of records",
    on_import={"chromadb": attach_in("vectors.chroma")},
)
