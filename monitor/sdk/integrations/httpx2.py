"""httpx2 has the same transports as httpx."""

from monitor.sdk.integrations import Integration
from monitor.sdk.integrations.httpx import attach

INTEGRATION = Integration(
    "httpx2",
    versions=("2", "3"),
    tells="Each request that reaches a transport",
    on_import={"httpx2": attach},
)
