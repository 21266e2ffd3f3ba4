"""The libraries that `rollwatch run` attaches to. Each folder here lists its own likewise."""

from typing import NamedTuple


class Integration(NamedTuple):
    name: str  # of the distribution, as pip knows it
    module: str  # whose import attaches it; not a namespace package
    file: str  # beside the list, with a function `attach(module)`
    versions: tuple[str, str] | None  # the oldest, and the first too new; None for Python's own


INTEGRATIONS = (
    Integration("httpx", "httpx", "httpx", ("0.24", "0.30")),
    Integration("httpx2", "httpx2", "httpx", ("2", "3")),
    Integration("urllib3", "urllib3", "urllib3", ("1.26", "3")),
    Integration("requests", "requests", "requests", ("2.28", "3")),
    Integration("aiohttp", "aiohttp", "aiohttp", ("3.9", "4")),
    Integration("smtplib", "smtplib", "smtplib", None),
    Integration("redis", "redis", "redis", ("5.2", "9")),
    Integration("mcp", "mcp.client.session", "mcp", ("1.10", "3")),
)
