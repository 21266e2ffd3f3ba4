"""Vector stores: docs/vectors.md."""

from monitor.sdk.integrations import Integration

INTEGRATIONS = (
    Integration("qdrant-client", "qdrant_client", "qdrant", ("1.16", "2")),
    Integration("chromadb", "chromadb", "chroma", ("1.5", "2")),
)
