"""LangGraph's Store: what its named methods read and write, with no op added or changed."""

from functools import cache
from types import ModuleType
from typing import Any

from monitor.sdk.integrations.base import Observation, around, current_branch
from monitor.sdk.integrations.frameworks.stores import ABSENT, is_watching, report


def attach(module: ModuleType) -> None:
    # A batching Store's plain methods only call its async ones.
    is_batching = module.__name__.endswith(".batch")
    store = module.AsyncBatchedBaseStore if is_batching else module.BaseStore
    for observer in (get, search, put, delete):
        for prefix in ("a",) if is_batching else ("a", ""):
            around(store, prefix + observer.__name__)(observer)


def get(store: Any, namespace: Any, key: Any, **_: Any) -> Observation:
    if current_branch() is not None:
        item = yield
        _report(store, "read", namespace, key, ABSENT if item is None else item.value)


def search(store: Any, *_: Any, **__: Any) -> Observation:
    if current_branch() is not None:
        for item in (yield):
            _report(store, "read", item.namespace, item.key, item.value)


def put(store: Any, namespace: Any, key: Any, value: Any, *_: Any, **__: Any) -> Observation:
    if is_watching():
        yield
        _report(store, "write", namespace, key, ABSENT if value is None else value)


def delete(store: Any, namespace: Any, key: Any) -> Observation:
    return put(store, namespace, key, None)


@cache
def _adapter() -> ModuleType:
    from monitor.sdk.adapters.langgraph import store

    return store


def _report(store: Any, op: Any, namespace: Any, key: Any, value: object) -> None:
    adapter = _adapter()
    if not adapter.is_watched(store):
        name = adapter.namespace_of(store)
        report(name, op, adapter.key_name(namespace, key), value, adapter.NAMESPACE)
