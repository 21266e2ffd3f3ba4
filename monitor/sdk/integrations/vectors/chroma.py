"""Chroma's collections, sync and async, embedded or on a server."""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import Any

from chromadb.api.models.AsyncCollection import AsyncCollection
from chromadb.api.models.Collection import Collection

from monitor.sdk.integrations.vectors.calls import (
    MOST_POINTS,
    Arguments,
    Library,
    follow_reads,
    follow_writes,
)
from monitor.sdk.integrations.vectors.points import Points, Write

_FILTERS = ("where", "where_document")
_unwatched_get = {kind: kind.get for kind in (Collection, AsyncCollection)}


def _namespace(arguments: Arguments) -> str:
    collection = arguments["self"]
    return f"chroma/{collection.name}/{collection.id}"


def _fetch(arguments: Arguments, ids: Sequence[Any] | None, condition: Any) -> Any:
    collection = arguments["self"]
    get = _unwatched_get[Collection if isinstance(collection, Collection) else AsyncCollection]
    return get(collection, **(condition or {"ids": list(ids or ())}), limit=MOST_POINTS + 1)


def _points(found: Any) -> Points:
    from monitor.sdk.report.digests import UNKNOWN

    ids, documents, metadatas = found["ids"], found.get("documents"), found.get("metadatas")
    if documents is None or metadatas is None:
        return dict.fromkeys(ids, UNKNOWN)
    contents = zip(documents, metadatas, strict=True)
    return {key: [text, tags or {}] for key, (text, tags) in zip(ids, contents, strict=True)}


def _listed(ids: Any) -> list[str]:
    return [ids] if isinstance(ids, str) else list(ids or ())


def _got(arguments: Arguments, found: Any) -> Points:
    from monitor.sdk.report.digests import ABSENT

    is_narrowed = any(arguments.get(name) is not None for name in (*_FILTERS, "limit", "offset"))
    asked = [] if is_narrowed else _listed(arguments.get("ids"))
    return dict.fromkeys(asked, ABSENT) | _points(found)


def _queried(arguments: Arguments, found: Any) -> Points:
    """Each field has one list for each query."""
    hits: Points = {}
    for number in range(len(found["ids"])):
        fields = ("ids", "documents", "metadatas")
        hits |= _points({name: found[name][number] for name in fields if found.get(name)})
    return hits


def _describe(name: str, arguments: Arguments) -> Write:
    condition = {each: arguments[each] for each in _FILTERS if arguments.get(each) is not None}
    if condition:
        return Write([], [condition | {"ids": arguments.get("ids")}], deletes=True)
    # An upsert keeps the metadata that it does not name.
    merges = name in ("update", "upsert")
    return Write(_listed(arguments.get("ids")), deletes=name == "delete", merges=merges)


def attach(module: ModuleType) -> None:
    library = Library(_namespace, str, _fetch, _points)
    for kind in _unwatched_get:
        for name, hits in {"get": _got, "peek": _got, "query": _queried}.items():
            follow_reads(library, kind, name, hits)
        for name in ("add", "upsert", "update", "delete"):
            follow_writes(library, kind, name, partial(_describe, name))
