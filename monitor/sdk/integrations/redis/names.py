"""The namespace of a Redis client, which must be the same in every process, and a key's text."""

import os
import socket
from functools import lru_cache
from typing import Any

BYTES = (bytes, bytearray, memoryview)
_THIS_HOST = ("localhost", "127.0.0.1", "::1")

_clusters: dict[str, str] = {}  # the namespace, by the address of each node


def server_namespace(client: Any) -> str:
    pool = client.connection_pool
    options = pool.connection_kwargs
    place = getattr(pool, "service_name", None) or options.get("path")
    return _namespace(place, options.get("host"), options.get("port"), options.get("db"))


def cluster_namespace(client: Any) -> str | None:
    """Clients start from different nodes, so a cluster is named after the lowest of all addresses.

    A process keeps that name while nodes come and go. It is None until the client has connected.
    """
    if not hasattr(client, "nodes_manager"):  # an async pipeline, which asks its client
        client = client.cluster_client if hasattr(client, "cluster_client") else client._client
    if not (addresses := list(client.nodes_manager.nodes_cache)):
        return None
    if (name := _clusters.get(addresses[0])) is None:
        host, _, port = min(addresses).rpartition(":")
        known = (_clusters[each] for each in addresses if each in _clusters)
        name = next(known, _namespace(None, host, int(port), "cluster"))
        _clusters.update(dict.fromkeys(addresses, name))
    return name


@lru_cache(256)
def _namespace(place: str | None, host: str | None, port: int | None, db: object) -> str:
    """A loopback address is another server on each host."""
    if place is None:
        host = socket.gethostname() if (host or "localhost") in _THIS_HOST else host
        place = f"{host}:{port or 6379}"
    elif os.sep in place:
        place = f"{socket.gethostname()}:{place}"
    return f"redis/{place}/{db or 0}"


def key_text(key: object) -> str:
    return bytes(key).decode(errors="surrogateescape") if isinstance(key, BYTES) else str(key)
