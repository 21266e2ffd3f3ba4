"""redis-py, at the methods that send a command or a pipeline. Nothing is added to either.

It has no public hook that would do: its event dispatcher and its metrics give neither a command's
arguments nor its reply.
"""

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.redis.clients import attach

INTEGRATION = Integration(
    "redis",
    versions=("5.2", "9"),
    tells="Reads and writes, sync and async, with pipelines and clusters",
    on_import={"redis": attach},
)
