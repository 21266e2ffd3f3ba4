"""qdrant-client, sync and async, over REST, gRPC or its local mode."""

import os
from collections.abc import Iterable, Sequence
from secrets import token_hex
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

from qdrant_client import AsyncQdrantClient, QdrantClient, models

from monitor.sdk.integrations.vectors.calls import (
    MOST_POINTS,
    Arguments,
    Library,
    follow_reads,
    follow_writes,
)
from monitor.sdk.integrations.vectors.points import Points, Write

_MERGES = ("set_payload", "delete_payload")


def _namespace(arguments: Arguments) -> str:
    client = arguments["self"]._client
    if hasattr(client, "rest_uri"):
        place = urlsplit(client.rest_uri).netloc.rpartition("@")[2]
    elif client.persistent:
        place = os.path.abspath(client.location).lstrip("/")
    else:
        place = vars(client).setdefault("_rollwatch", f"memory-{token_hex(6)}")
    return f"qdrant/{arguments['collection_name']}/{place}"


def _key(point_id: object) -> str:
    """The server takes a UUID in any of its spellings."""
    try:
        return str(UUID(point_id) if isinstance(point_id, str) else point_id)
    except ValueError:
        return str(point_id)


def _fetch(arguments: Arguments, ids: Sequence[Any] | None, condition: Any) -> Any:
    """Through the inner client, whose calls are not the application's reads."""
    client, name = arguments["self"]._client, arguments["collection_name"]
    if ids is None:
        return client.scroll(name, scroll_filter=condition, limit=MOST_POINTS + 1)
    return client.retrieve(
        name, [int(e) if str(e).isdigit() and len(str(e)) < 32 else e for e in ids]
    )


def _points(found: Any, is_whole: bool = True) -> Points:
    from monitor.sdk.report.digests import UNKNOWN

    records = found[0] if isinstance(found, tuple) else found
    return {_key(each.id): (each.payload or {}) if is_whole else UNKNOWN for each in records}


def _is_whole(arguments: Arguments) -> bool:
    return arguments.get("with_payload", True) is True


def _retrieved(arguments: Arguments, found: Any) -> Points:
    from monitor.sdk.report.digests import ABSENT

    asked = () if arguments.get("shard_key_selector") else map(_key, arguments["ids"])
    return dict.fromkeys(asked, ABSENT) | _points(found, _is_whole(arguments))


def _queried_in_a_batch(arguments: Arguments, responses: Any) -> Points:
    hits: Points = {}
    for request, response in zip(arguments["requests"], responses, strict=True):
        hits |= _points(getattr(response, "points", ()), request.with_payload is True)
    return hits


_READS = {
    "retrieve": _retrieved,
    "scroll": lambda arguments, found: _points(found, _is_whole(arguments)),
    "query_points": lambda arguments, found: _points(found.points, _is_whole(arguments)),
    "query_batch_points": _queried_in_a_batch,
    "query_points_groups": lambda arguments, found: _points(
        [hit for group in found.groups for hit in group.hits], _is_whole(arguments)
    ),
}


def _chosen(points: Any) -> Write:
    """From any of the forms in which a call or an operation names points."""
    if isinstance(points, models.Filter):
        return Write([], [points])
    if isinstance(points, list | tuple | range):
        ids = [getattr(each, "id", each) for each in points]
        return Write(ids if all(isinstance(each, int | str | UUID) for each in ids) else None)
    for name in ("points", "filter", "batch", "ids"):
        if (inner := getattr(points, name, None)) is not None:
            return _chosen(inner)
    return Write(None)  # an iterator, which only the call may use up, or a message of gRPC


def _batch(operations: Iterable[Any]) -> Write:
    ids: list[Any] = []
    filters: list[Any] = []
    merges = False
    for operation in operations:
        [(kind, chosen)] = operation  # it is a model with one field
        if not kind.endswith("vectors"):
            write = _chosen(chosen)
            if write.ids is None:
                return write
            ids += write.ids
            filters += write.filters
            merges |= kind in _MERGES
    return Write(ids, filters, merges=merges)


def _describe(name: str, parameter: str) -> Any:
    def describe(arguments: Arguments) -> Write:
        given = arguments.get(parameter)
        is_prompt = arguments.get("wait", not name.startswith("upload"))
        if name == "batch_update_points":
            return _batch(given or ())._replace(is_prompt=is_prompt)
        kinds = {"deletes": name == "delete", "merges": name in _MERGES, "is_prompt": is_prompt}
        return _chosen(given)._replace(**kinds)

    return describe


_WRITES = {
    **dict.fromkeys(("upsert", "upload_points", "overwrite_payload", *_MERGES), "points"),
    **dict.fromkeys(("delete", "clear_payload"), "points_selector"),
    "upload_collection": "ids",
    "batch_update_points": "update_operations",
}


def attach(module: ModuleType) -> None:
    library = Library(_namespace, _key, _fetch, _points)
    for client in (QdrantClient, AsyncQdrantClient):
        for name, hits in _READS.items():
            follow_reads(library, client, name, hits)
        for name, parameter in _WRITES.items():
            follow_writes(library, client, name, _describe(name, parameter))
